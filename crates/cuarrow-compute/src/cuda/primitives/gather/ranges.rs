//! Gathering strings and lists, whose rows are ranges of bytes or of a child's rows. One launch handles many columns.

use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::check_fits;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::prefix_sums::{PrefixSums, scan_kernel};
use crate::cuda::primitives::selection::Indices;
use crate::errors::unsupported;
use crate::kernel::buffers::uninit_values;
use crate::kernel::column::{Column, Kind};
use crate::kernel::{BoundedVec, THREADS};
use crate::{In, Kernel, Out, kernel_params};

pub(super) const MAX_COLUMNS: usize = 16;

kernel_params! {
    struct Job<'a> {
        from: &'a Column,
        /// Whether the items are bytes to copy. If not, the kernel writes each item's row number in the child.
        are_bytes: bool,
        offsets: Out<'a, u8>,
        width: usize,
        items: Out<'a, u8>,
        total: usize,
    }
    const RANGE_TILE: usize = 1024;
    const ITEM_TILE: usize = 16384;
    /// A tile's sum of lengths is capped at this, so that the total of all tiles cannot wrap. A total that reaches it
    /// is refused.
    const SUM_LIMIT: u64 = 1 << 39;
}

kernel_params! {
    /// Block `b` works on tile `b / count` of column `b % count`.
    struct GatherRanges<'a> {
        jobs: BoundedVec<Job<'a>, MAX_COLUMNS>,
        indices: &'a Indices,
        /// The number of tiles, which cover one more offset than there are rows.
        tiles: usize,
        sums: Out<'a, u64>,
    }

    struct RepointViews<'a> {
        from: &'a Column,
        indices: &'a Indices,
        offsets: In<'a, u32>,
        views: Out<'a, u8>,
    }

    struct SizesOfRanges<'a> {
        offsets: In<'a, u8>,
        width: usize,
        rows: usize,
        sizes: Out<'a, u8>,
    }
}

builtins! {
    in "ranges.cu";
    MEASURE_RANGES: GatherRanges = "measure_ranges";
    WRITE_RANGE_OFFSETS: GatherRanges = "write_range_offsets";
    WRITE_RANGE_ITEMS: GatherRanges = "write_range_items";
    REPOINT_VIEWS: RepointViews = "repoint_views";
    SIZES_OF_RANGES: SizesOfRanges = "sizes_of_ranges";
}

/// The kernels that gather strings and lists.
pub(super) fn usual_kernels() -> [&'static Kernel; 4] {
    [MEASURE_RANGES.kernel(), scan_kernel(), WRITE_RANGE_OFFSETS.kernel(), WRITE_RANGE_ITEMS.kernel()]
}

/// A column to gather. It has offsets, list views or views. Of views, only the values that are too long to be inline
/// are gathered here.
pub(super) struct Ranges {
    from: Column,
    are_bytes: bool,
    /// The width of the offsets to write.
    width: usize,
    total: usize,
    offsets: Option<BufferMut>,
    items: Option<BufferMut>,
}

impl Ranges {
    pub(super) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        let from = Column::of(array, ctx)?;
        let width = if from.kind == Kind::Views { 4 } else { from.width };
        Ok(Self { from, are_bytes: array.children().is_empty(), width, total: 0, offsets: None, items: None })
    }
}

/// The result of gathering one column.
pub(super) struct GatheredRanges {
    pub(super) offsets: Buffer,
    /// The rows' bytes or, for a list, the `i64` row number of each item in the child.
    pub(super) items: Buffer,
    /// The number of bytes or items.
    pub(super) total: usize,
}

/// Up to [`MAX_COLUMNS`] columns, for which the total length of the selected rows is known.
pub(super) struct MeasuredRanges<'a> {
    columns: Vec<Ranges>,
    indices: &'a Indices,
    sums: PrefixSums,
}

impl<'a> MeasuredRanges<'a> {
    /// Measures the selected rows of each column, and waits for the totals.
    ///
    /// # Safety
    ///
    /// The columns are validated, and have every selected row.
    pub(super) unsafe fn new(
        mut columns: Vec<Ranges>,
        indices: &'a Indices,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let (count, tiles) = (columns.len(), tiles(indices));
        // SAFETY: the kernel writes a sum for each tile of each column.
        let mut sums = unsafe { PrefixSums::new(count, tiles, ctx) }?;
        // SAFETY: the caller vouches for what the kernel reads.
        unsafe {
            MEASURE_RANGES
                .launch(ctx, &params(&mut columns, indices, &mut sums))
                .run_blocks(count * tiles, THREADS)
        }?;
        columns.iter_mut().zip(sums.scan_for_totals(ctx)?).for_each(|(column, total)| column.total = total);
        Ok(Self { columns, indices, sums })
    }

    /// The number of bytes or items that the first column will have.
    pub(super) fn total(&self) -> usize {
        self.columns[0].total
    }

    /// Gathers the columns. Offsets go to `offsets_out`, bytes to `out`, and the row numbers of items to
    /// `ctx.temp()`.
    pub(super) fn gather(
        mut self,
        ctx: &ExecContext,
        offsets_out: &Resource,
        out: &Resource,
    ) -> Result<Vec<GatheredRanges>> {
        let (count, indices) = (self.columns.len(), self.indices);
        for column in &mut self.columns {
            check_total(column.total, column.width)?;
            let (width, out) = if column.are_bytes { (1, out) } else { (8, ctx.temp()) };
            // SAFETY: the kernels write every offset and every item.
            unsafe {
                column.offsets = Some(uninit_values(indices.len + 1, column.width, ctx, offsets_out)?);
                column.items = Some(uninit_values(column.total, width, ctx, out)?);
            }
        }
        let max_total = self.columns.iter().map(|column| column.total).max().unwrap_or(0);
        // SAFETY: the caller of `new` vouched for the reads, and the targets have the measured sizes.
        unsafe {
            let params = params(&mut self.columns, indices, &mut self.sums);
            WRITE_RANGE_OFFSETS.launch(ctx, &params).run_blocks(count * tiles(indices), THREADS)?;
            WRITE_RANGE_ITEMS
                .launch(ctx, &params)
                .run_blocks(count * max_total.div_ceil(ITEM_TILE), THREADS)?;
        }
        let gathered = |column: Ranges| {
            Some(GatheredRanges {
                offsets: column.offsets?.freeze(),
                items: column.items?.freeze(),
                total: column.total,
            })
        };
        Ok(self.columns.into_iter().filter_map(gathered).collect())
    }

    /// Gathers one column of views. Returns the new views, and the one data buffer that they point into.
    pub(super) fn gather_views(self, ctx: &ExecContext, out: &Resource) -> Result<[Buffer; 2]> {
        let (from, indices) = (self.columns[0].from.clone(), self.indices);
        let GatheredRanges { offsets, items, .. } = self.gather(ctx, ctx.temp(), out)?.swap_remove(0);
        // SAFETY: the kernel writes every view.
        let mut views = unsafe { uninit_values(indices.len, 16, ctx, out) }?;
        let params =
            RepointViews { from: &from, indices, offsets: (&offsets).into(), views: (&mut views).into() };
        // SAFETY: there is an offset and a view for each selected row.
        unsafe { REPOINT_VIEWS.launch(ctx, &params).run_over(indices.len) }?;
        Ok([views.freeze(), items])
    }

    /// Gathers one column of list views. Also returns the size of each row.
    pub(super) fn gather_list_views(
        self,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<(GatheredRanges, Buffer)> {
        let (width, rows) = (self.columns[0].width, self.indices.len);
        let gathered = self.gather(ctx, out, out)?.swap_remove(0);
        // SAFETY: the kernel writes every size.
        let mut sizes = unsafe { uninit_values(rows, width, ctx, out) }?;
        let params =
            SizesOfRanges { offsets: (&gathered.offsets).into(), width, rows, sizes: (&mut sizes).into() };
        // SAFETY: there is one more offset than there are rows.
        unsafe { SIZES_OF_RANGES.launch(ctx, &params).run_over(rows) }?;
        Ok((gathered, sizes.freeze()))
    }
}

fn tiles(indices: &Indices) -> usize {
    indices.len / RANGE_TILE + 1
}

fn params<'a>(columns: &'a mut [Ranges], indices: &'a Indices, sums: &'a mut PrefixSums) -> GatherRanges<'a> {
    let job = |Ranges { from, are_bytes, width, total, offsets, items }: &'a mut Ranges| Job {
        from,
        are_bytes: *are_bytes,
        offsets: offsets.as_mut().into(),
        width: *width,
        items: items.as_mut().into(),
        total: *total,
    };
    GatherRanges {
        jobs: columns.iter_mut().map(job).collect(),
        indices,
        tiles: tiles(indices),
        sums: (&mut sums.words).into(),
    }
}

fn check_total(total: usize, width: usize) -> Result<()> {
    if total as u64 >= SUM_LIMIT {
        return Err(unsupported("a column of the result would have 2^39 bytes or items, or more"));
    }
    check_fits(total, width)
}

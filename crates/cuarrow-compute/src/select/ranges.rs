//! Gathering rows that are ranges, of bytes or of a child's rows, many columns to a launch.

use cuarrow_column::__private::check_fits;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::selection::Indices;
use crate::columns::unsupported;
use crate::cuda::column::{Column, Kind};
use crate::cuda::kernels::*;
use crate::cuda::scratch::{Series, values};
use crate::launch::{Launch, THREADS};

// As in ranges.cu.
pub(super) const COLUMNS: usize = 16;
const RANGE_TILE: usize = 1024;
const ITEM_TILE: usize = 16384;
const TOO_MANY: usize = 1 << 39;

/// A column to gather: one with offsets, list views, or the views that are too long to be inline.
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

/// The offsets of the gathered rows, and their bytes or the numbers of their items in the child.
pub(super) struct Gathered {
    pub(super) offsets: Buffer,
    pub(super) items: Buffer,
    pub(super) total: usize,
}

/// Up to [`COLUMNS`] columns, whose selected rows have been measured.
pub(super) struct Measured<'a> {
    columns: Vec<Ranges>,
    indices: &'a Indices,
    sums: Series,
}

impl<'a> Measured<'a> {
    /// Waits for the totals.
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
        let mut sums = unsafe { Series::new(count, tiles, ctx) }?;
        let launch = start(MEASURE_RANGES.launch(ctx), &mut columns, indices).arg(tiles).arg(&mut sums.words);
        // SAFETY: the arguments match, and the caller vouches for what the kernel reads.
        unsafe { launch.run_blocks(count * tiles, THREADS) }?;
        columns.iter_mut().zip(sums.scan_for_totals(ctx)?).for_each(|(column, total)| column.total = total);
        Ok(Self { columns, indices, sums })
    }

    /// The items of the first column.
    pub(super) fn total(&self) -> usize {
        self.columns[0].total
    }

    /// Bytes go to `out`, and the numbers of items to temporary memory.
    pub(super) fn gather(
        mut self,
        ctx: &ExecContext,
        offsets_out: &Resource,
        out: &Resource,
    ) -> Result<Vec<Gathered>> {
        let (count, indices) = (self.columns.len(), self.indices);
        for column in &mut self.columns {
            check_total(column.total, column.width)?;
            let (width, out) = if column.are_bytes { (1, out) } else { (8, ctx.temp()) };
            // SAFETY: the kernels write every offset and every item.
            unsafe {
                column.offsets = Some(values(indices.len + 1, column.width, ctx, offsets_out)?);
                column.items = Some(values(column.total, width, ctx, out)?);
            }
        }
        let most = self.columns.iter().map(|column| column.total).max().unwrap_or(0);
        // SAFETY: the arguments match, `new` had the promise for the reads, and the targets have the measured sizes.
        unsafe {
            let place = start(PLACE_RANGES.launch(ctx), &mut self.columns, indices);
            place.arg(tiles(indices)).arg(&self.sums.words).run_blocks(count * tiles(indices), THREADS)?;
            let spread = start(SPREAD_RANGES.launch(ctx), &mut self.columns, indices);
            spread.run_blocks(count * most.div_ceil(ITEM_TILE), THREADS)?;
        }
        let gathered = |column: Ranges| {
            Some(Gathered {
                offsets: column.offsets?.freeze(),
                items: column.items?.freeze(),
                total: column.total,
            })
        };
        Ok(self.columns.into_iter().filter_map(gathered).collect())
    }

    /// For one column of views: new views, and the one data buffer that they point into.
    pub(super) fn gather_views(self, ctx: &ExecContext, out: &Resource) -> Result<[Buffer; 2]> {
        let (from, indices) = (self.columns[0].from.clone(), self.indices);
        let Gathered { offsets, items, .. } = self.gather(ctx, ctx.temp(), out)?.swap_remove(0);
        // SAFETY: the kernel writes every view.
        let mut views = unsafe { values(indices.len, 16, ctx, out) }?;
        let launch = REPOINT_VIEWS.launch(ctx).arg(&from).arg(indices).arg(indices.len);
        // SAFETY: the arguments match, and there is an offset and a view for each selected row.
        unsafe { launch.arg(&offsets).arg(&mut views).run_over(indices.len) }?;
        Ok([views.freeze(), items])
    }

    /// For one column of list views: also the size of each.
    pub(super) fn gather_list_views(self, ctx: &ExecContext, out: &Resource) -> Result<(Gathered, Buffer)> {
        let (width, rows) = (self.columns[0].width, self.indices.len);
        let gathered = self.gather(ctx, out, out)?.swap_remove(0);
        // SAFETY: the kernel writes every size.
        let mut sizes = unsafe { values(rows, width, ctx, out) }?;
        let launch = SIZES_OF_RANGES.launch(ctx).arg(&gathered.offsets).arg(width).arg(rows).arg(&mut sizes);
        // SAFETY: the arguments match, and there is one more offset than there are rows.
        unsafe { launch.run_over(rows) }?;
        Ok((gathered, sizes.freeze()))
    }
}

/// They cover one more offset than there are rows.
fn tiles(indices: &Indices) -> usize {
    indices.len / RANGE_TILE + 1
}

fn start<'a>(launch: Launch<'a>, columns: &'a mut [Ranges], indices: &'a Indices) -> Launch<'a> {
    let launch = launch.table(columns.iter_mut(), COLUMNS, |launch, column| {
        let launch = launch.and(&column.from).and(column.are_bytes).and(column.offsets.as_mut());
        launch.and(column.width).and(column.items.as_mut()).and(column.total)
    });
    launch.arg(indices).arg(indices.len)
}

fn check_total(total: usize, width: usize) -> Result<()> {
    if total >= TOO_MANY {
        return Err(unsupported("a column of the result would have 2^39 bytes or items, or more"));
    }
    check_fits(total, width)
}

//! Gathering bitmaps and fixed-width values. One launch handles many buffers.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::SelectionKind;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::radix::DigitOffsets;
use crate::cuda::primitives::selection::{Indices, KeptRows, Selection};
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::kernel::column::{Bits, buffer_from_offset};
use crate::kernel::{BoundedVec, THREADS};
use crate::{In, Kernel, Out, kernel_params};

kernel_params! {
    /// The description of one buffer to gather.
    pub(super) struct Move {
        /// The source. For values, only its `data` is used, which is the address of the first row.
        from: Bits,
        /// A row is `units` pieces of `unit` bytes, unless `unit` is `BIT` or `ROW_NUMBER`. For `ROW_NUMBER`, `units`
        /// is the width of the numbers.
        unit: usize,
        units: usize,
        /// The value that a null index gives, if a row is one piece.
        fill: u8,
    }
    /// The `unit` of a move that gathers a bitmap.
    const BIT: usize = 0;
    /// The `unit` of a move that has no source, and writes the number of each selected row.
    const ROW_NUMBER: usize = 32;
    const INDEX_TILE: usize = 2048;
    /// The number of pieces of wide rows that a block moves.
    const WIDE_TILE: usize = 2048;
    /// The number of rows that a block sorts into their partitions.
    pub(crate) const PARTITION_TILE: usize = 4096;
}

kernel_params! {
    struct Job<'a> {
        spec: &'a Move,
        to: Out<'a, u8>,
    }

    struct MoveMasked<'a> {
        jobs: BoundedVec<Job<'a>, MAX_JOBS>,
        /// The number of blocks for each tile, which divide the jobs among them. That keeps the GPU busy when there
        /// are few tiles.
        splits: u32,
        kept: KeptRows<'a>,
    }

    struct MoveIndexed<'a> {
        jobs: BoundedVec<Job<'a>, MAX_JOBS>,
        splits: u32,
        indices: &'a Indices,
    }

    struct MoveWide<'a> {
        job: Job<'a>,
        indices: &'a Indices,
    }

    struct MovePartitioned<'a> {
        jobs: BoundedVec<Job<'a>, MAX_JOBS>,
        partition_ids: In<'a, u8>,
        rows: usize,
        digit_offsets: DigitOffsets<'a>,
    }
}

builtins! {
    in "moves.cu";
    MOVE_MASKED: MoveMasked = "move_masked";
    MOVE_INDEXED: MoveIndexed = "move_indexed";
    MOVE_WIDE: MoveWide = "move_wide";
    MOVE_PARTITIONED: MovePartitioned = "move_partitioned" with "THREADS, 3";
}

const MAX_JOBS: usize = 32;

/// With fewer blocks than this, a GPU has room for more.
const BLOCKS_TO_FILL_GPU: usize = 2048;

impl Move {
    pub(super) fn bits(from: Bits) -> Self {
        Self { from, unit: BIT, units: 0, fill: 0 }
    }

    /// Gathers the array's buffer at `index`, whose rows have this width. A null index gives zeros.
    pub(super) fn values(array: &DeviceArray, index: usize, width: usize) -> Result<Self> {
        Ok(Self::rows_of(buffer_from_offset(array, index, width)?, width))
    }

    /// Gathers the items of a fixed-size list, which has `list_size` values of this width in every row.
    pub(super) fn items(array: &DeviceArray, width: usize, list_size: usize) -> Result<Self> {
        Ok(Self::rows_of(buffer_from_offset(array, 0, width)?, width * list_size))
    }

    fn rows_of(buffer: Buffer, width: usize) -> Self {
        let unit = 1 << (buffer.address() | width | 16).trailing_zeros();
        Self { from: Bits { data: Some(buffer), offset: 0 }, unit, units: width / unit, fill: 0 }
    }

    /// Gathers a union's type ids. A null index gives `null_id`.
    pub(super) fn type_ids(array: &DeviceArray, null_id: i8) -> Result<Self> {
        Ok(Self { fill: null_id as u8, ..Self::values(array, 0, 1)? })
    }

    /// Whether each row is several pieces.
    fn is_wide(&self) -> bool {
        self.unit != ROW_NUMBER && self.units > 1
    }

    /// Whether this move needs the selection as a list of indices.
    fn needs_indices(&self, rows: &Selection) -> bool {
        self.is_wide() || self.unit == BIT && matches!(rows, Selection::Partitions(_))
    }
}

/// The kernel that moves the rows of this kind of selection.
pub(super) fn kernel_for(kind: SelectionKind) -> &'static Kernel {
    match kind {
        SelectionKind::Mask => MOVE_MASKED.kernel(),
        SelectionKind::Indices => MOVE_INDEXED.kernel(),
        SelectionKind::Partitions => MOVE_PARTITIONED.kernel(),
    }
}

/// The number of each selected row, as integers of this width.
pub(crate) fn row_numbers(
    rows: &Selection,
    width: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Buffer> {
    // SAFETY: there are no jobs.
    unsafe { move_and_number(vec![], rows, width, ctx, out) }
}

/// Runs the jobs, and makes the [`row_numbers`] as one more job.
///
/// # Safety
///
/// As [`launch_moves`].
unsafe fn move_and_number(
    jobs: Vec<Job>,
    rows: &Selection,
    width: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Buffer> {
    let numbers = Move { from: Bits::default(), unit: ROW_NUMBER, units: width, fill: 0 };
    // SAFETY: the caller vouches for its jobs. The added job reads no column, and writes every number.
    unsafe {
        let mut target = uninit_values(rows.len(), width, ctx, out)?;
        let added = Job { spec: &numbers, to: (&mut target).into() };
        launch_moves(jobs.into_iter().chain([added]).collect(), rows, ctx)?;
        Ok(target.freeze())
    }
}

/// Runs the moves, and returns a buffer for each. If a move needs `indices` and they are `None`, the launch that runs
/// the other moves also makes them.
///
/// # Safety
///
/// Each source has every selected row. If there are `indices`, they list the same rows as `rows`.
pub(super) unsafe fn run(
    moves: &[Move],
    rows: &Selection,
    indices: &mut Option<Indices>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<Buffer>> {
    let len = rows.len();
    // SAFETY: the kernel writes every row, and the padding of a bitmap.
    let allocate = |spec: &Move| unsafe {
        match spec.unit {
            BIT => uninit_bitmap(len, ctx, out),
            unit => uninit_values(len, unit * spec.units, ctx, out),
        }
    };
    let mut targets = moves.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let jobs = moves.iter().zip(&mut targets).filter(|(_, target)| !target.is_empty());
    let (indexed, direct): (Vec<_>, Vec<_>) =
        jobs.map(|(spec, to)| Job { spec, to: to.into() }).partition(|job| job.spec.needs_indices(rows));
    let has_indices = indices.is_some() || matches!(rows, Selection::Indices(_));
    // SAFETY: the sources have the rows, and each target has room for `len`. A unit divides its source's address.
    unsafe {
        if has_indices || indexed.is_empty() {
            launch_moves(direct, rows, ctx)?;
        } else {
            let width = rows.index_width();
            let numbers = move_and_number(direct, rows, width, ctx, ctx.temp())?;
            *indices = Some(Indices::plain(Some(numbers), width, len));
        }
        if !indexed.is_empty() {
            let indices = indices.clone().map_or_else(|| rows.to_indices(ctx), Ok)?;
            let (wide, bits): (Vec<_>, _) = indexed.into_iter().partition(|job| job.spec.is_wide());
            for job in wide {
                let blocks = (len * job.spec.units).div_ceil(WIDE_TILE);
                MOVE_WIDE.launch(ctx, &MoveWide { job, indices: &indices }).run_blocks(blocks, THREADS)?;
            }
            launch_moves(bits, &Selection::Indices(indices), ctx)?;
        }
    }
    Ok(targets.into_iter().map(BufferMut::freeze).collect())
}

/// Runs the jobs, up to [`MAX_JOBS`] in each launch.
///
/// # Safety
///
/// Each source has every selected row, each target has room for them, and no job needs indices.
unsafe fn launch_moves(jobs: Vec<Job>, rows: &Selection, ctx: &ExecContext) -> Result<()> {
    let mut waiting = jobs.into_iter();
    while waiting.len() > 0 && rows.len() > 0 {
        let count = waiting.len().min(MAX_JOBS);
        let (jobs, splits) = (waiting.by_ref().take(count).collect(), |tiles: usize| {
            (BLOCKS_TO_FILL_GPU / tiles).clamp(1, count)
        });
        // SAFETY: the caller's promise. Tiles share only the words at their edges, which they write atomically.
        unsafe {
            match rows {
                Selection::Mask(mask) => {
                    let splits = splits(mask.tiles());
                    let params = MoveMasked { jobs, splits: splits as u32, kept: mask.kept() };
                    MOVE_MASKED.launch(ctx, &params).run_blocks(mask.tiles() * splits, THREADS)
                }
                Selection::Indices(indices) => {
                    let tiles = indices.len.div_ceil(INDEX_TILE);
                    let params = MoveIndexed { jobs, splits: splits(tiles) as u32, indices };
                    MOVE_INDEXED.launch(ctx, &params).run_blocks(tiles * splits(tiles), THREADS)
                }
                Selection::Partitions(partitions) => {
                    let (rows, digit_offsets) = (rows.len(), partitions.counts.digit_offsets());
                    let params = MovePartitioned {
                        jobs,
                        partition_ids: (&partitions.partition_ids).into(),
                        rows,
                        digit_offsets,
                    };
                    MOVE_PARTITIONED.launch(ctx, &params).run_blocks(rows.div_ceil(PARTITION_TILE), THREADS)
                }
            }
        }?;
    }
    Ok(())
}

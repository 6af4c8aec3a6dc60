//! A stable radix sort of row numbers, by packed keys.
//!
//! The keys are held in one or two *planes*: arrays of `u32` that have 32 bits of each key. Each pass sorts by a
//! *digit* of up to eight bits. A plane is dropped once its digits are used up, so later passes move less data.

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::builtin::builtins;
use super::prefix_sums::{PrefixSums, scan_kernel};
use crate::errors::invalid;
use crate::kernel::buffers::uninit_values;
use crate::kernel::{BoundedVec, THREADS};
use crate::{In, Kernel, Out, TypedKernel, kernel_params};

kernel_params! {
    /// The number of groups of tiles. One block counts `GROUP_TILES` tiles, which keeps the series of counts short.
    struct TileGroups {
        count: usize,
    }
    /// The number of values that a digit can have. A block has one thread for each.
    pub(crate) const DIGITS: usize = THREADS as usize;
    const GROUP_TILES: usize = 4;
}

kernel_params! {
    /// The buffers in which a kernel records how often each digit occurs. The kernel has a block for each group of
    /// tiles.
    pub(crate) struct DigitCounter<'a> {
        /// For each tile and digit, the count in the group's earlier tiles.
        in_group: Out<'a, u32>,
        /// A series for each digit, with a count for each group.
        totals: Out<'a, u64>,
        groups: TileGroups,
    }
    with "digit_counter.cuh";
}

kernel_params! {
    /// The same counts after they are scanned. They give the position in the output of each digit of each tile.
    pub(crate) struct DigitOffsets<'a> {
        in_group: In<'a, u32>,
        totals: In<'a, u64>,
        groups: TileGroups,
    }
    with "digit_offsets.cuh";
}

kernel_params! {
    struct Digit {
        shift: u32,
        mask: u32,
    }
    /// Large tiles write long contiguous runs of the output, and the length of those runs sets the speed.
    const LARGE_TILE: usize = 8192;
    /// Small tiles spread a small input over the whole GPU, and their kernels compile sooner.
    const SMALL_TILE: usize = 2048;
}

kernel_params! {
    struct CountDigits<'a> {
        words: In<'a, u32>,
        rows: usize,
        digit: &'a Digit,
        counter: DigitCounter<'a>,
    }

    struct Plane<'a> {
        from: In<'a, u32>,
        to: Out<'a, u32>,
    }

    struct ScatterDigits<'a> {
        /// The planes to move, which all get the same permutation. The first holds the digit, and is dropped if its
        /// `to` is null. The last holds the row numbers, and its `from` is null while those still count up from zero.
        planes: BoundedVec<Plane<'a>, 3>,
        rows: usize,
        digit: &'a Digit,
        digit_offsets: DigitOffsets<'a>,
    }
}

builtins! {
    in "radix.cu";
    COUNT_LARGE: CountDigits = "count_digits<LARGE_TILE>";
    COUNT_SMALL: CountDigits = "count_digits<SMALL_TILE>";
    SCATTER_LARGE: ScatterDigits = "scatter_digits<LARGE_TILE>" with "THREADS, 2";
    SCATTER_SMALL: ScatterDigits = "scatter_digits<SMALL_TILE>";
}

/// The size of a tile for this many rows, and the kernels for that size.
fn tiling(
    rows: usize,
) -> (usize, &'static TypedKernel<CountDigits<'static>>, &'static TypedKernel<ScatterDigits<'static>>) {
    if rows < 1 << 20 {
        (SMALL_TILE, &COUNT_SMALL, &SCATTER_SMALL)
    } else {
        (LARGE_TILE, &COUNT_LARGE, &SCATTER_LARGE)
    }
}

/// The kernels that sort this many rows.
pub(crate) fn kernels_for(rows: usize) -> [&'static Kernel; 3] {
    let (_, count, scatter) = tiling(rows);
    [count.kernel(), scatter.kernel(), scan_kernel()]
}

/// How often each digit occurs in each tile of some rows.
pub(crate) struct DigitCounts {
    in_group: BufferMut,
    pub(crate) totals: PrefixSums,
    pub(crate) groups: usize,
}

impl DigitCounts {
    /// # Safety
    ///
    /// Before [`digit_offsets`](Self::digit_offsets) is used, a kernel fills the [`counter`](Self::counter), and the
    /// totals are scanned.
    pub(crate) unsafe fn new(tiles: usize, ctx: &ExecContext) -> Result<Self> {
        let groups = tiles.div_ceil(GROUP_TILES);
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                in_group: uninit_values(tiles * DIGITS, 4, ctx, ctx.temp())?,
                totals: PrefixSums::new(DIGITS, groups, ctx)?,
                groups,
            })
        }
    }

    pub(crate) fn counter(&mut self) -> DigitCounter<'_> {
        DigitCounter {
            in_group: (&mut self.in_group).into(),
            totals: (&mut self.totals.words).into(),
            groups: TileGroups { count: self.groups },
        }
    }

    pub(crate) fn digit_offsets(&self) -> DigitOffsets<'_> {
        DigitOffsets {
            in_group: (&self.in_group).into(),
            totals: (&self.totals.words).into(),
            groups: TileGroups { count: self.groups },
        }
    }
}

/// The result of a radix sort.
pub(crate) struct Sorted {
    /// The row numbers, as `u32`, in sorted order.
    pub(crate) order: BufferMut,
    /// The highest plane of the keys in sorted order, if `keeps_keys` was set.
    pub(crate) keys: Option<Buffer>,
}

/// Sorts row numbers by the lowest `bits` bits of `keys`. The row numbers are those in `order` or, if it is `None`,
/// count up from zero. `keys` has the low plane first.
///
/// # Safety
///
/// `bits` is 1 to 64, and there is a plane for each 32 bits. Each plane, and `order`, is a whole allocation with the
/// same number of words, and that number fits a `u32`.
pub(crate) unsafe fn sort(
    keys: Vec<Buffer>,
    bits: u32,
    order: Option<Buffer>,
    keeps_keys: bool,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Sorted> {
    let rows = keys[0].len() / 4;
    let (tile, count_digits, scatter_digits) = tiling(rows);
    let (mut planes, tiles): (Vec<_>, _) =
        (keys.into_iter().map(Some).chain([order]).collect(), rows.div_ceil(tile));
    // SAFETY: each pass starts by counting and scanning.
    let mut counts = unsafe { DigitCounts::new(tiles, ctx) }?;
    for plane_bits in [bits.min(32), bits.saturating_sub(32)] {
        let passes = plane_bits.div_ceil(8);
        for pass in 0..passes {
            let (width, groups) = (plane_bits.div_ceil(passes), counts.groups);
            let digit = &Digit { shift: pass * width, mask: (1 << width) - 1 };
            let params =
                CountDigits { words: planes[0].as_ref().into(), rows, digit, counter: counts.counter() };
            // SAFETY: the plane is aligned for the kernel's wide loads.
            unsafe { count_digits.launch(ctx, &params).run_blocks(groups, THREADS) }?;
            counts.totals.scan(ctx)?;

            let is_last = pass + 1 == passes && planes.len() == 2;
            let dropped = usize::from(pass + 1 == passes && !(is_last && keeps_keys));
            let target = |index| {
                let out = if is_last && index == 1 { out } else { ctx.temp() };
                // SAFETY: a pass is a permutation, so it writes every word.
                (index >= dropped).then(|| unsafe { uninit_values(rows, 4, ctx, out) }).transpose()
            };
            let mut targets = (0..planes.len()).map(target).collect::<Result<Vec<_>>>()?;
            let moved = planes.iter().zip(&mut targets);
            let moved = moved
                .map(|(from, to)| Plane { from: from.as_ref().into(), to: to.as_mut().into() })
                .collect();
            let params = ScatterDigits { planes: moved, rows, digit, digit_offsets: counts.digit_offsets() };
            // SAFETY: the counts are those of this digit, so each row is written to a different position.
            unsafe { scatter_digits.launch(ctx, &params).run_blocks(tiles, THREADS) }?;
            drop(params);
            let mut written: Vec<_> = targets.into_iter().flatten().collect();
            if let Some(order) = written.pop_if(|_| is_last) {
                return Ok(Sorted { order, keys: written.pop().map(BufferMut::freeze) });
            }
            planes = written.into_iter().map(BufferMut::freeze).map(Some).collect();
        }
    }
    Err(invalid("a sort needs at least one bit"))
}

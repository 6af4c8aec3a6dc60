//! A stable radix sort of row numbers, by packed keys.
//!
//! A key is one or two planes of `u32`. A plane is dropped once its digits are used up, so later passes move less.

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::builtin::builtins;
use super::prefix_sums::{PrefixSums, scan_kernel};
use crate::errors::invalid;
use crate::kernel::buffers::uninit_values;
use crate::kernel::{THREADS, BoundedVec};
use crate::{In, Kernel, Out, TypedKernel, kernel_params};

kernel_params! {
    /// Tiles are counted in groups, which keeps the series short.
    struct TileGroups {
        count: usize,
    }
    /// A thread has a digit to itself.
    pub(crate) const DIGITS: usize = THREADS as usize;
    const GROUP_TILES: usize = 4;
}

kernel_params! {
    /// Where a kernel with a block for each group of tiles leaves the counts of their digits.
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
    /// The same counts once they are scanned, which place each tile's digits in the output.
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
    /// Large tiles make long runs in the output, which is what sets the speed.
    const LARGE_TILE: usize = 8192;
    /// Small tiles spread few rows over the whole GPU, and their kernels compile sooner.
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
        /// Columns of words that move together. The first holds the digit, and is dropped if it has no target. The
        /// last holds row numbers, and has no source while they are in order.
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
    /// A kernel fills the [`counter`](Self::counter), and the totals are scanned, before the places are used.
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

/// What a sort gives.
pub(crate) struct Sorted {
    pub(crate) order: BufferMut,
    /// The highest plane of the keys, if it was asked for.
    pub(crate) keys: Option<Buffer>,
}

/// Sorts `order`, or else the rows' own numbers, by the lowest `bits` bits of `keys`, whose low words come first.
///
/// # Safety
///
/// `bits` is 1 to 64, and there is a plane for each 32 of them. Each plane, and `order`, is a whole allocation of
/// the same number of words, which fits a `u32`.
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
            // SAFETY: the counts are those of this digit, so each row has a place of its own.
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

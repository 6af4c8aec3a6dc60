//! Finding the bits that order some keys.
//!
//! A [`Key`] is a sequence of limbs. We find the range of each limb, and make it a [`BitField`] that is just wide
//! enough for that range.

use std::iter;

use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{BufferMut, ExecContext, Result};

use super::pack::BitField;
use super::rank::rank;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::key::{CONSTANT_LIMB, Key, LENGTH_LIMB, select_by_width};
use crate::kernel::buffers::download_words;
use crate::plan::order::{Order, values_of};
use crate::{Kernel, Out, TypedKernel, kernel_params};

kernel_params! {
    /// Asks for the statistics of one limb of a key. The kernel writes them to entry `slot` of `found`.
    struct LimbQuery<'a> {
        key: &'a Key,
        limb: i64,
        rows: usize,
        found: Out<'a, u64>,
        slot: usize,
    }
    /// The number of rows that a thread loads at a time.
    const PER_THREAD: usize = 4;
    /// The limit on the bytes of a common prefix that a sort skips.
    const MAX_PREFIX: usize = 4096;
}

builtins! {
    in "limbs.cu";
    LIMB_STATS_8: LimbQuery = "find_limb_stats<8>";
    LIMB_STATS_4: LimbQuery = "find_limb_stats<4>";
    LIMB_STATS_ANY: LimbQuery = "find_limb_stats<0>";
    FIND_PREFIX: LimbQuery = "find_prefix";
}

fn stats_kernel(number_width: usize) -> &'static TypedKernel<LimbQuery<'static>> {
    select_by_width(number_width, [&LIMB_STATS_8, &LIMB_STATS_4, &LIMB_STATS_ANY])
}

pub(super) fn kernels_for(number_width: usize, is_text: bool) -> impl Iterator<Item = &'static Kernel> {
    iter::once(stats_kernel(number_width).kernel()).chain(is_text.then(|| FIND_PREFIX.kernel()))
}

/// Strings are sorted by their bytes if at most this many follow their common prefix. Longer strings are replaced by
/// their ranks.
fn max_unranked_bytes(rows: usize) -> usize {
    // With few rows, the launches for each limb cost more than a merge sort does.
    if rows < 1 << 20 { 32 } else { 256 }
}

/// The statistics of one limb over the valid rows.
#[derive(Clone, Copy, Default)]
pub(super) struct LimbStats {
    pub(super) least: usize,
    pub(super) greatest: usize,
    /// The bits that differ between rows.
    pub(super) varying: usize,
    pub(super) has_nulls: bool,
}

/// The bit fields that order the rows, the most significant first. This waits for the statistics of the keys.
///
/// # Safety
///
/// The keys are validated, and each has `rows` rows.
pub(super) unsafe fn fields(
    keys: &[DeviceArray],
    options: &[SortOptions],
    rows: usize,
    ctx: &ExecContext,
) -> Result<Vec<BitField>> {
    let mut limbs = Vec::new();
    for (index, array) in keys.iter().enumerate() {
        // SAFETY: the caller's promise.
        let (key, key_limbs) = unsafe { limbs_of(array, ctx) }?;
        let key = key.with_nan_last(options[index].descending);
        limbs.extend(key_limbs.into_iter().map(|limb| (index, key.clone(), limb)));
    }
    // SAFETY: the caller's promise, and the limbs are the keys' own.
    let all_stats = unsafe {
        find_limb_stats(&limbs.iter().map(|(_, key, limb)| (key, *limb)).collect::<Vec<_>>(), rows, ctx)
    }?;
    let (mut fields, mut previous) = (Vec::new(), None);
    for ((index, key, limb), mut stats) in limbs.into_iter().zip(all_stats) {
        // Only a key's first limb encodes its nulls. They get a code next to the range of its values or, if that
        // range uses every code, an extra field of one bit.
        stats.has_nulls &= previous.replace(index) != Some(index);
        if stats.has_nulls && stats.greatest - stats.least == usize::MAX {
            fields.push(BitField::new(
                key.clone(),
                CONSTANT_LIMB,
                LimbStats { has_nulls: true, ..LimbStats::default() },
                options[index],
            ));
            stats.has_nulls = false;
        }
        fields.push(BitField::new(key, limb, stats, options[index]));
    }
    fields.retain(|field| field.bits > 0);
    Ok(fields)
}

/// The key to sort an array by, and the indices of its limbs. Strings may be replaced by their ranks.
///
/// # Safety
///
/// The array is validated.
unsafe fn limbs_of(array: &DeviceArray, ctx: &ExecContext) -> Result<(Key, Vec<i64>)> {
    let mut key = Key::of(array, ctx)?;
    if key.order != Order::Bytes {
        let limbs = key.values.width.div_ceil(8).max(1);
        return Ok((key, (0..limbs as i64).collect()));
    }
    // A dictionary is usually small, so its ranks are cheap, and they take few bits.
    let strings = values_of(array).len();
    if !key.is_dictionary() || strings > array.len() / 2 {
        let longest;
        // SAFETY: the caller's promise.
        (key.skipped, longest) = unsafe { measure_strings(&key, array.len(), ctx) }?;
        let rest = longest - key.skipped;
        if rest <= max_unranked_bytes(array.len()) {
            // Limbs are padded with zeros, so the length tells "a" from "a\0".
            return Ok((key, (0..rest.div_ceil(8) as i64).chain([LENGTH_LIMB]).collect()));
        }
    }
    // SAFETY: the caller's promise.
    let ranks = unsafe { rank(&key.values, strings, key.skipped, ctx) }?;
    (key.values, key.order) = (key.values.with_values(ranks, 4), Order::Unsigned);
    Ok((key, vec![0]))
}

/// The length of the prefix that all valid strings share, and the length of the longest string.
///
/// # Safety
///
/// The key is validated, and has `rows` strings.
unsafe fn measure_strings(key: &Key, rows: usize, ctx: &ExecContext) -> Result<(usize, usize)> {
    let mut found = BufferMut::zeroed(16, ctx, ctx.temp())?;
    let params = LimbQuery { key, limb: LENGTH_LIMB, rows, found: (&mut found).into(), slot: 0 };
    // SAFETY: the caller vouches for the reads, and the kernel writes two words.
    unsafe { FIND_PREFIX.launch(ctx, &params).run_over(rows.div_ceil(PER_THREAD)) }?;
    let found = download_words(&found.freeze(), ctx)?;
    Ok(((MAX_PREFIX - found[0]).min(found[1]), found[1]))
}

/// The statistics of each limb, which this waits for.
///
/// # Safety
///
/// Each key is validated, has `rows` rows, and has the limb that it is paired with.
unsafe fn find_limb_stats(limbs: &[(&Key, i64)], rows: usize, ctx: &ExecContext) -> Result<Vec<LimbStats>> {
    let mut all_stats = BufferMut::zeroed(limbs.len() * 5 * 8, ctx, ctx.temp())?;
    for (slot, &(key, limb)) in limbs.iter().enumerate() {
        let params = LimbQuery { key, limb, rows, found: (&mut all_stats).into(), slot };
        // SAFETY: the caller vouches for the reads, and the kernel writes its five words.
        unsafe { stats_kernel(key.number_width()).launch(ctx, &params).run_over(rows.div_ceil(PER_THREAD)) }?;
    }
    let stats = |&[greatest, inverted_least, set, clear, nulls]: &[usize; 5]| LimbStats {
        // With no valid row, all four are zero.
        least: greatest.min(!inverted_least),
        greatest,
        varying: set & clear,
        has_nulls: nulls != 0,
    };
    Ok(download_words(&all_stats.freeze(), ctx)?.as_chunks().0.iter().map(stats).collect())
}

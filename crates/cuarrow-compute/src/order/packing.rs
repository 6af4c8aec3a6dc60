//! Turning sort keys into as few bits as order them.
//!
//! A key is a series of limbs. Each is surveyed, and becomes a field just wide enough for the values that it has.

use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result};

use super::key::{Key, Order, values_of};
use crate::columns::unsupported;
use crate::cuda::column::Column;
use crate::cuda::kernels::{MERGE_RUNS, PACK_FIELDS, RANK_STRINGS, SURVEY_LIMB};
use crate::cuda::scratch::{fetch_words, values};

// As in key.cuh and pack.cu.
const LENGTH: i64 = -1;
const CONSTANT: i64 = -2;
const FIELDS: usize = 12;
const EACH: usize = 4;

/// Strings up to this long are sorted by their bytes. Longer ones are ranked first.
const LONGEST_UNRANKED: usize = 32;

/// Some bits of the packed key. `kernels/pack.cu` has the formula.
pub(super) struct Field {
    key: Key,
    limb: i64,
    flip: usize,
    least: usize,
    shift: u32,
    first: usize,
    null: usize,
    pub(super) bits: u32,
}

/// What a limb holds over the valid rows.
#[derive(Clone, Copy, Default)]
struct Extent {
    least: usize,
    greatest: usize,
    varying: usize,
    has_nulls: bool,
}

/// The fields that order some rows, the most significant first. This waits for the device.
///
/// # Safety
///
/// The keys are validated, and each has `rows` rows.
pub(super) unsafe fn fields(
    keys: &[DeviceArray],
    options: &[SortOptions],
    rows: usize,
    ctx: &ExecContext,
) -> Result<Vec<Field>> {
    let mut limbs = Vec::new();
    for (index, array) in keys.iter().enumerate() {
        // SAFETY: the caller's promise.
        let (key, own) = unsafe { limbs_of(array, ctx) }?;
        let key = key.with_nan_last(options[index].descending);
        limbs.extend(own.into_iter().map(|limb| (index, key.clone(), limb)));
    }
    // SAFETY: the caller's promise, and the limbs are the keys' own.
    let extents =
        unsafe { survey(&limbs.iter().map(|(_, key, limb)| (key, *limb)).collect::<Vec<_>>(), rows, ctx) }?;
    let (mut fields, mut previous) = (Vec::new(), None);
    for ((index, key, limb), mut extent) in limbs.into_iter().zip(extents) {
        // A key's first limb places its nulls. They take a value beside its range, or a bit if it has none to spare.
        extent.has_nulls &= previous.replace(index) != Some(index);
        if extent.has_nulls && extent.greatest - extent.least == usize::MAX {
            fields.push(Field::new(
                key.clone(),
                CONSTANT,
                Extent { has_nulls: true, ..Extent::default() },
                options[index],
            ));
            extent.has_nulls = false;
        }
        fields.push(Field::new(key, limb, extent, options[index]));
    }
    fields.retain(|field| field.bits > 0);
    Ok(fields)
}

impl Field {
    fn new(key: Key, limb: i64, extent: Extent, options: SortOptions) -> Self {
        let shift = extent.varying.trailing_zeros() % 64;
        let highest = ((extent.greatest - extent.least) >> shift) + usize::from(extent.has_nulls);
        let (flip, least) =
            if options.descending { (usize::MAX, !extent.greatest) } else { (0, extent.least) };
        let (first, null) = match (extent.has_nulls, options.nulls_first) {
            (false, _) => (0, 0),
            (true, true) => (1, 0),
            (true, false) => (0, highest),
        };
        Self { key, limb, flip, least, shift, first, null, bits: 64 - highest.leading_zeros() }
    }
}

/// Takes as many of the least significant fields as one launch can pack into 64 bits.
pub(super) fn next_round(fields: &mut Vec<Field>) -> Vec<Field> {
    let (mut round, mut bits) = (Vec::new(), 0);
    while let Some(field) = fields.pop_if(|field| bits + field.bits <= 64 && round.len() < FIELDS) {
        bits += field.bits;
        round.push(field);
    }
    round
}

/// Packs a round's fields for the rows in `order`, or in their own. Returns the low words, then any high ones.
///
/// # Safety
///
/// The fields' keys have `rows` rows, and `order` is a permutation of those.
pub(super) unsafe fn pack(
    round: &[Field],
    order: Option<&Buffer>,
    rows: usize,
    ctx: &ExecContext,
) -> Result<Vec<Buffer>> {
    let mut bits = 0;
    let launch = PACK_FIELDS.launch(ctx).table(round.iter(), FIELDS, |launch, field| {
        let launch = launch.and(&field.key).and(field.limb).and(field.flip).and(field.least).and(field.shift);
        bits += field.bits;
        launch.and(field.first).and(field.null).and(bits - field.bits)
    });
    // SAFETY: the arguments match, the caller vouches for the reads, and the kernel writes a word for every row.
    unsafe {
        let mut low = values(rows, 4, ctx, ctx.temp())?;
        let mut high = (bits > 32).then(|| values(rows, 4, ctx, ctx.temp())).transpose()?;
        launch.arg(order).arg(rows).arg(&mut low).arg(high.as_mut()).run_over(rows.div_ceil(EACH))?;
        Ok([low].into_iter().chain(high).map(BufferMut::freeze).collect())
    }
}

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
        // SAFETY: the caller's promise.
        let longest = unsafe { survey(&[(&key, LENGTH)], array.len(), ctx) }?[0].greatest;
        if longest <= LONGEST_UNRANKED {
            // Limbs are padded with zeros, so the length tells "a" from "a\0".
            return Ok((key, (0..longest.div_ceil(8) as i64).chain([LENGTH]).collect()));
        }
    }
    // SAFETY: the caller's promise.
    let ranks = unsafe { rank(&key.values, strings, ctx) }?;
    (key.values, key.order) = (key.values.with_values(ranks, 4), Order::Unsigned);
    Ok((key, vec![0]))
}

/// # Safety
///
/// Each key is validated, has `rows` rows, and has the limb beside it.
unsafe fn survey(limbs: &[(&Key, i64)], rows: usize, ctx: &ExecContext) -> Result<Vec<Extent>> {
    let mut extents = BufferMut::zeroed(limbs.len() * 5 * 8, ctx, ctx.temp())?;
    for (slot, &(key, limb)) in limbs.iter().enumerate() {
        let launch = SURVEY_LIMB.launch(ctx).arg(key).arg(limb).arg(rows).arg(&mut extents).arg(slot);
        // SAFETY: the arguments match, the caller vouches for the reads, and the kernel writes its five words.
        unsafe { launch.run_over(rows.div_ceil(EACH)) }?;
    }
    let extent = |&[greatest, not_least, set, clear, nulls]: &[usize; 5]| Extent {
        // With no valid row, all four are zero.
        least: greatest.min(!not_least),
        greatest,
        varying: set & clear,
        has_nulls: nulls != 0,
    };
    Ok(fetch_words(&extents.freeze(), ctx)?.as_chunks().0.iter().map(extent).collect())
}

/// For each string, the number of strings below it.
///
/// # Safety
///
/// The column is validated, and has `rows` rows.
unsafe fn rank(strings: &Column, rows: usize, ctx: &ExecContext) -> Result<Buffer> {
    u32::try_from(rows)
        .map_err(|_| unsupported("a sort key's dictionary must have fewer than 2^32 values"))?;
    let mut sorted = None;
    // SAFETY: the arguments match, and the caller vouches for the reads. Each kernel writes a word for every row:
    // a merge of sorted runs is a permutation.
    unsafe {
        for run in (0..32).map(|power| 1_usize << power).take_while(|&run| run < rows) {
            let (each, mut merged) = ((2 * run).min(8), values(rows, 4, ctx, ctx.temp())?);
            let launch = MERGE_RUNS.launch(ctx).arg(strings).arg(rows).arg(run).arg(each);
            launch.arg(sorted.as_ref()).arg(&mut merged).run_over(rows.div_ceil(each))?;
            sorted = Some(merged.freeze());
        }
        let mut ranks = values(rows, 4, ctx, ctx.temp())?;
        RANK_STRINGS
            .launch(ctx)
            .arg(strings)
            .arg(rows)
            .arg(sorted.as_ref())
            .arg(&mut ranks)
            .run_over(rows)?;
        Ok(ranks.freeze())
    }
}

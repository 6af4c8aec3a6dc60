//! Packing the bit fields of sort keys into words for the radix sort.

use arrow_schema::SortOptions;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result};

use super::limbs::LimbStats;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::key::{Key, select_by_width};
use crate::kernel::BoundedVec;
use crate::kernel::buffers::uninit_values;
use crate::{In, Out, TypedKernel, kernel_params};

kernel_params! {
    /// The bits that one limb of a key adds to the packed key.
    ///
    /// A valid row has the code `(((limb ^ flip) - least) >> shift) + first`, and a null row has the code `null`. The
    /// field is the top `bits` bits of that code.
    #[derive(Clone)]
    pub(super) struct BitField {
        key: Key,
        limb: i64,
        /// All ones for a descending sort, and otherwise zero.
        flip: usize,
        least: usize,
        /// The number of low bits that are the same in every row.
        shift: u32,
        /// The code of the first value in the order. It is 1 if the nulls come before it, and otherwise 0.
        first: usize,
        null: usize,
        pub(super) bits: u32,
        /// The number of low bits of the code that the field leaves out.
        dropped: u32,
    }
}

kernel_params! {
    pub(super) struct Pack<'a> {
        /// The most significant field comes first.
        fields: BoundedVec<&'a BitField, MAX_FIELDS>,
        /// The rows to pack. If this is null, they count up from zero.
        order: In<'a, u32>,
        rows: usize,
        low: Out<'a, u32>,
        high: Out<'a, u32>,
    }
    /// The number of rows that a thread loads at a time.
    const PER_THREAD: usize = 4;
}

builtins! {
    in "pack.cu";
    PACK_8: Pack = "pack_fields<8>";
    PACK_4: Pack = "pack_fields<4>";
    PACK_ANY: Pack = "pack_fields<0>";
}

const MAX_FIELDS: usize = 12;

pub(super) fn kernel_for(number_width: usize) -> &'static TypedKernel<Pack<'static>> {
    select_by_width(number_width, [&PACK_8, &PACK_4, &PACK_ANY])
}

impl BitField {
    pub(super) fn new(key: Key, limb: i64, stats: LimbStats, options: SortOptions) -> Self {
        let shift = stats.varying.trailing_zeros() % 64;
        let highest = ((stats.greatest - stats.least) >> shift) + usize::from(stats.has_nulls);
        let (flip, least) = if options.descending { (usize::MAX, !stats.greatest) } else { (0, stats.least) };
        let (first, null) = match (stats.has_nulls, options.nulls_first) {
            (false, _) => (0, 0),
            (true, true) => (1, 0),
            (true, false) => (0, highest),
        };
        Self { key, limb, flip, least, shift, first, null, bits: 64 - highest.leading_zeros(), dropped: 0 }
    }
}

pub(super) fn bits_of(fields: &[BitField]) -> u32 {
    fields.iter().map(|field| field.bits).sum()
}

/// Splits off as many of the least significant fields as one launch can pack into 64 bits.
pub(super) fn split_round(fields: &[BitField]) -> (&[BitField], &[BitField]) {
    let fits = |count: &usize| bits_of(&fields[fields.len() - count..]) <= 64;
    fields.split_at(fields.len() - (1..=fields.len().min(MAX_FIELDS)).take_while(fits).count())
}

/// The fields that make up the most significant 32 bits of the key, or fewer bits if one launch cannot pack that many
/// fields.
pub(super) fn leading(fields: &[BitField]) -> Vec<BitField> {
    let mut room = 32;
    let cut = |field: &BitField| {
        let bits = field.bits.min(room);
        room -= bits;
        (bits > 0).then(|| BitField { bits, dropped: field.bits - bits, ..field.clone() })
    };
    fields.iter().take(MAX_FIELDS).map_while(cut).collect()
}

/// Packs the fields of one round, for the `rows` rows in `order`, or for the first `rows` rows if it is `None`.
/// Returns the low 32 bits of each row, and then the high 32 bits if the fields need them.
///
/// # Safety
///
/// `round` is not empty, and the keys of its fields have those rows.
pub(super) unsafe fn pack(
    round: &[BitField],
    order: Option<&Buffer>,
    rows: usize,
    ctx: &ExecContext,
) -> Result<Vec<Buffer>> {
    let have_same_width = round.iter().all(|field| field.key.number_width() == round[0].key.number_width());
    let kernel = kernel_for(if have_same_width { round[0].key.number_width() } else { 0 });
    // SAFETY: the caller vouches for the reads, and the kernel writes a word for every row.
    unsafe {
        let mut low = uninit_values(rows, 4, ctx, ctx.temp())?;
        let mut high = (bits_of(round) > 32).then(|| uninit_values(rows, 4, ctx, ctx.temp())).transpose()?;
        let (fields, order) = (round.iter().collect(), order.into());
        let params = Pack { fields, order, rows, low: (&mut low).into(), high: high.as_mut().into() };
        kernel.launch(ctx, &params).run_over(rows.div_ceil(PER_THREAD))?;
        Ok([low].into_iter().chain(high).map(BufferMut::freeze).collect())
    }
}

//! Packing the fields of sort keys into words.

use arrow_schema::SortOptions;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result};

use super::limbs::LimbStats;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::key::{Key, select_by_width};
use crate::kernel::BoundedVec;
use crate::kernel::buffers::uninit_values;
use crate::{In, Out, TypedKernel, kernel_params};

kernel_params! {
    /// Some bits of the packed key: the top `bits` of `((limb ^ flip) - least >> shift) + first`, or of `null`.
    #[derive(Clone)]
    pub(super) struct BitField {
        key: Key,
        limb: i64,
        flip: usize,
        least: usize,
        shift: u32,
        first: usize,
        null: usize,
        pub(super) bits: u32,
        /// How many bits below those are left out.
        dropped: u32,
    }
}

kernel_params! {
    pub(super) struct Pack<'a> {
        /// The most significant comes first.
        fields: BoundedVec<&'a BitField, MAX_FIELDS>,
        /// With none, the rows are packed in their own order.
        order: In<'a, u32>,
        rows: usize,
        low: Out<'a, u32>,
        high: Out<'a, u32>,
    }
    /// The rows that a thread has in flight.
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
        let (flip, least) =
            if options.descending { (usize::MAX, !stats.greatest) } else { (0, stats.least) };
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

/// The most significant 32 bits of some fields, or as many as one launch can pack.
pub(super) fn leading(fields: &[BitField]) -> Vec<BitField> {
    let mut room = 32;
    let cut = |field: &BitField| {
        let bits = field.bits.min(room);
        room -= bits;
        (bits > 0).then(|| BitField { bits, dropped: field.bits - bits, ..field.clone() })
    };
    fields.iter().take(MAX_FIELDS).map_while(cut).collect()
}

/// Packs a round's fields for the `rows` rows in `order`, or for the first ones. Returns the low words, then any
/// high ones.
///
/// # Safety
///
/// There are fields, whose keys have those rows.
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

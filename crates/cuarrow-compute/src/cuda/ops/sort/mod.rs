//! Sorting on a GPU. The keys are packed into the fewest bits that keep their order, and those bits are radix sorted.

mod limbs;
mod pack;
mod rank;
mod ties;

use arrow_schema::{DataType, SortOptions};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};

use self::pack::BitField;
use crate::Kernel;
use crate::columns::{Columns, ColumnsExt};
use crate::cuda::primitives::gather::row_numbers;
use crate::cuda::primitives::radix;
use crate::cuda::primitives::selection::{Selection, row_array};
use crate::kernel::load_in_parallel;
use crate::plan::order::Order;

pub(in crate::cuda) fn kernels() -> Vec<&'static Kernel> {
    [limbs::kernels(), pack::kernels(), rank::kernels(), ties::kernels()].concat()
}

/// The row numbers in sorted order. `keys` has the array to sort by for each of the input's columns.
///
/// # Safety
///
/// The keys are validated, can be ordered, and have the input's rows, which fit a `u32`. Each has its options.
pub(crate) unsafe fn sort_indices(
    input: &impl Columns,
    keys: &[DeviceArray],
    options: &[SortOptions],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let rows = input.rows();
    let key_kernels = keys.iter().flat_map(|key| kernels_for(key.data_type()));
    load_in_parallel(key_kernels.chain(radix::kernels_for(rows)), ctx);
    // SAFETY: the caller's promise.
    let order = unsafe {
        let fields = limbs::fields(keys, options, rows, ctx)?;
        match ties::sort_by_leading_bits(&fields, rows, ctx, out)? {
            Some(order) => order,
            None => sort_by_all_bits(&fields, None, rows, ctx, out)?,
        }
    };
    row_array(rows, order, None)
}

/// The kernels that are likely to be needed to measure and pack a key of this type.
fn kernels_for(data_type: &DataType) -> impl Iterator<Item = &'static Kernel> + use<> {
    let (width, is_dictionary) =
        (data_type.primitive_width().unwrap_or(0), matches!(data_type, DataType::Dictionary(..)));
    let is_text = Order::of(data_type).is_ok_and(|order| order == Order::Bytes);
    let ranking = (is_text && is_dictionary).then(rank::kernels).into_iter().flatten();
    limbs::kernels_for(width, is_text).chain([pack::kernel_for(width).kernel()]).chain(ranking)
}

/// Sorts the `rows` row numbers in `order`, or all rows if it is `None`. Each round sorts by up to 64 bits, starting
/// with the least significant fields.
///
/// # Safety
///
/// The fields' keys have those rows. `order` is a whole allocation.
unsafe fn sort_by_all_bits(
    mut fields: &[BitField],
    mut order: Option<Buffer>,
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Buffer> {
    while !fields.is_empty() {
        let round;
        (fields, round) = pack::split_round(fields);
        let out = if fields.is_empty() { out } else { ctx.temp() };
        // SAFETY: the caller's promise. Each round permutes the last one's order, and has 1 to 64 bits.
        order = Some(unsafe {
            let keys = pack::pack(round, order.as_ref(), rows, ctx)?;
            radix::sort(keys, pack::bits_of(round), order, false, ctx, out)?.order.freeze()
        });
    }
    order.map_or_else(|| row_numbers(&Selection::all(rows), 4, ctx, out), Ok)
}

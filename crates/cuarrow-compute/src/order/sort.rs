//! The order of rows by their keys.

use std::cmp::Ordering;

use arrow_array::{Array, ArrayRef, UInt32Array};
use arrow_ord::ord::{DynComparator, make_comparator};
use arrow_schema::{DataType, SortOptions};
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::key::value_type;
use super::ranks::by_own_order;
use super::{check_keys, packing, radix};
use crate::columns::{Columns, Shape, each, invalid};
use crate::expression::value::{Reader, Value};
use crate::host::{self, is_host};
use crate::select::{Selection, row_numbers};
use crate::validate::prepare;

/// The `UInt32` indices that put rows in order of their keys, the first key first. Equal rows keep their order.
///
/// There is one of `options` for each key. Keys may be of any type that is not nested, or dictionaries of one. Strings
/// go by their bytes, and an ordered dictionary by its order. -0.0 equals 0.0, and all NaNs are one value, which comes after
/// every number in either direction. This waits for the minimum and maximum of each key, and then sorts only the
/// bits that vary.
///
/// ```
/// use arrow_array::record_batch;
/// use arrow_schema::SortOptions;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{sort_indices, take};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int64, [2, 75]), ("to", Utf8, ["IAH", "MIA"]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let order = sort_indices(&flights.project(&[0])?, &[SortOptions::default().desc()], &ctx, ctx.temp())?;
/// let sorted = take(&flights, &order, &ctx, ctx.temp())?;
/// assert_eq!(sorted.to_host(&ctx)?, record_batch!(("delay", Int64, [75, 2]), ("to", Utf8, ["MIA", "IAH"]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn sort_indices(
    keys: &impl Columns,
    options: &[SortOptions],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let _range = Profiled::new("sort_indices");
    let (count, rows) = (keys.arrays().len(), keys.rows());
    check_keys(keys)?;
    if options.len() != count {
        return Err(invalid(format!("there are {count} keys, and options for {}", options.len())));
    }
    prepare(keys, ctx)?;
    if is_host(ctx) {
        let keys = each(keys, |key| by_own_order(key, ctx)?.to_host(ctx))?;
        return DeviceArray::from_host(&on_host(&keys, options, rows)?, ctx, out);
    }
    let keys = each(keys, |key| by_own_order(key, ctx))?;
    // SAFETY: the keys are validated, and all have this many rows.
    let mut fields = unsafe { packing::fields(&keys, options, rows, ctx) }?;
    let mut order = None;
    while !fields.is_empty() {
        let round = packing::next_round(&mut fields);
        let (bits, out) =
            (round.iter().map(|field| field.bits).sum(), if fields.is_empty() { out } else { ctx.temp() });
        // SAFETY: the order is the last round's permutation, and a round has 1 to 64 bits.
        order = Some(unsafe {
            radix::sort(packing::pack(&round, order.as_ref(), rows, ctx)?, bits, order, rows, ctx, out)
        }?);
    }
    let order = order.map_or_else(|| row_numbers(&Selection::all(rows), 4, ctx, out), Ok)?;
    DeviceArray::try_new(DataType::UInt32, rows, None, [order], [])
}

/// Compares two rows of a key on the host.
pub(crate) fn comparator(key: &dyn Array, options: SortOptions) -> Result<DynComparator> {
    if !value_type(key.data_type()).is_floating() {
        return host::call(|| make_comparator(key, key, options));
    }
    // Numbers come before NaN, and nulls before or after both.
    let place = |value: Value<'_>| match value {
        Value::Float(float) if float.is_nan() => (2, 0.0),
        Value::Float(float) => (1, if options.descending { -float } else { float }),
        _ => (if options.nulls_first { 0 } else { 3 }, 0.0),
    };
    let reader = Reader::of(key);
    let places: Vec<(u8, f64)> = (0..key.len()).map(|row| place(reader.get(row))).collect();
    Ok(Box::new(move |a, b| places[a].partial_cmp(&places[b]).unwrap_or(Ordering::Equal)))
}

/// arrow-rs's own sorts are not stable.
fn on_host(keys: &[ArrayRef], options: &[SortOptions], rows: usize) -> Result<UInt32Array> {
    let comparators = keys.iter().zip(options).map(|(key, &options)| comparator(key, options));
    let comparators = comparators.collect::<Result<Vec<_>>>()?;
    let mut order: Vec<u32> = (0..rows as u32).collect();
    order.sort_by(|&a, &b| {
        let mut orderings = comparators.iter().map(|compare| compare(a as usize, b as usize));
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    });
    Ok(order.into())
}

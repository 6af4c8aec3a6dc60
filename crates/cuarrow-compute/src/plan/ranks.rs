//! Replacing the values of a dictionary by numbers, which are quicker to compare. For an ordered dictionary, the
//! number is the value's rank.

use std::collections::HashMap;

use arrow_array::{Array, ArrayRef, Int64Array, UInt32Array};
use arrow_cast::cast;
use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::call_arrow;
use cuarrow_column::dictionary::{concat_dictionaries, merge};
use cuarrow_column::parts::{Parts, mark_checked};
use cuarrow_memory::{ExecContext, Result};

use super::order::values_of;
use super::types::is_bytes;
use crate::cpu::rows::RowBytes;
use crate::errors::invalid;
use crate::ops::validate_for_kernels;

/// Some ordered dictionary arrays, ranked in one order that agrees with the order of each.
pub(crate) struct Ranks {
    /// The arrays, validated, with each dictionary value replaced by its `Int64` rank. The ranks are on `ctx.temp()`.
    pub(crate) arrays: Vec<DeviceArray>,
    /// The value that has each rank.
    values: ArrayRef,
}

impl Ranks {
    /// Ranks the arrays. This downloads the dictionaries' values, and fails if their orders conflict.
    pub(crate) fn of(arrays: &[DeviceArray], ctx: &ExecContext) -> Result<Self> {
        let values: Vec<_> = arrays.iter().map(|array| array.children()[0].clone()).collect();
        if let Some(pair) = values.windows(2).find(|pair| pair[0].data_type() != pair[1].data_type()) {
            let (a, b) = (pair[0].data_type(), pair[1].data_type());
            return Err(invalid(format!("ordered dictionaries of {a} and of {b} have no common order")));
        }
        let all = concat_dictionaries(&values, ctx)?;
        let merged = merge(&all, &values.iter().map(DeviceArray::len).collect::<Vec<_>>(), true)?;
        let ranks =
            Int64Array::new(merged.positions.iter().map(|&rank| rank as i64).collect(), all.logical_nulls());
        let (ranks, mut first) = (DeviceArray::from_host(&ranks, ctx, ctx.temp())?, 0);
        let with_ranks = |array: &DeviceArray| {
            let len = array.children()[0].len();
            first += len;
            with_values(array, ranks.slice(first - len, len)?, ctx)
        };
        Ok(Self { arrays: arrays.iter().map(with_ranks).collect::<Result<_>>()?, values: merged.values })
    }

    /// The rank of a single value of the dictionaries' value type, or `None` if no dictionary has it.
    pub(crate) fn find(&self, value: &dyn Array) -> Result<Option<i64>> {
        let (all, count) =
            (call_arrow(|| arrow_select::concat::concat(&[&self.values, value]))?, self.values.len());
        let position = merge(&all, &[count, 1], false)?.positions[count];
        Ok((position < count).then_some(position as i64))
    }
}

/// The array to sort by in place of `array`. That is its ranks if it is an ordered dictionary, and otherwise `array`
/// itself.
pub(crate) fn sort_key_of(array: &DeviceArray, ctx: &ExecContext) -> Result<DeviceArray> {
    if !array.is_ordered() {
        return Ok(array.clone());
    }
    Ok(Ranks::of(std::slice::from_ref(array), ctx)?.arrays.swap_remove(0))
}

/// A key that puts rows in the same groups as `key`. If `key` is a dictionary of text with many rows for each value,
/// each value is replaced by a number. The text is then compared once, and not in every row. Doing so downloads the
/// values.
pub(crate) fn with_numbered_values(key: &DeviceArray, ctx: &ExecContext) -> Result<DeviceArray> {
    /// A GPU compares about this many strings in the time that the CPU takes to compare one.
    const MIN_ROWS_PER_VALUE: usize = 256;
    let values = values_of(key);
    if !is_bytes(values.data_type()) || values.len() >= key.len() / MIN_ROWS_PER_VALUE {
        return Ok(key.clone());
    }
    let values = values.to_host(ctx)?;
    let (text, mut known) = (RowBytes::of(&values), HashMap::new());
    let number = |row| values.is_valid(row).then(|| *known.entry(text.get(row)).or_insert(row as u32));
    let numbers: UInt32Array = (0..values.len()).map(number).collect();
    let narrowest = match values.len() {
        ..=0x100 => DataType::UInt8,
        0x101..=0x10000 => DataType::UInt16,
        _ => DataType::UInt32,
    };
    with_values(
        key,
        DeviceArray::from_host(&call_arrow(|| cast(&numbers, &narrowest))?, ctx, ctx.temp())?,
        ctx,
    )
}

/// The dictionary array with its values replaced by `values`, which have a fixed width and the same length as the old
/// values. The keys are validated.
fn with_values(array: &DeviceArray, values: DeviceArray, ctx: &ExecContext) -> Result<DeviceArray> {
    let DataType::Dictionary(key, _) = array.data_type() else { return Ok(array.clone()) };
    validate_for_kernels(array, ctx)?;
    let replaced = Parts {
        data_type: DataType::Dictionary(key.clone(), values.data_type().clone().into()),
        offset: array.offset(),
        len: array.len(),
        null_count: array.known_null_count(),
        validity: array.validity().cloned(),
        buffers: array.buffers().into(),
        children: vec![values],
    };
    // SAFETY: on a GPU, the keys have been validated against the same number of values. The host device checks what
    // it reads.
    replaced.build().inspect(|replaced| unsafe { mark_checked(replaced) })
}

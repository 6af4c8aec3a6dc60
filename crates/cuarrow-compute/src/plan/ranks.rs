//! Ordered dictionaries, with each value replaced by its place in their order.

use arrow_array::{Array, ArrayRef, Int64Array};
use arrow_schema::DataType;
use cuarrow_column::__private::{concat_dictionaries, mark_checked, merge};
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::Parts;
use cuarrow_memory::{ExecContext, Result};

use crate::cpu::call;
use crate::errors::invalid;
use crate::ops::prepare;

/// Ordered dictionary arrays, ranked in the one order that they all keep.
pub(crate) struct Ranks {
    /// The arrays, validated. Their values are now `Int64` ranks on `ctx.temp()`.
    pub(crate) arrays: Vec<DeviceArray>,
    /// The value that has each rank.
    values: ArrayRef,
}

impl Ranks {
    /// This downloads the dictionaries' values.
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
            let (DataType::Dictionary(key, _), len) = (array.data_type(), array.children()[0].len()) else {
                return Ok(array.clone());
            };
            prepare(array, ctx)?;
            first += len;
            let ranked = Parts {
                data_type: DataType::Dictionary(key.clone(), DataType::Int64.into()),
                offset: array.offset(),
                len: array.len(),
                null_count: array.known_null_count(),
                validity: array.validity().cloned(),
                buffers: array.buffers().into(),
                children: vec![ranks.slice(first - len, len)?],
            };
            // SAFETY: on a GPU the keys have been validated, against as many values. The host device checks what it reads.
            ranked.build().inspect(|ranked| unsafe { mark_checked(ranked) })
        };
        Ok(Self { arrays: arrays.iter().map(with_ranks).collect::<Result<_>>()?, values: merged.values })
    }

    /// The rank of one value, which has the dictionaries' type.
    pub(crate) fn find(&self, value: &dyn Array) -> Result<Option<i64>> {
        let (all, count) =
            (call(|| arrow_select::concat::concat(&[&self.values, value]))?, self.values.len());
        let position = merge(&all, &[count, 1], false)?.positions[count];
        Ok((position < count).then_some(position as i64))
    }
}

/// An array whose values sort as this one's rows should: the array itself, unless it is an ordered dictionary.
pub(crate) fn by_own_order(array: &DeviceArray, ctx: &ExecContext) -> Result<DeviceArray> {
    if !array.is_ordered() {
        return Ok(array.clone());
    }
    Ok(Ranks::of(std::slice::from_ref(array), ctx)?.arrays.swap_remove(0))
}

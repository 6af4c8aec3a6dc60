//! Checking the sides of a join, and their keys.

use std::collections::HashSet;

use cuarrow_column::parts::check_same_type;
use cuarrow_column::parts::in_column;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ExecContext, Result};

use super::{JoinOptions, JoinType};
use crate::batch::{column_indices, replace_arrays};
use crate::col;
use crate::columns::check_device;
use crate::errors::invalid;
use crate::ops::evaluate;
use crate::ops::keys::{check_row_limit, validated_keys};
use crate::plan::join::check_comparable;
use crate::plan::order::value_type;

/// One side of a join.
pub(super) struct JoinInput {
    pub(super) batch: DeviceRecordBatch,
    /// The positions of the keys in the batch.
    pub(super) on: Vec<usize>,
    pub(super) keys: DeviceRecordBatch,
}

impl JoinInput {
    /// Checks a side and validates its keys. `side` names it in errors.
    pub(super) fn new(
        side: &str,
        batch: &DeviceRecordBatch,
        on: &[impl AsRef<str>],
        ctx: &ExecContext,
    ) -> Result<Self> {
        if on.is_empty() {
            return Err(invalid("there must be at least one key"));
        }
        check_row_limit(side, batch.num_rows())?;
        let checked = || {
            check_device(batch, ctx)?;
            let on = column_indices(batch, on)?;
            Ok(Self { batch: batch.clone(), keys: validated_keys(batch, &on, ctx)?, on })
        };
        checked().map_err(|error: Error| error.context(side))
    }

    /// Checks the left side, and that its keys can be compared with the keys of `right`.
    pub(super) fn left_of(
        right: &Self,
        left: &DeviceRecordBatch,
        options: &JoinOptions,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let right_fields = right.keys.schema_ref().fields();
        let same_names = || right_fields.iter().map(|field| field.name().clone()).collect();
        let on: Vec<_> = options.left_on.clone().unwrap_or_else(same_names);
        if on.len() != right.on.len() {
            let (left, right) = (on.len(), right.on.len());
            return Err(invalid(format!("the left side has {left} keys, and the right side {right}")));
        }
        let left = Self::new("the left side", left, &on, ctx)?;
        for (left_key, right_key) in left.keys.schema_ref().fields().iter().zip(right_fields) {
            check_comparable(left_key, right_key)?;
            if options.how == JoinType::Full {
                let why = "a full join puts the keys of both sides in one column, so give them one type before they are uploaded";
                check_same_type(left_key, right_key)
                    .map_err(|error| in_column(right_key, error).context(why))?;
            }
        }
        if options.how == JoinType::Full && left.on.iter().collect::<HashSet<_>>().len() < left.on.len() {
            return Err(invalid(
                "a full join puts each right key in the column of its left key, so those must all differ",
            ));
        }
        Ok(left)
    }

    /// The columns that are not keys.
    pub(super) fn payload(&self) -> Result<DeviceRecordBatch> {
        let others = (0..self.batch.num_columns()).filter(|position| !self.on.contains(position));
        self.batch.project(&others.collect::<Vec<_>>())
    }

    /// The keys, with each integer key cast to the type that it has in `other`. A value that does not fit becomes
    /// null, and so matches nothing.
    pub(super) fn keys_cast_to_match(&self, other: &Self, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
        let convert = |(position, (key_array, other_key)): (usize, (&DeviceArray, &DeviceArray))| {
            let to = value_type(other_key.data_type());
            if !to.is_integer() || to == value_type(key_array.data_type()) {
                return Ok(key_array.clone());
            }
            let key = self.keys.project(&[position])?;
            evaluate(&col(key.schema_ref().field(0).name()).try_cast(to.clone()), &key, ctx, ctx.temp())
        };
        let arrays = self.keys.columns().iter().zip(other.keys.columns()).enumerate().map(convert);
        replace_arrays(&self.keys, arrays.collect::<Result<_>>()?)
    }
}

//! Probing the hash table of a join, and putting its result together.

use std::collections::HashSet;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef};
use cuarrow_base::Count;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::index::JoinIndex;
use super::input::JoinInput;
use super::{JoinOptions, JoinType};
use crate::batch::{batch_of, fields_and_arrays, nullable};
use crate::columns::with_column_name;
use crate::errors::invalid;
use crate::ops::keys::take_unchecked;
use crate::ops::{concat, filter, validate_for_kernels};
use crate::plan::join::{KeepUnmatched, Pairs, Side};

/// A join whose hash table has been built from the keys of one side. The other side probes it.
pub(super) struct JoinProbe<'a> {
    pub(super) left: &'a JoinInput,
    pub(super) right: &'a JoinInput,
    pub(super) index: &'a JoinIndex,
    pub(super) is_left_built: bool,
    pub(super) options: &'a JoinOptions,
    pub(super) ctx: &'a ExecContext,
    pub(super) out: &'a Resource,
}

impl JoinProbe<'_> {
    /// Probes the table and assembles the result. `keys` are the probe side's keys, from
    /// [`JoinInput::keys_cast_to_match`].
    pub(super) fn run(&self, keys: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        use JoinType::*;
        let (how, ctx) = (self.options.how, self.ctx);
        if let Semi | Anti = how {
            let [side, _] = self.swapped([Side::Probe, Side::Build]);
            // SAFETY: the keys of both sides are validated and comparable, and integers have been given one type.
            let mask = unsafe { self.index.mask(keys, side, how == Semi, ctx) }?;
            return filter(&self.left.batch, &mask, ctx, self.out);
        }
        let (keeps_left, keeps_right) = (matches!(how, Left | Full), matches!(how, Right | Full));
        let left = if keeps_right { self.left.payload()? } else { self.left.batch.clone() };
        let right = if how == Right { self.right.batch.clone() } else { self.right.payload()? };
        let right = self.with_suffixes(&right, if how == Right { &left } else { &self.left.batch })?;

        let [probe, build] = self.swapped([keeps_left, keeps_right]);
        // SAFETY: the keys are as for the mask above. `JoinInput::new` has checked that the row numbers of both sides
        // fit a `u32`, and only a semi or an anti join builds an index without `needs_pairs`.
        let pairs = unsafe { self.index.pairs(keys, KeepUnmatched { probe, build }, ctx) }?;
        let [left_rows, right_rows] = self.swapped([pairs.probe.as_ref(), Some(&pairs.build)]);
        let assemble = || {
            let mut left = self.take_rows(&left, left_rows, keeps_right)?;
            if how == Full {
                left = self.with_merged_keys(left, &pairs)?;
            }
            batch_of(
                left.into_iter().chain(self.take_rows(&right, right_rows, keeps_left)?),
                pairs.build.len(),
            )
        };
        assemble().map_err(|error| error.context(format!("a join of {} rows", Count(pairs.build.len()))))
    }

    /// Turns `[left, right]` into `[probe, build]`, or `[probe, build]` into `[left, right]`.
    fn swapped<T>(&self, [a, b]: [T; 2]) -> [T; 2] {
        if self.is_left_built { [b, a] } else { [a, b] }
    }

    /// `right`, with the suffix appended to each name that `left` has too. Fails if the new name is also taken.
    fn with_suffixes(
        &self,
        right: &DeviceRecordBatch,
        left: &DeviceRecordBatch,
    ) -> Result<DeviceRecordBatch> {
        let names_in = |batch: &DeviceRecordBatch| -> HashSet<String> {
            batch.schema_ref().fields().iter().map(|field| field.name().clone()).collect()
        };
        let (of_left, of_right) = (names_in(left), names_in(right));
        let rename = |(field, array): (FieldRef, DeviceArray)| {
            if !of_left.contains(field.name()) {
                return Ok((field, array));
            }
            let name = format!("{}{}", field.name(), self.options.suffix);
            if of_left.contains(&name) || of_right.contains(&name) {
                return Err(invalid(format!("two columns would be named {name:?}: choose another suffix")));
            }
            Ok((Arc::new(Field::clone(&field).with_name(name)), array))
        };
        batch_of(fields_and_arrays(right).map(rename).collect::<Result<Vec<_>>>()?, right.num_rows())
    }

    /// Gathers some columns of one side, at the rows that [`Pairs`] gives for that side. With no `rows`, they are
    /// shared.
    fn take_rows(
        &self,
        columns: &DeviceRecordBatch,
        rows: Option<&DeviceArray>,
        may_get_nulls: bool,
    ) -> Result<Vec<(FieldRef, DeviceArray)>> {
        let picked = match rows {
            // SAFETY: the pairs have rows of this side, or nulls.
            Some(rows) => unsafe { take_unchecked(columns, rows, self.ctx, self.out) }?,
            None => validate_for_kernels(columns, self.ctx).map(|()| columns.clone())?,
        };
        let allow_nulls = |(field, array): (FieldRef, DeviceArray)| match may_get_nulls {
            true => (nullable(&field), array),
            false => (field, array),
        };
        Ok(fields_and_arrays(&picked).map(allow_nulls).collect())
    }

    /// Inserts the key columns of a full join among the left side's other `columns`. Each key comes from the probe
    /// side, except in the unmatched build rows at the end.
    fn with_merged_keys(
        &self,
        mut columns: Vec<(FieldRef, DeviceArray)>,
        pairs: &Pairs,
    ) -> Result<Vec<(FieldRef, DeviceArray)>> {
        let ([probe, build], ctx) = (self.swapped([self.left, self.right]), self.ctx);
        let probed = pairs.build.len() - pairs.unmatched_build;
        let mut keys: Vec<_> = self.left.on.iter().copied().zip(0..).collect();
        keys.sort_unstable();
        for (position, key) in keys {
            let [of_probe, of_build] = [probe, build].map(|side| &side.keys.columns()[key]);
            // SAFETY: the pairs have rows of each side, or nulls.
            let parts = unsafe {
                let first = match &pairs.probe {
                    Some(rows) => take_unchecked(of_probe, &rows.slice(0, probed)?, ctx, ctx.temp())?,
                    None => of_probe.clone(),
                };
                [
                    first,
                    take_unchecked(
                        of_build,
                        &pairs.build.slice(probed, pairs.unmatched_build)?,
                        ctx,
                        ctx.temp(),
                    )?,
                ]
            };
            let merged = concat(&parts, ctx, self.out)
                .map_err(|error| with_column_name(&self.left.keys, key, error))?;
            columns.insert(position, (nullable(self.left.keys.schema_ref().field(key)), merged));
        }
        Ok(columns)
    }
}

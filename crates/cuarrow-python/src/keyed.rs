//! The operations that pick or pair rows by their keys, behind `cuarrow.compute`, which documents them.

use std::collections::HashMap;

use cuarrow::Result;
use cuarrow::arrow::compute::SortOptions;
use cuarrow::arrow::datatypes::Field;
use cuarrow::column::DeviceArray;
use cuarrow::column::metadata::VALUES_PREFIX;
use cuarrow::compute::{self as core, JoinOptions, JoinType};
use pyo3::prelude::*;

use crate::array::Array;
use crate::batch::RecordBatch;
use crate::compute::{as_strs, run_operation};
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::resources::Resource;
use crate::waiting::wait_for_inputs;

/// The type of a join, the names of the left's keys, and the suffix.
#[derive(FromPyObject)]
pub struct JoinArguments(String, Option<Vec<String>>, String);

impl JoinArguments {
    fn parse(&self) -> Result<JoinOptions> {
        let Self(how, left_on, suffix) = self;
        let how = match how.as_str() {
            "inner" => JoinType::Inner,
            "left" => JoinType::Left,
            "right" => JoinType::Right,
            "full" => JoinType::Full,
            "semi" => JoinType::Semi,
            "anti" => JoinType::Anti,
            other => {
                return Err(invalid(format!(
                    "how must be inner, left, right, full, semi or anti, not {other:?}"
                )));
            }
        };
        let options = JoinOptions::new(how).suffix(suffix);
        Ok(match left_on {
            Some(names) => options.left_on(&as_strs(names)),
            None => options,
        })
    }
}

#[pyfunction]
pub fn join(
    py: Python<'_>,
    left: &RecordBatch,
    right: &RecordBatch,
    on: Vec<String>,
    options: JoinArguments,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &(left.0.clone(), right.0.clone()))?;
        core::join(&left.0, &right.0, &as_strs(&on), options.parse()?, ctx, out)
    })
    .map(RecordBatch)
}

#[pyclass(module = "cuarrow._native", frozen)]
pub struct JoinTable(core::JoinTable);

#[pymethods]
impl JoinTable {
    #[new]
    fn new(
        py: Python<'_>,
        right: &RecordBatch,
        on: Vec<String>,
        ctx: &ExecContext,
        out: Option<&Resource>,
    ) -> Raises<Self> {
        run_operation(py, ctx, out, |ctx, out| {
            wait_for_inputs(ctx.stream(), &right.0)?;
            core::JoinTable::new(&right.0, &as_strs(&on), ctx, out)
        })
        .map(Self)
    }

    fn join(
        &self,
        py: Python<'_>,
        left: &RecordBatch,
        options: JoinArguments,
        ctx: &ExecContext,
        out: Option<&Resource>,
    ) -> Raises<RecordBatch> {
        run_operation(py, ctx, out, |ctx, out| {
            wait_for_inputs(ctx.stream(), &left.0)?;
            self.0.join(&left.0, options.parse()?, ctx, out)
        })
        .map(RecordBatch)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

/// Each key has its name, whether it is descending, and whether its nulls come first.
#[pyfunction]
pub fn sort(
    py: Python<'_>,
    batch: &RecordBatch,
    by: Vec<(String, bool, bool)>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let by = by
        .iter()
        .map(|&(ref name, descending, nulls_first)| (&**name, SortOptions { descending, nulls_first }));
    let by: Vec<_> = by.collect();
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &batch.0).and_then(|()| core::sort(&batch.0, &by, ctx, out))
    })
    .map(RecordBatch)
}

#[pyfunction]
pub fn top_k(
    py: Python<'_>,
    batch: &RecordBatch,
    k: usize,
    by: Vec<(String, bool)>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let by: Vec<_> = by.iter().map(|(name, descending)| (name.as_str(), *descending)).collect();
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &batch.0).and_then(|()| core::top_k(&batch.0, k, &by, ctx, out))
    })
    .map(RecordBatch)
}

#[pyfunction]
pub fn distinct(
    py: Python<'_>,
    batch: &RecordBatch,
    on: Vec<String>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &batch.0)
            .and_then(|()| core::distinct(&batch.0, &as_strs(&on), ctx, out))
    })
    .map(RecordBatch)
}

#[pyfunction]
pub fn encode(py: Python<'_>, array: &Array, ctx: &ExecContext, out: Option<&Resource>) -> Raises<Array> {
    let encoded = run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &array.array).and_then(|()| core::encode(&array.array, ctx, out))
    })?;
    Ok(if encoded.data_type() == array.array.data_type() {
        array.with_same_type(encoded)
    } else if array.field.extension_type_name().is_some() {
        dictionary_of(&array.field, encoded)
    } else {
        Array::unnamed(encoded)
    })
}

/// A dictionary array whose values have the extension type that `values` names.
fn dictionary_of(values: &Field, array: DeviceArray) -> Array {
    // arrow-rs has no field for a dictionary's values. An export moves the keys with this prefix to them.
    let metadata =
        values.metadata().iter().map(|(key, value)| (format!("{VALUES_PREFIX}{key}"), value.clone()));
    let field =
        Field::new("", array.data_type().clone(), true).with_metadata(metadata.collect::<HashMap<_, _>>());
    Array::new(array, &field.into())
}

//! The operations behind `cuarrow.compute`, which documents them.

use std::path::PathBuf;

use cuarrow::arrow::compute::SortOptions;
use cuarrow::column::HoldsBuffers;
use cuarrow::column::{DeviceArray, DeviceRecordBatch};
use cuarrow::compute::{self as core, Columns};
use cuarrow::{Result, memory};
use pyo3::prelude::*;

use crate::array::Array;
use crate::batch::RecordBatch;
use crate::buffer::Buffer;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::expression::Expr;
use crate::place::output;
use crate::resources::Resource;
use crate::waiting::{detached, wait_for_inputs};

#[derive(FromPyObject)]
pub enum Input {
    Array(Py<Array>),
    RecordBatch(Py<RecordBatch>),
}

#[derive(IntoPyObject)]
pub enum Output {
    Array(Array),
    Batch(RecordBatch),
}

/// An array or a batch. An operation's result is of the same class as its input.
trait Operand: Sync {
    type Columns: Columns + HoldsBuffers;

    fn columns(&self) -> &Self::Columns;

    fn wrap_result(&self, result: Self::Columns) -> Output;
}

impl Operand for Array {
    type Columns = DeviceArray;

    fn columns(&self) -> &DeviceArray {
        &self.array
    }

    fn wrap_result(&self, result: DeviceArray) -> Output {
        Output::Array(if result.data_type() == self.array.data_type() {
            self.with_same_type(result)
        } else {
            Array::unnamed(result)
        })
    }
}

impl Operand for RecordBatch {
    type Columns = DeviceRecordBatch;

    fn columns(&self) -> &DeviceRecordBatch {
        &self.0
    }

    fn wrap_result(&self, result: DeviceRecordBatch) -> Output {
        Output::Batch(Self(result))
    }
}

/// Evaluates the body with `$name` as whichever operand the input is.
macro_rules! either {
    ($name:ident => $body:expr) => {
        match &$name {
            Input::Array($name) => either!(@ $name => $body),
            Input::RecordBatch($name) => either!(@ $name => $body),
        }
    };
    (@ $name:ident => $body:expr) => {{
        let $name = $name.get();
        $body
    }};
}

/// Runs an operation without the GIL, with the default resource if there is no `out`.
pub fn run_operation<T: Send>(
    py: Python<'_>,
    ctx: &ExecContext,
    out: Option<&Resource>,
    work: impl FnOnce(&memory::ExecContext, &memory::Resource) -> Result<T> + Send,
) -> Raises<T> {
    detached(py, || work(&ctx.0, &output(&ctx.0, out)?))
}

pub fn as_strs(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

#[pyfunction]
pub fn filter(
    py: Python<'_>,
    input: Input,
    mask: &Array,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Output> {
    run_operation(py, ctx, out, |ctx, out| {
        either!(input => {
            wait_for_inputs(ctx.stream(), &(input.columns().clone(), mask.array.clone()))?;
            Ok(input.wrap_result(core::filter(input.columns(), &mask.array, ctx, out)?))
        })
    })
}

#[pyfunction]
pub fn take(
    py: Python<'_>,
    input: Input,
    indices: &Array,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Output> {
    run_operation(py, ctx, out, |ctx, out| {
        either!(input => {
            wait_for_inputs(ctx.stream(), &(input.columns().clone(), indices.array.clone()))?;
            Ok(input.wrap_result(core::take(input.columns(), &indices.array, ctx, out)?))
        })
    })
}

#[pyfunction]
pub fn compact(py: Python<'_>, input: Input, ctx: &ExecContext, out: Option<&Resource>) -> Raises<Output> {
    run_operation(py, ctx, out, |ctx, out| {
        either!(input => {
            wait_for_inputs(ctx.stream(), input.columns())?;
            Ok(input.wrap_result(core::compact(input.columns(), ctx, out)?))
        })
    })
}

#[pyfunction]
pub fn evaluate(
    py: Python<'_>,
    expr: &Expr,
    batch: &RecordBatch,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    run_operation(py, ctx, out, |ctx, out| core::evaluate(&expr.expr, &batch.0, ctx, out)).map(Array::unnamed)
}

#[pyfunction]
pub fn offsets(
    py: Python<'_>,
    lengths: &Array,
    large: bool,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    let offsets = if large { core::offsets::<i64> } else { core::offsets::<i32> };
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &lengths.array).and_then(|()| offsets(&lengths.array, ctx, out))
    })
    .map(|(offsets, _)| Array::unnamed(offsets))
}

#[pyfunction]
pub fn cumulative_sum(
    py: Python<'_>,
    array: &Array,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    core::check_summable(&array.field)?;
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &array.array)
            .and_then(|()| core::cumulative_sum(&array.array, ctx, out))
    })
    .map(Array::unnamed)
}

#[pyfunction]
pub fn validity(
    py: Python<'_>,
    arrays: Vec<Py<Array>>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Option<Buffer>> {
    run_operation(py, ctx, out, |ctx, out| {
        core::validity(arrays.iter().map(|array| &array.get().array), ctx, out)
    })
    .map(|bitmap| bitmap.map(Buffer))
}

/// Runs the reduction that has this name in `cuarrow.compute`.
#[pyfunction]
pub fn reduce(
    py: Python<'_>,
    name: &str,
    input: Input,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Output> {
    if let (Input::Array(array), "sum" | "sum_checked") = (&input, name) {
        core::check_summable(&array.get().field)?;
    }
    let result = run_operation(py, ctx, out, |ctx, out| {
        either!(input => {
            let columns = input.columns();
            Ok(input.wrap_result(match name {
                "sum" => wait_for_inputs(ctx.stream(), columns).and_then(|()| core::sum(columns, ctx, out)),
                "sum_checked" => wait_for_inputs(ctx.stream(), columns).and_then(|()| core::sum_checked(columns, ctx, out)),
                "min" => core::min(columns, ctx, out),
                "max" => core::max(columns, ctx, out),
                _ => core::count(columns, ctx, out),
            }?))
        })
    })?;
    Ok(match result {
        Output::Array(count) if name == "count" => {
            Output::Array(Array { is_reduction: true, ..Array::unnamed(count.array) })
        }
        Output::Array(value) => Output::Array(Array { is_reduction: true, ..value }),
        batch => batch,
    })
}

#[pyfunction]
pub fn sort_indices(
    py: Python<'_>,
    keys: Input,
    options: Vec<(bool, bool)>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    let options: Vec<_> = options
        .into_iter()
        .map(|(descending, nulls_first)| SortOptions { descending, nulls_first })
        .collect();
    run_operation(py, ctx, out, |ctx, out| {
        either!(keys => wait_for_inputs(ctx.stream(), keys.columns()).and_then(|()| core::sort_indices(keys.columns(), &options, ctx, out)))
    })
    .map(Array::unnamed)
}

#[pyfunction]
pub fn hash_partition(
    py: Python<'_>,
    input: Input,
    keys: Input,
    partitions: usize,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Vec<Output>> {
    run_operation(py, ctx, out, |ctx, out| {
        either!(input => either!(keys => {
            wait_for_inputs(ctx.stream(), &(input.columns().clone(), keys.columns().clone()))?;
            let parts = core::hash_partition(input.columns(), keys.columns(), partitions, ctx, out)?;
            Ok(parts.into_iter().map(|part| input.wrap_result(part)).collect())
        }))
    })
}

#[pyfunction]
pub fn null_count(py: Python<'_>, array: &Array, ctx: &ExecContext) -> Raises<usize> {
    let count = || {
        wait_for_inputs(ctx.0.stream(), &array.array).and_then(|()| core::null_count(&array.array, &ctx.0))
    };
    // A row of a dictionary, a union or runs may stand for a null in a child.
    let known = array.array.known_null_count().filter(|_| array.array.children().is_empty());
    known.map_or_else(|| detached(py, count), Ok)
}

#[pyfunction]
pub fn validate(py: Python<'_>, input: Input, ctx: &ExecContext) -> Raises<()> {
    detached(
        py,
        || either!(input => wait_for_inputs(ctx.0.stream(), input.columns()).and_then(|()| core::validate(input.columns(), &ctx.0))),
    )
}

#[pyfunction]
pub fn set_nvrtc_folders(folders: Vec<PathBuf>) {
    // SAFETY: the package passes only the folders of NVIDIA's wheels, which are as trusted as any module on `sys.path`.
    unsafe { core::set_nvrtc_folders(folders) };
}

/// Compiles an empty kernel, which needs no GPU.
#[pyfunction]
pub fn try_nvrtc(py: Python<'_>, architecture: u32) -> Raises<()> {
    detached(py, || {
        core::Kernel::from_source("empty", r#"extern "C" __global__ void empty() {}"#)
            .compile(architecture)
            .map(drop)
    })
}

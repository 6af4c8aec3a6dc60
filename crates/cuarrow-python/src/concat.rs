//! Concatenating arrays or batches, for `compute.concat` and for the chunks of a stream.

use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::DeviceArray;
use cuarrow::column::parts::{Layout, check_same_type, child_types};
use cuarrow::{Result, compute, memory};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::batch::RecordBatch;
use crate::compute::{Output, run_operation};
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::interpreter::Any;
use crate::resources::Resource;
use crate::waiting::wait_for_inputs;

/// `inputs` is a list of arrays, or a list of batches.
#[pyfunction]
pub fn concat(inputs: Any<'_, '_>, ctx: &ExecContext, out: Option<&Resource>) -> Raises<Output> {
    let py = inputs.py();
    if let Ok(arrays) = inputs.extract::<Vec<Py<Array>>>() {
        let (first, arrays) = of_one_type(&arrays)?;
        return run_operation(py, ctx, out, |ctx, out| {
            wait_for_inputs(ctx.stream(), &arrays)?;
            Ok(Output::Array(first.with_same_type(compute::concat(&arrays, ctx, out)?)))
        });
    }
    let batches: Vec<Py<RecordBatch>> = inputs
        .extract()
        .map_err(|_| PyTypeError::new_err("the parts must all be cuarrow's arrays, or all be its batches"))?;
    run_operation(py, ctx, out, |ctx, out| {
        let batches: Vec<_> = batches.iter().map(|batch| batch.get().0.clone()).collect();
        wait_for_inputs(ctx.stream(), &batches)?;
        Ok(Output::Batch(RecordBatch(compute::concat(&batches, ctx, out)?)))
    })
}

/// As [`concat`], but the result shares nothing with the chunks unless it is on `out` already.
#[pyfunction]
pub fn concat_chunks(
    py: Python<'_>,
    chunks: Vec<Py<Array>>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    let (first, chunks) = of_one_type(&chunks)?;
    run_operation(py, ctx, out, |ctx, out| {
        wait_for_inputs(ctx.stream(), &chunks)?;
        Ok(first.with_same_type(concat_onto(&chunks, ctx, out)?))
    })
}

/// The first array, and the data of them all.
fn of_one_type(arrays: &[Py<Array>]) -> Result<(&Array, Vec<DeviceArray>)> {
    let first = arrays.first().ok_or_else(|| invalid("there is nothing to concatenate"))?.get();
    for (index, array) in arrays.iter().enumerate() {
        check_same_type(&first.field, &array.get().field)
            .map_err(|error| error.context(format!("input {index}")))?;
    }
    Ok((first, arrays.iter().map(|array| array.get().array.clone()).collect()))
}

/// `concat` shares the bytes that views point at. Moving those bytes to `out` may replace the views, so the first views are
/// temporaries. The other columns of a table go straight to `out`.
fn concat_onto(
    chunks: &[DeviceArray],
    ctx: &memory::ExecContext,
    out: &memory::Resource,
) -> Result<DeviceArray> {
    match chunks[0].data_type() {
        data_type if !has_views(data_type) => compute::concat(chunks, ctx, out)?.ensure_on(ctx, out),
        table @ DataType::Struct(fields)
            if chunks.iter().all(|chunk| chunk.known_null_count() == Some(0)) =>
        {
            let column = |index: usize| {
                let parts =
                    chunks.iter().map(|chunk| chunk.children()[index].slice(chunk.offset(), chunk.len()));
                concat_onto(&parts.collect::<Result<Vec<_>>>()?, ctx, out)
            };
            let columns = (0..fields.len()).map(column).collect::<Result<Vec<_>>>()?;
            DeviceArray::try_new(table.clone(), columns[0].len(), None, [], columns)
        }
        _ => compute::concat(chunks, ctx, ctx.temp())?.ensure_on(ctx, out),
    }
}

fn has_views(data_type: &DataType) -> bool {
    matches!(Layout::of(data_type), Ok(Layout::Views)) || child_types(data_type).into_iter().any(has_views)
}

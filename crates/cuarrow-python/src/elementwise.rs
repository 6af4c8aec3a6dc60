//! The function behind `cuarrow.compute.Elementwise`, which documents it.

use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::compute::{self as core, Operand};
use pyo3::prelude::*;

use crate::array::Array;
use crate::compute::run_operation;
use crate::device::ExecContext;
use crate::error::Raises;
use crate::expression::literal;
use crate::interpreter::Any;
use crate::resources::Resource;
use crate::types::field_from;
use crate::waiting::{detached, wait_for_inputs};

#[pyclass(module = "cuarrow._native", frozen)]
pub struct Elementwise {
    function: core::Elementwise,
    output: FieldRef,
}

#[pymethods]
impl Elementwise {
    #[new]
    fn new(inputs: Vec<(String, Bound<'_, PyAny>)>, source: &str, output: Any<'_, '_>) -> Raises<Self> {
        let types = inputs
            .iter()
            .map(|(name, data_type)| Ok((name.as_str(), field_from(data_type)?.data_type().clone())));
        let (inputs, output) = (types.collect::<Raises<Vec<_>>>()?, field_from(output)?);
        // SAFETY: the source is the Python program's own, and its docs pass this promise on to it.
        let function = unsafe { core::Elementwise::new(&inputs, source, output.data_type().clone()) }?;
        Ok(Self { function, output })
    }

    fn check(&self, py: Python<'_>, architecture: u32) -> Raises<()> {
        detached(py, || self.function.check(architecture))
    }

    fn call(
        &self,
        py: Python<'_>,
        arguments: Vec<Bound<'_, PyAny>>,
        ctx: &ExecContext,
        out: Option<&Resource>,
    ) -> Raises<Array> {
        let arrays: Vec<_> = arguments
            .iter()
            .map(|value| value.cast::<Array>().ok().map(|array| &array.get().array))
            .collect();
        let has_columns = arrays.iter().flatten().any(|array| array.len() != 1);
        let operands = arguments.iter().zip(&arrays).map(|(value, array)| match *array {
            Some(array) if has_columns && array.len() == 1 => Ok(Operand::Scalar(array)),
            Some(array) => Ok(Operand::Column(array)),
            None => literal(value).map(Operand::Literal),
        });
        let operands = operands.collect::<Raises<Vec<_>>>()?;
        let may_wait =
            self.output.data_type().primitive_width().is_none() || arrays.iter().any(Option::is_none);
        let result = run_operation(py, ctx, out, |ctx, out| {
            arrays
                .iter()
                .flatten()
                .filter(|_| may_wait)
                .try_for_each(|array| wait_for_inputs(ctx.stream(), *array))?;
            self.function.call(&operands, ctx, out)
        })?;
        Ok(Array::new(result, &self.output))
    }
}

//! An operation from a function of one row.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use cuarrow::arrow::datatypes::DataType;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::compute::{Elementwise, Operand};

use crate::arguments::{field, invalid, list, required, text, write_result};
use crate::borrowed::Inputs;
use crate::contexts::CuarrowContext;
use crate::export::export_result;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A function of one row, written in CUDA C++. The same source runs on a GPU and on the host device.
pub struct CuarrowElementwise(Elementwise);

/// One argument of `cuarrow_elementwise_call`.
#[repr(C)]
pub struct CuarrowOperand {
    /// The array's type. It is the input's type, or the same values in another layout: large, as views, or in a dictionary.
    pub schema: *const FFI_ArrowSchema,
    /// The values.
    pub array: *const ArrowDeviceArray,
    /// If this is not zero, the array has one row, whose value is used in every row.
    pub is_scalar: c_int,
}

/// Makes a function of one row. `inputs` is a struct schema, whose children give the name and the type of each input.
/// `source` is an expression, or statements that `return` the value. If `output` is a string, binary or list type, `source`
/// is statements that call `out.push`. A row is null if any input is null, and the source is then not run.
///
/// The source is trusted as your own code is. It is compiled when it is first called: by NVRTC for a GPU, and by the system's
/// C++ compiler for the host device.
///
/// The call copies its arguments. You own the result: free it with `cuarrow_elementwise_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_elementwise_new(
    inputs: Option<&FFI_ArrowSchema>,
    source: *const c_char,
    output: Option<&FFI_ArrowSchema>,
    result: Option<&mut MaybeUninit<Box<CuarrowElementwise>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (inputs, output) = (field(inputs, "inputs")?, field(output, "output")?.data_type().clone());
        let DataType::Struct(inputs) = inputs.data_type() else {
            let found = inputs.data_type();
            return Err(invalid(format!(
                "`inputs` must be a struct with a child for each input, not {found}"
            )));
        };
        let inputs: Vec<_> =
            inputs.iter().map(|input| (input.name().as_str(), input.data_type().clone())).collect();
        // SAFETY: the caller passes a string, and vouches for the code in it.
        let function = unsafe { Elementwise::new(&inputs, text(source, "source")?, output) }?;
        write_result(result, || Ok(Box::new(CuarrowElementwise(function))))
    })
}

/// Checks that the source compiles for a GPU of this compute capability, such as 90. This needs NVRTC, but no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_elementwise_check(
    function: Option<&CuarrowElementwise>,
    compute_capability: u32,
) -> CuarrowStatus {
    catch_errors(|| required(function, "function")?.0.check(compute_capability))
}

/// Runs the function on each row. There is one operand for each input, in order. At least one is not a scalar, and all of
/// those have the same length. If the source does not compile, the error has the compiler's messages.
///
/// The call borrows the operands. You own the result, which has the function's output type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_elementwise_call(
    function: Option<&CuarrowElementwise>,
    operands: *const CuarrowOperand,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (function, ctx, out) =
            (required(function, "function")?, required(ctx, "ctx")?, required(out, "out")?);
        let (mut inputs, mut arrays) = (Inputs::new(Some(ctx))?, Vec::new());
        // SAFETY: the caller lends `count` operands for the call, each with its type. The result has buffers of its own.
        unsafe {
            for (index, operand) in list(operands, count, "operands")?.iter().enumerate() {
                let field = field(operand.schema.as_ref(), &format!("operands[{index}].schema"))?;
                let array =
                    inputs.borrow(&field, operand.array.as_ref(), &format!("operands[{index}].array"))?;
                arrays.push((array, operand.is_scalar != 0));
            }
        }
        let operands =
            arrays.iter().map(
                |(array, is_scalar)| if *is_scalar { Operand::Scalar(array) } else { Operand::Column(array) },
            );
        let operands: Vec<_> = operands.collect();
        write_result(result, || export_result(&function.0.call(&operands, &ctx.inner, out)?, ctx, out))
    })
}

/// Frees a function. The arrays that it made stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_elementwise_free(function: Option<Box<CuarrowElementwise>>) {
    free(function);
}

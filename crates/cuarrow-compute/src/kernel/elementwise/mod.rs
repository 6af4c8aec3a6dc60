//! [`Elementwise`], which makes an operation from a function of one row.

mod inputs;
mod outputs;

use std::borrow::Cow;

use arrow_array::new_null_array;
use arrow_schema::DataType;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use self::inputs::{Reader, add_levels, has_same_values};
use self::outputs::{Output, Results};
use super::column::{Column, may_have_logical_nulls};
use super::{Declarations, Kernel, Param};
use crate::Literal;
use crate::errors::invalid;
use crate::ops::validate;
use crate::plan::order::value_type;

/// A function of one row of some columns, written in CUDA C++. The same source runs on both devices.
///
/// The source needs no code for nulls or slices. A row is null if any input is, and the source is then not run.
/// The source can also make a row null, by returning `null_row()`.
///
/// | type | as an input | as the output |
/// | --- | --- | --- |
/// | what [`Values`](crate::Values) views | the number or `bool` | the value of the source |
/// | `Decimal128` | its digits, an `i128` | the same |
/// | text or binary, in any layout | `Bytes`: `len`, `data`, `[i]` and `==` | `out.push` takes a byte, `Bytes` or a C string; `out.push_digits` an integer |
/// | a list of any of these | `len`, `[i]` and `is_valid(i)` | `out.push(item)` and `out.push_null()` |
/// | a dictionary | its value | |
///
/// For a number or a boolean, the source is an expression, or statements that `return` it. For text, binary or a
/// list, it is statements, which run twice: to size the rows, and to write them. Those outputs have offsets, and a
/// list's items are not lists.
///
/// ```
/// use arrow_array::StringArray;
/// use arrow_schema::DataType;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_compute::Elementwise;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let source = "for (i64 i = s.len - 1; i >= 0; i--) out.push(s[i]);";
/// // SAFETY: the source reads only the bytes of its input.
/// let reverse = unsafe { Elementwise::new(&[("s", DataType::Utf8)], source, DataType::Utf8) }?;
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let words = DeviceArray::from_host(&StringArray::from(vec![Some("stressed"), None]), &ctx, ctx.temp())?;
/// let reversed = reverse.apply(&[&words], &ctx, ctx.temp())?;
/// assert_eq!(*reversed.to_host(&ctx)?, StringArray::from(vec![Some("desserts"), None]));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Elementwise {
    inputs: Vec<(String, DataType)>,
    source: String,
    output: Output,
    /// The kernel for inputs of exactly the declared types.
    kernel: Kernel,
}

/// An argument of [`Elementwise::call`]. Changing its value never compiles anything again.
#[derive(Clone, Debug)]
pub enum Operand<'a> {
    /// A value for each row.
    Column(&'a DeviceArray),
    /// An array of one row, such as a sum, whose value is used in every row.
    Scalar(&'a DeviceArray),
    /// One value for every row, which the input's type must be able to hold. Each call uploads it.
    Literal(Literal),
}

impl Elementwise {
    /// `source` refers to the columns by the names in `inputs`. It is compiled when it is first used.
    ///
    /// Fails if there are no inputs, if a name is not an identifier, or if a type is not supported.
    ///
    /// # Safety
    ///
    /// For any values of these types, the source and its conversion to `output` have defined behaviour in C++ (no
    /// signed overflow or integer division by zero, say), and come to an end. A decimal may have more digits than its
    /// type says. The source reads strings and lists only below their `len`, and touches no other memory.
    pub unsafe fn new(inputs: &[(&str, DataType)], source: &str, output: DataType) -> Result<Self> {
        if inputs.is_empty() {
            return Err(invalid("an element-wise function needs at least one input"));
        }
        let output = Output::of(output, source)?;
        for (name, _) in inputs {
            let is_word = name.chars().all(|character| character.is_alphanumeric() || character == '_');
            if !is_word || name.chars().next().is_none_or(char::is_numeric) {
                return Err(invalid(format!("the input {name:?} must be named as a variable is in C++")));
            } else if *name == "out" && output.is_pushed() {
                return Err(invalid("an input cannot be named \"out\": that is where the source pushes to"));
            }
        }
        let inputs: Vec<_> =
            inputs.iter().map(|(name, data_type)| (name.to_string(), data_type.clone())).collect();
        let kernel = kernel(inputs.iter().map(|(name, data_type)| (name, data_type)), source, &output)?;
        Ok(Self { inputs, source: source.into(), output, kernel })
    }

    /// Checks that the source compiles for a compute capability, such as 90. This needs NVRTC, but no GPU.
    pub fn check(&self, architecture: u32) -> Result<()> {
        self.kernel.compile(architecture).map(drop)
    }

    /// Runs the function on each row of some columns. See [`call`](Self::call).
    pub fn apply(&self, inputs: &[&DeviceArray], ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
        self.call(&inputs.iter().copied().map(Operand::Column).collect::<Vec<_>>(), ctx, out)
    }

    /// Runs the function on columns and single values. There must be at least one column, and all columns must have
    /// the same length.
    ///
    /// An array has its input's type, or the same values in another layout: large, as views, or in a dictionary.
    /// A `Decimal128` may have another precision.
    ///
    /// This waits for the device to size a result that is pushed, and to validate inputs that came from outside.
    pub fn call(&self, operands: &[Operand], ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
        let _range = NvtxRange::new("elementwise");
        let (arrays, rows) = (self.arrays(operands, ctx)?, rows_of(operands)?);
        let types = || arrays.iter().map(|array| array.data_type());
        let kernel = match types().eq(self.inputs.iter().map(|(_, data_type)| data_type)) {
            true => Cow::Borrowed(&self.kernel),
            false => Cow::Owned(kernel(
                self.inputs.iter().map(|(name, _)| name).zip(types()),
                &self.source,
                &self.output,
            )?),
        };
        let mut levels = Vec::new();
        for (array, (name, _)) in arrays.iter().zip(&self.inputs) {
            validate(&**array, ctx).map_err(|error| error.context(format!("input {name:?}")))?;
            add_levels(array, &mut levels, ctx)?;
        }
        let has_nulls = arrays.iter().any(|array| may_have_logical_nulls(array));
        self.output.build(rows, has_nulls, ctx, out, |results| {
            let launch = levels.iter().fold(kernel.launch(ctx), |launch, level| launch.arg(level));
            let steps = operands.iter().map(|operand| i64::from(matches!(operand, Operand::Column(_))));
            // SAFETY: the kernel was made for these types. It reads `rows` rows of each column, which is validated,
            // and writes within the results. The caller of `new` vouched for the source.
            unsafe { steps.fold(launch, |launch, step| launch.arg(step)).arg(results).run_over(rows) }
        })
    }

    /// An array for each operand, with literals uploaded. Fails unless each has a type that its input can read.
    fn arrays<'a>(&self, operands: &[Operand<'a>], ctx: &ExecContext) -> Result<Vec<Cow<'a, DeviceArray>>> {
        let mismatch = || {
            let given = operands.iter().map(|operand| match operand {
                Operand::Column(array) | Operand::Scalar(array) => array.data_type().to_string(),
                Operand::Literal(value) => value.to_string(),
            });
            let taken = self.inputs.iter().map(|(name, data_type)| format!("{name}: {data_type}"));
            let [taken, given] = [taken.collect::<Vec<_>>(), given.collect()].map(|list| list.join(", "));
            invalid(format!("the function takes [{taken}], and was given [{given}]"))
        };
        if operands.len() != self.inputs.len() {
            return Err(mismatch());
        }
        let array = |(operand, (_, wanted)): (&Operand<'a>, &(String, DataType))| match *operand {
            Operand::Column(array) | Operand::Scalar(array) if has_same_values(wanted, array.data_type()) => {
                Ok(Cow::Borrowed(array))
            }
            Operand::Literal(ref value) => {
                let null = || Literal(new_null_array(wanted, 1));
                let fitted = value.as_type_or_rounded(value_type(wanted));
                let fitted = fitted.or_else(|| value.0.data_type().is_null().then(null));
                let fitted =
                    fitted.or_else(|| has_same_values(wanted, value.0.data_type()).then(|| value.clone()));
                DeviceArray::from_host(&fitted.ok_or_else(mismatch)?.0, ctx, ctx.temp()).map(Cow::Owned)
            }
            _ => Err(mismatch()),
        };
        operands.iter().zip(&self.inputs).map(array).collect()
    }
}

fn rows_of(operands: &[Operand]) -> Result<usize> {
    let mut rows = None;
    for operand in operands {
        match *operand {
            Operand::Column(array) if *rows.get_or_insert(array.len()) != array.len() => {
                let [first, other] = [rows.unwrap_or(0), array.len()].map(Count);
                return Err(invalid(format!("the inputs have {first} and {other} rows")));
            }
            Operand::Scalar(array) if array.len() != 1 => {
                return Err(invalid(format!("a scalar must have one row, not {}", Count(array.len()))));
            }
            _ => {}
        }
    }
    rows.ok_or_else(|| invalid("at least one input must be a column"))
}

/// The kernel for inputs of these names and types.
fn kernel<'a>(
    inputs: impl Iterator<Item = (&'a String, &'a DataType)>,
    source: &str,
    output: &Output,
) -> Result<Kernel> {
    let (mut levels, mut parameters, mut readers, mut valid, mut arguments) =
        (0, vec![], String::new(), vec![], vec![]);
    for (index, (name, data_type)) in inputs.enumerate() {
        let Reader { type_name, value } = Reader::of(data_type, &mut levels)?;
        parameters.push(format!("{type_name}::Value {name}"));
        readers += &format!("{type_name} input{index} = {value}; ");
        valid.push(format!("input{index}.is_valid(row * step{index})"));
        arguments.push(format!("input{index}[row * step{index}]"));
    }
    let columns = (0..levels).map(|level| format!("Column level{level}, "));
    let inputs: String = columns.chain((0..valid.len()).map(|index| format!("i64 step{index}, "))).collect();
    let mut declarations = Declarations::with_loads();
    Column::declare(&mut declarations);
    Results::declare(&mut declarations);
    declarations.add("inputs.cuh", include_str!("inputs.cuh"));
    declarations.add("maths.cuh", include_str!("maths.cuh"));
    declarations.add("text.cuh", include_str!("text.cuh"));
    declarations.add("outputs.cuh", include_str!("outputs.cuh"));
    // The pragma makes a missing `return` an error for NVRTC, as it is on the host.
    let source = format!(
        "#pragma nv_diag_error 940\n#include <cstdint>\n{}{}\n#define INPUTS {inputs}\n#define READERS {readers}\n#define ALL_VALID {}\n\
         #define ARGUMENTS {}\n#line 1 \"elementwise.cu\"\n{}",
        declarations.into_source(),
        output.function(&parameters.join(", "), source),
        valid.join(" && "),
        arguments.join(", "),
        include_str!("elementwise.cu"),
    );
    Ok(Kernel::from_source("elementwise", source))
}

//! Totals.

use arrow_array::{Array, ArrayRef};
use arrow_buffer::i256;
use arrow_schema::{DataType, Field};
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::Profiled;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use super::{Outputs, reduce};
use crate::columns::{Columns, Shape, blame, each, unsupported};
use crate::cuda::kernels::*;
use crate::cuda::scratch::{bitmap, values};
use crate::expression::value::{Reader, Value, round_to};
use crate::host::{collect, is_host};
use crate::order::key::Key;
use crate::validate::prepare;

/// The sum of each column, as one row, which is null if all of its rows are.
///
/// Integers and booleans give `Int64` or `UInt64`, floats give `Float64`, a decimal gives the largest precision of its width,
/// and a duration keeps its type. A total that does not fit is an error, whatever the order of the rows. A GPU is waited
/// for only if that could happen.
///
/// Floats are added as `f64`, in an order that depends on the device, to within `rows × 2⁻⁵³ × Σ|x|` of the exact sum.
///
/// ```
/// use arrow_array::{Int8Array, Int64Array};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_compute::{sum, sum_checked};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let ones = DeviceArray::from_host(&Int8Array::from(vec![1; 300]), &ctx, ctx.temp())?;
/// assert_eq!(*sum(&ones, &ctx, ctx.temp())?.to_host(&ctx)?, Int64Array::from(vec![300]));
/// assert!(sum_checked(&ones, &ctx, ctx.temp()).is_err());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn sum<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    sums(input, widened, ctx, out)
}

/// As [`sum`], but the total has the column's own type, and it is an error if it does not fit that.
pub fn sum_checked<T: Columns>(input: &T, ctx: &ExecContext, out: &Resource) -> Result<T> {
    sums(input, DataType::clone, ctx, out)
}

/// An extension type, such as a period or a UUID, gives its storage a meaning that a sum would not keep.
pub fn check_summable(field: &Field) -> Result<()> {
    let refusal = |name| Err(unsupported(format!("the extension type {name:?} cannot be summed")));
    field.extension_type_name().map_or(Ok(()), refusal)
}

fn widened(data_type: &DataType) -> DataType {
    use DataType::*;
    match *data_type {
        Int8 | Int16 | Int32 => Int64,
        Boolean | UInt8 | UInt16 | UInt32 => UInt64,
        Float16 | Float32 => Float64,
        Decimal32(_, scale) => Decimal32(9, scale),
        Decimal64(_, scale) => Decimal64(18, scale),
        Decimal128(_, scale) => Decimal128(38, scale),
        Decimal256(_, scale) => Decimal256(76, scale),
        ref other => other.clone(),
    }
}

/// The least and the greatest value of a type that is stored as an integer.
fn range_of(data_type: &DataType) -> [i256; 2] {
    use DataType::*;
    let power = |base: i32, exponent: usize| i256::from(base).wrapping_pow(exponent as u32) - i256::ONE;
    match (data_type, 8 * data_type.primitive_width().unwrap_or(1)) {
        (Decimal32(digits, _) | Decimal64(digits, _) | Decimal128(digits, _) | Decimal256(digits, _), _) => {
            [-power(10, (*digits).into()), power(10, (*digits).into())]
        }
        (unsigned, bits) if unsigned.is_unsigned_integer() => [i256::ZERO, power(2, bits)],
        (_, bits) => [-power(2, bits - 1) - i256::ONE, power(2, bits - 1)],
    }
}

fn sums<T: Columns>(
    input: &T,
    type_of_total: fn(&DataType) -> DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<T> {
    let _range = Profiled::new("sum");
    each(input, |array| match type_of_total(array.data_type()) {
        summable if summable.is_numeric() || matches!(summable, DataType::Duration(_)) => Ok(()),
        _ => Err(unsupported(format!("{} cannot be summed", array.data_type()))),
    })?;
    for (index, field) in (0..input.arrays().len()).filter_map(|index| Some((index, input.field(index)?))) {
        check_summable(&field).map_err(|error| blame(input, index, error))?;
    }
    prepare(input, ctx)?;
    input.summary(each(input, |array| {
        let to = type_of_total(array.data_type());
        let total = match is_host(ctx) {
            true => on_host(&array.to_host(ctx)?, &to)?
                .map(|total| DeviceArray::from_host(&total, ctx, out))
                .transpose()?,
            false => on_gpu(array, &to, ctx, out)?,
        };
        total.ok_or_else(|| Error::new(ErrorKind::Arithmetic, format!("overflow: the sum does not fit {to}")))
    })?)
}

/// `None` if the total does not fit.
fn on_gpu(
    array: &DeviceArray,
    to: &DataType,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Option<DeviceArray>> {
    use DataType::*;
    let (from, width) = (array.data_type(), to.primitive_width().unwrap_or(8));
    let kernel = match from {
        Boolean => &SUM_BOOL,
        Int8 => &SUM_I8,
        Int16 => &SUM_I16,
        Int32 | Decimal32(..) => &SUM_I32,
        UInt8 => &SUM_U8,
        UInt16 => &SUM_U16,
        UInt32 => &SUM_U32,
        UInt64 => &SUM_U64,
        Decimal128(..) => &SUM_I128,
        Decimal256(..) => &SUM_I256,
        Float16 => &SUM_F16,
        Float32 => &SUM_F32,
        Float64 => &SUM_F64,
        _ => &SUM_I64,
    };
    let always_fits = to == &Float64 || to.is_integer() && from != to && u32::try_from(array.len()).is_ok();
    // SAFETY: the kernel is the one for this type. It writes a value of this width, a word of validity and, in pinned memory
    // that it reaches itself, whether the total overflowed.
    unsafe {
        let (mut value, mut validity) = (values(1, width, ctx, out)?, bitmap(1, ctx, out)?);
        let mut overflowed = (!always_fits).then(|| values(1, 8, ctx, ctx.staging())).transpose()?;
        let outputs = Outputs {
            value: Some(&mut value),
            validity: Some(&mut validity),
            overflowed: overflowed.as_mut(),
            range: range_of(to),
        };
        reduce(kernel, &Key::of(array, ctx)?, array.len(), outputs, ctx)?;
        let total = DeviceArray::try_new(to.clone(), 1, Some(validity.freeze()), [value.freeze()], [])?;
        let has_overflowed = overflowed.as_mut().map(|word| word.as_host_slice_mut()).transpose()?;
        Ok(has_overflowed.is_none_or(|word| word[0] == 0).then_some(total))
    }
}

/// `None` if the total does not fit.
fn on_host(array: &dyn Array, to: &DataType) -> Result<Option<ArrayRef>> {
    /// Adding floats in blocks keeps small values from being lost in a large total.
    const BLOCK: usize = 4096;
    // `wraps` counts how often the decimals have passed the end of their 256 bits, upwards less downwards.
    let (reader, mut integers, mut decimals, mut wraps, mut floats) =
        (Reader::of(array), 0, i256::ZERO, 0, 0.0);
    for first in (0..array.len()).step_by(BLOCK) {
        let mut block = 0.0;
        for row in first..array.len().min(first + BLOCK) {
            match reader.get(row) {
                Value::Integer(integer) => integers += integer,
                Value::Float(float) => block += float,
                Value::Decimal(decimal) => {
                    let has_wrapped;
                    (decimals, has_wrapped) = decimals.overflowing_add(decimal);
                    wraps += i64::from(has_wrapped) * if decimal.is_negative() { -1 } else { 1 };
                }
                Value::Null | Value::Bytes(_) => {}
            }
        }
        floats += block;
    }
    let (exact, [least, greatest]) = (decimals.wrapping_add(i256::from_i128(integers)), range_of(to));
    let (total, fits) = match round_to(floats, to) {
        _ if array.null_count() == array.len() => (Value::Null, true),
        rounded if to.is_floating() => (Value::Float(rounded), rounded.is_infinite() == floats.is_infinite()),
        _ => (Value::Decimal(exact), wraps == 0 && (least..=greatest).contains(&exact)),
    };
    fits.then(|| collect(to, [Ok(total)].into_iter())).transpose()
}

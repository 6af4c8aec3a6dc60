//! Checking the contents of arrays from outside, before kernels rely on them.

use cuarrow_memory::{ExecContext, Result};

use super::on_device;
use crate::columns::{Columns, check_device};

/// Checks that offsets, views, keys, type ids and run ends are within the data that they refer to, and that text is
/// UTF-8.
///
/// The text or the view of a null row may be anything.
///
/// Operations do this themselves, once for each array that came from raw buffers or from another process. So call it
/// only to choose when that wait happens. Checking a slice checks the whole array that it was cut from.
///
/// ```
/// use arrow_schema::DataType;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Buffer, Device, ErrorKind, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let offsets = Buffer::from_host(&[0, 0, 0, 0, 9, 0, 0, 0], &ctx, ctx.temp())?;
/// let text = Buffer::from_host(b"short", &ctx, ctx.temp())?;
/// let array = DeviceArray::try_new(DataType::Utf8, 1, None, [offsets, text], [])?;
/// assert_eq!(cuarrow_compute::validate(&array, &ctx).unwrap_err().kind(), ErrorKind::InvalidData);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn validate(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    check_device(input, ctx)?;
    on_device!(ctx, validate(input, ctx))
}

/// Checks the input's device and, on a GPU, validates its contents. An operation calls this before a kernel reads the
/// input. The host device validates later instead, when it copies the input to work on it.
pub(crate) fn validate_for_kernels(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    check_device(input, ctx)?;
    on_device!(ctx, validate_for_kernels(input, ctx))
}

//! Checking the contents of arrays from outside, before kernels rely on them.

use cuarrow_memory::{ExecContext, Result};

use super::columns::{Columns, check_device};
use super::on_device;

/// Checks that offsets, views, keys, type ids and run ends lie within what they point at, and that text is UTF-8.
///
/// The text or the view of a null row may be anything.
///
/// Operations do this themselves, once for each array that came from buffers or from another process, so call it
/// only to choose when that wait happens. A slice is checked along with the whole array that it is from.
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

/// What an operation does first. On the host device, it validates the copy that it works on instead.
pub(crate) fn validate_for_kernels(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    check_device(input, ctx)?;
    on_device!(ctx, validate_for_kernels(input, ctx))
}

//! Counting the bits of a validity bitmap.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::kernel::buffers::{download_words, upload_words};
use crate::{In, Out, kernel_params};

kernel_params! {
    struct CountBits<'a> {
        bits: In<'a, u8>,
        first: usize,
        end: usize,
        total: Out<'a, u64>,
    }
}

builtins! {
    in "count.cu";
    COUNT_BITS: CountBits = "count_bits";
}

pub(crate) fn physical_null_count(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    Ok(array.len() - download_words(&count_valid(array, ctx, ctx.temp())?, ctx)?[0])
}

pub(crate) fn count(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    DeviceArray::try_new(DataType::Int64, 1, None, [count_valid(array, ctx, out)?], [])
}

fn count_valid(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    let (first, len) = (array.offset(), array.len());
    let (None, Some(bits)) = (array.known_null_count(), array.validity()) else {
        return upload_words(&[len - array.known_null_count().unwrap_or(0)], ctx, out);
    };
    let mut total = BufferMut::zeroed(8, ctx, out)?;
    let params = CountBits { bits: bits.into(), first, end: first + len, total: (&mut total).into() };
    // SAFETY: the kernel reads only the bytes under those bits, and it adds to one counter.
    unsafe { COUNT_BITS.launch(ctx, &params).run_over(len.div_ceil(64)) }?;
    Ok(total.freeze())
}

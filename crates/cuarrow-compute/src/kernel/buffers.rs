//! Allocating buffers for kernels to write, and moving small amounts of data between the CPU and the device.

use std::sync::LazyLock;

use arrow_buffer::ToByteSlice;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::launch::pack_array;
use super::{BoundedVec, Out, Param, TypedKernel};
use crate::kernel_params;

kernel_params! {
    struct StoreBytes<'a> {
        words: BoundedVec<u64, { BYTES_PER_LAUNCH / 8 }>,
        to: Out<'a, u8>,
        first: usize,
        len: usize,
    }
}

/// The bytes that one launch of `store.cu` carries in its arguments.
const BYTES_PER_LAUNCH: usize = 2048;
/// Above this size, a copy is quicker than a series of launches.
const MAX_BYTES_AS_ARGUMENTS: usize = 32 * BYTES_PER_LAUNCH;

static STORE_BYTES: LazyLock<TypedKernel<StoreBytes>> =
    LazyLock::new(|| TypedKernel::from_source("cuarrow_store_bytes", include_str!("store.cu")));

/// An uninitialised buffer for `count` values of `width` bytes.
///
/// # Safety
///
/// Each value is written before it is read.
pub(crate) unsafe fn uninit_values(
    count: usize,
    width: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<BufferMut> {
    // SAFETY: the caller's promise.
    unsafe { BufferMut::uninit(count.saturating_mul(width), ctx, out) }
}

/// An uninitialised bitmap of `count` bits, rounded up to the 32-bit words that kernels write.
///
/// # Safety
///
/// Each word is written before it is read.
pub(crate) unsafe fn uninit_bitmap(count: usize, ctx: &ExecContext, out: &Resource) -> Result<BufferMut> {
    // SAFETY: the caller's promise.
    unsafe { uninit_values(count.div_ceil(32), 4, ctx, out) }
}

/// Puts bytes on the device. Up to 64 KiB are passed as kernel arguments, so that the CPU need not wait for the
/// stream.
pub(crate) fn upload_bytes(bytes: &[u8], ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    if bytes.len() > MAX_BYTES_AS_ARGUMENTS {
        return Buffer::from_host(bytes, ctx, out);
    }
    // SAFETY: the launches below write every byte.
    let mut buffer = unsafe { uninit_values(bytes.len(), 1, ctx, out) }?;
    for (index, part) in bytes.chunks(BYTES_PER_LAUNCH).enumerate() {
        let words = part.chunks(8).map(as_word).collect();
        let params =
            StoreBytes { words, to: (&mut buffer).into(), first: index * BYTES_PER_LAUNCH, len: part.len() };
        // SAFETY: the kernel writes this part's bytes.
        unsafe { STORE_BYTES.launch(ctx, &params).run_over(part.len()) }?;
    }
    Ok(buffer.freeze())
}

pub(crate) fn upload_words(words: &[usize], ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    upload_bytes(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>(), ctx, out)
}

/// Puts a C++ array of parameters on the device, for when there are too many to pass to a launch. The caller must
/// keep their buffers alive until it has queued the kernel that reads the array.
pub(crate) fn upload_params<P: Param>(
    items: impl ExactSizeIterator<Item = P>,
    ctx: &ExecContext,
) -> Result<Buffer> {
    upload_bytes(pack_array(items, ctx)?.to_byte_slice(), ctx, ctx.temp())
}

/// Up to eight bytes as an unsigned integer, the least significant first.
pub(crate) fn as_word(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte))
}

/// Downloads words, and waits for them.
pub(crate) fn download_words(words: &Buffer, ctx: &ExecContext) -> Result<Vec<usize>> {
    Ok(as_words(&words.to_host(ctx)?))
}

pub(crate) fn as_words(bytes: &[u8]) -> Vec<usize> {
    bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word)).collect()
}

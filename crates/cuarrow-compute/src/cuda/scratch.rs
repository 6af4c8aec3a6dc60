//! Small exchanges between the CPU and the kernels.

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::kernels::{SCAN_SERIES, STORE_BYTES};
use crate::launch::Launch;
use crate::launch::sealed::Argument;

/// Room for `count` values of `width` bytes.
///
/// # Safety
///
/// Each is written before it is read.
pub(crate) unsafe fn values(
    count: usize,
    width: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<BufferMut> {
    // SAFETY: the caller's promise.
    unsafe { BufferMut::uninit(count.saturating_mul(width), ctx, out) }
}

/// Room for `count` bits, in the words of 32 that kernels write.
///
/// # Safety
///
/// Each word is written before it is read.
pub(crate) unsafe fn bitmap(count: usize, ctx: &ExecContext, out: &Resource) -> Result<BufferMut> {
    // SAFETY: the caller's promise.
    unsafe { values(count.div_ceil(32), 4, ctx, out) }
}

/// Puts a few bytes on the device. Unlike an upload, this does not wait for the stream.
pub(crate) fn store_bytes(bytes: &[u8], ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    const PARCEL: usize = 2048;
    // SAFETY: the parcels cover it.
    let mut buffer = unsafe { values(bytes.len(), 1, ctx, out) }?;
    for (index, part) in bytes.chunks(PARCEL).enumerate() {
        let mut parcel = [0; PARCEL];
        parcel[..part.len()].copy_from_slice(part);
        let words = parcel.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word));
        let launch = STORE_BYTES.launch(ctx).arg(Words(words));
        // SAFETY: the arguments match, and the kernel writes this part's bytes.
        unsafe { launch.arg(&mut buffer).arg(index * PARCEL).arg(part.len()).run_over(part.len()) }?;
    }
    Ok(buffer.freeze())
}

pub(crate) fn store_words(words: &[usize], ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    store_bytes(&words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>(), ctx, out)
}

/// Downloads words, and waits for them.
pub(crate) fn fetch_words(words: &Buffer, ctx: &ExecContext) -> Result<Vec<usize>> {
    Ok(as_words(&words.to_host(ctx)?))
}

fn as_words(bytes: &[u8]) -> Vec<usize> {
    bytes.as_chunks().0.iter().map(|&word| usize::from_ne_bytes(word)).collect()
}

/// An array of words, as an argument.
pub(crate) struct Words<I>(pub(crate) I);

impl<'a, I: IntoIterator<Item = usize>> Argument<'a> for Words<I> {
    fn add_to(self, launch: &mut Launch<'a>) {
        self.0.into_iter().for_each(|word| launch.word(word));
    }
}

/// Series of counts, each followed by a word for its total.
pub(crate) struct Series {
    pub(crate) words: BufferMut,
    count: usize,
    len: usize,
}

impl Series {
    /// # Safety
    ///
    /// Every count is written before they are scanned.
    pub(crate) unsafe fn new(count: usize, len: usize, ctx: &ExecContext) -> Result<Self> {
        // SAFETY: the caller writes the counts, and the scan writes the totals.
        Ok(Self { words: unsafe { values(count * (len + 1), 8, ctx, ctx.temp()) }?, count, len })
    }

    /// Turns each count into the sum of those before it in its series.
    pub(crate) fn scan(&mut self, ctx: &ExecContext) -> Result<()> {
        self.scan_into(None, ctx)
    }

    /// As [`Self::scan`], and waits for the totals.
    pub(crate) fn scan_for_totals(&mut self, ctx: &ExecContext) -> Result<Vec<usize>> {
        // SAFETY: the kernel writes each total. It reaches pinned memory itself, which saves a copy.
        let mut totals = unsafe { values(self.count, 8, ctx, ctx.staging()) }?;
        self.scan_into(Some(&mut totals), ctx)?;
        Ok(as_words(totals.as_host_slice_mut()?))
    }

    fn scan_into(&mut self, totals: Option<&mut BufferMut>, ctx: &ExecContext) -> Result<()> {
        let launch = SCAN_SERIES.launch(ctx).arg(&mut self.words).arg(self.len).arg(totals);
        // SAFETY: the arguments match, and each block keeps to its series and its total.
        unsafe {
            launch.run_blocks(self.count, self.len.div_ceil(8).clamp(1, 1024).next_multiple_of(32) as u32)
        }
    }
}

/// The lowest row that a kernel reported, and why.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    pub(crate) row: usize,
    pub(crate) cause: usize,
}

/// A slot for each check that kernels can fail.
pub(crate) struct Faults(pub(crate) BufferMut);

impl Faults {
    pub(crate) fn new(slots: usize, ctx: &ExecContext) -> Result<Self> {
        BufferMut::zeroed(8 * slots, ctx, ctx.temp()).map(Self)
    }

    /// Waits for the kernels, and returns the first slot that has a fault.
    pub(crate) fn first(self, ctx: &ExecContext) -> Result<Option<(usize, Fault)>> {
        let first =
            fetch_words(&self.0.freeze(), ctx)?.into_iter().enumerate().find(|&(_, record)| record != 0);
        Ok(first.map(|(slot, record)| (slot, Fault { row: !record >> 20, cause: !record & 0xf_ffff })))
    }
}

//! Prefix sums of short series of counts. A kernel writes one count for each of its tiles, and the sums tell a second
//! kernel where each tile's output starts.

use cuarrow_memory::{BufferMut, ExecContext, Result};

use super::builtin::builtins;
use crate::kernel::buffers::{as_words, uninit_values};
use crate::{Kernel, Out, TypedKernel, kernel_params};

kernel_params! {
    struct ScanSeries<'a> {
        all: Out<'a, u64>,
        len: usize,
        totals: Out<'a, u64>,
    }
    /// The number of counts that a thread loads at a time.
    const PER_THREAD: usize = 8;
}

builtins! {
    in "prefix_sums.cu";
    SCAN_INTEGERS: ScanSeries = "scan_series<u64>" with "1024";
    SCAN_FLOATS: ScanSeries = "scan_series<f64>" with "1024";
}

/// The kernel that [`PrefixSums::scan`] uses.
pub(crate) fn scan_kernel() -> &'static Kernel {
    SCAN_INTEGERS.kernel()
}

/// `count` series of `len` counts each, on the device. Each series is followed by a word for its total.
pub(crate) struct PrefixSums {
    pub(crate) words: BufferMut,
    count: usize,
    len: usize,
}

impl PrefixSums {
    /// # Safety
    ///
    /// Every count is written before the series are scanned.
    pub(crate) unsafe fn new(count: usize, len: usize, ctx: &ExecContext) -> Result<Self> {
        // SAFETY: the caller writes the counts, and the scan writes the totals.
        Ok(Self { words: unsafe { uninit_values(count * (len + 1), 8, ctx, ctx.temp()) }?, count, len })
    }

    /// Turns each count into the sum of those before it in its series.
    pub(crate) fn scan(&mut self, ctx: &ExecContext) -> Result<()> {
        self.run(&SCAN_INTEGERS, None, ctx)
    }

    /// As [`Self::scan`], for words that hold `f64`.
    pub(crate) fn scan_floats(&mut self, ctx: &ExecContext) -> Result<()> {
        self.run(&SCAN_FLOATS, None, ctx)
    }

    /// As [`Self::scan`], and waits for the totals.
    pub(crate) fn scan_for_totals(&mut self, ctx: &ExecContext) -> Result<Vec<usize>> {
        // SAFETY: the kernel writes each total. It writes straight to pinned memory, which saves a copy.
        let mut totals = unsafe { uninit_values(self.count, 8, ctx, ctx.staging()) }?;
        self.run(&SCAN_INTEGERS, Some(&mut totals), ctx)?;
        Ok(as_words(totals.as_host_slice_mut()?))
    }

    fn run(
        &mut self,
        kernel: &TypedKernel<ScanSeries>,
        totals: Option<&mut BufferMut>,
        ctx: &ExecContext,
    ) -> Result<()> {
        let threads = self.len.div_ceil(PER_THREAD).clamp(1, 1024).next_multiple_of(32) as u32;
        let params = ScanSeries { all: (&mut self.words).into(), len: self.len, totals: totals.into() };
        // SAFETY: each block touches only its own series and its own total.
        unsafe { kernel.launch(ctx, &params).run_blocks(self.count, threads) }
    }
}

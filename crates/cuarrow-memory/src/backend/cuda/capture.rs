//! Leaving other libraries' graph captures alone.
//!
//! By default, a driver call that may wait ends any capture in the process, whichever thread makes the call
//! and whichever stream it names. A thread in the *relaxed* capture mode ends a capture only by using the
//! captured stream.

use std::cell::Cell;

use super::{driver, sys};

thread_local!(static STAYS_RELAXED: Cell<bool> = const { Cell::new(false) });

/// Marks this thread as one of cuarrow's background threads. Call it first on such a thread.
///
/// The thread stays in CUDA's relaxed capture mode after its first driver call, so that it cannot end another
/// thread's graph capture. Relaxing the mode for each of cuarrow's calls would not be enough: the thread may
/// free memory through a user's resource, which makes driver calls of its own.
pub fn mark_background_thread() {
    STAYS_RELAXED.set(true);
}

/// Runs `work` with this thread in the relaxed capture mode, if CUDA has been started.
pub(crate) fn with_relaxed_capture<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<u32>);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.filter(|_| !STAYS_RELAXED.get()).and_then(exchange_mode);
        }
    }
    let _restore = Restore(exchange_mode(sys::CU_STREAM_CAPTURE_MODE_RELAXED));
    work()
}

/// Sets this thread's capture mode, and returns the one that it had.
fn exchange_mode(mut mode: u32) -> Option<u32> {
    // SAFETY: the driver is loaded, and the pointer is to a local.
    let is_exchanged = driver::is_started()
        && unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) } == sys::CUDA_SUCCESS;
    is_exchanged.then_some(mode)
}

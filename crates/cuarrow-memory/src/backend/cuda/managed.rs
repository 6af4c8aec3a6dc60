//! Moving managed memory ahead of its use.

use std::ffi::c_void;

use super::Context;
use super::sys::{self, CUdevice};
use crate::error::Result;

/// `CU_DEVICE_CPU`.
const CPU: CUdevice = -1;

impl Context {
    /// Whether managed memory moves on demand. If not, the CPU faults on it while any kernel runs.
    pub(crate) fn pages_on_demand(&self) -> Result<bool> {
        self.supports(sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
    }

    /// Queues a move of managed memory to the GPU `to`, or to the host if `to` is `None`. Does nothing unless
    /// the GPUs involved page on demand.
    ///
    /// # Safety
    ///
    /// `stream` is alive. The range is managed memory, and stays allocated until `stream` has run the
    /// prefetch.
    pub(crate) unsafe fn prefetch(
        &self,
        address: usize,
        len: usize,
        to: Option<&Self>,
        stream: *mut c_void,
    ) -> Result<()> {
        if !(self.pages_on_demand()? && to.map_or(Ok(true), Self::pages_on_demand)?) {
            return Ok(());
        }
        let to = to.map_or(CPU, |context| context.gpu);
        // SAFETY: the caller's promise.
        self.call("cuMemPrefetchAsync", || unsafe {
            sys::cuMemPrefetchAsync(address as u64, len, to, stream)
        })
    }
}

//! CUDA IPC handles. A handle names a whole `cuMemAlloc` allocation.

use std::ops::Range;

use super::Context;
use super::sys;
use crate::error::Result;

impl Context {
    /// The allocation in which an address lies.
    pub(crate) fn allocation_at(&self, address: usize) -> Result<Range<usize>> {
        let (mut base, mut len) = (0, 0);
        // SAFETY: the pointers are to locals.
        let ask = || unsafe { sys::cuMemGetAddressRange_v2(&mut base, &mut len, address as u64) };
        self.call("cuMemGetAddressRange", ask).map(|()| base as usize..base as usize + len)
    }

    pub(crate) fn export_handle(&self, address: usize) -> Result<[u8; 64]> {
        let mut handle = sys::CUipcMemHandle([0; 64]);
        // SAFETY: the pointer is to a local.
        self.call("cuIpcGetMemHandle", || unsafe { sys::cuIpcGetMemHandle(&mut handle, address as u64) })?;
        Ok(handle.0)
    }

    /// Maps another process's allocation. The driver counts the opens of one handle, and returns the same
    /// address for each.
    ///
    /// # Safety
    ///
    /// The handle is one that a driver made.
    pub(crate) unsafe fn open_handle(&self, handle: &[u8; 64]) -> Result<usize> {
        let handle = sys::CUipcMemHandle(*handle);
        let (mut address, flags) = (0, sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        // SAFETY: the pointer is to a local, and the caller vouches for the handle.
        self.call("cuIpcOpenMemHandle", || unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags)
        })?;
        Ok(address as usize)
    }

    /// # Safety
    ///
    /// The address came from [`Self::open_handle`], that open has not been closed, and all work that uses it
    /// has finished.
    pub(crate) unsafe fn close_handle(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("cuIpcCloseMemHandle", || unsafe { sys::cuIpcCloseMemHandle(address as u64) })
    }
}

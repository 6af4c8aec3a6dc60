//! The driver's own stream-ordered memory pool, `CUmemoryPool`.

use std::ffi::c_void;
use std::ptr;

use super::Context;
use super::sys::{self, CUmemoryPool};
use crate::error::{Result, log_on_error};

pub(crate) struct MemPool {
    context: &'static Context,
    raw: CUmemoryPool,
    /// Keeps another library's pool alive. If it is `None`, cuarrow created the pool and destroys it on drop.
    owner: Option<Box<dyn Send + Sync>>,
}

// SAFETY: the driver's pool calls may be made from any thread, and by several at once.
unsafe impl Send for MemPool {}
// SAFETY: as above.
unsafe impl Sync for MemPool {}

impl MemPool {
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let properties = sys::CUmemPoolProps {
            kind: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: context.location(),
            ..Default::default()
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the pointers are to locals.
        context.call("cuMemPoolCreate", || unsafe { sys::cuMemPoolCreate(&mut raw, &properties) })?;
        let pool = Self { context, raw, owner: None };
        // By default the pool gives back all its free memory whenever a stream is synchronised.
        let (attribute, mut keep) = (sys::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the pool is alive, and this attribute is a 64-bit integer.
        let set = || unsafe { sys::cuMemPoolSetAttribute(raw, attribute, (&raw mut keep).cast()) };
        context.call("cuMemPoolSetAttribute", set).map(|()| pool)
    }

    /// # Safety
    ///
    /// `raw` is a pool of this GPU's memory that lasts as long as `owner`.
    pub(crate) unsafe fn borrowed(
        context: &'static Context,
        raw: *mut c_void,
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self { context, raw, owner: Some(owner) }
    }

    /// # Safety
    ///
    /// `stream` is a live stream of this context.
    pub(crate) unsafe fn allocate(&self, len: usize, stream: *mut c_void) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the pool and the stream are alive, and the pointer is to a local.
        let allocate = || unsafe { sys::cuMemAllocFromPoolAsync(&mut address, len, self.raw, stream) };
        self.context.call("cuMemAllocFromPoolAsync", allocate)?;
        Ok(address as usize)
    }

    /// # Safety
    ///
    /// `address` is from [`Self::allocate`], and `stream` is a live stream ordered after every use of it.
    pub(crate) unsafe fn free(&self, address: usize, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.call("cuMemFreeAsync", || unsafe { sys::cuMemFreeAsync(address as u64, stream) })
    }

    pub(crate) fn reserved_bytes(&self) -> Result<usize> {
        let (attribute, mut bytes) = (sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0_u64);
        // SAFETY: the pool is alive, and this attribute is a 64-bit integer.
        let get = || unsafe { sys::cuMemPoolGetAttribute(self.raw, attribute, (&raw mut bytes).cast()) };
        self.context.call("cuMemPoolGetAttribute", get)?;
        Ok(bytes as usize)
    }

    pub(crate) fn trim(&self) -> Result<()> {
        // SAFETY: the pool is alive.
        self.context.call("cuMemPoolTrimTo", || unsafe { sys::cuMemPoolTrimTo(self.raw, 0) })
    }
}

impl Drop for MemPool {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: this value owns the pool. The driver keeps its memory until pending frees have run.
            log_on_error(
                self.context.call("cuMemPoolDestroy", || unsafe { sys::cuMemPoolDestroy(self.raw) }),
            );
        }
    }
}

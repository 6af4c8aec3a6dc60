//! The operations that differ between CUDA and the host device. All the code above this module is the same
//! for both.

mod cuda;
mod host;
mod queue;

use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};

pub(crate) use cuda::{Context, MemPool, RawFunction, with_relaxed_capture};
pub use cuda::{GpuProperties, Grid, mark_background_thread};
pub use queue::queue_calls;
pub(crate) use queue::{Fence, Queue};

use crate::error::{Error, ErrorKind, Result};
use crate::resource::MemoryKind;

pub(crate) enum Backend {
    Host,
    Cuda(&'static cuda::Context),
}

pub(crate) struct Properties {
    pub(crate) name: String,
    pub(crate) uuid: [u8; 16],
    pub(crate) total_memory: usize,
}

/// Physical memory that can be mapped here and passed to other processes.
pub(crate) enum Physical {
    Host(host::Memfd),
    Cuda(cuda::Physical),
}

impl Backend {
    pub(crate) const HOST_UUID: [u8; 16] = [0; 16];

    pub(crate) fn host() -> (Self, Properties) {
        let properties = Properties {
            name: "host memory".into(),
            uuid: Self::HOST_UUID,
            total_memory: host::total_memory(),
        };
        (Self::Host, properties)
    }

    pub(crate) fn cuda(ordinal: usize) -> Result<(Self, Properties)> {
        let (context, properties) = cuda::Context::open(ordinal)?;
        Ok((Self::Cuda(context), properties))
    }

    /// The UUIDs of the visible GPUs, by ordinal. This creates no context.
    pub(crate) fn cuda_uuids() -> Result<Vec<[u8; 16]>> {
        cuda::visible_uuids()
    }

    /// Fails once the device has been lost.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Host => Ok(()),
            Self::Cuda(context) => context.check(),
        }
    }

    pub(crate) fn context(&self) -> Option<&'static cuda::Context> {
        match self {
            Self::Host => None,
            Self::Cuda(context) => Some(context),
        }
    }

    /// Whether the CPU may touch managed memory while the device is busy.
    pub(crate) fn pages_on_demand(&self) -> Result<bool> {
        self.context().map_or(Ok(true), cuda::Context::pages_on_demand)
    }

    /// Whether addresses can be reserved, and backed piece by piece. Some virtual GPUs cannot do that.
    pub(crate) fn has_virtual_memory(&self) -> Result<bool> {
        self.context().map_or(Ok(true), cuda::Context::has_virtual_memory)
    }

    /// Whether all of `bytes` lies in pinned host memory, from which the GPU can copy without staging.
    pub(crate) fn is_pinned(&self, bytes: &[u8]) -> bool {
        self.context().is_some_and(|context| context.is_pinned(bytes))
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        self.context().map_or_else(|| Ok(host::free_memory()), cuda::Context::free_memory)
    }

    /// Creates a memory pool in the driver. Returns `None` on the host device.
    pub(crate) fn new_mem_pool(&self) -> Result<Option<MemPool>> {
        self.context().map(MemPool::new).transpose()
    }

    /// # Safety
    ///
    /// `raw` is a `CUmemoryPool` of this GPU's memory that lasts as long as `owner`.
    pub(crate) unsafe fn borrow_mem_pool(
        &self,
        raw: *mut c_void,
        owner: Box<dyn Send + Sync>,
    ) -> Result<MemPool> {
        let context = self
            .context()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the host device has no raw pools"))?;
        // SAFETY: the caller's promise.
        Ok(unsafe { MemPool::borrowed(context, raw, owner) })
    }

    /// Reserves addresses with no memory behind them.
    pub(crate) fn reserve(&self, len: usize) -> Result<usize> {
        match self {
            Self::Host => host::reserve(len),
            Self::Cuda(context) => context.reserve(len),
        }
    }

    /// # Safety
    ///
    /// The range is one whole reservation, with nothing mapped in it.
    pub(crate) unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => host::unreserve(address, len),
                Self::Cuda(context) => context.unreserve(address, len),
            }
        }
    }

    /// Makes shareable memory and maps it, writable.
    ///
    /// # Safety
    ///
    /// The range is reserved, unmapped and the caller's own.
    pub(crate) unsafe fn map_new(&self, address: usize, len: usize) -> Result<Physical> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => host::map_new(address, len).map(Physical::Host),
                Self::Cuda(context) => context.map_new(address, len).map(Physical::Cuda),
            }
        }
    }

    /// Maps another process's memory, read-only. Fails unless `descriptor` names at least `len` bytes.
    ///
    /// # Safety
    ///
    /// As [`Self::map_new`].
    pub(crate) unsafe fn map_imported(
        &self,
        address: usize,
        len: usize,
        descriptor: BorrowedFd<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => host::map_imported(address, len, descriptor),
                Self::Cuda(context) => context.map_imported(address, len, descriptor),
            }
        }
    }

    /// Unmaps, leaving the addresses reserved.
    ///
    /// # Safety
    ///
    /// The range is one whole mapping, and no work that uses it is pending: this does not wait.
    pub(crate) unsafe fn unmap(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => host::unmap(address, len),
                Self::Cuda(context) => context.unmap(address, len),
            }
        }
    }

    /// Allocates straight from the driver or the system, aligned to 256 bytes.
    pub(crate) fn allocate(&self, kind: MemoryKind, len: usize) -> Result<usize> {
        match self {
            Self::Host => host::allocate(len),
            Self::Cuda(context) => context.allocate(kind, len),
        }
    }

    /// # Safety
    ///
    /// The arguments are those of one [`Self::allocate`], and no work that uses the memory is pending.
    pub(crate) unsafe fn free(&self, kind: MemoryKind, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Host => host::free(address, len),
                Self::Cuda(context) => context.free(kind, address),
            }
        }
    }
}

impl Physical {
    /// A new descriptor for the memory, closed on `exec`.
    pub(crate) fn export(&self) -> Result<OwnedFd> {
        match self {
            Self::Host(memfd) => memfd.export(),
            Self::Cuda(physical) => physical.export(),
        }
    }
}

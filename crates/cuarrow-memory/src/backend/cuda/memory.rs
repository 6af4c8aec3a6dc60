//! The driver's virtual memory and its plain allocators.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use super::sys;
use rustix::io::{FdFlags, fcntl_setfd};

use super::Context;
use crate::error::{Error, ErrorKind, IoContext, Result, log_on_error};
use crate::resource::MemoryKind;

const DESCRIPTOR: u32 = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A handle to physical device memory. The memory lasts while any process has a mapping, a descriptor or a
/// handle for it.
pub(crate) struct Physical {
    context: &'static Context,
    handle: sys::CUmemGenericAllocationHandle,
}

impl Context {
    pub(super) fn location(&self) -> sys::CUmemLocation {
        sys::CUmemLocation { kind: sys::CU_MEM_LOCATION_TYPE_DEVICE, id: self.gpu }
    }

    pub(crate) fn has_virtual_memory(&self) -> Result<bool> {
        self.supports(sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
    }

    fn can_share(&self) -> Result<bool> {
        self.supports(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
    }

    /// Fails on a GPU whose memory cannot go through a channel.
    pub(crate) fn check_sharing(&self) -> Result<()> {
        let reason = match (self.has_virtual_memory()?, self.can_share()?) {
            (true, true) => return Ok(()),
            (true, false) => "cannot share virtual memory",
            (false, _) => "has no virtual memory management",
        };
        let message = format!("this GPU {reason}, which channels and servers need: use CUDA IPC handles");
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub(crate) fn reserve(&self, len: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        self.call("cuMemAddressReserve", || unsafe { sys::cuMemAddressReserve(&mut address, len, 0, 0, 0) })?;
        Ok(address as usize)
    }

    pub(crate) unsafe fn unreserve(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller passes one whole reservation with nothing mapped.
        self.call("cuMemAddressFree", || unsafe { sys::cuMemAddressFree(address as u64, len) })
    }

    pub(crate) unsafe fn map_new(&'static self, address: usize, len: usize) -> Result<Physical> {
        let allows_rdma = self.supports(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        let properties = sys::CUmemAllocationProp {
            kind: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: if self.can_share()? { DESCRIPTOR } else { 0 },
            location: self.location(),
            // UCX and NIXL can register only memory that has this flag.
            gpu_direct_rdma_capable: allows_rdma.into(),
            ..Default::default()
        };
        let mut handle = 0;
        // SAFETY: the pointers are to locals.
        self.call("cuMemCreate", || unsafe { sys::cuMemCreate(&mut handle, len, &properties, 0) })?;
        let physical = Physical { context: self, handle };
        // SAFETY: the caller's promise.
        unsafe { physical.map(address, len, sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE) }?;
        Ok(physical)
    }

    pub(crate) unsafe fn map_imported(
        &'static self,
        address: usize,
        len: usize,
        file: BorrowedFd<'_>,
    ) -> Result<()> {
        let mut handle = 0;
        let descriptor = ptr::without_provenance_mut::<c_void>(file.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and is passed as the pointer's value. The driver does not take
        // ownership of it.
        let import = || unsafe { sys::cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR) };
        self.call("cuMemImportFromShareableHandle", import)?;
        let physical = Physical { context: self, handle };
        // SAFETY: the caller's promise. The mapping keeps the memory once the handle is released.
        unsafe { physical.map(address, len, sys::CU_MEM_ACCESS_FLAGS_PROT_READ) }
    }

    pub(crate) unsafe fn unmap(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller passes one whole mapping that nothing uses.
        self.call("cuMemUnmap", || unsafe { sys::cuMemUnmap(address as u64, len) })
    }

    pub(crate) fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals.
        self.call("cuMemGetInfo", || unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }).map(|()| free)
    }

    pub(crate) fn is_pinned(&self, bytes: &[u8]) -> bool {
        let (address, mut kind, mut start, mut len) = (bytes.as_ptr().addr(), 0_u32, 0_usize, 0_usize);
        let mut wanted = [
            sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut answers = [(&raw mut kind).cast(), (&raw mut start).cast(), (&raw mut len).cast()];
        // SAFETY: each answer is a local of its attribute's size. Memory that the driver does not know gives
        // zeros.
        let ask = || unsafe {
            sys::cuPointerGetAttributes(3, wanted.as_mut_ptr(), answers.as_mut_ptr(), address as u64)
        };
        self.call("cuPointerGetAttributes", ask).is_ok()
            && kind == sys::CU_MEMORYTYPE_HOST
            && start <= address
            && address + bytes.len() <= start + len
    }

    /// The GPU for which the memory at an address was allocated, if the driver knows it.
    pub(crate) fn ordinal_at(&self, address: usize) -> Result<Option<usize>> {
        let (mut kind, mut ordinal) = (0_u32, -1_i32);
        let mut wanted = [sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut answers = [(&raw mut kind).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each answer is a local of its attribute's size. Memory that the driver does not know has no
        // type.
        let ask = || unsafe {
            sys::cuPointerGetAttributes(2, wanted.as_mut_ptr(), answers.as_mut_ptr(), address as u64)
        };
        self.call("cuPointerGetAttributes", ask)?;
        Ok(usize::try_from(ordinal).ok().filter(|_| kind != 0))
    }

    pub(crate) fn allocate(&self, kind: MemoryKind, len: usize) -> Result<usize> {
        let (mut address, mut pointer) = (0, ptr::null_mut());
        match kind {
            MemoryKind::Device => {
                // SAFETY: the pointer is to a local.
                self.call("cuMemAlloc", || unsafe { sys::cuMemAlloc_v2(&mut address, len) })?
            }
            MemoryKind::Managed => {
                let flags = sys::CU_MEM_ATTACH_GLOBAL;
                // SAFETY: the pointer is to a local.
                self.call("cuMemAllocManaged", || unsafe {
                    sys::cuMemAllocManaged(&mut address, len, flags)
                })?;
            }
            MemoryKind::Pinned | MemoryKind::Host => {
                // Not write-combined, so the CPU reads it at full speed. Kernels use the same address.
                let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                // SAFETY: the pointer is to a local.
                self.call("cuMemHostAlloc", || unsafe { sys::cuMemHostAlloc(&mut pointer, len, flags) })?;
                return Ok(pointer.expose_provenance());
            }
        }
        Ok(address as usize)
    }

    pub(crate) unsafe fn free(&self, kind: MemoryKind, address: usize) -> Result<()> {
        match kind {
            MemoryKind::Device | MemoryKind::Managed => {
                // SAFETY: the caller passes what `allocate` returned, and nothing uses it.
                self.call("cuMemFree", || unsafe { sys::cuMemFree_v2(address as u64) })
            }
            MemoryKind::Pinned | MemoryKind::Host => {
                // SAFETY: as above.
                self.call("cuMemFreeHost", || unsafe {
                    sys::cuMemFreeHost(ptr::with_exposed_provenance_mut(address))
                })
            }
        }
    }
}

impl Physical {
    unsafe fn map(&self, address: usize, len: usize, flags: u32) -> Result<()> {
        let context = self.context;
        // SAFETY: the caller owns the reserved range. The driver refuses a length greater than the memory's
        // size.
        context.call("cuMemMap", || unsafe { sys::cuMemMap(address as u64, len, 0, self.handle, 0) })?;
        let access = sys::CUmemAccessDesc { location: context.location(), flags };
        // SAFETY: the range was just mapped, and one description is passed.
        let granted = context
            .call("cuMemSetAccess", || unsafe { sys::cuMemSetAccess(address as u64, len, &access, 1) });
        // SAFETY: the range is one whole mapping, and no other code has its address yet.
        granted.inspect_err(|_| log_on_error(unsafe { context.unmap(address, len) }))
    }

    pub(crate) fn export(&self) -> Result<OwnedFd> {
        self.context.check_sharing()?;
        let mut descriptor: c_int = -1;
        let out = (&raw mut descriptor).cast();
        // SAFETY: for this type of handle, the driver writes one `int`.
        let export = || unsafe { sys::cuMemExportToShareableHandle(out, self.handle, DESCRIPTOR, 0) };
        self.context.call("cuMemExportToShareableHandle", export)?;
        // SAFETY: the driver opened the descriptor for us to close.
        let file = unsafe { OwnedFd::from_raw_fd(descriptor) };
        fcntl_setfd(&file, FdFlags::CLOEXEC).io_context("cannot export a chunk")?;
        Ok(file)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle. Mappings of the memory stay valid.
        log_on_error(self.context.call("cuMemRelease", || unsafe { sys::cuMemRelease(self.handle) }));
    }
}

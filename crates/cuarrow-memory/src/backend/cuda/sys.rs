//! The part of the CUDA 12.0 driver API that cuarrow calls, under the names that `cuda.h` gives it.
//!
//! These are declared here because the published bindings either need a toolkit at build time, or fix a
//! toolkit's version for the whole application.

#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::Library;

/// An integer and not an enum, since a newer driver may return a status that is not listed here.
pub(super) type CUresult = c_uint;
pub(super) type CUdevice = c_int;
pub(super) type CUcontext = *mut c_void;
pub(super) type CUstream = *mut c_void;
pub(super) type CUevent = *mut c_void;
pub(super) type CUfunction = *mut c_void;
pub(super) type CUmemoryPool = *mut c_void;
type CUmodule = *mut c_void;
type CUdeviceptr = u64;
pub(super) type CUmemGenericAllocationHandle = u64;

macro_rules! constants {
    ($($($group:ident)? { $($name:ident = $value:literal),+ $(,)? })+) => {
        $($(pub(super) const $name: c_uint = $value;)+)+

        #[test]
        fn the_constants_are_those_of_cudarc() {
            $({
                use cudarc::driver::sys::$($group::)?*;
                $(assert_eq!($name as c_uint, $value, stringify!($name));)+
            })+
        }
    };
}

constants! {
    cudaError_enum {
        CUDA_SUCCESS = 0,
        CUDA_ERROR_NOT_INITIALIZED = 3,
        CUDA_ERROR_STUB_LIBRARY = 34,
        CUDA_ERROR_NOT_FOUND = 500,
        CUDA_ERROR_NOT_READY = 600,
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
    }
    CUdevice_attribute_enum {
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
        CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS = 89,
        CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED = 102,
        CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
        CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
    }
    CUpointer_attribute_enum {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
    }
    CUmemPool_attribute_enum { CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5 }
    CUjit_option_enum { CU_JIT_ERROR_LOG_BUFFER = 5, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6 }
    CUmemAccess_flags_enum { CU_MEM_ACCESS_FLAGS_PROT_READ = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3 }
    CUmemAllocationType_enum { CU_MEM_ALLOCATION_TYPE_PINNED = 1 }
    CUmemLocationType_enum { CU_MEM_LOCATION_TYPE_DEVICE = 1 }
    CUmemorytype_enum { CU_MEMORYTYPE_HOST = 1 }
    CUmemAttach_flags_enum { CU_MEM_ATTACH_GLOBAL = 1 }
    CUipcMem_flags_enum { CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1 }
    CUstreamCaptureMode_enum { CU_STREAM_CAPTURE_MODE_RELAXED = 2 }
    CUstreamCaptureStatus_enum { CU_STREAM_CAPTURE_STATUS_NONE = 0 }
    CUstream_flags_enum { CU_STREAM_NON_BLOCKING = 1 }
    CUevent_flags_enum { CU_EVENT_DISABLE_TIMING = 2 }
    { CU_MEMHOSTALLOC_PORTABLE = 1, CU_MEMHOSTALLOC_DEVICEMAP = 2 }
}

pub(super) const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_uint = 1;

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct CUmemLocation {
    pub(super) kind: c_uint,
    pub(super) id: c_int,
}

#[repr(C)]
#[derive(Default)]
pub(super) struct CUmemAllocationProp {
    pub(super) kind: c_uint,
    pub(super) handle_types: c_uint,
    pub(super) location: CUmemLocation,
    pub(super) windows_metadata: usize,
    pub(super) compression: u8,
    pub(super) gpu_direct_rdma_capable: u8,
    pub(super) rest: [u8; 6],
}

#[repr(C)]
#[derive(Default)]
pub(super) struct CUmemPoolProps {
    pub(super) kind: c_uint,
    pub(super) handle_types: c_uint,
    pub(super) location: CUmemLocation,
    pub(super) rest: [u64; 9],
}

#[repr(C)]
pub(super) struct CUmemAccessDesc {
    pub(super) location: CUmemLocation,
    pub(super) flags: c_uint,
}

#[repr(C)]
pub(super) struct CUipcMemHandle(pub(super) [u8; 64]);

static DRIVER: OnceLock<Driver> = OnceLock::new();

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)+) => {
        struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> CUresult,)+
            _library: Library,
        }

        /// Finds each function in the driver's library, which then stays loaded.
        ///
        /// # Safety
        ///
        /// The library is the CUDA driver.
        pub(super) unsafe fn load(library: Library) -> Result<(), libloading::Error> {
            // SAFETY: the driver's functions have these signatures, and the library is kept beside them.
            let driver = unsafe { Driver { $($name: *library.get(stringify!($name))?,)+ _library: library } };
            DRIVER.get_or_init(|| driver);
            Ok(())
        }

        $(
            #[inline]
            pub(super) unsafe fn $name($($argument: $type),*) -> CUresult {
                let driver = DRIVER.get().expect("a GPU is opened only after the driver has been loaded");
                // SAFETY: the caller keeps the driver's rules for this function.
                unsafe { (driver.$name)($($argument),*) }
            }
        )+
    };
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorString(status: CUresult, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(gpu: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, gpu: CUdevice);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], gpu: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, gpu: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, gpu: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, gpu: CUdevice);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuLaunchHostFunc(stream: CUstream, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    fn cuMemAllocManaged(address: *mut CUdeviceptr, len: usize, flags: c_uint);
    fn cuMemHostAlloc(memory: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemFreeHost(memory: *mut c_void);
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemsetD8Async(to: CUdeviceptr, byte: u8, len: usize, stream: CUstream);
    fn cuMemPrefetchAsync(address: CUdeviceptr, len: usize, to: CUdevice, stream: CUstream);
    fn cuMemGetAddressRange_v2(base: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr);
    fn cuPointerGetAttributes(count: c_uint, wanted: *mut c_uint, answers: *mut *mut c_void, address: CUdeviceptr);

    fn cuMemAddressReserve(address: *mut CUdeviceptr, len: usize, align: usize, near: CUdeviceptr, flags: u64);
    fn cuMemAddressFree(address: CUdeviceptr, len: usize);
    fn cuMemCreate(
        handle: *mut CUmemGenericAllocationHandle, len: usize, properties: *const CUmemAllocationProp, flags: u64,
    );
    fn cuMemRelease(handle: CUmemGenericAllocationHandle);
    fn cuMemMap(address: CUdeviceptr, len: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    fn cuMemUnmap(address: CUdeviceptr, len: usize);
    fn cuMemSetAccess(address: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);
    fn cuMemExportToShareableHandle(
        shared: *mut c_void, handle: CUmemGenericAllocationHandle, kind: c_uint, flags: u64,
    );
    fn cuMemImportFromShareableHandle(handle: *mut CUmemGenericAllocationHandle, shared: *mut c_void, kind: c_uint);
    fn cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    fn cuIpcOpenMemHandle_v2(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    fn cuIpcCloseMemHandle(address: CUdeviceptr);

    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
    fn cuMemPoolDestroy(pool: CUmemoryPool);
    fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: c_uint, value: *mut c_void);
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: c_uint, value: *mut c_void);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    fn cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, len: usize, pool: CUmemoryPool, stream: CUstream);
    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);

    fn cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut c_uint, values: *mut *mut c_void,
    );
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleUnload(module: CUmodule);
    fn cuLaunchKernel(
        function: CUfunction, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared_bytes: c_uint, stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void,
    );
}

#[test]
fn the_structs_are_laid_out_as_those_of_cudarc() {
    use std::alloc::Layout;
    use std::mem::offset_of;

    use cudarc::driver::sys as theirs;
    assert_eq!(Layout::new::<CUmemAllocationProp>(), Layout::new::<theirs::CUmemAllocationProp>());
    assert_eq!(Layout::new::<CUmemPoolProps>(), Layout::new::<theirs::CUmemPoolProps>());
    assert_eq!(Layout::new::<CUmemAccessDesc>(), Layout::new::<theirs::CUmemAccessDesc>());
    assert_eq!(Layout::new::<CUipcMemHandle>(), Layout::new::<theirs::CUipcMemHandle>());
    assert_eq!(offset_of!(CUmemAllocationProp, location), offset_of!(theirs::CUmemAllocationProp, location));
    assert_eq!(
        offset_of!(CUmemAllocationProp, gpu_direct_rdma_capable),
        offset_of!(theirs::CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)
    );
    assert_eq!(offset_of!(CUmemPoolProps, location), offset_of!(theirs::CUmemPoolProps, location));
}

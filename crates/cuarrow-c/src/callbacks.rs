//! A resource made of C functions.

use std::alloc::Layout;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{fmt, ptr};

use cuarrow::Result;
use cuarrow::memory::cuda::with_primary_context;
use cuarrow::memory::{Allocation, MemoryKind, MemoryReport, MemoryResource};
use cuarrow::prelude::*;

use crate::arguments::{check_reserved, invalid, required, write_result};
use crate::contexts::CuarrowDevice;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors};

/// Your own allocator of a device's memory. Any thread may call its functions, and several threads may at once.
///
/// On a GPU, the primary context is current during a call, and `stream` is a `CUstream`. On the host device, `stream` is null,
/// and no work is still using the memory that `deallocate` gets.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CuarrowCallbacks {
    /// This is passed to each function.
    pub state: *mut c_void,
    /// Returns memory that is usable in order on `stream`, or null if there is none. `alignment` is at least 256.
    pub allocate: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            size: usize,
            alignment: usize,
            stream: *mut c_void,
        ) -> *mut c_void,
    >,
    /// Takes memory back. Work that is already on `stream` may still be using it.
    pub deallocate: Option<
        unsafe extern "C" fn(state: *mut c_void, memory: *mut c_void, size: usize, stream: *mut c_void),
    >,
    /// This is called last, when all memory has been freed. It may be null.
    pub destroy: Option<unsafe extern "C" fn(state: *mut c_void)>,
    /// These must be zeros.
    pub reserved: [usize; 4],
}

struct CallbackResource {
    device: Device,
    callbacks: CuarrowCallbacks,
}

// SAFETY: the header asks for functions that any thread may call.
unsafe impl Send for CallbackResource {}
// SAFETY: and several at once.
unsafe impl Sync for CallbackResource {}

/// Makes a resource that calls your functions. Its memory must be copied to be sent to another process.
///
/// You own the result: free it with `cuarrow_resource_free`. The resource owns `state` until it calls `destroy`. After a
/// failure, you still own `state`, and no function is ever called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_resource_from_callbacks(
    device: Option<&CuarrowDevice>,
    callbacks: CuarrowCallbacks,
    result: Option<&mut MaybeUninit<Box<CuarrowResource>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        required(callbacks.allocate, "allocate").and(required(callbacks.deallocate, "deallocate"))?;
        check_reserved(&callbacks.reserved)?;
        let device = required(device, "device")?.0.clone();
        write_result(result, || {
            Ok(CuarrowResource::Other(Resource::new(CallbackResource { device, callbacks })).into())
        })
    })
}

// SAFETY: the header asks the functions for stream-ordered memory, and its alignment is checked.
unsafe impl MemoryResource for CallbackResource {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        if self.device.cuda_ordinal().is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (allocate, raw) =
            (required(self.callbacks.allocate, "allocate")?, stream.as_raw().unwrap_or(ptr::null_mut()));
        // SAFETY: these are the arguments that the header promises.
        let call = || unsafe { allocate(self.callbacks.state, layout.size(), layout.align(), raw) };
        let memory = with_primary_context(&self.device, call)?;
        if memory.is_null() {
            return Err(MemoryReport::default().refuse(
                layout.size(),
                &self.device,
                "C callbacks",
                Some("they returned null"),
            ));
        }
        if !memory.addr().is_multiple_of(layout.align()) {
            // SAFETY: it came from `allocate`, and has not been used.
            unsafe { self.call_deallocate(memory, layout.size(), stream) };
            return Err(invalid(format!(
                "`allocate` returned {memory:p}, which is not aligned to {} bytes",
                layout.align()
            )));
        }
        // SAFETY: it is aligned, and the function has handed it over.
        Ok(unsafe { Allocation::from_raw(memory.expose_provenance(), layout, 0) })
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        // C cannot wait for a stream of the host device.
        if self.device.cuda_ordinal().is_some() || stream.synchronize().is_ok() {
            // SAFETY: the caller's promise.
            unsafe {
                self.call_deallocate(
                    ptr::with_exposed_provenance_mut(allocation.address()),
                    allocation.size(),
                    stream,
                )
            };
        }
    }
}

impl CallbackResource {
    /// # Safety
    ///
    /// `allocate` returned this memory, and `stream` is ordered after every use of it.
    unsafe fn call_deallocate(&self, memory: *mut c_void, size: usize, stream: &Stream) {
        if let Some(deallocate) = self.callbacks.deallocate {
            let raw = stream.as_raw().unwrap_or(ptr::null_mut());
            // SAFETY: the caller's promise.
            let call = || unsafe { deallocate(self.callbacks.state, memory, size, raw) };
            with_primary_context(&self.device, call).unwrap_or_else(|_| call());
        }
    }
}

impl Drop for CallbackResource {
    fn drop(&mut self) {
        if let Some(destroy) = self.callbacks.destroy {
            // SAFETY: every buffer holds its resource, so this is the last call.
            let call = || unsafe { destroy(self.callbacks.state) };
            with_primary_context(&self.device, call).unwrap_or_else(|_| call());
        }
    }
}

impl fmt::Debug for CallbackResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "C callbacks on {}", self.device)
    }
}

//! A GPU's primary context, and making driver calls in it without changing the calling thread's current
//! context.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use cuarrow_base::ForkGeneration;

use super::capture::with_relaxed_capture;
use super::driver::{self, check};
use super::sys::{self, CUcontext, CUdevice, CUresult};
use crate::backend::Properties;
use crate::error::{Error, ErrorKind, Result, check_not_forked, log_on_error};

pub(crate) struct Context {
    pub(super) gpu: CUdevice,
    pub(super) raw: CUcontext,
    generation: ForkGeneration,
    /// The first sticky error. Once it is set, the device is lost.
    lost: OnceLock<Error>,
}

// SAFETY: a context handle may be used from any thread, and by several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(ordinal: usize) -> Result<(&'static Self, Properties)> {
        let gpu = driver::gpu(ordinal)?;
        let (mut raw, mut name, mut total_memory) = (ptr::null_mut(), [0_u8; 256], 0);
        // SAFETY: `gpu` came from the driver, and the pointers are to locals of the stated sizes.
        unsafe {
            check(
                "cuDeviceGetName",
                sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, gpu),
            )?;
            check("cuDeviceTotalMem", sys::cuDeviceTotalMem_v2(&mut total_memory, gpu))?;
            check("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut raw, gpu))?;
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let properties = Properties { name, uuid: driver::uuid(gpu)?, total_memory };
        let context = Self { gpu, raw, generation: ForkGeneration::current(), lost: OnceLock::new() };
        Ok((Box::leak(Box::new(context)), properties))
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Makes one driver call with this context current and the capture mode relaxed. Then restores the
    /// thread's previous context and mode.
    pub(super) fn call(&self, name: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check_not_forked(self.generation)?;
        self.check()?;
        let call = || with_relaxed_capture(call);
        let mut previous = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.remember_if_lost(check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut previous) }))?;
        if previous == self.raw {
            return self.remember_if_lost(check(name, call()));
        }
        // SAFETY: this context is retained for the life of the process.
        self.remember_if_lost(check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.raw) }))?;
        let status = call();
        // SAFETY: `previous` was current a moment ago. If it is null, the thread is left with no context, as
        // before.
        let restored = unsafe { sys::cuCtxSetCurrent(previous) };
        // A failed restore is only logged. Returning it as the error would leak whatever a successful call
        // created.
        log_on_error(check("cuCtxSetCurrent", restored));
        self.remember_if_lost(check(name, status))
    }

    /// Runs `work` with this context current. It fails only if `work` could not be run.
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let mut result = None;
        self.call("a callback", || {
            result = Some(work());
            sys::CUDA_SUCCESS
        })?;
        Ok(result.expect("a call that succeeds has been made"))
    }

    /// As [`Self::call`], for a query. Returns false if the driver answers "not ready".
    pub(super) fn query(&self, name: &str, query: impl FnOnce() -> CUresult) -> Result<bool> {
        let mut ready = true;
        self.call(name, || match query() {
            sys::CUDA_ERROR_NOT_READY => {
                ready = false;
                sys::CUDA_SUCCESS
            }
            status => status,
        })?;
        Ok(ready)
    }

    pub(super) fn supports(&self, attribute: u32) -> Result<bool> {
        Ok(self.attribute(attribute)? != 0)
    }

    pub(super) fn attribute(&self, attribute: u32) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        self.call("cuDeviceGetAttribute", || unsafe {
            sys::cuDeviceGetAttribute(&mut value, attribute, self.gpu)
        })?;
        Ok(value)
    }

    /// Remembers a sticky error, so that every later call reports the first cause.
    fn remember_if_lost(&self, result: Result<()>) -> Result<()> {
        result.map_err(|error| match error.kind() {
            ErrorKind::DeviceLost => self.lost.get_or_init(|| error.context("the device is lost")).clone(),
            _ => error,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_sticky_error_every_call_reports_it_without_reaching_the_driver() {
        let context = Context {
            gpu: 0,
            raw: ptr::null_mut(),
            generation: ForkGeneration::current(),
            lost: OnceLock::new(),
        };
        context.remember_if_lost(Err(Error::new(ErrorKind::OutOfMemory, "full"))).unwrap_err();
        context.check().unwrap();
        context.remember_if_lost(Err(Error::new(ErrorKind::DeviceLost, "bad address"))).unwrap_err();
        let error = context.call("cuLater", || unreachable!()).unwrap_err();
        assert_eq!(
            (error.kind(), error.to_string().as_str()),
            (ErrorKind::DeviceLost, "the device is lost: bad address")
        );
    }
}

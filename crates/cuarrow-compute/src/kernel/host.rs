//! Loading and running a kernel on the host device.

use std::ffi::c_void;
use std::io::Write;
use std::mem;

use cuarrow_memory::IoContext;
use cuarrow_memory::cuda::Grid;
use cuarrow_memory::{Error, ErrorKind, Result, Stream};
use libloading::Library;

use super::launch::PackedArguments;
use crate::errors::invalid;

/// The functions of `compile/runner.h`. Their library is never unloaded.
#[derive(Clone, Copy)]
pub(super) struct HostFunction {
    run: unsafe extern "C" fn(*mut *mut c_void, u32, u32),
    parameters: usize,
}

impl HostFunction {
    /// # Safety
    ///
    /// `code` is from [`shared_library`](super::compile::shared_library), and is safe to load.
    pub(super) unsafe fn load(code: &[u8]) -> Result<Self> {
        let mut file =
            tempfile::NamedTempFile::new().io_context("cannot make a file to load a kernel from")?;
        file.write_all(code).io_context("cannot write a kernel's code")?;
        // SAFETY: the caller's promise. The functions have these signatures, and the library is never unloaded.
        let load = || unsafe {
            let library = Library::new(file.path())?;
            let parameters = library.get::<unsafe extern "C" fn() -> u32>("cuarrow_parameters")?() as usize;
            let run = *library.get("cuarrow_run")?;
            mem::forget(library);
            Ok(Self { run, parameters })
        };
        load().map_err(|cause: libloading::Error| {
            Error::new(ErrorKind::Io, "its code cannot be loaded").with_source(cause)
        })
    }

    /// Queues the kernel, which runs on one thread.
    ///
    /// # Safety
    ///
    /// The arguments match the kernel's parameters, and it touches only memory that it may, in order on `stream`.
    pub(super) unsafe fn launch(self, stream: &Stream, grid: Grid, mut words: PackedArguments) -> Result<()> {
        if words.count() != self.parameters {
            return Err(invalid(format!(
                "it takes {} arguments, and was given {}",
                self.parameters,
                words.count()
            )));
        }
        // SAFETY: the caller's promise. The kernel is C++ with no exceptions, so it cannot panic or call the driver.
        unsafe {
            stream.call_on_host(move || (self.run)(words.pointers().as_mut_ptr(), grid.blocks, grid.threads))
        }
    }
}

//! Writing every allocation and free to a log.

use std::alloc::Layout;
use std::io::Write;
use std::path::Path;

use cuarrow_base::Mutex;

use super::{Adapted, Adaptor};
use crate::allocation::Allocation;
use crate::error::{Error, IoContext, Result};
use crate::log::{Action, HEADER, Record, file};
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// Logs each allocation, failure and free as a line of RMM's CSV, which `cuarrow replay` reads.
///
/// ```text
/// Thread,Time,Action,Pointer,Size,Stream
/// 4242,09:30:01.250017,allocate,0x7f1c20000000,4096,0x55dc4d7a8020
/// 4242,09:30:01.250102,free,0x7f1c20000000,4096,0x55dc4d7a8020
/// ```
///
/// Times are in UTC. A failed write ends the log and fails no allocation; [`flush`](Self::flush) reports it.
pub struct Logging(TypedResource<Adapted<LoggingAdaptor>>);

resource_handle!(Logging);

impl Logging {
    /// Logs to `writer`, with one write for each line. Give it a `BufWriter` for speed.
    pub fn new(upstream: &Resource, writer: impl Write + Send + 'static) -> Self {
        let log = LoggingAdaptor(Mutex::new(Ok(Box::new(writer))));
        log.write(&format!("{HEADER}\n"));
        Self(TypedResource::over(upstream, log))
    }

    /// Logs to a file, and replaces any file at `path`. Fails if another log is still being written there.
    /// The file is not buffered, so it is complete even after a crash.
    pub fn to_file(upstream: &Resource, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self::new(
            upstream,
            file::replace(path).io_context(format_args!("cannot create the log {path:?}"))?,
        ))
    }

    /// Flushes the writer. Fails if that or any earlier write has failed.
    pub fn flush(&self) -> Result<()> {
        self.device().check()?;
        self.0
            .adaptor()
            .0
            .lock()
            .as_mut()
            .map_err(|error| error.clone())?
            .flush()
            .io_context("cannot write the log")
    }
}

struct LoggingAdaptor(Mutex<Result<Box<dyn Write + Send>, Error>>);

impl LoggingAdaptor {
    fn record(&self, action: Action, pointer: usize, size: usize, stream: &Stream) {
        self.write(&format!("{}\n", Record::now(action, pointer, size, stream)));
    }

    fn write(&self, line: &str) {
        let mut log = self.0.lock();
        if let Ok(writer) = &mut *log
            && let Err(error) = writer.write_all(line.as_bytes()).io_context("cannot write the log")
        {
            tracing::error!(%error, "the allocation log has ended");
            *log = Err(error);
        }
    }
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for LoggingAdaptor {
    const NAME: &str = "Logging";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        upstream
            .allocate(layout, stream)
            .inspect(|allocation| self.record(Action::Allocate, allocation.address(), layout.size(), stream))
            .inspect_err(|_| self.record(Action::Failure, 0, layout.size(), stream))
    }

    unsafe fn deallocate(&self, upstream: &Resource, allocation: Allocation, stream: &Stream) {
        // Logged first, so that no other thread's allocation of this address can come before it.
        self.record(Action::Free, allocation.address(), allocation.size(), stream);
        // SAFETY: the caller's promise.
        unsafe { upstream.deallocate(allocation, stream) }
    }
}

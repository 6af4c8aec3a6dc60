//! Devices, streams, memory resources and buffers: the part of cuarrow that knows nothing of Arrow.
//!
//! A [`Device`] runs work on [`Stream`]s. A [`Resource`], usually a [`Pool`], supplies its memory in stream
//! order. A [`Buffer`] owns some of that memory, and makes the streams that use it wait for each other.
//! Most programs depend on the `cuarrow` crate, which re-exports this one.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("cuarrow needs 64-bit Linux");

mod adaptors;
mod allocation;
mod backend;
mod buffer;
mod context;
mod defaults;
mod device;
mod error;
mod fork;
mod heap;
mod log;
mod origin;
mod profile;
mod report;
mod resource;
mod resources;
pub mod share;
mod stream;
mod suballocator;
mod sync;
mod units;

pub use adaptors::{
    BadFree, BadFreeKind, FailNth, Limit, LiveAllocation, Logging, Poison, Retry, Statistics, Tracking, Usage,
};
pub use allocation::{ALIGNMENT, Allocation};
pub use buffer::{Buffer, BufferMut, DevicePtr};
pub use context::{ExecContext, ExecContextBuilder, Fork};
pub use defaults::Defaults;
pub use device::Device;
pub use error::{Error, ErrorKind, Result};
pub use report::{MemoryReport, OutOfMemory};
pub use resource::{MemoryKind, MemoryResource, Resource};
pub use resources::{
    Arena, BestFit, Bump, BySize, Direct, DriverPool, FixedSize, Managed, PinnedPool, Placement, Pool,
    PoolBuilder, Reservation, Segregated,
};
pub use stream::{Event, Stream};
pub use suballocator::MakeRoom;

/// What the other cuarrow crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::adaptors::{Meter, describe_leaks, tracking_with_lines};
    pub use crate::backend::{Card, Function, Grid, queue_calls, start_background_thread};
    pub use crate::buffer::{
        Audit, Generated, HostBytes, Loan, Part, copy_in_runs, download, hold_for, is_received, upload,
        upload_into, upload_joined, upload_parts, wait_for_write,
    };
    pub use crate::defaults::{Amount, Recipe, default_resource_with_limit};
    pub use crate::device::{check_address, check_same_device, in_context};
    pub use crate::error::IoContext;
    pub use crate::fork::{Generation, PerProcess};
    pub use crate::log::{Sample, Script};
    pub use crate::origin::{ListLines, Origin};
    pub use crate::profile::Profiled;
    pub use crate::resources::pool_without_virtual_memory;
    pub use crate::stream::{RawEvent, StreamPerDevice, deferring_drops, own_stream};
    pub use crate::sync::{Condvar, Mutex};
    pub use crate::units::{Count, Size};

    /// As [`Stream::record`](crate::Stream::record), but the driver is not called until the event is used.
    pub fn mark(stream: &crate::Stream) -> crate::Event {
        stream.mark()
    }

    /// Drops `owner`, whose destructor may run any code, once the work queued so far on `stream` has finished.
    pub fn drop_owner_after(stream: &crate::Stream, owner: impl Send + Sync + 'static) {
        crate::stream::drop_owner([stream.mark()], Box::new(owner));
    }

    /// How many handles keep the resource alive. Python's garbage collector relies on every holder being counted.
    pub fn handle_count(resource: &crate::Resource) -> usize {
        resource.handle_count()
    }

    /// Fails with [`Capturing`](crate::ErrorKind::Capturing) if the stream is being captured into a graph.
    pub fn check_not_capturing(stream: &crate::Stream) -> crate::Result<()> {
        stream.check_not_capturing()
    }

    /// Runs `callback` on another thread when the stream reaches it. Later work waits for it to return.
    ///
    /// # Safety
    ///
    /// `callback` neither panics nor calls the CUDA driver, as dropping a buffer or a stream would.
    pub unsafe fn call_on(
        stream: &crate::Stream,
        callback: impl FnOnce() + Send + 'static,
    ) -> crate::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { stream.queue()?.call(Box::new(callback)) }
    }
}

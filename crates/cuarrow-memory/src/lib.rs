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
mod call_site;
mod context;
mod defaults;
mod device;
mod error;
mod function;
mod heap;
mod log;
mod placement;
mod report;
mod resource;
mod resources;
pub mod share;
mod stream;
mod suballocator;
mod thread_flag;

pub use adaptors::{
    BadFree, BadFreeKind, FailNth, Limit, LiveAllocation, Logging, Poison, Retry, Statistics, Tracking, Usage,
};
pub use allocation::{ALIGNMENT, Allocation};
pub use buffer::{Buffer, BufferMut, DevicePtr};
pub use context::{ExecContext, ExecContextBuilder, Fork};
pub use defaults::{Defaults, MemoryAmount, Recipe};
pub use device::{Device, check_same_device};
pub use error::{Error, ErrorKind, IoContext, Result, check_not_forked};
pub use placement::{BestFit, Bump, Placement, Segregated};
pub use report::{MemoryReport, OutOfMemory};
pub use resource::{MemoryKind, MemoryResource, Resource};
pub use resources::{
    Arena, BySize, Direct, DriverPool, FixedSize, Managed, PinnedPool, Pool, PoolBuilder, Reservation,
};
pub use stream::{Event, Stream};
pub use suballocator::MakeRoom;

/// Using the CUDA driver directly alongside cuarrow: loading and launching kernels, events, and the primary
/// context.
pub mod cuda {
    pub use crate::backend::{GpuProperties, Grid, mark_background_thread};
    pub use crate::device::{check_address, with_primary_context};
    pub use crate::function::Function;
    pub use crate::stream::RawEvent;
}

/// Finding out what was allocated, and by which line of code. Leak reports, the resource-contract check and
/// log replay are built from these parts.
pub mod diagnostics {
    pub use crate::adaptors::{Meter, describe_leaks};
    pub use crate::backend::queue_calls;
    pub use crate::buffer::Audit;
    pub use crate::call_site::{CallSite, ListLines};
    pub use crate::log::{ReplayLog, ReplaySample};
}

/// Sharing memory and streams with other libraries in the same process, as a binding for another language
/// does.
pub mod foreign {
    pub use crate::buffer::{Loan, hold_for_stream};
    pub use crate::stream::{
        StreamPerDevice, drop_owner_after, find_own_stream, legacy_stream, with_deferred_drops,
    };
}

/// Moving many buffers between the host and a device at once.
pub mod transfer {
    pub use crate::buffer::{
        Generated, HostBytes, Part, copy_in_runs, download, upload, upload_into, upload_joined, upload_parts,
    };
}

//! The only code that calls the CUDA driver.

mod capture;
mod context;
mod driver;
mod handle;
mod managed;
mod memory;
mod module;
mod queue;
mod stream_pool;
mod sys;

pub(crate) use capture::relaxed;
pub use capture::start_background_thread;
pub(crate) use context::Context;
pub(crate) use driver::visible_uuids;
pub(crate) use memory::Physical;
pub use module::{Function, GpuProperties, Grid};
pub(crate) use queue::{Fence, Queue};
pub(crate) use stream_pool::StreamPool;

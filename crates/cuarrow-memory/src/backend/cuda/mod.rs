//! The only code that calls the CUDA driver.

mod capture;
mod context;
mod driver;
mod handle;
mod managed;
mod mem_pool;
mod memory;
mod module;
mod queue;
mod sys;

pub use capture::mark_background_thread;
pub(crate) use capture::with_relaxed_capture;
pub(crate) use context::Context;
pub(crate) use driver::visible_uuids;
pub(crate) use mem_pool::MemPool;
pub(crate) use memory::Physical;
pub(crate) use module::RawFunction;
pub use module::{GpuProperties, Grid};
pub(crate) use queue::{Fence, Queue};

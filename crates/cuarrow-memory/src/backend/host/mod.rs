//! The host device: ordinary memory, `memfd` for sharing, and threads for streams.

mod capacity;
mod cgroup;
mod memory;
mod queue;

pub(crate) use capacity::{free_memory, total_memory};
pub(crate) use memory::*;
pub(crate) use queue::{Fence, Queue};

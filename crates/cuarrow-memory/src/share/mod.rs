//! Memory that crosses processes. Channels are built of these parts, and most programs need none of them.
//!
//! A pool's memory lies in [`Region`]s, which are backed by [`Chunk`]s. Its owner passes a chunk to another process as a
//! descriptor, and keeps each buffer that it has described under a [`Lease`]. The reader maps the chunks in a [`Mirror`].

mod ledger;
mod mapping;
mod mirror;
mod region;

pub(crate) use ledger::Ledger;
pub(crate) use mirror::Borrowed;
pub use mirror::{Lender, Mirror};
pub use region::{Chunk, Region, Watcher};

pub use crate::buffer::{Lease, RawHandle, check_handles, clear_when_freed, export_handle, open_handle};
pub use crate::device::check_sharing;
pub use crate::resources::cleared_pool;

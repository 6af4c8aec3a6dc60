//! Memory that is shared between processes. Channels are built from these parts, and most programs need none of them.
//!
//! A pool's memory lies in [`Region`]s, which are backed by [`Chunk`]s. The owner sends a chunk to another process as a
//! file descriptor, and holds a [`Lease`] on each buffer that the other process may read. The other process maps the
//! chunks in a [`Mirror`].

mod ledger;
mod mapping;
mod mirror;
mod region;

pub(crate) use ledger::Ledger;
pub(crate) use mirror::Mirrored;
pub use mirror::{Mirror, ReleaseCallback};
pub use region::{Chunk, Region, RetireCallback};

pub use crate::buffer::{Lease, RawHandle, check_handles, clear_when_freed, export_handle, open_handle};
pub use crate::device::check_sharing;
pub use crate::resources::cleared_pool;

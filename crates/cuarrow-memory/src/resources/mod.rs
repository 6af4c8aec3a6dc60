//! The resources that own memory.

mod arena;
mod by_size;
mod direct;
mod fixed_size;
mod pinned;
mod pool;
mod segments;

pub use arena::Arena;
pub use by_size::BySize;
pub use direct::{Direct, DriverPool, Managed};
pub use fixed_size::FixedSize;
pub use pinned::PinnedPool;
pub use pool::{Pool, PoolBuilder, Reservation, cleared_pool};

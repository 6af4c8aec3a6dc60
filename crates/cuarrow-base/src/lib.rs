//! Small tools that cuarrow's crates share, and that know nothing of GPUs or of Arrow: locks and globals that
//! survive `fork`, a pool of CPU threads, profiler ranges, and the formatting of messages.
//!
//! The `cuarrow` crate does not re-export this one, and programs that use cuarrow have no need of it.

mod cores;
mod fork;
mod profile;
mod recycled;
mod spin_lock;
mod sync;
mod text;
mod units;

pub use cores::{STACK_SIZE, core_count, map_blocks, map_on_cores};
pub use fork::{Generation, PerProcess};
pub use profile::Profiled;
pub use recycled::{Recycled, RecycledArc, Spares};
pub use spin_lock::SpinLock;
pub use sync::{Condvar, Mutex, sleep_while};
pub use text::{printable, unused_name};
pub use units::{Count, GIB, KIB, MIB, Size};

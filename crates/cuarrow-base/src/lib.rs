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

pub use cores::{WORKER_STACK_SIZE, core_count, map_on_cores, map_row_ranges};
pub use fork::{ForkGeneration, PerProcess};
pub use profile::NvtxRange;
pub use recycled::{Recycled, RecycledArc, Spares};
pub use spin_lock::SpinLock;
pub use sync::{Condvar, Mutex, sleep_while};
pub use text::{printable, unused_name};
pub use units::{Count, GIB, KIB, MIB, Size};

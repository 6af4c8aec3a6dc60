//! Spreading work for the CPU over all cores.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};
use std::thread;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::fork::PerProcess;

/// Work on fewer bytes than this runs on the calling thread, since it would finish before other threads had
/// woken.
const MIN_PARALLEL_BYTES: usize = 1 << 20;
/// About how many bytes [`map_row_ranges`] gives a thread at a time.
const BLOCK_BYTES: usize = 512 << 10;

/// The stack size of a worker thread. It is as large as a main thread's, since the work recurses through
/// nested types.
pub const WORKER_STACK_SIZE: usize = 8 << 20;

/// How many cores this process may use.
pub fn core_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    *COUNT
}

/// Calls `work` for each item, and returns the results in order. `bytes` is roughly how much all the calls
/// read. The calls run in parallel if `bytes` is at least 1 MiB, and otherwise on this thread.
///
/// The threads are shared by the whole process, so `work` must not wait for a device.
pub fn map_on_cores<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    bytes: usize,
    work: impl Fn(T) -> R + Sync + Send,
) -> Vec<R> {
    let items: Vec<T> = items.into_iter().collect();
    // A forked child has none of the threads of rayon's global pool, and would wait for them for ever.
    static POOL: PerProcess<OnceLock<Option<ThreadPool>>> = PerProcess::new();
    let start = || {
        ThreadPoolBuilder::new()
            .thread_name(|_| "cuarrow-cpu".into())
            .stack_size(WORKER_STACK_SIZE)
            .build()
            .ok()
    };
    if items.len() > 1
        && bytes >= MIN_PARALLEL_BYTES
        && let Some(pool) = POOL.get().get_or_init(start)
    {
        return pool.install(|| items.into_par_iter().map(work).collect());
    }
    items.into_iter().map(work).collect()
}

/// Divides the rows `0..rows`, which hold about `bytes` in all, into ranges of about 512 KiB. Calls `work`
/// for each range as [`map_on_cores`] does, and returns the results in order.
pub fn map_row_ranges<R: Send>(
    rows: usize,
    bytes: usize,
    work: impl Fn(Range<usize>) -> R + Sync + Send,
) -> Vec<R> {
    let step = rows.div_ceil(bytes / BLOCK_BYTES + 1).max(1);
    map_on_cores((0..rows).step_by(step), bytes, |start| work(start..rows.min(start + step)))
}

//! Shares the pool of a server that spills among its reads. Each read has a small window, and waits when the pool is
//! full.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cuarrow_column::SpillStore;
use cuarrow_memory::{Error, ErrorKind, Result};

use crate::protocol::DEFAULT_WINDOW;

/// A window takes at most the pool's limit divided by this, unless a single batch is larger.
const WINDOWS_PER_POOL: usize = 32;

/// The state that all of a server's reads share.
pub(crate) struct Backpressure {
    pub(crate) store: SpillStore,
    timeout: Duration,
    /// How many batches all the reads have produced. If this is rising, readers are releasing memory.
    batches_made: AtomicU64,
}

impl Backpressure {
    pub(crate) fn new(store: SpillStore, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { store, timeout, batches_made: AtomicU64::new(0) })
    }

    /// Creates the state for one read, whose batches have about this size.
    pub(crate) fn for_read(self: &Arc<Self>, batch_bytes: usize) -> MemoryWait {
        let window = self.store.pool().limit() / WINDOWS_PER_POOL / batch_bytes.max(1);
        MemoryWait { backpressure: self.clone(), window: window.clamp(1, DEFAULT_WINDOW), waiting: None }
    }
}

/// One read's window, and its wait for memory.
pub(crate) struct MemoryWait {
    backpressure: Arc<Backpressure>,
    pub(super) window: usize,
    /// `Some` while the read is waiting.
    waiting: Option<Stall>,
}

/// A period in which no read has produced a batch.
struct Stall {
    since: Instant,
    /// The value of [`Backpressure::batches_made`] throughout the period.
    batches_made: u64,
}

impl MemoryWait {
    /// Turns an out-of-memory error into [`ErrorKind::Busy`], so that the batch is tried again, until no read has made
    /// progress for the timeout.
    ///
    /// `is_private` means that the batch is copied for another user. Such copies count against the pool's limit but are
    /// not in the pool, so the pool does not spill to make room for them. This function spills instead.
    pub(super) fn retry_if_out_of_memory<T>(&mut self, attempt: Result<T>, is_private: bool) -> Result<T> {
        let Backpressure { store, timeout, batches_made } = &*self.backpressure;
        let error = match attempt {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
            outcome => {
                batches_made.fetch_add(1, Ordering::Relaxed);
                self.waiting = None;
                return outcome;
            }
        };
        let made = batches_made.load(Ordering::Relaxed);
        self.waiting.take_if(|stall| stall.batches_made != made);
        if is_private {
            // If spilling fails, the read times out and reports that there is no room.
            _ = store.spill(1);
        }
        if self.waiting.get_or_insert(Stall { since: Instant::now(), batches_made: made }).since.elapsed()
            < *timeout
        {
            return Err(Error::new(ErrorKind::Busy, "there is no room yet"));
        }
        Err(error.context(format!(
            "the server has had no room for the next batch for {timeout:?}. Drop each batch after use, read copies, or raise \
             the server's limit"
        )))
    }
}

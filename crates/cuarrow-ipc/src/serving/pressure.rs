//! How the reads of a server that spills share its pool: each has a small window, and waits when the pool is full.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cuarrow_column::SpillStore;
use cuarrow_memory::{Error, ErrorKind, Result};

use crate::protocol::DEFAULT_WINDOW;

/// A window takes no more than one part in this many of the pool, unless one batch does.
const WINDOWS_IN_A_POOL: usize = 32;

pub(crate) struct Pressure {
    pub(crate) store: SpillStore,
    timeout: Duration,
    /// How many batches all the reads have made. While it rises, readers are letting batches go.
    batches_made: AtomicU64,
}

impl Pressure {
    pub(crate) fn new(store: SpillStore, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { store, timeout, batches_made: AtomicU64::new(0) })
    }

    /// For a read whose batches have about this size.
    pub(crate) fn patience(self: &Arc<Self>, batch_bytes: usize) -> Patience {
        let window = self.store.pool().limit() / WINDOWS_IN_A_POOL / batch_bytes.max(1);
        Patience { pressure: self.clone(), window: window.clamp(1, DEFAULT_WINDOW), waiting: None }
    }
}

/// One read's wait for room.
pub(crate) struct Patience {
    pressure: Arc<Pressure>,
    pub(super) window: usize,
    /// Since when no read has made a batch, and their count then.
    waiting: Option<(Instant, u64)>,
}

impl Patience {
    /// Turns a want of memory into [`ErrorKind::Busy`], for as long as it is worth trying again.
    ///
    /// `is_private` says that the batch is copied for another user. Such copies count against the pool's limit without
    /// being in the pool, which therefore makes no room for them.
    pub(super) fn judge<T>(&mut self, attempt: Result<T>, is_private: bool) -> Result<T> {
        let Pressure { store, timeout, batches_made } = &*self.pressure;
        let error = match attempt {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => error,
            outcome => {
                batches_made.fetch_add(1, Ordering::Relaxed);
                self.waiting = None;
                return outcome;
            }
        };
        let made = batches_made.load(Ordering::Relaxed);
        self.waiting.take_if(|&mut (_, then)| then != made);
        if is_private {
            // If it fails, the read runs out of time and says that there is no room.
            _ = store.spill(1);
        }
        if self.waiting.get_or_insert((Instant::now(), made)).0.elapsed() < *timeout {
            return Err(Error::new(ErrorKind::Busy, "there is no room yet"));
        }
        Err(error.context(format!(
            "the server has had no room for the next batch for {timeout:?}. Drop each batch after use, read copies, or raise \
             the server's limit"
        )))
    }
}

//! Lets any thread pass an id to a connection without taking the link's lock, as a dropped buffer or a pool must.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_base::SpinLock;
use cuarrow_memory::share::RetireCallback;

/// Wakes a connection, so that it drains its [`IdQueue`] soon.
pub(crate) trait Notify: Send + Sync {
    fn notify(&self);
}

/// At a receiver, the ids of leases that have ended. At a sender, the ids of chunks that a pool has retired.
pub(super) struct IdQueue {
    ids: SpinLock<Vec<u64>>,
    /// Whether `ids` has any, so that draining an empty queue takes no lock.
    has_ids: AtomicBool,
    /// This is weak because buffers may keep the queue long after its connection has closed.
    notifier: Weak<dyn Notify>,
}

impl IdQueue {
    pub(super) fn new(notifier: Weak<dyn Notify>) -> Arc<Self> {
        Arc::new(Self { ids: SpinLock::default(), has_ids: false.into(), notifier })
    }

    pub(super) fn push(&self, id: u64) {
        let mut ids = self.ids.lock();
        ids.push(id);
        if ids.len() == 1 {
            self.has_ids.store(true, Ordering::SeqCst);
            drop(ids);
            self.notifier.upgrade().inspect(|notifier| notifier.notify());
        }
    }

    /// Moves the ids to the end of `target`, and returns how many there were.
    pub(super) fn drain_into(&self, target: &mut Vec<u64>) -> usize {
        if !self.has_ids.load(Ordering::SeqCst) {
            return 0;
        }
        let mut ids = self.ids.lock();
        self.has_ids.store(false, Ordering::Relaxed);
        let count = ids.len();
        target.append(&mut ids);
        count
    }
}

impl RetireCallback for IdQueue {
    fn on_retire(&self, chunk: u64) {
        self.push(chunk);
    }
}

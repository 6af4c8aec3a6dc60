//! How drops and pools, on any thread, tell a connection of something without waiting for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_base::SpinLock;
use cuarrow_memory::share::Watcher;

/// Gets the connection to look at its mailbox soon.
pub(crate) trait Doorbell: Send + Sync {
    fn ring(&self);
}

/// The ids of leases that have ended or, at a sender, of chunks that have been retired.
pub(super) struct Mailbox {
    ids: SpinLock<Vec<u64>>,
    /// Whether there are any, so that looking into an empty mailbox takes no lock.
    has_ids: AtomicBool,
    /// Weak, because buffers may keep a mailbox long after its connection has closed.
    bell: Weak<dyn Doorbell>,
}

impl Mailbox {
    pub(super) fn new(bell: Weak<dyn Doorbell>) -> Arc<Self> {
        Arc::new(Self { ids: SpinLock::default(), has_ids: false.into(), bell })
    }

    pub(super) fn post(&self, id: u64) {
        let mut ids = self.ids.lock();
        ids.push(id);
        if ids.len() == 1 {
            self.has_ids.store(true, Ordering::SeqCst);
            drop(ids);
            self.bell.upgrade().inspect(|bell| bell.ring());
        }
    }

    /// Returns how many ids it has moved.
    pub(super) fn empty_into(&self, target: &mut Vec<u64>) -> usize {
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

impl Watcher for Mailbox {
    fn retire(&self, chunk: u64) {
        self.post(chunk);
    }
}

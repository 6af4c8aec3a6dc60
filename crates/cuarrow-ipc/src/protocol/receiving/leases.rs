//! The leases that a receiver holds, and those that it has released.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_memory::share::ReleaseCallback;

use crate::protocol::id_queue::{IdQueue, Notify};

pub(super) struct Leases {
    /// Whichever thread drops a column's last buffer pushes the lease's id here.
    ended: Arc<IdQueue>,
    next_id: u64,
    /// How many leases have started and have not yet been taken from `ended`.
    held: usize,
    /// The leases that have ended but have not been reported to the sender.
    pub(super) released: Vec<u64>,
}

/// The leases of one batch. Each ends when the last buffer of its column is dropped.
pub(super) struct BatchLeases {
    first_id: u64,
    /// How many buffers each column has left. The last buffer need not decrement the count, which then stays at one.
    buffers: Box<[AtomicUsize]>,
    ended: Arc<IdQueue>,
}

impl Leases {
    pub(super) fn new(notifier: Weak<dyn Notify>) -> Self {
        Self { ended: IdQueue::new(notifier), next_id: 0, held: 0, released: Vec::new() }
    }

    /// Starts the leases of the next batch. Call [`BatchLeases::add_buffer`] for each buffer, and then
    /// [`BatchLeases::end_unused`].
    pub(super) fn start(&mut self, columns: usize) -> Arc<BatchLeases> {
        let first_id = self.next_id;
        let buffers = (0..columns).map(|_| AtomicUsize::new(0)).collect();
        self.next_id = first_id + columns as u64;
        self.held += columns;
        Arc::new(BatchLeases { first_id, buffers, ended: self.ended.clone() })
    }

    /// Moves the leases that have ended into `released`.
    pub(super) fn collect(&mut self) {
        self.held -= self.ended.drain_into(&mut self.released);
    }

    pub(super) fn have_all_ended(&self) -> bool {
        self.held == 0
    }
}

impl BatchLeases {
    /// Counts one more buffer of a column. No other thread has the batch yet, so a plain load and store suffice.
    #[inline]
    pub(super) fn add_buffer(&self, column: usize) {
        let buffers = &self.buffers[column];
        buffers.store(buffers.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Ends the lease of each column that has no buffers. Call this before any other thread has the batch.
    pub(super) fn end_unused(&self) {
        let unused =
            (self.first_id..).zip(&self.buffers).filter(|(_, count)| count.load(Ordering::Relaxed) == 0);
        unused.for_each(|(id, _)| self.ended.push(id));
    }
}

impl ReleaseCallback for BatchLeases {
    fn on_release(&self, column: usize) {
        let buffers = &self.buffers[column];
        if buffers.load(Ordering::Acquire) == 1 || buffers.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.ended.push(self.first_id + column as u64);
        }
    }
}

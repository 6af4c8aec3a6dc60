//! The columns that this process holds, and which of them it has let go.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_memory::share::Lender;

use crate::protocol::mailbox::{Doorbell, Mailbox};

pub(super) struct Leases {
    mailbox: Arc<Mailbox>,
    next_id: u64,
    /// Leases whose end has not been taken from the mailbox.
    held: usize,
    /// Leases that have ended, and are yet to be reported.
    pub(super) released: Vec<u64>,
}

/// The leases of one batch. Each ends when the last buffer of its column has gone.
pub(super) struct BatchLeases {
    first_id: u64,
    /// How many buffers each column has left. The last to go leaves this at one.
    buffers: Box<[AtomicUsize]>,
    mailbox: Arc<Mailbox>,
}

impl Leases {
    pub(super) fn new(bell: Weak<dyn Doorbell>) -> Self {
        Self { mailbox: Mailbox::new(bell), next_id: 0, held: 0, released: Vec::new() }
    }

    /// Starts the leases of the next batch. Count its buffers, and then call [`BatchLeases::end_unused`].
    pub(super) fn start(&mut self, columns: usize) -> Arc<BatchLeases> {
        let (first_id, buffers) = (self.next_id, (0..columns).map(|_| AtomicUsize::new(0)).collect());
        (self.next_id, self.held) = (first_id + columns as u64, self.held + columns);
        Arc::new(BatchLeases { first_id, buffers, mailbox: self.mailbox.clone() })
    }

    /// Moves the leases that have ended into `released`.
    pub(super) fn collect(&mut self) {
        self.held -= self.mailbox.empty_into(&mut self.released);
    }

    pub(super) fn are_all_over(&self) -> bool {
        self.held == 0
    }
}

impl BatchLeases {
    /// Counts one more buffer of a column. Only this thread has the batch so far.
    #[inline]
    pub(super) fn count(&self, column: usize) {
        let buffers = &self.buffers[column];
        buffers.store(buffers.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Ends the lease of each column that has had no buffer. Only this thread has the batch so far.
    pub(super) fn end_unused(&self) {
        let unused =
            (self.first_id..).zip(&self.buffers).filter(|(_, count)| count.load(Ordering::Relaxed) == 0);
        unused.for_each(|(id, _)| self.mailbox.post(id));
    }
}

impl Lender for BatchLeases {
    fn give_back(&self, column: usize) {
        let buffers = &self.buffers[column];
        if buffers.load(Ordering::Acquire) == 1 || buffers.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.mailbox.post(self.first_id + column as u64);
        }
    }
}

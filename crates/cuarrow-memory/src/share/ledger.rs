//! The totals of one pool that other processes have a hand in.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cuarrow_base::{Mutex, sleep_while};

/// How long after retiring a chunk an allocation will wait for peers to unmap it.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Ledger {
    /// Bytes of chunks that are mapped here.
    pub(super) mapped: AtomicUsize,
    /// Bytes of chunks that are mapped here or in a peer.
    pub(super) held: AtomicUsize,
    /// Signed, because one lease's end may be counted before another's start.
    pub(super) leased: AtomicIsize,
    pub(super) last_retirement: Mutex<Option<Instant>>,
}

impl Ledger {
    pub(crate) fn held_bytes(&self) -> usize {
        self.held.load(SeqCst)
    }

    pub(crate) fn leased_bytes(&self) -> usize {
        self.leased.load(SeqCst).max(0) as usize
    }

    /// Bytes of retired chunks that a peer has yet to unmap.
    pub(crate) fn retiring_bytes(&self) -> usize {
        self.held_bytes().saturating_sub(self.mapped.load(SeqCst))
    }

    /// Gives peers time to unmap retired chunks. One that is stopped delays allocations only once.
    pub(crate) fn await_retirements(&self) {
        let Some(retired) = *self.last_retirement.lock() else { return };
        sleep_while(retired + PATIENCE, || self.retiring_bytes() > 0);
    }
}

//! A pool's totals of the memory that other processes map or lease.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cuarrow_base::{Mutex, sleep_while};

/// How long after a chunk is retired an allocation may wait for peers to unmap it.
const UNMAP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Ledger {
    /// The bytes of the chunks that are mapped in this process.
    pub(super) mapped: AtomicUsize,
    /// The bytes of the chunks that are mapped in this process or in a peer.
    pub(super) held: AtomicUsize,
    /// The leased bytes. This is signed, because one thread may count the end of a lease before another counts its
    /// start.
    pub(super) leased: AtomicIsize,
    /// When a chunk that a peer had was last retired.
    pub(super) last_retirement: Mutex<Option<Instant>>,
}

impl Ledger {
    pub(crate) fn held_bytes(&self) -> usize {
        self.held.load(SeqCst)
    }

    pub(crate) fn leased_bytes(&self) -> usize {
        self.leased.load(SeqCst).max(0) as usize
    }

    /// The bytes of retired chunks that a peer has not yet unmapped.
    pub(crate) fn retiring_bytes(&self) -> usize {
        self.held_bytes().saturating_sub(self.mapped.load(SeqCst))
    }

    /// Waits for peers to unmap retired chunks. The timeout runs from the last retirement, so a stopped peer delays
    /// allocations only once.
    pub(crate) fn wait_for_unmaps(&self) {
        let Some(retired) = *self.last_retirement.lock() else { return };
        sleep_while(retired + UNMAP_TIMEOUT, || self.retiring_bytes() > 0);
    }
}

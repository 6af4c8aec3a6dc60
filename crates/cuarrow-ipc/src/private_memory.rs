//! Memory for the copies that a peer of another user gets.
//!
//! A receiver can read all of each chunk that it is given, for as long as it likes, and on a GPU can write to it too. So each
//! such peer has a pool of its own, whose chunks start as zeros and never hold anything but what it was sent.

use std::alloc::Layout;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_memory::__private::{Mutex, PerProcess, Size, cleared_pool};
use cuarrow_memory::{
    Allocation, Device, Error, ErrorKind, MemoryKind, MemoryResource, Pool, Resource, Result, Stream,
};

/// The live bytes in all the private pools that stand in for one resource. They count against its limit.
#[derive(Debug)]
pub(crate) struct Account {
    out: Resource,
    bytes: AtomicUsize,
}

impl Account {
    pub(crate) fn of(out: &Resource) -> Arc<Self> {
        static ACCOUNTS: PerProcess<Mutex<Vec<Weak<Account>>>> = PerProcess::new();
        // Declared first, and so dropped after the lock: it may hold the last handle of a user's resource.
        let live: Vec<_>;
        let mut accounts = ACCOUNTS.get().lock();
        accounts.retain(|account| account.strong_count() > 0);
        live = accounts.iter().filter_map(Weak::upgrade).collect();
        live.iter().find(|account| account.out == *out).cloned().unwrap_or_else(|| {
            let account = Arc::new(Self { out: out.clone(), bytes: AtomicUsize::new(0) });
            accounts.push(Arc::downgrade(&account));
            account
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    fn charge(&self, size: usize) -> Result<()> {
        let report = self.out.report().unwrap_or_default();
        let room = report.limit_bytes.map_or(usize::MAX, |limit| limit.saturating_sub(report.live_bytes));
        let add = |bytes: usize| bytes.checked_add(size).filter(|&bytes| bytes <= room);
        self.bytes.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map(drop).map_err(|bytes| {
            let message = format!(
                "out of memory on {}: a copy of {} for another user does not fit under the limit of {:?}, which leaves {} for \
                 such copies, of which {} are live",
                self.out.device(),
                Size(size),
                self.out,
                Size(room),
                Size(bytes)
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }
}

#[derive(Debug)]
pub(crate) struct PrivateMemory {
    pool: Pool,
    account: Arc<Account>,
}

impl PrivateMemory {
    /// A resource for one peer, in place of `out`.
    pub(crate) fn in_place_of(out: &Resource) -> Result<Resource> {
        let limit = out.report().and_then(|report| report.limit_bytes).unwrap_or(out.device().total_memory());
        let pool = cleared_pool(out.device()).limit(limit).name("for another user").build()?;
        Ok(Resource::new(Self { pool, account: Account::of(out) }))
    }
}

// SAFETY: the allocations are the pool's, unchanged.
unsafe impl MemoryResource for PrivateMemory {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.pool.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        self.account.charge(layout.size())?;
        self.pool
            .allocate(layout, stream)
            .inspect_err(|_| _ = self.account.bytes.fetch_sub(layout.size(), Ordering::Relaxed))
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.account.bytes.fetch_sub(allocation.size(), Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.pool.deallocate(allocation, stream) }
    }
}

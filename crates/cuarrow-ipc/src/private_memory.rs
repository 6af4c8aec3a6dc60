//! Memory for the copies that a peer of another user gets.
//!
//! A receiver can read all of each chunk that it is given, for as long as it likes, and on a GPU can write to it too. So each
//! such peer has a pool of its own, whose chunks start as zeros and never hold anything but what it was sent.

use std::alloc::Layout;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess, Size};
use cuarrow_memory::share::cleared_pool;
use cuarrow_memory::{
    Allocation, Device, Error, ErrorKind, MemoryKind, MemoryReport, MemoryResource, Pool, Resource, Result,
    Stream,
};

/// The smallest chunk. As with any pool, one is allowed under however low a limit.
const ONE_CHUNK: usize = 2 << 20;

/// Every private pool in the process.
static POOLS: PerProcess<Mutex<Vec<Weak<Private>>>> = PerProcess::new();

#[derive(Debug)]
struct Private {
    pool: Pool,
    /// The resource that it stands in for, against whose limit its chunks count.
    out: Resource,
    /// Whether the last copy has been made, so that an empty chunk will not be needed again.
    is_finished: AtomicBool,
}

fn pools_of(out: &Resource) -> Vec<Arc<Private>> {
    // Collected first, so that the last handle of a user's resource is not dropped under the lock.
    let all: Vec<_> = POOLS.get().lock().iter().filter_map(Weak::upgrade).collect();
    all.into_iter().filter(|private| private.out == *out).collect()
}

/// The reports of the private pools that stand in for a resource.
pub(crate) fn private_reports(out: &Resource) -> Vec<MemoryReport> {
    pools_of(out).iter().map(|private| private.pool.report()).collect()
}

/// One peer's pool, for as long as its sender may copy to it.
pub(crate) struct PrivateMemory(Arc<Private>);

impl PrivateMemory {
    pub(crate) fn in_place_of(out: &Resource) -> Result<Self> {
        let limit = out.report().and_then(|report| report.limit_bytes).unwrap_or(out.device().total_memory());
        let pool = cleared_pool(out.device()).limit(limit).name("for another user").build()?;
        let private = Arc::new(Private { pool, out: out.clone(), is_finished: AtomicBool::new(false) });
        let mut pools = POOLS.get().lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&private));
        Ok(Self(private))
    }

    pub(crate) fn resource(&self) -> Resource {
        Resource::new(Charged(self.0.clone()))
    }
}

impl Drop for PrivateMemory {
    fn drop(&mut self) {
        self.0.is_finished.store(true, Ordering::SeqCst);
        self.0.shrink_if_finished();
    }
}

impl Private {
    /// Otherwise one small column that the peer keeps would keep the chunks of all the others.
    fn shrink_if_finished(&self) {
        let is_wasteful = |report: MemoryReport| report.reserved_bytes >= report.live_bytes + ONE_CHUNK;
        if self.is_finished.load(Ordering::SeqCst) && is_wasteful(self.pool.report()) {
            _ = self.pool.trim();
        }
    }

    /// Fails if the chunks of all the peers do not fit beside what is live on `out`, even without the empty ones.
    fn check_limit(&self, asked: usize) -> Result<()> {
        let (report, pools) = (self.out.report().unwrap_or_default(), pools_of(&self.out));
        let room = report.limit_bytes.map_or(usize::MAX, |limit| limit.saturating_sub(report.live_bytes));
        let held = || pools.iter().map(|private| private.pool.report().reserved_bytes).sum::<usize>();
        if held() > room.max(ONE_CHUNK) {
            pools.iter().try_for_each(|private| private.pool.trim().map(drop))?;
        }
        if held() <= room.max(ONE_CHUNK) {
            return Ok(());
        }
        let message = format!(
            "out of memory on {}: with a copy of {} for another user, such copies would take {}, and the limit of {:?} \
             leaves {}",
            self.out.device(),
            Size(asked),
            Size(held()),
            self.out,
            Size(room),
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}

#[derive(Debug)]
struct Charged(Arc<Private>);

// SAFETY: the allocations are the pool's, unchanged.
unsafe impl MemoryResource for Charged {
    fn device(&self) -> &Device {
        self.0.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.pool.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (pool, before) = (&self.0.pool, self.0.pool.report().reserved_bytes);
        let allocation = pool.allocate(layout, stream)?;
        if pool.report().reserved_bytes > before
            && let Err(refusal) = self.0.check_limit(layout.size())
        {
            // SAFETY: it is the pool's, and has not been used.
            unsafe { pool.deallocate(allocation, stream) };
            return pool.trim().and(Err(refusal));
        }
        Ok(allocation)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.0.pool.deallocate(allocation, stream) };
        self.0.shrink_if_finished();
    }
}

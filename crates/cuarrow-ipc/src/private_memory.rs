//! Memory for the copies that are sent to another user.
//!
//! A receiver can read the whole of each chunk that it is sent, for as long as it likes. On a GPU, it can also write to
//! the chunk. So each receiver of another user has a private pool, whose chunks start as zeros and only ever hold that
//! receiver's batches.

use std::alloc::Layout;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use cuarrow_base::{Mutex, PerProcess, Size};
use cuarrow_memory::share::cleared_pool;
use cuarrow_memory::{
    Allocation, Device, Error, ErrorKind, MemoryKind, MemoryReport, MemoryResource, Pool, Resource, Result,
    Stream,
};

/// The size of the smallest chunk. As in any pool, one chunk is allowed however low the limit is.
const ONE_CHUNK: usize = 2 << 20;

/// Every private pool in the process.
static POOLS: PerProcess<Mutex<Vec<Weak<PrivatePool>>>> = PerProcess::new();

#[derive(Debug)]
struct PrivatePool {
    pool: Pool,
    /// The resource that the application gave for copies. This pool's chunks count against its limit.
    out: Resource,
    /// Whether the last copy has been made, so that empty chunks will not be needed again.
    is_finished: AtomicBool,
}

fn pools_of(out: &Resource) -> Vec<Arc<PrivatePool>> {
    // Filter after releasing the lock, because dropping a pool may drop the last reference to a user's resource.
    let all: Vec<_> = POOLS.get().lock().iter().filter_map(Weak::upgrade).collect();
    all.into_iter().filter(|private| private.out == *out).collect()
}

/// The reports of the private pools that count against `out`.
pub(crate) fn private_reports(out: &Resource) -> Vec<MemoryReport> {
    pools_of(out).iter().map(|private| private.pool.report()).collect()
}

/// A sender's handle on one receiver's private pool. Dropping it means that no more copies will be made.
pub(crate) struct PrivateMemory(Arc<PrivatePool>);

impl PrivateMemory {
    pub(crate) fn in_place_of(out: &Resource) -> Result<Self> {
        let limit = out.report().and_then(|report| report.limit_bytes).unwrap_or(out.device().total_memory());
        let pool = cleared_pool(out.device()).limit(limit).name("for another user").build()?;
        let private = Arc::new(PrivatePool { pool, out: out.clone(), is_finished: AtomicBool::new(false) });
        let mut pools = POOLS.get().lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(Arc::downgrade(&private));
        Ok(Self(private))
    }

    pub(crate) fn resource(&self) -> Resource {
        Resource::new(PrivateResource(self.0.clone()))
    }
}

impl Drop for PrivateMemory {
    fn drop(&mut self) {
        self.0.is_finished.store(true, Ordering::SeqCst);
        self.0.shrink_if_finished();
    }
}

impl PrivatePool {
    /// Returns empty chunks to the driver once no more copies will be made. Otherwise, one small column that the
    /// receiver keeps would keep every chunk of the pool.
    fn shrink_if_finished(&self) {
        let is_wasteful = |report: MemoryReport| report.reserved_bytes >= report.live_bytes + ONE_CHUNK;
        if self.is_finished.load(Ordering::SeqCst) && is_wasteful(self.pool.report()) {
            _ = self.pool.trim();
        }
    }

    /// Checks that the chunks of all the private pools, plus the live bytes of `out`, fit in the limit of `out`. If
    /// they do not, this trims the pools and checks again.
    fn check_limit(&self, requested: usize) -> Result<()> {
        let report = self.out.report().unwrap_or_default();
        let pools = pools_of(&self.out);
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
            Size(requested),
            Size(held()),
            self.out,
            Size(room),
        );
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}

/// Allocates from a private pool, and checks the limit of `out` whenever that pool grows.
#[derive(Debug)]
struct PrivateResource(Arc<PrivatePool>);

// SAFETY: every allocation comes from the pool, and is passed on unchanged.
unsafe impl MemoryResource for PrivateResource {
    fn device(&self) -> &Device {
        self.0.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.0.pool.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let pool = &self.0.pool;
        let before = self.0.pool.report().reserved_bytes;
        let allocation = pool.allocate(layout, stream)?;
        if pool.report().reserved_bytes > before
            && let Err(refusal) = self.0.check_limit(layout.size())
        {
            // SAFETY: the allocation came from this pool, and has not been used.
            unsafe { pool.deallocate(allocation, stream) };
            return pool.trim().and(Err(refusal));
        }
        Ok(allocation)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        // SAFETY: the allocation came from this pool, and the caller guarantees the rest.
        unsafe { self.0.pool.deallocate(allocation, stream) };
        self.0.shrink_if_finished();
    }
}

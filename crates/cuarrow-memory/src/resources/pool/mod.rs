//! The pool, which is the default resource, and its builder.

mod admission;
mod chunks;
mod idle;
mod memory;
mod reservation;

use std::sync::Weak;
use std::time::Duration;

use cuarrow_base::{MIB, Size};

use self::chunks::Chunks;
use self::memory::{PoolMemory, Source};
pub use self::reservation::Reservation;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, TypedResource, resource_handle};
use crate::suballocator::{MakeRoom, PooledResource, Suballocator};

const CHUNK_LEN: usize = 32 * MIB;
/// The driver's mapping granularity. A pool with a small limit uses chunks of this size, since it would lose
/// too much to rounding with large ones.
const SMALL_CHUNK_LEN: usize = 2 * MIB;
/// The highest limit. It leaves enough address space for the pool's regions, and keeps sums of their sizes
/// from overflowing.
const MAX_LIMIT: usize = 4 << 40;
const IDLE_TIME: Duration = Duration::from_secs(2);

/// Device memory that grows on demand, is reused in stream order, and can all be sent to other
/// processes without a copy.
///
/// Allocating and freeing take constant time and, on one stream, no driver call. Each stream has a heap of
/// its own, so threads with their own streams do not slow each other down. Memory is taken in chunks of 32
/// MiB (2 MiB under a limit below 128 MiB), which allocations may span. An empty chunk is given back after
/// two seconds. That happens sooner if you call [`trim`](Self::trim), or if an allocation would otherwise
/// fail.
///
/// Some virtual GPUs have no virtual memory management. There, a pool divides up plain allocations, and its
/// memory cannot be sent through a channel.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
///
/// let device = Device::detect();
/// let ctx = ExecContext::new(&device)?;
/// let pool = Pool::builder(&device).limit(1 << 30).build()?;
///
/// let buffer = BufferMut::zeroed(4096, &ctx, &pool)?;
/// assert_eq!(pool.report().live_bytes, 4096);
/// drop(buffer);
/// pool.trim()?;
/// assert_eq!(pool.report().reserved_bytes, 0);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Pool(TypedResource<PooledResource<PoolMemory>>);

resource_handle!(Pool);

impl Pool {
    /// An empty pool that may grow to the size of the device.
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Starts a pool with options.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder {
            device: device.clone(),
            limit: Ok(device.total_memory()),
            initial_size: 0,
            idle_time: Some(IDLE_TIME),
            name: None,
            clears_chunks: false,
            uses_virtual_memory: true,
        }
    }

    /// The most bytes that can be allocated from the pool at once.
    pub fn limit(&self) -> usize {
        self.0.inner.allocator.limit
    }

    /// What the pool holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }

    /// Waits for the streams that have freed memory, gives back every empty chunk, and returns their size.
    ///
    /// A chunk that was sent to another process stays in `reserved_bytes` until that process unmaps it.
    pub fn trim(&self) -> Result<usize> {
        self.0.inner.trim()
    }

    /// Whether a buffer lies in the pool's memory, from the pool itself or from any resource over it.
    pub fn contains(&self, buffer: &Buffer) -> bool {
        buffer.resource().is_some()
            && !self.device().is_inherited()
            && self.0.inner.allocator.backing.contains(buffer.allocation().start)
    }

    /// Registers `maker`, until it is dropped. The pool asks it to free memory before an allocation fails or
    /// a reservation waits.
    pub fn when_full(&self, maker: Weak<dyn MakeRoom>) {
        self.0.inner.allocator.backing.room_makers.add(maker);
    }
}

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    limit: Result<usize>,
    initial_size: usize,
    idle_time: Option<Duration>,
    name: Option<String>,
    clears_chunks: bool,
    uses_virtual_memory: bool,
}

/// Starts a pool that fills each new chunk with zeros. Use it for memory that another user's process will
/// map: the driver may hand out a chunk that still holds this process's earlier data.
///
/// Only new chunks are cleared, not freed blocks. A pool without virtual memory clears nothing, since its
/// memory cannot be sent through a channel.
pub fn cleared_pool(device: &Device) -> PoolBuilder {
    PoolBuilder { clears_chunks: true, ..Pool::builder(device) }
}

impl PoolBuilder {
    /// Makes the pool work as it does on a GPU with no virtual memory management, so that any device can test
    /// that case.
    pub fn without_virtual_memory(mut self) -> Self {
        self.uses_virtual_memory = false;
        self
    }

    /// The most memory that the pool may hold, rounded down to whole chunks. By default, the device's size.
    ///
    /// Below 2 MiB the pool holds one chunk, and hands out no more than `bytes` of it.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Ok(bytes);
        self
    }

    /// The limit as a share of the device's memory: above 0, and at most 1.
    pub fn limit_share(mut self, share: f64) -> Self {
        self.limit = if share > 0.0 && share <= 1.0 {
            Ok((self.device.total_memory() as f64 * share) as usize)
        } else {
            Err(Error::invalid(format!(
                "a pool's share of the device must be above 0 and at most 1, not {share}"
            )))
        };
        self
    }

    /// Memory to take at once, so that early allocations need not. The pool keeps this much when idle. By
    /// default, none.
    pub fn initial_size(mut self, bytes: usize) -> Self {
        self.initial_size = bytes;
        self
    }

    /// How long a chunk must be empty before it goes back to the driver. By default, two seconds. With
    /// `None`, idle chunks are kept.
    pub fn idle_time(mut self, time: Option<Duration>) -> Self {
        self.idle_time = time;
        self
    }

    /// The pool's name in error messages.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// Makes the pool. Without an initial size, it takes neither memory nor addresses until first used.
    pub fn build(self) -> Result<Pool> {
        self.device.check()?;
        let asked = self.limit?.min(MAX_LIMIT);
        if self.initial_size > asked {
            let (initial, limit) = (Size(self.initial_size), Size(asked));
            return Err(Error::invalid(format!(
                "a pool's initial size, {initial}, is above its limit, {limit}"
            )));
        }
        // Many cleared pools may share one memory limit, and each holds at least one chunk, so they use small
        // chunks up to a higher limit.
        let fewest_chunks = if self.clears_chunks { 32 } else { 4 };
        let chunk_len = if asked >= fewest_chunks * CHUNK_LEN { CHUNK_LEN } else { SMALL_CHUNK_LEN };
        let budget = (asked / chunk_len).max(1) * chunk_len;
        let source = if self.uses_virtual_memory && self.device.backend().has_virtual_memory()? {
            Source::Chunks(Chunks::new(&self.device, chunk_len, budget, self.clears_chunks))
        } else {
            Source::segments(&self.device, chunk_len, budget)
        };
        let allocator = Suballocator::with_stream_heaps(asked.min(budget), PoolMemory::new(source));
        let name = self.name.map_or_else(|| "Pool".into(), |name| format!("Pool {name:?}"));
        if self.initial_size > 0 {
            let filled =
                allocator.backing.prefill(&allocator.central, &self.device, self.initial_size.min(budget));
            filled.map_err(|error| {
                error.context(format!("cannot give {name} its initial {}", Size(self.initial_size)))
            })?;
        }
        let pool = PooledResource::new(name, &self.device, MemoryKind::Device.on(&self.device), allocator);
        self.idle_time.inspect(|&time| idle::register(&pool.allocator, time));
        Ok(Pool(TypedResource::new(pool)))
    }
}

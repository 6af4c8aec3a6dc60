//! The resources that make one driver or system call for each allocation.

use std::alloc::Layout;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use cuarrow_base::{Size, sleep_while};

use crate::allocation::{ALIGNMENT, Allocation};
use crate::backend::MemPool;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, log_on_error};
use crate::report::{LiveCounter, MemoryReport};
use crate::resource::{MemoryKind, MemoryResource, TypedResource, resource_handle};
use crate::stream::{Stream, drop_blocking_after};

const ADDRESS_SPACE: usize = 1 << 47;
/// How long a request that ran out of memory waits for pending frees, before its second attempt.
const PENDING_FREES_TIMEOUT: Duration = Duration::from_secs(10);

/// Plain `cuMemAlloc` for each allocation, which tools such as compute-sanitizer can see one by one. On the
/// host device, it uses the system allocator.
///
/// It is slow, and the driver may wait for the whole device when it frees or runs out. Prefer a
/// [`Pool`](crate::Pool).
pub struct Direct(TypedResource<DirectAllocator>);

/// Managed memory, which the driver moves between the host and the GPU as each touches it. It may be
/// larger than the GPU. On the host device it is ordinary memory.
///
/// Each allocation is a driver call: for many, put an [`Arena`](crate::Arena) over it.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Managed};
///
/// let device = Device::detect();
/// let ctx = ExecContext::new(&device)?;
/// let mut buffer = BufferMut::zeroed(3, &ctx, &Managed::new(&device))?;
/// buffer.as_host_slice_mut()?.copy_from_slice(b"abc");
/// buffer.freeze().prefetch(&device, &ctx)?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Managed(TypedResource<DirectAllocator>);

/// The driver's stream-ordered pool, which `cudaMallocAsync` uses. Its memory cannot be sent without a copy.
/// On the host device, it uses the system allocator.
pub struct DriverPool(TypedResource<DirectAllocator>);

resource_handle!(Direct);
resource_handle!(Managed);
resource_handle!(DriverPool);

impl Direct {
    /// The allocator of `device`.
    pub fn new(device: &Device) -> Self {
        Self(TypedResource::new(DirectAllocator::new("Direct", device, MemoryKind::Device)))
    }

    /// What the resource holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }
}

impl Managed {
    /// Memory that stays where it is until it is touched or [prefetched](crate::Buffer::prefetch).
    pub fn new(device: &Device) -> Self {
        Self(TypedResource::new(DirectAllocator::new("Managed", device, MemoryKind::Managed)))
    }

    /// Memory that is prefetched to the GPU as it is allocated, so that the first kernel does not fault on
    /// it.
    pub fn prefetching(device: &Device) -> Self {
        Self(TypedResource::new(DirectAllocator {
            prefetch: true,
            ..DirectAllocator::new("Managed", device, MemoryKind::Managed)
        }))
    }

    /// What the resource holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }
}

impl DriverPool {
    /// A new pool, which keeps its free memory until [`trim`](Self::trim).
    pub fn new(device: &Device) -> Result<Self> {
        device.check()?;
        Ok(Self::over(device, device.backend().new_mem_pool()?))
    }

    /// Uses another library's `CUmemoryPool`, or the device's default one, with its settings as they are.
    /// Fails on the host device.
    ///
    /// # Safety
    ///
    /// `raw` is a pool of this device's memory until `owner` is dropped.
    pub unsafe fn from_raw(
        device: &Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        device.check()?;
        // SAFETY: the caller's promise.
        Ok(Self::over(device, Some(unsafe { device.backend().borrow_mem_pool(raw, Box::new(owner)) }?)))
    }

    /// What the resource holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }

    /// Releases the memory whose frees the driver has seen finish, and returns its size. Synchronise first to
    /// include the latest frees.
    pub fn trim(&self) -> Result<usize> {
        self.device().check()?;
        let Some(pool) = &self.0.inner.pool else { return Ok(0) };
        let before = pool.reserved_bytes()?;
        pool.trim()?;
        Ok(before.saturating_sub(pool.reserved_bytes()?))
    }

    fn over(device: &Device, pool: Option<MemPool>) -> Self {
        Self(TypedResource::new(DirectAllocator {
            pool,
            ..DirectAllocator::new("DriverPool", device, MemoryKind::Device)
        }))
    }
}

/// The implementation of [`Direct`], [`Managed`] and [`DriverPool`].
pub(super) struct DirectAllocator {
    name: &'static str,
    device: Device,
    kind: MemoryKind,
    pool: Option<MemPool>,
    prefetch: bool,
    live: LiveCounter,
    frees: Arc<FreeTotals>,
}

/// Running totals of the bytes passed to `deallocate`, and of the bytes that have really been freed, which
/// happens once their stream has finished.
#[derive(Default)]
struct FreeTotals {
    requested: AtomicUsize,
    done: AtomicUsize,
}

impl FreeTotals {
    fn pending_bytes(&self) -> usize {
        let done = self.done.load(Ordering::Acquire);
        self.requested.load(Ordering::Acquire) - done
    }

    /// Waits until as many bytes have been freed as are pending now, or until the timeout.
    fn wait_for_pending(&self) {
        let requested = self.requested.load(Ordering::Acquire);
        sleep_while(Instant::now() + PENDING_FREES_TIMEOUT, || self.done.load(Ordering::Acquire) < requested);
    }
}

impl DirectAllocator {
    pub(super) fn new(name: &'static str, device: &Device, kind: MemoryKind) -> Self {
        let (device, kind) = (device.clone(), kind.on(device));
        Self {
            name,
            device,
            kind,
            pool: None,
            prefetch: false,
            live: LiveCounter::default(),
            frees: Arc::default(),
        }
    }

    /// The bytes to ask for, so that an aligned block of `layout` lies within them.
    fn padded_len(&self, layout: Layout) -> usize {
        // The driver promises 256 bytes for device and managed memory, and nothing for pinned.
        let guaranteed_align = if self.kind == MemoryKind::Pinned { 1 } else { ALIGNMENT };
        layout.size() + layout.align().saturating_sub(guaranteed_align)
    }

    fn allocate_raw(&self, len: usize, stream: &Stream) -> Result<usize> {
        // The driver waits for the whole device before it refuses a request, so a request that cannot succeed
        // is refused here.
        let max_len = match self.kind {
            MemoryKind::Device | MemoryKind::Host => self.device.total_memory(),
            MemoryKind::Pinned => Device::host().total_memory(),
            MemoryKind::Managed => ADDRESS_SPACE,
        };
        if len > max_len {
            return Err(Error::new(
                ErrorKind::OutOfMemory,
                format!("there is only {} in all", Size(max_len)),
            ));
        }
        if let (Some(pool), Some(raw)) = (&self.pool, stream.raw_handle()) {
            // SAFETY: the stream is alive, and `Resource` has checked that it is of this device.
            return unsafe { pool.allocate(len, raw) };
        }
        let attempt = || self.device.backend().allocate(self.kind, len);
        match attempt() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                self.frees.wait_for_pending();
                attempt()
            }
            obtained => obtained,
        }
    }

    fn current_report(&self) -> MemoryReport {
        let live = self.live.report();
        let pooled = self.pool.as_ref().and_then(|pool| pool.reserved_bytes().ok());
        let reserved_bytes = pooled.unwrap_or_else(|| live.live_bytes + self.frees.pending_bytes());
        MemoryReport { reserved_bytes, ..live }
    }
}

// SAFETY: each allocation is an aligned part of a block that the driver or the system has just handed over,
// in order on the stream if it is from a pool. It is given back only after the stream's work.
unsafe impl MemoryResource for DirectAllocator {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        self.kind
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let base =
            self.allocate_raw(self.padded_len(layout), stream).map_err(|error| match error.kind() {
                ErrorKind::OutOfMemory => self.current_report().refuse(
                    layout.size(),
                    &self.device,
                    self.name,
                    Some(&error.to_string()),
                ),
                _ => error,
            })?;
        self.live.try_add(layout.size(), usize::MAX);
        let address = base.next_multiple_of(layout.align());
        if self.prefetch {
            // SAFETY: the memory is managed, and is freed only after this stream's work. A prefetch is only a
            // hint, so its failure is only logged.
            log_on_error(unsafe { stream.prefetch(address, layout.size(), &self.device) });
        }
        Ok(Allocation::new(address, layout, base, None))
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.live.remove(allocation.size());
        let (base, len) = (allocation.token(), self.padded_len(allocation.layout()));
        if let (Some(pool), Some(raw)) = (&self.pool, stream.raw_handle()) {
            // SAFETY: the token is what the pool returned, and the caller vouches for the stream.
            return log_on_error(unsafe { pool.free(base, raw) });
        }
        self.frees.requested.fetch_add(len, Ordering::AcqRel);
        let (device, frees) = (self.device.clone(), self.frees.clone());
        drop_blocking_after(
            [stream.record_lazily()],
            FreeOnDrop { device, kind: self.kind, base, len, frees },
        );
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.current_report())
    }
}

/// Frees one allocation when it is dropped.
struct FreeOnDrop {
    device: Device,
    kind: MemoryKind,
    base: usize,
    len: usize,
    frees: Arc<FreeTotals>,
}

impl Drop for FreeOnDrop {
    fn drop(&mut self) {
        // SAFETY: these are the arguments of one allocation, whose last stream has finished with it.
        log_on_error(unsafe { self.device.backend().free(self.kind, self.base, self.len) });
        self.frees.done.fetch_add(self.len, Ordering::AcqRel);
    }
}

impl fmt::Debug for DirectAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}

//! Pooled page-locked memory.

use cuarrow_base::MIB;

use super::direct::DirectAllocator;
use super::segments::Segments;
use crate::device::Device;
use crate::error::Result;
use crate::heap::Heap;
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, Resource, TypedResource, resource_handle};
use crate::suballocator::{PooledResource, Suballocator};

const SEGMENT_LEN: usize = 8 * MIB;

/// Host memory that is page-locked for fast copies, and mapped so that kernels can use it at the same
/// address. It is pooled, because pinning is slow. On the host device it is ordinary memory.
///
/// ```
/// use cuarrow_memory::{Device, ExecContext, PinnedPool};
///
/// let device = Device::detect();
/// let staging = PinnedPool::new(&device);
/// let ctx = ExecContext::builder(&device).staging(&staging).build()?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct PinnedPool(TypedResource<PooledResource<Segments>>);

resource_handle!(PinnedPool);

impl PinnedPool {
    /// An empty pool. It grows by 8 MiB at a time, or by the size of the request if that is larger.
    pub fn new(device: &Device) -> Self {
        let upstream = Resource::new(DirectAllocator::new("the driver", device, MemoryKind::Pinned));
        let kind = upstream.kind();
        let allocator =
            Suballocator::new(Heap::new(true), usize::MAX, Segments::new(upstream, SEGMENT_LEN, None));
        Self(TypedResource::new(PooledResource::new("PinnedPool".into(), device, kind, allocator)))
    }

    /// What the pool holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }

    /// Waits for the streams that have freed memory, unpins what is wholly free, and returns its size.
    pub fn trim(&self) -> Result<usize> {
        self.0.inner.trim()
    }
}

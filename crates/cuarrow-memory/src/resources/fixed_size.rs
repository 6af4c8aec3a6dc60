//! A resource whose blocks all have one size.

use cuarrow_base::Size;

use super::segments::Segments;
use crate::allocation::ALIGNMENT;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::report::MemoryReport;
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::suballocator::{PooledResource, Suballocator};

/// Hands out blocks of one size, so it never fragments. It takes them from its upstream several at a time.
///
/// A smaller request gets a whole block, and a larger one fails: put a [`BySize`](crate::BySize) in front.
///
/// ```
/// use cuarrow_memory::{BySize, Device, FixedSize, Pool};
///
/// let pool = Pool::new(&Device::detect())?;
/// let small = FixedSize::new(&pool, 4096, 1024)?;
/// let out = BySize::new(&[(4096, &small)], &pool)?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct FixedSize(TypedResource<PooledResource<Segments>>);

resource_handle!(FixedSize);

impl FixedSize {
    /// Blocks of `block_size` bytes, rounded up to 256, taken `blocks_at_once` at a time as they are needed.
    pub fn new(upstream: &Resource, block_size: usize, blocks_at_once: usize) -> Result<Self> {
        let sizes = block_size
            .checked_next_multiple_of(ALIGNMENT)
            .and_then(|block| Some((block, block.checked_mul(blocks_at_once)?)));
        let (block, segment) =
            sizes.filter(|&(_, segment)| (1..1 << 47).contains(&segment)).ok_or_else(|| {
                Error::invalid(format!(
                    "{blocks_at_once} blocks of {block_size} bytes must come to above 0 and under 128 TiB"
                ))
            })?;
        let allocator = Suballocator::new(
            Heap::new(false),
            usize::MAX,
            Segments::new(upstream.clone(), segment, Some(block)),
        );
        let name = format!("FixedSize({})", Size(block));
        Ok(Self(TypedResource::new(PooledResource::new(name, upstream.device(), upstream.kind(), allocator))))
    }

    /// What the resource holds now.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.current_report()
    }

    /// Waits for the streams that have freed blocks. Then returns each group of `blocks_at_once` that is
    /// wholly free to the upstream, and gives their total size.
    pub fn trim(&self) -> Result<usize> {
        self.0.inner.trim()
    }
}

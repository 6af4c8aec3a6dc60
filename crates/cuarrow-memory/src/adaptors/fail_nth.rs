//! Running out of memory on purpose.

use std::alloc::Layout;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Adapted, Adaptor};
use crate::allocation::Allocation;
use crate::error::Result;
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// For tests: fails one allocation with [`OutOfMemory`](crate::ErrorKind::OutOfMemory), and passes the others
/// on.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, FailNth};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let out = FailNth::new(ctx.temp(), 2);
/// assert_eq!([(); 3].map(|()| BufferMut::zeroed(8, &ctx, &out).is_ok()), [true, false, true]);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct FailNth(TypedResource<Adapted<FailNthAdaptor>>);

resource_handle!(FailNth);

impl FailNth {
    /// Fails request number `n`, counting from 1. With 0 it fails none.
    pub fn new(upstream: &Resource, n: usize) -> Self {
        Self(TypedResource::over(upstream, FailNthAdaptor { n, requests: AtomicUsize::new(0) }))
    }

    /// Whether request number `n` has been made, and so has failed.
    pub fn has_failed(&self) -> bool {
        let FailNthAdaptor { n, requests } = self.0.adaptor();
        (1..=requests.load(Ordering::Relaxed)).contains(n)
    }
}

struct FailNthAdaptor {
    n: usize,
    requests: AtomicUsize,
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for FailNthAdaptor {
    const NAME: &str = "FailNth";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        if self.requests.fetch_add(1, Ordering::Relaxed) + 1 == self.n {
            return Err(self.refuse(upstream, layout, Some(&format!("request {} fails on purpose", self.n))));
        }
        upstream.allocate(layout, stream)
    }
}

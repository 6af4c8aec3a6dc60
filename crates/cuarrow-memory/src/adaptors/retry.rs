//! An adaptor that lets the program free memory before a request fails.

use std::alloc::Layout;
use std::cell::Cell;

use super::{Adapted, Adaptor};
use crate::allocation::Allocation;
use crate::error::{Error, ErrorKind, Result};
use crate::report::OutOfMemory;
use crate::resource::{Resource, TypedResource, resource_handle};
use crate::stream::Stream;
use crate::thread_flag::with_flag_set;

/// Bounds the retries, so that a hook that always returns true cannot hang its caller.
const MAX_RETRIES: usize = 100_000;

/// Calls a hook when its upstream runs out of memory, and tries again for as long as the hook returns true.
///
/// The hook runs on the allocating thread with no lock held, so it may drop buffers, download them or trim a
/// pool. It is not called for a request above the upstream's whole limit, or for one that a hook makes. One
/// request is retried up to 100,000 times.
///
/// Put it above any resource that caches freed memory, such as a [`FixedSize`](crate::FixedSize). Below such
/// a resource, the memory that the hook frees would stay in the cache, and the retry would fail again.
///
/// ```
/// use std::sync::{Arc, Mutex};
///
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Limit, Retry};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let memory = Limit::new(ctx.temp(), 1000);
/// let cache = Arc::new(Mutex::new(vec![BufferMut::zeroed(800, &ctx, &memory)?]));
/// let out = Retry::new(&memory, move |_error| cache.lock().unwrap().pop().is_some());
/// BufferMut::zeroed(800, &ctx, &out)?;
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Retry(TypedResource<Adapted<RetryAdaptor>>);

resource_handle!(Retry);

impl Retry {
    /// `hook` is passed the error, and returns whether it has freed any memory.
    pub fn new(upstream: &Resource, hook: impl Fn(&Error) -> bool + Send + Sync + 'static) -> Self {
        Self(TypedResource::over(upstream, RetryAdaptor(Box::new(hook))))
    }
}

struct RetryAdaptor(Box<dyn Fn(&Error) -> bool + Send + Sync>);

thread_local!(static IN_HOOK: Cell<bool> = const { Cell::new(false) });

impl RetryAdaptor {
    /// Calls the hook if that could help, and returns whether it has freed memory.
    fn makes_room(&self, error: &Error) -> bool {
        let exceeds_limit = |details: &OutOfMemory| {
            details.report.limit_bytes.is_some_and(|limit| details.requested_bytes > limit)
        };
        error.kind() == ErrorKind::OutOfMemory
            && !error.out_of_memory().is_some_and(exceeds_limit)
            && !IN_HOOK.get()
            && with_flag_set(&IN_HOOK, || self.0(error))
    }
}

// SAFETY: allocations pass through unchanged.
unsafe impl Adaptor for RetryAdaptor {
    const NAME: &str = "Retry";

    fn allocate(&self, upstream: &Resource, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let mut retries = 0..MAX_RETRIES;
        loop {
            match upstream.allocate(layout, stream) {
                Err(error) if retries.next().is_some() && self.makes_room(&error) => {}
                outcome => return outcome,
            }
        }
    }
}

//! The trait that every source of memory implements, and the shared handle to such a source.

use std::alloc::Layout;
use std::fmt::{self, Debug};
use std::mem;
use std::sync::atomic::{self, Ordering};
use std::sync::{Arc, OnceLock};

use crate::allocation::{ALIGNMENT, Allocation};
use crate::device::Device;
use crate::error::Result;
use crate::report::MemoryReport;
use crate::stream::{Stream, free_after};

/// Where a resource's memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On a GPU. The CPU cannot read or write it.
    Device,
    /// Page-locked on the host, and mapped for the GPU at the same address.
    Pinned,
    /// Moved between the host and the GPU by the driver.
    Managed,
    /// Ordinary memory. Everything on the host device is of this kind.
    Host,
}

impl MemoryKind {
    /// The kind of memory that `device` supplies when asked for this kind. The host device has only
    /// [`Self::Host`].
    pub(crate) fn on(self, device: &Device) -> Self {
        if device.cuda_ordinal().is_some() { self } else { Self::Host }
    }
}

/// A source of stream-ordered memory. Implement it for an allocator of your own, and use it through
/// [`Resource::new`].
///
/// [`Resource`] passes on only requests that are not empty, are aligned to at least 256 bytes, and name
/// a stream of this device that is not being captured into a graph.
///
/// # Safety
///
/// - `device` and `kind` never change, and describe the memory truly.
/// - An allocation has the layout that was asked for. It overlaps no other live one, and stays valid
///   until it is deallocated or the resource is dropped.
/// - Work queued on the stream after `allocate` may use the memory at once, so that work must be
///   ordered after every use by an earlier owner.
/// - Work queued on the stream before `deallocate` may still be using the memory, even when the resource
///   is dropped straight afterwards.
pub unsafe trait MemoryResource: Debug + Send + Sync {
    /// The device whose streams can use the memory.
    fn device(&self) -> &Device;

    /// Where the memory lives.
    fn kind(&self) -> MemoryKind;

    /// Allocates memory that is usable in order on `stream`. Its contents are unspecified.
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation>;

    /// Takes memory back once the work already queued on `stream` has finished.
    ///
    /// # Safety
    ///
    /// `allocation` came from this resource. `stream` is of its device, and is ordered after the allocation
    /// and after every use of the memory.
    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream);

    /// The resource's current usage, or `None` if it does not track that.
    fn report(&self) -> Option<MemoryReport> {
        None
    }
}

/// A cheap, clonable handle to a [`MemoryResource`]. Two handles are equal if they refer to the same
/// resource.
///
/// Pools and adaptors dereference to this, so `&pool` serves wherever a `&Resource` is wanted.
#[derive(Clone)]
pub struct Resource(Arc<Shared>);

/// How many handles, each with its own reference count, a resource keeps for its buffers. With more streams
/// than this, some streams share a handle.
const BUFFER_HANDLES: usize = 32;

/// The state behind a [`Resource`]. It is aligned so that its reference count has a cache line to itself.
#[repr(align(128))]
struct Shared {
    inner: Arc<dyn MemoryResource>,
    device: Device,
    /// The handles that buffers hold, indexed by the number of the buffer's stream, so that threads do not
    /// contend for one reference count. In those handles, this field is `None`.
    buffer_handles: Option<Box<[OnceLock<Resource>; BUFFER_HANDLES]>>,
}

impl Resource {
    /// Wraps a resource of your own.
    pub fn new(resource: impl MemoryResource + 'static) -> Self {
        Self::from_arc(Arc::new(resource))
    }

    fn from_arc(inner: Arc<dyn MemoryResource>) -> Self {
        Self(Arc::new(Shared { device: inner.device().clone(), inner, buffer_handles: Some(Box::default()) }))
    }

    /// An equal handle, whose reference count is not shared with most other streams.
    #[inline]
    pub(crate) fn clone_for(&self, stream: &Stream) -> Self {
        let Shared { inner, device, buffer_handles: Some(handles) } = &*self.0 else { return self.clone() };
        let separate =
            || Self(Arc::new(Shared { inner: inner.clone(), device: device.clone(), buffer_handles: None }));
        handles[stream.number().unwrap_or(0) % BUFFER_HANDLES].get_or_init(separate).clone()
    }

    /// The device whose streams can use the memory.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Where the memory lives.
    pub fn kind(&self) -> MemoryKind {
        self.0.inner.kind()
    }

    /// Allocates memory that is usable in order on `stream`, aligned to at least 256 bytes.
    ///
    /// An empty request succeeds without reaching the resource.
    #[inline]
    pub fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        self.0.device.check_same("resource", stream.device(), "stream")?;
        let layout = layout.align_to(ALIGNMENT).map_err(|_| self.too_large_error(layout.size()))?;
        if layout.size() == 0 {
            return Ok(Allocation::new(layout.align(), layout, 0, None));
        }
        stream.check_not_capturing()?;
        self.0.inner.allocate(layout, stream)
    }

    /// Gives memory back, to be reused once the work already queued on `stream` has finished.
    ///
    /// If `stream` is being captured into a graph, the resource gets the memory after the capture, on another
    /// stream.
    ///
    /// # Safety
    ///
    /// As [`MemoryResource::deallocate`].
    #[inline]
    pub unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        if allocation.size() == 0 || self.0.device.is_inherited() {
            return;
        }
        if stream.is_capturing() {
            // SAFETY: the caller's promise.
            return unsafe { self.deallocate_after_capture(allocation, stream) };
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.inner.deallocate(allocation, stream) }
    }

    /// # Safety
    ///
    /// As [`MemoryResource::deallocate`].
    #[cold]
    unsafe fn deallocate_after_capture(&self, allocation: Allocation, stream: &Stream) {
        let resource = self.clone();
        // SAFETY: the caller's promise, and `stream` will have finished with the memory.
        free_after(&self.0.device, vec![stream.record_lazily()], move |other_stream| unsafe {
            resource.deallocate(allocation, other_stream)
        });
    }

    /// The resource's current usage, or `None` if it does not track that. Most adaptors return their
    /// upstream's report.
    pub fn report(&self) -> Option<MemoryReport> {
        self.0.inner.report()
    }

    /// How many handles keep the resource alive: this one, its clones, and those that buffers hold. A garbage
    /// collector can use the count to find a resource that only a reference cycle holds.
    pub fn handle_count(&self) -> usize {
        let clones = Arc::strong_count(&self.0);
        // Another thread may create a buffer's handle from a clone, and then drop the clone. Counting the
        // buffers' handles second makes sure that at least one of the two is seen.
        atomic::fence(Ordering::Acquire);
        let buffer_handles =
            self.0.buffer_handles.iter().flat_map(|handles| handles.iter()).filter_map(OnceLock::get);
        clones + buffer_handles.map(|handle| Arc::strong_count(&handle.0) - 1).sum::<usize>()
    }

    pub(crate) fn leased_bytes(&self) -> usize {
        self.report().map_or(0, |report| report.leased_bytes)
    }

    /// The error for a request that is too large for any `Layout` to describe.
    pub(crate) fn too_large_error(&self, size: usize) -> crate::Error {
        let cause = Some("no address space is that large");
        self.report().unwrap_or_default().refuse(size, &self.0.device, &format!("{self:?}"), cause)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.device.is_inherited() {
            // In a forked child, the resource's destructor must not run: its memory and locks are the
            // parent's.
            mem::forget(self.inner.clone());
        }
    }
}

impl PartialEq for Resource {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.inner, &other.0.inner)
    }
}

impl Eq for Resource {}

impl Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.inner.fmt(f)
    }
}

/// A [`Resource`] together with a pointer to its concrete type. Each public resource is a newtype over this.
pub(crate) struct TypedResource<T> {
    pub(crate) resource: Resource,
    pub(crate) inner: Arc<T>,
}

impl<T: MemoryResource + 'static> TypedResource<T> {
    pub(crate) fn new(inner: T) -> Self {
        let inner = Arc::new(inner);
        Self { resource: Resource::from_arc(inner.clone()), inner }
    }
}

/// Implements `Clone`, `Debug`, and `Deref` and `Into` to [`Resource`], for a newtype over [`TypedResource`].
macro_rules! resource_handle {
    ($name:ident) => {
        impl std::ops::Deref for $name {
            type Target = $crate::Resource;

            fn deref(&self) -> &Self::Target {
                &self.0.resource
            }
        }

        impl Clone for $name {
            fn clone(&self) -> Self {
                Self($crate::resource::TypedResource {
                    resource: self.0.resource.clone(),
                    inner: self.0.inner.clone(),
                })
            }
        }

        impl From<$name> for $crate::Resource {
            fn from(handle: $name) -> Self {
                handle.0.resource
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Debug::fmt(&self.0.resource, f)
            }
        }
    };
}

pub(crate) use resource_handle;

//! A resource that routes each request to one of several others, by its size.

use std::alloc::Layout;
use std::fmt;

use cuarrow_base::Size;

use crate::allocation::Allocation;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource, Resource, TypedResource, resource_handle};
use crate::stream::Stream;

/// Sends each request to one of several resources, by its size. See [`FixedSize`](crate::FixedSize) for an
/// example. Its report is that of the `rest` resource.
pub struct BySize(TypedResource<Routes>);

resource_handle!(BySize);

impl BySize {
    /// Each route is a maximum size and a resource. A request goes to the route with the smallest maximum
    /// that it fits under, or to `rest` if it fits under none.
    ///
    /// Fails if two routes have one size, or if the resources differ in device or kind of memory.
    pub fn new(routes: &[(usize, &Resource)], rest: &Resource) -> Result<Self> {
        let mut routes: Vec<_> = routes.iter().map(|&(size, resource)| (size, resource.clone())).collect();
        routes.sort_by_key(|&(size, _)| size);
        if let Some(pair) = routes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(Error::invalid(format!("there are two routes for {}", Size(pair[0].0))));
        }
        for (_, resource) in &routes {
            resource.device().check_same("route", rest.device(), "resource for the rest")?;
            if resource.kind() != rest.kind() {
                return Err(Error::invalid(format!(
                    "{resource:?} and {rest:?} have different kinds of memory"
                )));
            }
        }
        Ok(Self(TypedResource::new(Routes { routes, rest: rest.clone() })))
    }
}

struct Routes {
    routes: Vec<(usize, Resource)>,
    rest: Resource,
}

impl Routes {
    fn route(&self, size: usize) -> &Resource {
        self.routes.iter().find(|(largest, _)| size <= *largest).map_or(&self.rest, |(_, resource)| resource)
    }
}

// SAFETY: the resources agree on device and kind. An allocation's size routes its free to the resource that
// it came from.
unsafe impl MemoryResource for Routes {
    fn device(&self) -> &Device {
        self.rest.device()
    }

    fn kind(&self) -> MemoryKind {
        self.rest.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        self.route(layout.size()).allocate(layout, stream)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        // SAFETY: the caller's promise.
        unsafe { self.route(allocation.size()).deallocate(allocation, stream) }
    }

    /// The routes are usually built over `rest`, so adding their reports would count memory twice.
    fn report(&self) -> Option<MemoryReport> {
        self.rest.report()
    }
}

impl fmt::Debug for Routes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BySize(")?;
        self.routes
            .iter()
            .try_for_each(|(size, resource)| write!(f, "up to {}: {resource:?}; ", Size(*size)))?;
        write!(f, "else {:?})", self.rest)
    }
}

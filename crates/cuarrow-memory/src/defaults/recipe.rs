//! Choosing a kind of resource by name, for the environment and the command line.

use std::fmt;
use std::str::FromStr;

use super::MemoryAmount;
use crate::adaptors::Limit;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::placement::{BestFit, Bump};
use crate::resource::Resource;
use crate::resources::{Arena, Direct, DriverPool, Managed, PinnedPool, Pool};

/// A kind of resource, which parses from and shows as one of the names that `CUARROW_RESOURCE` accepts. The
/// default is `pool`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recipe(usize);

/// How a recipe builds its resource and applies a limit.
enum Constructor {
    /// A pool enforces the limit itself.
    Pool,
    /// The resource is wrapped in a [`Limit`].
    Growing(fn(&Device) -> Result<Resource>),
    /// The limit is the size of an arena.
    Fixed(fn(&Resource, usize) -> Result<Arena>),
}

const RECIPES: [(&str, Constructor); 8] = [
    ("pool", Constructor::Pool),
    ("driver-pool", Constructor::Growing(|device| DriverPool::new(device).map(Into::into))),
    ("direct", Constructor::Growing(|device| Ok(Direct::new(device).into()))),
    ("managed", Constructor::Growing(|device| Ok(Managed::prefetching(device).into()))),
    ("pinned", Constructor::Growing(|device| Ok(PinnedPool::new(device).into()))),
    ("arena", Constructor::Fixed(Arena::new)),
    (
        "arena-best-fit",
        Constructor::Fixed(|upstream, len| Arena::with_placement(upstream, len, BestFit::default())),
    ),
    ("arena-bump", Constructor::Fixed(|upstream, len| Arena::with_placement(upstream, len, Bump::default()))),
];

impl Recipe {
    /// The names of all the recipes.
    pub fn names() -> [&'static str; 8] {
        RECIPES.map(|(name, _)| name)
    }

    /// Builds the resource. `initial_size` applies only to a pool, and is capped at the limit.
    ///
    /// Fails if the recipe is an arena and there is no `limit`, or if the device cannot supply the memory.
    pub fn make(self, device: &Device, limit: Option<MemoryAmount>, initial_size: usize) -> Result<Resource> {
        let limit = limit.map(|limit| limit.bytes_on(device));
        match (&RECIPES[self.0].1, limit) {
            (Constructor::Pool, _) => {
                let limit = limit.unwrap_or(device.total_memory());
                Pool::builder(device)
                    .limit(limit)
                    .initial_size(initial_size.min(limit))
                    .build()
                    .map(Into::into)
            }
            (Constructor::Growing(make), None) => make(device),
            (Constructor::Growing(make), Some(limit)) => Ok(Limit::new(&make(device)?, limit).into()),
            (Constructor::Fixed(make), Some(limit)) => make(&*Pool::new(device)?, limit).map(Into::into),
            (Constructor::Fixed(_), None) => {
                Err(Error::invalid(format!("{self} needs a limit, which is its size")))
            }
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(RECIPES[self.0].0)
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::names().iter().position(|&name| name == text).map(Self);
        found.ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a resource: use {}", Self::names().join(", ")))
        })
    }
}

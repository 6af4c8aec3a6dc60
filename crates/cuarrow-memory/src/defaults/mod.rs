//! The resources and streams that contexts share unless given their own.

mod amount;
mod recipe;
mod streams;

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::str::FromStr;

use cuarrow_base::{Mutex, PerProcess};

pub use amount::MemoryAmount;
pub use recipe::Recipe;
pub(crate) use streams::StreamSet;

use crate::adaptors::{Limit, Logging};
use crate::device::Device;
use crate::error::{Error, IoContext, Result};
use crate::log;
use crate::resource::Resource;
use crate::resources::PinnedPool;

pub(crate) const MAX_STREAMS: usize = 1024;

/// A device's default resource and shared streams. Install them once, before their first use.
///
/// Three environment variables change the default resource, unless it is one of your own:
///
/// | variable | value |
/// | --- | --- |
/// | `CUARROW_RESOURCE` | `pool`, `driver-pool`, `direct`, `managed`, `pinned`, `arena`, `arena-best-fit` or `arena-bump` |
/// | `CUARROW_MEMORY_LIMIT` | Its limit, such as `8GiB` or `50%`. It replaces [`pool_limit`](Self::pool_limit). |
/// | `CUARROW_MEMORY_LOG` | A file for its [log](Logging). `%p` stands for the process's id. No earlier log is overwritten. |
///
/// ```
/// use cuarrow_memory::{Defaults, Device, ExecContext};
///
/// let device = Device::detect();
/// Defaults::new(&device).thread_streams(4).pool_limit(1 << 30).temp_limit(64 << 20).install()?;
///
/// let (ctx, out) = (ExecContext::for_thread(&device)?, Defaults::resource_of(&device)?);
/// assert!(Defaults::new(&device).install().is_err());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "defaults take effect when they are installed"]
pub struct Defaults {
    device: Device,
    thread_streams: usize,
    side_streams: usize,
    pool_initial_size: usize,
    pool_limit: Option<usize>,
    /// The limit from [`Self::install_with_limit`], which takes precedence even over `CUARROW_MEMORY_LIMIT`.
    limit_override: Option<MemoryAmount>,
    temp_limit: Option<usize>,
    resource: Option<Resource>,
}

/// The resources and streams that were built from one device's defaults. They last as long as the process.
pub(crate) struct Installed {
    resource: Resource,
    pub(crate) temp: Resource,
    pub(crate) thread_streams: StreamSet,
    pub(crate) side_streams: StreamSet,
}

static INSTALLED: PerProcess<Mutex<Vec<&'static Installed>>> = PerProcess::new();

impl Defaults {
    /// The settings that a device gets if none are installed: an empty [`Pool`](crate::Pool) that may fill
    /// the device, 16 streams for threads, and 8 side streams.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            thread_streams: 16,
            side_streams: 8,
            pool_initial_size: 0,
            pool_limit: None,
            limit_override: None,
            temp_limit: None,
            resource: None,
        }
    }

    /// How many streams [`ExecContext::for_thread`](crate::ExecContext::for_thread) shares out: 1 to 1,024.
    pub fn thread_streams(mut self, count: usize) -> Self {
        self.thread_streams = count;
        self
    }

    /// How many streams [`ExecContext::fork`](crate::ExecContext::fork) shares out: 1 to 1,024.
    pub fn side_streams(mut self, count: usize) -> Self {
        self.side_streams = count;
        self
    }

    /// Memory for the default pool to take at once, up to its limit.
    pub fn pool_initial_size(mut self, bytes: usize) -> Self {
        self.pool_initial_size = bytes;
        self
    }

    /// The default pool's limit.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.pool_limit = Some(bytes);
        self
    }

    /// A resource of your own in place of the default pool. No option or variable changes it.
    pub fn resource(mut self, resource: &Resource) -> Self {
        self.resource = Some(resource.clone());
        self
    }

    /// The most bytes of the default resource that temporaries may use at once, across all contexts.
    pub fn temp_limit(mut self, bytes: usize) -> Self {
        self.temp_limit = Some(bytes);
        self
    }

    /// Makes these the device's defaults. Fails if defaults have already been installed or used for the
    /// device.
    pub fn install(self) -> Result<()> {
        self.device.check()?;
        let mut all = INSTALLED.get().lock();
        if find(&all, &self.device).is_some() {
            let message = format!(
                "the defaults of {} are already in use: install them before the first context",
                self.device
            );
            return Err(Error::invalid(message));
        }
        self.build(&mut all).map(drop)
    }

    /// The device's default resource, to pass as `out`. After this call, other defaults can no longer be
    /// installed.
    pub fn resource_of(device: &Device) -> Result<Resource> {
        installed(device).map(|installed| installed.resource.clone())
    }

    fn build(self, all: &mut Vec<&'static Installed>) -> Result<&'static Installed> {
        let device = &self.device;
        let (thread_streams, side_streams) =
            (StreamSet::new(self.thread_streams)?, StreamSet::new(self.side_streams)?);
        let resource = match &self.resource {
            Some(own) => own.device().check_same("resource", device, "default").map(|()| own.clone())?,
            None => {
                let limit = self
                    .limit_override
                    .map_or_else(|| variable("CUARROW_MEMORY_LIMIT"), |limit| Ok(Some(limit)))?;
                let limit = limit.or(self.pool_limit.map(MemoryAmount::Bytes));
                let recipe: Recipe = variable("CUARROW_RESOURCE")?.unwrap_or_default();
                let made = recipe.make(device, limit, self.pool_initial_size);
                with_log(
                    made.map_err(|error| error.context("cannot make the default resource"))?,
                    all.is_empty(),
                )?
            }
        };
        let temp =
            self.temp_limit.map_or_else(|| resource.clone(), |limit| Limit::new(&resource, limit).into());
        let installed = Box::leak(Box::new(Installed { resource, temp, thread_streams, side_streams }));
        all.push(installed);
        Ok(installed)
    }

    /// Installs the defaults that the environment asks for, and returns their resource. `limit`, such as one
    /// from a command line, takes precedence over `CUARROW_MEMORY_LIMIT`. Fails as [`install`](Self::install)
    /// does.
    pub fn install_with_limit(device: &Device, limit: Option<MemoryAmount>) -> Result<Resource> {
        Self { limit_override: limit, ..Self::new(device) }.install()?;
        Self::resource_of(device)
    }
}

fn find(all: &[&'static Installed], device: &Device) -> Option<&'static Installed> {
    all.iter().copied().find(|installed| installed.resource.device() == device)
}

/// The device's defaults. If none have been installed, this installs the standard ones.
pub(crate) fn installed(device: &Device) -> Result<&'static Installed> {
    device.check()?;
    let mut all = INSTALLED.get().lock();
    find(&all, device).map_or_else(|| Defaults::new(device).build(&mut all), Ok)
}

/// The device's shared staging pool. It has no settings, so defaults can still be installed after it has been
/// used.
pub(crate) fn staging_pool(device: &Device) -> Result<Resource> {
    static POOLS: PerProcess<Mutex<Vec<Resource>>> = PerProcess::new();
    device.check()?;
    let mut pools = POOLS.get().lock();
    if let Some(pool) = pools.iter().find(|pool| pool.device() == device) {
        return Ok(pool.clone());
    }
    let pool = Resource::from(PinnedPool::new(device));
    pools.push(pool.clone());
    Ok(pool)
}

/// The value of an environment variable. An empty value counts as unset.
fn raw_variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn variable<T: FromStr<Err = Error>>(name: &str) -> Result<Option<T>> {
    raw_variable(name)
        .map(|value| value.to_string_lossy().parse().map_err(|error: Error| error.context(name)))
        .transpose()
}

/// Adds the log that the environment asks for. Each device after the first gets a file of its own.
fn with_log(resource: Resource, is_first_device: bool) -> Result<Resource> {
    const NAME: &str = "CUARROW_MEMORY_LOG";
    let Some(pattern) = raw_variable(NAME) else { return Ok(resource) };
    let mut path = pattern.as_bytes().to_vec();
    while let Some(at) = path.windows(2).position(|pair| pair == b"%p") {
        path.splice(at..at + 2, std::process::id().to_string().into_bytes());
    }
    if !is_first_device {
        path.extend(format!(".{}", resource.device()).bytes());
    }
    let path = PathBuf::from(OsString::from_vec(path));
    let file = log::file::create_without_overwriting(&path)
        .io_context(format_args!("{NAME}: cannot create the log {path:?}"))?;
    Ok(Logging::new(&resource, file).into())
}

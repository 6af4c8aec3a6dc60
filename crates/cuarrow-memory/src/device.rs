//! Devices, on which memory lives and work runs.

use std::str::FromStr;
use std::{fmt, ptr};

use cuarrow_base::{ForkGeneration, Mutex, PerProcess};

use crate::backend::{Backend, Properties};
use crate::error::{Error, ErrorKind, Result, check_not_forked};

/// A CUDA GPU, or the host, which runs the same API on ordinary memory.
///
/// It shows and parses as `cuda:N` or `host`; `auto` parses as [`Device::detect`].
///
/// ```
/// use cuarrow_memory::Device;
///
/// assert_eq!("host".parse::<Device>()?, Device::host());
/// println!("running on {}", Device::detect());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(&'static State);

struct State {
    ordinal: Option<usize>,
    generation: ForkGeneration,
    backend: Backend,
    properties: Properties,
}

/// The GPUs that this process has opened.
static GPUS: PerProcess<Mutex<Vec<Device>>> = PerProcess::new();

impl Device {
    /// The host device, for machines with no GPU.
    pub fn host() -> Self {
        static HOST: PerProcess<std::sync::OnceLock<Device>> = PerProcess::new();
        HOST.get().get_or_init(|| Self::new_static(None, Backend::host())).clone()
    }

    /// The CUDA GPU with this ordinal, through its primary context.
    ///
    /// Never falls back: with no driver, no such GPU or a driver older than CUDA 12.0, it fails with
    /// [`ErrorKind::DeviceUnavailable`] and names the cause.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let mut gpus = GPUS.get().lock();
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.0.ordinal == Some(ordinal)) {
            return gpu.check().map(|()| gpu.clone());
        }
        let opened =
            Backend::cuda(ordinal).map_err(|error| error.context(format!("cannot use cuda:{ordinal}")))?;
        let gpu = Self::new_static(Some(ordinal), opened);
        gpus.push(gpu.clone());
        Ok(gpu)
    }

    /// `cuda:0` where that works, and otherwise the host.
    pub fn detect() -> Self {
        Self::cuda(0).unwrap_or_else(|error| {
            tracing::debug!(%error, "using the host device");
            Self::host()
        })
    }

    /// The device with this UUID, whatever ordinal it has in this process.
    pub fn from_uuid(uuid: [u8; 16]) -> Result<Self> {
        if uuid == Backend::HOST_UUID {
            return Ok(Self::host());
        }
        if let Some(gpu) = GPUS.get().lock().iter().find(|gpu| gpu.uuid() == uuid) {
            return gpu.check().map(|()| gpu.clone());
        }
        let visible = Backend::cuda_uuids();
        let found = match &visible {
            Ok(uuids) => match uuids.iter().position(|candidate| *candidate == uuid) {
                Some(ordinal) => return Self::cuda(ordinal),
                None => format!("it sees {}", uuids.iter().map(uuid_text).collect::<Vec<_>>().join(", ")),
            },
            Err(error) if error.kind() == ErrorKind::Forked => return Err(error.clone()),
            Err(error) => error.to_string(),
        };
        let message = format!("device mismatch: this process cannot see {}: {found}", uuid_text(&uuid));
        Err(Error::new(ErrorKind::DeviceMismatch, message))
    }

    /// The CUDA ordinal, or `None` for the host.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.0.ordinal
    }

    /// The GPU's model name, or `host memory`.
    pub fn name(&self) -> &str {
        &self.0.properties.name
    }

    /// What identifies the device across processes. The host's is all zeros.
    pub fn uuid(&self) -> [u8; 16] {
        self.0.properties.uuid
    }

    /// The size of the device's memory, in bytes. On the host, this is the container's memory limit, if there
    /// is a lower one.
    pub fn total_memory(&self) -> usize {
        self.0.properties.total_memory
    }

    /// How many bytes of the device's memory no process is using now. On the host, the system's file cache
    /// counts as used, and the result is no more than the container's memory limit has room for.
    pub fn free_memory(&self) -> Result<usize> {
        self.check()?;
        self.backend().free_memory()
    }

    /// Creates a device that lasts as long as the process. A primary context is retained once and never
    /// released.
    fn new_static(ordinal: Option<usize>, (backend, properties): (Backend, Properties)) -> Self {
        Self(Box::leak(Box::new(State {
            ordinal,
            generation: ForkGeneration::current(),
            backend,
            properties,
        })))
    }

    pub(crate) fn backend(&self) -> &'static Backend {
        &self.0.backend
    }

    /// Whether this process is a forked child of the one that opened the device. Destructors must then do
    /// nothing.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !self.0.generation.is_current()
    }

    /// Fails if the device was inherited across `fork`, or has been lost.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        check_not_forked(self.0.generation)?;
        self.0.backend.check()
    }

    /// As [`Self::check`], and also fails unless `other` is this device. The two names are as in
    /// [`check_same_device`].
    #[inline]
    pub(crate) fn check_same(&self, name: &str, other: &Device, other_name: &str) -> Result<()> {
        self.check()?;
        if self == other { Ok(()) } else { Err(self.mismatch(name, other, other_name)) }
    }

    #[cold]
    fn mismatch(&self, name: &str, other: &Device, other_name: &str) -> Error {
        check_not_forked(other.0.generation)
            .err()
            .unwrap_or_else(|| mismatch_error(name, self, other_name, other))
    }
}

/// Fails with [`ErrorKind::DeviceMismatch`] unless `device` and `other` are the same device.
///
/// The names say what is on each device, for the message: "the `name` is on cuda:0, but the `other_name` is
/// on host".
#[inline]
pub fn check_same_device(name: &str, device: &Device, other_name: &str, other: &Device) -> Result<()> {
    if device == other { Ok(()) } else { Err(mismatch_error(name, device, other_name, other)) }
}

#[cold]
fn mismatch_error(name: &str, device: &Device, other_name: &str, other: &Device) -> Error {
    Error::new(
        ErrorKind::DeviceMismatch,
        format!("the {name} is on {device}, but the {other_name} is on {other}"),
    )
}

/// Runs `work` with the device's primary context current and the graph capture mode relaxed, and then
/// restores both. Use it around another library's driver calls. On the host device, it only calls `work`.
///
/// Fails, without calling `work`, if the device is lost or was inherited across `fork`.
pub fn with_primary_context<T>(device: &Device, work: impl FnOnce() -> T) -> Result<T> {
    device.check()?;
    match device.backend().context() {
        Some(context) => context.run(work),
        None => Ok(work()),
    }
}

/// Fails with [`ErrorKind::Unsupported`], naming the reason, if the device's memory cannot be sent through a
/// channel.
pub fn check_sharing(device: &Device) -> Result<()> {
    device.check()?;
    device.backend().context().map_or(Ok(()), |context| context.check_sharing())
}

/// Fails with [`ErrorKind::DeviceMismatch`] unless the driver says that `address` was allocated for this GPU.
/// On the host device, it always fails.
pub fn check_address(device: &Device, address: usize) -> Result<()> {
    device.check()?;
    match device.backend().context().map(|context| context.ordinal_at(address)).transpose()?.flatten() {
        found @ Some(_) if found == device.cuda_ordinal() => Ok(()),
        _ => Err(Error::new(
            ErrorKind::DeviceMismatch,
            format!("{address:#x} is not CUDA memory on the context's device, {device}"),
        )),
    }
}

/// Formats a UUID as `nvidia-smi -L` does.
fn uuid_text(uuid: &[u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.ordinal {
            Some(ordinal) => write!(f, "cuda:{ordinal}"),
            None => f.write_str("host"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Ok(Self::detect()),
            ("host", _) => Ok(Self::host()),
            (_, Some(Ok(ordinal))) => Self::cuda(ordinal),
            _ => Err(Error::invalid(format!("{text:?} is not a device: use auto, host or cuda:N"))),
        }
    }
}

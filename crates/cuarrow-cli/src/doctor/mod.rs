//! `cuarrow doctor`: tries each thing that cuarrow needs of the machine.

pub mod probe;

use std::fmt;

use cuarrow::arrow::array::{Int8Array, Int64Array};
use cuarrow::memory::cuda::GpuProperties;
use cuarrow::memory::share::check_sharing;
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};
use cuarrow_base::Size;

use crate::grid::grid;

const GPU_CHANNELS: &str = "channels on the GPU";
const HANDLES: &str = "CUDA IPC handles";
const HOST_CHANNELS: &str = "channels on the host";

#[derive(clap::Args)]
pub struct Options {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

/// `docs/cli.md` describes each field.
#[derive(serde::Serialize)]
struct Report {
    device: String,
    checks: Vec<Check>,
}

#[derive(serde::Serialize)]
struct Check {
    name: &'static str,
    works: bool,
    detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    advice: Option<&'static str>,
}

impl Check {
    fn new(name: &'static str, outcome: Result<String>, advice: &'static str) -> Self {
        let (works, detail) = (outcome.is_ok(), outcome.unwrap_or_else(|error| error.to_string()));
        Self { name, works, detail, advice: (!works).then_some(advice) }
    }
}

/// Fails only if the chosen device cannot share tables at all, so it succeeds on a laptop with no GPU.
pub fn run(chosen: &str, options: &Options) -> Result<()> {
    let device = chosen.parse::<Device>().or_else(|error| match error.kind() {
        ErrorKind::InvalidArgument => Err(error),
        _ => Ok(Device::host()),
    })?;
    let gpu = if chosen.starts_with("cuda") { chosen.parse() } else { Device::cuda(0) };
    let on_gpu = |work: &dyn Fn(&Device) -> Result<String>| {
        work(
            gpu.as_ref()
                .map_err(|_| Error::new(ErrorKind::DeviceUnavailable, "there is no GPU to try it on"))?,
        )
    };
    let gpu_advice = |advice| if gpu.is_ok() { advice } else { "fix the driver first" };
    let driver =
        gpu.clone().and_then(|gpu| GpuProperties::of(&gpu)).map(|gpu| format!("CUDA {}", gpu.driver_major));
    let checks = vec![
        Check::new(
            "driver",
            driver,
            "install an NVIDIA driver for CUDA 12.0 or later; check `nvidia-smi`, CUDA_VISIBLE_DEVICES and, in a \
             container, `--gpus`. Until then, the host device runs the same programs",
        ),
        Check::new("GPUs", on_gpu(&|_| describe_gpus()), gpu_advice("see what `nvidia-smi` says of the GPU")),
        Check::new(
            "NVRTC",
            nvrtc(gpu.as_ref().ok()),
            "only operations on a GPU need it: `pip install nvidia-cuda-nvrtc`. Outside the Python package, also set CUARROW_NVRTC",
        ),
        Check::new(
            GPU_CHANNELS,
            on_gpu(&probe::channel),
            gpu_advice(
                "they need virtual memory that can be shared by descriptor, which WSL and some virtual GPUs lack: use CUDA IPC handles there",
            ),
        ),
        Check::new(
            HANDLES,
            on_gpu(&probe::handle),
            gpu_advice("in containers, share the IPC and PID namespaces; or use channels"),
        ),
        Check::new(
            HOST_CHANNELS,
            probe::channel(&Device::host()),
            "allow memfd_create and Unix sockets in the sandbox's profile",
        ),
        Check::new(
            "virtual memory on the GPU",
            on_gpu(&|gpu| check_sharing(gpu).map(|()| "a pool's memory can be sent without a copy".into())),
            gpu_advice(
                "pools and operations still work, but channels, servers, tickets and Ray do not. Share tables with \
                 CUDA IPC handles, or enable unified memory for the virtual GPU",
            ),
        ),
    ];
    let works = |name| checks.iter().any(|check| check.name == name && check.works);
    let can_share = if device.cuda_ordinal().is_some() || chosen.starts_with("cuda") {
        works(GPU_CHANNELS) || works(HANDLES)
    } else {
        works(HOST_CHANNELS)
    };
    crate::print(&Report { device: device.to_string(), checks }, options.json)?;
    if can_share {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Unsupported, format!("tables cannot be shared on {chosen}")))
    }
}

fn describe_gpus() -> Result<String> {
    let describe = |gpu: Device| {
        let (free, all, architecture) =
            (Size(gpu.free_memory()?), Size(gpu.total_memory()), GpuProperties::of(&gpu)?.architecture);
        Ok(format!("{gpu} is {} (sm_{architecture}), with {free} of {all} free", gpu.name()))
    };
    Ok((0..)
        .map_while(|ordinal| Device::cuda(ordinal).ok())
        .map(describe)
        .collect::<Result<Vec<_>>>()?
        .join("; "))
}

/// Compiles a kernel that cannot be in any cache. If there is a GPU, this also runs an operation on it.
fn nvrtc(gpu: Option<&Device>) -> Result<String> {
    let architecture = gpu.map_or(Ok(90), |gpu| GpuProperties::of(gpu).map(|gpu| gpu.architecture))?;
    let source = format!("extern \"C\" __global__ void probe() {{}} // {:?}", std::time::SystemTime::now());
    compute::Kernel::from_source("probe", source).compile(architecture)?;
    let Some(gpu) = gpu else { return Ok("it compiled a kernel".into()) };
    let ctx = ExecContext::new(gpu)?;
    let total = compute::sum(
        &DeviceArray::from_host(&Int8Array::from(vec![2, 3]), &ctx, ctx.temp())?,
        &ctx,
        ctx.temp(),
    )?;
    match *total.to_host(&ctx)? == Int64Array::from(vec![5]) {
        true => Ok("it compiled a kernel, and the GPU ran it".into()),
        false => Err(Error::new(ErrorKind::Driver, "a kernel gave a wrong result")),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.checks.iter().flat_map(|check| {
            let found =
                vec![check.name.into(), if check.works { "yes" } else { "NO" }.into(), check.detail.clone()];
            [found].into_iter().chain(
                check
                    .advice
                    .map(|advice| vec![String::new(), String::new(), format!("what to do: {advice}")]),
            )
        });
        write!(f, "{}\ncuarrow will use {}", grid(lines), self.device)
    }
}

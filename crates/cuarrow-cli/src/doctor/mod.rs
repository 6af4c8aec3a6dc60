//! `cuarrow doctor`: everything is found by trying it.

pub mod probe;

use std::fmt;

use cuarrow::arrow::array::{Int8Array, Int64Array};
use cuarrow::memory::cuda::GpuProperties;
use cuarrow::memory::share::check_sharing;
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};
use cuarrow_base::Size;

use crate::grid::grid;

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

/// Fails only if the chosen device cannot share tables at all. A laptop with no GPU is not at fault.
pub fn run(chosen: &str, options: &Options) -> Result<()> {
    let device = chosen.parse::<Device>().or_else(|error| match error.kind() {
        ErrorKind::InvalidArgument => Err(error),
        _ => Ok(Device::host()),
    })?;
    let card = if chosen.starts_with("cuda") { chosen.parse() } else { Device::cuda(0) };
    let with_card = |work: &dyn Fn(&Device) -> Result<String>| {
        work(
            card.as_ref()
                .map_err(|_| Error::new(ErrorKind::DeviceUnavailable, "there is no GPU to try it on"))?,
        )
    };
    let no_card = |advice| if card.is_ok() { advice } else { "mend the driver first" };
    let driver = card
        .clone()
        .and_then(|card| GpuProperties::of(&card))
        .map(|card| format!("CUDA {}", card.driver_major));
    let checks = vec![
        Check::new(
            "driver",
            driver,
            "install an NVIDIA driver for CUDA 12.0 or later; check `nvidia-smi`, CUDA_VISIBLE_DEVICES and, in a \
             container, `--gpus`. Until then, the host device runs the same programs",
        ),
        Check::new("cards", with_card(&|_| cards()), no_card("see what `nvidia-smi` says of the card")),
        Check::new(
            "NVRTC",
            nvrtc(card.as_ref().ok()),
            "only operations on a GPU need it: `pip install nvidia-cuda-nvrtc`, and set CUARROW_NVRTC",
        ),
        Check::new(
            "channels on the GPU",
            with_card(&probe::channel),
            no_card(
                "they need virtual memory that can be shared by descriptor, which WSL and some virtual GPUs lack: use CUDA IPC handles there",
            ),
        ),
        Check::new(
            "CUDA IPC handles",
            with_card(&probe::handle),
            no_card("in containers, share the IPC and PID namespaces; or use channels"),
        ),
        Check::new(
            "channels on the host",
            probe::channel(&Device::host()),
            "allow memfd_create and Unix sockets in the sandbox's profile",
        ),
        Check::new(
            "virtual memory on the GPU",
            with_card(&|card| {
                check_sharing(card).map(|()| "a pool's memory can be sent without a copy".into())
            }),
            no_card(
                "pools and operations still work, but channels, servers, tickets and Ray do not. Share tables with \
                 CUDA IPC handles, or enable unified memory for the virtual GPU",
            ),
        ),
    ];
    let can_share = if device.cuda_ordinal().is_some() || chosen.starts_with("cuda") {
        checks[3].works || checks[4].works
    } else {
        checks[5].works
    };
    crate::print(&Report { device: device.to_string(), checks }, options.json)?;
    if can_share {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Unsupported, format!("tables cannot be shared on {chosen}")))
    }
}

fn cards() -> Result<String> {
    let describe = |card: Device| {
        let (free, all, architecture) =
            (Size(card.free_memory()?), Size(card.total_memory()), GpuProperties::of(&card)?.architecture);
        Ok(format!("{card} is {} (sm_{architecture}), with {free} of {all} free", card.name()))
    };
    Ok((0..)
        .map_while(|ordinal| Device::cuda(ordinal).ok())
        .map(describe)
        .collect::<Result<Vec<_>>>()?
        .join("; "))
}

/// A kernel that no cache can have is compiled, and with a card an operation is run.
fn nvrtc(card: Option<&Device>) -> Result<String> {
    let architecture = card.map_or(Ok(90), |card| GpuProperties::of(card).map(|card| card.architecture))?;
    let source = format!("extern \"C\" __global__ void probe() {{}} // {:?}", std::time::SystemTime::now());
    compute::Kernel::from_source("probe", source).compile(architecture)?;
    let Some(card) = card else { return Ok("it compiled a kernel".into()) };
    let ctx = ExecContext::new(card)?;
    let total = compute::sum(
        &DeviceArray::from_host(&Int8Array::from(vec![2, 3]), &ctx, ctx.temp())?,
        &ctx,
        ctx.temp(),
    )?;
    match *total.to_host(&ctx)? == Int64Array::from(vec![5]) {
        true => Ok("it compiled a kernel, and the card ran it".into()),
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

//! What a call uses when it is given no device, `ctx` or `out`.

use std::env;
use std::sync::OnceLock;

use cuarrow::memory::Defaults;
use cuarrow::{ErrorKind, Result, memory as core};
use cuarrow_base::PerProcess;
use pyo3::prelude::*;

use crate::contract::note_context;
use crate::device::{Device, ExecContext};
use crate::error::Raises;
use crate::plugin::metered_default;
use crate::resources::Resource;

/// `CUARROW_DEVICE`, or else the first GPU if it works. A child that cannot use the GPU only because it was forked gets an
/// error, since the host device would pass for it unnoticed.
pub fn default_device() -> Result<core::Device> {
    static DEFAULT: PerProcess<OnceLock<Result<core::Device>>> = PerProcess::new();
    let choose = || match env::var_os("CUARROW_DEVICE").filter(|name| !name.is_empty() && name != "auto") {
        Some(name) => name.to_string_lossy().parse(),
        None => match core::Device::cuda(0) {
            Err(error) if error.kind() != ErrorKind::Forked => Ok(core::Device::host()),
            gpu => gpu,
        },
    };
    DEFAULT.get().get_or_init(choose).clone()
}

/// The context that was given, or this thread's on the device of `out` or of the data.
pub fn context(
    data: Option<&core::Device>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Result<core::ExecContext> {
    let ctx = match ctx {
        Some(ctx) => ctx.0.clone(),
        None => {
            let device = out.map(|out| out.0.device()).or(data).cloned().map_or_else(default_device, Ok)?;
            metered(core::ExecContext::for_thread(&device)?)?
        }
    };
    if out.is_some() {
        note_context(&ctx);
    }
    Ok(ctx)
}

/// A context with the default resource for temporaries, as the pytest plugin counts it.
pub fn metered(ctx: core::ExecContext) -> Result<core::ExecContext> {
    match metered_default(ctx.temp()) {
        temp if temp == *ctx.temp() => Ok(ctx),
        temp => core::ExecContext::builder(ctx.device())
            .stream(ctx.stream())
            .temp(&temp)
            .staging(ctx.staging())
            .build(),
    }
}

/// The resource that was given, or the device's default.
pub fn output(ctx: &core::ExecContext, out: Option<&Resource>) -> Result<core::Resource> {
    let Some(out) = out else { return Ok(metered_default(&Defaults::resource_of(ctx.device())?)) };
    note_context(ctx);
    Ok(out.0.clone())
}

pub fn context_and_output(
    data: Option<&core::Device>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Result<(core::ExecContext, core::Resource)> {
    let ctx = context(data, ctx, out)?;
    output(&ctx, out).map(|out| (ctx, out))
}

#[pyfunction]
pub fn context_for(
    py: Python<'_>,
    data: Option<&Device>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<ExecContext> {
    Ok(ExecContext(py.detach(|| context(data.map(|data| &data.0), ctx, out))?))
}

//! `cuarrow serve`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fmt, iter};

use cuarrow::memory::{Defaults, IoContext, MemoryAmount};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};
use rustix::process::{Resource as Limited, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag::register_conditional_default;
use signal_hook::iterator::Signals;

use crate::files::{Batching, table_name};

#[derive(clap::Args)]
pub struct Options {
    /// The path of the socket to make
    socket: PathBuf,
    /// Parquet or Arrow files, folders of them, or - for standard input. Each table is named after its file, without the extension
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    batching: Batching,
    /// The most device memory to take, such as 8GiB or 50% [default: CUARROW_MEMORY_LIMIT]
    #[arg(long, value_name = "SIZE")]
    limit: Option<String>,
    /// Serve more than fits, by moving batches to host memory and then to a file in this folder
    #[arg(long, value_name = "FOLDER")]
    spill: Option<PathBuf>,
    /// The most host memory that spilled batches take, such as 32GiB, 50% or 0 [default: 25%]
    #[arg(long, value_name = "SIZE", requires = "spill")]
    host_limit: Option<String>,
    /// How long a read waits for room while no other read makes progress [default: 30]
    #[arg(long, value_name = "SECONDS", requires = "spill")]
    spill_timeout: Option<u64>,
    /// Refuse `put` and `rm`
    #[arg(long)]
    read_only: bool,
    /// Let the processes of another user read copies of the tables
    #[arg(long, value_name = "UID")]
    admit_user: Vec<u32>,
    /// Let another user map the server's memory, and so read all of it and, on a GPU, overwrite it
    #[arg(long, value_name = "UID")]
    share_memory_with: Vec<u32>,
    /// Let another user put and remove tables
    #[arg(long, value_name = "UID", conflicts_with = "read_only")]
    allow_changes_by: Vec<u32>,
    /// Print the line that says it is ready as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(serde::Serialize)]
struct Ready {
    socket: String,
    device: String,
    tables: usize,
}

pub fn run(device: &Device, options: &Options) -> Result<()> {
    // There is nothing to clean up while the files load, so until then a signal ends the process as usual.
    let is_loading = Arc::new(AtomicBool::new(true));
    let stop_signals = [SIGINT, SIGTERM].into_iter().chain((!ignores_hangups()).then_some(SIGHUP));
    let registered = stop_signals
        .clone()
        .try_for_each(|signal| register_conditional_default(signal, is_loading.clone()).map(drop));
    let mut signals =
        registered.and_then(|()| Signals::new(stop_signals)).io_context("cannot handle signals")?;

    // The usual soft limit on descriptors, 1,024, exists for programs that use `select`. It leaves room for only 256 reading processes.
    let descriptors = getrlimit(Limited::Nofile);
    _ = setrlimit(Limited::Nofile, Rlimit { current: descriptors.maximum, ..descriptors });

    let names = options.files.iter().map(|file| table_name(file)).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("two files would both be the table {name:?}"),
        ));
    }
    let limit = options.limit.as_deref().map(str::parse::<MemoryAmount>).transpose()?;
    let store =
        options.spill.as_deref().map(|folder| spill_store(device, limit, folder, options)).transpose()?;
    let pool = match &store {
        Some(store) => {
            Defaults::new(device).resource(store.pool()).install().map(|()| store.pool().clone().into())?
        }
        None => Defaults::install_with_limit(device, limit)?,
    };
    let ctx = ExecContext::new(device)?;
    let tables = names.iter().zip(&options.files).map(|(name, file)| {
        let scan = options.batching.scan(file, &ctx, &pool)?;
        Ok((name.clone(), scan.schema(), scan))
    });
    // The socket is made after the last table, and a signal must then remove it.
    let tables = tables.chain(iter::from_fn(|| {
        is_loading.store(false, Ordering::SeqCst);
        None
    }));

    let builder = if options.read_only { Server::builder() } else { Server::builder().allow_changes() };
    let builder = options.admit_user.iter().fold(builder, |builder, &user| builder.admit_user(user));
    let builder =
        options.share_memory_with.iter().fold(builder, |builder, &user| builder.share_memory_with(user));
    let builder =
        options.allow_changes_by.iter().fold(builder, |builder, &user| builder.allow_changes_by(user));
    let builder = store.iter().fold(builder, |builder, store| builder.spill(store));
    let timeout = options.spill_timeout.map(Duration::from_secs);
    let builder = timeout.into_iter().fold(builder, |builder, timeout| builder.spill_timeout(timeout));
    let server =
        builder.load_and_bind(&options.socket, tables, &ctx, &pool).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory if store.is_some() => {
                error.context("a few batches must fit in --limit at once, so try a lower --batch-rows")
            }
            _ => error,
        })?;
    let ready = Ready {
        socket: server.path().display().to_string(),
        device: device.to_string(),
        tables: names.len(),
    };
    crate::print(&ready, options.json)?;
    signals.forever().next();
    Ok(())
}

/// Makes a spill store over a new pool. The default resource is not used, since only a `Pool` can make a store spill.
fn spill_store(
    device: &Device,
    limit: Option<MemoryAmount>,
    folder: &Path,
    options: &Options,
) -> Result<SpillStore> {
    const VARIABLE: &str = "CUARROW_MEMORY_LIMIT";
    let limit = match (limit, env::var_os(VARIABLE).filter(|text| !text.is_empty())) {
        (None, Some(text)) => {
            Some(text.to_string_lossy().parse().map_err(|error: Error| error.context(VARIABLE))?)
        }
        (limit, _) => limit,
    };
    let pool = Pool::builder(device)
        .limit(limit.map_or(device.total_memory(), |limit| limit.bytes_on(device)))
        .build()?;
    let builder = SpillStore::builder(&pool).folder(folder);
    match options.host_limit.as_deref() {
        None => builder,
        Some(text) => {
            let limit = MemoryAmount::parse_or_zero(text).map_err(|error| error.context("--host-limit"))?;
            builder.host_limit(limit.bytes_on(&Device::host()))
        }
    }
    .build()
}

/// Whether the process was started with SIGHUP ignored, as by `nohup`.
#[allow(unsafe_code)]
fn ignores_hangups() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGHUP, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

impl fmt::Display for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tables = if self.tables == 1 { "table" } else { "tables" };
        write!(f, "ready: serving {} {tables} from {} at {:?}", self.tables, self.device, self.socket)
    }
}

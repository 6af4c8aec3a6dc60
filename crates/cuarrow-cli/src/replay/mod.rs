//! `cuarrow replay`.

mod plot;

use std::fmt;
use std::fs::{self, File};
use std::path::PathBuf;

use cuarrow::memory::diagnostics::{ReplayLog, ReplaySample};
use cuarrow::memory::{Device, IoContext, MemoryAmount, Recipe};
use cuarrow::{Error, ErrorKind, Result};
use cuarrow_base::{Count, Size};

use self::plot::Plot;

#[derive(clap::Args)]
pub struct Options {
    /// A CSV log, from cuarrow's Logging adaptor, CUARROW_MEMORY_LOG or RMM
    log: PathBuf,
    #[arg(long, default_value = "pool", help = format!("The resource to run it against: {}", Recipe::names().join(", ")))]
    resource: String,
    /// The resource's limit, or an arena's size, such as 8GiB or 50%
    #[arg(long, value_name = "SIZE")]
    limit: Option<String>,
    /// Draw the live and reserved bytes over time
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

/// `docs/cli.md` describes each field.
#[derive(serde::Serialize)]
struct Report {
    device: String,
    resource: String,
    allocations: usize,
    frees: usize,
    skipped: usize,
    streams: usize,
    time_us: f64,
    peak_live_bytes: usize,
    peak_reserved_bytes: usize,
    live_bytes_after: usize,
    reserved_bytes_after: usize,
}

pub fn run(device: &Device, options: &Options) -> Result<()> {
    let (recipe, path) = (options.resource.parse::<Recipe>()?, &options.log);
    let limit = options.limit.as_deref().map(str::parse::<MemoryAmount>).transpose()?;
    let log = File::open(path).io_context(format_args!("cannot read {path:?}"))?;
    // Only a file can be the log. Opening a pipe to compare it would wait for its other end.
    if options.plot.as_ref().is_some_and(|plot| {
        plot.is_file() && path.is_file() && same_file::is_same_file(plot, path).unwrap_or(false)
    }) {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("the plot would replace the log, {path:?}"),
        ));
    }
    let replay_log = ReplayLog::read(log).map_err(|error| error.context(format!("cannot read {path:?}")))?;

    // The log runs twice, each time on a new resource. The first run samples the memory after every step, which is slow, so
    // only the second run is timed.
    let (mut plot, mut peak_reserved_bytes, mut last) = (Plot::default(), 0, ReplaySample::default());
    let mut observe = |sample: ReplaySample| {
        (peak_reserved_bytes, last) = (peak_reserved_bytes.max(sample.reserved_bytes), sample);
        plot.add(sample);
    };
    let observed = replay_log.run(&recipe.make(device, limit, 0)?, Some(&mut observe));
    // Draw the plot even if memory ran out, since it then shows how that happened.
    if let Some(path) = &options.plot {
        fs::write(path, plot.to_svg(&format!("{recipe} on {device}"))?)
            .io_context(format_args!("cannot write {path:?}"))?;
    }
    observed?;
    let time = replay_log.run(&recipe.make(device, limit, 0)?, None)?;

    let report = Report {
        device: device.to_string(),
        resource: recipe.to_string(),
        allocations: replay_log.allocations,
        frees: replay_log.frees,
        skipped: replay_log.skipped,
        streams: replay_log.streams(),
        time_us: time.as_nanos() as f64 / 1e3,
        peak_live_bytes: replay_log.peak_bytes,
        peak_reserved_bytes,
        live_bytes_after: last.live_bytes,
        reserved_bytes_after: last.reserved_bytes,
    };
    crate::print(&report, options.json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [allocations, frees, skipped, streams] =
            [self.allocations, self.frees, self.skipped, self.streams].map(Count);
        let each = self.time_us * 1e3 / (self.allocations + self.frees).max(1) as f64;
        let (live, held) = (self.peak_live_bytes, self.peak_reserved_bytes);
        writeln!(f, "resource    {} on {}", self.resource, self.device)?;
        writeln!(
            f,
            "log         allocations {allocations}, frees {frees}, streams {streams}, lines skipped {skipped}"
        )?;
        writeln!(f, "time        {:.3} ms, or {each:.0} ns a call", self.time_us / 1e3)?;
        writeln!(f, "peak live   {}", Size(live))?;
        writeln!(f, "peak held   {}, or {:.2} times that", Size(held), held as f64 / live.max(1) as f64)?;
        write!(
            f,
            "at the end  {} live, {} held",
            Size(self.live_bytes_after),
            Size(self.reserved_bytes_after)
        )
    }
}

//! `cuarrow demo`: the sending process.
//!
//! Batches go one at a time. The reader answers each with a byte as soon as it has it, which times the
//! hand-over. It keeps them all, and checks them once the stream has finished.

mod filter;
mod input;
pub mod reader;
mod report;

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use cuarrow::memory::share::check_sharing;
use cuarrow::memory::{Defaults, IoContext};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

use self::report::Report;
use crate::files::Table;
use crate::second_process;

/// The longest wait for the reader, which has to start CUDA.
const READER_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// A Parquet or Arrow file, a folder of them, or - for standard input [default: the flights from New York in January 2013]
    file: Option<PathBuf>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(device: &Device, options: &Options) -> Result<()> {
    check_sharing(device)
        .map_err(|error| error.context("the demo can run here only with `--device host`"))?;
    let (ctx, pool) = (ExecContext::new(device)?, Defaults::resource_of(device)?);
    let copy = options.file.as_deref().map(input::copy_if_pipe).transpose()?.flatten();
    let file = copy.as_ref().map(|copy| copy.path()).or(options.file.as_deref());
    let table = input::load(file, &ctx, &pool)?;
    ctx.synchronize()?;
    let mut report = Report::new(device, &table);
    report.late = filter::late_flights(&table.batches, &ctx, &pool)?;

    let (mut reader, socket) = Reader::start(device, file)?;
    let sent = send(socket, &mut reader, table, &ctx, &pool, &mut report);
    let difference = reader.finish(sent)?;

    // The leases end with the reader's process, and a background thread notices.
    let waiting = Instant::now();
    let live_bytes = || pool.report().map_or(0, |report| report.live_bytes);
    while live_bytes() > 0 && waiting.elapsed() < Duration::from_secs(5) {
        thread::sleep(Duration::from_millis(1));
    }
    (report.verified, report.live_bytes_after) = (difference.is_none(), live_bytes());
    crate::print(&report, options.json)?;
    difference.map_or(Ok(()), |difference| Err(Error::new(ErrorKind::InvalidData, difference)))
}

fn send(
    socket: UnixStream,
    reader: &mut Reader,
    table: Table,
    ctx: &ExecContext,
    pool: &Resource,
    report: &mut Report,
) -> Result<()> {
    let mut sender = Request::from_socket(socket, Some(READER_TIMEOUT))?.reply(table.schema, ctx, pool)?;
    sender.set_timeout(Some(READER_TIMEOUT));
    reader.await_answer()?;
    let mut times = Vec::new();
    for batch in table.batches {
        let start = Instant::now();
        let sent = sender.send(&batch)?;
        reader.await_answer()?;
        times.push(start.elapsed());
        report.bytes_shared += sent.bytes_shared;
        report.bytes_copied += sent.bytes_copied;
    }
    report.set_times(times);
    sender.finish()
}

/// The second process. Its input is the channel's socket, and its output carries its answers.
struct Reader {
    child: Child,
    answers: UnixStream,
}

impl Reader {
    fn start(device: &Device, file: Option<&Path>) -> Result<(Self, UnixStream)> {
        let start = || -> io::Result<_> {
            let ((channel, input), (answers, output)) = (UnixStream::pair()?, UnixStream::pair()?);
            let child = second_process::command(reader::COMMAND, device)?
                .arg("--")
                .args(file)
                .stdin(OwnedFd::from(input))
                .stdout(OwnedFd::from(output))
                .spawn()?;
            Ok((Self { child, answers }, channel))
        };
        start().io_context("cannot start the second process")
    }

    fn await_answer(&mut self) -> Result<()> {
        self.answers.read_exact(&mut [0]).io_context("the second process did not answer")
    }

    /// Waits for the process, and returns the first difference that it found.
    fn finish(mut self, sent: Result<()>) -> Result<Option<String>> {
        if sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            let _ = self.child.kill();
        }
        let output = self.child.wait_with_output().io_context("cannot wait for the second process")?;
        // If sending failed and the process printed nothing, the sender's error says more.
        if !output.status.success() && (sent.is_ok() || !output.stderr.trim_ascii().is_empty()) {
            return Err(second_process::failure(ErrorKind::Io, &output));
        }
        sent?;
        let mut verdict = String::new();
        self.answers.read_to_string(&mut verdict).io_context("cannot read the second process's verdict")?;
        Ok(Some(verdict.trim().to_owned()).filter(|verdict| verdict != reader::EQUAL))
    }
}

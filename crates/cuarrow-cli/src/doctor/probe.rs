//! Sharing a few values with a second process.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cuarrow::arrow::array::{ArrayRef, Int32Array, RecordBatch};
use cuarrow::ipc::handle::{self, Handle};
use cuarrow::memory::share::check_sharing;
use cuarrow::memory::{Direct, IoContext};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

use crate::second_process;

pub const COMMAND: &str = "doctor-probe";
/// The longest wait for the second process, which has to start CUDA.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    handle: bool,
}

fn sample_batch() -> RecordBatch {
    RecordBatch::try_from_iter([("n", Arc::new(Int32Array::from(vec![5, 6, 7])) as ArrayRef)])
        .expect("one column is a batch")
}

pub fn channel(device: &Device) -> Result<String> {
    check_sharing(device)?;
    let (ctx, pool) = (ExecContext::new(device)?, Pool::new(device)?);
    let batch = DeviceRecordBatch::from_host(&sample_batch(), &ctx, &pool)?;
    with_second_process(device, &[], |socket| {
        let mut sender = Request::from_socket(socket, Some(TIMEOUT))?.reply(batch.schema(), &ctx, &pool)?;
        sender.set_timeout(Some(TIMEOUT));
        sender.send(&batch).and_then(|_| sender.finish())
    })
}

pub fn handle(device: &Device) -> Result<String> {
    let ctx = ExecContext::new(device)?;
    let batch = DeviceRecordBatch::from_host(&sample_batch(), &ctx, ctx.temp())?;
    let export = handle::export(&batch.schema(), [&batch], &ctx, &Direct::new(device))?;
    with_second_process(device, &["--handle"], |mut socket| {
        socket.write_all(&export.handle().to_bytes()).io_context("cannot pass the handle")
    })
}

/// Starts the second process, calls `share` with a socket that is its standard input, and waits for the process to end.
fn with_second_process(
    device: &Device,
    arguments: &[&str],
    share: impl FnOnce(UnixStream) -> Result<()>,
) -> Result<String> {
    let start = || -> io::Result<_> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((
            ours,
            second_process::command(COMMAND, device)?.args(arguments).stdin(OwnedFd::from(theirs)).spawn()?,
        ))
    };
    let (socket, mut child) = start().io_context("cannot start a second process")?;
    let (deadline, shared) = (Instant::now() + TIMEOUT, share(socket));
    while child.try_wait().is_ok_and(|status| status.is_none()) {
        if Instant::now() > deadline {
            _ = child.kill().and_then(|()| child.try_wait());
            return Err(Error::new(ErrorKind::TimedOut, "the second process did not end within a minute"));
        }
        thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output().io_context("cannot wait for the second process")?;
    if !output.status.success() {
        return Err(second_process::failure(ErrorKind::Unsupported, &output));
    }
    shared.map(|()| "a second process read what this one shared".into())
}

/// The second process.
pub fn run(device: &Device, options: &Options) -> Result<()> {
    let ctx = ExecContext::new(device)?;
    let batches: Result<Vec<_>> = if options.handle {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).io_context("cannot read the handle")?;
        // SAFETY: the first process made the handle, and keeps its export until this one has ended.
        #[allow(unsafe_code)]
        let region = unsafe { Handle::from_bytes(&bytes)?.open(device) }?;
        IpcReader::builder().read_buffer(region, &ctx, ctx.temp())?.collect()
    } else {
        let socket = io::stdin().as_fd().try_clone_to_owned().io_context("cannot take the socket")?;
        Receiver::builder().timeout(TIMEOUT).over(socket.into())?.collect()
    };
    match batches?.iter().map(|batch| batch.to_host(&ctx)).collect::<Result<Vec<_>>>()? == [sample_batch()] {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::InvalidData, "it read other values than were shared")),
    }
}

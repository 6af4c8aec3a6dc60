//! `cuarrow demo`: the second process.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;

use cuarrow::Result;
use cuarrow::column::parts::Downloader;
use cuarrow::memory::IoContext;
use cuarrow::prelude::*;

use super::input;
use crate::files::Table;

pub const COMMAND: &str = "demo-reader";
/// What this process answers if every value is right. Any other answer describes the first difference.
pub const EQUAL: &str = "equal";

#[derive(clap::Args)]
pub struct Options {
    file: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let channel = io::stdin().as_fd().try_clone_to_owned().io_context("cannot take the channel's socket")?;
    let mut answers =
        File::from(io::stdout().as_fd().try_clone_to_owned().io_context("cannot take the output")?);
    let mut answer = |bytes: &[u8]| answers.write_all(bytes).io_context("cannot answer the first process");

    let mut receiver = Receiver::builder().label("cuarrow demo").over(channel.into())?;
    answer(b".")?;
    let mut batches = Vec::new();
    while let Some(batch) = receiver.recv()? {
        answer(b".")?;
        batches.push(batch);
    }
    let host = ExecContext::new(&Device::host())?;
    let expected = input::load(options.file.as_deref(), &host, host.temp())?;
    answer(verdict(&receiver, &batches, &expected, &host)?.as_bytes())
}

fn verdict(
    receiver: &Receiver,
    batches: &[DeviceRecordBatch],
    expected: &Table,
    host: &ExecContext,
) -> Result<String> {
    if receiver.schema() != expected.schema || batches.len() != expected.batches.len() {
        return Ok(
            "the second process got another schema, or another number of batches, than the file has".into()
        );
    }
    let ctx = ExecContext::new(receiver.device())?;
    let (mut received, mut read) = (Downloader::default(), Downloader::default());
    for (index, (batch, expected)) in batches.iter().zip(&expected.batches).enumerate() {
        let (batch, expected) = (received.download(batch, &ctx)?, read.download(expected, host)?);
        if batch.num_rows() != expected.num_rows() || batch.columns() != expected.columns() {
            return Ok(format!(
                "batch {index} reached the second process with other values than the file has"
            ));
        }
    }
    Ok(EQUAL.into())
}

//! What `handover.rs` and `tickets.rs` share: their batches, and the timing of a round trip to another process.

use std::error::Error;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use cuarrow::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use cuarrow::prelude::*;

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

pub const COLUMNS: usize = 16;
/// Asks the other process to send one byte back.
pub const ECHO: u8 = 0;

pub fn schema() -> SchemaRef {
    let fields = (0..COLUMNS).map(|column| Field::new(format!("c{column}"), DataType::Int64, false));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// A batch that has been written.
pub fn fresh_batch(
    schema: &SchemaRef,
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let column = |index: usize| {
        // SAFETY: every byte is written on the next line.
        let mut values = unsafe { BufferMut::uninit(rows * 8, ctx, out) }?;
        values.fill(index as u8 + 1, ctx)?;
        DeviceArray::try_new(DataType::Int64, rows, None, [values.freeze()], [])
    };
    let batch = DeviceRecordBatch::try_new(
        schema.clone(),
        (0..COLUMNS).map(column).collect::<cuarrow::Result<_>>()?,
    )?;
    ctx.synchronize()?;
    Ok(batch)
}

/// The time of a bare socket's round trip.
pub fn echo(mut socket: &UnixStream) -> Result<f64> {
    time(|| Ok(socket.write_all(&[ECHO]).and_then(|()| socket.read_exact(&mut [0]))?))
}

/// The microseconds that `work` takes.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e6)
}

pub fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() as f64 * share) as usize]
}

//! Uploading and downloading batches of Int64 columns, beside `peers/copies.cu`. Freeing a result is not timed.

mod common;

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuarrow::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use cuarrow::arrow::error::ArrowError;
use cuarrow::memory::PinnedPool;
use cuarrow::prelude::*;

use self::common::{device, report};

/// The mean time of a call, over at least 10 calls and 2 seconds, after half a second of calls that warm up.
fn mean_us<T>(work: impl Fn() -> cuarrow::Result<T>) -> cuarrow::Result<f64> {
    let mean_of = |least_calls: u32, least_time: Duration| -> cuarrow::Result<f64> {
        let (mut calls, mut total) = (0, Duration::ZERO);
        while calls < least_calls || total < least_time {
            let start = Instant::now();
            let _result = work()?;
            total += start.elapsed();
            calls += 1;
        }
        Ok(total.as_secs_f64() * 1e6 / f64::from(calls))
    };
    mean_of(1, Duration::from_millis(500))?;
    mean_of(10, Duration::from_secs(2))
}

fn batch_of(bytes: i64, columns: i64) -> Result<RecordBatch, ArrowError> {
    let column =
        |seed| Int64Array::from_iter_values((0..bytes / 8 / columns).map(|row| row * 2_654_435_761 + seed));
    RecordBatch::try_from_iter(
        (0..columns).map(|seed| (format!("c{seed}"), Arc::new(column(seed)) as ArrayRef)),
    )
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = device()?;
    let (ctx, pool, pinned) = (ExecContext::new(&device)?, Pool::new(&device)?, PinnedPool::new(&device));
    let upload = |batch: &RecordBatch| {
        DeviceRecordBatch::from_host(batch, &ctx, &pool).and_then(|there| ctx.synchronize().map(|()| there))
    };

    let row = |case, micros| report("small transfers", case, "cuarrow", micros, "µs");
    let batch = batch_of(1 << 20, 256)?;
    let there = upload(&batch)?;
    row("up", mean_us(|| upload(&batch))?);
    row("down", mean_us(|| there.to_host(&ctx))?);

    let row =
        |case, micros: f64| report("transfers", case, "cuarrow", f64::from(1 << 30) / micros / 1e3, "GB/s");
    let batch = batch_of(1 << 30, 16)?;
    let there = upload(&batch)?;
    row("up, from ordinary memory", mean_us(|| upload(&batch))?);
    row("down, to new ordinary memory", mean_us(|| there.to_host(&ctx))?);
    let downloaded = there.to_host_pinned(&ctx, &pinned)?;
    row("up, from pinned memory", mean_us(|| upload(&downloaded))?);
    drop(downloaded);
    row("down, to pinned memory", mean_us(|| there.to_host_pinned(&ctx, &pinned))?);
    Ok(())
}

//! Spilling batches of Int64 columns to the host and bringing them back, beside one pinned copy of their size by the driver.
//!
//! Each round spills a new batch, since one that has been spilled before costs nothing. The first rounds pin the memory and
//! are not timed.

mod common;

use std::sync::Arc;
use std::time::Instant;

use cuarrow::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use cuarrow::column::Tier;
use cuarrow::memory::PinnedPool;
use cuarrow::prelude::*;

use self::common::{device, report};

const MIB: usize = 1 << 20;
const WARM_UP: usize = 2;
const ROUNDS: usize = 9;

/// The result of `work`, and its seconds until the stream has finished.
fn time<T>(ctx: &ExecContext, work: impl FnOnce() -> cuarrow::Result<T>) -> cuarrow::Result<(T, f64)> {
    ctx.synchronize()?;
    let start = Instant::now();
    let result = work()?;
    ctx.synchronize().map(|()| (result, start.elapsed().as_secs_f64()))
}

/// The median speed of each way, in GB/s. `round` gives their seconds.
fn speeds(bytes: usize, mut round: impl FnMut() -> cuarrow::Result<[f64; 2]>) -> cuarrow::Result<[f64; 2]> {
    let mut rounds =
        (0..WARM_UP + ROUNDS).map(|_| round()).collect::<cuarrow::Result<Vec<_>>>()?.split_off(WARM_UP);
    Ok([0, 1].map(|way| {
        rounds.sort_by(|a, b| a[way].total_cmp(&b[way]));
        bytes as f64 / rounds[ROUNDS / 2][way] / 1e9
    }))
}

/// `copy_from` is one call of `cuMemcpyAsync`.
fn driver(bytes: usize, ctx: &ExecContext, pool: &Pool) -> cuarrow::Result<[f64; 2]> {
    let pinned = PinnedPool::new(ctx.device());
    let (mut on_host, mut on_device) =
        (BufferMut::zeroed(bytes, ctx, &pinned)?, BufferMut::zeroed(bytes, ctx, pool)?);
    let source_on_host = BufferMut::zeroed(bytes, ctx, &pinned)?.freeze();
    let source_on_device = BufferMut::zeroed(bytes, ctx, pool)?.freeze();
    speeds(bytes, || {
        let ((), down) = time(ctx, || on_host.copy_from(0, &source_on_device, ctx))?;
        let ((), up) = time(ctx, || on_device.copy_from(0, &source_on_host, ctx))?;
        Ok([down, up])
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = device()?;
    let ctx = ExecContext::new(&device)?;
    for (bytes, columns) in
        [(1024 * MIB, 16), (256 * MIB, 256), (256 * MIB, 1024), (16 * MIB, 16), (16 * MIB, 256)]
    {
        let pool = Pool::new(&device)?;
        let store = SpillStore::builder(&pool).host_limit(2 * bytes).build()?;
        let column = |seed: usize| {
            let values = Int64Array::from_iter_values(
                (0..bytes / 8 / columns).map(|row| (row * 2_654_435_761 + seed) as i64),
            );
            (format!("c{seed}"), Arc::new(values) as ArrayRef)
        };
        let batch = RecordBatch::try_from_iter((0..columns).map(column))?;
        let mut is_checked = false;
        let ours = speeds(bytes, || {
            let stored = store.put(DeviceRecordBatch::from_host(&batch, &ctx, &pool)?)?;
            let (_, down) = time(&ctx, || store.spill(bytes))?;
            assert_eq!((stored.tier()?, pool.report().live_bytes), (Tier::Host, 0));
            let (back, up) = time(&ctx, || stored.get(&ctx, &pool))?;
            assert!(std::mem::replace(&mut is_checked, true) || back.to_host(&ctx)? == batch);
            Ok([down, up])
        })?;
        for (way, (ours, theirs)) in
            ["spill", "bring back"].iter().zip(ours.into_iter().zip(driver(bytes, &ctx, &pool)?))
        {
            let case = format!("{} MiB in {columns} columns, {way}", bytes / MIB);
            report("spilling", &case, "cuarrow", ours, "GB/s");
            report("spilling", &case, "the driver", theirs, "GB/s");
        }
    }
    Ok(())
}

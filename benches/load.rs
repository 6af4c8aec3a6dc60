//! Scanning files of the flights, once and many times over, onto the device: the time, and the host's heap.

mod common;
#[path = "../crates/cuarrow-column/tests/column/heap.rs"]
mod heap;

use std::time::Instant;

use cuarrow::io::{self, ReadOptions};
use cuarrow::prelude::*;

use self::common::{device, report};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = device()?;
    let (ctx, pool, folder) = (ExecContext::new(&device)?, Pool::new(&device)?, tempfile::tempdir()?);
    if !std::fs::exists("flights.parquet")? {
        eprintln!("skipped: there is no flights.parquet here");
        return Ok(());
    }
    let flights = ReadOptions::new().batch_rows(65_536).scan("flights.parquet", &ctx, &pool)?;
    let (schema, flights) = (flights.schema(), flights.collect::<Result<Vec<_>, _>>()?);
    for (kind, name) in [("Arrow", "flights.arrows"), ("Parquet", "flights.parquet")] {
        for times in [1, 10, 100] {
            let path = folder.path().join(name);
            io::write(&path, schema.clone(), (0..times).flat_map(|_| flights.clone()), &ctx)?;

            let load = |_| -> cuarrow::Result<f64> {
                let start = Instant::now();
                io::scan(&path, &ctx, &pool)?.try_for_each(|batch| batch.map(drop))?;
                ctx.synchronize()?;
                Ok(start.elapsed().as_secs_f64())
            };
            let mut timed = Ok(Vec::new());
            let growth = heap::growth(|| timed = (0..3).map(load).collect());
            let mut seconds = timed?;
            seconds.sort_by(f64::total_cmp);
            let [size, heap] =
                [path.metadata()?.len() as usize, growth].map(|bytes| bytes as f64 / f64::from(1 << 20));
            for (value, unit) in [(size, "MiB of file"), (1e3 * seconds[1], "ms"), (heap, "MiB of heap")] {
                report("scans", &format!("the flights x {times}, {kind}"), "cuarrow", value, unit);
            }
        }
    }
    Ok(())
}

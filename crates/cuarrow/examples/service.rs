//! A query service whose tables are four times its memory: `cargo run -p cuarrow --example service`
//!
//! Sixteen workers share four streams and one pool. The tables lie in a spill store. Each request reserves the room that it needs
//! before it starts, so requests wait their turn and none runs out halfway.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, thread};

use cuarrow::arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use cuarrow::arrow::datatypes::Int64Type;
use cuarrow::column::{SpillStore, Spillable};
use cuarrow::memory::Defaults;
use cuarrow::prelude::*;

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

const LIMIT: usize = 32 << 20;
const WORKERS: usize = 16;
const REQUESTS: usize = 32;
const TABLES: usize = 16;
/// Each batch has two columns of 1 MiB.
const ROWS: usize = 1 << 17;
const BATCH_BYTES: usize = 16 * ROWS;
const BATCHES_IN_A_TABLE: usize = 4 * LIMIT / TABLES / BATCH_BYTES;
/// A request holds one batch, the rows that it keeps of it, and a little scratch space.
const REQUEST_BYTES: usize = 5 * BATCH_BYTES / 2;

fn main() -> Outcome<()> {
    let device = Device::detect();
    let pool = Pool::builder(&device).limit(LIMIT).build()?;
    Defaults::new(&device).resource(&pool).thread_streams(4).install()?;
    let store = SpillStore::builder(&pool).host_limit(2 * LIMIT).folder(env::temp_dir()).build()?;

    let ctx = ExecContext::for_thread(&device)?;
    let load =
        |table, batch| Ok(store.put(DeviceRecordBatch::from_host(&orders(table, batch)?, &ctx, &pool)?)?);
    let load_table = |table| (0..BATCHES_IN_A_TABLE).map(|batch| load(table, batch)).collect();
    let tables: Vec<Vec<Spillable>> = (0..TABLES).map(load_table).collect::<Outcome<_>>()?;

    let next = AtomicUsize::new(0);
    let work = || -> Outcome<()> {
        while let request @ 0..REQUESTS = next.fetch_add(1, Ordering::Relaxed) {
            let (table, above) = (request * 7 % TABLES, 30 * request as i64);
            assert_eq!(revenue(&tables[table], above, &pool)?, revenue_on_the_cpu(table, above));
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..WORKERS).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| "an answer was wrong")?)
    })?;
    println!("all {REQUESTS} answers are right\n{}", store.report()?);
    Ok(())
}

/// One request: the total price of a table's orders whose quantity is above a number.
fn revenue(table: &[Spillable], above: i64, pool: &Pool) -> Outcome<i64> {
    let room = pool.reserve(REQUEST_BYTES, Some(Duration::from_secs(60)))?;
    let shared = ExecContext::for_thread(pool.device())?;
    let ctx = ExecContext::builder(pool.device()).stream(shared.stream()).temp(&room).build()?;
    let mut total = 0;
    for stored in table {
        let batch = stored.get(&ctx, &room)?;
        let kept = compute::filter(&batch, &col("quantity").gt(lit(above)), &ctx, &room)?;
        let sum = compute::sum(kept.column_by_name("price").ok_or("no prices")?, &ctx, &room)?;
        total += sum.to_host(&ctx)?.as_primitive::<Int64Type>().iter().flatten().sum::<i64>();
    }
    Ok(total)
}

/// The quantities and prices of one batch of a table.
fn rows(table: usize, batch: usize) -> impl Iterator<Item = (i64, i64)> {
    let first = (table * BATCHES_IN_A_TABLE + batch) * ROWS;
    (first as i64..).take(ROWS).map(|order| (order * 31 % 1000, order % 9973))
}

fn orders(table: usize, batch: usize) -> Outcome<RecordBatch> {
    let (quantities, prices): (Vec<_>, Vec<_>) = rows(table, batch).unzip();
    let column = |values| Arc::new(Int64Array::from(values)) as ArrayRef;
    Ok(RecordBatch::try_from_iter([("quantity", column(quantities)), ("price", column(prices))])?)
}

fn revenue_on_the_cpu(table: usize, above: i64) -> i64 {
    let all = (0..BATCHES_IN_A_TABLE).flat_map(|batch| rows(table, batch));
    all.filter(|(quantity, _)| *quantity > above).map(|(_, price)| price).sum()
}

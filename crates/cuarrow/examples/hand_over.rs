//! Sends a batch to a second process with no copy: `cargo run -p cuarrow --example hand_over`

use std::error::Error;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, path::Path};

use cuarrow::arrow::array::{AsArray, record_batch};
use cuarrow::arrow::datatypes::Int64Type;
use cuarrow::prelude::*;

fn main() -> Result<(), Box<dyn Error>> {
    env::var_os("CONSUME").map_or_else(produce, |path| consume(path.as_ref()))
}

fn produce() -> Result<(), Box<dyn Error>> {
    let device = Device::detect();
    let (ctx, pool) = (ExecContext::new(&device)?, Pool::new(&device)?);
    let flights = record_batch!(("delay", Int64, [2, 75, 90]), ("to", Utf8, ["IAH", "MIA", "ATL"]))?;
    let flights = DeviceRecordBatch::from_host(&flights, &ctx, &pool)?;
    let late = compute::filter(&flights, &col("delay").gt(lit(60)), &ctx, &pool)?;

    let mut listener = Listener::bind(env::temp_dir().join(format!("flights-{}.sock", process::id())))?;
    listener.set_timeout(Some(Duration::from_secs(60)));
    let mut consumer = Command::new(env::current_exe()?).env("CONSUME", listener.path()).spawn()?;
    let mut sender = listener.accept()?.reply(late.schema(), &ctx, &pool)?;
    assert_eq!(sender.send(&late)?.bytes_copied, 0);
    sender.finish()?;
    assert!(consumer.wait()?.success());
    Ok(())
}

fn consume(path: &Path) -> Result<(), Box<dyn Error>> {
    let receiver = Receiver::connect(path)?;
    let (ctx, mut minutes) = (ExecContext::new(receiver.device())?, 0);
    for batch in receiver {
        // The batch is the producer's memory, which goes back when it is dropped.
        let total = compute::sum(batch?.column_by_name("delay").ok_or("no delays")?, &ctx, ctx.temp())?;
        minutes += total.to_host(&ctx)?.as_primitive::<Int64Type>().value(0);
    }
    assert_eq!(minutes, 165);
    println!("the late flights lost {minutes} minutes");
    Ok(())
}

//! The time to hand 16 Int64 columns to another process: send, receive, drop, and an acknowledgement through shared memory.
//!
//! Each batch is freshly allocated, written and synchronised before the clock starts, as in `peers/`. The figures are
//! quantiles of single hand-overs.

mod common;
mod round_trip;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use cuarrow::prelude::*;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use self::common::{device, report};
use self::round_trip::*;

const ROWS: [usize; 2] = [8192, 8 << 20];
/// Each round times every case in turn, so that all meet the same cores and the same noise.
const ROUNDS: usize = 10;

fn main() -> Result<()> {
    if let Some(path) = std::env::args().skip_while(|argument| argument != "--consumer").nth(1) {
        return consume(shared_count(path.as_ref())?);
    }
    let device = device()?;
    ["default", "no-spin"].into_iter().try_for_each(|mode| produce(&device, mode))
}

fn produce(device: &Device, mode: &str) -> Result<()> {
    let ((channel, input), (orders, output)) = (UnixStream::pair()?, UnixStream::pair()?);
    let file = tempfile::NamedTempFile::new()?;
    let (dropped, mut sent) = (shared_count(file.path())?, 0);
    let mut consumer = Command::new(std::env::current_exe()?)
        .args([mode, "--consumer"])
        .arg(file.path())
        .stdin(OwnedFd::from(input))
        .stdout(OwnedFd::from(output))
        .spawn()?;
    let (ctx, pool) = (ExecContext::new(device)?, Pool::new(device)?);
    let schema = schema();
    let mut sender = Request::from_socket(channel, None)?.reply(schema.clone(), &ctx, &pool)?;

    let fresh = |rows| fresh_batch(&schema, rows, &ctx, &pool);
    let echo = || echo(&orders);
    let mut hand_over = |rows, count: u8| -> Result<Vec<f64>> {
        (&orders).write_all(&[count])?;
        let one = |_| {
            let batch = fresh(rows)?;
            sent += 1;
            time(|| {
                assert_eq!(sender.send(&batch)?.bytes_copied, 0);
                await_count(dropped, sent)
            })
        };
        (0..count).map(one).collect()
    };

    echo()?;
    let mut cold = Vec::new();
    for rows in ROWS {
        while pool.trim().map(|_| pool.report().reserved_bytes > 0)? {}
        cold.extend(hand_over(rows, 1)?);
    }
    // A gibibyte takes the host a third of a second to write.
    let counts = [200, if device.cuda_ordinal().is_some() { 200 } else { 2 }];
    let (mut bare, mut warm, mut rested) = (vec![], [vec![], vec![]], [vec![], vec![]]);
    for _ in 0..ROUNDS {
        for (size, (rows, count)) in ROWS.into_iter().zip(counts).enumerate() {
            warm[size].extend(hand_over(rows, count)?);
            for _ in 0..count {
                // The other process sleeps while a batch is written, and a core that has slept wakes slowly.
                rested[size].push(fresh(rows).and_then(|_batch| echo())?);
            }
            bare.extend((0..200).map(|_| echo()).collect::<Result<Vec<_>>>()?);
        }
    }
    drop((sender, orders));
    assert!(consumer.wait()?.success());

    for (size, case) in ["1 MiB", "1 GiB"].into_iter().enumerate() {
        let row = |who, micros| report("handover", case, who, micros, "µs");
        if mode == "no-spin" {
            row("cuarrow, with `ReceiverBuilder::spin` at zero", quantile(&warm[size], 0.5));
            continue;
        }
        row("cuarrow", quantile(&warm[size], 0.5));
        row("cuarrow, 99th percentile", quantile(&warm[size], 0.99));
        row("cuarrow, first hand-over", cold[size]);
        row("a bare socket's round trip, back to back", quantile(&bare, 0.5));
        row("a bare socket's round trip, after a batch is written", quantile(&rested[size], 0.5));
    }
    Ok(())
}

/// The count of batches that the consumer has dropped, in a file that both processes map.
fn shared_count(path: &Path) -> Result<&'static AtomicU64> {
    let file = File::options().read(true).write(true).open(path)?;
    file.set_len(8)?;
    // SAFETY: the mapping is new, aligned and never unmapped, and both processes use it only as this atomic.
    Ok(unsafe {
        &*mmap(ptr::null_mut(), 8, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)?.cast()
    })
}

fn await_count(count: &AtomicU64, expected: u64) -> Result<()> {
    let start = Instant::now();
    while count.load(Ordering::Acquire) != expected {
        hint::spin_loop();
        if start.elapsed() > Duration::from_secs(30) {
            return Err("the consumer does not answer".into());
        }
    }
    Ok(())
}

/// Each byte from the producer is [`ECHO`], or a number of batches to receive.
fn consume(dropped: &AtomicU64) -> Result<()> {
    let mut orders = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut options = Receiver::builder();
    if std::env::args().any(|argument| argument == "no-spin") {
        options = options.spin(Duration::ZERO);
    }
    let mut receiver = options.over(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let mut order = [0];
    while orders.read(&mut order)? == 1 {
        if order == [ECHO] {
            orders.write_all(b"k")?;
        }
        for batch in receiver.by_ref().take(order[0].into()) {
            assert_eq!(batch?.num_columns(), COLUMNS);
            dropped.fetch_add(1, Ordering::Release);
        }
    }
    Ok(())
}

//! Reading from a table server in another process: the time from opening a ticket to its first batch, and the CPU time that
//! idle readers take.

mod common;
mod round_trip;

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use cuarrow::prelude::*;

use self::common::{device, report};
use self::round_trip::*;

/// Of 16 columns of 64 KiB. They are more than a window, so a reader that takes none leaves the server waiting.
const BATCHES: usize = 40;
const IDLE_READERS: usize = 1000;
const IDLE_TIME: Duration = Duration::from_secs(2);

fn main() -> Result<()> {
    let (device, folder) = (device()?, tempfile::tempdir()?);
    if let Some(path) = std::env::args().skip_while(|argument| argument != "--server").nth(1) {
        return serve(&device, &path);
    }
    let (path, (echoes, output)) = (folder.path().join("tables"), UnixStream::pair()?);
    let mut server = Command::new(std::env::current_exe()?)
        .arg("--server")
        .arg(&path)
        .stdin(OwnedFd::from(output))
        .spawn()?;
    echo(&echoes)?;
    let ticket = Client::new(&path).list()?.swap_remove(0).ticket;
    let open = || -> Result<f64> {
        let mut kept = None;
        time(|| {
            let mut receiver = ticket.open()?;
            let batch = receiver.recv()?.ok_or("no batch")?;
            kept = Some((receiver, batch));
            Ok(())
        })
    };
    let after_a_pause = |work: &dyn Fn() -> Result<f64>| {
        thread::sleep(Duration::from_millis(2));
        work()
    };

    open()?;
    let mut samples = [const { Vec::new() }; 4];
    for _ in 0..10 {
        let cases: [(usize, &dyn Fn() -> Result<f64>); 4] = [
            (200, &open),
            (200, &|| echo(&echoes)),
            (20, &|| after_a_pause(&open)),
            (20, &|| after_a_pause(&|| echo(&echoes))),
        ];
        for (samples, (count, case)) in samples.iter_mut().zip(cases) {
            samples.extend((0..count).map(|_| case()).collect::<Result<Vec<_>>>()?);
        }
    }
    let [opened, bare, rested, bare_rested] = samples.map(|samples| quantile(&samples, 0.5));
    for (case, ours, socket) in
        [("one read after another", opened, bare), ("after a pause of 2 ms", rested, bare_rested)]
    {
        report("tickets", case, "cuarrow", ours, "µs");
        report("tickets", case, "a bare socket's round trip", socket, "µs");
    }

    let readers = (0..IDLE_READERS).map(|_| ticket.open()).collect::<cuarrow::Result<Vec<_>>>()?;
    thread::sleep(IDLE_TIME / 4);
    let both = || -> Result<f64> { Ok(cpu_seconds(server.id())? + cpu_seconds(std::process::id())?) };
    let before = both()?;
    thread::sleep(IDLE_TIME);
    let share = 100.0 * (both()? - before) / IDLE_TIME.as_secs_f64();
    report("idle readers", "1,000 idle readers and their server", "cuarrow", share, "% of a core");
    drop((readers, echoes));
    assert!(server.wait()?.success());
    Ok(())
}

fn serve(device: &Device, path: &str) -> Result<()> {
    let (ctx, pool, schema) = (ExecContext::new(device)?, Pool::new(device)?, schema());
    let batches =
        (0..BATCHES).map(|_| fresh_batch(&schema, 8192, &ctx, &pool)).collect::<Result<Vec<_>>>()?;
    let _server = Server::builder().table("t", schema, batches).bind(path, &ctx, &pool)?;
    let mut echoes = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    while echoes.read(&mut [0])? == 1 {
        echoes.write_all(&[ECHO])?;
    }
    Ok(())
}

/// The time that a process's present threads have run for.
fn cpu_seconds(process: u32) -> Result<f64> {
    let of_thread = |thread: io::Result<fs::DirEntry>| -> Result<f64> {
        let figures = fs::read_to_string(thread?.path().join("schedstat"))?;
        Ok(figures.split(' ').next().unwrap_or_default().parse::<f64>()? / 1e9)
    };
    fs::read_dir(format!("/proc/{process}/task"))?.map(of_thread).sum()
}

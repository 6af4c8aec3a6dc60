//! The host device under a real memory limit. `CUARROW_TEST_CGROUP` names a cgroup in which these tests may
//! make their own.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, process, thread};

use crate::support::*;

device_tests![
    a_share_of_the_host_is_a_share_of_the_limit: host,
    running_out_is_an_error_and_not_a_kill: host,
    threads_do_not_take_the_same_room: host,
    cached_files_leave_room_and_the_programs_own_memory_does_not: host,
];

type Make = fn(&Device) -> Resource;

const LIMIT: usize = 512 * MIB;

/// A new cgroup with a limit, which is removed on drop.
struct Container(PathBuf);

impl Container {
    fn new() -> Self {
        let parent = PathBuf::from(env::var_os("CUARROW_TEST_CGROUP").unwrap());
        let container = Self(parent.join(format!("cuarrow-test-{}", process::id())));
        fs::create_dir(&container.0).unwrap();
        let files = ["memory.max", "memory.limit_in_bytes"].map(|name| container.0.join(name));
        let limit = files.iter().find(|file| file.exists()).expect("the cgroup has the memory controller");
        fs::write(limit, LIMIT.to_string()).unwrap();
        container
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        _ = fs::remove_dir(&self.0);
    }
}

/// Runs a body in a process that starts under the limit. A first process enters the cgroup, and starts that
/// one.
macro_rules! in_a_container {
    ($device:expr, $variables:expr, $body:expr) => {{
        let container = Container::new();
        let mut outer = Peer::spawn_with($device, $variables, |device, control| {
            fs::write(Path::new(&control.hear()).join("cgroup.procs"), process::id().to_string()).unwrap();
            Peer::spawn(device, $body).join();
        });
        outer.say(container.0.display());
        outer.join();
    }};
}

/// Takes blocks until one is refused, and only then writes to them. Returns the blocks and the refusal.
fn fill_up(len: usize, out: &Resource) -> (Vec<BufferMut>, Error) {
    let (ctx, mut blocks) = (ExecContext::new(out.device()).unwrap(), Vec::new());
    let refusal = loop {
        match untouched(len, &ctx, out) {
            Ok(block) => blocks.push(block),
            Err(error) => break error,
        }
        assert!(blocks.len() * len <= LIMIT, "{out:?} gave more than the limit");
    };
    blocks.iter_mut().for_each(|block| block.fill(1, &ctx).unwrap());
    ctx.synchronize().unwrap();
    (blocks, refusal)
}

fn a_share_of_the_host_is_a_share_of_the_limit(device: &Device) {
    in_a_container!(device, &[("CUARROW_MEMORY_LIMIT", "50%")], |device, _| {
        assert_eq!(device.total_memory(), LIMIT);
        assert!(device.free_memory().unwrap() < LIMIT);
        assert_eq!(Defaults::resource_of(device).unwrap().report().unwrap().limit_bytes, Some(LIMIT / 2));
    });
}

fn running_out_is_an_error_and_not_a_kill(device: &Device) {
    in_a_container!(device, &[], |device, _| {
        let makers: [(usize, Make); 4] = [
            (8 * MIB, |device| Pool::new(device).unwrap().into()),
            (40 * MIB, |device| Direct::new(device).into()),
            (40 * MIB, |device| PinnedPool::new(device).into()),
            // This is last, because the system allocator may keep small blocks after they are freed.
            (16 * KIB, |device| Direct::new(device).into()),
        ];
        for (len, make) in makers {
            let (blocks, refusal) = fill_up(len, &make(device));
            assert!(blocks.len() * len >= LIMIT * 3 / 4, "only {} blocks fitted: {refusal}", blocks.len());
            assert_fails::<()>(
                Err(refusal),
                ErrorKind::OutOfMemory,
                "the container's memory limit of 512 MiB",
            );
        }
    });
}

fn threads_do_not_take_the_same_room(device: &Device) {
    in_a_container!(device, &[], |device, _| {
        let fill = || fill_up(100 * MIB, &Direct::new(device)).0;
        let blocks =
            thread::scope(|scope| [(); 8].map(|()| scope.spawn(fill)).map(|thread| thread.join().unwrap()));
        assert_eq!(blocks.iter().map(Vec::len).sum::<usize>(), 4);
    });
}

fn cached_files_leave_room_and_the_programs_own_memory_does_not(device: &Device) {
    in_a_container!(device, &[], |device, _| {
        // The temporary folder may be in memory, and its files could then not be dropped.
        let mut file = tempfile::tempfile_in(env::current_exe().unwrap().parent().unwrap()).unwrap();
        (0..400).for_each(|_| file.write_all(&vec![1; MIB]).unwrap());
        file.sync_all().unwrap();
        let mebibytes_that_fit = || fill_up(MIB, &Pool::new(device).unwrap()).0.len();
        assert!(mebibytes_that_fit() >= 384);
        let own = std::hint::black_box(vec![1_u8; 256 * MIB]);
        assert!((128..256).contains(&mebibytes_that_fit()));
        drop(own);
    });
}

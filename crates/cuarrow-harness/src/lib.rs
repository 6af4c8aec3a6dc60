//! The runner of cuarrow's own tests. Each runs once on each device, as `host::NAME` and `cuda::NAME`.
//!
//! With no GPU the CUDA tests show as ignored, unless `CUARROW_REQUIRE_GPU` is set: then they fail. Tests
//! in a module named `slow` need gigabytes, and are ignored unless `CUARROW_SLOW_TESTS` is set. Those in
//! one named `gold` read Arrow's integration files, and are ignored unless `ARROW_TEST_DATA` is. Those in
//! one named `nvrtc` compile kernels, and are ignored unless `CUARROW_NVRTC_TESTS` is. Those in one named
//! `arrow_cpp` run the program that `CUARROW_ARROW_PEER` names, and are ignored without it. Those in one named
//! `root` start processes of other users, and are ignored for anyone else. Those in one named `container`
//! make cgroups inside the one that `CUARROW_TEST_CGROUP` names, and are ignored without it.

mod peer;

use std::process::{self, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use cuarrow_memory::{Device, ErrorKind, Result};
use libtest_mimic::{Arguments, Trial};
pub use peer::{Control, Peer};

/// A test that takes longer has hung, and ends the run.
const TEST_TIMEOUT: Duration = Duration::from_secs(300);

/// A test function, and the devices that it applies to.
#[derive(Debug)]
pub struct Test {
    /// Its path, from the crate's name on.
    pub path: &'static str,
    /// Its body.
    pub run: fn(&Device),
    /// `host`, `cuda` or both.
    pub devices: &'static [&'static str],
}

/// Defines a module's `tests()`. A name followed by `: host` or `: cuda` runs on that device alone.
#[macro_export]
macro_rules! device_tests {
    (@devices) => { &["host", "cuda"] };
    (@devices $device:ident) => { &[stringify!($device)] };
    ($($name:ident $(: $device:ident)?),* $(,)?) => {
        pub fn tests() -> Vec<$crate::Test> {
            vec![$($crate::Test {
                path: concat!(module_path!(), "::", stringify!($name)),
                run: $name,
                devices: $crate::device_tests!(@devices $($device)?),
            }),*]
        }
    };
}

/// The `main` of a test binary.
pub fn main(modules: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    if peer::run_if_peer() {
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    // Tests stall streams, count descriptors and fork.
    arguments.test_threads = Some(1);
    let no_gpu = env::var_os("CUARROW_REQUIRE_GPU").is_none() && Device::cuda(0).is_err();
    let lacks_requirement = |name: &str| {
        let needs = [
            ("slow::", "CUARROW_SLOW_TESTS"),
            ("gold::", "ARROW_TEST_DATA"),
            ("arrow_cpp::", "CUARROW_ARROW_PEER"),
            ("container::", "CUARROW_TEST_CGROUP"),
            ("nvrtc::", "CUARROW_NVRTC_TESTS"),
        ];
        name.starts_with("root::") && !rustix::process::geteuid().is_root()
            || needs
                .iter()
                .any(|(module, variable)| name.starts_with(module) && env::var_os(variable).is_none())
    };
    let trials = modules.into_iter().flatten().flat_map(|Test { path, run, devices }| {
        let name = path.split_once("::").map_or(path, |(_, name)| name);
        devices.iter().map(move |&kind| {
            let trial = Trial::test(format!("{kind}::{name}"), move || {
                let _watchdog = watchdog(path);
                run(&if kind == "cuda" { Device::cuda(0)? } else { Device::host() });
                Ok(())
            });
            trial.with_ignored_flag(kind == "cuda" && no_gpu || lacks_requirement(name))
        })
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn watchdog(test: &'static str) -> mpsc::Sender<()> {
    let (running, finished) = mpsc::channel();
    thread::spawn(move || {
        if finished.recv_timeout(TEST_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            eprintln!("{test} has hung");
            process::abort();
        }
    });
    running
}

/// Waits for something that another thread or process brings about, and fails after twenty seconds.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came true that {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that a call failed with this kind of error, and with `words` in its message.
#[track_caller]
pub fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("expected {kind:?} with {words:?}, but the call succeeded") };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
}

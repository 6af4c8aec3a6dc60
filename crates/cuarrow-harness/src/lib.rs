//! The runner of cuarrow's own tests. Each runs once on each device, as `host::NAME` and `cuda::NAME`.
//!
//! With no GPU, the CUDA tests show as ignored. If `CUARROW_REQUIRE_GPU` is set, they fail instead.
//!
//! The tests in some modules are ignored unless their requirement is met:
//!
//! | module | what its tests do | requirement |
//! | --- | --- | --- |
//! | `slow` | Use gigabytes of memory. | `CUARROW_SLOW_TESTS` is set. |
//! | `gold` | Read Arrow's integration files. | `ARROW_TEST_DATA` names their folder. |
//! | `nvrtc` | Compile kernels. | `CUARROW_NVRTC_TESTS` is set. |
//! | `arrow_cpp` | Run a program that uses Arrow C++. | `CUARROW_ARROW_PEER` names the program. |
//! | `container` | Create cgroups. | `CUARROW_TEST_CGROUP` names their parent cgroup. |
//! | `root` | Start processes of other users. | The user is root. |

mod peer;

use std::process::{self, ExitCode};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use cuarrow_memory::{Device, ErrorKind, Result};
use libtest_mimic::{Arguments, Trial};
pub use peer::{Control, Peer};

/// A test that takes longer than this is taken to have hung, and aborts the run.
const TEST_TIMEOUT: Duration = Duration::from_secs(300);

/// A test function, and the devices that it applies to.
#[derive(Debug)]
pub struct Test {
    /// The function's path, starting with the crate's name.
    pub path: &'static str,
    /// The function, which is called once for each device.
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

/// The `main` of a test binary. Pass it the `tests()` of each module. It takes libtest's command-line
/// options.
pub fn main(modules: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    if peer::run_if_peer() {
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    // Tests run one at a time, because they stall streams, count descriptors and fork.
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

/// Aborts the process unless the result is dropped within [`TEST_TIMEOUT`].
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

/// Polls `holds` until it returns true, for a change that another thread or process makes. After twenty
/// seconds it panics with `what`, which describes the condition.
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

//! Running part of a test in a process of its own.

use std::io::{self, BufRead, BufReader, Write};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, mem};

use cuarrow_memory::Device;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

/// Tells a new process that it is a peer. Its value is the body's distance from [`anchor_address`], and the
/// device.
const PEER_VARIABLE: &str = "CUARROW_TEST_PEER";

type Body = fn(&Device, &mut Control);

/// The address of a fixed function. Any function's distance from it is the same in every process that runs
/// this executable, even with address randomisation.
fn anchor_address() -> usize {
    run_if_peer as fn() -> bool as usize
}

/// If this process was started as a peer, runs its body and returns true.
pub(super) fn run_if_peer() -> bool {
    let Ok(value) = env::var(PEER_VARIABLE) else { return false };
    let (distance, device) = value.split_once(' ').expect("a distance and a device");
    // SAFETY: `Peer::spawn`, in this same executable, measured the distance to a function of this type.
    let body = unsafe {
        mem::transmute::<usize, Body>(anchor_address().wrapping_add(distance.parse().expect("a distance")))
    };
    let socket = io::stdin().as_fd().try_clone_to_owned().expect("the control socket");
    body(&device.parse().expect("the device"), &mut Control::new(socket.into()));
    true
}

/// A connection that carries lines of text between a test and its peer, to keep them in step. A read panics
/// after 60 seconds.
#[derive(Debug)]
pub struct Control(BufReader<UnixStream>);

impl Control {
    fn new(socket: UnixStream) -> Self {
        socket.set_read_timeout(Some(Duration::from_secs(60))).expect("a timeout");
        Self(BufReader::new(socket))
    }

    /// Sends a line.
    #[track_caller]
    pub fn say(&mut self, line: impl std::fmt::Display) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).expect("the other process is there");
    }

    /// Waits for a line, and returns it without the newline. Panics if the other process has ended.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        let mut line = String::new();
        // Stopping and resuming a process interrupts a read that has a timeout; `read_line` tries again.
        self.0.read_line(&mut line).expect("a line from the other process");
        assert_eq!(line.pop(), Some('\n'), "the other process has ended");
        line
    }

    /// Waits for a line, and panics unless it is `line`.
    #[track_caller]
    pub fn expect(&mut self, line: &str) {
        assert_eq!(self.hear(), line);
    }
}

/// A child process that runs part of a test. It is killed on drop, and dereferences to its [`Control`].
#[derive(Debug)]
pub struct Peer {
    child: Child,
    control: Control,
}

impl Peer {
    /// Runs `body`, which captures nothing, in a new process.
    pub fn spawn(device: &Device, body: Body) -> Self {
        Self::spawn_with(device, &[], body)
    }

    /// As [`Self::spawn`], with more environment variables.
    pub fn spawn_with(device: &Device, variables: &[(&str, &str)], body: Body) -> Self {
        let (ours, theirs) = UnixStream::pair().expect("a socket pair");
        let child = Command::new(env::current_exe().expect("the test binary"))
            .env(PEER_VARIABLE, format!("{} {device}", (body as usize).wrapping_sub(anchor_address())))
            .envs(variables.iter().copied())
            .stdin(OwnedFd::from(theirs))
            .spawn();
        Self { child: child.expect("a new process"), control: Control::new(ours) }
    }

    /// Waits for the process to exit, and checks that it succeeded.
    #[track_caller]
    pub fn join(mut self) {
        let status = self.child.wait().expect("the peer's status");
        assert!(status.success(), "the peer ended with {status}");
    }

    /// Sends `SIGKILL`, and waits for the process to die.
    pub fn kill(self) {}

    /// Whether the process has yet to exit.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("the peer's status").is_none()
    }

    /// Sends `SIGSTOP`, and waits for the process to stop.
    pub fn stop(&self) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, Signal::STOP).expect("the peer is there");
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED).expect("the peer stops");
    }

    /// Sends `SIGCONT`.
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).expect("the peer is there");
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Deref for Peer {
    type Target = Control;

    fn deref(&self) -> &Control {
        &self.control
    }
}

impl DerefMut for Peer {
    fn deref_mut(&mut self) -> &mut Control {
        &mut self.control
    }
}

//! Starting the command again, as `demo` and `doctor` do to have a process to share memory with.

use std::ffi::OsString;
use std::process::{Command, Output, Stdio};
use std::sync::OnceLock;
use std::{env, io};

use cuarrow::memory::Device;
use cuarrow::{Error, ErrorKind};

/// The command line that starts the command. It is empty if the running executable is the command.
static LAUNCHER: OnceLock<Vec<OsString>> = OnceLock::new();

pub fn set_launcher(launcher: Vec<OsString>) {
    LAUNCHER.get_or_init(|| launcher);
}

/// Prepares to run a subcommand on `device` in a new process, whose standard error is captured.
pub fn command(subcommand: &str, device: &Device) -> io::Result<Command> {
    let mut command = match LAUNCHER.get().and_then(|words| words.split_first()) {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            command
        }
        None => Command::new(env::current_exe()?),
    };
    command.args([subcommand, "--device", &device.to_string()]).stderr(Stdio::piped());
    Ok(command)
}

/// The error for a process that has failed, with the message that it printed.
pub fn failure(kind: ErrorKind, output: &Output) -> Error {
    let printed = String::from_utf8_lossy(&output.stderr);
    let message = printed.trim().trim_start_matches("cuarrow: ");
    Error::new(kind, format!("the second process failed ({}): {message}", output.status))
}

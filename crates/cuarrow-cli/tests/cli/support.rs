use std::env;
use std::process::Command;

pub use cuarrow::memory::Device;
pub use cuarrow_harness::device_tests;

/// The command, in a folder that has none of the project's files. A bundle says where it has put it.
pub fn cuarrow(device: &Device) -> Command {
    let mut command =
        Command::new(env::var_os("CUARROW_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_cuarrow").into()));
    command.current_dir("/").env("CUARROW_DEVICE", device.to_string());
    command
}

#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json_of(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&output_of(command.arg("--json"))).unwrap()
}

#[track_caller]
pub fn assert_fails_in_one_line(command: &mut Command, words: &str) {
    let output = command.output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && output.stdout.is_empty(), "{output:?}");
    assert!(complaint.lines().count() == 1 && complaint.contains(words), "{complaint}");
}

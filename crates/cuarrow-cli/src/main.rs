//! The `cuarrow` command, as a program of its own.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    cuarrow_cli::main(env::args_os().skip(1), None).into()
}

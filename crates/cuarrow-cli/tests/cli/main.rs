//! Tests of the `cuarrow` command, run as users run it.

mod demo;
mod replay;
mod support;
mod tables;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([demo::tests(), replay::tests(), tables::tests()])
}

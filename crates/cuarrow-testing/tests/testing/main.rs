//! Tests of the checks themselves: each must pass what is right and catch what is wrong.

mod conformance;
mod contract;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([contract::tests(), conformance::tests()])
}

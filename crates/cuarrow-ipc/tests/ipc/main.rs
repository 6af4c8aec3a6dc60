//! Tests of `cuarrow-ipc` through its public API, on each device, between real processes.

mod arrow_cpp;
#[cfg(feature = "tokio")]
mod asynchronous;
mod connections;
mod deaths;
mod forks;
mod handles;
mod leases;
mod links;
mod options;
mod reads;
mod rings;
mod root;
mod slow;
mod soak;
mod spilling;
mod streams;
mod support;
mod tables;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([
        streams::tests(),
        leases::tests(),
        options::tests(),
        forks::tests(),
        root::tests(),
        tables::tests(),
        reads::tests(),
        spilling::tests(),
        links::tests(),
        rings::tests(),
        #[cfg(feature = "tokio")]
        asynchronous::tests(),
        soak::tests(),
        slow::tests(),
        handles::tests(),
        arrow_cpp::tests(),
        deaths::tests(),
        connections::tests(),
    ])
}

//! Tests of `cuarrow-memory` through its public API, on each device.

mod adaptors;
mod arenas;
mod buffers;
mod captures;
mod conformance;
mod defaults;
mod devices;
mod pool;
mod resources;
mod slow;
mod streams;
mod support;

fn main() -> std::process::ExitCode {
    cuarrow_testing::harness::main([
        devices::tests(),
        streams::tests(),
        captures::tests(),
        buffers::tests(),
        pool::tests(),
        slow::tests(),
        resources::tests(),
        arenas::tests(),
        adaptors::tests(),
        conformance::tests(),
        defaults::tests(),
    ])
}

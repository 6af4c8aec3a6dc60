//! Tests of `cuarrow-memory` through its public API, on each device.

mod adaptors;
mod arenas;
mod buffers;
mod captures;
mod conformance;
mod container;
mod defaults;
mod devices;
mod idle;
mod pool;
mod reservations;
mod resources;
mod slow;
mod stream_heaps;
mod streams;
mod support;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([
        devices::tests(),
        streams::tests(),
        captures::tests(),
        buffers::tests(),
        pool::tests(),
        stream_heaps::tests(),
        reservations::tests(),
        idle::tests(),
        slow::tests(),
        resources::tests(),
        arenas::tests(),
        adaptors::tests(),
        conformance::tests(),
        defaults::tests(),
        container::tests(),
    ])
}

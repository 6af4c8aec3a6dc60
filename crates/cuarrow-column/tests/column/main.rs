//! Tests of `cuarrow-column` through its public API, on each device, against arrow-rs.

mod bad_bytes;
mod chunks;
mod ffi;
mod format;
mod gold;
mod heap;
mod malformed;
mod nbytes;
mod placement;
mod round_trip;
mod spill;
mod spill_files;
mod support;

fn main() -> std::process::ExitCode {
    cuarrow_harness::main([
        round_trip::tests(),
        chunks::tests(),
        placement::tests(),
        nbytes::tests(),
        malformed::tests(),
        ffi::tests(),
        format::tests(),
        bad_bytes::tests(),
        spill::tests(),
        spill_files::tests(),
        gold::tests(),
    ])
}

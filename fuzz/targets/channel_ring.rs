//! Reads a ring of arbitrary bytes, and gives its frames to a channel's receiver and sender.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    cuarrow_ipc::fuzzing::replay_ring(bytes).unwrap();
});

//! A peer's ring, to its reader and on to a receiver and a sender.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    cuarrow_ipc::fuzzing::replay_ring(bytes).unwrap();
});

//! Gives arbitrary frames to a channel's receiver and sender.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    cuarrow_ipc::fuzzing::replay_frames(bytes).unwrap();
});

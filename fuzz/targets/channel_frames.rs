//! A channel's frames, to a receiver and to a sender.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    cuarrow_ipc::fuzzing::replay_frames(bytes).unwrap();
});

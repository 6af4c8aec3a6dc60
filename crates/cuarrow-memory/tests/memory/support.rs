//! What the tests of this crate share.

use std::alloc::Layout;

pub use cuarrow_base::{GIB, KIB, MIB};
pub use cuarrow_harness::{Peer, assert_fails, device_tests, eventually};
pub use cuarrow_memory::*;
pub use cuarrow_testing::Stall;

/// Contexts on streams of their own. Staging is warmed, since pinning memory may wait for a stalled stream.
pub fn contexts<const N: usize>(device: &Device) -> [ExecContext; N] {
    let contexts = [(); N].map(|()| ExecContext::new(device).unwrap());
    for ctx in &contexts {
        assert_holds(&filled(1, KIB, ctx, ctx.temp()), 1, ctx);
    }
    contexts
}

pub fn limited(device: &Device, limit: usize) -> Pool {
    Pool::builder(device).limit(limit).build().unwrap()
}

pub fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, 1).unwrap()
}

/// Memory that is never touched, so that gigabytes cost the host nothing.
pub fn untouched(len: usize, ctx: &ExecContext, out: &Resource) -> Result<BufferMut> {
    // SAFETY: callers write it before they read it, or never read it.
    unsafe { BufferMut::uninit(len, ctx, out) }
}

pub fn filled(byte: u8, len: usize, ctx: &ExecContext, out: &Resource) -> Buffer {
    let mut buffer = untouched(len, ctx, out).unwrap();
    buffer.fill(byte, ctx).unwrap();
    buffer.freeze()
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer, byte: u8, ctx: &ExecContext) {
    let bytes = buffer.to_host(ctx).unwrap();
    assert!(
        bytes == vec![byte; buffer.len()],
        "found {:?} among the {byte}s",
        bytes.iter().find(|&&b| b != byte)
    );
}

/// Checks that the stream is being held up, and is not merely slow.
#[track_caller]
pub fn assert_blocked(ctx: &ExecContext) {
    let event = ctx.stream().record().unwrap();
    std::thread::sleep(std::time::Duration::from_millis(30));
    assert!(!event.is_complete().unwrap(), "the stream did not wait");
}

//! Small numbers for the live streams, so that a resource can keep its state for each stream in an array.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How many streams can have a number at once.
pub(crate) const MAX_NUMBERED_STREAMS: usize = 256;

/// One bit for each number in use.
static IN_USE: [AtomicU64; MAX_NUMBERED_STREAMS / 64] = [const { AtomicU64::new(0) }; _];

/// A number below [`MAX_NUMBERED_STREAMS`], which is free again once this is dropped.
pub(super) struct StreamNumber(pub(super) usize);

impl StreamNumber {
    /// Takes the lowest free number, or returns `None` if all are in use.
    pub(super) fn take() -> Option<Self> {
        IN_USE.iter().enumerate().find_map(|(word, bits)| {
            let set_lowest_zero = |bits: u64| Some(bits | bits.checked_add(1)?);
            let before = bits.fetch_update(Relaxed, Relaxed, set_lowest_zero).ok()?;
            Some(Self(64 * word + before.trailing_ones() as usize))
        })
    }
}

impl Drop for StreamNumber {
    fn drop(&mut self) {
        IN_USE[self.0 / 64].fetch_and(!(1 << (self.0 % 64)), Relaxed);
    }
}

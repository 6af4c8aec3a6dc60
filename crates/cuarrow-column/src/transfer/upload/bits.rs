//! Joining the bitmaps of chunks, which may start and end at any bit.

use std::mem::MaybeUninit;

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use cuarrow_memory::transfer::{Generated, Part};

/// Bitmaps that will be uploaded end to end.
#[derive(Debug, Default)]
pub(super) struct JoinedBits {
    /// Each bitmap, with the position of its first bit in the result. The bits between the bitmaps are all set.
    pieces: Vec<(usize, BooleanBuffer)>,
    len: usize,
}

impl JoinedBits {
    pub(super) fn push(&mut self, bits: BooleanBuffer) {
        self.len += bits.len();
        self.pieces.push((self.len - bits.len(), bits));
    }

    pub(super) fn push_set(&mut self, count: usize) {
        self.len += count;
    }

    pub(super) fn as_part(&self) -> Part<'_> {
        match &self.pieces[..] {
            [(_, only)] if only.len() == self.len && only.offset() % 8 == 0 => {
                Part::Bytes(&only.values()[only.offset() / 8..][..self.size()])
            }
            _ => Part::Generated(self),
        }
    }
}

// SAFETY: `write` makes eight bits for each byte of the target, and copies them all.
#[allow(unsafe_code)]
unsafe impl Generated for JoinedBits {
    fn size(&self) -> usize {
        self.len.div_ceil(8)
    }

    fn write(&self, start: usize, target: &mut [MaybeUninit<u8>]) {
        let (start, end) = (8 * start, self.len.min(8 * (start + target.len())));
        let mut joined = BooleanBufferBuilder::new(8 * target.len());
        let first = self.pieces.partition_point(|(at, bits)| at + bits.len() <= start);
        for (at, bits) in self.pieces[first..].iter().take_while(|(at, _)| *at < end) {
            let wanted = start.max(*at) - at..end.min(at + bits.len()) - at;
            joined.append_n(at + wanted.start - start - joined.len(), true);
            joined
                .append_packed_range(bits.offset() + wanted.start..bits.offset() + wanted.end, bits.values());
        }
        joined.append_n(end - start - joined.len(), true);
        joined.append_n(8 * target.len() - joined.len(), false);
        target.iter_mut().zip(joined.as_slice()).for_each(|(slot, &byte)| _ = slot.write(byte));
    }
}

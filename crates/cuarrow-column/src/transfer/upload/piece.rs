//! One chunk's part of a buffer, and the change that is made to it as it is uploaded.

use std::mem::MaybeUninit;
use std::sync::Arc;

use arrow_buffer::Buffer;
use cuarrow_memory::transfer::{Generated, Part};

use crate::transfer::views::{Moves, Views};

#[derive(Debug)]
pub(super) enum Piece {
    Bytes(Buffer),
    /// Integers that are not negative. They have `width` bytes each, and will have `new_width`.
    Integers {
        bytes: Buffer,
        width: usize,
        new_width: usize,
        change: Change,
    },
    Views(Box<(Views, Moves)>),
}

#[derive(Debug)]
pub(super) enum Change {
    /// This number is added to each offset.
    Add(i64),
    /// Each key is replaced by the item at that position. A key that is out of range, as that of a null may be, becomes
    /// zero.
    LookUp(Arc<[usize]>),
}

impl Piece {
    pub(super) fn integers(bytes: Buffer, width: usize, add: i64) -> Self {
        Self::Integers { bytes, width, new_width: width, change: Change::Add(add) }
    }

    pub(super) fn as_part(&self) -> Part<'_> {
        match self {
            Self::Bytes(bytes) => Part::Bytes(bytes),
            Self::Integers { bytes, width, new_width, change: Change::Add(0) } if width == new_width => {
                Part::Bytes(bytes)
            }
            Self::Views(views) if views.1.is_identity && views.0.validity.is_none() => {
                Part::Bytes(&views.0.bytes)
            }
            _ => Part::Generated(self),
        }
    }
}

// SAFETY: `write` fills the whole target, since the target holds whole items and the source has an item for each.
#[allow(unsafe_code)]
unsafe impl Generated for Piece {
    fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Integers { bytes, width, new_width, .. } => bytes.len() / width * new_width,
            Self::Views(views) => views.0.bytes.len(),
        }
    }

    fn write(&self, start: usize, target: &mut [MaybeUninit<u8>]) {
        match self {
            Self::Bytes(bytes) => fill(target, bytes[start..].iter().map(|&byte| [byte])),
            Self::Integers { bytes, width, new_width, change } => {
                let source = &bytes[start / new_width * width..];
                macro_rules! by_widths {
                    ($(($from:literal, $to:literal)),+) => {
                        match (width, new_width) {
                            $(($from, $to) => convert::<$from, $to>(source, target, change),)+
                            _ => unreachable!("integers only get wider"),
                        }
                    };
                }
                by_widths!((1, 1), (1, 2), (1, 4), (1, 8), (2, 2), (2, 4), (2, 8), (4, 4), (4, 8), (8, 8));
            }
            Self::Views(both) => {
                let ((views, moves), rows) = (&**both, start / 16..(start + target.len()) / 16);
                views.write(rows, Some(moves), target.as_chunks_mut().0, |view| {
                    view.to_le_bytes().map(MaybeUninit::new)
                });
            }
        }
    }
}

fn convert<const FROM: usize, const TO: usize>(
    source: &[u8],
    target: &mut [MaybeUninit<u8>],
    change: &Change,
) {
    let source = source.as_chunks::<FROM>().0.iter().map(|item| {
        let mut wide = [0; 8];
        wide[..FROM].copy_from_slice(item);
        u64::from_le_bytes(wide)
    });
    let narrow = |item: u64| std::array::from_fn::<_, TO, _>(|index| item.to_le_bytes()[index]);
    match change {
        &Change::Add(more) => fill(target, source.map(|offset| narrow(offset.wrapping_add_signed(more)))),
        Change::LookUp(keys) => {
            fill(target, source.map(|key| narrow(keys.get(key as usize).map_or(0, |&key| key as u64))));
        }
    }
}

#[inline]
fn fill<const WIDTH: usize>(target: &mut [MaybeUninit<u8>], items: impl Iterator<Item = [u8; WIDTH]>) {
    target
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(items)
        .for_each(|(slot, item)| *slot = item.map(MaybeUninit::new));
}

//! The index of one free list, as a two-level segregated fit (TLSF). Each size class has a *bin*, which is a
//! linked list of free blocks. Two levels of bitmaps say which bins are not empty.

use super::{BlockId, NONE};
use crate::allocation::ALIGNMENT;

/// Each power of two is divided into `1 << STEP_BITS` classes.
const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const ROWS: usize = (usize::BITS - ALIGNMENT.ilog2() - STEP_BITS) as usize + 1;

/// The class that holds blocks of `len` bytes, a multiple of the alignment.
#[inline]
pub(super) fn class_of(len: usize) -> usize {
    let units = len / ALIGNMENT;
    let shift = (units | STEPS).ilog2() - STEP_BITS;
    shift as usize * STEPS + (units >> shift)
}

/// The first class in which every block has at least `len` bytes.
#[inline]
pub(super) fn first_class_that_fits(len: usize) -> usize {
    class_of(len - ALIGNMENT) + 1
}

pub(super) struct Bins {
    /// The block that was freed or split last. It is not in a bin yet, because it is often the next block to
    /// be split or merged, and then never needs to enter one.
    pub(super) newest: BlockId,
    /// One bit for each row (power of two) that has a block.
    rows: u64,
    /// For each row, one bit for each class that has a block.
    steps: [u32; ROWS],
    /// The first block in each class's bin.
    heads: [BlockId; ROWS * STEPS],
}

impl Default for Bins {
    fn default() -> Self {
        Self { newest: NONE, rows: 0, steps: [0; ROWS], heads: [NONE; ROWS * STEPS] }
    }
}

impl Bins {
    pub(super) fn is_empty(&self) -> bool {
        self.rows == 0 && self.newest == NONE
    }

    #[inline]
    pub(super) fn head(&self, class: usize) -> BlockId {
        self.heads[class]
    }

    #[inline]
    pub(super) fn set_head(&mut self, class: usize, id: BlockId) {
        let (row, step) = (class / STEPS, class % STEPS);
        self.heads[class] = id;
        self.steps[row] = self.steps[row] & !(1 << step) | u32::from(id != NONE) << step;
        self.rows = self.rows & !(1 << row) | u64::from(self.steps[row] != 0) << row;
    }

    /// The lowest class, from `class` upwards, that has a block.
    #[inline]
    pub(super) fn first_from(&self, class: usize) -> Option<usize> {
        let (row, step) = (class / STEPS, class % STEPS);
        let here = self.steps.get(row)? >> step;
        if here != 0 {
            return Some(class + here.trailing_zeros() as usize);
        }
        let above = self.rows >> row >> 1;
        let row = row + 1 + above.trailing_zeros() as usize;
        (above != 0).then(|| row * STEPS + self.steps[row].trailing_zeros() as usize)
    }

    /// The highest class that has a block.
    pub(super) fn last(&self) -> Option<usize> {
        let row = self.rows.checked_ilog2()? as usize;
        Some(row * STEPS + self.steps[row].ilog2() as usize)
    }
}

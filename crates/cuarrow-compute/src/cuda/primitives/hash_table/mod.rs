//! The hash table of groups, joins, `distinct` and `encode`.
//!
//! It is an array of slots, which is searched one slot after another. A slot's first word stands for some keys, as
//! [`Encoding`] says, and its other words are the user's. Memory that is all zeros is an empty table.

mod encoding;

use std::hash::{BuildHasher, RandomState};

pub(crate) use self::encoding::{Encoding, KeyFormat};
use super::builtin::source;
use crate::kernel_params;

kernel_params! {
    /// Where the keys of a table are.
    #[derive(Clone, Copy)]
    pub(crate) struct Addressing {
        /// The slots that are searched. The reserved ones follow.
        pub(crate) capacity: usize,
        /// It is random, so that no input is slow every time.
        pub(crate) seed: u64,
        /// A search that has tried this many slots gives up, which means that the table is too full.
        pub(crate) max_probes: u32,
        /// Whether a key's slot is its distance from the least key, so that no keys collide.
        pub(crate) is_direct: bool,
        pub(crate) least: u64,
    }
    /// The reserved slot for keys whose bits are all zero.
    const ZERO_SLOT: usize = 0;
    /// The reserved slot for the null of an only key.
    const NULL_SLOT: usize = 1;
    const RESERVED_SLOTS: usize = 2;
}

/// The C++ of the table. It follows [`Addressing`], the operators of expressions and [`Encoding::constants`].
pub(crate) const SOURCE: &str = source!("encoding.cuh", "search.cuh");

impl Addressing {
    pub(crate) fn hashed(capacity: usize, max_probes: u32) -> Self {
        Self { capacity, seed: RandomState::new().hash_one(()), max_probes, is_direct: false, least: 0 }
    }

    /// For keys whose bits lie between these two.
    pub(crate) fn direct(least: u64, greatest: u64) -> Self {
        Self { is_direct: true, least, ..Self::hashed((greatest - least) as usize + 1, 1) }
    }

    pub(crate) fn slots(&self) -> usize {
        self.capacity + RESERVED_SLOTS
    }
}

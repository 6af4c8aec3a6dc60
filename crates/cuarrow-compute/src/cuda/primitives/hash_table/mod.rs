//! The hash table of groups, joins, `distinct` and `encode`.
//!
//! It is an array of slots, with linear probing. A slot's first word identifies its keys, as [`Encoding`] describes.
//! Its other words belong to the operation that uses the table. Memory that is all zeros is an empty table.

mod encoding;

use std::hash::{BuildHasher, RandomState};

pub(crate) use self::encoding::{Encoding, KeyFormat};
use super::builtin::source;
use crate::kernel_params;

kernel_params! {
    /// How keys are mapped to the slots of a table.
    #[derive(Clone, Copy)]
    pub(crate) struct Addressing {
        /// The number of slots that are probed. The reserved slots follow them.
        pub(crate) capacity: usize,
        /// The seed of the hash. It is random, so that no input is slow every time.
        pub(crate) seed: u64,
        /// A search gives up after trying this many slots, which means that the table is too full.
        pub(crate) max_probes: u32,
        /// Whether a key's slot is its distance from the `least` key, rather than its hash. No keys collide then.
        pub(crate) is_direct: bool,
        pub(crate) least: u64,
    }
    /// The reserved slot for keys whose bits are all zero.
    const ZERO_SLOT: usize = 0;
    /// The reserved slot for a null key, if there is only one key column.
    const NULL_SLOT: usize = 1;
    const RESERVED_SLOTS: usize = 2;
}

/// The C++ of the table. It must come after [`Addressing`], operators.cuh and [`Encoding::constants`].
pub(crate) const SOURCE: &str = source!("encoding.cuh", "search.cuh");

impl Addressing {
    pub(crate) fn hashed(capacity: usize, max_probes: u32) -> Self {
        Self { capacity, seed: RandomState::new().hash_one(()), max_probes, is_direct: false, least: 0 }
    }

    /// A direct table for keys whose bits lie from `least` to `greatest`.
    pub(crate) fn direct(least: u64, greatest: u64) -> Self {
        Self { is_direct: true, least, ..Self::hashed((greatest - least) as usize + 1, 1) }
    }

    pub(crate) fn slots(&self) -> usize {
        self.capacity + RESERVED_SLOTS
    }
}

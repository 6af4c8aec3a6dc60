//! Giving several arrays one dictionary. This crate launches no kernel, so the values go through the host.

mod merge;
mod unified;

pub use merge::{Merged, key_capacity, merge};
pub use unified::{SharedDictionary, Unified, concat_dictionaries, concat_on_host};

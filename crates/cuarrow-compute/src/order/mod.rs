//! Putting rows in order: of their keys, or of their keys' hashes.

pub(crate) mod key;
mod packing;
mod partition;
mod radix;
pub(crate) mod ranks;
pub(crate) mod sort;

use cuarrow_memory::Result;
pub use partition::hash_partition;
pub use sort::sort_indices;

use crate::columns::{Columns, Shape, each, invalid, unsupported};

/// Row numbers are `u32`, as in arrow-rs.
fn check_keys(keys: &impl Columns) -> Result<()> {
    if keys.arrays().is_empty() {
        return Err(invalid("there must be at least one key"));
    }
    if u32::try_from(keys.rows()).is_err() {
        return Err(unsupported("sorting and partitioning take fewer than 2^32 rows"));
    }
    each(keys, |key| key::Order::of(key.data_type())).map(drop)
}

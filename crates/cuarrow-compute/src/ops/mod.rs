//! The public operations. Each checks its arguments, and then chooses a device once, through [`on_device`].

mod aggregate;
mod concat;
mod count;
mod distinct;
mod evaluate;
mod export;
mod extreme;
mod join;
pub(crate) mod keys;
mod pandas;
mod partition;
mod scan;
mod select;
mod sort;
mod sum;
mod validate;
mod validity;

pub use self::aggregate::{Aggregator, aggregate, aggregate_kernels};
pub use self::concat::concat;
pub use self::count::{count, null_count, physical_null_count};
pub use self::distinct::{distinct, encode};
pub use self::evaluate::{evaluate, expression_kernels, select, with_columns};
pub use self::export::{export_stream, validate_for_export};
pub use self::extreme::{max, min};
pub use self::join::{JoinOptions, JoinTable, JoinType, join};
pub use self::partition::hash_partition;
pub use self::scan::{cumulative_sum, offsets};
pub use self::select::{Predicate, compact, compact_sharing_dictionaries, filter, take};
pub use self::sort::{sort, sort_indices, top_k};
pub use self::sum::{sum, sum_checked};
pub use self::validate::validate;
pub(crate) use self::validate::validate_for_kernels;
pub use self::validity::validity;

/// Calls the function of this name in `cpu` or in `cuda`, according to the context's device. The `cuda` function is
/// `unsafe` if it relies on the checks that the operation has made.
macro_rules! on_device {
    ($ctx:ident, $function:ident($($argument:expr),* $(,)?)) => {
        match $ctx.device().cuda_ordinal() {
            None => $crate::cpu::$function($($argument),*),
            Some(_) => $crate::cuda::$function($($argument),*),
        }
    };
}

use on_device;

//! The operations on a GPU. Each function here has a namesake in [`cpu`](crate::cpu).

pub(crate) mod codegen;
mod ops;
mod primitives;

pub(crate) use self::codegen::evaluate;
pub(crate) use self::ops::aggregate::aggregate;
pub(crate) use self::ops::concat::concat;
pub(crate) use self::ops::count::{count, physical_null_count};
pub(crate) use self::ops::distinct::{first_rows, number_keys};
pub(crate) use self::ops::join::JoinIndex;
pub(crate) use self::ops::partition::partition;
pub(crate) use self::ops::reduce::{min_or_max, sum};
pub(crate) use self::ops::scan::{cumulative_sum, offsets};
pub(crate) use self::ops::select::{compact, select, take, take_unchecked};
pub(crate) use self::ops::sort::sort_indices;
pub(crate) use self::ops::top_k::top_rows;
pub(crate) use self::ops::validate::{validate, validate as validate_for_kernels};
use crate::Kernel;

/// Every kernel that is not made for one expression.
pub fn builtin_kernels() -> Vec<&'static Kernel> {
    [primitives::kernels(), ops::kernels()].concat()
}

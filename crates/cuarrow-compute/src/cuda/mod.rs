//! The operations on a GPU. [`cpu`](crate::cpu) has a function of the same name for each.
//!
//! The modules here use these terms:
//!
//! - A *tile* is the range of rows or items that one block of threads works on.
//! - A *word* is 64 bits, except in a bitmap or a radix sort, where it is 32 bits.
//! - A *level* is an array's own buffers, without its children.
//! - A *fault* is a bad row that a kernel reports to the CPU, such as an overflow.
//! - An array is *validated* once its offsets and keys have been checked, so that kernels can trust them.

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

/// Every built-in kernel whose source is fixed. The kernels that are generated for an expression or an aggregate are
/// not included. Nothing is compiled by this call, and no GPU is needed.
pub fn builtin_kernels() -> Vec<&'static Kernel> {
    [primitives::kernels(), ops::kernels()].concat()
}

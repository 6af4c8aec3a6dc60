//! The types and rules that both devices share for joins. The keys of the *build* side go into a hash table, and the
//! rows of the *probe* side are looked up in it.

use arrow_schema::{DataType, Field};
use cuarrow_column::parts::describe_type;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::Result;

use super::order::value_type;
use crate::errors::invalid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Probe,
    Build,
}

/// How a hash table will be used, so that a GPU can compile the kernels for that while it builds the table.
#[derive(Clone, Copy)]
pub(crate) struct IndexUsage<'a> {
    /// Whether the join needs pairs of rows. If not, it asks only which rows have a match.
    pub(crate) needs_pairs: bool,
    /// Keys with the same types as the keys that will probe the table.
    pub(crate) probe: &'a DeviceRecordBatch,
    /// Columns with the same types as the columns that will be gathered into the result.
    pub(crate) columns: &'a [DeviceArray],
}

/// For each side, whether the result keeps the rows that match nothing.
#[derive(Clone, Copy)]
pub(crate) struct KeepUnmatched {
    pub(crate) probe: bool,
    pub(crate) build: bool,
}

/// For each row of a join's result, the row of each side that it comes from. The arrays are `UInt32`, on
/// `ctx.temp()`. A null means that the side has no row in that pair.
pub(crate) struct Pairs {
    /// `None` if each probe row appears exactly once, in order.
    pub(crate) probe: Option<DeviceArray>,
    pub(crate) build: DeviceArray,
    /// How many pairs, at the end, are build rows that match nothing.
    pub(crate) unmatched_build: usize,
}

/// Fails unless two keys can be joined: either equal values have the same bytes in both, or both are integers.
pub(crate) fn check_comparable(left: &Field, right: &Field) -> Result<()> {
    use DataType::*;
    let are_comparable = match (value_type(left.data_type()), value_type(right.data_type())) {
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View) => true,
        (
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_),
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_),
        ) => true,
        (Timestamp(a, Some(_)), Timestamp(b, Some(_))) => a == b,
        (Decimal32(_, a), Decimal32(_, b))
        | (Decimal64(_, a), Decimal64(_, b))
        | (Decimal128(_, a), Decimal128(_, b))
        | (Decimal256(_, a), Decimal256(_, b)) => a == b,
        (a, b) => a == b || a.is_integer() && b.is_integer(),
    };
    let extensions =
        [left, right].map(|field| Some((field.extension_type_name()?, field.extension_type_metadata())));
    match extensions {
        [a, b] if are_comparable && (a.is_none() || b.is_none() || a == b) => Ok(()),
        _ => Err(invalid(format!(
            "the left key {:?} is {}, and the right key {:?} is {}: cast one of them. Unless both are \
             integers or floats, do that before it is uploaded",
            left.name(),
            describe_type(left),
            right.name(),
            describe_type(right)
        ))),
    }
}

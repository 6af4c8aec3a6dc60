//! Operations on cuarrow's columns, and the means to write your own.
//!
//! Each operation ends in `ctx, out`: it runs on the context's stream, and puts its result on `out`. It gives the same
//! rows on both devices, though groups and joins come in no fixed order, and sums of floats may round differently. On a GPU
//! its kernels are compiled by NVRTC on first use.
//!
//! ```
//! use arrow_array::record_batch;
//! use cuarrow_column::DeviceRecordBatch;
//! use cuarrow_compute::{col, filter, lit};
//! use cuarrow_memory::{Device, ExecContext, Pool};
//!
//! let device = Device::detect();
//! let (ctx, out) = (ExecContext::new(&device)?, Pool::new(&device)?);
//! let flights = record_batch!(("delay", Int64, [2, 75, -4]), ("to", Utf8, ["IAH", "MIA", "ATL"]))?;
//! let flights = DeviceRecordBatch::from_host(&flights, &ctx, &out)?;
//!
//! let late = filter(&flights, &col("delay").gt(lit(60)), &ctx, &out)?;
//! assert_eq!(late.to_host(&ctx)?, record_batch!(("delay", Int64, [75]), ("to", Utf8, ["MIA"]))?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Elementwise`] makes an operation from a function of one row. For anything else, write a [`Kernel`] and pass it
//! buffers and typed views of columns through a [`Launch`]. Both run on either device.
//! Most programs reach this crate as `cuarrow::compute`.

mod cpu;
mod cuda;
mod errors;
mod kernel;
mod ops;
mod plan;

pub use kernel::{
    Argument, Element, Elementwise, In, Kernel, Launch, Lists, Offset, Operand, Out, Param, Params, Strings,
    TypedKernel, Values, look_for_nvrtc_in,
};
pub use ops::{
    Aggregator, Columns, JoinOptions, JoinTable, JoinType, Predicate, aggregate, check_summable, compact,
    compact_around_dictionaries, concat, count, cumulative_sum, distinct, encode, evaluate, filter,
    hash_partition, join, max, min, null_count, offsets, select, sort, sort_indices, sum, sum_checked, take,
    top_k, validate, validity, with_columns,
};
pub use plan::{Aggregate, Expr, Literal, col, count_rows, if_else, lit, scalar};

/// Exports through Arrow's C interfaces, with the contents validated on the device.
pub mod export {
    pub use crate::ops::{export_stream, validate_for_export};
}

/// The kernels that operations use. With these, a machine with no GPU can check that they compile.
pub mod inspect {
    pub use crate::cuda::builtin_kernels;
    pub use crate::kernel::compilations;
    pub use crate::ops::{expression_kernels, aggregate_kernels};
}

/// What [`kernel_params!`] and the implementations of [`Param`] are built from.
pub mod params {
    pub use crate::kernel::{Arguments, Constant, Declarations};
}

/// Finding the parts of a table that a filter cannot match, from the minimum and maximum of each part.
pub mod pruning {
    pub use crate::plan::{Bounds, columns_of, may_match};
}

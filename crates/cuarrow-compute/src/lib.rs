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
    TypedKernel, Values,
};
pub use ops::{
    Aggregator, Columns, JoinOptions, JoinTable, JoinType, Predicate, aggregate, compact, concat, count,
    cumulative_sum, distinct, encode, evaluate, filter, hash_partition, join, max, min, null_count, offsets,
    select, sort, sort_indices, sum, sum_checked, take, top_k, validate, validity, with_columns,
};
pub use plan::{Aggregate, Expr, Literal, col, count_rows, if_else, lit, scalar};

/// What the other cuarrow crates, the macros and the tests need of this crate. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::cuda::kernels;
    pub use crate::kernel::{Arguments, Constant, Declarations, compilations, look_for_nvrtc_in};
    pub use crate::ops::{
        check_summable, compact_around_dictionaries, count_clear_bits, export_stream, kernels_of,
        kernels_of_aggregate, validate_for_export,
    };
    pub use crate::plan::{Bounds, columns_of, may_match};
}

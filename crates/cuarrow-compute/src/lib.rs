//! Operations on cuarrow's columns, and the means to write your own.
//!
//! Each operation ends in `ctx, out`: it runs on the context's stream, and puts its result on `out`. It gives the same
//! result on both devices. On a GPU its kernels are compiled by NVRTC on first use.
//!
//! ```
//! use arrow_array::record_batch;
//! use cuarrow_column::DeviceRecordBatch;
//! use cuarrow_compute::{col, evaluate, filter, lit};
//! use cuarrow_memory::{Device, ExecContext, Pool};
//!
//! let device = Device::detect();
//! let (ctx, out) = (ExecContext::new(&device)?, Pool::new(&device)?);
//! let flights = record_batch!(("delay", Int64, [2, 75, -4]), ("to", Utf8, ["IAH", "MIA", "ATL"]))?;
//! let flights = DeviceRecordBatch::from_host(&flights, &ctx, &out)?;
//!
//! let mask = evaluate(&col("delay").gt(lit(60)), &flights, &ctx, ctx.temp())?;
//! let late = filter(&flights, &mask, &ctx, &out)?;
//! assert_eq!(late.to_host(&ctx)?, record_batch!(("delay", Int64, [75]), ("to", Utf8, ["MIA"]))?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Elementwise`] makes an operation from a line of CUDA. For anything else, write a [`Kernel`] and pass it
//! buffers and typed views of columns through a [`Launch`]. Most programs reach this crate as `cuarrow::compute`.

mod columns;
mod compile;
mod concat;
mod cuda;
mod elementwise;
mod export;
mod expression;
mod host;
mod kernel;
mod launch;
mod null_count;
mod order;
mod reduce;
mod select;
mod validate;
mod views;

pub use columns::Columns;
pub use concat::concat;
pub use elementwise::Elementwise;
pub use expression::{Expr, Literal, col, evaluate, if_else, lit};
pub use kernel::Kernel;
pub use launch::{Argument, Launch};
pub use null_count::{count, null_count};
pub use order::{hash_partition, sort_indices};
pub use reduce::{max, min, sum, sum_checked};
pub use select::{compact, filter, take};
pub use validate::validate;
pub use views::{Element, Lists, Offset, Strings, Values};

/// What the other cuarrow crates and the tests need of this crate. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::compile::{compilations, look_for_nvrtc_in};
    pub use crate::cuda::kernels::all as kernels;
    pub use crate::export::{export_stream, validate_for_export};
    pub use crate::expression::kernel_of;
    pub use crate::null_count::count_clear_bits;
    pub use crate::reduce::check_summable;
    pub use crate::select::compact_around_dictionaries;
}

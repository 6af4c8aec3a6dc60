//! Parquet and Arrow files, read onto a device and written from it.
//!
//! [`read`] gives a whole table as one batch, [`scan`] gives it batch by batch, and [`write()`] saves batches.
//! [`ReadOptions`] and [`WriteOptions`] have the same calls, with options.
//!
//! ```
//! use arrow_array::record_batch;
//! use cuarrow_column::DeviceRecordBatch;
//! use cuarrow_compute::{col, lit};
//! use cuarrow_io::ReadOptions;
//! use cuarrow_memory::{Device, ExecContext, Pool};
//!
//! let device = Device::detect();
//! let (ctx, out) = (ExecContext::new(&device)?, Pool::new(&device)?);
//! let flights = record_batch!(("delay", Int64, [2, 75]), ("to", Utf8, ["IAH", "MIA"]))?;
//! let flights = DeviceRecordBatch::from_host(&flights, &ctx, &out)?;
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("flights.arrow");
//! cuarrow_io::write(&path, flights.schema(), [flights], &ctx)?;
//!
//! let late = ReadOptions::new().columns(["to"]).filter(col("delay").gt(lit(60))).read(&path, &ctx, &out)?;
//! assert_eq!(late.to_host(&ctx)?, record_batch!(("to", Utf8, ["MIA"]))?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Parquet needs the feature `parquet`, which is on by default. Most programs reach this crate as `cuarrow::io`.

#![forbid(unsafe_code)]

mod interrupt;
#[cfg(feature = "parquet")]
mod parquet;
mod read;
mod write;

use cuarrow_memory::{Error, ErrorKind};

pub use self::read::{ReadOptions, Scan, Source, read, scan};
pub use self::write::{Compression, Format, WriteOptions, write};

fn invalid_argument(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

fn invalid_data(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, message)
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, message)
}

#[cfg(not(feature = "parquet"))]
fn no_parquet() -> Error {
    unsupported("cuarrow was built without its feature `parquet`")
}

//! Parquet and Arrow files, read onto a device and written from it.
//!
//! [`read()`] gives a whole table as one batch, [`scan`] gives it batch by batch, and [`write()`] saves batches.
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
//!
//! The modules are in three layers. `read` and `write` have the public calls, and handle Arrow's formats. They pass Parquet to
//! `parquet`. The other modules describe sources, options and formats, and import none of those three.

#![forbid(unsafe_code)]

mod error;
mod format;
mod interrupt;
#[cfg(feature = "parquet")]
mod parquet;
mod partitions;
mod read;
mod read_options;
mod source;
mod types;
mod write;

pub use self::format::{Compression, Format};
pub use self::read::{Scan, read, scan};
pub use self::read_options::ReadOptions;
pub use self::source::Source;
pub use self::write::{WriteOptions, write};

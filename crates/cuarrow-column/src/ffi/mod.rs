//! Arrow's [C Device Data Interface]: arrays, batches and streams, to and from other libraries in this process, with no copy.
//!
//! Types are passed beside the data, as arrow-rs's `FFI_ArrowSchema`.
//!
//! ```
//! use arrow_array::record_batch;
//! use cuarrow_column::DeviceRecordBatch;
//! use cuarrow_column::ffi::ArrowDeviceArray;
//! use cuarrow_memory::{Device, ExecContext};
//!
//! let ctx = ExecContext::new(&Device::detect())?;
//! let batch = DeviceRecordBatch::from_host(&record_batch!(("id", Int32, [1, 2]))?, &ctx, ctx.temp())?;
//! let exported = ArrowDeviceArray::from_batch(&batch, None, &ctx)?;
//! // SAFETY: it was exported from a batch with this schema.
//! let imported = unsafe { exported.into_batch(batch.schema(), &ctx) }?;
//! assert_eq!(imported.to_host(&ctx)?, batch.to_host(&ctx)?);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [C Device Data Interface]: https://arrow.apache.org/docs/format/CDeviceDataInterface.html

#![allow(unsafe_code)]

mod array;
mod export;
mod import;
mod metadata;
mod schema;
mod stream;
mod upload;

pub use array::{ArrowDeviceArray, as_batch, as_struct};
pub use import::with_owner;
pub use schema::{export_field, field_of, import_field, schema_of};
pub use stream::{AnyStream, ArrowArrayStream, ArrowDeviceArrayStream};
pub use upload::{CpuArrayUploader, import_to_host, upload_all};

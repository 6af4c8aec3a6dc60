//! Apache Arrow tables in GPU memory, handed between processes without a copy, with every byte on a
//! memory resource that you choose.
//!
//! ```
//! use cuarrow::arrow::array::record_batch;
//! use cuarrow::prelude::*;
//!
//! let device = Device::detect(); // cuda:0, or the host on a machine with no GPU
//! let ctx = ExecContext::new(&device)?;
//! let pool = Pool::builder(&device).limit(1 << 30).build()?;
//! let out = Statistics::new(&pool);
//!
//! let batch = record_batch!(("delay", Int64, [2, 75, -4]))?;
//! let flights = DeviceRecordBatch::from_host(&batch, &ctx, &out)?;
//! assert_eq!(out.usage().current_bytes, 24);
//! assert_eq!(flights.to_host(&ctx)?, batch);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`memory`] has devices, streams, resources and buffers; [`mod@column`] has arrays and batches; [`compute`]
//! runs operations on them; [`io`] reads and writes files; and [`ipc`] sends them to other processes.

#![forbid(unsafe_code)]

mod read_all;

pub use arrow;
#[doc(inline)]
pub use cuarrow_column as column;
#[doc(inline)]
pub use cuarrow_compute as compute;
#[doc(inline)]
pub use cuarrow_io as io;
#[doc(inline)]
pub use cuarrow_ipc as ipc;
#[doc(inline)]
pub use cuarrow_memory as memory;
pub use cuarrow_memory::{Error, ErrorKind, Result};
#[cfg(feature = "testing")]
#[doc(inline)]
pub use cuarrow_testing as testing;
pub use read_all::ReadAll;

/// The names that most programs use.
pub mod prelude {
    pub use cuarrow_column::{DeviceArray, DeviceRecordBatch, IpcReader, IpcWriter, SpillStore, Spillable};
    pub use cuarrow_compute::{self as compute, col, lit};
    pub use cuarrow_ipc::{Client, Listener, Receiver, Request, Sender, Server, Ticket};
    pub use cuarrow_memory::{Buffer, BufferMut, Device, ExecContext, Pool, Resource, Statistics, Stream};

    pub use crate::ReadAll;
}

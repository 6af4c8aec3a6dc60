//! Arrow batches in device memory, handed from one process to another without a copy.
//!
//! A *channel* is an ordered stream of batches over a Unix socket. The [`Receiver`] maps the [`Sender`]'s memory
//! read-only, so sending a batch costs the same whatever its size. Each column is leased: the sender's pool gets the
//! memory back when the receiver drops the column, or dies.
//!
//! A [`Server`] offers named tables over channels. To exchange batches with Arrow C++, use a [`handle`].
//!
//! ```
//! use arrow_array::record_batch;
//! use cuarrow_column::DeviceRecordBatch;
//! use cuarrow_ipc::{Listener, Receiver};
//! use cuarrow_memory::{Device, ExecContext, Pool, Result};
//!
//! let folder = tempfile::tempdir()?;
//! let path = folder.path().join("numbers.sock");
//! let listener = Listener::bind(&path)?;
//!
//! // Usually another process.
//! let consumer = std::thread::spawn(move || -> Result<usize> {
//!     Receiver::connect(path)?.map(|batch| Ok(batch?.num_rows())).sum()
//! });
//!
//! let device = Device::detect();
//! let (ctx, pool) = (ExecContext::new(&device)?, Pool::new(&device)?);
//! let batch = DeviceRecordBatch::from_host(&record_batch!(("n", Int32, [5, 6, 7]))?, &ctx, &pool)?;
//! let mut sender = listener.accept()?.reply(batch.schema(), &ctx, &pool)?;
//! assert_eq!(sender.send(&batch)?.bytes_copied, 0);
//! sender.finish()?;
//! assert_eq!(consumer.join().unwrap()?, 3);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "tokio")]
mod asynchronous;
mod copying;
pub mod handle;
mod listener;
mod offer;
mod private_memory;
mod protocol;
mod receiver;
mod request;
mod sender;
mod serving;
mod tables;
mod transport;

#[cfg(feature = "tokio")]
pub use asynchronous::{AsyncReceiver, AsyncSender};
pub use listener::Listener;
pub use offer::Offer;
pub use receiver::{Receiver, ReceiverBuilder, Transport};
pub use request::Request;
pub use sender::{SendReport, Sender};
pub use tables::{Client, ReaderInfo, Server, ServerBuilder, ServerStatus, TableInfo, TableRead, Ticket};
pub use transport::interruptible;

/// Entry points for fuzzers. Each gives arbitrary bytes to the code that reads a peer's messages.
#[cfg(feature = "fuzzing")]
pub mod fuzzing {
    pub use crate::protocol::replay::replay_frames;
    pub use crate::transport::replay::replay_ring;
}

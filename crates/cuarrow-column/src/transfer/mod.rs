//! Copying arrays between the host and a device, and within a device.
//!
//! An upload joins any number of chunks on the way. A download, or a copy on the device, first makes a plan of the
//! bytes that the rows need. Each kind of transfer then copies all its bytes at once.
//!
//! Most programs need only the methods of arrays and batches, such as [`from_host`](crate::DeviceArray::from_host). The
//! types here are for transferring many batches in turn.

mod copy;
mod crossing;
mod destination;
mod download;
mod failure;
mod hidden;
mod host_array;
mod plan;
mod quick_check;
mod ranges;
mod rebase;
mod upload;
mod views;

pub(crate) use self::copy::copy;
pub use self::crossing::CrossDeviceCopier;
pub(crate) use self::destination::Destination;
pub(crate) use self::download::{DownloadedDictionaries, download, download_one};
pub use self::download::{Downloader, null_count_on_host, validate_on_host};
pub(crate) use self::failure::TransferError;
pub(crate) use self::plan::{Plan, PlanOptions, PlannedBuffer, Purpose};
pub use self::upload::{HostChunks, TableUpload, UploadedDictionaries, split_into_groups};
pub(crate) use self::upload::{upload_chunks, upload_in_steps};

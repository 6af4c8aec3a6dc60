//! Apache Arrow arrays and record batches in device memory, for every data type.
//!
//! [`DeviceArray`] and [`DeviceRecordBatch`] keep Arrow's own layout. This crate moves them to and from
//! the host, reads and writes Arrow's IPC format, lends them to other libraries through [`ffi`], and launches no kernel.
//! Most programs depend on the `cuarrow` crate, which re-exports it.

#![deny(unsafe_code)]

mod array;
mod batch;
pub mod ffi;
mod format;
mod layout;
mod location;
mod relocate;
mod structure;
mod transfer;
mod writable;

pub use array::DeviceArray;
pub use batch::DeviceRecordBatch;
pub use format::{IpcReader, IpcReaderBuilder, IpcWriter};

/// What the other cuarrow crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::array::{identity, mark_checked, unchecked};
    pub use crate::batch::{in_column, with_schema};
    pub use crate::ffi::array::{as_batch, as_struct};
    pub use crate::ffi::import::import_to_host;
    pub use crate::ffi::schema::{export_field, field_of, import_field, schema_of};
    pub use crate::ffi::stream::{AnyStream, ArrowArrayStream};
    pub use crate::format::{check_encodable, decode_schema};
    pub use crate::layout::{Element, Extent, Layout, check_type, child_types};
    pub use crate::location::Location;
    pub use crate::relocate::Relocation;
    pub use crate::structure::Parts;
    pub use crate::transfer::{download_together, null_count_on_host};
    pub use crate::writable::{WritableArray, dense_array};
}

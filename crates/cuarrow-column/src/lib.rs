//! Apache Arrow arrays and record batches in device memory, for every data type.
//!
//! [`DeviceArray`] and [`DeviceRecordBatch`] keep Arrow's own layout. This crate moves them to and from
//! the host, [spills](SpillStore) them, reads and writes Arrow's IPC format, lends them to other libraries through [`ffi`],
//! and launches no kernel. Most programs depend on the `cuarrow` crate, which re-exports it.
//!
//! # Layers
//!
//! A module imports only from the layers above it in this table, and from the modules before it in its own row. A method of an
//! array or a batch is defined in the module that does its work: `from_host` in `transfer`, and `ensure_on` in `relocate`.
//!
//! | layer | modules |
//! | --- | --- |
//! | Types and errors | `error`, `layout`, `metadata`, `names` |
//! | Arrays and batches | `array`, `structure`, `batch` |
//! | Making and inspecting them | `fixed_width`, `writable`, `holds_buffers`, `location`, `matching`, `nbytes` |
//! | Work on arrays in host memory | [`arrow_rs`], `merge` |
//! | Copying | [`transfer`], `relocate`, [`dictionary`] |
//! | Files, other libraries and spilling | [`mod@format`], [`ffi`], `spill` |

#![deny(unsafe_code)]

mod array;
pub mod arrow_rs;
mod batch;
pub mod dictionary;
mod error;
pub mod ffi;
mod fixed_width;
pub mod format;
mod holds_buffers;
mod layout;
mod location;
mod matching;
mod merge;
pub mod metadata;
mod names;
mod nbytes;
mod relocate;
mod spill;
mod structure;
pub mod transfer;
mod writable;

pub use array::DeviceArray;
pub use batch::DeviceRecordBatch;
pub use format::{IpcReader, IpcReaderBuilder, IpcWriter};
pub use holds_buffers::HoldsBuffers;
pub use spill::{SpillReport, SpillStore, SpillStoreBuilder, Spillable, Tier};
pub use writable::WritableArray;

/// What arrays are made of, and how they move: for code that takes them apart, as a channel does. Most programs need none of it.
pub mod parts {
    pub use crate::array::{array_identity, mark_checked, whole_if_unchecked};
    pub use crate::error::in_column;
    pub use crate::fixed_width::FixedWidth;
    pub use crate::format::{check_encodable, decode_schema};
    pub use crate::layout::{
        Element, Extent, Layout, check_depth, check_type, child_fields, child_types, with_child_fields,
    };
    pub use crate::location::Location;
    pub use crate::matching::{check_same_type, describe_type, with_column_order, with_schema};
    pub use crate::names::ColumnNames;
    pub use crate::nbytes::nbytes_reads_device;
    pub use crate::relocate::{Keep, Relocation, trimmed};
    pub use crate::structure::{Parts, check_extent};
    pub use crate::transfer::{CrossDeviceCopier, Downloader, null_count_on_host, validate_on_host};
    pub use crate::writable::dense_array;
}

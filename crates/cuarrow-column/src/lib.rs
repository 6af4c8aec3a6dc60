//! Apache Arrow arrays and record batches in device memory, for every data type.
//!
//! [`DeviceArray`] and [`DeviceRecordBatch`] keep Arrow's own layout. This crate moves them to and from
//! the host, [spills](SpillStore) them, reads and writes Arrow's IPC format, lends them to other libraries through [`ffi`],
//! and launches no kernel. Most programs depend on the `cuarrow` crate, which re-exports it.

#![deny(unsafe_code)]

mod array;
mod arrow_rs;
mod batch;
mod cores;
mod dictionary;
mod escape;
pub mod ffi;
mod fixed_width;
mod format;
mod layout;
mod location;
mod names;
mod nbytes;
mod relocate;
mod spill;
mod split;
mod structure;
mod transfer;
mod writable;

pub use array::DeviceArray;
pub use batch::DeviceRecordBatch;
pub use format::{IpcReader, IpcReaderBuilder, IpcWriter};
pub use spill::{SpillReport, SpillStore, SpillStoreBuilder, Spillable, Tier};

/// What arrays are made of, and how they move: for code that takes them apart, as a channel does. Most programs need none of it.
pub mod parts {
    pub use crate::batch::in_column;
    pub use crate::fixed_width::FixedWidth;
    pub use crate::format::{check_encodable, decode_schema};
    pub use crate::layout::{Element, Extent, Layout, child_fields, child_types};
    pub use crate::location::Location;
    pub use crate::names::{ColumnNames, in_order_of, with_schema};
    pub use crate::relocate::{Keep, Relocation, trimmed};
    pub use crate::structure::Parts;
    pub use crate::transfer::{Crossing, Downloader, null_count_on_host, validate_on_host};
}

/// What the other cuarrow crates need of this one. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use crate::array::{identity, mark_checked, unchecked};
    pub use crate::arrow_rs::{check_fits, check_take, with_nullable_fields, with_type};
    pub use crate::cores::{STACK, core_count, map_on_cores};
    pub use crate::dictionary::{
        Merged, SharedDictionary, concat_dictionaries, concat_on_host, key_capacity, merge,
    };
    pub use crate::escape::{Pair, VALUES_PREFIX, escaped, restored};
    pub use crate::ffi::array::{as_batch, as_struct, with_owner};
    pub use crate::ffi::schema::{export_field, field_of, import_field, schema_of};
    pub use crate::ffi::stream::{AnyStream, ArrowArrayStream};
    pub use crate::ffi::upload::{Uploader, import_to_host, upload_all};
    pub use crate::format::{HoldingWriter, decode_schema_message, encode_schema_message};
    pub use crate::layout::{check_depth, check_type, with_child_fields};
    pub use crate::names::{check_same_type, matching_columns};
    pub use crate::nbytes::nbytes_waits;
    pub use crate::split::in_groups;
    pub use crate::structure::check_extent;
    pub use crate::transfer::{Chunks, TableUpload, Uploaded};
    pub use crate::writable::{WritableArray, dense_array};
}

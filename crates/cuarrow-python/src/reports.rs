//! Figures, as read-only records with the fields that they have in Rust.

use cuarrow::{column, ipc, memory, testing};
use pyo3::prelude::*;

use crate::exchange::client::Ticket;

macro_rules! records {
    ($($(#[$doc:meta])+ $name:ident($source:ident: $from:ty) { $($(#[$field_doc:meta])+ $field:ident: $type:ty $(= $value:expr)?,)+ })+) => {$(
        $(#[$doc])+
        #[pyclass(module = "cuarrow", frozen, get_all)]
        #[derive(Clone)]
        pub struct $name {
            $($(#[$field_doc])+ $field: $type,)+
        }

        #[pymethods]
        impl $name {
            fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
                let fields = [$(format!("{}={}", stringify!($field), this.getattr(stringify!($field))?.repr()?)),+];
                Ok(format!("{}({})", stringify!($name), fields.join(", ")))
            }
        }

        impl From<$from> for $name {
            fn from($source: $from) -> Self {
                Self { $($field: records!(@value $source.$field $(, $value)?)),+ }
            }
        }
    )+};
    (@value $same:expr $(, $value:expr)+) => { $($value)+ };
    (@value $same:expr) => { $same };
}

records! {
    /// The figures of what a resource holds, from `Resource.report`.
    MemoryReport(report: memory::MemoryReport) {
        /// The most that the resource will hand out at once, or None if it has no limit.
        limit_bytes: Option<usize>,
        /// The bytes that the resource has taken from the device, whether or not they are in use.
        reserved_bytes: usize,
        /// The bytes that are allocated and not yet freed.
        live_bytes: usize,
        /// The number of allocations that are not yet freed.
        live_count: usize,
        /// The bytes that reservations keep from other requests, and have not yet used.
        set_aside_bytes: usize,
        /// The live bytes that other processes hold.
        leased_bytes: usize,
        /// The size of the largest free block, or zero if the driver does not say.
        largest_free_bytes: usize,
    }
    /// The allocations that have passed through a `Statistics`.
    Usage(usage: memory::Usage) {
        /// The bytes that are allocated and not yet freed.
        current_bytes: usize,
        /// The most that `current_bytes` has been.
        peak_bytes: usize,
        /// The bytes of all allocations, freed or not.
        total_bytes: usize,
        /// The number of allocations that are not yet freed.
        current_count: usize,
        /// The most that `current_count` has been.
        peak_count: usize,
        /// The number of all allocations, freed or not.
        total_count: usize,
    }
    /// An allocation that `Tracking` has not seen freed.
    LiveAllocation(live: memory::LiveAllocation) {
        /// The allocation's place in the order of all allocations, from 1.
        number: usize,
        /// The address of its first byte.
        address: usize,
        /// Its size in bytes.
        size: usize = live.layout.size(),
        /// The lines of your code that made it, as "file:line", innermost first. They need `backtraces=True`.
        lines: Vec<String> = live.lines(),
    }
    /// What `Sender.send` did with a batch's buffers.
    SendReport(report: ipc::SendReport) {
        /// The bytes that the receiver can now read, including those that were copied.
        bytes_shared: usize,
        /// The bytes that first had to be copied into memory that can be shared.
        bytes_copied: usize,
    }
    /// What a `SpillStore` has on the device, in host memory and in its file.
    SpillReport(report: column::SpillReport) {
        /// The number of batches on the device.
        device_batches: usize,
        /// The bytes that the store keeps allocated on the device.
        device_bytes: usize,
        /// The number of batches in host memory.
        host_batches: usize,
        /// The size of the batches in host memory.
        host_bytes: usize,
        /// All the host memory that the store holds, including what it keeps for reuse.
        host_reserved_bytes: usize,
        /// The number of batches in the file.
        file_batches: usize,
        /// The size of the batches in the file.
        file_bytes: usize,
        /// All the disk space that the store holds.
        file_reserved_bytes: usize,
    }
    /// A table on a server, from `list`.
    TableInfo(table: ipc::TableInfo) {
        /// The name under which the table was put.
        name: String,
        /// A ticket that opens the table, until it is replaced or removed.
        ticket: Ticket = Ticket(table.ticket),
        /// The number of rows in all its batches.
        rows: usize,
        /// The number of columns.
        columns: usize,
        /// The number of batches, which shards divide between them.
        batches: usize,
        /// The size of its buffers, with each counted once.
        bytes: usize,
        /// The number of its batches that have been spilled to host memory.
        host_batches: usize,
        /// The number of its batches that have been spilled to the file.
        file_batches: usize,
    }
    /// One reader of a server's table.
    ReaderInfo(reader: ipc::ReaderInfo) {
        /// The label that the reader gave itself.
        label: String,
        /// The reader's process ID, or None if the server cannot see it.
        process_id: Option<u32>,
        /// The name that the table had when the read began.
        table: String,
        /// The size of the buffers that the reader holds, with each counted once.
        bytes_held: usize,
        /// The age of its oldest lease in seconds, or None if it holds nothing.
        oldest_lease: Option<f64> = reader.oldest_lease.map(|age| age.as_secs_f64()),
    }
    /// A server's memory figures and its readers, from `status`.
    ServerStatus(status: ipc::ServerStatus) {
        /// The `uuid` of the server's device.
        device_uuid: [u8; 16],
        /// The bytes that the server's resource has taken from the device.
        reserved_bytes: usize,
        /// The bytes that are allocated from that resource.
        live_bytes: usize,
        /// The live bytes that other processes hold.
        leased_bytes: usize,
        /// The readers that are reading, or still hold what they read, oldest first.
        readers: Vec<ReaderInfo> = status.readers.into_iter().map(Into::into).collect(),
        /// The report of the server's `SpillStore`, or None if it has no store.
        spill: Option<SpillReport> = status.spill.map(Into::into),
    }
    /// What an operation allocated, from `testing.assert_resource_contract`.
    ContractReport(report: testing::ContractReport) {
        /// What the operation had taken from `out` when it returned.
        out: Usage = report.out.into(),
        /// What the operation took from `ctx.temp`.
        temp: Usage = report.temp.into(),
        /// The number of allocations that it asked for. Each was made to fail in turn.
        allocations: usize,
    }
}

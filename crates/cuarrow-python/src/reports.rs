//! Figures, as read-only records with the fields that they have in Rust.

use cuarrow::{column, ipc, memory, testing};
use pyo3::prelude::*;

use crate::exchange::client::Ticket;

macro_rules! records {
    ($($(#[$doc:meta])+ $name:ident($source:ident: $from:ty) { $($field:ident: $type:ty $(= $value:expr)?),+ })+) => {$(
        $(#[$doc])+
        #[pyclass(module = "cuarrow", frozen, get_all)]
        #[derive(Clone)]
        pub struct $name {
            $($field: $type,)+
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
    /// What a resource holds.
    MemoryReport(report: memory::MemoryReport) {
        limit_bytes: Option<usize>, reserved_bytes: usize, live_bytes: usize, live_count: usize, set_aside_bytes: usize,
        leased_bytes: usize, largest_free_bytes: usize
    }
    /// What has gone through `Statistics`: now, at most, and in all.
    Usage(usage: memory::Usage) {
        current_bytes: usize, peak_bytes: usize, total_bytes: usize, current_count: usize, peak_count: usize, total_count: usize
    }
    /// An allocation that `Tracking` has not seen freed. They are numbered from 1. With backtraces, `lines` has the
    /// lines of your code that made it, as "file:line", innermost first.
    LiveAllocation(live: memory::LiveAllocation) { number: usize, address: usize, size: usize = live.layout.size(), lines: Vec<String> = live.lines() }
    /// What `Sender.send` did with a batch's buffers.
    SendReport(report: ipc::SendReport) { bytes_shared: usize, bytes_copied: usize }
    /// What a `SpillStore` has in each tier. The reserved bytes are all the host memory and the disk space that it holds.
    SpillReport(report: column::SpillReport) {
        device_batches: usize, device_bytes: usize, host_batches: usize, host_bytes: usize, host_reserved_bytes: usize,
        file_batches: usize, file_bytes: usize, file_reserved_bytes: usize
    }
    /// A table on a server, with how many of its batches have been spilled to the host and to the file.
    TableInfo(table: ipc::TableInfo) {
        name: String, ticket: Ticket = Ticket(table.ticket), rows: usize, columns: usize, batches: usize, bytes: usize,
        host_batches: usize, file_batches: usize
    }
    /// One reader of a table. Its oldest lease's age is in seconds.
    ReaderInfo(reader: ipc::ReaderInfo) {
        label: String, process_id: Option<u32>, table: String, bytes_held: usize,
        oldest_lease: Option<f64> = reader.oldest_lease.map(|age| age.as_secs_f64())
    }
    /// A server's memory, and who holds it.
    ServerStatus(status: ipc::ServerStatus) {
        device_uuid: [u8; 16], reserved_bytes: usize, live_bytes: usize, leased_bytes: usize,
        readers: Vec<ReaderInfo> = status.readers.into_iter().map(Into::into).collect(),
        spill: Option<SpillReport> = status.spill.map(Into::into)
    }
    /// What an operation took from `out` and from `ctx.temp`, and how many allocations it asked for.
    ContractReport(report: testing::ContractReport) {
        out: Usage = report.out.into(), temp: Usage = report.temp.into(), allocations: usize
    }
}

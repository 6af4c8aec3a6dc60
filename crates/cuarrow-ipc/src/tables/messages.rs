//! A table server's commands and answers, and their JSON. serde takes the JSON's keys from the names of the fields and
//! variants, so renaming one changes the protocol.

use std::time::Duration;

use cuarrow_column::SpillReport;
use serde::{Deserialize, Serialize};

use super::ticket::Ticket;

/// The body of a request to a table server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub(super) enum Command {
    Read(ReadCommand),
    List,
    Status,
    Put { name: String },
    Remove { name: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ReadCommand {
    pub(super) table: TableRef,
    pub(super) columns: Option<Vec<String>>,
    /// The shard's index, and the number of shards.
    pub(super) shard: Option<(usize, usize)>,
    /// The first row, and the row after the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rows: Option<(usize, usize)>,
    /// Whether to send copies in host memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) on_host: bool,
}

/// How a read names its table.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum TableRef {
    Name(String),
    Ticket(String),
}

/// A table on a [`Server`](crate::Server).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableInfo {
    /// The table's name.
    pub name: String,
    /// The ticket that opens this version of the table, until it is replaced or removed.
    pub ticket: Ticket,
    /// The total number of rows.
    pub rows: usize,
    /// The number of columns.
    pub columns: usize,
    /// The number of batches. A shard is made of whole batches.
    pub batches: usize,
    /// The total size of the table's buffers. Memory that several batches share is counted once.
    pub bytes: usize,
    /// How many of its batches have been spilled to host memory.
    pub host_batches: usize,
    /// How many of its batches have been spilled to the file.
    pub file_batches: usize,
}

/// A [`Server`](crate::Server)'s memory use, and the readers that hold its memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The UUID of the server's device, as [`Device::from_uuid`](cuarrow_memory::Device::from_uuid) takes it.
    pub device_uuid: [u8; 16],
    /// The bytes that the server's resource has taken from the device.
    ///
    /// This figure and the next two include the copies made for other users. Each is at least what the tables and their
    /// readers account for, even if a table is on another pool.
    pub reserved_bytes: usize,
    /// The bytes that are allocated from the server's resource.
    pub live_bytes: usize,
    /// The part of `live_bytes` that other processes hold.
    pub leased_bytes: usize,
    /// The readers that are reading or still hold batches, oldest first.
    pub readers: Vec<ReaderInfo>,
    /// The batches and bytes in each tier, if the server [spills](crate::ServerBuilder::spill).
    pub spill: Option<SpillReport>,
}

/// One reader of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReaderInfo {
    /// The label that the reader gave itself.
    pub label: String,
    /// The reader's process, if it is visible from the server's PID namespace.
    pub process_id: Option<u32>,
    /// The table's name when the read began.
    pub table: String,
    /// The total size of the buffers that the reader leases, each counted once.
    pub bytes_held: usize,
    /// The age of the reader's oldest lease. `None` if it has no lease.
    pub oldest_lease: Option<Duration>,
}

/// The answer to any command but a read. It wraps the public types, so that they need not implement serde's traits.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Answer {
    pub(super) tables: Vec<TableRecord>,
    pub(super) status: Option<StatusRecord>,
    /// Why a put failed after it had begun.
    pub(super) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TableRecord(#[serde(with = "TableJson")] pub(super) TableInfo);

#[derive(Serialize, Deserialize)]
pub(super) struct StatusRecord(#[serde(with = "StatusJson")] pub(super) ServerStatus);

#[derive(Serialize, Deserialize)]
#[serde(remote = "TableInfo")]
struct TableJson {
    name: String,
    #[serde(with = "as_text")]
    ticket: Ticket,
    rows: usize,
    columns: usize,
    batches: usize,
    bytes: usize,
    #[serde(default)]
    host_batches: usize,
    #[serde(default)]
    file_batches: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ServerStatus")]
struct StatusJson {
    device_uuid: [u8; 16],
    reserved_bytes: usize,
    live_bytes: usize,
    leased_bytes: usize,
    #[serde(with = "readers")]
    readers: Vec<ReaderInfo>,
    #[serde(default, with = "spill")]
    spill: Option<SpillReport>,
}

mod as_text {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::Ticket;

    pub(super) fn serialize<S: Serializer>(ticket: &Ticket, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(ticket)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Ticket, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

mod readers {
    use serde::{Deserializer, Serializer};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Reader {
        label: String,
        process_id: Option<u32>,
        table: String,
        bytes_held: usize,
        oldest_lease_us: Option<u64>,
    }

    pub(super) fn serialize<S: Serializer>(readers: &[ReaderInfo], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(readers.iter().cloned().map(
            |ReaderInfo { label, process_id, table, bytes_held, oldest_lease }| Reader {
                label,
                process_id,
                table,
                bytes_held,
                oldest_lease_us: oldest_lease.map(|age| age.as_micros() as u64),
            },
        ))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Vec<ReaderInfo>, D::Error> {
        let info = |Reader { label, process_id, table, bytes_held, oldest_lease_us }| ReaderInfo {
            label,
            process_id,
            table,
            bytes_held,
            oldest_lease: oldest_lease_us.map(Duration::from_micros),
        };
        Ok(Vec::deserialize(deserializer)?.into_iter().map(info).collect())
    }
}

mod spill {
    use serde::{Deserializer, Serializer};

    use super::*;

    /// [`SpillReport`] is non-exhaustive, so serde's `remote` cannot construct it from this crate.
    macro_rules! figures {
        ($($field:ident),+) => {
            #[derive(Serialize, Deserialize)]
            struct Figures {
                $($field: usize,)+
            }

            pub(super) fn serialize<S: Serializer>(report: &Option<SpillReport>, serializer: S) -> Result<S::Ok, S::Error> {
                report.map(|report| Figures { $($field: report.$field),+ }).serialize(serializer)
            }

            pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SpillReport>, D::Error> {
                Ok(Option::<Figures>::deserialize(deserializer)?.map(|figures| {
                    let mut report = SpillReport::default();
                    $(report.$field = figures.$field;)+
                    report
                }))
            }
        };
    }

    figures!(
        device_batches,
        device_bytes,
        host_batches,
        host_bytes,
        host_reserved_bytes,
        file_batches,
        file_bytes,
        file_reserved_bytes
    );
}

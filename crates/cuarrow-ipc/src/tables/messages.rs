//! What clients ask and servers answer, and its JSON.

use std::time::Duration;

use cuarrow_column::SpillReport;
use serde::{Deserialize, Serialize};

use super::ticket::Ticket;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub(super) enum Ask {
    Read(Read),
    List,
    Status,
    Put { name: String },
    Remove { name: String },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Read {
    pub(super) table: Which,
    pub(super) columns: Option<Vec<String>>,
    /// Which, and of how many.
    pub(super) shard: Option<(usize, usize)>,
    /// The first row, and the one after the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) rows: Option<(usize, usize)>,
    /// Whether to send copies in host memory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) on_host: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Which {
    Name(String),
    Ticket(String),
}

/// A table on a [`Server`](crate::Server).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TableInfo {
    /// Its name.
    pub name: String,
    /// What opens it, until it is replaced or removed.
    pub ticket: Ticket,
    /// Its rows, in all.
    pub rows: usize,
    /// Its columns.
    pub columns: usize,
    /// Its batches, which shards divide up.
    pub batches: usize,
    /// The size of its buffers, each counted once.
    pub bytes: usize,
    /// How many of its batches have been spilled to host memory.
    pub host_batches: usize,
    /// How many of its batches have been spilled to the file.
    pub file_batches: usize,
}

/// A [`Server`](crate::Server)'s memory, and who holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerStatus {
    /// The UUID of the server's device, as [`Device::from_uuid`](cuarrow_memory::Device::from_uuid) takes it.
    pub device_uuid: [u8; 16],
    /// What its resource has taken from the device. Each of these three figures includes the copies that readers of
    /// other users have, and is at least what the tables and their readers account for, on whichever pool those lie.
    pub reserved_bytes: usize,
    /// What is allocated from it.
    pub live_bytes: usize,
    /// The part of that which other processes hold.
    pub leased_bytes: usize,
    /// Those who are reading, or still hold what they read, in the order in which they came.
    pub readers: Vec<ReaderInfo>,
    /// What is where, if the server [spills](crate::ServerBuilder::spill).
    pub spill: Option<SpillReport>,
}

/// One reader of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReaderInfo {
    /// What it calls itself.
    pub label: String,
    /// Its process, if the server can see it.
    pub process_id: Option<u32>,
    /// The name that the table had.
    pub table: String,
    /// The size of the buffers in its leases, each counted once.
    pub bytes_held: usize,
    /// The age of its oldest lease.
    pub oldest_lease: Option<Duration>,
}

/// The answer to anything but a read. The public types stay free of serde.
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

    /// Another crate cannot build a [`SpillReport`] in one expression, so serde cannot either.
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

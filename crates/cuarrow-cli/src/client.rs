//! The commands that ask a server to do something: `cuarrow ls`, `ps`, `put` and `rm`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cuarrow::Result;
use cuarrow::column::SpillReport;
use cuarrow::ipc::TableInfo;
use cuarrow::memory::Defaults;
use cuarrow::prelude::*;
use cuarrow_base::{Count, Size};

use crate::files::{Batching, table_name};
use crate::grid::grid;

/// A server that says nothing for this long has most likely been stopped.
const SERVER_TIMEOUT: Duration = Duration::from_secs(60);

// The options that every client command has.
#[derive(clap::Args)]
pub struct ServerOptions {
    /// The server's socket
    socket: PathBuf,
    /// Trust a server that is run by another user
    #[arg(long, value_name = "UID")]
    admit_user: Vec<u32>,
    /// Wait up to a minute for a server that is still starting
    #[arg(long)]
    wait: bool,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct PutOptions {
    #[command(flatten)]
    server: ServerOptions,
    /// A Parquet or Arrow file, a folder of them, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    batching: Batching,
    /// The table's name [default: the file's, without the extension]
    #[arg(long)]
    name: Option<String>,
}

#[derive(clap::Args)]
pub struct RemoveOptions {
    #[command(flatten)]
    server: ServerOptions,
    /// The table
    name: String,
}

impl ServerOptions {
    pub fn client(&self, command: &str) -> Client {
        let options = Receiver::builder().label(format!("cuarrow {command}")).timeout(SERVER_TIMEOUT);
        let options = if self.wait { options.wait_for_listener() } else { options };
        let options = self.admit_user.iter().fold(options, |options, &user| options.admit_user(user));
        Client::with_options(Path::new(&self.socket), options)
    }
}

/// `docs/cli.md` describes the fields of these reports.
#[derive(serde::Serialize)]
struct Listing(Vec<ListedTable>);

#[derive(serde::Serialize)]
struct ListedTable {
    name: String,
    rows: usize,
    columns: usize,
    batches: usize,
    bytes: usize,
    ticket: String,
}

pub fn list(server: &ServerOptions) -> Result<()> {
    let tables = server.client("ls").list()?.into_iter().map(|table| ListedTable {
        name: table.name,
        rows: table.rows,
        columns: table.columns,
        batches: table.batches,
        bytes: table.bytes,
        ticket: table.ticket.to_string(),
    });
    crate::print(&Listing(tables.collect()), server.json)
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |table: &ListedTable| {
            let [rows, columns, batches] =
                [table.rows, table.columns, table.batches].map(|count| Count(count).to_string());
            vec![table.name.clone(), rows, columns, batches, Size(table.bytes).to_string()]
        };
        let heading = ["NAME", "ROWS", "COLUMNS", "BATCHES", "SIZE"].map(String::from).to_vec();
        f.write_str(&grid([heading].into_iter().chain(self.0.iter().map(row))))
    }
}

#[derive(serde::Serialize)]
struct Status {
    reserved_bytes: usize,
    live_bytes: usize,
    leased_bytes: usize,
    readers: Vec<Reader>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spill: Option<Spill>,
}

#[derive(serde::Serialize)]
struct Spill {
    device_bytes: usize,
    host_bytes: usize,
    file_bytes: usize,
    host_reserved_bytes: usize,
    file_reserved_bytes: usize,
    tables: Vec<TableTiers>,
}

/// How many of a table's batches are in each tier of the spill store.
#[derive(serde::Serialize)]
struct TableTiers {
    name: String,
    device_batches: usize,
    host_batches: usize,
    file_batches: usize,
}

impl Spill {
    fn new(report: SpillReport, tables: Vec<TableInfo>) -> Self {
        let SpillReport {
            device_bytes,
            host_bytes,
            file_bytes,
            host_reserved_bytes,
            file_reserved_bytes,
            ..
        } = report;
        let tiers = |TableInfo { name, batches, host_batches, file_batches, .. }| {
            let device_batches = batches.saturating_sub(host_batches).saturating_sub(file_batches);
            TableTiers { name, device_batches, host_batches, file_batches }
        };
        let tables = tables.into_iter().map(tiers).collect();
        Self { device_bytes, host_bytes, file_bytes, host_reserved_bytes, file_reserved_bytes, tables }
    }
}

impl fmt::Display for Spill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [device, host, file] = [self.device_bytes, self.host_bytes, self.file_bytes].map(Size);
        writeln!(f, "tables: {device} on the device, {host} on the host, {file} in the file")?;
        let row = |table: &TableTiers| {
            let [device, host, file] = [table.device_batches, table.host_batches, table.file_batches]
                .map(|count| Count(count).to_string());
            vec![table.name.clone(), device, host, file]
        };
        let heading = ["BATCHES OF", "ON DEVICE", "ON HOST", "IN FILE"].map(String::from).to_vec();
        f.write_str(&grid([heading].into_iter().chain(self.tables.iter().map(row))))
    }
}

#[derive(serde::Serialize)]
struct Reader {
    label: String,
    pid: Option<u32>,
    table: String,
    bytes_held: usize,
    oldest_lease_seconds: Option<f64>,
}

pub fn status(server: &ServerOptions) -> Result<()> {
    let client = server.client("ps");
    let status = client.status()?;
    let spill =
        status.spill.map(|report| client.list().map(|tables| Spill::new(report, tables))).transpose()?;
    let readers = status.readers.into_iter().map(|reader| Reader {
        label: reader.label,
        pid: reader.process_id,
        table: reader.table,
        bytes_held: reader.bytes_held,
        oldest_lease_seconds: reader.oldest_lease.map(|age| age.as_secs_f64()),
    });
    let (reserved_bytes, live_bytes, leased_bytes) =
        (status.reserved_bytes, status.live_bytes, status.leased_bytes);
    crate::print(
        &Status { reserved_bytes, live_bytes, leased_bytes, readers: readers.collect(), spill },
        server.json,
    )
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [reserved, live, leased] = [self.reserved_bytes, self.live_bytes, self.leased_bytes].map(Size);
        writeln!(f, "{reserved} reserved, {live} live, {leased} leased")?;
        self.spill.iter().try_for_each(|spill| writeln!(f, "{spill}\n"))?;
        let row = |reader: &Reader| {
            let pid = reader.pid.map_or("-".into(), |pid| pid.to_string());
            let age = reader.oldest_lease_seconds.map_or("-".into(), |age| format!("{age:.1} s"));
            vec![reader.label.clone(), pid, reader.table.clone(), Size(reader.bytes_held).to_string(), age]
        };
        let heading = ["LABEL", "PID", "TABLE", "HELD", "OLDEST LEASE"].map(String::from).to_vec();
        f.write_str(&grid([heading].into_iter().chain(self.readers.iter().map(row))))
    }
}

#[derive(serde::Serialize)]
struct Changed {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    ticket: Option<String>,
}

/// Loads the file onto the `chosen` device, or else onto the server's device, and sends it.
pub fn put(chosen: Option<Device>, options: &PutOptions) -> Result<()> {
    let (client, name) =
        (options.server.client("put"), options.name.clone().map_or_else(|| table_name(&options.file), Ok)?);
    let server_device = client.status()?.device_uuid;
    let device = chosen.map_or_else(|| Device::from_uuid(server_device), Ok)?;
    let (ctx, pool) = (ExecContext::new(&device)?, Defaults::resource_of(&device)?);
    let scan = options.batching.scan(&options.file, &ctx, &pool)?;
    let ticket = client.put(&name, scan.schema(), scan, &ctx, &pool)?;
    crate::print(&Changed { name, ticket: Some(ticket.to_string()) }, options.server.json)
}

pub fn remove(options: &RemoveOptions) -> Result<()> {
    options.server.client("rm").remove(&options.name)?;
    crate::print(&Changed { name: options.name.clone(), ticket: None }, options.server.json)
}

impl fmt::Display for Changed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.ticket {
            Some(ticket) => write!(f, "put {:?}, whose ticket is {ticket}", self.name),
            None => write!(f, "removed {:?}", self.name),
        }
    }
}

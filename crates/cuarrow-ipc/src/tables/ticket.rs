//! Tickets, which identify a server's table to any process on the machine.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::OnceLock;
use std::{fmt, fs};

use cuarrow_base::PerProcess;
use cuarrow_memory::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use super::client::Client;
use super::messages::TableRef;
use super::read::TableRead;
use crate::receiver::Receiver;

const PREFIX: &str = "cuarrow:1:";
/// The bytes of a path that are percent-encoded, because a shell or a URL would misread them.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// Opens one table on a [`Server`](crate::Server), from any process on the machine. To pass a ticket on, convert it to
/// a short string with `to_string`, and back with `parse`.
///
/// A ticket names one version of a table, and does not keep that version alive. Once the table is replaced or removed,
/// the ticket is refused, so shards that are read with one ticket never come from different versions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(super) machine: u64,
    /// A random number that the server chose when it started.
    pub(super) run: u64,
    /// The table's id within that run of the server.
    pub(super) table: u64,
    pub(super) path: PathBuf,
}

/// The first 12 digits of the kernel's boot id, which containers share with their host. Zero if the id cannot be read.
pub(super) fn machine() -> u64 {
    static MACHINE: PerProcess<OnceLock<u64>> = PerProcess::new();
    *MACHINE.get().get_or_init(|| {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        id.chars()
            .filter_map(|digit| digit.to_digit(16))
            .take(12)
            .fold(0, |high, digit| high << 4 | u64::from(digit))
    })
}

impl Ticket {
    /// Reads the whole table.
    pub fn open(&self) -> Result<Receiver> {
        self.read().open()
    }

    /// Starts a read with options: some columns or rows, one shard, a label or a timeout.
    pub fn read(&self) -> TableRead {
        Client::new(&self.path).read_ticket(self)
    }

    /// The server's socket.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Fails if the ticket was made on another machine, or before this machine restarted.
    pub(super) fn to_table_ref(&self) -> Result<TableRef> {
        let here = machine();
        if self.machine != here && self.machine != 0 && here != 0 {
            let message = "the ticket is from another machine, or from before this one restarted";
            return Err(Error::new(ErrorKind::Rejected, message));
        }
        Ok(TableRef::Ticket(self.to_string()))
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { machine, run, table, path } = self;
        write!(
            f,
            "{PREFIX}{machine:x}:{run:x}:{table:x}:{}",
            percent_encode(path.as_os_str().as_bytes(), ESCAPED)
        )
    }
}

impl FromStr for Ticket {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mut parts = text.strip_prefix(PREFIX)?.splitn(4, ':');
            let mut number = || u64::from_str_radix(parts.next()?, 16).ok();
            let machine = number()?;
            let run = number()?;
            let table = number()?;
            let path = PathBuf::from(OsString::from_vec(percent_decode_str(parts.next()?).collect()));
            path.is_absolute().then_some(Self { machine, run, table, path })
        };
        let start: String = text.chars().take(80).collect();
        parse().ok_or_else(|| Error::new(ErrorKind::InvalidArgument, format!("{start:?} is not a ticket")))
    }
}

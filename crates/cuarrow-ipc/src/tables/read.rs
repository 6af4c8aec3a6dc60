//! The options of one read: which part of a table to read, and whether to map it or copy it.

use std::ops::Range;
use std::time::Duration;

use cuarrow_memory::{Defaults, Device, Error, ErrorKind, ExecContext, Resource, Result};

use super::client::Client;
use super::messages::{Command, ReadCommand, TableRef};
use crate::protocol::Receiving;
use crate::receiver::Receiver;

/// A read of a table that has not been opened yet. [`Ticket::read`](crate::Ticket::read) and [`Client::read`] return
/// one.
#[derive(Clone, Debug)]
#[must_use = "nothing is read until it is opened"]
pub struct TableRead {
    client: Client,
    table: Result<TableRef>,
    columns: Option<Vec<String>>,
    shard: Option<(usize, usize)>,
    rows: Option<(usize, usize)>,
    copy: Option<bool>,
    destination: Option<(ExecContext, Resource)>,
}

impl TableRead {
    pub(super) fn new(client: Client, table: Result<TableRef>) -> Self {
        Self { client, table, columns: None, shard: None, rows: None, copy: None, destination: None }
    }

    /// Reads only the columns with these names, in this order.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Reads only these rows, as far as the table has them. The first and last batches are sliced.
    pub fn rows(mut self, rows: Range<usize>) -> Self {
        self.rows = Some((rows.start, rows.end));
        self
    }

    /// Reads only batches `index`, `index + count`, `index + 2 * count` and so on. Batches are numbered from 0, among
    /// those that contain the selected [rows](Self::rows).
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.shard = Some((index, count));
        self
    }

    /// Asks for copies, or forbids them. By default the server's memory is mapped, and only a process that cannot see
    /// the server's GPU gets copies. [`Receiver::transport`] reports which happened.
    pub fn copy(mut self, copy: bool) -> Self {
        self.copy = Some(copy);
        self
    }

    /// Sets where any copies are allocated. By default, they go on the default resource of [`Device::detect`].
    pub fn copies_on(mut self, ctx: &ExecContext, out: &Resource) -> Self {
        self.destination = Some((ctx.clone(), out.clone()));
        self
    }

    /// Sets this reader's name in the server's status.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.client.options = self.client.options.label(label);
        self
    }

    /// Limits the wait for the server's reply, and each later wait for a batch.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.client.options = self.client.options.timeout(timeout);
        self
    }

    /// Sends the request, and waits for the table's schema.
    pub fn open(self) -> Result<Receiver> {
        let Self { client, table, columns, shard, rows, copy, destination } = self;
        let mut command = Command::Read(ReadCommand { table: table?, columns, shard, rows, on_host: false });
        let (receiver, copy) = match (client.send_command(&command, None), &mut command) {
            (Err(error), Command::Read(read))
                if error.kind() == ErrorKind::DeviceMismatch && copy != Some(false) =>
            {
                read.on_host = true;
                (client.send_command(&command, None)?, true)
            }
            (receiver, _) => (receiver?, copy == Some(true)),
        };
        if rows.is_some() && !receiver.handle.link.peek(Receiving::has_streams)? {
            let message = "the server is of an earlier release, which cannot send a range of rows";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !copy {
            return Ok(receiver);
        }
        let (ctx, out) = destination.map_or_else(default_destination, Ok)?;
        receiver.copying_to(&ctx, &out)
    }
}

fn default_destination() -> Result<(ExecContext, Resource)> {
    let device = Device::detect();
    Ok((ExecContext::for_thread(&device)?, Defaults::resource_of(&device)?))
}

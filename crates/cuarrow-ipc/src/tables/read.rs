//! Saying what to read of a table, and how it should arrive.

use std::ops::Range;
use std::time::Duration;

use cuarrow_memory::{Defaults, Device, Error, ErrorKind, ExecContext, Resource, Result};

use super::client::Client;
use super::messages::{Ask, Read, Which};
use crate::protocol::Receiving;
use crate::receiver::Receiver;

/// A read of a table that is yet to be opened, from [`Ticket::read`](crate::Ticket::read) or [`Client::read`].
#[derive(Clone, Debug)]
#[must_use = "nothing is read until it is opened"]
pub struct TableRead {
    client: Client,
    table: Result<Which>,
    columns: Option<Vec<String>>,
    shard: Option<(usize, usize)>,
    rows: Option<(usize, usize)>,
    copies: Option<bool>,
    place: Option<(ExecContext, Resource)>,
}

impl TableRead {
    pub(super) fn new(client: Client, table: Result<Which>) -> Self {
        Self { client, table, columns: None, shard: None, rows: None, copies: None, place: None }
    }

    /// Only the columns with these names, in this order.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.columns = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Only these rows, as far as the table has them. The batches at either end are sliced.
    pub fn rows(mut self, rows: Range<usize>) -> Self {
        self.rows = Some((rows.start, rows.end));
        self
    }

    /// Only batches `index`, `index + count`, `index + 2 * count` and so on, of those that have the
    /// [rows](Self::rows). Shards count from 0.
    pub fn shard(mut self, index: usize, count: usize) -> Self {
        self.shard = Some((index, count));
        self
    }

    /// Asks for copies, or forbids them. By default the server's memory is mapped, and only a process that cannot see the
    /// server's GPU gets copies. [`Receiver::transport`] says which it was.
    pub fn copy(mut self, copies: bool) -> Self {
        self.copies = Some(copies);
        self
    }

    /// Where copies go, if there are any. By default, to the default resource of [`Device::detect`].
    pub fn copies_on(mut self, ctx: &ExecContext, out: &Resource) -> Self {
        self.place = Some((ctx.clone(), out.clone()));
        self
    }

    /// What the server's status calls this reader.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.client.options = self.client.options.label(label);
        self
    }

    /// Limits the wait for the server's reply, and each later wait for a batch.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.client.options = self.client.options.timeout(timeout);
        self
    }

    /// Asks the server, and waits for the table's schema.
    pub fn open(self) -> Result<Receiver> {
        let Self { client, table, columns, shard, rows, copies, place } = self;
        let mut ask = Ask::Read(Read { table: table?, columns, shard, rows, on_host: false });
        let (receiver, copies) = match (client.ask(&ask, None), &mut ask) {
            (Err(error), Ask::Read(read))
                if error.kind() == ErrorKind::DeviceMismatch && copies != Some(false) =>
            {
                read.on_host = true;
                (client.ask(&ask, None)?, true)
            }
            (receiver, _) => (receiver?, copies == Some(true)),
        };
        if rows.is_some() && !receiver.subscription.link.peek(Receiving::has_streams)? {
            let message = "the server is of an earlier release, which cannot send a range of rows";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if !copies {
            return Ok(receiver);
        }
        let (ctx, out) = place.map_or_else(default_place, Ok)?;
        receiver.copying_to(&ctx, &out)
    }
}

fn default_place() -> Result<(ExecContext, Resource)> {
    let device = Device::detect();
    Ok((ExecContext::for_thread(&device)?, Defaults::resource_of(&device)?))
}

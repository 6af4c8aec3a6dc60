//! Asking a table server.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use arrow_schema::SchemaRef;
use cuarrow_base::printable;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::IoContext;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use super::messages::{Answer, Ask, ServerStatus, TableInfo, Which};
use super::read::TableRead;
use super::ticket::Ticket;
use crate::protocol::{LONGEST_SENDER_FRAME, violation};
use crate::receiver::{Receiver, ReceiverBuilder};
use crate::request::Request;

/// Asks a [`Server`](crate::Server) in another process. Only putting needs the server's GPU.
///
/// All of a process's clients of one server share a connection, so each chunk of its memory is mapped once.
#[derive(Clone, Debug)]
pub struct Client {
    path: PathBuf,
    pub(super) options: ReceiverBuilder,
}

impl Client {
    /// A client of the server at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self::with_options(path, Receiver::builder())
    }

    /// A client whose requests have these options: a label, a timeout, another user, or patience for a server that
    /// is not up yet. Their request is not used.
    pub fn with_options(path: impl Into<PathBuf>, options: ReceiverBuilder) -> Self {
        Self { path: path.into(), options }
    }

    /// Starts a read of whichever table has this name when it is opened.
    pub fn read(&self, name: &str) -> TableRead {
        TableRead::new(self.clone(), Ok(Which::Name(name.into())))
    }

    /// Starts a read of a ticket's table through this client's path, which in a container may not be the ticket's.
    pub fn read_ticket(&self, ticket: &Ticket) -> TableRead {
        TableRead::new(self.clone(), ticket.to_request())
    }

    /// The tables, by name.
    pub fn list(&self) -> Result<Vec<TableInfo>> {
        Ok(answer(self.ask(&Ask::List, None)?)?.tables.into_iter().map(|table| table.0).collect())
    }

    /// The server's memory, and who holds it.
    pub fn status(&self) -> Result<ServerStatus> {
        let status = answer(self.ask(&Ask::Status, None)?)?.status;
        status.map(|status| status.0).ok_or_else(|| violation("its answer has no status"))
    }

    /// Withdraws a table, if the server allows changes.
    pub fn remove(&self, name: &str) -> Result<()> {
        answer(self.ask(&Ask::Remove { name: name.into() }, None)?).map(drop)
    }

    /// Puts a table, if the server allows changes. The server copies it, on the device, so this process may then exit.
    /// If it dies first, or an item of `batches` is an error, the server's tables stay as they were.
    ///
    /// Batches are sent as by [`Sender::send`](crate::Sender::send), and must be on the server's device.
    pub fn put(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl IntoIterator<Item = impl Into<Result<DeviceRecordBatch>>>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Ticket> {
        let (ours, theirs) = UnixStream::pair().or_io("cannot make a socket")?;
        let (outcome, timeout) =
            (self.ask(&Ask::Put { name: name.into() }, Some(theirs))?, self.options.timeout);
        let mut source = Ok(());
        let sent = Request::from_socket(ours, timeout).and_then(|mut request| {
            // This process made both ends of `ours`, so the server's user is taken from the first connection.
            request.copies_everything = outcome.subscription.peer.is_another_user();
            let mut sender = request.reply(schema, ctx, out)?;
            sender.set_timeout(timeout);
            for batch in batches {
                sender.send(&batch.into().inspect_err(|error| source = Err(error.clone()))?)?;
            }
            sender.finish()
        });
        source?;
        // If the server hung up, its answer says why.
        sent.or_else(|error| if error.kind() == ErrorKind::Disconnected { Ok(()) } else { Err(error) })?;
        let table = answer(outcome)?.tables.pop();
        table.map(|table| table.0.ticket).ok_or_else(|| violation("its answer has no table"))
    }

    /// A request with a socket has a connection of its own.
    pub(super) fn ask(&self, ask: &Ask, socket: Option<UnixStream>) -> Result<Receiver> {
        let request = serde_json::to_vec(ask).or_io("cannot write JSON")?;
        let options = self.options.clone().request(request);
        match socket {
            Some(socket) => options.connect_with(&self.path, Some(socket.into())),
            None => options.open_shared(&self.path),
        }
    }
}

fn answer(mut receiver: Receiver) -> Result<Answer> {
    let mut json = Vec::new();
    while receiver.recv()?.is_some() {
        json.extend_from_slice(receiver.metadata());
        if json.len() > LONGEST_SENDER_FRAME {
            return Err(violation("its answer is over 256 MiB"));
        }
    }
    match serde_json::from_slice(&json) {
        Ok(Answer { error: Some(error), .. }) => {
            Err(Error::new(ErrorKind::Rejected, format!("the server refused: {}", printable(&error))))
        }
        answer => answer.map_err(|_| violation("it is not a table server")),
    }
}

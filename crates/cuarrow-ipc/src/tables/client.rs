//! The client of a table server.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use arrow_schema::SchemaRef;
use cuarrow_base::printable;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Error, ErrorKind, ExecContext, IoContext, Resource, Result};

use super::messages::{Answer, Command, ServerStatus, TableInfo, TableRef};
use super::read::TableRead;
use super::ticket::Ticket;
use crate::protocol::{MAX_SENDER_FRAME_LEN, violation};
use crate::receiver::{Receiver, ReceiverBuilder};
use crate::request::Request;

/// A client of a [`Server`](crate::Server) in another process. Only [`put`](Self::put) needs access to the server's
/// GPU.
///
/// All the clients of one server in a process share a connection, so each chunk of the server's memory is mapped once.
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

    /// A client whose requests use these options: a label, a timeout, another user to trust, or waiting for a server
    /// that is not up yet. The options' [`request`](ReceiverBuilder::request) is ignored.
    pub fn with_options(path: impl Into<PathBuf>, options: ReceiverBuilder) -> Self {
        Self { path: path.into(), options }
    }

    /// Starts a read of whichever table has this name when it is opened.
    pub fn read(&self, name: &str) -> TableRead {
        TableRead::new(self.clone(), Ok(TableRef::Name(name.into())))
    }

    /// Starts a read of a ticket's table through this client's path. In a container, that path may differ from the
    /// ticket's.
    pub fn read_ticket(&self, ticket: &Ticket) -> TableRead {
        TableRead::new(self.clone(), ticket.to_table_ref())
    }

    /// Lists the server's tables, sorted by name.
    pub fn list(&self) -> Result<Vec<TableInfo>> {
        Ok(read_answer(self.send_command(&Command::List, None)?)?
            .tables
            .into_iter()
            .map(|table| table.0)
            .collect())
    }

    /// Reports the server's memory use, and which readers hold its memory.
    pub fn status(&self) -> Result<ServerStatus> {
        let status = read_answer(self.send_command(&Command::Status, None)?)?.status;
        status.map(|status| status.0).ok_or_else(|| violation("its answer has no status"))
    }

    /// Removes a table. Fails if the server does not allow changes, or has no such table.
    pub fn remove(&self, name: &str) -> Result<()> {
        read_answer(self.send_command(&Command::Remove { name: name.into() }, None)?).map(drop)
    }

    /// Puts a table on the server, if the server allows changes. The server copies the table on the device, so this
    /// process may then exit. If this process dies first, or an item of `batches` is an error, the server's tables do
    /// not change.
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
        let (ours, theirs) = UnixStream::pair().io_context("cannot make a socket")?;
        let answer_stream = self.send_command(&Command::Put { name: name.into() }, Some(theirs))?;
        let timeout = self.options.timeout;
        let mut input_result = Ok(());
        let sent = Request::from_socket(ours, timeout).and_then(|mut request| {
            // This process created both ends of the pair, so the pair's credentials say nothing of the server. The
            // server's user comes from the connection that carried the request.
            request.copies_everything = answer_stream.handle.peer.is_another_user();
            let mut sender = request.reply(schema, ctx, out)?;
            sender.set_timeout(timeout);
            for batch in batches {
                sender.send(&batch.into().inspect_err(|error| input_result = Err(error.clone()))?)?;
            }
            sender.finish()
        });
        input_result?;
        // If the server closed the socket, its answer gives the reason.
        sent.or_else(|error| if error.kind() == ErrorKind::Disconnected { Ok(()) } else { Err(error) })?;
        let table = read_answer(answer_stream)?.tables.pop();
        table.map(|table| table.0.ticket).ok_or_else(|| violation("its answer has no table"))
    }

    /// Sends a command. A command that carries a socket needs a connection of its own, because only `Hello` can carry
    /// one.
    pub(super) fn send_command(&self, command: &Command, socket: Option<UnixStream>) -> Result<Receiver> {
        let request = serde_json::to_vec(command).io_context("cannot write JSON")?;
        let options = self.options.clone().request(request);
        match socket {
            Some(socket) => options.connect_with(&self.path, Some(socket.into())),
            None => options.open_shared(&self.path),
        }
    }
}

/// Reads a whole answer, which is JSON split over the metadata of the stream's batches.
fn read_answer(mut receiver: Receiver) -> Result<Answer> {
    let mut json = Vec::new();
    while receiver.recv()?.is_some() {
        json.extend_from_slice(receiver.metadata());
        if json.len() > MAX_SENDER_FRAME_LEN {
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

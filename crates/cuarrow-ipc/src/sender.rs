//! The sending end of a channel.

use std::cell::Cell;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use cuarrow_column::__private::{Keep, Relocation, in_column, in_order_of};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::__private::check_same_device;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use crate::private_memory::PrivateMemory;
use crate::protocol::{LONGEST_REQUEST, LONGEST_SENDER_FRAME, Message, Outgoing, Role, Sending};
use crate::transport::{Deadline, Link};

const AWAITED_BY_SEND: &str = "the receiver to take a batch";

/// Sends batches to one receiver, from [`Request::reply`](crate::Request::reply).
///
/// Each column that is sent stays allocated until the receiver has dropped it or has died, whatever becomes
/// of this sender or its socket. Dropping a sender without [`finish`](Self::finish) aborts the stream.
pub struct Sender {
    pub(crate) link: Arc<Link<Sending>>,
    schema: SchemaRef,
    ctx: ExecContext,
    copying: Copying,
    timeout: Option<Duration>,
}

/// Which buffers a sender copies before it sends them.
pub(crate) enum Copying {
    Forbidden,
    /// Those that cannot be mapped, to this resource.
    Unshareable(Resource),
    /// All, for a receiver of another user. A dictionary that consecutive batches have is copied once.
    Everything {
        copies: Box<Relocation>,
        _memory: PrivateMemory,
    },
}

/// What [`Sender::send`] did with a batch's buffers. A slice that is not copied counts the whole of the buffers that it uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendReport {
    /// The bytes that the receiver can now read, copied ones included.
    pub bytes_shared: usize,
    /// The bytes that had to be copied into shareable memory first.
    pub bytes_copied: usize,
}

impl Sender {
    pub(crate) fn new(
        link: Arc<Link<Sending>>,
        schema: SchemaRef,
        ctx: &ExecContext,
        copying: Copying,
    ) -> Self {
        Self { link, schema, ctx: ctx.clone(), copying, timeout: None }
    }

    /// Limits each wait in [`send`](Self::send), [`finish`](Self::finish) and [`abort`](Self::abort). By
    /// default there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Queues a batch, which goes out as soon as the device has finished writing it.
    ///
    /// Its columns are matched to the stream's by name. This waits while the window is full. After a timeout, the batch has
    /// not been queued.
    ///
    /// Buffers on a [`Pool`](cuarrow_memory::Pool) are shared where they lie, with no wait for the device. Others are copied
    /// first, as by [`DeviceRecordBatch::ensure_on`].
    pub fn send(&mut self, batch: &DeviceRecordBatch) -> Result<SendReport> {
        self.send_with_metadata(batch, &[])
    }

    /// As [`send`](Self::send), with up to 1 MiB of your own for [`Receiver::metadata`](crate::Receiver::metadata).
    pub fn send_with_metadata(&mut self, batch: &DeviceRecordBatch, metadata: &[u8]) -> Result<SendReport> {
        let batch = &*in_order_of(batch, &self.schema)
            .map_err(|error| error.context("the batch does not match the stream"))?;
        batch
            .device()
            .map_or(Ok(()), |device| check_same_device("stream", self.ctx.device(), "batch", device))?;
        if metadata.len() > LONGEST_REQUEST {
            let message = format!("a batch's metadata may have 1 MiB, not {} bytes", metadata.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let deadline = Deadline::after(self.timeout);
        let shared = if let Copying::Everything { .. } = self.copying { None } else { Outgoing::of(batch) };
        let (mut outgoing, bytes_copied) =
            shared.map_or_else(|| self.copy(batch, deadline), |outgoing| Ok((outgoing, 0)))?;
        outgoing.set_metadata(metadata);
        if outgoing.encoded_len() > LONGEST_SENDER_FRAME {
            return Err(Error::new(ErrorKind::Unsupported, "a batch's description may take up to 256 MiB"));
        }
        outgoing.pin_writes()?;
        let report = SendReport { bytes_shared: outgoing.bytes(), bytes_copied };
        let waiting = Cell::new(Some(outgoing));
        // Whether the batch has been queued, now or before.
        let offer = |sending: &mut Sending| {
            let refused = waiting.take().and_then(|outgoing| sending.offer(outgoing));
            let queued = refused.is_none();
            waiting.set(refused);
            queued
        };
        let ready = |sending: &mut Sending| match offer(sending) {
            true => Some(sending.check_delivery()),
            false => sending.failure().map(Err),
        };
        self.link.wait(deadline, AWAITED_BY_SEND, |sending| _ = offer(sending), ready)?;
        Ok(report)
    }

    /// A descriptor for an event loop, readable while [`send`](Self::send) would not wait. Do not read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.link.flag()
    }

    /// Ends the stream cleanly, and waits until every batch has been written to the socket.
    ///
    /// The process may then exit: the receiver can still read them all. After a timeout, the stream goes on
    /// finishing in the background.
    pub fn finish(self) -> Result<()> {
        self.end(Message::Finish)
    }

    /// As [`finish`](Self::finish), but after the last batch the receiver gets an [`ErrorKind::Aborted`] with
    /// up to 4 KiB of `reason`.
    pub fn abort(self, reason: &str) -> Result<()> {
        self.end(Message::Abort(reason.into()))
    }

    fn end(self, ending: Message) -> Result<()> {
        let ready = |sending: &mut Sending| sending.has_ended().map(|ended| ended.then_some(())).transpose();
        self.link.wait(
            Deadline::after(self.timeout),
            "the last batches to go out",
            |sending| sending.end(ending),
            ready,
        )
    }

    fn copy(&mut self, batch: &DeviceRecordBatch, deadline: Deadline) -> Result<(Outgoing, usize)> {
        let copies = match &mut self.copying {
            Copying::Everything { copies, .. } => &mut **copies,
            Copying::Unshareable(out) => &mut Relocation::new(Keep::Shareable, &self.ctx, out),
            Copying::Forbidden => {
                let is_shareable =
                    |column: &usize| batch.project(&[*column]).is_ok_and(|one| Outgoing::of(&one).is_some());
                let column = (0..batch.num_columns()).find(|column| !is_shareable(column)).unwrap_or(0);
                let error =
                    Error::new(ErrorKind::InvalidArgument, "it is not on a Pool, and copies are forbidden");
                return Err(in_column(self.schema.field(column), error));
            }
        };
        // Room comes first, so that a send that times out has copied nothing.
        self.link.wait(deadline, AWAITED_BY_SEND, |_| (), |sending| sending.is_ready().then_some(Ok(())))?;
        let (before, copy) = (copies.bytes_copied(), copies.batch(batch));
        copies.forget_rows();
        let outgoing = Outgoing::of(&copy?).ok_or_else(|| {
            let message = format!(
                "neither the batch nor {:?} has shareable memory: reply with a Pool",
                copies.resource()
            );
            Error::new(ErrorKind::Unsupported, message)
        })?;
        Ok((outgoing, copies.bytes_copied() - before))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.link.update(|sending| sending.end(Message::Abort("it was dropped without finishing".into())));
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("device", self.ctx.device()).finish_non_exhaustive()
    }
}

//! The sending end of a channel.

use std::cell::Cell;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow_schema::SchemaRef;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::in_order_of;
use cuarrow_memory::check_same_device;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use crate::copying::Copying;
use crate::protocol::{FIRST_STREAM, LONGEST_REQUEST, Message, Outgoing, Sending};
use crate::transport::{Bell, Deadline, Link, Spin};

const AWAITED_BY_SEND: &str = "the receiver to take a batch";

/// Sends batches to one receiver, from [`Request::reply`](crate::Request::reply).
///
/// Each column that is sent stays allocated until the receiver has dropped it or has died, whatever becomes
/// of this sender or its socket. Dropping a sender without [`finish`](Self::finish) aborts the stream.
pub struct Sender {
    link: Arc<Link<Sending>>,
    schema: SchemaRef,
    device: Device,
    copying: Copying,
    timeout: Option<Duration>,
    spin: Spin,
    flag: OnceLock<Arc<Bell>>,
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
    pub(crate) fn new(link: Arc<Link<Sending>>, schema: SchemaRef, device: Device, copying: Copying) -> Self {
        Self {
            link,
            schema,
            device,
            copying,
            timeout: None,
            spin: Spin::up_to(Spin::BRIEF),
            flag: OnceLock::new(),
        }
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
        batch.device().map_or(Ok(()), |device| check_same_device("stream", &self.device, "batch", device))?;
        if metadata.len() > LONGEST_REQUEST {
            let message = format!("a batch's metadata may have 1 MiB, not {} bytes", metadata.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let deadline = Deadline::after(self.timeout);
        let shared = self.copying.without_a_copy(batch);
        let (mut outgoing, bytes_copied) =
            shared.map_or_else(|| self.copy(batch, deadline), |outgoing| Ok((outgoing, 0)))?;
        outgoing.prepare(metadata)?;
        let report = SendReport { bytes_shared: outgoing.bytes(), bytes_copied };
        let waiting = Cell::new(Some(outgoing));
        // Whether the batch has been queued, now or before.
        let offer = |sending: &mut Sending| {
            let refused = waiting.take().and_then(|outgoing| sending.offer(FIRST_STREAM, outgoing));
            let queued = refused.is_none();
            waiting.set(refused);
            queued
        };
        let ready = |sending: &mut Sending| match offer(sending) {
            true => Some(sending.only_stream().check_delivery()),
            false => sending.only_stream().failure().map(Err),
        };
        self.link.wait((deadline, AWAITED_BY_SEND), &mut self.spin, |sending| _ = offer(sending), ready)?;
        Ok(report)
    }

    /// A descriptor for an event loop, readable while [`send`](Self::send) would not wait. Do not read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.link.flag(&self.flag, Sending::set_flag)
    }

    /// Whether [`send`](Self::send) would not wait.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.link.peek(|sending| sending.only_stream().is_ready())
    }

    /// Ends the stream cleanly, and waits until every batch has gone out.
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

    fn end(mut self, ending: Message) -> Result<()> {
        self.link.check_peer();
        let ready = |sending: &mut Sending| {
            sending.only_stream().has_ended().map(|ended| ended.then_some(())).transpose()
        };
        let wait = (Deadline::after(self.timeout), "the last batches to go out");
        self.link.wait(wait, &mut self.spin, |sending| sending.end(FIRST_STREAM, ending), ready)
    }

    fn copy(&mut self, batch: &DeviceRecordBatch, deadline: Deadline) -> Result<(Outgoing, usize)> {
        // Room comes first, so that a send that times out has copied nothing.
        if !matches!(self.copying, Copying::Forbidden) {
            let has_room = |sending: &mut Sending| sending.only_stream().is_ready().then_some(Ok(()));
            self.link.wait((deadline, AWAITED_BY_SEND), &mut self.spin, |_| (), has_room)?;
        }
        let (copy, bytes_copied) = self.copying.copy(batch)?;
        Ok((self.copying.describe(&copy)?, bytes_copied))
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.link.update(|sending| {
            sending.end(FIRST_STREAM, Message::Abort("it was dropped without finishing".into()))
        });
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("device", &self.device).finish_non_exhaustive()
    }
}

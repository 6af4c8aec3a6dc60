//! The sending end of a channel.

use std::cell::Cell;
use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow_schema::SchemaRef;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::with_column_order;
use cuarrow_memory::{Device, Error, ErrorKind, Result, check_same_device};

use crate::copying::Copying;
use crate::protocol::{FIRST_STREAM, MAX_REQUEST_LEN, Message, Outgoing, Sending};
use crate::transport::{Deadline, EventFd, Link, Spin};

const AWAITED_BY_SEND: &str = "the receiver to take a batch";

/// Sends batches to one receiver, from [`Request::reply`](crate::Request::reply).
///
/// Each column that is sent stays allocated until the receiver drops it or dies, even if this sender is dropped or its
/// socket closes. Dropping a sender without calling [`finish`](Self::finish) aborts the stream.
pub struct Sender {
    link: Arc<Link<Sending>>,
    schema: SchemaRef,
    device: Device,
    copying: Copying,
    timeout: Option<Duration>,
    spin: Spin,
    flag: OnceLock<Arc<EventFd>>,
}

/// What [`Sender::send`] did with a batch's buffers. For a slice that is not copied, its whole buffers are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SendReport {
    /// The bytes that the receiver can now read, including any that were copied.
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

    /// Queues a batch, which is sent as soon as the device has finished writing it.
    ///
    /// The batch's columns are matched to the stream's schema by name. This waits while the window is full. If the wait
    /// times out, the batch has not been queued.
    ///
    /// Buffers on a [`Pool`](cuarrow_memory::Pool) are shared in place, with no wait for the device. Other buffers are
    /// copied first, as by [`DeviceRecordBatch::ensure_on`].
    pub fn send(&mut self, batch: &DeviceRecordBatch) -> Result<SendReport> {
        self.send_with_metadata(batch, &[])
    }

    /// Like [`send`](Self::send), and attaches up to 1 MiB that the receiver reads as
    /// [`Receiver::metadata`](crate::Receiver::metadata).
    pub fn send_with_metadata(&mut self, batch: &DeviceRecordBatch, metadata: &[u8]) -> Result<SendReport> {
        let batch = &*with_column_order(batch, &self.schema)
            .map_err(|error| error.context("the batch does not match the stream"))?;
        batch.device().map_or(Ok(()), |device| check_same_device("stream", &self.device, "batch", device))?;
        if metadata.len() > MAX_REQUEST_LEN {
            let message = format!("a batch's metadata may have 1 MiB, not {} bytes", metadata.len());
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let deadline = Deadline::after(self.timeout);
        let shared = self.copying.describe_without_copy(batch);
        let (mut outgoing, bytes_copied) =
            shared.map_or_else(|| self.copy(batch, deadline), |outgoing| Ok((outgoing, 0)))?;
        outgoing.prepare(metadata)?;
        let report = SendReport { bytes_shared: outgoing.bytes(), bytes_copied };
        let waiting = Cell::new(Some(outgoing));
        // Tries to queue the batch. Returns whether it has been queued, by this call or an earlier one.
        let try_queue = |sending: &mut Sending| {
            let refused = waiting.take().and_then(|outgoing| sending.try_queue(FIRST_STREAM, outgoing));
            let queued = refused.is_none();
            waiting.set(refused);
            queued
        };
        let ready = |sending: &mut Sending| match try_queue(sending) {
            true => Some(sending.only_stream().check_delivery()),
            false => sending.only_stream().failure().map(Err),
        };
        self.link.wait(deadline, AWAITED_BY_SEND, &mut self.spin, |sending| _ = try_queue(sending), ready)?;
        Ok(report)
    }

    /// A descriptor for an event loop, readable while [`send`](Self::send) would not wait. Do not read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.link.ready_fd(&self.flag, Sending::set_ready_flag)
    }

    /// Whether [`send`](Self::send) would not wait.
    #[cfg(feature = "tokio")]
    pub(crate) fn is_ready(&self) -> Result<bool> {
        self.link.peek(|sending| sending.only_stream().is_ready())
    }

    /// Ends the stream cleanly, and waits until every batch has been sent.
    ///
    /// The process may then exit, and the receiver can still read every batch. If the wait times out, the stream
    /// continues to finish in the background.
    pub fn finish(self) -> Result<()> {
        self.end(Message::Finish)
    }

    /// Like [`finish`](Self::finish), but after the last batch the receiver gets an [`ErrorKind::Aborted`] with up to 4
    /// KiB of `reason`.
    pub fn abort(self, reason: &str) -> Result<()> {
        self.end(Message::Abort(reason.into()))
    }

    fn end(mut self, ending: Message) -> Result<()> {
        self.link.check_peer();
        let ready = |sending: &mut Sending| {
            sending.only_stream().has_ended().map(|ended| ended.then_some(())).transpose()
        };
        let deadline = Deadline::after(self.timeout);
        self.link.wait(
            deadline,
            "the last batches to go out",
            &mut self.spin,
            |sending| sending.end(FIRST_STREAM, ending),
            ready,
        )
    }

    fn copy(&mut self, batch: &DeviceRecordBatch, deadline: Deadline) -> Result<(Outgoing, usize)> {
        // Wait for room in the window first, so that a send that times out has copied nothing.
        if !matches!(self.copying, Copying::Forbidden) {
            let has_room = |sending: &mut Sending| sending.only_stream().is_ready().then_some(Ok(()));
            self.link.wait(deadline, AWAITED_BY_SEND, &mut self.spin, |_| (), has_room)?;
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

//! The receiving end of a channel.

mod connect;
mod copies;

use std::fmt;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, ErrorKind, Result};

use self::connect::StreamHandle;
use self::copies::Copier;
pub use self::copies::Transport;
use crate::transport::{self, Deadline, EventFd, Spin};

/// Waking a sleeping core takes up to about 50 µs, which adds at most 5% to any wait that is longer than this.
const DEFAULT_SPIN: Duration = Duration::from_millis(1);
const MAX_SPIN: Duration = Duration::from_secs(60);

/// Receives batches that lie in the sender's memory, mapped read-only.
///
/// Dropping a column returns its memory to the sender, once the CUDA streams that read it have finished. Batches stay
/// readable after this receiver is dropped, and after the sender exits or is killed.
///
/// As an iterator, it yields the batches, and then one error if the sender did not finish cleanly. See the
/// [crate's docs](crate) for an example.
pub struct Receiver {
    pub(crate) handle: StreamHandle,
    schema: SchemaRef,
    device: Device,
    timeout: Option<Duration>,
    spin: Spin,
    /// Whether the iterator has yielded an error that ends it.
    has_failed: bool,
    metadata: Bytes,
    flag: OnceLock<Arc<EventFd>>,
    copier: Option<Box<Copier>>,
    /// A batch that could not be copied, perhaps for lack of memory, and its metadata. The next `recv` tries it again.
    uncopied: Option<(DeviceRecordBatch, Bytes)>,
}

impl Receiver {
    fn new(handle: StreamHandle, schema: SchemaRef, device: Device, options: &ReceiverBuilder) -> Self {
        Self {
            handle,
            schema,
            device,
            timeout: options.timeout,
            spin: Spin::up_to(options.spin),
            has_failed: false,
            metadata: Bytes::new(),
            flag: OnceLock::new(),
            copier: None,
            uncopied: None,
        }
    }

    /// Connects with an empty request, and waits for the sender's reply.
    pub fn connect(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().connect(path)
    }

    /// Returns a builder, for a receiver with options.
    pub fn builder() -> ReceiverBuilder {
        ReceiverBuilder {
            request: Bytes::new(),
            label: String::new(),
            timeout: None,
            spin: DEFAULT_SPIN,
            waits_for_listener: false,
            other_users: Vec::new(),
            device: None,
        }
    }

    /// The schema of every batch.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// The device that the batches are on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the batches lie in the sender's memory, or are copies. See [`TableRead::copy`](crate::TableRead::copy).
    pub fn transport(&self) -> Transport {
        if self.copier.is_some() { Transport::Copied } else { Transport::Mapped }
    }

    /// Limits each wait for a batch. After a timeout, you can wait again.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Waits for the next batch. The device has finished writing it, so any stream can read it at once. `None` means
    /// that the sender has finished.
    ///
    /// If the sender aborted or died, the batches that it sent come first, and then the error.
    pub fn recv(&mut self) -> Result<Option<DeviceRecordBatch>> {
        let StreamHandle { link, stream, .. } = &self.handle;
        let deadline = Deadline::after(self.timeout);
        let mut received = match self.uncopied.take() {
            None => {
                link.wait(deadline, "a batch", &mut self.spin, |_| (), |receiving| receiving.take(*stream))?
            }
            uncopied => uncopied,
        };
        match (&mut self.copier, &mut received) {
            (Some(copier), Some((batch, metadata))) => {
                *batch = copier
                    .copy(batch)
                    .inspect_err(|_| self.uncopied = Some((batch.clone(), metadata.clone())))?;
            }
            (Some(copier), None) => **copier = Copier::Finished,
            (None, _) => {}
        }
        let (batch, metadata) = received.unzip();
        self.metadata = metadata.unwrap_or_default();
        Ok(batch)
    }

    /// The metadata that was sent with the last batch received.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }

    /// A descriptor for an event loop, readable while [`recv`](Self::recv) would not wait. Do not read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        let StreamHandle { link, stream, .. } = &self.handle;
        link.ready_fd(&self.flag, |receiving, flag| receiving.set_ready_flag(*stream, flag))
    }
}

impl Iterator for Receiver {
    type Item = Result<DeviceRecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        self.recv().inspect_err(|error| self.has_failed = error.kind() != ErrorKind::TimedOut).transpose()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("device", &self.device).finish_non_exhaustive()
    }
}

/// The options of a [`Receiver`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiverBuilder {
    request: Bytes,
    label: String,
    pub(crate) timeout: Option<Duration>,
    spin: Duration,
    waits_for_listener: bool,
    other_users: Vec<u32>,
    /// The only device to accept, so that a peer cannot make this process initialise another.
    pub(crate) device: Option<Device>,
}

impl ReceiverBuilder {
    /// Sets up to 1 MiB that tells the sender what you want. The sender reads it as
    /// [`Request::body`](crate::Request::body).
    pub fn request(mut self, body: impl AsRef<[u8]>) -> Self {
        self.request = Bytes::copy_from_slice(body.as_ref());
        self
    }

    /// Sets a name of up to 4 KiB that identifies this receiver to the sender.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// Limits the wait for the sender's reply, and each later wait for a batch. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Sets how long a wait for a batch spins, yielding its core between checks, before it sleeps. The default is 1 ms,
    /// and the maximum is a minute. Zero saves CPU time, but adds the time to wake a thread to each batch's latency.
    ///
    /// After a wait that takes longer than this, the next wait sleeps at once, so a slow stream costs no CPU time.
    pub fn spin(mut self, duration: Duration) -> Self {
        self.spin = duration.min(MAX_SPIN);
        self
    }

    /// Waits, within the timeout, for a listener that is not up yet. By default, a missing listener is an error.
    pub fn wait_for_listener(mut self) -> Self {
        self.waits_for_listener = true;
        self
    }

    /// Trusts a sender that is a process of another user.
    pub fn admit_user(mut self, user_id: u32) -> Self {
        self.other_users.push(user_id);
        self
    }

    /// Connects to a [`Listener`](crate::Listener), and waits for the sender's reply.
    pub fn connect(self, path: impl AsRef<Path>) -> Result<Receiver> {
        self.connect_with(path.as_ref(), None)
    }

    /// Like [`Self::connect`], and sends `attachment` with the request.
    pub(crate) fn connect_with(self, path: &Path, attachment: Option<OwnedFd>) -> Result<Receiver> {
        let deadline = Deadline::after(self.timeout);
        let socket = transport::connect(path, self.waits_for_listener, deadline)?;
        self.open_exclusive(socket, attachment, deadline)
    }

    /// Uses a socket that is already connected, such as one of a pair, and waits for the sender's reply.
    pub fn over(self, socket: UnixStream) -> Result<Receiver> {
        self.open_exclusive(socket.into(), None, Deadline::after(self.timeout))
    }
}

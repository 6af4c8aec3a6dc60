//! The receiving end of a channel.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::__private::IoContext;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use crate::protocol::{
    FROM_SENDER, LONGEST_REQUEST, LONGEST_TEXT, Message, Receiving, VERSION, WIDEST_WINDOW, printable,
    schema, violation,
};
use crate::transport::{self, Credentials, Deadline, Lifeline, Link, Unshared, Wire, check_peer};

/// Waking a sleeping core takes up to some 50 µs, which is no more than 5% of any longer wait.
const DEFAULT_SPIN: Duration = Duration::from_millis(1);
const LONGEST_SPIN: Duration = Duration::from_secs(60);

/// Receives batches that lie in the sender's memory, mapped read-only.
///
/// Dropping a column hands its memory back, once the streams that read it have finished. Batches stay
/// readable after this receiver is dropped, and after the sender exits or is killed.
///
/// As an iterator it yields the batches, then one error if the stream did not finish cleanly. See the
/// [crate](crate) for an example.
pub struct Receiver {
    link: Arc<Link<Receiving>>,
    schema: SchemaRef,
    device: Device,
    timeout: Option<Duration>,
    spin: Duration,
    /// Whether the last wait was within `spin`, so that the next may well be.
    prompt: bool,
    failed: bool,
    metadata: Bytes,
    pub(crate) peer: Credentials,
}

impl Receiver {
    /// Connects with an empty request, and waits for the sender's reply.
    pub fn connect(path: impl AsRef<Path>) -> Result<Self> {
        Self::builder().connect(path)
    }

    /// Starts a connection with options.
    pub fn builder() -> ReceiverBuilder {
        ReceiverBuilder {
            request: Bytes::new(),
            label: String::new(),
            timeout: None,
            spin: DEFAULT_SPIN,
            is_patient: false,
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

    /// Limits each wait for a batch. After a timeout, you can wait again.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Waits for the next batch, whose contents are final. `None` means that the sender has finished.
    ///
    /// If the sender aborted or died, the batches that it sent come first, and then the error.
    pub fn recv(&mut self) -> Result<Option<DeviceRecordBatch>> {
        let received = match self.link.peek(Receiving::take_quietly)? {
            None => self.wait()?,
            waiting => waiting,
        };
        let (batch, metadata) = received.unzip();
        self.metadata = metadata.unwrap_or_default();
        Ok(batch)
    }

    /// What was sent with the batch that was received last.
    pub fn metadata(&self) -> &[u8] {
        &self.metadata
    }

    /// A descriptor for an event loop, readable while [`recv`](Self::recv) would not wait. Do not read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.link.flag()
    }

    fn wait(&mut self) -> Result<Option<(DeviceRecordBatch, Bytes)>> {
        let spin_end = Instant::now() + self.spin;
        let deadline = Deadline::after(self.timeout).spinning_until(self.prompt.then_some(spin_end));
        let received = self.link.wait(deadline, "a batch", |_| (), Receiving::take);
        self.prompt = Instant::now() < spin_end;
        received
    }
}

impl Iterator for Receiver {
    type Item = Result<DeviceRecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed {
            return None;
        }
        self.recv().inspect_err(|error| self.failed = error.kind() != ErrorKind::TimedOut).transpose()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.link.update(|receiving| receiving.cancel("it was dropped"));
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
    is_patient: bool,
    other_users: Vec<u32>,
    /// The only device to accept, so that a peer cannot make this process start another.
    pub(crate) device: Option<Device>,
}

impl ReceiverBuilder {
    /// Up to 1 MiB that tells the sender what is wanted, as [`Request::body`](crate::Request::body).
    pub fn request(mut self, body: impl AsRef<[u8]>) -> Self {
        self.request = Bytes::copy_from_slice(body.as_ref());
        self
    }

    /// Up to 4 KiB that names this receiver to the sender.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// Limits the wait for the sender's reply, and each later wait for a batch. By default there is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// How long a wait for a batch keeps checking, and yielding its core, before it sleeps: by default 1 ms,
    /// and at most a minute. Zero saves CPU time, and adds the time to wake up to each hand-over.
    ///
    /// After a wait that outlasts this the next sleeps at once, so a slow stream costs no CPU time.
    pub fn spin(mut self, duration: Duration) -> Self {
        self.spin = duration.min(LONGEST_SPIN);
        self
    }

    /// Waits for a listener that is not up yet, within the timeout. By default that is an error.
    pub fn wait_for_listener(mut self) -> Self {
        self.is_patient = true;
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

    /// `attachment` goes with the request.
    pub(crate) fn connect_with(self, path: &Path, attachment: Option<OwnedFd>) -> Result<Receiver> {
        let deadline = Deadline::after(self.timeout);
        let socket = transport::connect(path, self.is_patient, deadline)?;
        self.open(socket, attachment, deadline)
    }

    /// Uses a socket that is already connected, such as one of a pair, and waits for the sender's reply.
    pub fn over(self, socket: UnixStream) -> Result<Receiver> {
        let deadline = Deadline::after(self.timeout);
        self.open(socket.into(), None, deadline)
    }

    fn open(self, socket: OwnedFd, attachment: Option<OwnedFd>, deadline: Deadline) -> Result<Receiver> {
        let Self { request, label, timeout, spin, other_users, device, .. } = self;
        if request.len() > LONGEST_REQUEST || label.len() > LONGEST_TEXT {
            let message = format!(
                "a request may have 1 MiB and a label 4 KiB, not {} and {} bytes",
                request.len(),
                label.len()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let peer = check_peer(socket.as_fd(), &other_users)?;
        let (watched, held) = Unshared::pipe().or_io("cannot create a pipe")?;
        let mut wire = Wire::new(socket, FROM_SENDER);
        wire.start((Message::Hello { version: VERSION, label, request }, Some(watched)));
        wire.attachments.extend(attachment);
        match wire.flush_until(deadline) {
            // A listener that has hung up may have said why.
            Err(error) if error.kind() != ErrorKind::Disconnected => return Err(error),
            _ => {}
        }
        let terms = wire.receive(deadline, "the sender's reply").and_then(|reply| terms_of(reply, device));
        let (device, schema, window) =
            terms.inspect_err(|error| wire.send_last(Message::Cancel(error.to_string())))?;
        let link = Link::start(wire, Lifeline::Held(held), |bell| {
            Receiving::new(device.clone(), schema.clone(), window, bell)
        })?;
        Ok(Receiver {
            link,
            schema,
            device,
            timeout,
            spin,
            prompt: false,
            failed: false,
            metadata: Bytes::new(),
            peer,
        })
    }
}

/// The device, schema and window of a sender that has accepted.
fn terms_of(reply: Message, only: Option<Device>) -> Result<(Device, SchemaRef, usize)> {
    if let (Message::Accept { device, .. }, Some(only)) = (&reply, only)
        && *device != only.uuid()
    {
        return Err(Error::new(
            ErrorKind::DeviceMismatch,
            format!("the batches must be on {only} ({})", only.name()),
        ));
    }
    match reply {
        Message::Accept { version: VERSION, device, schema, window }
            if (1..=WIDEST_WINDOW).contains(&(window as usize)) =>
        {
            Ok((Device::from_uuid(device)?, Arc::new(schema::decode(&schema)?), window as usize))
        }
        Message::Accept { version, window, .. } => {
            Err(violation(format!("it chose version {version} and a window of {window}")))
        }
        Message::Reject { reason, not_found: true } => {
            Err(Error::new(ErrorKind::NotFound, printable(&reason)))
        }
        Message::Reject { reason, .. } => Err(Error::new(
            ErrorKind::Rejected,
            format!("the sender rejected the request: {}", printable(&reason)),
        )),
        other => Err(violation(format!("it replied with {}", other.name()))),
    }
}

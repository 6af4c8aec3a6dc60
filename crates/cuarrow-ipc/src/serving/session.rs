//! One connection of a server. Its thread answers each request, and gives each stream a batch whenever its window has
//! room.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use cuarrow_memory::cuda::mark_background_thread;
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};

use super::{Reply, Service, StreamCounter, StreamRequest, stopping_error};
use crate::protocol::{BatchSource, Endpoint, MAX_STREAMS, Message, RING, STREAMS, Sending, ServerEvent};
use crate::request::Request;
use crate::transport::{Credentials, Deadline, Link, Spin, prepare_thread};

/// How long a stream pauses when there is no memory for its next batch.
const PAUSE_FOR_MEMORY: Duration = Duration::from_millis(1);

/// A session's reference to its server.
#[derive(Clone)]
pub(super) struct ServiceHandle {
    pub(super) service: Arc<dyn Service>,
    pub(super) is_stopping: Arc<AtomicBool>,
    /// Dropping this tells the server that the service has been released, so it must be the last field.
    pub(super) alive: mpsc::Sender<()>,
}

pub(super) struct Session {
    link: Arc<Link<Sending>>,
    peer: Credentials,
    attachment: Option<OwnedFd>,
    may_read: Result<()>,
    counter: StreamCounter,
    spin: Spin,
    /// The [`Reply::guard`] of each stream, by the stream's id.
    guards: HashMap<u64, Box<dyn Send>>,
    /// Sends slow sources to the thread that runs them. That thread starts with the first slow source.
    worker: Option<mpsc::Sender<(u64, BatchSource)>>,
    /// `None` once the server has stopped.
    service: Option<ServiceHandle>,
}

impl Session {
    pub(super) fn start(
        mut request: Request,
        may_read: Result<()>,
        service: ServiceHandle,
    ) -> Result<Weak<Link<Sending>>> {
        let attachment = request.attachment.take();
        let peer = request.peer;
        // A spare connection must close when its one request has been answered.
        let link = request.into_served_link(if may_read.is_ok() { RING | STREAMS } else { RING })?;
        let weak = Arc::downgrade(&link);
        let session = Self {
            link,
            peer,
            attachment,
            may_read,
            counter: StreamCounter::default(),
            spin: Spin::up_to(Spin::BRIEF),
            guards: HashMap::new(),
            worker: None,
            service: Some(service),
        };
        let thread = thread::Builder::new().name("cuarrow-session".into()).spawn(|| session.run());
        thread.io_context("cannot start a connection's thread").map(|_| weak)
    }

    fn run(mut self) {
        prepare_thread();
        let next = |sending: &mut Sending| match sending.next_event() {
            None => sending.is_done().then_some(Ok(None)),
            event => Some(Ok(event)),
        };
        while let Ok(Some(event)) = self.link.wait(Deadline::after(None), "", &mut self.spin, |_| (), next) {
            // Freeing a table runs its resource's code. A panic there must not cut off the other streams.
            _ = panic::catch_unwind(AssertUnwindSafe(|| self.handle(event)));
        }
    }

    fn handle(&mut self, event: ServerEvent) {
        match event {
            ServerEvent::Opened { stream, label, request } => {
                match catch_panic(|| self.open_stream(stream, label, request)) {
                    Ok(Reply { params, source, guard }) => {
                        self.guards.insert(stream, guard);
                        let mut is_known = false;
                        self.link.update(|sending| {
                            is_known = sending.accept(stream, params);
                            sending.store_source(stream, source);
                        });
                        if !is_known {
                            self.guards.remove(&stream);
                        }
                    }
                    Err(error) => {
                        tracing::debug!(%error, "a request has been refused");
                        self.link.update(|sending| sending.end(stream, Message::refusal(&error)));
                    }
                }
            }
            ServerEvent::Resume(stream, source) if source.is_slow => {
                if let Err(error) = self.hand_to_worker(stream, source) {
                    self.link.update(|sending| sending.end(stream, Message::Abort(error.to_string())));
                }
            }
            ServerEvent::Resume(stream, source) => send_one(&self.link, stream, source),
            ServerEvent::Discard(source) => drop(source),
            ServerEvent::Closed(stream) => drop(self.guards.remove(&stream)),
            ServerEvent::RequestExpected => self.spin = Spin::up_to(Spin::BRIEF),
            ServerEvent::Stopped => (self.worker, self.service) = (None, None),
        }
    }

    fn open_stream(&mut self, stream: u64, label: String, body: Bytes) -> Result<Reply> {
        let ServiceHandle { service, is_stopping, .. } = self.service.as_ref().ok_or_else(stopping_error)?;
        // Half of the protocol's limit is left for streams that are being refused.
        if self.guards.len() >= MAX_STREAMS / 2 {
            return Err(Error::new(
                ErrorKind::Busy,
                "this process has its limit of 2^20 reads of one server",
            ));
        }
        let attachment = self.attachment.take();
        let may_read = self.may_read.clone();
        let Self { link, peer, counter, .. } = &*self;
        service.clone().open(StreamRequest {
            label,
            body,
            attachment,
            peer: *peer,
            link,
            stream,
            may_read,
            counter,
            is_stopping,
        })
    }

    fn hand_to_worker(&mut self, stream: u64, source: BatchSource) -> Result<()> {
        if self.worker.is_none() {
            let alive = self.service.as_ref().ok_or_else(stopping_error)?.alive.clone();
            let (sources, waiting) = mpsc::channel();
            let link = self.link.clone();
            let work = move || {
                mark_background_thread();
                waiting.into_iter().for_each(|(stream, source)| send_one(&link, stream, source));
                drop(alive);
            };
            thread::Builder::new()
                .name("cuarrow-copier".into())
                .spawn(work)
                .io_context("cannot start a thread")?;
            self.worker = Some(sources);
        }
        let sent = self.worker.as_ref().is_some_and(|sources| sources.send((stream, source)).is_ok());
        sent.then_some(()).ok_or_else(panicked)
    }
}

/// Queues a stream's next batch, or its last message if the source has no more. The stream's window must have room.
fn send_one(link: &Link<Sending>, stream: u64, mut source: BatchSource) {
    let batch = match catch_panic(|| source.batches.next().transpose()) {
        Ok(batch) => batch,
        // Storing the source lets the connection's other streams run meanwhile, and lets this stream be cancelled.
        Err(error) if source.is_slow && error.kind() == ErrorKind::Busy => {
            thread::sleep(PAUSE_FOR_MEMORY);
            return link.update(|sending| sending.store_source(stream, source));
        }
        Err(error) => return link.update(|sending| sending.end(stream, Message::Abort(error.to_string()))),
    };
    let source = (batch.is_some() && source.batches.size_hint().1 != Some(0)).then_some(source);
    let mut refused = None;
    link.update(|sending| {
        refused = batch.and_then(|batch| sending.try_queue(stream, batch));
        match source {
            Some(source) => sending.store_source(stream, source),
            None => sending.end(stream, Message::Finish),
        }
    });
    drop(refused);
}

/// Runs code that may call a user's resource, and turns a panic into an error.
fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()))
}

fn panicked() -> Error {
    Error::new(ErrorKind::Aborted, "a thread of the server has panicked")
}

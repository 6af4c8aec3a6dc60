//! One connection of a server. Its thread answers each request, and feeds each stream a batch at a time while it has room.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use cuarrow_memory::IoContext;
use cuarrow_memory::cuda::start_background_thread;
use cuarrow_memory::{Error, ErrorKind, Result};

use super::{Asking, Reply, Service, stopping};
use crate::protocol::{Event, Feed, MOST_STREAMS, Message, RING, Role, STREAMS, Sending};
use crate::request::Request;
use crate::transport::{Credentials, Deadline, Link, Spin, prepare_thread};

/// How long a stream pauses when there is no room for its next batch.
const PAUSE_FOR_ROOM: Duration = Duration::from_millis(1);

/// The service, and what tells the server when this session has let go of it.
type Hold = (Arc<dyn Service>, mpsc::Sender<()>);

pub(super) struct Session {
    link: Arc<Link<Sending>>,
    peer: Credentials,
    attachment: Option<OwnedFd>,
    room_to_read: Result<()>,
    counter: Arc<()>,
    spin: Spin,
    places: HashMap<u64, Box<dyn Send>>,
    /// Gets the batches of slow feeds. It starts with the first of those.
    worker: Option<mpsc::Sender<(u64, Feed)>>,
    /// `None` once the server has stopped.
    service: Option<Hold>,
}

impl Session {
    pub(super) fn start(
        mut request: Request,
        room_to_read: Result<()>,
        service: Hold,
    ) -> Result<Weak<Link<Sending>>> {
        let (attachment, peer) = (request.attachment.take(), request.peer);
        // A spare connection must close when its one request has been answered.
        let link = request.into_served_link(if room_to_read.is_ok() { RING | STREAMS } else { RING })?;
        let (weak, counter, places, service) =
            (Arc::downgrade(&link), Arc::new(()), HashMap::new(), Some(service));
        let session = Self {
            link,
            peer,
            attachment,
            room_to_read,
            counter,
            spin: Spin::up_to(Spin::BRIEF),
            places,
            worker: None,
            service,
        };
        let thread = thread::Builder::new().name("cuarrow-session".into()).spawn(|| session.run());
        thread.or_io("cannot start a connection's thread").map(|_| weak)
    }

    fn run(mut self) {
        prepare_thread();
        let next = |sending: &mut Sending| match sending.next_event() {
            None => sending.is_done().then_some(Ok(None)),
            event => Some(Ok(event)),
        };
        while let Ok(Some(event)) = self.link.wait((Deadline::after(None), ""), &mut self.spin, |_| (), next)
        {
            // Freeing a table runs its resource's code, whose panic must not cut off the other streams.
            _ = panic::catch_unwind(AssertUnwindSafe(|| self.handle(event)));
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Opened { stream, label, request } => match caught(|| self.ask(stream, label, request)) {
                Ok(Reply { terms, feed, place }) => {
                    self.places.insert(stream, place);
                    let mut is_known = false;
                    self.link.update(|sending| {
                        is_known = sending.accept(stream, terms);
                        sending.park(stream, feed);
                    });
                    if !is_known {
                        self.places.remove(&stream);
                    }
                }
                Err(error) => {
                    tracing::debug!(%error, "a request has been refused");
                    self.link.update(|sending| sending.end(stream, Message::refusal(&error)));
                }
            },
            Event::Resume(stream, feed) if feed.is_slow => {
                if let Err(error) = self.hand_to_worker(stream, feed) {
                    self.link.update(|sending| sending.end(stream, Message::Abort(error.to_string())));
                }
            }
            Event::Resume(stream, feed) => send_one(&self.link, stream, feed),
            Event::Discard(feed) => drop(feed),
            Event::Closed(stream) => drop(self.places.remove(&stream)),
            Event::Expect => self.spin = Spin::up_to(Spin::BRIEF),
            Event::Stopped => (self.worker, self.service) = (None, None),
        }
    }

    fn ask(&mut self, stream: u64, label: String, request: Bytes) -> Result<Reply> {
        let service = self.service.as_ref().ok_or_else(stopping)?.0.clone();
        // The protocol's own limit leaves room for as many refusals.
        if self.places.len() >= MOST_STREAMS / 2 {
            return Err(Error::new(
                ErrorKind::Busy,
                "this process has its limit of 2^20 reads of one server",
            ));
        }
        let (attachment, room_to_read) = (self.attachment.take(), self.room_to_read.clone());
        let Self { link, peer, counter, .. } = &*self;
        service.open(Asking { label, request, attachment, peer: *peer, link, stream, room_to_read, counter })
    }

    fn hand_to_worker(&mut self, stream: u64, feed: Feed) -> Result<()> {
        if self.worker.is_none() {
            let alive = self.service.as_ref().ok_or_else(stopping)?.1.clone();
            let ((feeds, waiting), link) = (mpsc::channel(), self.link.clone());
            let work = move || {
                start_background_thread();
                waiting.into_iter().for_each(|(stream, feed)| send_one(&link, stream, feed));
                drop(alive);
            };
            thread::Builder::new()
                .name("cuarrow-copier".into())
                .spawn(work)
                .or_io("cannot start a thread")?;
            self.worker = Some(feeds);
        }
        let sent = self.worker.as_ref().is_some_and(|feeds| feeds.send((stream, feed)).is_ok());
        sent.then_some(()).ok_or_else(panicked)
    }
}

/// Queues a stream's next batch, for which it has room, or its ending.
fn send_one(link: &Link<Sending>, stream: u64, mut feed: Feed) {
    let batch = match caught(|| feed.batches.next().transpose()) {
        Ok(batch) => batch,
        // The connection's other streams get their turns meanwhile, and the stream can be cancelled.
        Err(error) if feed.is_slow && error.kind() == ErrorKind::Busy => {
            thread::sleep(PAUSE_FOR_ROOM);
            return link.update(|sending| sending.park(stream, feed));
        }
        Err(error) => return link.update(|sending| sending.end(stream, Message::Abort(error.to_string()))),
    };
    let feed = (batch.is_some() && feed.batches.size_hint().1 != Some(0)).then_some(feed);
    let mut refused = None;
    link.update(|sending| {
        refused = batch.and_then(|batch| sending.offer(stream, batch));
        match feed {
            Some(feed) => sending.park(stream, feed),
            None => sending.end(stream, Message::Finish),
        }
    });
    drop(refused);
}

/// Runs what may reach a user's resource.
fn caught<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(panicked()))
}

fn panicked() -> Error {
    Error::new(ErrorKind::Aborted, "a thread of the server has panicked")
}

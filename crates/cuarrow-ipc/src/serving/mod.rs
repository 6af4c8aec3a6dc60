//! Answering any number of streams on each connection to a socket. The table server and offers are built on this.

mod feeds;
mod pressure;
mod session;

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use cuarrow_base::{Generation, Mutex};
use cuarrow_memory::IoContext;
use cuarrow_memory::{Error, ErrorKind, Result};
use rustix::process::{Resource as Limited, getrlimit};

pub(crate) use self::feeds::Route;
pub(crate) use self::pressure::Pressure;
use self::session::Session;
use crate::listener::Listener;
use crate::protocol::{Feed, Sending, Terms};
use crate::transport::{Credentials, Link};

/// How soon a wait notices that the server is stopping.
pub(crate) const PATIENCE: Duration = Duration::from_millis(100);
/// The most connections at once. Each takes a thread.
const MOST_LINKS: u64 = 16_384;
/// Connections that may be open beyond the limit, so that a full server can still be looked into.
const SPARE_LINKS: usize = 64;
/// How long dropping a server waits for its threads to let go of its tables. It may be one of them that drops it.
const TIME_TO_STOP: Duration = Duration::from_secs(2);

/// What a socket offers.
pub(crate) trait Service: Send + Sync + 'static {
    /// Answers a request, without waiting: the connection's other streams are held up meanwhile.
    fn open(self: Arc<Self>, asking: Asking<'_>) -> Result<Reply>;
}

/// A request for a stream.
pub(crate) struct Asking<'a> {
    pub(crate) label: String,
    pub(crate) request: Bytes,
    /// The second descriptor of `Hello`.
    pub(crate) attachment: Option<OwnedFd>,
    pub(crate) peer: Credentials,
    pub(crate) link: &'a Arc<Link<Sending>>,
    pub(crate) stream: u64,
    /// Fails if the connection is one of the spare ones, which may not read.
    pub(crate) room_to_read: Result<()>,
    /// One for each connection. A service can count a connection's streams of some kind by its clones.
    pub(crate) counter: &'a Arc<()>,
}

/// A stream that has been granted.
pub(crate) struct Reply {
    pub(crate) terms: Terms,
    pub(crate) feed: Feed,
    /// Dropped when the stream has ended, and so have its leases.
    pub(crate) place: Box<dyn Send>,
}

/// The threads that serve a socket. Dropping this removes the socket and aborts the streams. Leases go on.
pub(crate) struct Serving {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
    /// Disconnects when every session has let go of the service.
    sessions: Mutex<mpsc::Receiver<()>>,
    generation: Generation,
}

#[derive(Default)]
struct State {
    is_stopping: AtomicBool,
    /// A connection lasts, by its own thread, until the receiver has closed it and its last lease has ended.
    links: Mutex<Vec<Weak<Link<Sending>>>>,
}

impl Serving {
    pub(crate) fn start(mut listener: Listener, service: Arc<dyn Service>) -> Result<Self> {
        listener.set_timeout(Some(PATIENCE));
        let (state, (alive, sessions)) = (Arc::<State>::default(), mpsc::channel());
        let shared = state.clone();
        let thread = thread::Builder::new()
            .name("cuarrow-server".into())
            .spawn(move || shared.run(&listener, &service, &alive));
        let thread = Some(thread.or_io("cannot start the server's thread")?);
        Ok(Self { state, thread, sessions: Mutex::new(sessions), generation: Generation::current() })
    }

    /// Wakes the threads of a few connections, which then keep checking for a while. A request that follows finds them awake.
    pub(crate) fn expect_request(&self) {
        /// With more, most of them would spin in vain.
        const MOST_WOKEN: usize = 2;
        if self.state.links.lock().iter().filter(|link| link.strong_count() > 0).nth(MOST_WOKEN).is_none() {
            self.state.links().iter().for_each(|link| link.update(Sending::expect_request));
        }
    }

    /// Whether any stream still has something to send.
    pub(crate) fn has_unfinished_streams(&self) -> bool {
        self.state.links().iter().any(|link| link.peek(Sending::has_unfinished_streams).unwrap_or(false))
    }
}

impl State {
    fn links(&self) -> Vec<Arc<Link<Sending>>> {
        self.links.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn run(&self, listener: &Listener, service: &Arc<dyn Service>, alive: &mpsc::Sender<()>) {
        // A connection takes three descriptors.
        let most = MOST_LINKS.min(getrlimit(Limited::Nofile).current.unwrap_or(u64::MAX) / 4) as usize;
        let full = || Error::new(ErrorKind::Busy, format!("the server has its limit of {most} connections"));
        while !self.is_stopping.load(Ordering::Relaxed) {
            let request = match listener.accept() {
                Ok(request) => request,
                Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                // Most likely there are no descriptors left, until some reader leaves.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a request");
                    thread::sleep(PATIENCE);
                    continue;
                }
            };
            let mut links = self.links.lock();
            links.retain(|link| link.strong_count() > 0);
            if links.len() >= most + SPARE_LINKS {
                request.refuse(&full());
                continue;
            }
            let room_to_read = if links.len() < most { Ok(()) } else { Err(full()) };
            let started = Session::start(request, room_to_read, (service.clone(), alive.clone()));
            links.extend(started.inspect_err(|error| tracing::warn!(%error, "cannot serve a request")));
        }
    }
}

/// What a stream ends with when its server stops.
pub(crate) fn stopping() -> Error {
    Error::new(ErrorKind::Busy, "the server is stopping")
}

impl Drop for Serving {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.generation.is_current() {
            return mem::forget(thread);
        }
        self.state.is_stopping.store(true, Ordering::Relaxed);
        _ = thread.map(JoinHandle::join);
        self.state.links().iter().for_each(|link| link.update(|sending| sending.stop(&stopping())));
        _ = self.sessions.get_mut().recv_timeout(TIME_TO_STOP);
    }
}

/// Tells one run of a service from any other.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}

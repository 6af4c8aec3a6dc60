//! Serves any number of streams on each connection to a socket. The table server and offers are both built on this.

mod backpressure;
mod delivery;
mod session;

use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use bytes::Bytes;
use cuarrow_base::{ForkGeneration, Mutex};
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};
use rustix::process::{Resource as ProcessLimit, getrlimit};

pub(crate) use self::backpressure::Backpressure;
pub(crate) use self::delivery::Delivery;
use self::session::{ServiceHandle, Session};
use crate::listener::Listener;
use crate::protocol::{BatchSource, Sending, StreamParams};
use crate::transport::{Credentials, Link};

/// How often a waiting thread checks whether the server is stopping.
pub(crate) const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The most connections at once. Each takes a thread.
const MAX_LINKS: u64 = 16_384;
/// How many connections may be open beyond the limit, so that a full server can still list its tables and report its
/// status.
const SPARE_LINKS: usize = 64;
/// How long dropping a server waits for its threads to release the service. The wait needs a limit, because one of
/// those threads may be the one that drops the server.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Decides what to send for each request.
pub(crate) trait Service: Send + Sync + 'static {
    /// Answers a request. This must not block, because the connection's other streams wait meanwhile.
    fn open(self: Arc<Self>, request: StreamRequest<'_>) -> Result<Reply>;
}

/// A request for a stream.
pub(crate) struct StreamRequest<'a> {
    pub(crate) label: String,
    pub(crate) body: Bytes,
    /// The second descriptor of `Hello`.
    pub(crate) attachment: Option<OwnedFd>,
    pub(crate) peer: Credentials,
    pub(crate) link: &'a Arc<Link<Sending>>,
    pub(crate) stream: u64,
    /// An error if this is one of the [spare connections](SPARE_LINKS), which may not read tables.
    pub(crate) may_read: Result<()>,
    /// The connection's counter, which a service may use to limit some kind of stream.
    pub(crate) counter: &'a StreamCounter,
    /// Set when the server stops. A source that waits must check this.
    pub(crate) is_stopping: &'a Arc<AtomicBool>,
}

/// Counts the streams of one connection that hold a guard from [`Self::add_stream`].
#[derive(Default)]
pub(crate) struct StreamCounter(Arc<()>);

impl StreamCounter {
    pub(crate) fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    /// Counts one more stream, until the result is dropped.
    pub(crate) fn add_stream(&self) -> impl Send + use<> {
        self.0.clone()
    }
}

/// A service's answer to a request that it accepts.
pub(crate) struct Reply {
    pub(crate) params: StreamParams,
    pub(crate) source: BatchSource,
    /// Anything that must live as long as the stream. It is dropped when the stream and all its leases have ended.
    pub(crate) guard: Box<dyn Send>,
}

/// The threads that serve a socket. Dropping this removes the socket and aborts the streams. Existing leases continue.
pub(crate) struct ServerThreads {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
    /// Nothing is sent on this. It disconnects when every session has released the service.
    sessions: Mutex<mpsc::Receiver<()>>,
    generation: ForkGeneration,
}

#[derive(Default)]
struct State {
    is_stopping: Arc<AtomicBool>,
    /// Each link is owned by its session's thread, until the receiver has closed it and its last lease has ended.
    links: Mutex<Vec<Weak<Link<Sending>>>>,
}

impl ServerThreads {
    pub(crate) fn start(mut listener: Listener, service: Arc<dyn Service>) -> Result<Self> {
        listener.set_timeout(Some(STOP_CHECK_INTERVAL));
        let state = Arc::<State>::default();
        let (alive, sessions) = mpsc::channel();
        let shared = state.clone();
        let handle = ServiceHandle { service, is_stopping: state.is_stopping.clone(), alive };
        let thread = thread::Builder::new()
            .name("cuarrow-server".into())
            .spawn(move || shared.accept_connections(&listener, &handle));
        let thread = Some(thread.io_context("cannot start the server's thread")?);
        Ok(Self { state, thread, sessions: Mutex::new(sessions), generation: ForkGeneration::current() })
    }

    /// Wakes the connections' threads if there are only a few. They then spin briefly, so a request that follows finds
    /// them awake.
    pub(crate) fn expect_request(&self) {
        /// With more connections than this, most of the threads would spin for nothing.
        const MAX_WOKEN: usize = 2;
        if self.state.links.lock().iter().filter(|link| link.strong_count() > 0).nth(MAX_WOKEN).is_none() {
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

    fn accept_connections(&self, listener: &Listener, service: &ServiceHandle) {
        // A connection takes three descriptors.
        let max = MAX_LINKS.min(getrlimit(ProcessLimit::Nofile).current.unwrap_or(u64::MAX) / 4) as usize;
        let full = || Error::new(ErrorKind::Busy, format!("the server has its limit of {max} connections"));
        while !self.is_stopping.load(Ordering::Relaxed) {
            let request = match listener.accept() {
                Ok(request) => request,
                Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                // Most likely the process has no descriptors left. That lasts until a reader leaves.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a request");
                    thread::sleep(STOP_CHECK_INTERVAL);
                    continue;
                }
            };
            let mut links = self.links.lock();
            links.retain(|link| link.strong_count() > 0);
            if links.len() >= max + SPARE_LINKS {
                request.refuse(&full());
                continue;
            }
            let may_read = if links.len() < max { Ok(()) } else { Err(full()) };
            let started = Session::start(request, may_read, service.clone());
            links.extend(started.inspect_err(|error| tracing::warn!(%error, "cannot serve a request")));
        }
    }
}

/// The error with which a stream ends when its server stops.
pub(crate) fn stopping_error() -> Error {
    Error::new(ErrorKind::Busy, "the server is stopping")
}

impl Drop for ServerThreads {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.generation.is_current() {
            return mem::forget(thread);
        }
        self.state.is_stopping.store(true, Ordering::Relaxed);
        _ = thread.map(JoinHandle::join);
        self.state.links().iter().for_each(|link| link.update(|sending| sending.stop(&stopping_error())));
        _ = self.sessions.get_mut().recv_timeout(STOP_TIMEOUT);
    }
}

/// A random number that distinguishes one run of a service from any other.
pub(crate) fn random_id() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
}

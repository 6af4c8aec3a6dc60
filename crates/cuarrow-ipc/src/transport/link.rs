//! An open connection: a [`Role`], its peer, and the threads that keep it going.
//!
//! A caller that is inside `send` or `recv` does the I/O itself, so a batch never passes through a third
//! thread. The background thread does it the rest of the time. While callers keep coming back, that
//! thread looks in once a millisecond instead of sleeping on the socket, so that neither an arriving
//! batch nor a drop has to wake it.
//!
//! Any number of callers may wait at once. One sleeps on the socket, and the others until there is news.
//!
//! Ending a lease can run a user's destructor, and checking a deadline can run a signal handler. Both may use the link, so
//! both happen only while it is unlocked.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use cuarrow_base::{Condvar, Generation, Mutex};
use cuarrow_memory::Result;
use cuarrow_memory::cuda::start_background_thread;
use cuarrow_memory::{IoContext, check_not_forked};
use rustix::event::{PollFd, PollFlags};

use super::bell::Bell;
use super::connection::{Connection, Lifeline, NAP};
use super::wire::Wire;
use super::{Deadline, Spin, poll};
use crate::protocol::{Doorbell, Flag, Role};

/// How many naps after the last caller's visit the background thread goes back to sleeping on the socket.
const NAPS: u32 = 50;

pub(crate) struct Link<R> {
    shared: Mutex<Shared<R>>,
    /// The background thread waits on this.
    nap: Condvar,
    /// Callers wait on this while another thread sleeps on the socket.
    news: Condvar,
    bell: Arc<Bell>,
    generation: Generation,
}

struct Shared<R> {
    connection: Connection<R>,
    /// How many threads are in a call, and how many of those wait for news.
    callers: usize,
    waiting_callers: usize,
    /// Counts the turns in which something happened.
    version: u64,
    socket: Socket,
    /// How many more naps the background thread takes.
    naps: u32,
    /// Whether it waits, with no timeout, for the callers to leave.
    awaits_callers: bool,
}

/// Whether a thread sleeps on the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Socket {
    Unwatched,
    Watched,
    /// The bell has been sounded to wake it.
    Waking,
}

impl<R: Role> Link<R> {
    /// A link with no background thread. Some thread must stay in [`Self::wait`] until the role is done.
    pub(crate) fn new(
        wire: Wire,
        lifeline: Lifeline,
        role: impl FnOnce(Weak<dyn Doorbell>) -> R,
    ) -> Result<Arc<Self>> {
        let bell = Arc::new(Bell::new()?);
        let connection = Connection::new(role(Arc::<Bell>::downgrade(&bell)), wire, lifeline);
        let socket = Socket::Unwatched;
        let shared = Shared {
            connection,
            callers: 0,
            waiting_callers: 0,
            version: 0,
            socket,
            naps: NAPS,
            awaits_callers: false,
        };
        let (nap, news) = Default::default();
        Ok(Arc::new(Self { shared: Mutex::new(shared), nap, news, bell, generation: Generation::current() }))
    }

    /// A link with a background thread, which lasts until the role is done.
    pub(crate) fn start(
        wire: Wire,
        lifeline: Lifeline,
        role: impl FnOnce(Weak<dyn Doorbell>) -> R,
    ) -> Result<Arc<Self>> {
        let link = Self::new(wire, lifeline, role)?;
        let background = link.clone();
        let thread = thread::Builder::new().name("cuarrow-channel".into()).spawn(move || background.run());
        thread.or_io("cannot start a channel's thread").map(|_| link)
    }

    /// Runs the connection on this thread until `ready` gives a result.
    ///
    /// `change` is made, and what follows from it written, before anything is read: the peer can then work
    /// on it meanwhile.
    pub(crate) fn wait<T>(
        &self,
        (deadline, awaited): (Deadline, &str),
        spin: &mut Spin,
        change: impl FnOnce(&mut R),
        mut ready: impl FnMut(&mut R) -> Option<Result<T>>,
    ) -> Result<T> {
        check_not_forked(self.generation)?;
        let (mut shared, mut has_news, mut waiting) = (self.shared.lock(), true, None);
        shared.callers += 1;
        change(&mut shared.connection.role);
        if R::READS_AHEAD {
            shared.connection.write();
        }
        loop {
            self.reset_bell(&shared);
            let (connection, mut result) = (&mut shared.connection, None);
            has_news |= connection.read(|role| {
                result = if R::READS_AHEAD { None } else { ready(role) };
                result.is_some() || role.has_backlog()
            });
            if result.is_none() || connection.role.has_urgent_messages() {
                has_news |= connection.write();
            }
            if result.is_none() {
                result = ready(&mut connection.role);
                has_news |= result.is_some() && connection.write();
            }
            let ended = connection.finish_turn();
            if let Some(result) = result {
                self.leave(shared, result.is_ok());
                waiting.into_iter().for_each(|since| spin.learn(since));
                drop(ended);
                return result;
            }
            if std::mem::take(&mut has_news) {
                self.announce(&mut shared);
            }
            let is_spinning = spin.goes_on(&mut waiting);
            let (version, watch) = (shared.version, is_spinning.then(|| shared.connection.watch()).flatten());
            drop(shared);
            drop(ended);
            let left = deadline.remaining(awaited).inspect_err(|_| {
                self.leave(self.shared.lock(), false);
                waiting.into_iter().for_each(|since| spin.learn(since));
            })?;
            if is_spinning && !watch.is_some_and(|watch| watch.spin()) {
                thread::yield_now();
            }
            shared = self.shared.lock();
            if !is_spinning && shared.version == version {
                shared = self.sleep(shared, left);
            }
        }
    }

    /// Changes the role and writes what follows, without waiting. Does nothing in a forked child.
    pub(crate) fn update(&self, change: impl FnOnce(&mut R)) {
        let _ = self.wait((Deadline::after(None), ""), &mut Spin::never(), change, |_| Some(Ok(())));
    }

    /// Looks at the role, with no I/O.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&R) -> T) -> Result<T> {
        check_not_forked(self.generation)?;
        Ok(look(&self.shared.lock().connection.role))
    }

    /// Notices a peer that has gone, even a moment ago.
    pub(crate) fn check_peer(&self) {
        if self.generation.is_current() {
            self.shared.lock().connection.check_socket();
            self.update(|_| ());
        }
    }

    /// A descriptor for an event loop. The first call makes it, keeps it in `slot`, and has `install` give it to the role.
    pub(crate) fn flag<'a>(
        &self,
        slot: &'a OnceLock<Arc<Bell>>,
        install: impl FnOnce(&mut R, Arc<dyn Flag>),
    ) -> Result<BorrowedFd<'a>> {
        check_not_forked(self.generation)?;
        if let Some(flag) = slot.get() {
            return Ok(flag.event.as_fd());
        }
        let made = Arc::new(Bell::new()?);
        let flag = slot.get_or_init(|| made.clone());
        if Arc::ptr_eq(flag, &made) {
            self.update(|role| install(role, made));
        }
        Ok(flag.event.as_fd())
    }

    /// While a thread sleeps on the socket, the bell is that thread's to answer.
    fn reset_bell(&self, shared: &Shared<R>) {
        if shared.socket == Socket::Unwatched {
            self.bell.reset();
        }
    }

    /// Wakes the threads that wait, since this one may have taken in what they wait for.
    fn announce(&self, shared: &mut Shared<R>) {
        shared.version += 1;
        if shared.socket == Socket::Watched {
            shared.socket = Socket::Waking;
            self.bell.sound();
        }
        if shared.waiting_callers > 0 {
            self.news.notify_all();
        }
    }

    /// Ends a call, and unlocks.
    fn leave(&self, mut shared: MutexGuard<'_, Shared<R>>, has_succeeded: bool) {
        self.announce(&mut shared);
        shared.callers -= 1;
        let connection = &shared.connection;
        // After a failure, or if the application waits on a flag, the next call may be a long way off.
        let comes_back = has_succeeded && !connection.role.has_flags();
        let is_urgent = !comes_back || connection.is_closed() || connection.role.awaits_device();
        shared.naps = if comes_back { NAPS } else { 0 };
        if shared.callers == 0 && (std::mem::take(&mut shared.awaits_callers) || is_urgent) {
            self.nap.notify_all();
        }
    }

    fn run(&self) {
        prepare_thread();
        let mut shared = self.shared.lock();
        while !shared.connection.is_closed() {
            let mut has_news = false;
            if shared.callers == 0 {
                self.reset_bell(&shared);
                has_news = shared.connection.read(|_| false);
                shared.connection.write();
                let ended = shared.connection.finish_turn();
                if !ended.is_empty() {
                    let version = shared.version;
                    drop(shared);
                    drop(ended);
                    shared = self.shared.lock();
                    // A call may have come and gone meanwhile, with nobody asleep for it to wake.
                    if shared.version != version {
                        continue;
                    }
                }
            }
            let retry = shared.connection.retry_in().filter(|_| shared.callers == 0);
            shared = if shared.connection.is_closed() {
                break;
            } else if shared.naps > 0 {
                shared.naps -= u32::from(retry.is_none());
                self.nap.wait(shared, Some(retry.unwrap_or(NAP)))
            } else if shared.callers > 0 {
                shared.awaits_callers = true;
                self.nap.wait(shared, None)
            } else if has_news {
                // A turn has a limit, and a caller must get the lock however much the peer sends.
                drop(shared);
                self.shared.lock()
            } else {
                self.sleep(shared, None)
            };
        }
    }

    /// Sleeps, unlocked, until there may be something to do.
    fn sleep<'a>(
        &'a self,
        mut shared: MutexGuard<'a, Shared<R>>,
        left: Option<Duration>,
    ) -> MutexGuard<'a, Shared<R>> {
        if shared.socket != Socket::Unwatched {
            shared.waiting_callers += 1;
            shared = self.news.wait(shared, left);
            shared.waiting_callers -= 1;
            return shared;
        }
        let Some((file, events)) = self.bell.listen().then(|| shared.connection.prepare_to_sleep()).flatten()
        else {
            return shared;
        };
        let timeout = [left, shared.connection.retry_in(), shared.connection.role.closes_in()]
            .into_iter()
            .flatten()
            .min();
        shared.socket = Socket::Watched;
        drop(shared);
        let mut descriptors = [PollFd::new(&self.bell.event, PollFlags::IN), PollFd::new(&file, events)];
        if poll(&mut descriptors, timeout).is_err() {
            thread::sleep(NAP);
        }
        let mut shared = self.shared.lock();
        shared.socket = Socket::Unwatched;
        shared.connection.wake_up();
        if !descriptors[0].revents().is_empty() {
            self.bell.silence();
        }
        if shared.waiting_callers > 0 {
            self.news.notify_all();
        }
        shared
    }
}

/// Call first on a thread that keeps a link going.
pub(crate) fn prepare_thread() {
    start_background_thread();
    // The default slack of 50 µs would be most of the delay between a write finishing and its batch leaving.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(2000));
}

//! A [`Connection`] that threads share, and the background thread that keeps it running.
//!
//! A *caller* is a thread inside [`Link::wait`], such as one that is in `send` or `recv`. A caller does the I/O itself,
//! so a batch never passes through a third thread. The background thread does the I/O while there is no caller. While
//! calls are frequent, it polls once a millisecond instead of sleeping on the socket, so that neither an arriving batch
//! nor a dropped column needs a system call to wake it.
//!
//! Any number of callers may wait at once. One sleeps on the socket, and the others sleep on a condition variable.
//!
//! Ending a lease can run a user's destructor, and checking a deadline can run a signal handler. Either may use the
//! link, so both happen only while the link is unlocked.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, MutexGuard, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use cuarrow_base::{Condvar, ForkGeneration, Mutex};
use cuarrow_memory::cuda::mark_background_thread;
use cuarrow_memory::{IoContext, Result, check_not_forked};
use rustix::event::{PollFd, PollFlags};

use super::connection::{Connection, Lifeline, POLL_INTERVAL};
use super::framed_socket::FramedSocket;
use super::notifier::{EventFd, Notifier};
use super::{Deadline, Spin, poll};
use crate::protocol::{Endpoint, Notify, ReadyFlag};

/// How many times the background thread polls after the last call, before it goes back to sleeping on the socket.
const POLLS_AFTER_CALL: u32 = 50;

pub(crate) struct Link<E> {
    shared: Mutex<Shared<E>>,
    /// The background thread waits on this between polls.
    wake_background: Condvar,
    /// Callers wait on this while another thread sleeps on the socket.
    wake_callers: Condvar,
    notifier: Arc<Notifier>,
    generation: ForkGeneration,
}

struct Shared<E> {
    connection: Connection<E>,
    /// How many threads are inside [`Link::wait`].
    callers: usize,
    /// How many of the callers are waiting on `wake_callers`.
    waiting_callers: usize,
    /// Increases whenever something happens, so that a thread can tell whether it missed anything while it was
    /// unlocked.
    version: u64,
    sleeper: Sleeper,
    /// How many more times the background thread polls before it sleeps on the socket.
    polls_left: u32,
    /// Whether the background thread is waiting, with no timeout, for the last caller to leave. An earlier caller can
    /// refill `polls_left` meanwhile.
    background_awaits_callers: bool,
}

/// The state of the one thread that may sleep on the socket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleeper {
    Absent,
    Asleep,
    /// The notifier's event has been signalled, and the thread has not yet taken the lock.
    Waking,
}

impl<E: Endpoint> Link<E> {
    /// Creates a link with no background thread. Some thread must keep calling [`Self::wait`] until the endpoint is
    /// done.
    pub(crate) fn new(
        socket: FramedSocket,
        lifeline: Lifeline,
        make_endpoint: impl FnOnce(Weak<dyn Notify>) -> E,
    ) -> Result<Arc<Self>> {
        let notifier = Arc::new(Notifier::new()?);
        let connection =
            Connection::new(make_endpoint(Arc::<Notifier>::downgrade(&notifier)), socket, lifeline);
        let shared = Shared {
            connection,
            callers: 0,
            waiting_callers: 0,
            version: 0,
            sleeper: Sleeper::Absent,
            polls_left: POLLS_AFTER_CALL,
            background_awaits_callers: false,
        };
        Ok(Arc::new(Self {
            shared: Mutex::new(shared),
            wake_background: Condvar::default(),
            wake_callers: Condvar::default(),
            notifier,
            generation: ForkGeneration::current(),
        }))
    }

    /// Creates a link with a background thread, which runs until the endpoint is done.
    pub(crate) fn start(
        socket: FramedSocket,
        lifeline: Lifeline,
        make_endpoint: impl FnOnce(Weak<dyn Notify>) -> E,
    ) -> Result<Arc<Self>> {
        let link = Self::new(socket, lifeline, make_endpoint)?;
        let background = link.clone();
        let thread =
            thread::Builder::new().name("cuarrow-channel".into()).spawn(move || background.run_background());
        thread.io_context("cannot start a channel's thread").map(|_| link)
    }

    /// Applies `change` to the endpoint, and then runs the connection on this thread until `ready` returns a result.
    ///
    /// At a sender, the messages that result from `change` are written before anything is read, so that the peer can
    /// work on them meanwhile. `awaited` completes the error "timed out waiting for ...".
    pub(crate) fn wait<T>(
        &self,
        deadline: Deadline,
        awaited: &str,
        spin: &mut Spin,
        change: impl FnOnce(&mut E),
        mut ready: impl FnMut(&mut E) -> Option<Result<T>>,
    ) -> Result<T> {
        check_not_forked(self.generation)?;
        let mut shared = self.shared.lock();
        let mut made_progress = true;
        let mut wait_began = None;
        shared.callers += 1;
        change(&mut shared.connection.endpoint);
        if E::READS_AHEAD {
            shared.connection.write();
        }
        loop {
            self.reset_notifier(&shared);
            let connection = &mut shared.connection;
            let mut result = None;
            made_progress |= connection.read(|endpoint| {
                result = if E::READS_AHEAD { None } else { ready(endpoint) };
                result.is_some() || endpoint.has_backlog()
            });
            if result.is_none() || connection.endpoint.has_urgent_messages() {
                made_progress |= connection.write();
            }
            if result.is_none() {
                result = ready(&mut connection.endpoint);
                made_progress |= result.is_some() && connection.write();
            }
            let ended = connection.finish_turn();
            if let Some(result) = result {
                self.end_call(shared, result.is_ok());
                wait_began.into_iter().for_each(|since| spin.record_wait(since));
                drop(ended);
                return result;
            }
            if std::mem::take(&mut made_progress) {
                self.wake_waiters(&mut shared);
            }
            let is_spinning = spin.should_spin(&mut wait_began);
            let version = shared.version;
            let watch = is_spinning.then(|| shared.connection.watch()).flatten();
            drop(shared);
            drop(ended);
            let left = deadline.remaining(awaited).inspect_err(|_| {
                self.end_call(self.shared.lock(), false);
                wait_began.into_iter().for_each(|since| spin.record_wait(since));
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

    /// Changes the endpoint and writes the resulting messages, without waiting. Does nothing in a forked child.
    pub(crate) fn update(&self, change: impl FnOnce(&mut E)) {
        let _ = self.wait(Deadline::after(None), "", &mut Spin::never(), change, |_| Some(Ok(())));
    }

    /// Reads the endpoint's state, with no I/O. Fails in a forked child.
    pub(crate) fn peek<T>(&self, read: impl FnOnce(&E) -> T) -> Result<T> {
        check_not_forked(self.generation)?;
        Ok(read(&self.shared.lock().connection.endpoint))
    }

    /// Reads the socket now, so that the endpoint learns of a peer that has only just gone.
    pub(crate) fn check_peer(&self) {
        if self.generation.is_current() {
            self.shared.lock().connection.check_socket();
            self.update(|_| ());
        }
    }

    /// Returns a descriptor for an event loop to poll. The first call creates it, stores it in `slot`, and passes it to
    /// `install`, which gives it to the endpoint.
    pub(crate) fn ready_fd<'a>(
        &self,
        slot: &'a OnceLock<Arc<EventFd>>,
        install: impl FnOnce(&mut E, Arc<dyn ReadyFlag>),
    ) -> Result<BorrowedFd<'a>> {
        check_not_forked(self.generation)?;
        if let Some(flag) = slot.get() {
            return Ok(EventFd::as_fd(flag));
        }
        let created = Arc::new(EventFd::new()?);
        let flag = slot.get_or_init(|| created.clone());
        if Arc::ptr_eq(flag, &created) {
            self.update(|endpoint| install(endpoint, created));
        }
        Ok(EventFd::as_fd(flag))
    }

    /// While a thread sleeps on the socket, the notifier must keep its state, so that a notification wakes that thread.
    fn reset_notifier(&self, shared: &Shared<E>) {
        if shared.sleeper == Sleeper::Absent {
            self.notifier.reset();
        }
    }

    /// Wakes the threads that are waiting, because this thread may have read the message that they are waiting for.
    fn wake_waiters(&self, shared: &mut Shared<E>) {
        shared.version += 1;
        if shared.sleeper == Sleeper::Asleep {
            shared.sleeper = Sleeper::Waking;
            self.notifier.event.signal();
        }
        if shared.waiting_callers > 0 {
            self.wake_callers.notify_all();
        }
    }

    /// Ends a call to [`Self::wait`], and releases the lock.
    fn end_call(&self, mut shared: MutexGuard<'_, Shared<E>>, has_succeeded: bool) {
        self.wake_waiters(&mut shared);
        shared.callers -= 1;
        let connection = &shared.connection;
        // After a failure, or if the application uses an event loop, the next call may not come for a long time.
        let expects_call_soon = has_succeeded && !connection.endpoint.has_event_loop();
        let is_urgent = !expects_call_soon || connection.is_closed() || connection.endpoint.awaits_device();
        shared.polls_left = if expects_call_soon { POLLS_AFTER_CALL } else { 0 };
        if shared.callers == 0 && (std::mem::take(&mut shared.background_awaits_callers) || is_urgent) {
            self.wake_background.notify_all();
        }
    }

    /// The body of the background thread.
    fn run_background(&self) {
        prepare_thread();
        let mut shared = self.shared.lock();
        while !shared.connection.is_closed() {
            let mut made_progress = false;
            if shared.callers == 0 {
                self.reset_notifier(&shared);
                made_progress = shared.connection.read(|_| false);
                shared.connection.write();
                let ended = shared.connection.finish_turn();
                if !ended.is_empty() {
                    let version = shared.version;
                    drop(shared);
                    drop(ended);
                    shared = self.shared.lock();
                    // A call may have started and ended meanwhile, and found no sleeping thread to wake.
                    if shared.version != version {
                        continue;
                    }
                }
            }
            let retry = shared.connection.retry_in().filter(|_| shared.callers == 0);
            shared = if shared.connection.is_closed() {
                break;
            } else if shared.polls_left > 0 {
                shared.polls_left -= u32::from(retry.is_none());
                self.wake_background.wait(shared, Some(retry.unwrap_or(POLL_INTERVAL)))
            } else if shared.callers > 0 {
                shared.background_awaits_callers = true;
                self.wake_background.wait(shared, None)
            } else if made_progress {
                // The turn may have stopped at its limit, so go round again. Unlock first, so that a caller can get the
                // lock however much the peer sends.
                drop(shared);
                self.shared.lock()
            } else {
                self.sleep(shared, None)
            };
        }
    }

    /// Releases the lock, and sleeps until there may be work to do or the time that is `left` has passed.
    fn sleep<'a>(
        &'a self,
        mut shared: MutexGuard<'a, Shared<E>>,
        left: Option<Duration>,
    ) -> MutexGuard<'a, Shared<E>> {
        if shared.sleeper != Sleeper::Absent {
            shared.waiting_callers += 1;
            shared = self.wake_callers.wait(shared, left);
            shared.waiting_callers -= 1;
            return shared;
        }
        let Some((file, events)) =
            self.notifier.prepare_to_sleep().then(|| shared.connection.prepare_to_sleep()).flatten()
        else {
            return shared;
        };
        let timeout = [left, shared.connection.retry_in(), shared.connection.endpoint.closes_in()]
            .into_iter()
            .flatten()
            .min();
        shared.sleeper = Sleeper::Asleep;
        drop(shared);
        let mut descriptors = [PollFd::new(&self.notifier.event, PollFlags::IN), PollFd::new(&file, events)];
        if poll(&mut descriptors, timeout).is_err() {
            thread::sleep(POLL_INTERVAL);
        }
        let mut shared = self.shared.lock();
        shared.sleeper = Sleeper::Absent;
        shared.connection.wake_up();
        if !descriptors[0].revents().is_empty() {
            self.notifier.event.clear();
        }
        if shared.waiting_callers > 0 {
            self.wake_callers.notify_all();
        }
        shared
    }
}

/// Call this first on any thread that runs a link in the background.
pub(crate) fn prepare_thread() {
    mark_background_thread();
    // The default timer slack of 50 µs would be most of the delay between the device finishing a batch and its being
    // sent.
    let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(2000));
}

//! An open connection: a [`Role`], its socket, and the thread that keeps it going.
//!
//! A caller that is inside `send` or `recv` does the I/O itself, so a batch never passes through a third
//! thread. The background thread does it the rest of the time. While the caller keeps coming back, that
//! thread looks in once a millisecond instead of sleeping on the socket, so that neither an arriving
//! batch nor a drop has to wake it.
//!
//! Ending a lease can run a user's destructor, and checking a deadline can run a signal handler. Both may use the link, so
//! both happen only while it is unlocked.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use cuarrow_memory::__private::{Condvar, Generation, IoContext, Mutex, start_background_thread};
use cuarrow_memory::Result;
use rustix::event::{PollFd, PollFlags};

use super::bell::Bell;
use super::connection::{Connection, Lifeline, NAP};
use super::wire::Wire;
use super::{Deadline, poll};
use crate::protocol::{Ring, Role};

/// How many naps after the caller's last visit the background thread goes back to sleeping on the socket.
const NAPS: u32 = 50;

pub(crate) struct Link<R> {
    shared: Mutex<Shared<R>>,
    nap: Condvar,
    bell: Arc<Bell>,
    /// For the application to poll. The connection has it too.
    flag: OnceLock<Arc<Bell>>,
    generation: Generation,
}

struct Shared<R> {
    connection: Connection<R>,
    turn: Turn,
    /// How the background thread last went to sleep, and so how to wake it.
    sleep: Sleep,
}

/// Who does the I/O.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    /// The caller, who is in a call.
    Caller,
    /// The caller has just left, and will probably be back before anything needs doing.
    CallerSoon,
    /// The caller has just left, and the background thread must take over at once.
    HandedOver,
    Background,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleep {
    Nap,
    UntilCallerLeaves,
    OnSocket,
}

impl<R: Role> Link<R> {
    pub(crate) fn start(
        wire: Wire,
        lifeline: Lifeline,
        role: impl FnOnce(Arc<dyn Ring>) -> R,
    ) -> Result<Arc<Self>> {
        let bell = Arc::new(Bell::new()?);
        let connection = Connection::new(role(bell.clone()), wire, lifeline);
        let link = Arc::new(Self {
            shared: Mutex::new(Shared { connection, turn: Turn::Background, sleep: Sleep::Nap }),
            nap: Condvar::default(),
            bell,
            flag: OnceLock::new(),
            generation: Generation::current(),
        });
        let background = link.clone();
        let thread = thread::Builder::new().name("cuarrow-channel".into()).spawn(move || background.run());
        thread.or_io("cannot start a channel's thread")?;
        Ok(link)
    }

    /// Runs the connection on this thread until `ready` gives a result. Only one thread may call at a time.
    ///
    /// `change` is made, and what follows from it written, before anything is read: the peer can then work
    /// on it meanwhile.
    pub(crate) fn wait<T>(
        &self,
        deadline: Deadline,
        awaited: &str,
        change: impl FnOnce(&mut R),
        mut ready: impl FnMut(&mut R) -> Option<Result<T>>,
    ) -> Result<T> {
        self.generation.check()?;
        let mut shared = self.shared.lock();
        shared.turn = Turn::Caller;
        change(&mut shared.connection.role);
        shared.connection.write();
        loop {
            self.bell.reset();
            shared.connection.read();
            shared.connection.write();
            let result = ready(&mut shared.connection.role);
            if result.is_some() {
                shared.connection.write();
            }
            let ended = shared.connection.finish_turn();
            if let Some(result) = result {
                self.leave(shared, result.is_ok());
                drop(ended);
                return result;
            }
            drop(shared);
            drop(ended);
            let left = deadline.remaining(awaited).inspect_err(|_| self.leave(self.shared.lock(), false))?;
            shared = if deadline.is_spinning() {
                thread::yield_now();
                self.shared.lock()
            } else {
                self.sleep_on_socket(self.shared.lock(), left, Turn::Caller)
            };
        }
    }

    /// Ends the caller's turn, and unlocks.
    fn leave(&self, mut shared: MutexGuard<'_, Shared<R>>, has_succeeded: bool) {
        let connection = &shared.connection;
        // After a failure, or if the application waits on the flag, the next call may be a long way off.
        let comes_back = has_succeeded && !connection.has_flag();
        match shared.sleep {
            Sleep::OnSocket => self.bell.sound(),
            Sleep::Nap if comes_back && !connection.is_closed() && !connection.role.awaits_device() => {}
            Sleep::Nap | Sleep::UntilCallerLeaves => self.nap.notify_all(),
        }
        shared.turn = if comes_back { Turn::CallerSoon } else { Turn::HandedOver };
    }

    /// Changes the role and writes what follows, without waiting. Does nothing in a forked child.
    pub(crate) fn update(&self, change: impl FnOnce(&mut R)) {
        let _ = self.wait(Deadline::after(None), "", change, |_| Some(Ok(())));
    }

    /// Uses the role with no I/O. Whatever it then has to say waits for the next turn, which is a nap or two away.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&mut R) -> T) -> Result<T> {
        self.generation.check()?;
        let connection = &mut self.shared.lock().connection;
        let seen = look(&mut connection.role);
        connection.update_flag();
        Ok(seen)
    }

    /// A descriptor that is readable while the role is ready.
    pub(crate) fn flag(&self) -> Result<BorrowedFd<'_>> {
        self.generation.check()?;
        let flag = match self.flag.get() {
            Some(flag) => return Ok(flag.event.as_fd()),
            None => Bell::new().map(|flag| self.flag.get_or_init(|| Arc::new(flag)))?,
        };
        let mut shared = self.shared.lock();
        shared.connection.set_flag(flag);
        self.leave(shared, false);
        Ok(flag.event.as_fd())
    }

    fn run(&self) {
        start_background_thread();
        // The default slack of 50 µs would be most of the delay between a write finishing and its batch leaving.
        let _ = rustix::thread::set_current_timer_slack(std::num::NonZeroU64::new(2000));
        let (mut shared, mut naps_left) = (self.shared.lock(), NAPS);
        while !shared.connection.is_closed() {
            let turn = shared.turn;
            naps_left = match turn {
                Turn::CallerSoon => NAPS,
                Turn::HandedOver => 0,
                Turn::Caller | Turn::Background => naps_left,
            };
            if turn != Turn::Caller {
                shared.turn = Turn::Background;
            }
            // A caller who has been by since the last nap has done the work, and has the data in its cache.
            if turn != Turn::Caller && (turn != Turn::CallerSoon || shared.connection.retry_in().is_some()) {
                self.bell.reset();
                shared.connection.read();
                shared.connection.write();
                let ended = shared.connection.finish_turn();
                if !ended.is_empty() {
                    shared.sleep = Sleep::Nap;
                    drop(shared);
                    drop(ended);
                    shared = self.shared.lock();
                    // A call may have come and gone meanwhile, with nobody asleep for it to wake.
                    continue;
                }
            }
            shared = if shared.connection.is_closed() {
                break;
            } else if naps_left > 0 {
                let retry = shared.connection.retry_in().filter(|_| turn != Turn::Caller);
                naps_left -= u32::from(retry.is_none());
                shared.sleep = Sleep::Nap;
                self.nap.wait(shared, Some(retry.unwrap_or(NAP)))
            } else if turn == Turn::Caller {
                shared.sleep = Sleep::UntilCallerLeaves;
                self.nap.wait(shared, None)
            } else {
                shared.sleep = Sleep::OnSocket;
                self.sleep_on_socket(shared, None, Turn::Background)
            };
        }
        shared.sleep = Sleep::Nap;
    }

    /// Sleeps, unlocked, until there may be something to do.
    fn sleep_on_socket<'a>(
        &'a self,
        shared: MutexGuard<'a, Shared<R>>,
        left: Option<Duration>,
        sleeper: Turn,
    ) -> MutexGuard<'a, Shared<R>> {
        if !self.bell.listen() {
            return shared;
        }
        let timeout = [left, shared.connection.retry_in()].into_iter().flatten().min();
        let watched = shared.connection.watched();
        drop(shared);
        let bell = PollFd::new(&self.bell.event, PollFlags::IN);
        let other =
            watched.as_ref().map_or_else(|| bell.clone(), |(file, events)| PollFd::new(file, *events));
        let mut descriptors = [bell, other];
        if poll(&mut descriptors, timeout).is_err() {
            thread::sleep(NAP);
        }
        let shared = self.shared.lock();
        // During the caller's turn, the bell is the caller's to answer.
        if !descriptors[0].revents().is_empty() && (sleeper == Turn::Caller || shared.turn != Turn::Caller) {
            self.bell.silence();
        }
        shared
    }
}

//! Objects that Python's threads use in turn, and that any of them may close.
//!
//! A long wait is made in short turns. Between them the object is unlocked, so other threads keep to their timeouts, and
//! signal handlers and finalizers may use the object too.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use cuarrow::memory::check_not_forked;
use cuarrow::memory::foreign::with_deferred_drops;
use cuarrow::{Error, ErrorKind, Result};
use cuarrow_base::ForkGeneration;
use parking_lot::{FairMutex, Mutex};
use pyo3::prelude::*;

use crate::error::{Raises, invalid};
use crate::waiting::{as_python_call, detached};

/// The threads that are waiting divide this time between them, so each has a turn soon however many there are.
const ROUND: Duration = Duration::from_millis(50);
/// A thread that stops waiting for the lock, to look for signals, loses its place. So it waits for several rounds.
const LOCK_TIMEOUT: Duration = Duration::from_millis(250);

pub struct Closable<T: Send> {
    value: FairMutex<Option<T>>,
    /// The thread that has the value locked.
    user: Mutex<Option<ThreadId>>,
    /// The threads that have the value locked, or are waiting to.
    queued: AtomicU32,
    is_closed: AtomicBool,
    name: &'static str,
    generation: ForkGeneration,
}

impl<T: Send> Closable<T> {
    pub fn new(value: T, name: &'static str) -> Self {
        let (value, generation) = (FairMutex::new(Some(value)), ForkGeneration::current());
        Self {
            value,
            user: Mutex::default(),
            queued: AtomicU32::new(0),
            is_closed: AtomicBool::new(false),
            name,
            generation,
        }
    }

    /// Repeats `work`, with the time that it may wait, until it does not time out or `timeout` has passed.
    pub fn wait<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        mut work: impl FnMut(&mut T, Duration) -> Result<R> + Send,
    ) -> Raises<R> {
        let start = Instant::now();
        let left = || timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(start.elapsed()));
        loop {
            let turn = |value: &mut Option<T>| {
                let share = ROUND / self.queued.load(Ordering::Relaxed).max(1);
                work(value.as_mut().ok_or_else(|| self.closed())?, left().min(share))
            };
            match as_python_call(py, || self.locked(left().min(LOCK_TIMEOUT), turn))?
                .unwrap_or_else(|| Err(self.busy()))
            {
                Err(error) if error.kind() == ErrorKind::TimedOut && !left().is_zero() => {
                    py.check_signals()?
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// Runs `work` once, when it is this thread's turn.
    pub fn with<R: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut T) -> Result<R> + Send) -> Raises<R> {
        self.once(py, None, |value| work(value.as_mut().ok_or_else(|| self.closed())?))
    }

    /// Takes the value, which leaves this closed.
    pub fn take(&self, py: Python<'_>, timeout: Option<Duration>) -> Raises<T> {
        self.once(py, timeout, |value| {
            value
                .take()
                .inspect(|_| self.is_closed.store(true, Ordering::SeqCst))
                .ok_or_else(|| self.closed())
        })
    }

    /// Drops the value: now, or if a call is using it, at the end of that call's turn.
    pub fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Ordering::SeqCst);
        py.detach(|| self.try_drop());
    }

    pub fn is_open(&self) -> bool {
        !self.is_closed.load(Ordering::SeqCst)
    }

    /// The `repr` of the object that holds this: the description, and whether it is closed. This never waits.
    pub fn repr(&self, description: fmt::Arguments<'_>) -> String {
        format!("<{description}{}>", if self.is_open() { "" } else { ", closed" })
    }

    fn once<R: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Duration>,
        work: impl FnOnce(&mut Option<T>) -> Result<R> + Send,
    ) -> Raises<R> {
        let (start, mut work) = (Instant::now(), Some(work));
        loop {
            let turn =
                |value: &mut Option<T>| work.take().map_or_else(|| Err(self.closed()), |work| work(value));
            if let Some(result) = detached(py, || self.locked(LOCK_TIMEOUT, turn).transpose())? {
                return Ok(result);
            } else if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
                return Err(self.busy().into());
            }
            py.check_signals()?;
        }
    }

    /// `None` if another thread had the value for all of `timeout`.
    fn locked<R>(
        &self,
        timeout: Duration,
        work: impl FnOnce(&mut Option<T>) -> Result<R>,
    ) -> Option<Result<R>> {
        let this_thread = Some(thread::current().id());
        if let Err(forked) = check_not_forked(self.generation) {
            return Some(Err(forked));
        } else if *self.user.lock() == this_thread {
            return Some(Err(invalid(format!(
                "the {} is being used by a call that led to this one",
                self.name
            ))));
        }
        self.queued.fetch_add(1, Ordering::Relaxed);
        let outcome = with_deferred_drops(|| {
            let mut value = self.value.try_lock_for(timeout)?;
            *self.user.lock() = this_thread;
            scopeguard::defer!(*self.user.lock() = None);
            Some(if self.is_open() { work(&mut value) } else { Err(self.closed()) })
        });
        self.queued.fetch_sub(1, Ordering::Relaxed);
        if self.is_open() {
            return outcome;
        }
        self.try_drop();
        Some(outcome.and_then(Result::ok).ok_or_else(|| self.closed()))
    }

    fn try_drop(&self) {
        // The guard goes before the value does.
        let value = self.value.try_lock().and_then(|mut value| value.take());
        drop(value);
    }

    fn closed(&self) -> Error {
        invalid(format!("the {} is closed", self.name))
    }

    fn busy(&self) -> Error {
        Error::new(ErrorKind::TimedOut, format!("timed out while another thread was using the {}", self.name))
    }
}

impl<T: Send> Drop for Closable<T> {
    /// Dropping the value may wait for a thread that needs the GIL.
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

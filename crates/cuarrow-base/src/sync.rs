//! Locks that keep no state outside themselves, so that a lock made after `fork` always works.

use std::sync::{self, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// A mutex that ignores poisoning, because destructors take these locks and must not panic.
#[derive(Debug, Default)]
pub struct Mutex<T>(sync::Mutex<T>);

impl<T> Mutex<T> {
    /// Creates an unlocked mutex around `value`.
    pub const fn new(value: T) -> Self {
        Self(sync::Mutex::new(value))
    }

    /// Waits for the lock, even if an earlier holder panicked.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Borrows the value without locking, which `&mut self` makes safe.
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The condition variable that goes with [`Mutex`].
#[derive(Debug, Default)]
pub struct Condvar(sync::Condvar);

impl Condvar {
    /// Unlocks `guard` and sleeps until notified, or until `timeout` has passed if there is one. Then locks
    /// it again. The thread may also wake spuriously.
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>, timeout: Option<Duration>) -> MutexGuard<'a, T> {
        match timeout {
            Some(timeout) => self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0,
            None => self.0.wait(guard).unwrap_or_else(PoisonError::into_inner),
        }
    }

    /// Wakes every waiter.
    pub fn notify_all(&self) {
        self.0.notify_all();
    }

    /// Wakes one waiter.
    pub fn notify_one(&self) {
        self.0.notify_one();
    }
}

/// Polls `condition` until it is false or `deadline` has passed. Use it to wait for a change that notifies no
/// condition variable.
pub fn sleep_while(deadline: Instant, condition: impl Fn() -> bool) {
    while condition() && Instant::now() < deadline {
        thread::sleep(Duration::from_micros(100));
    }
}

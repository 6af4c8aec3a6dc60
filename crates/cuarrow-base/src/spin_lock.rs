//! A spin lock whose waiters back off.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{hint, thread};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::fork::ForkGeneration;

/// A lock for critical sections of tens of nanoseconds, on the paths that allocate and free.
///
/// Locking and unlocking cost one atomic exchange, where a mutex costs two. Waiters back off instead of
/// queueing. Under contention, the holder therefore keeps the data in its cache, and never makes a system
/// call to wake a waiter.
#[derive(Debug)]
pub struct SpinLock<T> {
    inner: SpinMutex<T>,
    waiters: AtomicU32,
    generation: ForkGeneration,
}

impl<T> SpinLock<T> {
    /// Guards `value`.
    pub fn new(value: T) -> Self {
        Self {
            inner: SpinMutex::new(value),
            waiters: AtomicU32::new(0),
            generation: ForkGeneration::current(),
        }
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> SpinMutexGuard<'_, T> {
        self.inner.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Reads the value for a report, which may neither fail nor hang. In a forked child, the lock may be held
    /// by a thread that no longer exists, and the result is then `R::default()`.
    pub fn read<R: Default>(&self, read: impl FnOnce(&T) -> R) -> R {
        let guard = if self.generation.is_current() { Some(self.lock()) } else { self.inner.try_lock() };
        guard.map(|value| read(&value)).unwrap_or_default()
    }

    /// Whether some thread holds the lock now.
    pub fn is_locked(&self) -> bool {
        self.inner.is_locked()
    }

    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, T> {
        // A single waiter only has to outlast one short critical section. With several waiters, each change
        // of holder costs more in cache misses than a critical section takes, so they start with a longer
        // pause.
        let mut attempt: u32 = if self.waiters.fetch_add(1, Ordering::Relaxed) == 0 { 0 } else { 7 };
        loop {
            match attempt {
                0..14 => (0..8 << attempt.min(8)).for_each(|_| hint::spin_loop()),
                14..18 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(20)),
            }
            if !self.inner.is_locked()
                && let Some(guard) = self.inner.try_lock()
            {
                self.waiters.fetch_sub(1, Ordering::Relaxed);
                return guard;
            }
            attempt = attempt.saturating_add(1);
        }
    }
}

impl<T: Default> Default for SpinLock<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

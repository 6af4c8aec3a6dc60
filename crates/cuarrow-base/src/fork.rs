//! Telling a forked child from the process that made a handle.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Identifies the process in which a value was created, so that a forked child can tell that it inherited the
/// value. Checking costs one atomic load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForkGeneration(u64);

impl ForkGeneration {
    /// The generation of the calling process.
    pub fn current() -> Self {
        extern "C" fn count_fork() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // A `Once` is not used, because a fork during its call would leave it locked in the child.
        // Registering the handler twice is harmless.
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if !IS_REGISTERED.load(Ordering::Acquire) {
            // SAFETY: the handler only updates an atomic, which is allowed between `fork` and `exec`.
            let status = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) };
            IS_REGISTERED.store(status == 0, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Returns false if the calling process is a child that was forked after this generation was read.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// A global value of which each process has its own. A forked child starts again from `T::default()`, since
/// the parent's value may be locked or half updated. Values are never dropped.
#[derive(Debug, Default)]
pub struct PerProcess<T>(AtomicPtr<(ForkGeneration, T)>, PhantomData<T>);

impl<T: Default + Sync> PerProcess<T> {
    /// Creates the global. Its value is created by the first [`get`](Self::get).
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// This process's value. If threads race to create it, `T::default()` may run more than once, but they
    /// all get the same value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let seen = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or was published below, and published values are never freed.
            if let Some((generation, value)) = unsafe { seen.as_ref() }
                && generation.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((ForkGeneration::current(), T::default())));
            if self.0.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread won, so nothing else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

//! Descriptors that a forked child does not keep.
//!
//! A peer learns that this process has died when the process's end of a lifeline or a socket closes. A new listener can
//! take over a path when the path's lock file closes. A child's copies of these descriptors would keep all three open.

use std::collections::BTreeSet;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustix::pipe::{PipeFlags, pipe_with};
use spin::mutex::{SpinMutex, SpinMutexGuard};

/// Every open [`CloseOnFork`]. The lock is held across each fork, so that the child sees a consistent set. It is a spin
/// lock because other locks cannot safely be released in the child.
static DESCRIPTORS: SpinMutex<BTreeSet<RawFd>> = SpinMutex::new(BTreeSet::new());

fn lock() -> SpinMutexGuard<'static, BTreeSet<RawFd>> {
    loop {
        match DESCRIPTORS.try_lock() {
            Some(descriptors) => return descriptors,
            None => thread::yield_now(),
        }
    }
}

extern "C" fn before_fork() {
    mem::forget(lock());
}

extern "C" fn after_fork_in_parent() {
    // SAFETY: `before_fork` took the lock on this thread, and forgot its guard.
    unsafe { DESCRIPTORS.force_unlock() };
}

/// Replaces each descriptor with an unused eventfd. The numbers must stay open, because the child may still drop the
/// objects that own them.
extern "C" fn after_fork_in_child() {
    after_fork_in_parent();
    let descriptors = lock();
    let Some(&first) = descriptors.first() else { return };
    // SAFETY: these calls are allowed between `fork` and `exec`, each descriptor belongs to a `CloseOnFork`, and this
    // is the process's only thread. Closing the first descriptor leaves a number free for the placeholder.
    unsafe {
        libc::close(first);
        let placeholder = libc::eventfd(0, libc::EFD_CLOEXEC);
        for &descriptor in descriptors.iter().filter(|&&descriptor| descriptor != placeholder) {
            libc::dup3(placeholder, descriptor, libc::O_CLOEXEC);
        }
        if placeholder != first {
            libc::close(placeholder);
        }
    }
}

/// An owned descriptor whose file is closed in a forked child, even if the child never calls `exec`.
#[derive(Debug)]
pub(crate) struct CloseOnFork(ManuallyDrop<OwnedFd>);

impl CloseOnFork {
    pub(crate) fn new(descriptor: OwnedFd) -> Self {
        Self::register(descriptor, &mut Self::install_handlers_and_lock())
    }

    /// Creates a pipe, and returns its reading end and its writing end. The lock is held throughout, so no fork can
    /// copy the writing end before it is registered.
    pub(crate) fn pipe() -> rustix::io::Result<(OwnedFd, Self)> {
        let mut descriptors = Self::install_handlers_and_lock();
        pipe_with(PipeFlags::CLOEXEC)
            .map(|(reading, writing)| (reading, Self::register(writing, &mut descriptors)))
    }

    fn install_handlers_and_lock() -> SpinMutexGuard<'static, BTreeSet<RawFd>> {
        // This is not a `Once`, because a fork during its initialisation would block the child for ever.
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        if !IS_INSTALLED.swap(true, Ordering::AcqRel) {
            // SAFETY: the handlers last as long as the process, are registered once, and neither allocate nor unwind.
            unsafe {
                libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child))
            };
        }
        lock()
    }

    fn register(descriptor: OwnedFd, descriptors: &mut BTreeSet<RawFd>) -> Self {
        descriptors.insert(descriptor.as_raw_fd());
        Self(ManuallyDrop::new(descriptor))
    }
}

impl AsFd for CloseOnFork {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let mut descriptors = lock();
        descriptors.remove(&self.0.as_raw_fd());
        // SAFETY: the descriptor is not used again. It closes under the lock, so no fork finds it open but
        // unregistered.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

//! What the resource-contract check needs to know of buffers: when each was made, and by which thread.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};

use super::Buffer;
use crate::allocation::Allocation;
use crate::resource::Resource;

type Observer = Box<dyn Fn(&Allocation, &Resource)>;

/// The number of audits that have begun. Each buffer stores the value at its creation, which tells whether it
/// is older than an audit. Buffers only read the counter, so they do not contend for it.
static ERA: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Whether this thread has an observer. Unlike `OBSERVERS`, it needs no initialisation on a thread's
    /// first allocation.
    static OBSERVED: Cell<bool> = const { Cell::new(false) };
    static OBSERVERS: RefCell<Vec<Observer>> = const { RefCell::new(Vec::new()) };
}

/// The number of audits that have begun so far.
#[inline]
pub(super) fn era() -> u64 {
    ERA.load(Ordering::Relaxed)
}

/// Tells this thread's innermost audit, if there is one, of a new buffer.
#[inline]
pub(super) fn notify(allocation: &Allocation, resource: &Resource) {
    if OBSERVED.get() {
        OBSERVERS.with_borrow(|observers| observers.last().map(|observe| observe(allocation, resource)));
    }
}

/// Records the buffers that this thread allocates during a closure. Afterwards, it tells older buffers from
/// newer ones.
#[derive(Clone, Copy, Debug)]
pub struct Audit(u64);

impl Audit {
    /// Runs `work`, and calls `observer` for each buffer that this thread allocates meanwhile, apart from
    /// empty ones. Returns the audit and the result of `work`.
    ///
    /// If audits are nested, only the innermost observer is called. `observer` must neither allocate a buffer
    /// nor start an audit.
    pub fn run<T>(
        observer: impl Fn(&Allocation, &Resource) + 'static,
        work: impl FnOnce() -> T,
    ) -> (Self, T) {
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                let _ended = OBSERVERS.with_borrow_mut(Vec::pop);
                OBSERVED.set(OBSERVERS.with_borrow(|observers| !observers.is_empty()));
            }
        }
        OBSERVERS.with_borrow_mut(|observers| observers.push(Box::new(observer)));
        OBSERVED.set(true);
        let _end = End;
        (Self(ERA.fetch_add(1, Ordering::Relaxed) + 1), work())
    }

    /// Whether a buffer's memory was allocated, by any thread, before the audit began.
    pub fn existed_before(self, buffer: &Buffer) -> bool {
        buffer.frozen.block.base().era < self.0
    }
}

//! Dropping the owners of other libraries' memory. An owner's destructor may run any code, so it must not run
//! under a lock.

use std::cell::RefCell;
use std::mem;

use super::{Event, Stream, drop_after};
use crate::backend::with_relaxed_capture;

type Owner = Box<dyn Send + Sync>;

thread_local!(static DEFERRED: RefCell<Option<Vec<Owner>>> = const { RefCell::new(None) });

/// Runs `work`, and postpones the destructors of foreign memory's owners that it would run on this thread
/// until it has returned. Any lock that `work` takes has been released by then.
///
/// Calls may nest. The owners are then dropped when the outermost call returns.
pub fn with_deferred_drops<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Vec<Owner>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            let owners = DEFERRED.replace(self.0.take());
            owners.into_iter().flatten().map(DeferrableOwner).for_each(drop);
        }
    }
    let _restore = Restore(DEFERRED.replace(Some(Vec::new())));
    work()
}

/// Drops `owner` once the work queued so far on `stream` has finished. The caller does not wait.
///
/// The destructor may run any code. It runs on this thread if the work has already finished, and otherwise on
/// a background thread.
pub fn drop_owner_after(stream: &Stream, owner: impl Send + Sync + 'static) {
    drop_owner([stream.record_lazily()], Box::new(owner));
}

/// Drops an owner once the events have completed.
pub(crate) fn drop_owner(events: impl IntoIterator<Item = Event>, owner: Owner) {
    drop_after(events, DeferrableOwner(owner));
}

/// An owner whose drop is postponed while the thread is inside [`with_deferred_drops`].
struct DeferrableOwner(Owner);

impl Drop for DeferrableOwner {
    fn drop(&mut self) {
        let mut owner = Some(mem::replace(&mut self.0, Box::new(())));
        // On a thread that is exiting, nothing is deferred.
        _ = DEFERRED.try_with(|deferred| {
            if let Some(owners) = &mut *deferred.borrow_mut() {
                owners.extend(owner.take());
            }
        });
        if let Some(owner) = owner {
            // The destructor may call `cuMemFree`, which would otherwise end any graph capture in the
            // process.
            with_relaxed_capture(|| drop(owner));
        }
    }
}

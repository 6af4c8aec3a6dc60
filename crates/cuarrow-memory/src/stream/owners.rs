//! Dropping the owners of other libraries' memory, whose destructors may run any code.

use std::cell::RefCell;
use std::mem;

use super::{Event, Stream, drop_after};
use crate::backend::with_relaxed_capture;

type Owner = Box<dyn Send + Sync>;

thread_local!(static DEFERRED: RefCell<Option<Vec<Owner>>> = const { RefCell::new(None) });

/// Runs `work`. The owners of foreign memory that it lets go are dropped after it has returned, and so after any lock that
/// it takes has been released.
pub fn deferring_drops<T>(work: impl FnOnce() -> T) -> T {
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

/// Drops `owner`, whose destructor may run any code, once the work queued so far on `stream` has finished.
pub fn drop_owner_after(stream: &Stream, owner: impl Send + Sync + 'static) {
    drop_owner([stream.record_lazily()], Box::new(owner));
}

/// Drops an owner once the events have completed.
pub(crate) fn drop_owner(events: impl IntoIterator<Item = Event>, owner: Owner) {
    drop_after(events, DeferrableOwner(owner));
}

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
            // The destructor may call `cuMemFree`, which would otherwise end any graph capture in the process.
            with_relaxed_capture(|| drop(owner));
        }
    }
}

//! A reference-counted pointer whose allocations each thread reuses.

use std::cell::RefCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::ptr;
use std::thread::LocalKey;

use triomphe::{Arc, UniqueArc};

/// How many unused allocations a thread keeps for each type.
const MAX_SPARES: usize = 256;

/// An `Arc` for values that are made and dropped by the dozen, as the columns of a batch are.
///
/// glibc keeps only seven free blocks of each size for a thread, and takes a lock for the rest. This keeps more. It also
/// drops an unshared value with no atomic update.
pub struct RecycledArc<T: Recycled>(ManuallyDrop<Arc<T>>);

/// A type that a [`RecycledArc`] can hold.
pub trait Recycled: Sized + 'static {
    /// Each thread's unused allocations for this type.
    const SPARES: &'static LocalKey<Spares<Self>>;
}

/// One thread's unused allocations for a type. They are freed when the thread exits.
pub struct Spares<T>(RefCell<Vec<UniqueArc<MaybeUninit<T>>>>);

impl<T> Spares<T> {
    /// An empty list, with which to start a `thread_local!`.
    pub const fn empty() -> Self {
        Self(RefCell::new(Vec::new()))
    }
}

impl<T: Recycled> RecycledArc<T> {
    /// Holds the result of `make`. Taking a closure lets the compiler build the value in its final place.
    #[inline(always)]
    pub fn new_with(make: impl FnOnce() -> T) -> Self {
        let spare = T::SPARES.try_with(|spares| spares.0.borrow_mut().pop());
        let mut allocation = spare.ok().flatten().unwrap_or_else(UniqueArc::new_uninit);
        allocation.write(make());
        // SAFETY: the value has just been written.
        Self(ManuallyDrop::new(unsafe { UniqueArc::assume_init(allocation) }.shareable()))
    }

    /// The value, if no other pointer shares it.
    pub fn get_mut(this: &mut Self) -> Option<&mut T> {
        Arc::get_mut(&mut this.0)
    }

    /// How many pointers share the value.
    pub fn count(this: &Self) -> usize {
        Arc::count(&this.0)
    }

    /// The value's address, which no other live value has.
    #[inline]
    pub fn address(this: &Self) -> usize {
        Arc::as_ptr(&this.0).addr()
    }

    /// Whether both point to one value.
    #[inline]
    pub fn ptr_eq(this: &Self, other: &Self) -> bool {
        Arc::ptr_eq(&this.0, &other.0)
    }
}

impl<T: Recycled> Clone for RecycledArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Recycled> Deref for RecycledArc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Recycled> Drop for RecycledArc<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let pointer = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Ok(only) = Arc::try_unique(pointer) {
            recycle(only);
        }
    }
}

/// Drops the value, and keeps its allocation if this thread has room for it.
fn recycle<T: Recycled>(only: UniqueArc<T>) {
    let value = Arc::into_raw(only.shareable());
    // SAFETY: the pointer is from `into_raw`, and `MaybeUninit<T>` has the layout of `T`.
    let allocation = unsafe { Arc::from_raw(value.cast::<MaybeUninit<T>>()) };
    // SAFETY: the value is initialised, nothing else points to it, and `allocation` will not drop it again.
    unsafe { ptr::drop_in_place(value.cast_mut()) };
    // A thread that is exiting has no list, and frees the allocation.
    _ = T::SPARES.try_with(|spares| {
        let mut spares = spares.0.borrow_mut();
        if spares.len() < MAX_SPARES {
            spares.extend(Arc::try_unique(allocation));
        }
    });
}

impl<T: Recycled> std::fmt::Debug for RecycledArc<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RecycledArc({:#x})", Self::address(self))
    }
}

impl<T> std::fmt::Debug for Spares<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Spares({})", self.0.borrow().len())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::thread;

    use super::*;

    /// The count of `alive` shows how many nodes have not been dropped.
    struct Node {
        _alive: Arc<()>,
        _child: Option<RecycledArc<Node>>,
    }

    thread_local!(static SPARE_NODES: Spares<Node> = const { Spares::empty() });

    impl Recycled for Node {
        const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_NODES;
    }

    fn node(alive: &Arc<()>, child: Option<RecycledArc<Node>>) -> RecycledArc<Node> {
        RecycledArc::new_with(|| Node { _alive: alive.clone(), _child: child })
    }

    fn spare_count() -> usize {
        SPARE_NODES.with(|spares| spares.0.borrow().len())
    }

    #[test]
    fn a_value_is_dropped_with_its_last_pointer_and_its_allocation_is_reused() {
        let alive = Arc::new(());
        let parent = node(&alive, Some(node(&alive, None)));
        let (address, clone) = (RecycledArc::address(&parent), parent.clone());
        drop(parent);
        assert_eq!((Arc::strong_count(&alive), spare_count()), (3, 0));
        drop(clone);
        assert_eq!((Arc::strong_count(&alive), spare_count()), (1, 2));
        assert_eq!(RecycledArc::address(&node(&alive, None)), address);
    }

    #[test]
    fn a_thread_keeps_a_bounded_number_of_allocations() {
        let alive = Arc::new(());
        drop(Vec::from_iter((0..2 * MAX_SPARES).map(|_| node(&alive, None))));
        assert_eq!((Arc::strong_count(&alive), spare_count()), (1, MAX_SPARES));
    }

    #[test]
    fn threads_that_race_to_drop_a_value_drop_it_once() {
        let alive = Arc::new(());
        let nodes = Vec::from_iter((0..10_000).map(|_| node(&alive, None)));
        thread::scope(|scope| [nodes.clone(), nodes].map(|nodes| _ = scope.spawn(|| drop(nodes))));
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

//! Asking the holders of a full pool's memory to free some of it.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use cuarrow_base::Mutex;

use crate::error::Result;
use crate::thread_flag::with_flag_set;

/// Something that holds a pool's memory and can free some on request, such as a cache or a `SpillStore`.
///
/// Register it with [`Pool::when_full`](crate::Pool::when_full).
pub trait MakeRoom: Send + Sync {
    /// Frees about `bytes` of the pool's memory, and says whether it freed any. The pool then tries again,
    /// and may ask again.
    ///
    /// It runs on the thread that found the pool full, with none of the pool's locks held, and may run on
    /// several threads at once. If it allocates from a full pool, that allocation fails without calling any
    /// `MakeRoom` again.
    fn make_room(&self, bytes: usize) -> Result<bool>;
}

/// The holders that a pool asks to free memory, in the order in which they registered.
#[derive(Default)]
pub(crate) struct RoomMakers(Mutex<Vec<Weak<dyn MakeRoom>>>);

thread_local!(static IS_MAKING_ROOM: Cell<bool> = const { Cell::new(false) });

impl RoomMakers {
    pub(crate) fn add(&self, maker: Weak<dyn MakeRoom>) {
        let mut makers = self.0.lock();
        makers.retain(|maker| maker.strong_count() > 0);
        makers.push(maker);
    }

    /// Whether there is anybody to ask, and this thread is not making room already.
    pub(crate) fn can_ask(&self) -> bool {
        !IS_MAKING_ROOM.get() && !self.0.lock().is_empty()
    }

    /// Asks each holder in turn, and returns true as soon as one frees something. If none does, this returns
    /// the first error, or else false.
    pub(crate) fn ask(&self, bytes: usize) -> Result<bool> {
        let makers: Vec<Arc<dyn MakeRoom>> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        with_flag_set(&IS_MAKING_ROOM, || {
            let mut outcome = Ok(false);
            for maker in makers {
                match maker.make_room(bytes) {
                    Ok(true) => return Ok(true),
                    other => outcome = outcome.and(other),
                }
            }
            outcome
        })
    }
}

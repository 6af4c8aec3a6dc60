//! Waiting for a turn to reserve part of a pool.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cuarrow_base::{Condvar, Mutex, Size};

use super::{Pool, Reservation};
use crate::allocation::ALIGNMENT;
use crate::error::{Error, ErrorKind, Result};
use crate::report::MemoryReport;
use crate::stream::Stream;
use crate::suballocator::{Refusal, Reserved};
use crate::sync::BriefLock;

/// Frees wake nobody, so that they stay cheap. A waiter therefore looks again after a pause, which doubles between these.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);
/// A search slows the pool's other users. After one fails, the waiter rests this many times as long, or until a reservation ends.
const REST_PER_SEARCH: u32 = 10;
const LONGEST_REST: Duration = Duration::from_millis(250);
/// How long to hope that other reservations end and leave the free room in one piece, before taking it in several.
const WAIT_FOR_ONE_PIECE: Duration = Duration::from_secs(1);
/// How often to ask for room even if the time has run out, so that a timeout of zero still spills.
const REQUESTS_FOR_ROOM: usize = 16;

/// A pool's reservations, and the requests that are waiting for one.
#[derive(Default)]
pub(super) struct Reservations {
    /// It includes those that have ended but still have live blocks.
    granted: BriefLock<Vec<Weak<Reserved<Stream>>>>,
    open_count: AtomicUsize,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<u64>,
    last_ticket: u64,
    /// Advances whenever a reservation ends or a waiter leaves.
    changes: u64,
}

/// A place in the queue, which is given up on drop.
struct Place<'a>(&'a Reservations, u64);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().waiting.retain(|&ticket| ticket != self.1);
        self.0.wake_waiters();
    }
}

impl Reservations {
    pub(super) fn add_figures(&self, report: &mut MemoryReport) {
        for reserved in self.granted.read(Vec::clone).iter().filter_map(Weak::upgrade) {
            let figures = reserved.figures();
            report.live_bytes += figures.live_bytes;
            report.live_count += figures.live_count;
            report.set_aside_bytes += figures.set_aside_bytes;
        }
    }

    pub(super) fn note_end(&self) {
        self.open_count.fetch_sub(1, SeqCst);
        self.wake_waiters();
    }

    fn note_grant(&self, reserved: &Arc<Reserved<Stream>>) {
        self.open_count.fetch_add(1, SeqCst);
        let mut granted = self.granted.lock();
        if granted.len() == granted.capacity() {
            granted.retain(|reserved| reserved.strong_count() > 0);
            let len = granted.len();
            granted.reserve(len);
        }
        granted.push(Arc::downgrade(reserved));
    }

    fn join_queue(&self) -> Place<'_> {
        let queue = &mut *self.queue.lock();
        queue.last_ticket += 1;
        queue.waiting.push_back(queue.last_ticket);
        Place(self, queue.last_ticket)
    }

    fn wake_waiters(&self) {
        self.queue.lock().changes += 1;
        self.changed.notify_all();
    }
}

impl Pool {
    /// Waits until `bytes` of the pool are free, and sets them aside. With no timeout, it waits for as long as that takes.
    ///
    /// Requests are served in the order in which they came. One that is above the pool's limit fails at once with
    /// [`ErrorKind::OutOfMemory`], and one that runs out of time with [`ErrorKind::TimedOut`]. A full pool
    /// [asks for room](Self::when_full) first.
    ///
    /// The room is one piece if possible. When the pool has the bytes only between live blocks, and no other reservation is open or a
    /// second has passed, they are granted as they are. A large allocation may then fail, and the reservation reports a
    /// `largest_free_bytes` of zero.
    ///
    /// Reserve all that a job needs in one call, before it allocates. Jobs that wait while they hold memory can wait for each other
    /// for ever.
    pub fn reserve(&self, bytes: usize, timeout: Option<Duration>) -> Result<Reservation> {
        let start = Instant::now();
        self.reserve_while(bytes, || timeout.is_none_or(|timeout| start.elapsed() < timeout))
    }

    /// As [`reserve`](Self::reserve), but it waits for as long as `keep_waiting` returns true. That is asked every few
    /// milliseconds, but not in the middle of a spill.
    pub fn reserve_while(&self, bytes: usize, mut keep_waiting: impl FnMut() -> bool) -> Result<Reservation> {
        self.device().check()?;
        let (pool, reservations) = (&self.0.inner, self.reservations());
        let Some(size) = bytes.checked_next_multiple_of(ALIGNMENT).filter(|&size| size <= self.limit())
        else {
            let cause = Some("a reservation cannot be larger than the limit");
            return Err(self.report().refuse(bytes, self.device(), &pool.name, cause));
        };
        let (stream, place) = (Stream::new(self.device())?, reservations.join_queue());
        let mut has_given_up = false;
        let mut goes_on = || {
            has_given_up = has_given_up || !keep_waiting();
            !has_given_up
        };
        let (mut pause, mut fits_since) = (SHORTEST_PAUSE, None);
        let mut failed: Option<FailedSearch> = None;
        loop {
            let queue = reservations.queue.lock();
            let (ahead, changes) = (queue.waiting.partition_point(|&ticket| ticket < place.1), queue.changes);
            drop(queue);
            let start = Instant::now();
            if ahead == 0
                && failed.as_ref().is_none_or(|last| last.changes != changes || start >= last.rest_ends)
            {
                let fits = pool.core.bytes_needed_with(size, self.limit()) <= self.limit();
                fits_since = fits_since.or(Some(start)).filter(|_| fits);
                let waited = start - fits_since.unwrap_or(start);
                match self.try_reserve(size, &stream, waited, &mut goes_on) {
                    Ok(reserved) => {
                        let reserved = Arc::new(reserved);
                        reservations.note_grant(&reserved);
                        return Ok(Reservation::new(self, size, reserved));
                    }
                    Err(refusal) if refusal.is_for_room() => {
                        let rest_ends = Instant::now() + LONGEST_REST.min(REST_PER_SEARCH * start.elapsed());
                        failed = Some(FailedSearch { refusal, changes, rest_ends });
                    }
                    Err(failure) => return Err(pool.explain(failure, bytes, &pool.name)),
                }
            }
            // An earlier request may only be in the middle of being served, so it gets a few pauses to finish.
            if !goes_on() && (ahead == 0 || pause == LONGEST_PAUSE) {
                return Err(self.gave_up(bytes, failed, ahead));
            }
            let queue = reservations.queue.lock();
            if queue.changes == changes {
                drop(reservations.changed.wait(queue, Some(pause)));
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }

    pub(super) fn reservations(&self) -> &Reservations {
        &self.0.inner.core.backing.reservations
    }

    /// One attempt by the first request in the queue. `waited` is how long its size has fitted under the limit.
    fn try_reserve(
        &self,
        size: usize,
        stream: &Stream,
        waited: Duration,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Reserved<Stream>, Refusal> {
        let (pool, mut free_requests) = (&self.0.inner, 0..REQUESTS_FOR_ROOM);
        let takes_pieces = self.reservations().open_count.load(SeqCst) == 0 || waited >= WAIT_FOR_ONE_PIECE;
        let in_one_piece = || {
            self.check_device_has_room(size).and_then(|()| Reserved::in_one_piece(&pool.core, size, stream))
        };
        match pool.with_room(size, in_one_piece, || free_requests.next().is_some() || goes_on()) {
            Err(refusal)
                if takes_pieces && refusal.is_for_room() && self.check_device_has_room(size).is_ok() =>
            {
                Reserved::as_credit(&pool.core, size).map_err(|_| refusal)
            }
            outcome => outcome,
        }
    }

    /// Fails if other programs have left too little of a GPU. Finding that out by growing would take all that they have left.
    fn check_device_has_room(&self, size: usize) -> Result<(), Refusal> {
        let core = &self.0.inner.core;
        let usable = core.backing.usable_bytes();
        let needed = core.bytes_needed_with(size, usable);
        let more = needed.saturating_sub(usable);
        if more == 0 || needed > self.limit() || self.device().cuda_ordinal().is_none() {
            return Ok(());
        }
        match self.device().free_memory()? {
            free if free >= more => Ok(()),
            free => {
                let message = format!("it needs {} more, and the GPU has {} free", Size(more), Size(free));
                Err(Error::new(ErrorKind::OutOfMemory, message).into())
            }
        }
    }

    fn gave_up(&self, bytes: usize, failed: Option<FailedSearch>, ahead: usize) -> Error {
        let pool = &self.0.inner;
        let reason = match (failed, ahead) {
            (Some(search), _) => pool.explain(search.refusal, bytes, &pool.name).to_string(),
            (None, 1) => "1 earlier request is still waiting".into(),
            (None, _) => format!("{ahead} earlier requests are still waiting"),
        };
        Error::new(
            ErrorKind::TimedOut,
            format!("gave up waiting to reserve {} of {}: {reason}", Size(bytes), pool.name),
        )
    }
}

struct FailedSearch {
    refusal: Refusal,
    /// The queue's count of changes before the search.
    changes: u64,
    rest_ends: Instant,
}

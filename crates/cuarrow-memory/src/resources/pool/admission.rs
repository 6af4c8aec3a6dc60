//! Granting reservations: the queue in which requests wait, first come first served.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cuarrow_base::{Condvar, Mutex, Size, SpinLock};

use super::{Pool, Reservation};
use crate::allocation::ALIGNMENT;
use crate::error::{Error, ErrorKind, Result};
use crate::report::MemoryReport;
use crate::stream::Stream;
use crate::suballocator::{AllocFailure, ReservationHeap};

/// A free wakes no waiter, so that frees stay cheap. A waiter therefore polls, with a pause that starts at
/// this length and doubles up to [`MAX_PAUSE`].
const MIN_PAUSE: Duration = Duration::from_micros(50);
const MAX_PAUSE: Duration = Duration::from_millis(5);
/// A search slows the pool's other users. After a search fails, the waiter backs off for this many times as
/// long as the search took, or until a reservation ends.
const BACKOFF_FACTOR: u32 = 10;
const MAX_BACKOFF: Duration = Duration::from_millis(250);
/// How long a request waits for other reservations to end and leave its bytes in one piece, before it accepts
/// fragmented memory.
const WAIT_FOR_ONE_PIECE: Duration = Duration::from_secs(1);
/// How many times the room makers may be asked even after the timeout, so that a timeout of zero still
/// spills.
const MIN_REQUESTS_FOR_ROOM: usize = 16;

/// A pool's reservations, and the requests that are waiting for one.
#[derive(Default)]
pub(super) struct Reservations {
    /// The granted reservations, including those that have ended but still have live blocks.
    granted: SpinLock<Vec<Weak<ReservationHeap<Stream>>>>,
    open_count: AtomicUsize,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<u64>,
    last_ticket: u64,
    /// Increases whenever a reservation ends or a waiter leaves the queue.
    changes: u64,
}

/// A request's ticket in the queue. The request leaves the queue when this is dropped.
struct QueueEntry<'a>(&'a Reservations, u64);

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        self.0.queue.lock().waiting.retain(|&ticket| ticket != self.1);
        self.0.wake_waiters();
    }
}

impl Reservations {
    pub(super) fn add_to_report(&self, report: &mut MemoryReport) {
        for reserved in self.granted.read(Vec::clone).iter().filter_map(Weak::upgrade) {
            let reservation = reserved.current_report();
            report.live_bytes += reservation.live_bytes;
            report.live_count += reservation.live_count;
            report.set_aside_bytes += reservation.set_aside_bytes;
        }
    }

    pub(super) fn note_end(&self) {
        self.open_count.fetch_sub(1, SeqCst);
        self.wake_waiters();
    }

    fn note_grant(&self, reserved: &Arc<ReservationHeap<Stream>>) {
        self.open_count.fetch_add(1, SeqCst);
        let mut granted = self.granted.lock();
        if granted.len() == granted.capacity() {
            granted.retain(|reserved| reserved.strong_count() > 0);
            let len = granted.len();
            granted.reserve(len);
        }
        granted.push(Arc::downgrade(reserved));
    }

    fn join_queue(&self) -> QueueEntry<'_> {
        let queue = &mut *self.queue.lock();
        queue.last_ticket += 1;
        queue.waiting.push_back(queue.last_ticket);
        QueueEntry(self, queue.last_ticket)
    }

    fn wake_waiters(&self) {
        self.queue.lock().changes += 1;
        self.changed.notify_all();
    }
}

impl Pool {
    /// Waits until `bytes` of the pool are free, and sets them aside. With no timeout, it waits for as long
    /// as that takes.
    ///
    /// Requests are served in the order in which they came. One that is above the pool's limit fails at once
    /// with [`ErrorKind::OutOfMemory`], and one that runs out of time with [`ErrorKind::TimedOut`]. A full
    /// pool [asks for room](Self::when_full) first.
    ///
    /// The reserved memory is one piece if possible. If the pool's free bytes are fragmented by live blocks,
    /// they are granted as they are, once no other reservation is open or a second has passed. A large
    /// allocation may then fail, and the reservation reports a `largest_free_bytes` of zero.
    ///
    /// Reserve all that a job needs in one call, before it allocates. Jobs that wait while they hold memory
    /// can wait for each other for ever.
    pub fn reserve(&self, bytes: usize, timeout: Option<Duration>) -> Result<Reservation> {
        let start = Instant::now();
        self.reserve_while(bytes, || timeout.is_none_or(|timeout| start.elapsed() < timeout))
    }

    /// As [`reserve`](Self::reserve), but it waits for as long as `keep_waiting` returns true. That function
    /// is called every few milliseconds, but not in the middle of a spill.
    pub fn reserve_while(&self, bytes: usize, mut keep_waiting: impl FnMut() -> bool) -> Result<Reservation> {
        self.device().check()?;
        let (pool, reservations) = (&self.0.inner, self.reservations());
        let Some(size) = bytes.checked_next_multiple_of(ALIGNMENT).filter(|&size| size <= self.limit())
        else {
            let cause = Some("a reservation cannot be larger than the limit");
            return Err(self.report().refuse(bytes, self.device(), &pool.name, cause));
        };
        let (stream, entry) = (Stream::new(self.device())?, reservations.join_queue());
        let mut has_given_up = false;
        let mut keep_trying = || {
            has_given_up = has_given_up || !keep_waiting();
            !has_given_up
        };
        let (mut pause, mut fits_since) = (MIN_PAUSE, None);
        let mut failed: Option<FailedSearch> = None;
        loop {
            let queue = reservations.queue.lock();
            let (ahead, changes) = (queue.waiting.partition_point(|&ticket| ticket < entry.1), queue.changes);
            drop(queue);
            let start = Instant::now();
            if ahead == 0
                && failed.as_ref().is_none_or(|last| last.changes != changes || start >= last.retry_at)
            {
                let fits = pool.allocator.bytes_needed_with(size, self.limit()) <= self.limit();
                fits_since = fits_since.or(Some(start)).filter(|_| fits);
                let waited = start - fits_since.unwrap_or(start);
                match self.try_reserve(size, &stream, waited, &mut keep_trying) {
                    Ok(reserved) => {
                        let reserved = Arc::new(reserved);
                        reservations.note_grant(&reserved);
                        return Ok(Reservation::new(self, size, reserved));
                    }
                    Err(failure) if failure.is_out_of_memory() => {
                        let retry_at = Instant::now() + MAX_BACKOFF.min(BACKOFF_FACTOR * start.elapsed());
                        failed = Some(FailedSearch { failure, changes, retry_at });
                    }
                    Err(failure) => return Err(pool.error_for(failure, bytes, &pool.name)),
                }
            }
            // An earlier request may be about to be granted, so a request behind it waits for a few pauses
            // even after its timeout.
            if !keep_trying() && (ahead == 0 || pause == MAX_PAUSE) {
                return Err(self.timeout_error(bytes, failed, ahead));
            }
            let queue = reservations.queue.lock();
            if queue.changes == changes {
                drop(reservations.changed.wait(queue, Some(pause)));
                pause = MAX_PAUSE.min(2 * pause);
            }
        }
    }

    pub(super) fn reservations(&self) -> &Reservations {
        &self.0.inner.allocator.backing.reservations
    }

    /// One attempt by the first request in the queue. `waited` is how long its size has fitted under the
    /// limit.
    fn try_reserve(
        &self,
        size: usize,
        stream: &Stream,
        waited: Duration,
        mut keep_trying: impl FnMut() -> bool,
    ) -> Result<ReservationHeap<Stream>, AllocFailure> {
        let (pool, mut guaranteed_requests) = (&self.0.inner, 0..MIN_REQUESTS_FOR_ROOM);
        let accepts_pieces = self.reservations().open_count.load(SeqCst) == 0 || waited >= WAIT_FOR_ONE_PIECE;
        let in_one_piece = || {
            self.check_device_has_room(size)
                .and_then(|()| ReservationHeap::in_one_piece(&pool.allocator, size, stream))
        };
        match pool
            .retry_making_room(size, in_one_piece, || guaranteed_requests.next().is_some() || keep_trying())
        {
            Err(failure)
                if accepts_pieces
                    && failure.is_out_of_memory()
                    && self.check_device_has_room(size).is_ok() =>
            {
                ReservationHeap::as_credit(&pool.allocator, size).map_err(|_| failure)
            }
            outcome => outcome,
        }
    }

    /// Fails if other programs have left too little free memory on the GPU. Finding that out by growing the
    /// pool would take all the memory that they have left.
    fn check_device_has_room(&self, size: usize) -> Result<(), AllocFailure> {
        let allocator = &self.0.inner.allocator;
        let usable = allocator.backing.usable_bytes();
        let needed = allocator.bytes_needed_with(size, usable);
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

    fn timeout_error(&self, bytes: usize, failed: Option<FailedSearch>, ahead: usize) -> Error {
        let pool = &self.0.inner;
        let reason = match (failed, ahead) {
            (Some(search), _) => pool.error_for(search.failure, bytes, &pool.name).to_string(),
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
    failure: AllocFailure,
    /// The queue's count of changes before the search.
    changes: u64,
    retry_at: Instant,
}

//! Setting part of a pool aside for one request, and waiting for a turn to do so.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Pool;
use crate::allocation::{ALIGNMENT, Allocation};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Request;
use crate::report::MemoryReport;
use crate::resource::{MemoryKind, MemoryResource, Resource, Typed};
use crate::stream::Stream;
use crate::suballocator::{Refusal, Reserved};
use crate::sync::{BriefLock, Condvar, Mutex};
use crate::units::Size;

/// Frees wake nobody, so that they stay cheap. A waiter therefore looks again after a pause, which doubles between these.
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(5);

/// Room in a pool that no other request can take, from [`Pool::reserve`]. It is a resource: use it as `out`, and as a
/// context's `temp`.
///
/// Each allocation counts as rounded up to 256 bytes, and its room can be used again once it is freed. An allocation that does
/// not fit takes room that nobody has reserved, or fails at once. It never waits for memory.
///
/// Dropping the reservation gives its unused room back. Buffers that outlive it stay valid, and count as the pool's.
///
/// ```
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
///
/// let device = Device::detect();
/// let (ctx, pool) = (ExecContext::new(&device)?, Pool::builder(&device).limit(64 << 20).build()?);
///
/// let reservation = pool.reserve(48 << 20, None)?;
/// assert!(BufferMut::zeroed(32 << 20, &ctx, &pool).is_err());
/// let result = BufferMut::zeroed(1 << 20, &ctx, &reservation)?;
/// drop(reservation);
/// assert_eq!((pool.report().live_bytes, pool.report().set_aside_bytes), (result.len(), 0));
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub struct Reservation(Typed<Inner>);

impl Reservation {
    /// The reserved bytes.
    pub fn size(&self) -> usize {
        self.0.inner.size
    }

    /// What is live in the reservation now, and what it has yet to use.
    pub fn report(&self) -> MemoryReport {
        self.0.inner.figures()
    }
}

impl Deref for Reservation {
    type Target = Resource;

    fn deref(&self) -> &Resource {
        &self.0.resource
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Inner { pool, reserved, .. } = &*self.0.inner;
        if !pool.device().is_inherited() {
            reserved.close(&pool.0.inner.core);
            pool.reservations().open_count.fetch_sub(1, SeqCst);
            pool.reservations().wake_waiters();
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.inner.fmt(f)
    }
}

struct Inner {
    pool: Pool,
    size: usize,
    reserved: Arc<Reserved<Stream>>,
}

impl Inner {
    fn figures(&self) -> MemoryReport {
        let figures = self.reserved.figures();
        MemoryReport { leased_bytes: self.pool.leased_bytes().min(figures.live_bytes), ..figures }
    }

    fn name(&self) -> String {
        format!("a reservation of {} in {}", Size(self.size), self.pool.0.inner.name)
    }
}

// SAFETY: the blocks are the pool's, lent to this reservation alone or allocated from the pool. Each reuse is ordered after the
// last free, and each block goes back to the pool with the stream and tick of its last free. `pool` keeps the memory.
unsafe impl MemoryResource for Inner {
    fn device(&self) -> &Device {
        self.pool.device()
    }

    fn kind(&self) -> MemoryKind {
        self.pool.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let (pool, request) = (&self.pool.0.inner, Request::of(layout));
        let found = pool.with_room(request.len, || self.reserved.allocate(&pool.core, request, stream));
        found.map(|found| found.allocation(layout)).map_err(|refusal| {
            let name = format!("{}, which has {} in use", self.name(), Size(self.figures().live_bytes));
            pool.explain(refusal, layout.size(), &format!("{name}, and from the rest of the pool"))
        })
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.reserved.free(&self.pool.0.inner.core, allocation.token(), stream);
    }

    fn report(&self) -> Option<MemoryReport> {
        Some(self.figures())
    }
}

impl Drop for Inner {
    /// An allocation that raced with the end of the reservation may have left free blocks behind.
    fn drop(&mut self) {
        self.reserved.close(&self.pool.0.inner.core);
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reservation({}) of {:?}", Size(self.size), self.pool)
    }
}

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
    /// Reserve all that a job needs in one call, before it allocates. Jobs that wait while they hold memory can wait for each other
    /// for ever.
    pub fn reserve(&self, bytes: usize, timeout: Option<Duration>) -> Result<Reservation> {
        let start = Instant::now();
        self.reserve_while(bytes, || timeout.is_none_or(|timeout| start.elapsed() < timeout))
    }

    /// As [`reserve`](Self::reserve), but it waits for as long as `keep_waiting` returns true. That is asked every few
    /// milliseconds.
    pub fn reserve_while(&self, bytes: usize, mut keep_waiting: impl FnMut() -> bool) -> Result<Reservation> {
        self.device().check()?;
        let (pool, reservations) = (&self.0.inner, self.reservations());
        let Some(size) = bytes.checked_next_multiple_of(ALIGNMENT).filter(|&size| size <= self.limit())
        else {
            let cause = Some("a reservation cannot be larger than the limit");
            return Err(self.report().refuse(bytes, self.device(), &pool.name, cause));
        };
        let (stream, place, mut pause) =
            (Stream::new(self.device())?, reservations.join_queue(), SHORTEST_PAUSE);
        let mut is_giving_up = false;
        loop {
            let queue = reservations.queue.lock();
            let (ahead, changes) = (queue.waiting.partition_point(|&ticket| ticket < place.1), queue.changes);
            drop(queue);
            let reason = match ahead {
                0 => match self.try_reserve(size, &stream) {
                    Ok(reservation) => return Ok(reservation),
                    Err(refusal) if refusal.is_for_room() => Ok(refusal),
                    Err(failure) => return Err(pool.explain(failure, bytes, &pool.name)),
                },
                _ => Err(ahead),
            };
            is_giving_up = is_giving_up || !keep_waiting();
            // An earlier request may only be in the middle of being served, so it gets a few pauses to finish.
            if is_giving_up && (ahead == 0 || pause == LONGEST_PAUSE) {
                let reason = match reason {
                    Ok(refusal) => pool.explain(refusal, bytes, &pool.name).to_string(),
                    Err(1) => "1 earlier request is still waiting".into(),
                    Err(ahead) => format!("{ahead} earlier requests are still waiting"),
                };
                let message =
                    format!("gave up waiting to reserve {} of {}: {reason}", Size(bytes), pool.name);
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            let queue = reservations.queue.lock();
            if queue.changes == changes {
                drop(reservations.changed.wait(queue, Some(pause)));
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }

    fn try_reserve(&self, size: usize, stream: &Stream) -> Result<Reservation, Refusal> {
        let (pool, reservations) = (&self.0.inner, self.reservations());
        let is_alone = reservations.open_count.load(SeqCst) == 0;
        let reserved = match pool.with_room(size, || Reserved::in_one_piece(&pool.core, size, stream)) {
            // The pool has the bytes, but between other blocks. No reservation is left whose end might join them.
            Err(refusal) if is_alone && refusal.is_for_room() && self.could_hold(size) => {
                Reserved::as_credit(&pool.core, size).map_err(|_| refusal)
            }
            outcome => outcome,
        };
        let reserved = Arc::new(reserved?);
        reservations.open_count.fetch_add(1, SeqCst);
        let mut granted = reservations.granted.lock();
        if granted.len() == granted.capacity() {
            granted.retain(|reserved| reserved.strong_count() > 0);
            let len = granted.len();
            granted.reserve(len);
        }
        granted.push(Arc::downgrade(&reserved));
        drop(granted);
        Ok(Reservation(Typed::new(Inner { pool: self.clone(), size, reserved })))
    }

    /// Whether the pool's free memory and the device's come to `size` bytes. Other programs may have filled the device.
    fn could_hold(&self, size: usize) -> bool {
        let (held, free) =
            (self.0.inner.core.backing.usable_bytes(), self.device().free_memory().unwrap_or(0));
        held + free >= self.report().live_bytes + size
    }

    fn reservations(&self) -> &Reservations {
        &self.0.inner.core.backing.reservations
    }
}

//! Random runs of allocate, use and free on modelled streams. Vector clocks check that each use of memory
//! happens after its earlier uses.

use std::alloc::Layout;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cuarrow_base::MIB;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::error::Result;
use crate::heap::Owner;
use crate::placement::BestFit;

const STREAMS: usize = 5;
/// The first two streams have the same number, as happens when a new stream replaces a dropped one. The third
/// has no number.
const NUMBERS: [Option<usize>; STREAMS] = [Some(0), Some(0), None, Some(1), Some(2)];
const CHUNK: usize = 2 * MIB;
const LIMIT: usize = 12 * CHUNK;
const ADDRESSES: Range<usize> = 64 * CHUNK..128 * CHUNK;

/// How many operations of each stream are known to come before some point.
type VectorClock = [u64; STREAMS];

fn join(into: &mut VectorClock, other: &VectorClock) {
    into.iter_mut().zip(other).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
}

struct World {
    random: SmallRng,
    /// For each stream, the vector clock at the end of each operation. Tick `t` is the end of operation `t`.
    history: [Vec<VectorClock>; STREAMS],
    /// The operations that the CPU has seen finish. They come before anything that the CPU does next.
    seen: VectorClock,
    /// Every use of memory that the CPU has not seen finish: where, on which stream, and which operation.
    uses: Vec<(Range<usize>, usize, u64)>,
    faults: Vec<String>,
    /// The source lines of the allocator that have made a stream wait.
    waits: BTreeSet<&'static Location<'static>>,
    /// The source line whose waits are skipped, to show that the model notices.
    removed: Option<&'static Location<'static>>,
    /// Whether one of the allocator's spin locks is held.
    is_locked: Box<dyn Fn() -> bool>,
}

impl World {
    /// Stands for a driver call, and checks that no spin lock is held.
    #[track_caller]
    fn call_driver(&self) {
        assert!(!(self.is_locked)(), "a driver call was made under a spin lock");
    }

    /// Queues an operation that also follows `after`, and returns the vector clock at its end.
    fn queue(&mut self, stream: usize, after: &VectorClock) -> VectorClock {
        let mut vector = self.history[stream][self.history[stream].len() - 1];
        join(&mut vector, &self.seen);
        join(&mut vector, after);
        vector[stream] += 1;
        self.history[stream].push(vector);
        vector
    }

    fn see(&mut self, stream: usize, tick: u64) {
        join(&mut self.seen, &self.history[stream][tick as usize]);
        let seen = self.seen;
        self.uses.retain(|(_, stream, operation)| seen[*stream] < *operation);
    }

    fn check(&mut self, range: &Range<usize>, before: &VectorClock, what: &str) {
        let racing = |(used, stream, operation): &&(Range<usize>, usize, u64)| {
            overlap(used, range) && before[*stream] < *operation
        };
        if let Some((_, stream, _)) = self.uses.iter().find(racing) {
            self.faults.push(format!("{range:x?} was {what} before stream {stream} had finished with it"));
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

struct ModelTimeline {
    index: usize,
    world: Rc<RefCell<World>>,
}

impl AbstractTimeline for ModelTimeline {
    fn now(&self) -> u64 {
        self.world.borrow().history[self.index].len() as u64 - 1
    }

    /// The last stream is stalled until the CPU waits for it. The others advance at random.
    fn poll_finished_tick(&self) -> Result<u64> {
        let (now, world) = (self.now(), &mut *self.world.borrow_mut());
        world.call_driver();
        if self.index + 1 < STREAMS && world.random.random_bool(0.3) {
            let tick = world.random.random_range(world.seen[self.index]..=now);
            world.see(self.index, tick);
        }
        // As on a real stream, later ticks are later than any that has been asked about.
        world.queue(self.index, &VectorClock::default());
        Ok(world.seen[self.index])
    }

    fn block_until(&self, tick: u64) -> Result<()> {
        let mut world = self.world.borrow_mut();
        world.call_driver();
        world.see(self.index, tick);
        world.queue(self.index, &VectorClock::default());
        Ok(())
    }
}

struct ModelStream(Arc<ModelTimeline>);

impl AbstractStream for ModelStream {
    type Timeline = ModelTimeline;

    fn timeline(&self) -> &Arc<ModelTimeline> {
        &self.0
    }

    fn number(&self) -> Option<usize> {
        NUMBERS[self.0.index]
    }

    #[track_caller]
    fn wait_for(&self, other: &Arc<ModelTimeline>, tick: u64) -> Result<()> {
        self.0.world.borrow().call_driver();
        let removed = self.0.world.borrow().removed;
        self.0.world.borrow_mut().waits.insert(Location::caller());
        if removed != Some(Location::caller()) {
            self.follow(other, tick);
        }
        Ok(())
    }
}

impl ModelStream {
    fn follow(&self, other: &ModelTimeline, tick: u64) {
        let mut world = self.0.world.borrow_mut();
        let after = world.history[other.index][tick as usize];
        world.queue(self.0.index, &after);
    }

    fn write(&self, range: &Range<usize>) {
        let mut world = self.0.world.borrow_mut();
        let before = world.queue(self.0.index, &VectorClock::default());
        world.check(range, &before, "written");
        world.uses.push((range.clone(), self.0.index, before[self.0.index]));
    }
}

/// A backing of chunks, as a pool has, but with no real memory.
struct ModelChunks {
    held: Cell<usize>,
    world: Rc<RefCell<World>>,
}

impl Backing<ModelStream> for ModelChunks {
    fn unit(&self) -> Option<ReleaseUnit> {
        Some(ReleaseUnit::Chunk(CHUNK))
    }

    fn grow(
        &self,
        central: &CentralLock<ModelStream>,
        stream: &ModelStream,
        request: Request,
    ) -> Result<(), AllocFailure> {
        self.world.borrow().call_driver();
        let mut central = central.lock();
        let owner = central.owner(stream.timeline());
        let range = central.heap.best_gap(owner.list, request, CHUNK);
        let range = range.filter(|range| self.held.get() + range.len() <= LIMIT).ok_or(AllocFailure::Full)?;
        self.held.set(self.held.get() + range.len());
        central.heap.fill_gap(range, owner);
        Ok(())
    }

    fn shrink(&self, central: &CentralLock<ModelStream>, which: Shrink) -> usize {
        self.world.borrow().call_driver();
        let (removed, mut world) =
            (central.lock().remove_empty_units(ReleaseUnit::Chunk(CHUNK), which), self.world.borrow_mut());
        let seen = world.seen;
        removed.iter().for_each(|range| world.check(range, &seen, "unmapped"));
        let bytes = removed.iter().map(Range::len).sum();
        self.held.set(self.held.get() - bytes);
        bytes
    }
}

/// An allocator under test. Blocks are an address and a token.
trait Allocator: 'static {
    fn new(world: &Rc<RefCell<World>>) -> Self;
    fn allocate(
        &self,
        request: Request,
        stream: &ModelStream,
        random: &mut SmallRng,
    ) -> Option<(usize, usize)>;
    fn free(&self, range: Range<usize>, token: usize, stream: &ModelStream);
    /// Does what may happen between allocations.
    fn between_allocations(&self, _stream: &ModelStream, _random: &mut SmallRng) {}
    /// Releases what it can, and returns the bytes that it still holds or counts beyond its fixed size.
    fn trim(&self) -> usize;
    fn is_locked(&self) -> bool;
}

impl<B: Backing<ModelStream>> Suballocator<ModelStream, B> {
    fn allocate_by_any_path(&self, request: Request, stream: &ModelStream) -> Option<(usize, usize)> {
        let found = self
            .allocate_from_own_heap(request, stream)
            .or_else(|| self.allocate_quickly(request, stream))
            .or_else(|| self.allocate_slowly(request, stream).ok());
        found.map(|found| (found.address, found.token))
    }
}

type ModelPool = Suballocator<ModelStream, ModelChunks>;

impl Allocator for ModelPool {
    fn new(world: &Rc<RefCell<World>>) -> Self {
        let pool = Self::with_stream_heaps(LIMIT, ModelChunks { held: Cell::new(0), world: world.clone() });
        pool.central.lock().heap.add_gap(ADDRESSES, None);
        pool
    }

    fn allocate(&self, request: Request, stream: &ModelStream, _: &mut SmallRng) -> Option<(usize, usize)> {
        self.allocate_by_any_path(request, stream)
    }

    fn free(&self, _: Range<usize>, token: usize, stream: &ModelStream) {
        Suballocator::free(self, token, stream);
    }

    fn between_allocations(&self, _: &ModelStream, _: &mut SmallRng) {
        self.release_idle_memory(Duration::ZERO, LIMIT / 2).unwrap();
    }

    fn trim(&self) -> usize {
        Suballocator::trim(self).unwrap();
        self.backing.held.get() + self.central.lock().claimed_bytes
    }

    fn is_locked(&self) -> bool {
        Suballocator::is_locked(self)
    }
}

/// A pool in which half the requests go through the latest reservation.
struct ModelReservations {
    pool: ModelPool,
    granted: RefCell<Vec<ReservationHeap<ModelStream>>>,
    /// The reservation of each live block that has one, by address.
    owners: RefCell<BTreeMap<usize, usize>>,
}

impl Allocator for ModelReservations {
    fn new(world: &Rc<RefCell<World>>) -> Self {
        Self { pool: Allocator::new(world), granted: RefCell::default(), owners: RefCell::default() }
    }

    fn allocate(
        &self,
        request: Request,
        stream: &ModelStream,
        random: &mut SmallRng,
    ) -> Option<(usize, usize)> {
        let granted = self.granted.borrow();
        let Some(reserved) = granted.last().filter(|_| random.random()) else {
            return self.pool.allocate_by_any_path(request, stream);
        };
        let found = reserved.allocate(&self.pool, request, stream).ok()?;
        self.owners.borrow_mut().insert(found.address, granted.len() - 1);
        Some((found.address, found.token))
    }

    fn free(&self, range: Range<usize>, token: usize, stream: &ModelStream) {
        match self.owners.borrow_mut().remove(&range.start) {
            Some(index) => self.granted.borrow()[index].free(&self.pool, token, range.len(), stream),
            None => self.pool.free(token, stream),
        }
    }

    fn between_allocations(&self, stream: &ModelStream, random: &mut SmallRng) {
        self.granted.borrow().last().inspect(|reserved| reserved.close(&self.pool));
        let size = random.random_range(0..LIMIT / 2).next_multiple_of(256);
        let reserved = ReservationHeap::in_one_piece(&self.pool, size, stream)
            .or_else(|_| ReservationHeap::as_credit(&self.pool, size));
        self.granted.borrow_mut().extend(reserved);
    }

    fn trim(&self) -> usize {
        self.granted.borrow().last().inspect(|reserved| reserved.close(&self.pool));
        Allocator::trim(&self.pool)
    }

    fn is_locked(&self) -> bool {
        self.pool.is_locked() || self.granted.borrow().iter().any(ReservationHeap::is_locked)
    }
}

/// An arena with the default policy.
type ModelArena = Suballocator<ModelStream, reservation::NoGrowth>;

impl Allocator for ModelArena {
    fn new(_: &Rc<RefCell<World>>) -> Self {
        let arena = Self::with_stream_heaps(LIMIT, reservation::NoGrowth);
        arena.central.lock().heap.add_span(ADDRESSES.start..ADDRESSES.start + LIMIT, None, Owner::NOBODY);
        arena
    }

    fn allocate(&self, request: Request, stream: &ModelStream, _: &mut SmallRng) -> Option<(usize, usize)> {
        self.allocate_by_any_path(request, stream)
    }

    fn free(&self, _: Range<usize>, token: usize, stream: &ModelStream) {
        Suballocator::free(self, token, stream);
    }

    fn trim(&self) -> usize {
        Suballocator::trim(self).unwrap();
        LIMIT - self.current_report().largest_free_bytes
    }

    fn is_locked(&self) -> bool {
        Suballocator::is_locked(self)
    }
}

impl Allocator for PlacementAllocator<ModelTimeline> {
    fn new(_: &Rc<RefCell<World>>) -> Self {
        let range = ADDRESSES.start..ADDRESSES.start + LIMIT;
        let placed = Self::new(BestFit::default(), &range, None);
        placed.start(range);
        placed
    }

    fn allocate(&self, request: Request, stream: &ModelStream, _: &mut SmallRng) -> Option<(usize, usize)> {
        PlacementAllocator::allocate(
            self,
            Layout::from_size_align(request.len, request.align).unwrap(),
            stream,
        )
        .unwrap()
    }

    fn free(&self, range: Range<usize>, token: usize, stream: &ModelStream) {
        PlacementAllocator::free(
            self,
            range.start,
            Layout::from_size_align(range.len(), 256).unwrap(),
            token,
            stream.timeline(),
        );
    }

    fn trim(&self) -> usize {
        LIMIT - self.current_report().largest_free_bytes
    }

    fn is_locked(&self) -> bool {
        PlacementAllocator::is_locked(self)
    }
}

/// Does one random run. Returns the faults that it found, and the source lines that made a stream wait.
#[expect(clippy::arc_with_non_send_sync, reason = "the allocator identifies a stream by its `Arc`")]
fn run<S: Allocator>(
    seed: u64,
    removed: Option<&'static Location<'static>>,
) -> (Vec<String>, BTreeSet<&'static Location<'static>>) {
    let world = Rc::new(RefCell::new(World {
        random: SmallRng::seed_from_u64(seed),
        history: std::array::from_fn(|_| vec![VectorClock::default()]),
        seen: VectorClock::default(),
        uses: Vec::new(),
        faults: Vec::new(),
        waits: BTreeSet::new(),
        removed,
        is_locked: Box::new(|| false),
    }));
    let streams: [_; STREAMS] =
        std::array::from_fn(|index| ModelStream(Arc::new(ModelTimeline { index, world: world.clone() })));
    let (allocator, mut random) = (Rc::new(S::new(&world)), SmallRng::seed_from_u64(!seed));
    let watched = Rc::downgrade(&allocator);
    world.borrow_mut().is_locked =
        Box::new(move || watched.upgrade().is_some_and(|allocator| allocator.is_locked()));
    // Each live block, with its token and the stream that used it last.
    let mut live: Vec<(Range<usize>, usize, &ModelStream)> = Vec::new();
    for _ in 0..1500 {
        let (stream, pick) =
            (&streams[random.random_range(0..STREAMS)], random.random_range(0..live.len().max(1)));
        match random.random_range(0..100) {
            0 => _ = allocator.trim(),
            1..4 => allocator.between_allocations(stream, &mut random),
            4..45 => {
                let len = (2_f64.powf(random.random_range(8.0..23.0)) as usize).next_multiple_of(256);
                let request = Request { len, align: if random.random_bool(0.1) { 8192 } else { 256 } };
                let Some((address, token)) = allocator.allocate(request, stream, &mut random) else {
                    continue;
                };
                let range = address..address + len;
                assert!(
                    address.is_multiple_of(request.align)
                        && live.iter().all(|(other, ..)| !overlap(other, &range))
                );
                // A block that is freed unused must still pass on what its last owner was waiting for.
                if random.random_bool(0.8) {
                    stream.write(&range);
                }
                live.push((range, token, stream));
            }
            _ if live.is_empty() => {}
            45..60 => {
                let (range, _, last) = &mut live[pick];
                stream.follow(&last.0, last.0.now());
                stream.write(range);
                *last = stream;
            }
            _ => {
                let (range, token, last) = live.swap_remove(pick);
                allocator.free(range, token, last);
            }
        }
    }
    live.into_iter().for_each(|(range, token, last)| allocator.free(range, token, last));
    assert_eq!(allocator.trim(), 0);
    let world = world.borrow();
    (world.faults.clone(), world.waits.clone())
}

/// Checks that the allocator has no races, that it waits on `count` source lines, and that skipping any one
/// of those waits causes a race.
fn check<S: Allocator>(count: usize) {
    let mut waits = BTreeSet::new();
    for seed in 0..40 {
        let (faults, lines) = run::<S>(seed, None);
        assert!(faults.is_empty(), "seed {seed}: {faults:?}");
        waits.extend(lines);
    }
    assert_eq!(waits.len(), count, "{waits:?}");
    for wait in waits {
        assert!(
            (0..40).any(|seed| !run::<S>(seed, Some(wait)).0.is_empty()),
            "the wait at {wait} was not missed"
        );
    }
}

#[test]
fn a_pool_reuses_nothing_before_its_last_use_and_needs_each_of_its_waits() {
    check::<ModelPool>(2);
}

#[test]
fn reservations_reuse_nothing_before_its_last_use_and_give_all_their_room_back() {
    check::<ModelReservations>(2);
}

#[test]
fn an_arena_reuses_nothing_before_its_last_use_and_needs_each_of_its_waits() {
    check::<ModelArena>(2);
}

#[test]
fn an_arena_with_another_policy_reuses_nothing_before_its_last_use_and_needs_its_wait() {
    check::<PlacementAllocator<ModelTimeline>>(1);
}

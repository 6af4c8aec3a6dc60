//! Admission control: `Pool::reserve`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use cuarrow_testing::assert_resource_conforms;

use crate::support::*;

device_tests![
    a_reservation_conforms_while_it_is_open_when_it_is_outgrown_and_after_it_has_ended,
    sixteen_workers_serve_every_request_on_a_pool_that_fits_seven,
    a_large_request_is_served_in_its_turn_while_small_ones_keep_arriving,
    a_request_above_the_limit_fails_at_once_and_one_that_waits_too_long_says_why,
    nobody_else_can_take_the_reserved_room,
    an_outgrown_reservation_takes_unreserved_room_or_fails_and_stays_whole,
    reserved_room_that_is_in_pieces_is_joined,
    a_request_that_no_piece_fits_leaves_the_reservation_its_pieces,
    a_pool_whose_room_is_in_pieces_still_grants_it,
    a_request_that_waits_for_one_piece_keeps_nothing_from_others_and_then_takes_several,
    the_timeout_holds_while_a_stream_is_busy_or_room_is_being_made,
    buffers_outlive_their_reservation_and_keep_only_their_own_bytes,
    small_results_that_outlive_their_reservations_share_a_chunk,
    a_reservation_is_ordered_after_the_last_users_of_its_memory,
    a_full_pool_asks_for_room_for_allocations_and_reservations,
];

/// No test waits this long unless it has failed.
const LONG_TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));
const NO_WAIT: Option<Duration> = Some(Duration::ZERO);

fn a_reservation_conforms_while_it_is_open_when_it_is_outgrown_and_after_it_has_ended(device: &Device) {
    let mut open = Vec::new();
    for (size, limit) in [(32 * MIB, 32 * MIB), (100 * KIB, 64 * MIB)] {
        assert_resource_conforms(|| {
            open.push(limited(device, limit).reserve(size, NO_WAIT).unwrap());
            Resource::clone(&open[open.len() - 1])
        });
    }
    assert_resource_conforms(|| Resource::clone(&limited(device, 64 * MIB).reserve(MIB, NO_WAIT).unwrap()));
}

fn sixteen_workers_serve_every_request_on_a_pool_that_fits_seven(device: &Device) {
    let (pool, next, most_at_once) = (limited(device, 256 * MIB), AtomicUsize::new(0), AtomicUsize::new(0));
    let work = |ctx: ExecContext| {
        let mut answers = Vec::new();
        while let request @ 0..32 = next.fetch_add(1, SeqCst) {
            let room = pool.reserve(36 * MIB, LONG_TIMEOUT).unwrap();
            let input = filled(request as u8, 12 * MIB, &ctx, &room);
            thread::sleep(Duration::from_millis(5));
            let scratch = input.copy(&ctx, &room).unwrap();
            let output = scratch.copy(&ctx, &room).unwrap();
            most_at_once.fetch_max(pool.report().live_bytes, SeqCst);
            drop((input, scratch));
            answers.push((request, output.slice(12 * MIB - KIB, KIB).unwrap().copy(&ctx, &room).unwrap()));
        }
        answers.iter().for_each(|(request, answer)| assert_holds(answer, *request as u8, &ctx));
        answers.len()
    };
    let served = thread::scope(|scope| {
        contexts::<16>(device).map(|ctx| scope.spawn(|| work(ctx))).map(|worker| worker.join().unwrap())
    });
    assert_eq!(served.iter().sum::<usize>(), 32);
    assert!((36 * MIB..=256 * MIB).contains(&most_at_once.load(SeqCst)));
    assert_eq!((pool.report().live_bytes, pool.report().set_aside_bytes), (0, 0));
}

fn a_large_request_is_served_in_its_turn_while_small_ones_keep_arriving(device: &Device) {
    let (pool, is_over, granted) = (limited(device, 256 * MIB), AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    let _room = pool.reserve(24 * MIB, LONG_TIMEOUT).unwrap();
                    granted.fetch_add(1, SeqCst);
                    thread::sleep(Duration::from_millis(3));
                }
            });
        }
        eventually("the small ones are running", || granted.load(SeqCst) > 32);
        let mut granted_before = None;
        let large = pool.reserve_while(192 * MIB, || {
            *granted_before.get_or_insert(granted.load(SeqCst)) + 200 > granted.load(SeqCst)
        });
        let overtaken = granted_before.map_or(0, |before| granted.load(SeqCst) - before);
        is_over.store(true, SeqCst);
        assert_eq!(large.unwrap().size(), 192 * MIB, "after {overtaken} others");
    });

    // With no threads to race: a request that would fit waits behind one that does not.
    let (first, (joined, has_joined)) = (pool.reserve(128 * MIB, NO_WAIT).unwrap(), mpsc::channel());
    thread::scope(|scope| {
        let large = scope.spawn(|| pool.reserve_while(192 * MIB, move || joined.send(()).is_ok()));
        has_joined.recv().unwrap();
        assert_fails(pool.reserve(MIB, NO_WAIT), ErrorKind::TimedOut, "1 earlier request is still waiting");
        drop(first);
        assert_eq!(large.join().unwrap().unwrap().size(), 192 * MIB);
    });
}

fn a_request_above_the_limit_fails_at_once_and_one_that_waits_too_long_says_why(device: &Device) {
    let pool = limited(device, 64 * MIB);
    for size in [64 * MIB + 1, usize::MAX] {
        assert_fails(pool.reserve(size, None), ErrorKind::OutOfMemory, "cannot be larger than the limit");
    }
    let held = pool.reserve(48 * MIB, None).unwrap();
    let late = pool.reserve(32 * MIB, Some(Duration::from_millis(20)));
    assert_fails(late, ErrorKind::TimedOut, "48 MiB more set aside for reservations");
    // The request that gave up has left the queue.
    let (rest, nothing) = (pool.reserve(16 * MIB, NO_WAIT).unwrap(), pool.reserve(0, NO_WAIT).unwrap());
    assert_eq!([held.size(), rest.size(), nothing.size()], [48 * MIB, 16 * MIB, 0]);
}

fn nobody_else_can_take_the_reserved_room(device: &Device) {
    let ([ctx, other], pool) = (contexts(device), limited(device, 64 * MIB));
    let room = pool.reserve(36 * MIB, None).unwrap();
    drop(untouched(36 * MIB, &ctx, &room).unwrap());
    let greedy: Vec<_> = std::iter::from_fn(|| untouched(256 * KIB, &other, &pool).ok()).collect();
    assert_eq!(greedy.len() * 256 * KIB, 28 * MIB);
    let blocks = [256, 30 * MIB - 256, 6 * MIB].map(|len| filled(1, len, &ctx, &room));
    assert_eq!((room.report().live_bytes, room.report().set_aside_bytes), (36 * MIB, 0));
    assert_eq!(pool.report().live_bytes, 64 * MIB);
    assert!(blocks.iter().all(|block| share::Lease::locate(block).is_some()));
}

fn an_outgrown_reservation_takes_unreserved_room_or_fails_and_stays_whole(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 64 * MIB));
    let (room, _other) = (pool.reserve(16 * MIB, None).unwrap(), pool.reserve(32 * MIB, None).unwrap());
    let blocks = [12 * MIB, 16 * MIB].map(|len| filled(1, len, &ctx, &room));
    let error = "asked for 8 MiB from a reservation of 16 MiB in Pool, which has 28 MiB in use";
    assert_fails(untouched(8 * MIB, &ctx, &room), ErrorKind::OutOfMemory, error);
    drop(blocks);
    let _unreserved = untouched(16 * MIB, &ctx, &pool).unwrap();
    assert_holds(&filled(2, 16 * MIB, &ctx, &room), 2, &ctx);
}

fn reserved_room_that_is_in_pieces_is_joined(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 64 * MIB));
    let room = pool.reserve(36 * MIB, None).unwrap();
    let _rest = untouched(28 * MIB, &ctx, &pool).unwrap();
    let [low, middle, high] = [1, 2, 3].map(|byte| filled(byte, 12 * MIB, &ctx, &room));
    drop((low, high));
    assert_holds(&filled(4, 24 * MIB, &ctx, &room), 4, &ctx);
    assert_holds(&middle, 2, &ctx);
    assert_eq!(room.report().set_aside_bytes, 24 * MIB);
    assert_fails(untouched(1, &ctx, &pool), ErrorKind::OutOfMemory, "24 MiB more set aside");
}

/// Fills `out` with blocks of `len`, and frees every other one.
fn fragment(len: usize, count: usize, ctx: &ExecContext, out: &Resource) -> Vec<BufferMut> {
    let blocks: Vec<_> = (0..count).map(|_| untouched(len, ctx, out).unwrap()).collect();
    blocks.into_iter().step_by(2).collect()
}

fn a_request_that_no_piece_fits_leaves_the_reservation_its_pieces(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 64 * MIB));
    let room = pool.reserve(32 * MIB, None).unwrap();
    let _outside = fragment(256 * KIB, 128, &ctx, &pool);
    let _inside = fragment(MIB, 32, &ctx, &room);
    assert_fails(untouched(8 * MIB, &ctx, &room), ErrorKind::OutOfMemory, "asked for 8 MiB");
    assert_fails(untouched(MIB, &ctx, &pool), ErrorKind::OutOfMemory, "asked for 1 MiB");
    let _rest = [(); 16].map(|()| untouched(MIB, &ctx, &room).unwrap());
    assert_eq!(room.report().live_bytes, 32 * MIB);
}

fn a_request_that_waits_for_one_piece_keeps_nothing_from_others_and_then_takes_several(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 64 * MIB));
    let (_open, _between) = (pool.reserve(2 * MIB, None).unwrap(), fragment(MIB, 62, &ctx, &pool));
    let (start, is_over) = (Instant::now(), AtomicBool::new(false));
    thread::scope(|scope| {
        // For its first second, the request waits for the room to be in one piece.
        scope.spawn(|| pool.reserve_while(31 * MIB, || !is_over.load(SeqCst)));
        while start.elapsed() < Duration::from_millis(300) {
            let outcome = untouched(MIB, &ctx, &pool);
            assert!(outcome.is_ok() || start.elapsed() >= Duration::from_secs(1), "{outcome:?}");
        }
        is_over.store(true, SeqCst);
    });
    let room = pool.reserve(31 * MIB, LONG_TIMEOUT).unwrap();
    assert_eq!((room.report().set_aside_bytes, room.report().largest_free_bytes), (31 * MIB, 0));
}

fn the_timeout_holds_while_a_stream_is_busy_or_room_is_being_made(device: &Device) {
    struct Endless;
    impl MakeRoom for Endless {
        fn make_room(&self, _: usize) -> Result<bool> {
            Ok(true)
        }
    }
    let ([ctx], pool) = (contexts(device), limited(device, 34 * MIB));
    let _open = pool.reserve(2 * MIB, None).unwrap();
    let _stall = Stall::new(ctx.stream()).unwrap();
    // The empty chunks could be joined, but only when the stream has finished.
    let _between = fragment(2 * MIB, 16, &ctx, &pool);
    assert_fails(pool.reserve(8 * MIB, NO_WAIT), ErrorKind::TimedOut, "8 MiB");
    assert_blocked(&ctx);
    let endless = Arc::new(Endless);
    pool.when_full(Arc::<Endless>::downgrade(&endless));
    assert_fails(pool.reserve(30 * MIB, NO_WAIT), ErrorKind::TimedOut, "30 MiB");
}

fn a_pool_whose_room_is_in_pieces_still_grants_it(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 16 * MIB));
    let _between = fragment(MIB, 16, &ctx, &pool);
    let room = pool.reserve(8 * MIB, NO_WAIT).unwrap();
    assert_fails(untouched(1, &ctx, &pool), ErrorKind::OutOfMemory, "8 MiB more set aside");
    let _used = [(); 8].map(|()| filled(1, MIB, &ctx, &room));
    assert_eq!(pool.report().live_bytes, 16 * MIB);
}

fn buffers_outlive_their_reservation_and_keep_only_their_own_bytes(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 64 * MIB));
    let room = pool.reserve(64 * MIB, None).unwrap();
    let result = filled(5, 2 * MIB, &ctx, &room);
    assert_eq!(result.resource(), Some(&*room));
    drop(room);
    drop(untouched(62 * MIB, &ctx, &pool).unwrap());
    let later = result.copy(&ctx, result.resource().unwrap()).unwrap();
    assert_eq!((pool.report().live_bytes, pool.report().live_count), (4 * MIB, 2));
    drop(result);
    assert_holds(&later, 5, &ctx);
    drop(later);
    assert_eq!(pool.reserve(64 * MIB, NO_WAIT).unwrap().size(), 64 * MIB);
}

fn small_results_that_outlive_their_reservations_share_a_chunk(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, GIB));
    let serve = |_| {
        let room = pool.reserve(256 * MIB, NO_WAIT).unwrap();
        let (_input, result) = (untouched(128 * MIB, &ctx, &room).unwrap(), filled(1, 80, &ctx, &room));
        assert_eq!((room.report().live_count, pool.report().live_bytes % MIB > 0), (2, true));
        result
    };
    let _while_idle: Vec<_> = (0..20).map(serve).collect();
    // A busy stream keeps each piece from the next request, until the pool has grown to its limit.
    let stall = Stall::new(ctx.stream()).unwrap();
    let _while_busy: Vec<_> = (0..20).map(serve).collect();
    drop(stall);
    ctx.synchronize().unwrap();
    assert_eq!(pool.report().live_bytes, 40 * 256);
    untouched(960 * MIB, &ctx, &pool.reserve(960 * MIB, NO_WAIT).unwrap()).unwrap();
}

fn a_reservation_is_ordered_after_the_last_users_of_its_memory(device: &Device) {
    let ([a, b], pool) = (contexts(device), limited(device, 4 * MIB));
    let first = pool.reserve(4 * MIB, None).unwrap();
    let (mut block, stall) = (untouched(4 * MIB, &a, &first).unwrap(), Stall::new(a.stream()).unwrap());
    block.fill(1, &a).unwrap();
    drop((block, first));
    let twos = filled(2, 4 * MIB, &b, &pool.reserve(4 * MIB, NO_WAIT).unwrap());
    assert_blocked(&b);
    drop(stall);
    assert_holds(&twos, 2, &a);
}

fn a_full_pool_asks_for_room_for_allocations_and_reservations(device: &Device) {
    struct Cache(Mutex<Vec<BufferMut>>);
    impl MakeRoom for Cache {
        fn make_room(&self, _: usize) -> Result<bool> {
            let evicted = self.0.lock().unwrap().pop();
            evicted.map(|_| true).ok_or_else(|| Error::new(ErrorKind::Io, "the cache is empty"))
        }
    }
    let ([ctx], pool) = (contexts(device), limited(device, 16 * MIB));
    let cache =
        Arc::new(Cache(Mutex::new((0..8).map(|_| untouched(2 * MIB, &ctx, &pool).unwrap()).collect())));
    pool.when_full(Arc::<Cache>::downgrade(&cache));
    let cached = || cache.0.lock().unwrap().len();
    assert_fails(untouched(17 * MIB, &ctx, &pool), ErrorKind::OutOfMemory, "limit 16 MiB");
    assert_eq!(cached(), 8);
    let _block = untouched(4 * MIB, &ctx, &pool).unwrap();
    assert_eq!(cached(), 6);
    let room = pool.reserve(4 * MIB, NO_WAIT).unwrap();
    assert_eq!(cached(), 4);
    let _outgrown = untouched(6 * MIB, &ctx, &room).unwrap();
    assert_eq!(cached(), 1);
    assert_fails(
        untouched(8 * MIB, &ctx, &pool),
        ErrorKind::OutOfMemory,
        "no room could be made: the cache is empty",
    );
}

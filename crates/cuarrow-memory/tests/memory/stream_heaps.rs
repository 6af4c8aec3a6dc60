//! A heap for each stream must not cost a pool or an arena its limit, its figures or its memory.

use std::sync::{Barrier, mpsc};
use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    blocks_freed_on_another_stream_for_ever_keep_the_memory_level,
    a_freeing_stream_that_is_never_idle_keeps_the_memory_level,
    a_thousand_short_lived_streams_keep_the_memory_level,
    one_live_block_on_each_stream_keeps_nothing_else_from_a_request,
    threads_that_stay_within_the_limit_are_never_refused,
    what_one_stream_has_freed_serves_another_before_the_pool_grows,
    blocks_that_do_not_divide_a_span_still_fill_a_small_pool,
    more_streams_than_heaps_all_allocate,
    the_buffers_of_many_streams_keep_their_resource_and_then_let_it_go,
];

/// A pool and an arena of this size.
fn pool_and_arena(device: &Device, size: usize) -> [Resource; 2] {
    [limited(device, size).into(), Arena::new(&limited(device, size), size).unwrap().into()]
}

fn blocks_freed_on_another_stream_for_ever_keep_the_memory_level(device: &Device) {
    let ([producer, consumer], pool) = (contexts(device), Pool::new(device).unwrap());
    let (send, receive) = mpsc::sync_channel::<BufferMut>(8);
    thread::scope(|scope| {
        scope.spawn(|| {
            for (step, mut block) in receive.into_iter().enumerate() {
                block.ptr_mut(consumer.stream()).unwrap();
                drop(block);
                if step % 16 == 0 {
                    consumer.synchronize().unwrap();
                }
            }
        });
        let mut random = SmallRng::seed_from_u64(1);
        for _ in 0..20_000 {
            send.send(untouched(random.random_range(1..512 * KIB), &producer, &pool).unwrap()).unwrap();
        }
        drop(send);
    });
    // 5 GiB have passed through, and never more than 13 MiB were live or unfinished.
    let report = pool.report();
    assert!(report.reserved_bytes <= 64 * MIB && report.live_count == 0, "{report:?}");
}

fn a_freeing_stream_that_is_never_idle_keeps_the_memory_level(device: &Device) {
    for len in [256 * KIB, 12 * MIB] {
        let ([producer, consumer], pool) = (contexts(device), Pool::new(device).unwrap());
        let mut stall = Stall::new(consumer.stream()).unwrap();
        for _ in 0..200 {
            for _ in 0..12 * MIB / len {
                let block = pool.allocate(layout(len), producer.stream()).unwrap();
                // SAFETY: it came from this pool, and was never used.
                unsafe { pool.deallocate(block, consumer.stream()) };
            }
            // The consumer finishes all that it has so far, and is already held up by something new.
            let so_far = consumer.stream().record().unwrap();
            stall = Stall::new(consumer.stream()).unwrap();
            so_far.synchronize().unwrap();
        }
        drop(stall);
        assert!(pool.report().reserved_bytes <= 96 * MIB, "blocks of {len}: {:?}", pool.report());
    }
}

fn a_thousand_short_lived_streams_keep_the_memory_level(device: &Device) {
    let pool = Pool::new(device).unwrap();
    let mut kept = Vec::new();
    for _ in 0..1000 {
        let ctx = ExecContext::new(device).unwrap();
        drop([100, 300 * KIB, 3 * MIB].map(|len| untouched(len, &ctx, &pool).unwrap()));
        kept.push(pool.allocate(layout(256), ctx.stream()).unwrap());
        ctx.synchronize().unwrap();
    }
    let report = pool.report();
    assert!(report.reserved_bytes <= 64 * MIB && report.live_count == 1000, "{report:?}");
    let stream = Stream::new(device).unwrap();
    // SAFETY: they came from this pool, their streams have finished, and they were never used.
    kept.into_iter().for_each(|block| unsafe { pool.deallocate(block, &stream) });
    pool.trim().unwrap();
    assert_eq!((pool.report().reserved_bytes, pool.report().live_bytes), (0, 0));
}

fn one_live_block_on_each_stream_keeps_nothing_else_from_a_request(device: &Device) {
    for out in pool_and_arena(device, 16 * MIB) {
        let streams = contexts::<8>(device);
        let pins = streams.each_ref().map(|ctx| filled(1, 256, ctx, &out));
        assert_eq!(out.report().unwrap().live_bytes, 8 * 256);
        let rest: Vec<_> = std::iter::from_fn(|| untouched(64 * KIB, &streams[0], &out).ok()).collect();
        assert!(rest.len() >= 256 - 8, "only {} blocks of 64 KiB fit in {out:?}", rest.len());
        pins.iter().for_each(|pin| assert_holds(pin, 1, &streams[0]));
    }
}

fn threads_that_stay_within_the_limit_are_never_refused(device: &Device) {
    for out in pool_and_arena(device, 8 * MIB) {
        let start = Barrier::new(8);
        // Together they use up to all of it, and there are spans for only four of them.
        let churn = |ctx: ExecContext| {
            start.wait();
            for _ in 0..300 {
                drop([(); 16].map(|()| untouched(64 * KIB, &ctx, &out).unwrap()));
            }
        };
        thread::scope(|scope| contexts::<8>(device).map(|ctx| drop(scope.spawn(|| churn(ctx)))));
        assert_eq!(out.report().unwrap().live_count, 0);
    }
}

fn what_one_stream_has_freed_serves_another_before_the_pool_grows(device: &Device) {
    let pool = Pool::new(device).unwrap();
    let held = contexts::<4>(device).each_ref().map(|ctx| {
        drop((0..1000).map(|_| untouched(256 * KIB, ctx, &pool).unwrap()).collect::<Vec<_>>());
        ctx.synchronize().unwrap();
        pool.report().reserved_bytes
    });
    assert!(held.iter().all(|&bytes| bytes <= 288 * MIB), "{held:?}");
}

fn blocks_that_do_not_divide_a_span_still_fill_a_small_pool(device: &Device) {
    let [ctx] = contexts(device);
    for size in [8 * MIB, 64 * MIB] {
        for out in pool_and_arena(device, size) {
            let blocks: Vec<_> = std::iter::from_fn(|| untouched(800_000, &ctx, &out).ok()).collect();
            assert_eq!(blocks.len(), size / 800_000, "{out:?}");
        }
    }
}

fn more_streams_than_heaps_all_allocate(device: &Device) {
    for out in pool_and_arena(device, 32 * MIB) {
        let streams: Vec<_> = (0..300).map(|_| ExecContext::new(device).unwrap()).collect();
        let blocks: Vec<_> =
            (0..).zip(&streams).map(|(index, ctx)| filled(index as u8, KIB, ctx, &out)).collect();
        assert_eq!(out.report().unwrap().live_bytes, 300 * KIB);
        (0..).zip(&blocks).for_each(|(index, block)| assert_holds(block, index as u8, &streams[0]));
    }
}

fn the_buffers_of_many_streams_keep_their_resource_and_then_let_it_go(device: &Device) {
    let (streams, pool) = (contexts::<3>(device), Pool::new(device).unwrap());
    let arena = Arena::new(&pool, 8 * MIB).unwrap();
    let mut buffers: Vec<_> = streams.iter().map(|ctx| filled(1, KIB, ctx, &arena)).collect();
    assert!(buffers.iter().all(|buffer| buffer.resource() == Some(&*arena)));
    drop(arena);
    buffers.push(filled(2, KIB, &streams[2], buffers[0].resource().unwrap()));
    while let Some(_last) = buffers.pop() {
        assert_eq!(pool.report().live_bytes, 8 * MIB);
    }
    assert_eq!(pool.report().live_bytes, 0);
}

//! A pool gives idle memory back by itself.

use std::time::{Duration, Instant};

use crate::support::*;

device_tests![
    by_default_chunks_go_back_after_two_seconds_down_to_the_initial_size,
    a_chunk_stays_while_it_is_live_or_a_stream_may_use_it,
    a_stream_that_goes_on_working_does_not_keep_the_rest,
    memory_that_is_used_again_and_again_stays,
    a_pool_with_no_virtual_memory_gives_back_too,
];

fn with_no_idle_time(builder: PoolBuilder) -> Pool {
    builder.idle_time(Some(Duration::ZERO)).build().unwrap()
}

/// Returns once the background thread has looked at every pool a few times.
fn let_idle_memory_go(ctx: &ExecContext) {
    let probe = with_no_idle_time(Pool::builder(ctx.device()));
    for _ in 0..3 {
        drop(untouched(MIB, ctx, &probe));
        eventually("the probe pool is empty", || probe.report().reserved_bytes == 0);
    }
}

fn by_default_chunks_go_back_after_two_seconds_down_to_the_initial_size(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::builder(device).initial_size(64 * MIB).build().unwrap());
    let keeper = Pool::builder(device).idle_time(None).build().unwrap();
    let blocks =
        [(KIB, &pool), (200 * MIB, &pool), (MIB, &keeper)].map(|(len, out)| untouched(len, &ctx, out));
    let start = Instant::now();
    drop(blocks);
    eventually("the pool has shrunk", || pool.report().reserved_bytes <= 64 * MIB);
    assert!(start.elapsed() >= Duration::from_secs(2));
    let_idle_memory_go(&ctx);
    assert_eq!([pool.report().reserved_bytes, keeper.report().reserved_bytes], [64 * MIB, 32 * MIB]);
    assert_holds(&filled(3, 200 * MIB, &ctx, &pool), 3, &ctx);
}

fn a_chunk_stays_while_it_is_live_or_a_stream_may_use_it(device: &Device) {
    let ([ctx, other], pool) = (contexts(device), with_no_idle_time(Pool::builder(device)));
    let (live, source) = (filled(1, 32 * MIB, &ctx, &pool), filled(2, 32 * MIB, &ctx, &pool));
    let mut copy = untouched(32 * MIB, &ctx, ctx.temp()).unwrap();
    let stall = Stall::new(ctx.stream()).unwrap();
    copy.copy_from(0, &source, &ctx).unwrap();
    drop(source);
    let_idle_memory_go(&other);
    assert_eq!(pool.report().reserved_bytes, 64 * MIB);
    drop(stall);
    eventually("the freed chunk has gone", || pool.report().reserved_bytes == 32 * MIB);
    assert_holds(&copy.freeze(), 2, &ctx);
    assert_holds(&live, 1, &ctx);
}

fn a_stream_that_goes_on_working_does_not_keep_the_rest(device: &Device) {
    let ([ctx], pool) = (contexts(device), with_no_idle_time(Pool::builder(device)));
    let mut blocks: Vec<_> = (0..1000).map(|_| untouched(512 * KIB, &ctx, &pool).unwrap()).collect();
    blocks.truncate(1);
    eventually("the pool has shrunk", || {
        drop(filled(1, KIB, &ctx, &pool));
        pool.report().reserved_bytes <= 64 * MIB
    });
}

fn memory_that_is_used_again_and_again_stays(device: &Device) {
    let ([ctx, other], pool) = (contexts(device), Pool::new(device).unwrap());
    let marker = filled(7, 40 * MIB, &ctx, &pool).address();
    // This one is left alone, and so shows when the other would have lost its chunks.
    let probe = Pool::new(device).unwrap();
    drop(untouched(MIB, &other, &probe));
    eventually("the probe pool is empty", || {
        drop(untouched(40 * MIB, &ctx, &pool));
        probe.report().reserved_bytes == 0
    });
    assert_eq!(pool.report().reserved_bytes, 64 * MIB);
    assert_eq!(filled(8, 40 * MIB, &ctx, &pool).address(), marker);
}

fn a_pool_with_no_virtual_memory_gives_back_too(device: &Device) {
    let ([ctx], pool) = (contexts(device), with_no_idle_time(Pool::builder(device).without_virtual_memory()));
    let (kept, freed) = (filled(1, KIB, &ctx, &pool), filled(2, 40 * MIB, &ctx, &pool));
    drop(freed);
    eventually("the large segment has gone", || pool.report().reserved_bytes == 32 * MIB);
    assert_holds(&kept, 1, &ctx);
}

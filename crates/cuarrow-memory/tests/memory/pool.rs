//! How a pool grows, reuses memory, keeps its limit and shrinks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use crate::support::*;

device_tests![
    with_no_virtual_memory_a_pool_keeps_its_limit_and_reuses_its_room,
    a_pools_memory_can_be_registered_for_rdma_where_the_gpu_allows: cuda,
    it_grows_by_chunks_that_allocations_span_and_trim_returns,
    the_limit_is_whole_chunks_and_is_never_passed,
    running_out_says_what_was_asked_and_what_is_held,
    an_unused_chunk_is_grown_into_a_request_of_the_whole_limit,
    cached_memory_does_not_block_a_larger_request,
    empty_chunks_between_live_ones_are_moved_to_where_they_are_needed,
    idle_threads_keep_nothing_from_a_request_for_most_of_the_limit,
    many_holes_leave_room_for_a_block_that_fits_none_of_them,
    a_thousand_pools_fit_in_one_process,
    a_failed_request_does_not_lose_the_order_of_a_pending_free,
    a_stream_grows_the_pool_before_it_waits_for_another,
    a_warm_pool_makes_no_driver_call,
    threads_never_get_overlapping_blocks,
    streams_that_come_and_go_do_not_grow_the_pool,
    dropping_a_pool_waits_for_no_stream_and_unmaps_under_none,
    growing_and_trimming_wait_for_no_unrelated_stream,
    options_are_applied_and_checked,
];

fn it_grows_by_chunks_that_allocations_span_and_trim_returns(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let empty = pool.report();
    assert_eq!((empty.reserved_bytes, empty.live_bytes), (0, 0));
    let (first, second) = (filled(1, 20 * MIB, &ctx, &pool), filled(2, 50 * MIB, &ctx, &pool));
    let report = pool.report();
    assert_eq!((report.reserved_bytes, report.live_bytes, report.live_count), (96 * MIB, 70 * MIB, 2));
    assert_eq!(report.largest_free_bytes, 26 * MIB);
    assert_holds(&second, 2, &ctx);
    drop(second);
    assert_eq!((pool.trim().unwrap(), pool.report().reserved_bytes), (64 * MIB, 32 * MIB));
    assert_holds(&first, 1, &ctx);
    drop(first);
    assert_eq!((pool.trim().unwrap(), pool.report()), (32 * MIB, empty));
}

fn the_limit_is_whole_chunks_and_is_never_passed(device: &Device) {
    let [ctx] = contexts(device);
    for (asked, usable) in
        [(4 * KIB, 4 * KIB), (5 * MIB, 4 * MIB), (100 * MIB, 100 * MIB), (200 * MIB, 192 * MIB)]
    {
        let pool = limited(device, asked);
        let _all = untouched(usable, &ctx, &pool).unwrap();
        assert_eq!((pool.limit(), pool.report().reserved_bytes), (usable, usable.max(2 * MIB)));
        assert_fails(untouched(1, &ctx, &pool), ErrorKind::OutOfMemory, "asked for 1 B");
    }
}

fn running_out_says_what_was_asked_and_what_is_held(device: &Device) {
    let ([ctx], pool) =
        (contexts(device), Pool::builder(device).limit(128 * MIB).name("scratch").build().unwrap());
    let _held = [60, 40].map(|size| untouched(size * MIB, &ctx, &pool).unwrap());
    let error = untouched(30 * MIB, &ctx, &pool).unwrap_err();
    let expected = "asked for 30 MiB from Pool \"scratch\" (limit 128 MiB, 100 MiB live in 2 buffers, \
                    0 B leased to other processes, largest free block 28 MiB)";
    assert_eq!(error.to_string(), format!("out of memory on {device}: {expected}"));
    let (figures, report) = (error.out_of_memory().unwrap(), pool.report());
    assert_eq!((figures.requested_bytes, figures.report), (30 * MIB, report));
    assert_eq!(report.limit_bytes, Some(128 * MIB));
    assert_eq!([report.live_bytes, report.leased_bytes, report.largest_free_bytes], [100 * MIB, 0, 28 * MIB]);
}

fn an_unused_chunk_is_grown_into_a_request_of_the_whole_limit(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 128 * MIB));
    let first = filled(1, 40, &ctx, &pool).address();
    assert_eq!(pool.report().reserved_bytes, 32 * MIB);
    assert_eq!(filled(2, 128 * MIB, &ctx, &pool).address(), first);
}

fn cached_memory_does_not_block_a_larger_request(device: &Device) {
    let ([a, b], pool) = (contexts(device), limited(device, 256 * MIB));
    drop(untouched(128 * MIB, &a, &pool).unwrap());
    drop(untouched(192 * MIB, &a, &pool).unwrap());
    drop(untouched(256 * MIB, &b, &pool).unwrap());
}

fn empty_chunks_between_live_ones_are_moved_to_where_they_are_needed(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 32 * MIB));
    let mut blocks: Vec<_> = (0..16).map(|index| (index, filled(index, 2 * MIB, &ctx, &pool))).collect();
    blocks.retain(|(index, _)| index % 2 == 0);
    assert_holds(&filled(99, 16 * MIB, &ctx, &pool), 99, &ctx);
    assert_eq!(pool.report().reserved_bytes, 32 * MIB);
    blocks.iter().for_each(|(index, block)| assert_holds(block, *index, &ctx));
}

fn idle_threads_keep_nothing_from_a_request_for_most_of_the_limit(device: &Device) {
    let (idle, [ctx], pool) = (contexts::<16>(device), contexts(device), limited(device, 256 * MIB));
    thread::scope(|scope| {
        for ctx in &idle {
            scope.spawn(|| drop([100, 70 * KIB, 3 * MIB, 5 * MIB].map(|len| filled(1, len, ctx, &pool))));
        }
    });
    untouched(256 * MIB / 10 * 9, &ctx, &pool).unwrap();
}

/// That this takes the same time however many holes there are is for `benches/allocation.rs` to show.
fn many_holes_leave_room_for_a_block_that_fits_none_of_them(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 128 * MIB));
    let blocks: Vec<_> = (0..100_000).map(|_| untouched(KIB, &ctx, &pool).unwrap()).collect();
    let _between: Vec<_> = blocks.into_iter().step_by(2).collect();
    let (before, calls) = (pool.report(), diagnostics::queue_calls());
    (0..1000).for_each(|_| drop(untouched(2 * KIB, &ctx, &pool).unwrap()));
    assert_eq!((pool.report(), diagnostics::queue_calls()), (before, calls));
}

fn a_thousand_pools_fit_in_one_process(device: &Device) {
    let [ctx] = contexts(device);
    let pools: Vec<_> = (0..1000).map(|_| Pool::new(device).unwrap()).collect();
    for pool in &pools {
        drop(untouched(1, &ctx, pool).unwrap());
        pool.trim().unwrap();
    }
}

fn a_failed_request_does_not_lose_the_order_of_a_pending_free(device: &Device) {
    let ([a, b, c], pool) = (contexts(device), limited(device, 4 * MIB));
    let [_low, mut block, _high, spare] = [MIB; 4].map(|len| untouched(len, &a, &pool).unwrap());
    let stall = Stall::new(a.stream()).unwrap();
    block.fill(1, &a).unwrap();
    drop((spare, block));
    // Within the limit, so B takes over both blocks before it finds that they do not adjoin.
    assert_fails(untouched(2 * MIB, &b, &pool), ErrorKind::OutOfMemory, "largest free block 1 MiB");
    let twos = [(); 2].map(|()| filled(2, MIB, &c, &pool));
    assert_blocked(&c);
    drop(stall);
    a.synchronize().unwrap();
    twos.iter().for_each(|twos| assert_holds(twos, 2, &c));
}

fn a_stream_grows_the_pool_before_it_waits_for_another(device: &Device) {
    let ([a, b], pool) = (contexts(device), limited(device, 128 * MIB));
    let block = untouched(32 * MIB, &a, &pool).unwrap();
    let _stall = Stall::new(a.stream()).unwrap();
    drop(block);
    drop(filled(2, MIB, &b, &pool));
    b.synchronize().unwrap();
    assert_blocked(&a);
    assert_eq!(pool.report().reserved_bytes, 64 * MIB);
}

fn a_warm_pool_makes_no_driver_call(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    drop(filled(1, 4 * KIB, &ctx, &pool));
    let (calls, reserved) = (diagnostics::queue_calls(), pool.report().reserved_bytes);
    for _ in 0..10_000 {
        let mut buffer = untouched(4 * KIB, &ctx, &pool).unwrap();
        buffer.ptr_mut(ctx.stream()).unwrap();
        buffer.freeze().ptr(ctx.stream()).unwrap();
    }
    assert_eq!((diagnostics::queue_calls(), pool.report().reserved_bytes), (calls, reserved));
    drop(filled(1, 4 * KIB, &ctx, &pool));
    assert_eq!(diagnostics::queue_calls(), calls + 1);
}

fn threads_never_get_overlapping_blocks(device: &Device) {
    let (pool, live) = (limited(device, 2 * MIB), Mutex::new(BTreeMap::new()));
    let churn = |ctx: ExecContext| {
        for _ in 0..10_000 {
            let block = untouched(64 * KIB, &ctx, &pool).unwrap().freeze();
            let start = block.address();
            let mut blocks = live.lock().unwrap();
            assert!(blocks.range(start - 64 * KIB + 1..start + 64 * KIB).next().is_none());
            blocks.insert(start, ());
            drop(blocks);
            live.lock().unwrap().remove(&start);
        }
    };
    thread::scope(|scope| contexts::<8>(device).map(|ctx| drop(scope.spawn(|| churn(ctx)))));
    assert_eq!((pool.report().live_bytes, pool.report().live_count), (0, 0));
}

fn streams_that_come_and_go_do_not_grow_the_pool(device: &Device) {
    let ([home], pool) = (contexts(device), Pool::new(device).unwrap());
    let shared = filled(1, KIB, &home, &pool);
    for _ in 0..300 {
        let ctx = ExecContext::new(device).unwrap();
        drop((shared.copy(&ctx, &pool).unwrap(), untouched(3 * MIB, &ctx, &pool).unwrap()));
        ctx.synchronize().unwrap();
    }
    assert!(pool.report().reserved_bytes <= 64 * MIB, "{:?}", pool.report());
}

fn dropping_a_pool_waits_for_no_stream_and_unmaps_under_none(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let (source, mut copy) = (filled(8, MIB, &ctx, &pool), untouched(MIB, &ctx, ctx.temp()).unwrap());
    let stall = Stall::new(ctx.stream()).unwrap();
    copy.copy_from(0, &source, &ctx).unwrap();
    drop((source, pool));
    assert_blocked(&ctx);
    drop(stall);
    assert_holds(&copy.freeze(), 8, &ctx);
}

fn growing_and_trimming_wait_for_no_unrelated_stream(device: &Device) {
    let ([ctx, unrelated], pool) = (contexts(device), Pool::new(device).unwrap());
    let _stall = Stall::new(unrelated.stream()).unwrap();
    drop(filled(1, 40 * MIB, &ctx, &pool));
    assert_eq!(pool.trim().unwrap(), 64 * MIB);
    assert_blocked(&unrelated);
}

fn options_are_applied_and_checked(device: &Device) {
    let pool = Pool::builder(device).initial_size(40 * MIB).limit_share(0.25).build().unwrap();
    assert_eq!((pool.report().reserved_bytes, pool.report().largest_free_bytes), (64 * MIB, 64 * MIB));
    assert_eq!(pool.limit(), device.total_memory() / 4 / (32 * MIB) * (32 * MIB));
    for share in [0.0, -1.0, 1.5, f64::NAN] {
        assert_fails(Pool::builder(device).limit_share(share).build(), ErrorKind::InvalidArgument, "share");
    }
    assert_fails(
        Pool::builder(device).limit(MIB).initial_size(GIB).build(),
        ErrorKind::InvalidArgument,
        "above its limit",
    );
}

fn with_no_virtual_memory_a_pool_keeps_its_limit_and_reuses_its_room(device: &Device) {
    let builder = Pool::builder(device).without_virtual_memory().limit(16 * MIB).initial_size(4 * MIB);
    let ([ctx], pool) = (contexts(device), builder.build().unwrap());
    assert_eq!(pool.report().reserved_bytes, 4 * MIB);
    let small: Vec<_> = (0..16).map(|byte| filled(byte, MIB, &ctx, &pool)).collect();
    assert_fails(untouched(1, &ctx, &pool), ErrorKind::OutOfMemory, "limit 16 MiB");
    small.iter().zip(0..).for_each(|(buffer, byte)| assert_holds(buffer, byte, &ctx));
    assert!(cuarrow_memory::share::Lease::locate(&small[0]).is_none());
    drop(small);
    // No segment is this large, so the pool has to give the others back.
    assert_holds(&filled(9, 16 * MIB, &ctx, &pool), 9, &ctx);
    assert_eq!((pool.trim().unwrap(), pool.report().reserved_bytes), (16 * MIB, 0));
}

fn a_pools_memory_can_be_registered_for_rdma_where_the_gpu_allows(device: &Device) {
    use cudarc::driver::sys::{self, CUdevice_attribute, CUpointer_attribute};
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let (buffer, mut is_allowed, mut is_capable) = (filled(1, MIB, &ctx, &pool), 0, 0_i32);
    let allowed = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    let capable = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    // SAFETY: the pointers are to locals, each large enough for its attribute.
    cuda::with_primary_context(device, || unsafe {
        sys::cuDeviceGetAttribute(&mut is_allowed, allowed, 0).result().unwrap();
        sys::cuPointerGetAttribute((&raw mut is_capable).cast(), capable, buffer.address() as u64)
            .result()
            .unwrap();
    })
    .unwrap();
    assert_eq!(is_capable, is_allowed);
}

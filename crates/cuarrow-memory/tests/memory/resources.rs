//! What is particular to each resource. What they have in common is in `conformance`.

use std::sync::Arc;

use cudarc::driver::sys;

use crate::support::*;

device_tests![
    each_resource_says_what_kind_of_memory_it_has,
    the_cpu_touches_memory_only_after_its_pending_work,
    the_cpu_cannot_borrow_the_gpus_memory: cuda,
    managed_memory_is_prefetched_where_it_is_asked_for: cuda,
    direct_memory_is_freed_when_its_stream_has_finished,
    a_driver_pool_keeps_its_memory_until_trimmed: cuda,
    the_devices_default_pool_can_be_borrowed: cuda,
    fixed_size_blocks_are_whole_and_come_in_groups,
    requests_are_routed_by_size,
];

fn each_resource_says_what_kind_of_memory_it_has(device: &Device) {
    let [ctx] = contexts(device);
    let resources: [(Resource, _); 4] = [
        (Direct::new(device).into(), MemoryKind::Device),
        (DriverPool::new(device).unwrap().into(), MemoryKind::Device),
        (Arena::new(&Managed::new(device), MIB).unwrap().into(), MemoryKind::Managed),
        (Statistics::new(&PinnedPool::new(device)).into(), MemoryKind::Pinned),
    ];
    for (out, kind) in resources {
        let buffer = filled(1, KIB, &ctx, &out);
        assert_eq!(buffer.kind(), if device.cuda_ordinal().is_some() { kind } else { MemoryKind::Host });
        let error = untouched(1 << 50, &ctx, &out).unwrap_err();
        let OutOfMemory { requested_bytes, report, .. } = *error.out_of_memory().unwrap();
        assert_eq!((requested_bytes, report.live_bytes, report.live_count), (1 << 50, KIB, 1), "{error}");
    }
}

fn the_cpu_touches_memory_only_after_its_pending_work(device: &Device) {
    let [a, b] = contexts(device);
    let arena = Arena::new(&Managed::new(device), KIB).unwrap();
    for out in [Resource::from(Arena::new(&PinnedPool::new(device), KIB).unwrap()), arena.into()] {
        let briefly = |stream| {
            let stall = Stall::new(stream).unwrap();
            std::thread::spawn(|| (std::thread::sleep(std::time::Duration::from_millis(40)), drop(stall)));
        };
        // The earlier owner's write is still pending when the CPU asks for the memory.
        briefly(a.stream());
        drop(filled(1, KIB, &a, &out));
        let mut buffer = untouched(KIB, &b, &out).unwrap();
        buffer.as_host_slice_mut().unwrap().fill(2);
        a.synchronize().unwrap();
        assert_holds(&buffer.freeze(), 2, &a);

        briefly(a.stream());
        let threes = filled(3, KIB, &a, &out).slice(5, 3).unwrap();
        assert_eq!(threes.as_host_slice().unwrap(), [3; 3]);
    }
}

fn the_cpu_cannot_borrow_the_gpus_memory(device: &Device) {
    let [ctx] = contexts(device);
    let mut buffer = BufferMut::zeroed(1, &ctx, ctx.temp()).unwrap();
    assert_fails(buffer.as_host_slice_mut(), ErrorKind::Unsupported, "use to_host");
    assert_fails(buffer.freeze().as_host_slice(), ErrorKind::Unsupported, "use to_host");
}

/// Makes the primary context current, as a library that calls the driver itself would.
fn with_driver<T: Send>(calls: impl FnOnce() -> T + Send) -> T {
    let work = || {
        cudarc::driver::CudaContext::new(0).unwrap().bind_to_thread().unwrap();
        calls()
    };
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn managed_memory_is_prefetched_where_it_is_asked_for(device: &Device) {
    let [ctx] = contexts(device);
    let location = |buffer: &Buffer| {
        let (attribute, mut location) =
            (sys::CUmem_range_attribute::CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, 99);
        ctx.synchronize().unwrap();
        // SAFETY: the range is managed memory, and this attribute is one `int`.
        with_driver(|| unsafe {
            sys::cuMemRangeGetAttribute(
                (&raw mut location).cast(),
                4,
                attribute,
                buffer.address() as u64,
                buffer.len(),
            )
        })
        .result()
        .unwrap();
        location
    };
    // The driver's numbers for the host, and for nowhere.
    let (host, nowhere) = (-1_i32, -2);
    assert_eq!(location(&filled(1, 4 * MIB, &ctx, &Managed::prefetching(device))), 0);
    let buffer = filled(1, 4 * MIB, &ctx, &Managed::new(device));
    assert_eq!(location(&buffer), nowhere);
    buffer.prefetch(&Device::host(), &ctx).unwrap();
    assert_eq!(location(&buffer), host);
    buffer.prefetch(device, &ctx).unwrap();
    assert_eq!(location(&buffer), 0);
    filled(1, KIB, &ctx, ctx.temp()).prefetch(&Device::host(), &ctx).unwrap();
}

fn direct_memory_is_freed_when_its_stream_has_finished(device: &Device) {
    let ([ctx], out) = (contexts(device), Direct::new(device));
    let (buffer, stall) = (filled(1, MIB, &ctx, &out), Stall::new(ctx.stream()).unwrap());
    drop(buffer);
    // A request that no free could help does not wait for this one.
    assert_fails(untouched(device.total_memory() + 1, &ctx, &out), ErrorKind::OutOfMemory, "from Direct");
    assert_blocked(&ctx);
    assert_eq!((out.report().live_bytes, out.report().reserved_bytes), (0, MIB));
    drop(stall);
    eventually("it is freed", || out.report().reserved_bytes == 0);
}

fn a_driver_pool_keeps_its_memory_until_trimmed(device: &Device) {
    let ([ctx], pool) = (contexts(device), DriverPool::new(device).unwrap());
    drop(filled(1, 40 * MIB, &ctx, &pool));
    ctx.synchronize().unwrap();
    assert!(pool.report().reserved_bytes >= 40 * MIB);
    assert!(pool.trim().unwrap() >= 40 * MIB);
    assert_eq!(pool.report().reserved_bytes, 0);
}

fn the_devices_default_pool_can_be_borrowed(device: &Device) {
    let ([ctx], owner, mut raw) = (contexts(device), Arc::new(()), std::ptr::null_mut());
    // SAFETY: the default pool lasts as long as the device.
    let borrow =
        |raw: sys::CUmemoryPool, device| unsafe { DriverPool::from_raw(device, raw.cast(), owner.clone()) };
    // SAFETY: the driver has been started, and the pointer is to a local.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut raw, 0) }.result().unwrap();
    for _ in 0..2 {
        let pool = borrow(raw, device).unwrap();
        let buffer = filled(4, MIB, &ctx, &pool);
        assert!(pool.report().reserved_bytes >= MIB);
        drop(pool);
        assert_holds(&buffer, 4, &ctx);
        assert_eq!(Arc::strong_count(&owner), 2);
    }
    assert_fails(borrow(raw, &Device::host()), ErrorKind::Unsupported, "host");
    assert_eq!(Arc::strong_count(&owner), 1);
}

fn fixed_size_blocks_are_whole_and_come_in_groups(device: &Device) {
    let [ctx] = contexts(device);
    let upstream = Statistics::new(ctx.temp());
    let out = FixedSize::new(&Limit::new(&upstream, 9 * KIB), 1000, 4).unwrap();
    let blocks: Vec<_> = (1..=9).map(|len| filled(len, len.into(), &ctx, &out)).collect();
    assert_eq!(blocks[1].address() - blocks[0].address(), KIB);
    // Two groups, and then the one block that the limit leaves room for.
    assert_eq!((upstream.usage().current_bytes, upstream.usage().current_count), (9 * KIB, 3));
    assert_fails(untouched(1, &ctx, &out), ErrorKind::OutOfMemory, "from Limit (limit 9 KiB");
    drop(blocks);
    assert_fails(untouched(KIB + 1, &ctx, &out), ErrorKind::InvalidArgument, "larger than a block");
    assert_eq!((out.trim().unwrap(), upstream.usage().current_bytes), (9 * KIB, 0));
    for (size, count) in [(0, 1), (1, 0), (usize::MAX, 1), (MIB, usize::MAX)] {
        assert_fails(FixedSize::new(&upstream, size, count), ErrorKind::InvalidArgument, "blocks of");
    }
}

fn requests_are_routed_by_size(device: &Device) {
    let [ctx] = contexts(device);
    let [small, medium, large] = [(); 3].map(|()| Statistics::new(ctx.temp()));
    let out = BySize::new(&[(1000, &medium), (10, &small)], &large).unwrap();
    drop([1, 10, 11, 1000, 1001].map(|len| untouched(len, &ctx, &out).unwrap()));
    let usage =
        [&small, &medium, &large].map(|route| (route.usage().total_bytes, route.usage().current_bytes));
    assert_eq!(out.report(), large.report());
    assert_eq!(usage, [(11, 0), (1011, 0), (1001, 0)]);
    assert_fails(
        BySize::new(&[(10, &small), (10, &medium)], &large),
        ErrorKind::InvalidArgument,
        "two routes for 10 B",
    );
    if device.cuda_ordinal().is_some() {
        assert_fails(
            BySize::new(&[(10, ctx.staging())], &large),
            ErrorKind::InvalidArgument,
            "kinds of memory",
        );
        assert_fails(
            BySize::new(&[(10, &Direct::new(&Device::host()))], &large),
            ErrorKind::DeviceMismatch,
            "host",
        );
    }
}

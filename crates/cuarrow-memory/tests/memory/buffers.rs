//! Buffers: transfers, slices, and the ordering of the streams that use them.

use std::sync::Arc;
use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    bytes_come_back_from_the_device_at_every_size,
    many_buffers_cross_in_one_transfer,
    slices_of_one_buffer_come_down_in_any_arrangement,
    ranges_outside_a_buffer_are_errors,
    empty_buffers_never_reach_a_resource,
    zeroed_memory_is_zero_when_it_is_reused,
    a_reader_waits_for_the_writer,
    a_writer_waits_for_earlier_readers_and_writers,
    memory_is_not_reused_while_another_stream_reads_it,
    a_buffer_keeps_its_adaptor_and_pool_alive,
    foreign_memory_is_kept_until_its_readers_finish,
    staging_is_not_reused_until_its_copy_has_finished,
    statistics_count_bytes_and_allocations,
];

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(len as u64).fill(&mut bytes[..]);
    bytes
}

fn bytes_come_back_from_the_device_at_every_size(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    for len in [0, 1, 255, 257, 4 * MIB - 1, 4 * MIB, 4 * MIB + 1, 8 * MIB + 3, 37 * MIB] {
        let bytes = random_bytes(len);
        let buffer = Buffer::from_host(&bytes, &ctx, &pool).unwrap();
        assert!(buffer.address().is_multiple_of(ALIGNMENT));
        assert!(buffer.copy(&ctx, ctx.temp()).unwrap().to_host(&ctx).unwrap() == bytes, "{len}");
        assert!(
            buffer.slice(len / 3, len / 2).unwrap().to_host(&ctx).unwrap() == bytes[len / 3..][..len / 2]
        );
    }
}

fn many_buffers_cross_in_one_transfer(device: &Device) {
    let [ctx] = contexts(device);
    // Enough for several threads, and then enough small ones to be packed.
    let few = vec![3, 0, 3 * MIB, 2 * MIB + 1, 0, 17, 29 * MIB, 1];
    let many = (0..400).map(|index| [1, 0, 64, 4097, 65_536, 70_000][index % 6]).collect();
    for (lens, most_allocations) in [(few, 6), (many, 72)] {
        let (sources, out) =
            (lens.into_iter().map(random_bytes).collect::<Vec<_>>(), Statistics::new(ctx.temp()));
        let sources: Vec<_> = sources.iter().map(Vec::as_slice).collect();
        let buffers = transfer::upload(&sources, &ctx, &out).unwrap();
        assert!(out.usage().total_count <= most_allocations, "{:?}", out.usage());
        for pinned in [None, Some(ctx.staging())] {
            let copies = transfer::download(&buffers.iter().collect::<Vec<_>>(), &ctx, pinned).unwrap();
            let copies: Vec<_> = copies.iter().map(AsRef::as_ref).collect();
            assert!(copies == sources);
            // Pinned sources are copied directly, between others that are staged.
            let joined = transfer::upload_joined(&copies, &ctx, &out).unwrap();
            assert!(joined.iter().zip(&sources).all(|(part, source)| part.to_host(&ctx).unwrap() == *source));
        }
    }
}

fn slices_of_one_buffer_come_down_in_any_arrangement(device: &Device) {
    let ([ctx], bytes, mut random) = (contexts(device), random_bytes(48 * MIB), SmallRng::seed_from_u64(1));
    let (whole, mut end, mut ranges) =
        (Buffer::from_host(&bytes, &ctx, ctx.temp()).unwrap(), 1000, Vec::new());
    // Each overlaps the one before, touches it, or leaves a gap that is or is not worth copying.
    for index in 0..600 {
        let start = end + [0, 299, 300, 301, 363, 556, 557][random.random_range(0..7)] - 300;
        let len =
            if index % 250 == 7 { 8 * MIB + index } else { [0, 1, 4097, 65_536][random.random_range(0..4)] };
        end = (start + len).max(300);
        ranges.push(start..start + len);
    }
    let slices: Vec<_> = ranges.iter().map(|range| whole.slice(range.start, range.len()).unwrap()).collect();
    let copies = transfer::download(&slices.iter().collect::<Vec<_>>(), &ctx, None).unwrap();
    assert!(copies.iter().map(AsRef::as_ref).eq(ranges.into_iter().map(|range| &bytes[range])));
}

fn ranges_outside_a_buffer_are_errors(device: &Device) {
    let [ctx] = contexts(device);
    let (buffer, mut target) =
        (filled(1, 10, &ctx, ctx.temp()), BufferMut::zeroed(12, &ctx, ctx.temp()).unwrap());
    for (offset, len) in [(0, 11), (11, 0), (usize::MAX, 2)] {
        assert_fails(buffer.slice(offset, len), ErrorKind::InvalidArgument, "a buffer of 10");
    }
    assert_fails(target.copy_from(3, &buffer, &ctx), ErrorKind::InvalidArgument, "a buffer of 12");
    for len in [usize::MAX, isize::MAX as usize, isize::MAX as usize - 255, 1 << 50] {
        assert_fails(BufferMut::zeroed(len, &ctx, ctx.temp()), ErrorKind::OutOfMemory, "asked for");
        assert_fails(
            BufferMut::zeroed(len.max(1 << 60), &ctx, ctx.staging()),
            ErrorKind::OutOfMemory,
            "asked for",
        );
    }
}

fn empty_buffers_never_reach_a_resource(device: &Device) {
    let [ctx] = contexts(device);
    let out = Statistics::new(ctx.temp());
    let empty = BufferMut::zeroed(0, &ctx, &out).unwrap().freeze();
    assert_eq!((empty.to_host(&ctx).unwrap(), empty.resource()), (vec![], None));
    // SAFETY: the allocation is this resource's.
    unsafe { out.deallocate(out.allocate(layout(0), ctx.stream()).unwrap(), ctx.stream()) };
    assert_eq!(out.usage(), Usage::default());
    // SAFETY: there are no bytes to vouch for. Other libraries pass null for these.
    let foreign = unsafe { Buffer::from_foreign(device, MemoryKind::Device, 0, 0, None, ()) };
    assert!(foreign.as_host_slice().unwrap().is_empty());
}

fn zeroed_memory_is_zero_when_it_is_reused(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let address = filled(0xff, 1001, &ctx, &pool).address();
    let zeros = BufferMut::zeroed(1001, &ctx, &pool).unwrap().freeze();
    assert_eq!(zeros.address(), address);
    assert_holds(&zeros, 0, &ctx);
}

fn a_reader_waits_for_the_writer(device: &Device) {
    let ([a, b], pool) = (contexts(device), Pool::new(device).unwrap());
    let mut copy = BufferMut::zeroed(KIB, &b, &pool).unwrap();
    let mut buffer = BufferMut::zeroed(KIB, &a, &pool).unwrap();
    let stall = Stall::new(a.stream()).unwrap();
    buffer.fill(7, &a).unwrap();
    copy.copy_from(0, &buffer.freeze(), &b).unwrap();
    assert_blocked(&b);
    drop(stall);
    assert_holds(&copy.freeze(), 7, &b);
}

fn a_writer_waits_for_earlier_readers_and_writers(device: &Device) {
    let [a, b, c] = contexts(device);
    let mut buffer = BufferMut::zeroed(KIB, &a, a.temp()).unwrap();
    let stall = Stall::new(b.stream()).unwrap();
    buffer.ptr(b.stream()).unwrap();
    buffer.fill(1, &a).unwrap();
    assert_blocked(&a);
    buffer.fill(2, &c).unwrap();
    assert_blocked(&c);
    drop(stall);
    assert_holds(&buffer.freeze(), 2, &a);
}

fn memory_is_not_reused_while_another_stream_reads_it(device: &Device) {
    let ([a, b], pool) = (contexts(device), limited(device, 8 * MIB));
    let (sevens, mut read) = (filled(7, 8 * MIB, &a, &pool), untouched(8 * MIB, &b, b.temp()).unwrap());
    let stall = Stall::new(b.stream()).unwrap();
    read.copy_from(0, &sevens, &b).unwrap();
    drop(sevens);
    // The pool is full, so this is the same block.
    let nines = filled(9, 8 * MIB, &a, &pool);
    assert_blocked(&a);
    drop(stall);
    assert_holds(&read.freeze(), 7, &b);
    assert_holds(&nines, 9, &a);
    drop((nines, a));
    assert_holds(&filled(5, 8 * MIB, &b, &pool), 5, &b);
}

fn a_buffer_keeps_its_adaptor_and_pool_alive(device: &Device) {
    let [ctx] = contexts(device);
    let buffer = filled(4, KIB, &ctx, &Statistics::new(&Pool::new(device).unwrap()));
    assert_holds(&buffer, 4, &ctx);
}

fn foreign_memory_is_kept_until_its_readers_finish(device: &Device) {
    let [a, b] = contexts(device);
    let (owner, mut read) = (Arc::new(filled(6, KIB, &a, a.temp())), untouched(KIB, &b, b.temp()).unwrap());
    let written = Some(a.stream().record().unwrap());
    // SAFETY: the owner holds the memory, and the event follows its write.
    let foreign =
        unsafe { Buffer::from_foreign(device, owner.kind(), owner.address(), KIB, written, owner.clone()) };
    let stall = Stall::new(b.stream()).unwrap();
    read.copy_from(0, &foreign, &b).unwrap();
    drop(foreign);
    assert_blocked(&b);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(stall);
    eventually("the owner is dropped", || Arc::strong_count(&owner) == 1);
    assert_holds(&read.freeze(), 6, &b);
}

fn staging_is_not_reused_until_its_copy_has_finished(device: &Device) {
    let staging = PinnedPool::new(device);
    let [a, b] = [(); 2].map(|()| ExecContext::builder(device).staging(&staging).build().unwrap());
    for len in [KIB, 11 * MIB] {
        let stall = Stall::new(a.stream()).unwrap();
        thread::scope(|scope| {
            let ones = scope.spawn(|| Buffer::from_host(&vec![1; len], &a, a.temp()).unwrap());
            let twos = scope.spawn(|| Buffer::from_host(&vec![2; len], &b, b.temp()).unwrap());
            assert_blocked(&a);
            drop(stall);
            assert_holds(&ones.join().unwrap(), 1, &b);
            assert_holds(&twos.join().unwrap(), 2, &a);
        });
    }
    assert_eq!(staging.report().live_bytes, 0);
    assert!(staging.trim().unwrap() > 0 && staging.report().reserved_bytes == 0);
}

fn statistics_count_bytes_and_allocations(device: &Device) {
    let [ctx] = contexts(device);
    let out = Statistics::new(&limited(device, 2 * MIB));
    let (first, second) = (untouched(100, &ctx, &out), untouched(1000, &ctx, &out));
    drop(second);
    let _held = (first, untouched(10, &ctx, &out), untouched(3 * MIB, &ctx, &out).unwrap_err());
    let usage = out.usage();
    assert_eq!((usage.current_bytes, usage.peak_bytes, usage.total_bytes), (110, 1100, 1110));
    assert_eq!((usage.current_count, usage.peak_count, usage.total_count), (2, 2, 3));
}

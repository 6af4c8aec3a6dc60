//! Another library captures a CUDA graph, in the default mode, in which any thread's calls can end the
//! capture.

use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::sys::{self, CUstream, CUstream_flags, CUstreamCaptureMode};

use crate::support::*;

device_tests![
    every_resource_works_during_a_capture_on_any_thread: cuda,
    the_background_thread_leaves_a_capture_alone: cuda,
    using_the_captured_stream_is_an_error: cuda,
    a_free_that_needs_the_captured_stream_waits_for_the_capture_and_the_work_before_it: cuda,
    memory_is_still_cleared_if_it_is_freed_during_a_capture: cuda,
    the_default_stream_is_left_alone_while_a_blocking_stream_is_captured: cuda,
    a_full_pool_passes_over_the_blocks_of_a_captured_stream: cuda,
    a_foreign_destructor_may_free_memory_during_a_capture: cuda,
    captures_may_begin_while_another_thread_frees: cuda,
    a_stream_that_was_only_refused_is_let_go_at_once: cuda,
    a_pool_reuses_what_another_librarys_idle_stream_has_freed: cuda,
];

/// A stream that is not cuarrow's.
struct ForeignStream(usize, Device);

impl ForeignStream {
    fn new(device: &Device, flags: CUstream_flags) -> Self {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        call(device, || unsafe { sys::cuStreamCreate(&mut raw, flags as u32) });
        Self(raw.expose_provenance(), device.clone())
    }

    fn non_blocking(device: &Device) -> Self {
        Self::new(device, CUstream_flags::CU_STREAM_NON_BLOCKING)
    }

    /// A context on the stream.
    fn borrow(&self) -> ExecContext {
        // SAFETY: the tests never destroy their streams.
        let stream = unsafe { Stream::from_raw(&self.1, ptr::with_exposed_provenance_mut(self.0), ()) };
        ExecContext::builder(&self.1).stream(&stream.unwrap()).build().unwrap()
    }

    #[track_caller]
    fn capturing<T>(&self, work: impl FnOnce() -> T) -> T {
        capturing(ptr::with_exposed_provenance_mut(self.0), work)
    }
}

#[track_caller]
fn call(device: &Device, call: impl FnOnce() -> sys::CUresult) {
    cuda::with_primary_context(device, call).unwrap().result().unwrap();
}

/// Runs `work` during a capture, which must then end with an empty graph.
#[track_caller]
fn capturing<T>(raw: CUstream, work: impl FnOnce() -> T) -> T {
    let (mut graph, mut nodes) = (ptr::null_mut(), 0);
    // SAFETY: the stream is alive, and the pointers are to locals.
    unsafe {
        sys::cuStreamBeginCapture_v2(raw, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .result()
            .unwrap();
        let result = work();
        sys::cuStreamEndCapture(raw, &mut graph).result().expect("the capture was broken");
        sys::cuGraphGetNodes(graph, ptr::null_mut(), &mut nodes).result().unwrap();
        sys::cuGraphDestroy(graph).result().unwrap();
        assert_eq!(nodes, 0, "work was added to the graph");
        result
    }
}

/// Long enough for the background thread to have polled many times.
fn pause() {
    thread::sleep(Duration::from_millis(30));
}

fn resources(device: &Device) -> [Resource; 8] {
    [
        Pool::new(device).unwrap().into(),
        Direct::new(device).into(),
        DriverPool::new(device).unwrap().into(),
        Managed::prefetching(device).into(),
        PinnedPool::new(device).into(),
        Arena::new(&Pool::new(device).unwrap(), 128 * MIB).unwrap().into(),
        FixedSize::new(&Pool::new(device).unwrap(), 64 * MIB, 1).unwrap().into(),
        Poison::new(&Pool::new(device).unwrap()).into(),
    ]
}

fn every_resource_works_during_a_capture_on_any_thread(device: &Device) {
    let work = || {
        let ([writer, reader], bytes) = (contexts(device), vec![5; 64 * MIB]);
        for resource in resources(device) {
            // This is large enough for the copying threads.
            assert_holds(&Buffer::from_host(&bytes, &writer, &resource).unwrap(), 5, &reader);
        }
        let pool = Pool::new(device).unwrap();
        drop(filled(1, KIB, &writer, &pool));
        assert!(pool.trim().unwrap() > 0);
        writer.synchronize().unwrap();
    };
    for flags in [CUstream_flags::CU_STREAM_NON_BLOCKING, CUstream_flags::CU_STREAM_DEFAULT] {
        ForeignStream::new(device, flags).capturing(|| {
            work();
            thread::scope(|scope| drop(scope.spawn(work)));
            pause();
        });
    }
}

fn the_background_thread_leaves_a_capture_alone(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let _stall = Stall::new(ctx.stream()).unwrap();
    // The background thread now polls the stream, to learn when it may unmap the pool.
    drop((filled(1, KIB, &ctx, &pool), pool));
    ForeignStream::non_blocking(device).capturing(pause);
}

fn using_the_captured_stream_is_an_error(device: &Device) {
    let ([own, other], theirs) = (contexts(device), ForeignStream::non_blocking(device));
    let borrowed = theirs.borrow();
    for ctx in [own, borrowed] {
        let (out, elsewhere) = (Statistics::new(ctx.temp()), filled(2, KIB, &other, other.temp()));
        let mut mine = untouched(KIB, &ctx, &out).unwrap();
        capturing(ctx.stream().as_raw().unwrap().cast(), || {
            let refusals = [
                untouched(KIB, &ctx, &out).map(drop),
                mine.fill(1, &ctx),
                elsewhere.ptr(ctx.stream()).map(drop),
                elsewhere.to_host(&ctx).map(drop),
                mine.ptr(other.stream()).map(drop),
                ctx.stream().record().map(drop),
                ctx.stream().wait(&other.stream().record().unwrap()),
                ctx.synchronize(),
                ExecContext::synchronize_all(device),
                Stall::new(ctx.stream()).map(drop),
            ];
            for refusal in refusals {
                assert_fails(refusal, ErrorKind::Capturing, "being captured into a CUDA graph");
            }
        });
        mine.copy_from(0, &elsewhere, &ctx).unwrap();
        assert_holds(&mine.freeze(), 2, &other);
        assert_eq!(out.usage().current_bytes, 0);
    }
}

fn a_free_that_needs_the_captured_stream_waits_for_the_capture_and_the_work_before_it(device: &Device) {
    let ([own], theirs) = (contexts(device), ForeignStream::non_blocking(device));
    for resource in resources(device) {
        let (out, borrowed) = (Statistics::new(&resource), theirs.borrow());
        // The captured stream is the reader of one, the writer of another, and the only user of the third.
        let pairs = [(&own, &borrowed), (&borrowed, &own), (&borrowed, &borrowed)];
        let buffers = pairs.map(|(writer, reader)| {
            let buffer = filled(1, KIB, writer, &out);
            assert_holds(&buffer, 1, reader);
            buffer
        });
        let stall = Stall::new(borrowed.stream()).unwrap();
        theirs.capturing(|| {
            drop((buffers, borrowed));
            pause();
        });
        pause();
        assert_eq!(out.usage().current_bytes, 3 * KIB, "{resource:?}");
        drop(stall);
        eventually("the memory is freed", || out.usage().current_bytes == 0);
    }
}

fn memory_is_still_cleared_if_it_is_freed_during_a_capture(device: &Device) {
    let ([own], theirs) = (contexts(device), ForeignStream::non_blocking(device));
    let (borrowed, pool) = (theirs.borrow(), limited(device, MIB));
    let secret = filled(9, MIB, &borrowed, &pool);
    let address = secret.address();
    cuarrow_memory::share::clear_when_freed(&secret);
    theirs.capturing(|| drop(secret));
    eventually("the memory is freed", || pool.report().live_bytes == 0);
    // SAFETY: it is the same memory, all of which has been written.
    let again = unsafe { BufferMut::uninit(MIB, &own, &pool) }.unwrap().freeze();
    assert_eq!(again.address(), address);
    assert_holds(&again, 0, &own);
}

fn the_default_stream_is_left_alone_while_a_blocking_stream_is_captured(device: &Device) {
    let ([own], default) = (contexts(device), ForeignStream(0, device.clone()));
    let (out, before) = (Statistics::new(own.temp()), default.borrow());
    let (early, late) = (filled(1, KIB, &own, &out), filled(2, KIB, &own, &out));
    assert_holds(&early, 1, &before);
    ForeignStream::new(device, CUstream_flags::CU_STREAM_DEFAULT).capturing(|| {
        let during = default.borrow();
        late.ptr(during.stream()).unwrap();
        assert_fails(
            late.to_host(&during),
            ErrorKind::Capturing,
            "while a blocking stream is being captured",
        );
        drop((early, late, before, during));
        pause();
        assert_eq!(out.usage().current_bytes, 2 * KIB);
    });
    eventually("the memory is freed", || out.usage().current_bytes == 0);
}

fn a_full_pool_passes_over_the_blocks_of_a_captured_stream(device: &Device) {
    let ([busy, asking], theirs) = (contexts(device), ForeignStream::non_blocking(device));
    let (borrowed, pool) = (theirs.borrow(), limited(device, 4 * MIB));
    let halves = [&borrowed, &busy].map(|ctx| filled(1, 2 * MIB, ctx, &pool));
    let (address, stall) = (halves[1].address(), Stall::new(busy.stream()).unwrap());
    drop(halves);
    theirs.capturing(|| {
        let taken = untouched(2 * MIB, &asking, &pool).unwrap().freeze();
        assert_eq!(taken.address(), address);
        drop(stall);
        assert_fails(untouched(2 * MIB, &asking, &pool), ErrorKind::OutOfMemory, "limit 4 MiB");
        assert_eq!(pool.trim().unwrap(), 0);
    });
    assert_holds(&filled(3, 4 * MIB, &asking, &pool), 3, &asking);
}

fn a_foreign_destructor_may_free_memory_during_a_capture(device: &Device) {
    struct Owner(u64);
    impl Drop for Owner {
        fn drop(&mut self) {
            // SAFETY: it is from `cuMemAlloc`, and nothing uses it.
            unsafe { sys::cuMemFree_v2(self.0) }.result().unwrap();
        }
    }
    let mut address = 0;
    // SAFETY: the pointer is to a local.
    call(device, || unsafe { sys::cuMemAlloc_v2(&mut address, KIB) });
    // SAFETY: the owner keeps the memory, and it is never read.
    let buffer = unsafe {
        Buffer::from_foreign(device, MemoryKind::Device, address as usize, KIB, None, Owner(address))
    };
    ForeignStream::non_blocking(device).capturing(|| drop(buffer));
}

fn captures_may_begin_while_another_thread_frees(device: &Device) {
    let ([own], theirs) = (contexts(device), ForeignStream::non_blocking(device));
    let (borrowed, out) = (theirs.borrow(), Statistics::new(own.temp()));
    let buffers: Vec<_> = (0..20_000).map(|_| filled(1, 256, &own, &out)).collect();
    buffers.iter().for_each(|buffer| drop(buffer.ptr(borrowed.stream()).unwrap()));
    thread::scope(|scope| {
        scope.spawn(|| drop(buffers));
        for _ in 0..40 {
            theirs.capturing(|| thread::sleep(Duration::from_millis(2)));
            thread::sleep(Duration::from_millis(1));
        }
    });
    eventually("the memory is freed", || out.usage().current_bytes == 0);
}

fn a_stream_that_was_only_refused_is_let_go_at_once(device: &Device) {
    let (theirs, owner) = (ForeignStream::non_blocking(device), Arc::new(()));
    theirs.capturing(|| {
        // SAFETY: the tests never destroy their streams.
        let stream =
            unsafe { Stream::from_raw(device, ptr::with_exposed_provenance_mut(theirs.0), owner.clone()) };
        assert_fails(stream.unwrap().record(), ErrorKind::Capturing, "being captured");
        assert_eq!(Arc::strong_count(&owner), 1);
    });
}

fn a_pool_reuses_what_another_librarys_idle_stream_has_freed(device: &Device) {
    let ([own], borrowed) = (contexts(device), ForeignStream::non_blocking(device).borrow());
    // The pool waits only briefly for the stream's answer, which another process on the GPU can delay.
    eventually("the pool does not grow", || {
        let pool = Pool::new(device).unwrap();
        [&borrowed, &own].into_iter().for_each(|ctx| drop(untouched(64 * MIB, ctx, &pool).unwrap()));
        pool.report().reserved_bytes == 64 * MIB
    });
}

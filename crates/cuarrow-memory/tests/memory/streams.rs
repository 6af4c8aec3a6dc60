//! Streams and events, including other libraries' streams.

use std::ptr;
use std::sync::Arc;

use crate::support::*;

device_tests![
    an_event_covers_the_work_before_it_and_no_more,
    an_event_outlives_its_stream,
    a_waiting_stream_is_held_up_but_the_caller_is_not,
    another_librarys_stream_is_used_and_let_go: cuda,
    the_host_has_no_raw_streams: host,
];

fn an_event_covers_the_work_before_it_and_no_more(device: &Device) {
    let stream = Stream::new(device).unwrap();
    let stalls: Vec<_> = (0..20).map(|_| (Stall::new(&stream).unwrap(), stream.record().unwrap())).collect();
    for (stall, event) in stalls {
        assert!(!event.is_complete().unwrap());
        drop(stall);
        event.synchronize().unwrap();
        assert!(event.is_complete().unwrap());
    }
}

fn an_event_outlives_its_stream(device: &Device) {
    let stream = Stream::new(device).unwrap();
    let (stall, event) = (Stall::new(&stream).unwrap(), stream.record().unwrap());
    drop(stream);
    assert!(!event.is_complete().unwrap());
    drop(stall);
    event.synchronize().unwrap();
}

fn a_waiting_stream_is_held_up_but_the_caller_is_not(device: &Device) {
    let [a, b] = contexts(device);
    let stall = Stall::new(a.stream()).unwrap();
    b.stream().wait(&a.stream().record().unwrap()).unwrap();
    assert_blocked(&b);
    drop(stall);
    b.synchronize().unwrap();
}

fn another_librarys_stream_is_used_and_let_go(device: &Device) {
    let [theirs] = contexts(device);
    for raw in [theirs.stream().as_raw().unwrap(), ptr::null_mut()] {
        let owner = Arc::new(theirs.clone());
        // SAFETY: the owner keeps the stream, and the legacy stream always exists.
        let stream = unsafe { Stream::from_raw(device, raw, owner.clone()) }.unwrap();
        let staging = PinnedPool::new(device);
        let ctx = ExecContext::builder(device).stream(&stream).staging(&staging).build().unwrap();
        Buffer::from_host(&[1], &ctx, ctx.temp()).unwrap();
        assert_holds(&filled(3, KIB, &ctx, ctx.temp()), 3, &theirs);
        drop((ctx, stream));
        assert_eq!(Arc::strong_count(&owner), 1);
    }
    // SAFETY: this handle is always valid.
    let per_thread = unsafe { Stream::from_raw(device, ptr::without_provenance_mut(2), ()) };
    assert_fails(per_thread, ErrorKind::InvalidArgument, "per-thread");
}

fn the_host_has_no_raw_streams(device: &Device) {
    assert_eq!(Stream::new(device).unwrap().as_raw(), None);
    // SAFETY: null is the legacy stream.
    assert_fails(unsafe { Stream::from_raw(device, ptr::null_mut(), ()) }, ErrorKind::Unsupported, "host");
}

//! What each adaptor adds to its upstream resource.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use crate::support::*;

device_tests![
    no_adaptor_adds_a_wait_or_loses_one,
    statistics_stay_exact_under_threads_and_nest,
    tracking_lists_what_is_live,
    a_leak_report_has_one_entry_for_each_line_with_the_largest_first,
    a_leak_report_without_backtraces_is_short_too,
    tracking_refuses_bad_frees,
    a_limit_holds_under_threads_and_failures,
    a_retry_hook_spills_until_there_is_room,
    a_retry_hook_cannot_recurse_or_hang,
    the_log_is_rmms_csv,
    a_log_that_cannot_be_written_fails_no_allocation,
    only_the_nth_allocation_fails,
    poison_marks_new_and_freed_memory,
    poison_finds_writes_on_either_side,
];

fn no_adaptor_adds_a_wait_or_loses_one(device: &Device) {
    let ([a, b, unrelated], pool) = (contexts(device), Pool::new(device).unwrap());
    let adaptors: [Resource; 7] = [
        Statistics::new(&pool).into(),
        Tracking::new(&pool).into(),
        Limit::new(&pool, MIB).into(),
        Retry::new(&pool, |_| false).into(),
        Logging::new(&pool, io::sink()).into(),
        FailNth::new(&pool, 0).into(),
        Poison::new(&pool).into(),
    ];
    // SAFETY: null is the legacy default stream, which always exists.
    let legacy =
        device.cuda_ordinal().map(|_| unsafe { Stream::from_raw(device, std::ptr::null_mut(), ()) }.unwrap());
    for out in adaptors {
        let (first, mut copy) = (filled(1, KIB, &a, &out), untouched(KIB, &b, b.temp()).unwrap());
        let (address, stall) = (first.address(), Stall::new(a.stream()).unwrap());
        drop(first);
        let reused = filled(2, KIB, &a, &out);
        assert_eq!(reused.address(), address, "{out:?}");
        copy.copy_from(0, &reused, &b).unwrap();
        legacy.iter().chain([unrelated.stream()]).for_each(|stream| stream.synchronize().unwrap());
        assert_blocked(&b);
        drop(stall);
        assert_holds(&copy.freeze(), 2, &b);
    }
}

fn statistics_stay_exact_under_threads_and_nest(device: &Device) {
    let outer = Statistics::new(&Pool::new(device).unwrap());
    let contexts = contexts::<4>(device);
    let _before = untouched(7, &contexts[0], &outer);
    let span = Statistics::new(&outer);
    thread::scope(|scope| {
        contexts
            .each_ref()
            .map(|ctx| drop(scope.spawn(|| (0..5000).for_each(|_| drop(untouched(100, ctx, &span))))))
    });
    let (span, outer) = (span.usage(), outer.usage());
    assert_eq!((span.total_bytes, span.total_count, span.current_bytes), (2_000_000, 20_000, 0));
    assert!((1..=4).contains(&span.peak_count) && span.peak_bytes == 100 * span.peak_count);
    assert_eq!((outer.total_bytes, outer.current_bytes), (2_000_007, 7));
}

fn tracking_lists_what_is_live(device: &Device) {
    let [ctx] = contexts(device);
    for (out, traced) in [(Tracking::new(ctx.temp()), false), (Tracking::with_backtraces(ctx.temp()), true)] {
        let [first, freed, third] = [1000, 20, 3000].map(|len| filled(0, len, &ctx, &out));
        drop(freed);
        let live: Vec<_> = out
            .live()
            .iter()
            .map(|live| (live.number, live.address, live.layout.size(), live.backtrace.is_some()))
            .collect();
        assert_eq!(live, [(1, first.address(), 1000, traced), (3, third.address(), 3000, traced)]);
        let report = out.leak_report().unwrap();
        assert!(report.starts_with("3.9 KiB is live in 2 allocations\n"), "{report}");
        let (first_at, third_at) = (first.address(), third.address());
        let untraced = format!(
            "\nallocation 3: 3,000 bytes at {third_at:#x}\nallocation 1: 1,000 bytes at {first_at:#x}"
        );
        assert_eq!(report.ends_with(&untraced), !traced, "{report}");
        drop((first, third));
        assert!(out.leak_report().is_none() && out.bad_frees().is_empty());
    }
}

fn a_leak_report_has_one_entry_for_each_line_with_the_largest_first(device: &Device) {
    #[inline(never)]
    fn leak(len: usize, ctx: &ExecContext, out: &Resource) -> (BufferMut, u32) {
        (BufferMut::zeroed(len, ctx, out).unwrap(), line!())
    }
    let [ctx] = contexts(device);
    let out = Tracking::with_backtraces(ctx.temp());
    let (_single, single_line) = (BufferMut::zeroed(5000, &ctx, &out).unwrap(), line!());
    let (many, caller_line) = ((0..499).map(|_| leak(100, &ctx, &out)).collect::<Vec<_>>(), line!());
    let _by_another_path = leak(7, &ctx, &out);
    let report = out.leak_report().unwrap();
    let lines: Vec<_> = report.lines().collect();
    assert!(lines.len() <= 5 && lines[0] == "53.6 KiB is live in 501 allocations", "{report}");
    // A binary without debug information has no lines in its backtraces. It has functions, unless it is
    // stripped.
    if !std::backtrace::Backtrace::force_capture().to_string().contains("adaptors.rs:") {
        let entries =
            ["::leak: 49,907 bytes in 500 allocations", "49,900 bytes in 499 allocations of 100 bytes each"];
        return assert!(entries.iter().any(|entry| lines[1].contains(entry)), "{report}");
    }
    assert!(
        lines[1].ends_with(&format!("adaptors.rs:{}: 49,907 bytes in 500 allocations", many[0].1)),
        "{report}"
    );
    assert!(
        lines[2].starts_with("  called from ") && lines[2].contains(&format!("adaptors.rs:{caller_line}")),
        "{report}"
    );
    assert!(lines[2].ends_with("(the largest of 2 paths)"), "{report}");
    assert!(
        lines[3].ends_with(&format!("adaptors.rs:{single_line}: 5,000 bytes in 1 allocation")),
        "{report}"
    );
    assert!(out.live()[0].lines()[0].ends_with(&format!("adaptors.rs:{single_line}")));
}

fn a_leak_report_without_backtraces_is_short_too(device: &Device) {
    let [ctx] = contexts(device);
    let out = Tracking::new(ctx.temp());
    let kept: Vec<_> = (1..=30).chain([64; 500]).map(|len| untouched(len, &ctx, &out).unwrap()).collect();
    let report = out.leak_report().unwrap();
    let lines: Vec<_> = report.lines().collect();
    let oldest = out.live()[30].address;
    assert_eq!(
        lines[1],
        format!("32,000 bytes in 500 allocations of 64 bytes each, from allocation 31 at {oldest:#x}")
    );
    assert_eq!(lines[21..], ["and 66 more bytes in 11 allocations"]);
    drop(kept);
}

fn tracking_refuses_bad_frees(device: &Device) {
    let ([ctx], pool) = (contexts(device), Pool::new(device).unwrap());
    let (out, stream) = (Tracking::new(&pool), ctx.stream());
    let (good, foreign) =
        (out.allocate(layout(100), stream).unwrap(), pool.allocate(layout(100), stream).unwrap());
    let (address, token, elsewhere) = (good.address(), good.token(), foreign.address());
    // SAFETY: these frees are wrong on purpose, and `Tracking` promises not to pass them on.
    unsafe {
        out.deallocate(Allocation::from_raw(address, layout(99), token), stream);
        out.deallocate(foreign, stream);
        assert_eq!(pool.report().live_count, 2);
        out.deallocate(good, stream);
        out.deallocate(Allocation::from_raw(address, layout(100), token), stream);
    }
    let found: Vec<_> = out.bad_frees().iter().map(|bad| (bad.kind, bad.address, bad.size)).collect();
    assert_eq!(
        found,
        [
            (BadFreeKind::WrongSize, address, 99),
            (BadFreeKind::Foreign, elsewhere, 100),
            (BadFreeKind::Double, address, 100)
        ]
    );
    assert_eq!(pool.report().live_count, 1);
}

fn a_limit_holds_under_threads_and_failures(device: &Device) {
    let (contexts, counted) = (contexts::<4>(device), Statistics::new(&Pool::new(device).unwrap()));
    let out = Limit::new(&FailNth::new(&counted, 10), 2500);
    thread::scope(|scope| {
        contexts.each_ref().map(|ctx| {
            drop(scope.spawn(|| (0..3000).for_each(|_| drop([(); 2].map(|()| untouched(1000, ctx, &out))))))
        })
    });
    assert_eq!(counted.usage().peak_bytes, 2000);
    let _all = untouched(2500, &contexts[0], &out).unwrap();
    let figures = "asked for 1 B from Limit (limit 2.4 KiB, 2.4 KiB live in 1 buffer, 0 B leased to other processes, largest free block 0 B)";
    assert_fails(untouched(1, &contexts[0], &out), ErrorKind::OutOfMemory, figures);
}

fn a_retry_hook_spills_until_there_is_room(device: &Device) {
    let ([ctx], pool) = (contexts(device), limited(device, 8 * MIB));
    let on_device =
        Arc::new(Mutex::new((0..4).map(|byte| filled(byte, 2 * MIB, &ctx, &pool)).collect::<Vec<_>>()));
    let spilled = Arc::new(Mutex::new(Vec::new()));
    let (spill_ctx, cache, host) = (ctx.clone(), on_device.clone(), spilled.clone());
    let out = Retry::new(&pool, move |error| {
        assert!(error.out_of_memory().unwrap().requested_bytes >= 3 * MIB);
        let victim = cache.lock().unwrap().pop();
        victim.map(|victim| host.lock().unwrap().push(victim.to_host(&spill_ctx).unwrap()[0])).is_some()
    });
    let _held = filled(9, 3 * MIB, &ctx, &out);
    assert_eq!(*spilled.lock().unwrap(), [3, 2]);
    assert_fails(untouched(9 * MIB, &ctx, &out), ErrorKind::OutOfMemory, "limit 8 MiB");
    assert_eq!(on_device.lock().unwrap().len(), 2, "nothing is spilled for a request that can never fit");
    assert_fails(untouched(6 * MIB, &ctx, &out), ErrorKind::OutOfMemory, "limit 8 MiB");
    assert!(on_device.lock().unwrap().is_empty());
}

fn a_retry_hook_cannot_recurse_or_hang(device: &Device) {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let [ctx] = contexts(device);
    let full = Limit::new(&Direct::new(device), 1);
    let _held = untouched(1, &ctx, &full).unwrap();
    let (inner, hook_ctx) = (Retry::new(&full, |_| unreachable!("called from another hook")), ctx.clone());
    let outer = Retry::new(&full, move |_| {
        untouched(1, &hook_ctx, &inner).is_err() && CALLS.fetch_add(1, Ordering::Relaxed) < usize::MAX
    });
    assert_fails(untouched(1, &ctx, &outer), ErrorKind::OutOfMemory, "limit 1 B");
    assert_eq!(CALLS.swap(0, Ordering::Relaxed), 100_000);
}

fn the_log_is_rmms_csv(device: &Device) {
    let ([ctx], file) = (contexts(device), tempfile::NamedTempFile::new().unwrap());
    let out = Logging::to_file(&Limit::new(ctx.temp(), KIB), file.path()).unwrap();
    let address = format!("{:#x}", filled(0, 1000, &ctx, &out).address());
    untouched(2000, &ctx, &out).unwrap_err();
    let log = fs::read_to_string(file.path()).unwrap();
    let lines: Vec<Vec<_>> = log.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(lines[0], ["Thread", "Time", "Action", "Pointer", "Size", "Stream"]);
    let middles: Vec<_> = lines[1..].iter().map(|fields| &fields[2..5]).collect();
    assert_eq!(
        middles,
        [["allocate", &address, "1000"], ["free", &address, "1000"], ["allocate failure", "0x0", "2000"]]
    );
    for fields in &lines[1..] {
        assert_eq!(fields[0], std::process::id().to_string(), "tests run on the main thread");
        assert_eq!(fields[1].replace(|c: char| c.is_ascii_digit(), "0"), "00:00:00.000000");
        assert_eq!(fields[5], ctx.stream().as_raw().map_or(lines[1][5].into(), |raw| format!("{raw:p}")));
    }
}

fn a_log_that_cannot_be_written_fails_no_allocation(device: &Device) {
    let [ctx] = contexts(device);
    let out = Logging::new(ctx.temp(), io::Cursor::new([0; 60]));
    out.flush().unwrap();
    assert_holds(&filled(1, KIB, &ctx, &out), 1, &ctx);
    assert_fails(out.flush(), ErrorKind::Io, "cannot write the log");
    assert_fails(
        Logging::to_file(ctx.temp(), "/no/such/folder/log.csv"),
        ErrorKind::Io,
        "/no/such/folder/log.csv",
    );
}

fn only_the_nth_allocation_fails(device: &Device) {
    let [ctx] = contexts(device);
    let out = FailNth::new(ctx.temp(), 3);
    let outcomes = [1, 0, 1, 1, 1].map(|len| (untouched(len, &ctx, &out).is_ok(), out.has_failed()));
    assert_eq!(outcomes, [(true, false), (true, false), (true, false), (false, true), (true, true)]);
}

fn poison_marks_new_and_freed_memory(device: &Device) {
    let [ctx] = contexts(device);
    let arena = Arena::with_placement(ctx.temp(), 2 * KIB, Bump::default()).unwrap();
    let out = Poison::new(&arena);
    assert_holds(&untouched(1001, &ctx, &out).unwrap().freeze(), Poison::NEW, &ctx);
    assert_holds(
        &untouched(2 * KIB, &ctx, &arena).unwrap().freeze().slice(256, 1001).unwrap(),
        Poison::FREED,
        &ctx,
    );
    out.check().unwrap();
}

fn poison_finds_writes_on_either_side(device: &Device) {
    let [ctx] = contexts(device);
    for (offset, words) in [
        (1001, "0 bytes past the end of the 1,001 bytes"),
        (1256, "255 bytes past the end"),
        (-1, "1 bytes before the start"),
    ] {
        let out = Poison::new(&Arena::new(&Managed::new(device), MIB).unwrap());
        let mut buffer = BufferMut::zeroed(1001, &ctx, &out).unwrap();
        let address = buffer.as_host_slice_mut().unwrap().as_ptr().addr().wrapping_add_signed(offset);
        // SAFETY: this is a guard byte, in idle managed memory that the adaptor allocated with the buffer.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(address).write(0) };
        let stall = Stall::new(ctx.stream()).unwrap();
        drop(buffer);
        assert_blocked(&ctx);
        drop(stall);
        assert_fails(out.check(), ErrorKind::InvalidData, words);
    }
}

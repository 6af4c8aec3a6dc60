//! Defaults are set once in a process, so most of these run in one of their own.

use std::collections::BTreeSet;
use std::{fs, thread};

use crate::support::*;

device_tests![
    threads_share_a_bounded_set_of_streams_and_keep_their_own,
    the_default_pool_takes_its_size_and_limits,
    defaults_cannot_change_after_first_use,
    ones_own_resource_is_never_overridden,
    the_environment_chooses_the_resource_its_limit_and_a_log,
    processes_that_share_a_logs_name_each_keep_a_log,
    a_bad_variable_is_an_error_that_lists_the_good_values,
    a_fork_follows_its_context_and_is_joined,
    waiting_for_a_thread_or_for_all_leaves_other_streams_alone,
];

fn threads_share_a_bounded_set_of_streams_and_keep_their_own(device: &Device) {
    let process = Peer::spawn(device, |device, _| {
        Defaults::new(device).thread_streams(3).install().unwrap();
        let stream_of_a_new_thread = || {
            let [first, second] = [(); 2].map(|()| ExecContext::for_thread(device).unwrap());
            assert!(first.stream() == second.stream() && first.temp() == second.temp());
            assert_holds(&filled(1, KIB, &first, first.temp()), 1, &second);
            format!("{:?}", first.stream())
        };
        let streams = thread::scope(|scope| {
            [(); 12].map(|()| scope.spawn(stream_of_a_new_thread)).map(|thread| thread.join().unwrap())
        });
        let distinct: BTreeSet<_> = streams.iter().collect();
        assert!(
            distinct.iter().all(|&stream| streams.iter().filter(|&other| other == stream).count() == 4),
            "{streams:?}"
        );
    });
    process.join();
}

fn the_default_pool_takes_its_size_and_limits(device: &Device) {
    let process = Peer::spawn(device, |device, _| {
        Defaults::new(device)
            .pool_initial_size(6 * MIB)
            .pool_limit(10 * MIB)
            .temp_limit(MIB)
            .install()
            .unwrap();
        let (ctx, out) = (ExecContext::new(device).unwrap(), Defaults::resource_of(device).unwrap());
        assert_eq!(
            out.report().map(|report| (report.reserved_bytes, report.limit_bytes)),
            Some((6 * MIB, Some(10 * MIB)))
        );
        let _temporary = untouched(MIB, &ctx, ctx.temp()).unwrap();
        assert_fails(
            untouched(1, &ctx, ExecContext::for_thread(device).unwrap().temp()),
            ErrorKind::OutOfMemory,
            "limit 1 MiB",
        );
        assert_fails(untouched(10 * MIB, &ctx, &out), ErrorKind::OutOfMemory, "limit 10 MiB, 1 MiB live");
        untouched(9 * MIB, &ctx, &out).unwrap();
    });
    process.join();
}

fn defaults_cannot_change_after_first_use(device: &Device) {
    let installed = Peer::spawn(device, |device, _| {
        // None of these uses or installs the defaults.
        ExecContext::builder(device).temp(&Direct::new(device)).build().unwrap();
        assert_fails(
            Defaults::new(device).thread_streams(0).install(),
            ErrorKind::InvalidArgument,
            "from 1 to 1024",
        );
        Defaults::new(device).install().unwrap();
        assert_fails(Defaults::new(device).install(), ErrorKind::InvalidArgument, "already in use");
    });
    installed.join();
    ExecContext::new(device).unwrap();
    assert_fails(
        Defaults::new(device).pool_limit(MIB).install(),
        ErrorKind::InvalidArgument,
        "already in use",
    );
}

fn ones_own_resource_is_never_overridden(device: &Device) {
    let variables = [
        ("CUARROW_RESOURCE", "direct"),
        ("CUARROW_MEMORY_LIMIT", "1"),
        ("CUARROW_MEMORY_LOG", "/no/such/log"),
    ];
    let process = Peer::spawn_with(device, &variables, |device, _| {
        let own = Resource::from(Pool::new(device).unwrap());
        Defaults::new(device).resource(&own).pool_limit(1).install().unwrap();
        let ctx = ExecContext::for_thread(device).unwrap();
        assert!(ctx.temp() == &own && Defaults::resource_of(device).unwrap() == own);
        untouched(MIB, &ctx, ctx.temp()).unwrap();
    });
    process.join();
}

fn the_environment_chooses_the_resource_its_limit_and_a_log(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let pattern = folder.path().join("%p.csv");
    let choices = [
        ("", "Pool"),
        ("pool", "Pool"),
        ("driver-pool", "Limit over DriverPool"),
        ("direct", "Limit over Direct"),
        ("managed", "Limit over Managed"),
        ("pinned", "Limit over PinnedPool"),
        ("arena", "Arena(Segregated)"),
        ("arena-best-fit", "Arena(BestFit)"),
        ("arena-bump", "Arena(Bump)"),
    ];
    let processes = choices.map(|(choice, _)| {
        let variables = [
            ("CUARROW_RESOURCE", choice),
            ("CUARROW_MEMORY_LIMIT", "4MiB"),
            ("CUARROW_MEMORY_LOG", pattern.to_str().unwrap()),
        ];
        Peer::spawn_with(device, &variables, |device, test| {
            Defaults::new(device).pool_limit(GIB).pool_initial_size(GIB).install().unwrap();
            let ctx = ExecContext::new(device).unwrap();
            assert_holds(&filled(1, 4 * MIB, &ctx, ctx.temp()), 1, &ctx);
            assert_fails(untouched(4 * MIB + 1, &ctx, ctx.temp()), ErrorKind::OutOfMemory, "limit 4 MiB");
            test.say(format!("{:?}", ctx.temp()));
        })
    });
    for (mut process, (_, name)) in processes.into_iter().zip(choices) {
        process.expect(&format!("Logging over {name} on {device}"));
        let log = folder.path().join(format!("{}.csv", process.id()));
        process.join();
        assert_eq!(fs::read_to_string(log).unwrap().lines().count(), 4);
    }
}

fn processes_that_share_a_logs_name_each_keep_a_log(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let start = |len: usize| {
        let log = folder.path().join("log");
        let mut process =
            Peer::spawn_with(device, &[("CUARROW_MEMORY_LOG", log.to_str().unwrap())], |device, test| {
                let ctx = ExecContext::new(device).unwrap();
                untouched(test.hear().parse().unwrap(), &ctx, ctx.temp()).unwrap();
                test.say("allocated");
                test.expect("exit");
            });
        process.say(len);
        process.expect("allocated");
        process
    };
    let end = |mut process: Peer| {
        process.say("exit");
        process.join();
    };
    let (first, beside) = (start(1111), start(2222));
    let names = ["log.1".into(), format!("log.{}", beside.id()), "log".into()];
    [first, beside].into_iter().for_each(end);
    end(start(3333));
    for (name, len) in names.iter().zip([1111, 2222, 3333]) {
        let log = fs::read_to_string(folder.path().join(name)).unwrap();
        assert!(log.lines().count() == 3 && log.contains(&format!(",{len},")), "{name}: {log}");
    }
}

fn a_bad_variable_is_an_error_that_lists_the_good_values(device: &Device) {
    let cases = [
        (
            "CUARROW_RESOURCE",
            "heap",
            "CUARROW_RESOURCE: \"heap\" is not a resource: use pool, driver-pool, direct, managed",
        ),
        ("CUARROW_RESOURCE", "arena", "arena needs a limit"),
        (
            "CUARROW_MEMORY_LIMIT",
            "lots",
            "CUARROW_MEMORY_LIMIT: \"lots\" is not an amount of memory: use a whole number of bytes",
        ),
        ("CUARROW_MEMORY_LIMIT", "1.0", "ambiguous"),
        ("CUARROW_MEMORY_LOG", "/no/such/log", "CUARROW_MEMORY_LOG: cannot create the log \"/no/such/log\""),
    ];
    let processes = cases.map(|(name, value, _)| {
        Peer::spawn_with(device, &[(name, value)], |device, test| {
            test.say(ExecContext::for_thread(device).unwrap_err())
        })
    });
    for (mut process, (.., words)) in processes.into_iter().zip(cases) {
        let message = process.hear();
        assert!(message.contains(words), "{message}");
    }
}

fn a_fork_follows_its_context_and_is_joined(device: &Device) {
    let [ctx] = contexts(device);
    let stall = Stall::new(ctx.stream()).unwrap();
    let sides = ctx.fork(10).unwrap();
    assert_eq!(sides.iter().map(|side| format!("{:?}", side.stream())).collect::<BTreeSet<_>>().len(), 8);
    assert!(
        sides.len() == 10
            && sides.iter().all(|side| side.temp() == ctx.temp() && side.stream() != ctx.stream())
    );
    assert_blocked(&sides[9]);
    drop(stall);
    sides.join().unwrap();

    for join in [|sides: Fork| sides.join().unwrap(), drop] {
        let sides = ctx.fork(2).unwrap();
        let stall = Stall::new(sides[1].stream()).unwrap();
        join(sides);
        assert_blocked(&ctx);
        drop(stall);
        ctx.synchronize().unwrap();
    }
    assert_fails(ctx.fork(usize::MAX), ErrorKind::InvalidArgument, "up to 1024");
}

fn waiting_for_a_thread_or_for_all_leaves_other_streams_alone(device: &Device) {
    let ([dropped], own) = (contexts(device), ExecContext::for_thread(device).unwrap());
    let (stall, event) = (Stall::new(dropped.stream()).unwrap(), dropped.stream().record().unwrap());
    own.synchronize().unwrap();
    assert_blocked(&dropped);
    drop(dropped);
    // Enough new streams for the finished ones to be forgotten.
    (0..200).for_each(|_| drop(Stream::new(device).unwrap()));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| ExecContext::synchronize_all(device).unwrap());
        thread::sleep(std::time::Duration::from_millis(40));
        assert!(!waiter.is_finished());
        drop(stall);
    });
    assert!(event.is_complete().unwrap());

    if device.cuda_ordinal().is_some() {
        // Another library's stream, held back by a callback of its own.
        extern "C" fn nap(_: *mut std::ffi::c_void) {
            thread::sleep(std::time::Duration::from_secs(1));
        }
        let theirs = cudarc::driver::CudaContext::new(0).unwrap().new_stream().unwrap();
        // SAFETY: the stream is alive, and the callback only sleeps.
        unsafe {
            cudarc::driver::sys::cuLaunchHostFunc(theirs.cu_stream(), Some(nap), std::ptr::null_mut())
                .result()
                .unwrap();
            ExecContext::synchronize_all(device).unwrap();
            assert_eq!(
                cudarc::driver::sys::cuStreamQuery(theirs.cu_stream()),
                cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_READY
            );
        }
        theirs.synchronize().unwrap();
    }
}

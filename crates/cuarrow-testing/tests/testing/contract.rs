//! The resource-contract check catches a breach of each rule, and allows what the rules allow.

use std::backtrace::Backtrace;
use std::sync::Arc;
use std::{mem, panic, thread};

use arrow_schema::{Field, Schema};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_harness::assert_fails;
use cuarrow_harness::device_tests;
use cuarrow_memory::*;
use cuarrow_testing::*;

device_tests![
    rule_1_catches_a_temporary_that_is_kept,
    rule_2_catches_scratch_and_caches_on_out,
    rule_3_catches_a_result_that_lies_elsewhere,
    rule_4_catches_a_resource_that_was_not_given,
    rule_5_catches_leaks_panics_and_other_errors,
    a_failure_names_the_users_line_first_and_is_short,
    an_allocation_that_was_not_seen_is_blamed_on_the_line_of_the_check,
    sharing_inputs_wrapping_resources_and_recovering_are_allowed,
    empty_slices_and_the_devices_staging_are_allowed,
    checks_run_in_parallel_beside_other_allocations,
    from_host_and_ensure_on_keep_the_contract,
];

fn zeros(len: usize, ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
    BufferMut::zeroed(len, ctx, out).map(BufferMut::freeze)
}

#[track_caller]
fn assert_breaks<T: HoldsBuffers>(
    device: &Device,
    (rule, bytes, words): (u8, usize, &str),
    operation: impl FnMut(&ExecContext, &Resource) -> Result<T>,
) {
    let report = check_resource_contract(device, operation).unwrap();
    let [found] = &report.violations[..] else { panic!("{report}") };
    assert!((found.rule, found.bytes) == (rule, bytes) && found.detail.contains(words), "{report}");
    let message = report.to_string();
    assert!(first_line_named(&message) > 0 && message.lines().count() <= 3, "{message}");
}

fn rule_1_catches_a_temporary_that_is_kept(device: &Device) {
    let mut cache = Vec::new();
    assert_breaks(device, (1, 300, "`ctx.temp()` are still live"), |ctx, out| {
        cache.push(zeros(300, ctx, ctx.temp())?);
        zeros(10, ctx, out)
    });
    assert_breaks(device, (1, 70, "`ctx.staging()`"), |ctx, _| {
        zeros(70, ctx, ctx.staging()).map(|kept| cache.push(kept))
    });
}

fn rule_2_catches_scratch_and_caches_on_out(device: &Device) {
    assert_breaks(device, (2, 300, "used as a temporary"), |ctx, out| {
        zeros(300, ctx, out)?.slice(0, 10)?.copy(ctx, out)
    });
    // The result reuses the scratch block's address.
    assert_breaks(device, (2, 10, "used as a temporary"), |ctx, out| {
        zeros(10, ctx, out).map(drop).and_then(|()| zeros(10, ctx, out))
    });
    let mut cache = Vec::new();
    assert_breaks(device, (2, 40, "not in the result"), |ctx, out| {
        zeros(40, ctx, out).map(|kept| cache.push(kept))
    });
    assert_breaks(device, (2, 50, "after the result was dropped"), |ctx, out| {
        zeros(50, ctx, out).inspect(|kept| cache.push(kept.clone()))
    });
}

fn rule_3_catches_a_result_that_lies_elsewhere(device: &Device) {
    let other = Pool::builder(device).name("other").build().unwrap();
    assert_breaks(device, (3, 300, "lie on `ctx.temp()`"), |ctx, _| {
        zeros(300, ctx, ctx.temp())?.slice(300, 0)
    });
    assert_breaks(device, (3, 20, "lie on Pool \"other\""), |ctx, out| {
        Ok((zeros(1, ctx, out)?, zeros(20, ctx, &other)?))
    });
    assert_breaks(device, (3, 30, "lie on Pool \"other\""), |ctx, _| {
        thread::scope(|scope| scope.spawn(|| zeros(30, ctx, &other)).join().unwrap())
    });
}

fn rule_4_catches_a_resource_that_was_not_given(device: &Device) {
    assert_breaks(device, (4, 300, "taken from Pool"), |ctx, out| {
        let own = ExecContext::for_thread(ctx.device())?;
        zeros(300, &own, own.temp())?.copy(ctx, out)
    });
}

fn rule_5_catches_leaks_panics_and_other_errors(device: &Device) {
    assert_breaks(device, (5, 300, "leaked, when allocation 2 of 2 failed"), |ctx, out| {
        let scratch = mem::ManuallyDrop::new(zeros(300, ctx, ctx.temp())?);
        let result = zeros(10, ctx, out)?;
        drop(mem::ManuallyDrop::into_inner(scratch));
        Ok(result)
    });
    assert_breaks(device, (5, 10, "reported InvalidData"), |ctx, out| {
        zeros(10, ctx, out).map_err(|_| Error::new(ErrorKind::InvalidData, "hidden"))
    });
    assert_breaks(device, (5, 10, "panicked"), |ctx, out| {
        zeros(10, ctx, out).or_else(|_| panic::resume_unwind(Box::new(())))
    });
    assert_breaks(device, (5, 10, "lie on `ctx.temp()`"), |ctx, out| {
        zeros(10, ctx, out).or_else(|_| zeros(10, ctx, ctx.temp()))
    });
    let other = Pool::new(device).unwrap();
    assert_breaks(device, (5, 60, "taken from Pool"), |ctx, out| {
        zeros(10, ctx, out).inspect_err(|_| drop(zeros(60, ctx, &other)))
    });
    let broken = check_resource_contract(device, |ctx, out| zeros(1, ctx, out)?.slice(5, 5));
    assert_fails(broken, ErrorKind::InvalidArgument, "do not fit");
}

/// The line of this file that a message names first.
#[track_caller]
fn first_line_named(message: &str) -> u32 {
    let (file, rest) = message.split_once(':').unwrap();
    assert!(file.ends_with("tests/testing/contract.rs"), "{message}");
    rest.split_once(':').unwrap().0.parse().unwrap()
}

fn a_failure_names_the_users_line_first_and_is_short(device: &Device) {
    const ALLOCATES: u32 = line!() + 3;
    #[inline(never)]
    fn careless_operation(ctx: &ExecContext) -> Result<Buffer> {
        BufferMut::zeroed(4096, ctx, ctx.temp()).map(BufferMut::freeze)
    }
    let checks = line!() + 2;
    let check = || {
        assert_resource_contract(device, |ctx, _| {
            let mut buffers = Vec::new();
            while buffers.len() < 50 {
                buffers.push(careless_operation(ctx)?);
            }
            Ok(buffers)
        })
    };
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let failure = panic::catch_unwind(panic::AssertUnwindSafe(check));
    panic::set_hook(hook);
    let message = *failure.unwrap_err().downcast::<String>().unwrap();
    let lines: Vec<_> = message.lines().collect();
    assert!(
        lines[0].contains("rule 3 (the result lies on `out`, or existed before): 4,096 bytes"),
        "{message}"
    );
    assert!(lines.len() <= 8 && lines.contains(&"and 47 more"), "{message}");
    // A binary without debug information has no lines in its backtraces.
    if Backtrace::force_capture().to_string().contains("contract.rs:") {
        assert_eq!(first_line_named(&message), ALLOCATES, "{message}");
        assert_eq!(lines[1].rsplit_once("contract.rs:").unwrap().1, (checks + 3).to_string(), "{message}");
    } else {
        assert_eq!(first_line_named(&message), checks, "{message}");
    }
}

fn an_allocation_that_was_not_seen_is_blamed_on_the_line_of_the_check(device: &Device) {
    let other = Pool::new(device).unwrap();
    let on_another_thread = |ctx: &ExecContext, _: &Resource| {
        thread::scope(|scope| scope.spawn(|| zeros(30, ctx, &other)).join().unwrap())
    };
    let (report, line) = (check_resource_contract(device, on_another_thread), line!());
    assert_eq!(first_line_named(&report.unwrap().to_string()), line);
}

fn sharing_inputs_wrapping_resources_and_recovering_are_allowed(device: &Device) {
    let own = ExecContext::new(device).unwrap();
    let input = zeros(100, &own, own.temp()).unwrap();
    let report = assert_resource_contract(device, |ctx, out| {
        let scratch = Arena::new(ctx.temp(), 1 << 16)?;
        let optional = zeros(500, ctx, ctx.temp()).ok();
        let result = zeros(64, ctx, &scratch)?.copy(ctx, &Statistics::new(out))?;
        drop(optional);
        Ok((input.slice(1, 2)?, vec![result, zeros(0, ctx, ctx.temp())?], 7))
    });
    assert_eq!(
        (report.out.current_bytes, report.temp.peak_bytes, report.allocations),
        (64, (1 << 16) + 500, 3)
    );
}

fn empty_slices_and_the_devices_staging_are_allowed(device: &Device) {
    assert_resource_contract(device, |ctx, out| {
        Ok((zeros(256, ctx, out)?.slice(256, 0)?, zeros(256, ctx, out)?))
    });
    assert_resource_contract(device, |ctx, out| {
        Buffer::from_host(&[1], &ExecContext::builder(device).temp(ctx.temp()).build()?, out)
    });
}

fn checks_run_in_parallel_beside_other_allocations(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    thread::scope(|scope| {
        let check =
            |len| assert_resource_contract(device, |ctx, out| zeros(len, ctx, ctx.temp())?.copy(ctx, out));
        let checks =
            [1, 2, 3, 4].map(|len| scope.spawn(move || (0..10).all(|_| check(len).out.total_bytes == len)));
        while checks.iter().any(|check| !check.is_finished()) {
            zeros(8, &ctx, ctx.temp()).unwrap();
        }
        assert!(checks.into_iter().all(|check| check.join().unwrap()));
    });
}

fn from_host_and_ensure_on_keep_the_contract(device: &Device) {
    let (own, mut generator) = (ExecContext::new(device).unwrap(), Generator::new(0));
    for data_type in data_types() {
        let batch = generator.batch(&Arc::new(Schema::new(vec![Field::new("x", data_type, true)])), 20);
        let uploaded =
            assert_resource_contract(device, |ctx, out| DeviceRecordBatch::from_host(&batch, ctx, out));
        assert_eq!(uploaded.temp.total_bytes, 0);
        let elsewhere = DeviceRecordBatch::from_host(&batch, &own, own.temp()).unwrap();
        let copied = assert_resource_contract(device, |ctx, out| elsewhere.ensure_on(ctx, out));
        let escaped = assert_resource_contract(device, |ctx, out| {
            DeviceRecordBatch::from_host(&batch, ctx, ctx.temp())?.ensure_on(ctx, out)
        });
        assert_eq!([copied.out, escaped.out], [uploaded.out; 2]);
    }
}

//! The resource-contract check: whether an operation allocates from the right resources, and leaks nothing.

mod journal;
mod report;

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuarrow_base::{Mutex, sleep_while};
use cuarrow_column::HoldsBuffers;
use cuarrow_memory::diagnostics::{Audit, CallSite, ListLines};
use cuarrow_memory::{Device, Direct, ErrorKind, ExecContext, Pool, Resource, Result, Statistics, Tracking};
pub use report::{ContractReport, Violation};

use self::journal::{Entry, Journal, RecordingResource, Source};

/// How long memory may stay live after the result has been dropped, before it counts as a leak.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

/// Describes the code that asked for a check, so that violations can name its lines.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The line that called the check, as `file:line`. A violation whose own line is not known gets this one.
    pub location: String,
    /// Lists the running lines of an operation in another language. With `None`, Rust backtraces are used.
    pub list_lines: Option<ListLines>,
}

/// Checks that an operation puts its result on `out` and its temporaries on the context's resources, by five
/// rules:
///
/// 1. Every temporary has been deallocated, in stream order, when it returns.
/// 2. Every allocation taken from `out` is held by the result.
/// 3. Every buffer of the result lies on `out`, or existed before the call.
/// 4. The calling thread made no buffer on any other resource, staging pools aside. Raw calls of
///    [`Resource::allocate`] on other resources are not seen.
/// 5. With each allocation failing in turn, the call reports `OutOfMemory` or succeeds, and leaks nothing.
///
/// The operation is called once, and then once more for each allocation that it made. It gets resources of
/// its own, so checks may run in parallel.
///
/// # Panics
///
/// If a rule is broken, naming your file and line, the rule and the bytes; or if the
/// operation fails although it has all the memory that it asks for.
///
/// ```
/// use cuarrow_memory::{Buffer, Device};
/// use cuarrow_testing::assert_resource_contract;
///
/// let report = assert_resource_contract(&Device::detect(), |ctx, out| {
///     let scratch = Buffer::from_host(&[1; 1000], ctx, ctx.temp())?;
///     scratch.slice(0, 10)?.copy(ctx, out)
/// });
/// assert_eq!((report.out.current_bytes, report.temp.peak_bytes), (10, 1000));
/// ```
#[track_caller]
pub fn assert_resource_contract<T: HoldsBuffers>(
    device: &Device,
    operation: impl FnMut(&ExecContext, &Resource) -> Result<T>,
) -> ContractReport {
    match check_resource_contract(device, operation) {
        Ok(report) if report.violations.is_empty() => report,
        Ok(report) => panic!("{report}"),
        Err(error) => panic!("{}: the resource contract could not be checked: {error}", callers_line()),
    }
}

/// As [`assert_resource_contract`], but returns the violations in the report.
///
/// Rule 5 is checked only if the other rules hold, and only until one failed allocation breaks it. This
/// returns an error if the operation fails although no allocation did, or if the device fails.
#[track_caller]
pub fn check_resource_contract<T: HoldsBuffers>(
    device: &Device,
    operation: impl FnMut(&ExecContext, &Resource) -> Result<T>,
) -> Result<ContractReport> {
    check_resource_contract_for(&Caller { location: callers_line(), list_lines: None }, device, operation)
}

#[track_caller]
fn callers_line() -> String {
    let caller = Location::caller();
    format!("{}:{}", caller.file(), caller.line())
}

/// As [`check_resource_contract`], for a binding in another language. `caller` supplies the source lines that
/// the violations name.
pub fn check_resource_contract_for<T: HoldsBuffers>(
    caller: &Caller,
    device: &Device,
    mut operation: impl FnMut(&ExecContext, &Resource) -> Result<T>,
) -> Result<ContractReport> {
    let pool = Pool::new(device)?;
    let base = ExecContext::builder(device).temp(&pool).build()?;

    let run = Run::new(caller, &base, None)?;
    let (audit, result) = run.call(&mut operation);
    let (out, temp, allocations) =
        (run.out_usage.usage(), run.temp_usage.usage(), run.journal.lock().requests);
    let mut violations = run.check_result(audit, result?);
    base.synchronize()?;

    for request in 1..=allocations {
        if !violations.is_empty() {
            break;
        }
        let run = Run::new(caller, &base, Some(request))?;
        violations =
            run.check_failed_run(panic::catch_unwind(AssertUnwindSafe(|| run.call(&mut operation))).ok());
        for violation in &mut violations {
            violation.rule = 5;
            violation.detail += &format!(", when allocation {request} of {allocations} failed");
        }
        base.synchronize()?;
    }
    Ok(ContractReport { out, temp, allocations, violations })
}

/// One call of the operation, on resources that record its allocations.
struct Run {
    caller: Caller,
    ctx: ExecContext,
    out: Resource,
    out_usage: Statistics,
    temp_usage: Statistics,
    /// Catches bad frees before they reach the pool.
    trackers: [Tracking; 2],
    journal: Arc<Mutex<Journal>>,
}

impl Run {
    fn new(caller: &Caller, base: &ExecContext, request_to_fail: Option<usize>) -> Result<Self> {
        // An operation that validates a host-device column before uploading it to a GPU uses the host
        // device's staging pool.
        let host = ExecContext::builder(&Device::host()).temp(&Direct::new(&Device::host())).build()?;
        let staging = vec![base.staging().clone(), host.staging().clone()];
        let journal = Arc::new(Mutex::new(Journal { request_to_fail, staging, ..Journal::default() }));
        let recording = |source, upstream: &Resource| {
            Resource::new(RecordingResource {
                source,
                upstream: upstream.clone(),
                journal: journal.clone(),
                list_lines: caller.list_lines,
            })
        };
        let [out_usage, temp_usage] = [(); 2].map(|()| Statistics::new(base.temp()));
        let trackers = [&out_usage, &temp_usage].map(|usage| Tracking::new(usage));
        let ctx = ExecContext::builder(base.device())
            .stream(base.stream())
            .temp(&recording(Source::Temp, &trackers[1]))
            .staging(&recording(Source::Staging, base.staging()))
            .build()?;
        let out = recording(Source::Out, &trackers[0]);
        Ok(Self { caller: caller.clone(), ctx, out, out_usage, temp_usage, trackers, journal })
    }

    fn call<T>(
        &self,
        operation: &mut impl FnMut(&ExecContext, &Resource) -> Result<T>,
    ) -> (Audit, Result<T>) {
        let (journal, list_lines) = (self.journal.clone(), self.caller.list_lines);
        Audit::run(
            move |allocation, resource| Journal::observe(&journal, allocation, resource, list_lines),
            || operation(&self.ctx, &self.out),
        )
    }

    /// Checks rules 1 to 4, and drops the result.
    fn check_result(&self, audit: Audit, result: impl HoldsBuffers) -> Vec<Violation> {
        let journal = self.journal.lock();
        let (mut violations, mut held) = (Vec::new(), BTreeSet::new());
        result.for_each_buffer(&mut |buffer| {
            let (address, len) = (buffer.allocation().start, buffer.allocation().len());
            if audit.existed_before(buffer) || len == 0 {
                return;
            }
            let is_on_other_resource =
                |entry: &Entry| entry.address == address && matches!(entry.source, Source::Other(_));
            match journal
                .containing(address, len)
                .or_else(|| journal.entries.iter().rposition(is_on_other_resource))
            {
                Some(index) => _ = held.insert(index),
                None => {
                    let place =
                        buffer.resource().map_or("foreign memory".into(), |resource| format!("{resource:?}"));
                    let detail = format!("of the result lie on {place}");
                    violations.push(self.violation(3, len, None, detail));
                }
            }
        });
        let live: BTreeSet<_> = journal.live.values().collect();
        for (index, entry) in journal.entries.iter().enumerate() {
            let mut add = |rule, detail: String| violations.push(self.entry_violation(rule, entry, detail));
            match (&entry.source, held.contains(&index), live.contains(&index)) {
                (Source::Out, true, _) | (Source::Temp | Source::Staging, false, false) => {}
                (Source::Out, false, true) => add(2, "from `out` are live, but not in the result".into()),
                (Source::Out, false, false) => add(2, "from `out` were used as a temporary".into()),
                (source, true, _) => add(3, format!("of the result lie on {}", name(source))),
                (Source::Other(_), false, _) => violations.push(self.other_resource_violation(entry)),
                (source, false, true) => add(1, format!("from {} are still live", name(source))),
            }
        }
        drop(journal);
        drop(result);
        if violations.is_empty() {
            violations = self.leaks(2, "are still live after the result was dropped");
        }
        violations.extend(self.bad_frees());
        violations
    }

    /// Checks a call in which one allocation was set to fail. `outcome` is `None` if the call panicked.
    fn check_failed_run(&self, outcome: Option<(Audit, Result<impl HoldsBuffers>)>) -> Vec<Violation> {
        let wrong_outcome = match outcome {
            Some((audit, Ok(result))) => return self.check_result(audit, result),
            Some((_, Err(error))) if error.kind() == ErrorKind::OutOfMemory => None,
            Some((_, Err(error))) => {
                let error = format!("{error:?}");
                Some(format!(
                    "were refused, and the call reported {}",
                    error.lines().next().unwrap_or_default()
                ))
            }
            None => Some("were refused, and the call panicked".into()),
        };
        let journal = self.journal.lock();
        let on_other_resources =
            journal.entries.iter().filter(|entry| matches!(entry.source, Source::Other(_)));
        let (on_other_resources, failed): (Vec<_>, _) = (
            on_other_resources.map(|entry| self.other_resource_violation(entry)).collect(),
            journal.failed.clone(),
        );
        drop(journal);
        let wrong_outcome = wrong_outcome.map(|detail| match &failed {
            Some(entry) => self.entry_violation(5, entry, detail),
            None => self.violation(5, 0, None, detail),
        });
        wrong_outcome
            .into_iter()
            .chain(on_other_resources)
            .chain(self.leaks(5, "leaked"))
            .chain(self.bad_frees())
            .collect()
    }

    fn leaks(&self, rule: u8, what: &str) -> Vec<Violation> {
        // A result that came through Arrow's C interface may be released by a background thread, once its streams have finished.
        sleep_while(Instant::now() + RELEASE_TIMEOUT, || !self.journal.lock().live.is_empty());
        let journal = self.journal.lock();
        let leaks = journal.live.values().map(|&index| &journal.entries[index]);
        leaks
            .map(|entry| self.entry_violation(rule, entry, format!("from {} {what}", name(&entry.source))))
            .collect()
    }

    fn bad_frees(&self) -> impl Iterator<Item = Violation> {
        let bad_frees = self.trackers.iter().flat_map(Tracking::bad_frees);
        bad_frees.map(|bad| self.violation(1, bad.size, None, format!("were the subject of {bad}")))
    }

    fn other_resource_violation(&self, entry: &Entry) -> Violation {
        self.entry_violation(4, entry, format!("were taken from {}", name(&entry.source)))
    }

    fn entry_violation(&self, rule: u8, entry: &Entry, detail: String) -> Violation {
        self.violation(rule, entry.size, Some(&entry.call_site), detail)
    }

    fn violation(&self, rule: u8, bytes: usize, call_site: Option<&CallSite>, detail: String) -> Violation {
        let mut lines = call_site.map(CallSite::lines).unwrap_or_default().into_iter();
        let location = lines.next().unwrap_or_else(|| self.caller.location.clone());
        Violation {
            rule,
            bytes,
            detail,
            location,
            callers: lines.collect(),
            backtrace: call_site.and_then(CallSite::backtrace),
        }
    }
}

fn name(source: &Source) -> &str {
    match source {
        Source::Out => "`out`",
        Source::Temp => "`ctx.temp()`",
        Source::Staging => "`ctx.staging()`",
        Source::Other(name) => name,
    }
}

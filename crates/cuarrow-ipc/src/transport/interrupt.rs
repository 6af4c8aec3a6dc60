//! Lets a language's runtime interrupt a wait, as Python does for Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind, Result};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Check {
    is_interrupted: fn() -> bool,
    /// When to call `is_interrupted` next. `None` until the first wait.
    due: Option<Instant>,
}

thread_local!(static CHECK: Cell<Option<Check>> = const { Cell::new(None) });

/// Runs `work` on this thread, and makes its waits for a peer interruptible.
///
/// During such a wait, `is_interrupted` is called every 50 ms. If it returns true, the wait fails with
/// [`ErrorKind::TimedOut`].
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CHECK.set(self.0);
        }
    }
    let _restore = Restore(CHECK.replace(Some(Check { is_interrupted, due: None })));
    work()
}

/// Fails if a check is due and reports an interrupt. Otherwise, shortens `sleep` so that it ends in time for the next
/// check.
pub(super) fn check_and_limit_sleep(sleep: Option<Duration>) -> Result<Option<Duration>> {
    let Some(check) = CHECK.get() else { return Ok(sleep) };
    let now = Instant::now();
    if check.due.is_none_or(|due| due <= now) {
        CHECK.set(Some(Check { due: Some(now + CHECK_INTERVAL), ..check }));
        if check.due.is_some() && (check.is_interrupted)() {
            return Err(Error::new(ErrorKind::TimedOut, "the wait was interrupted"));
        }
    }
    Ok(Some(sleep.map_or(CHECK_INTERVAL, |sleep| sleep.min(CHECK_INTERVAL))))
}

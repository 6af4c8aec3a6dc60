//! Letting a language's runtime break into a wait, as Python does for Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind, Result};

const PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
struct Check {
    is_interrupted: fn() -> bool,
    /// None until the first wait.
    due: Option<Instant>,
}

thread_local!(static CHECK: Cell<Option<Check>> = const { Cell::new(None) });

/// Runs `work`. While it waits for a peer, `is_interrupted` is called every 50 ms, and can end the wait as a timeout does.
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

/// Cuts a sleep short enough for the next check.
pub(super) fn shorten(sleep: Option<Duration>) -> Result<Option<Duration>> {
    let Some(check) = CHECK.get() else { return Ok(sleep) };
    let now = Instant::now();
    if check.due.is_none_or(|due| due <= now) {
        CHECK.set(Some(Check { due: Some(now + PERIOD), ..check }));
        if check.due.is_some() && (check.is_interrupted)() {
            return Err(Error::new(ErrorKind::TimedOut, "the wait was interrupted"));
        }
    }
    Ok(Some(sleep.map_or(PERIOD, |sleep| sleep.min(PERIOD))))
}

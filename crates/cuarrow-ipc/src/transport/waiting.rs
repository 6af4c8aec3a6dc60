//! How long a wait lasts, and whether it sleeps.

use std::time::{Duration, Instant};

use cuarrow_memory::{Error, ErrorKind, Result};

use super::interrupt;

/// When a wait gives up, if ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    /// How long to sleep, if that is limited. Fails when no time is left, saying what was `awaited`.
    ///
    /// This may run a signal handler, so call it with no lock held.
    pub(crate) fn remaining(self, awaited: &str) -> Result<Option<Duration>> {
        match self.0.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => {
                Err(Error::new(ErrorKind::TimedOut, format!("timed out waiting for {awaited}")))
            }
            left => interrupt::shorten(left),
        }
    }
}

/// Has a wait keep checking for a while before it sleeps, as long as waits have been that short.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spin {
    limit: Duration,
    was_last_short: bool,
}

impl Spin {
    /// For a wait whose peer answers at once if it is running: several times as long as it takes to wake up.
    pub(crate) const BRIEF: Duration = Duration::from_micros(200);

    pub(crate) fn never() -> Self {
        Self::up_to(Duration::ZERO)
    }

    pub(crate) fn up_to(limit: Duration) -> Self {
        Self { limit, was_last_short: true }
    }

    /// Whether a wait should still spin. The first call notes when it `began`.
    pub(super) fn goes_on(self, began: &mut Option<Instant>) -> bool {
        let now = Instant::now();
        now - *began.get_or_insert(now) < self.limit && self.was_last_short
    }

    /// Takes the time at which a wait began that is now over.
    pub(super) fn learn(&mut self, began: Instant) {
        self.was_last_short = began.elapsed() < self.limit;
    }
}

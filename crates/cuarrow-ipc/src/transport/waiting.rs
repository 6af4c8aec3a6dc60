//! How long a wait may last, and whether it spins or sleeps.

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

    /// How long the caller may sleep, or `None` for no limit. If no time is left, fails with an error that names what
    /// was `awaited`.
    ///
    /// This may run a signal handler, so call it with no lock held.
    pub(crate) fn remaining(self, awaited: &str) -> Result<Option<Duration>> {
        match self.0.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => {
                Err(Error::new(ErrorKind::TimedOut, format!("timed out waiting for {awaited}")))
            }
            left => interrupt::check_and_limit_sleep(left),
        }
    }
}

/// Decides whether a wait spins before it sleeps. It spins for up to `limit`, unless the previous wait took longer than
/// that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spin {
    limit: Duration,
    was_last_short: bool,
}

impl Spin {
    /// A limit for waits on a peer that answers at once if it is running. It is several times as long as a thread takes
    /// to wake.
    pub(crate) const BRIEF: Duration = Duration::from_micros(200);

    pub(crate) fn never() -> Self {
        Self::up_to(Duration::ZERO)
    }

    pub(crate) fn up_to(limit: Duration) -> Self {
        Self { limit, was_last_short: true }
    }

    /// Whether a wait should keep spinning. The first call sets `began` to the current time.
    pub(super) fn should_spin(self, began: &mut Option<Instant>) -> bool {
        let now = Instant::now();
        now - *began.get_or_insert(now) < self.limit && self.was_last_short
    }

    /// Records that a wait which started at `began` has ended.
    pub(super) fn record_wait(&mut self, began: Instant) {
        self.was_last_short = began.elapsed() < self.limit;
    }
}

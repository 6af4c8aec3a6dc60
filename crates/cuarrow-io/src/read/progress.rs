//! A line on the terminal that shows the progress of a long load.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use cuarrow_base::Count;

/// A load that takes less time than this shows nothing.
const DELAY: Duration = Duration::from_millis(500);
/// Returns to the start of the line, and clears it.
const CLEAR: &str = "\r\x1b[K";

/// The line is cleared on drop. A failure to draw it does not stop the load.
pub(super) struct Progress<W: Write = io::Stderr> {
    terminal: Option<W>,
    name: String,
    visible_from: Instant,
    shown: Option<String>,
}

impl Progress {
    /// The line is drawn only if `is_wanted` is set, and standard error is a terminal.
    pub(super) fn on_terminal(name: &str, is_wanted: bool) -> Self {
        let terminal = Some(io::stderr()).filter(|terminal| is_wanted && terminal.is_terminal());
        Self { terminal, name: name.into(), visible_from: Instant::now() + DELAY, shown: None }
    }
}

impl<W: Write> Progress<W> {
    /// Shows that `done` of `all` the work is done. If `all` is unknown, `done` counts bytes.
    pub(super) fn show(&mut self, done: u64, all: Option<u64>) {
        let Some(terminal) = self.terminal.as_mut().filter(|_| Instant::now() >= self.visible_from) else {
            return;
        };
        let text = match all {
            Some(all) => format!("{}%", (done.saturating_mul(100) / all.max(1)).min(100)),
            None => format!("{} MiB", Count((done >> 20) as usize)),
        };
        if self.shown.as_ref() != Some(&text) {
            _ = write!(terminal, "{CLEAR}loading {}: {}", self.name, self.shown.insert(text));
        }
    }

    pub(super) fn clear(&mut self) {
        if let (Some(terminal), Some(_)) = (&mut self.terminal, self.shown.take()) {
            _ = write!(terminal, "{CLEAR}");
        }
    }
}

impl<W: Write> Drop for Progress<W> {
    fn drop(&mut self) {
        self.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_load_is_drawn_and_only_as_it_changes() {
        let drawn = |delay| {
            let mut terminal = Vec::new();
            let mut progress = Progress {
                terminal: Some(&mut terminal),
                name: "x".into(),
                visible_from: Instant::now() + delay,
                shown: None,
            };
            [500, 501, 2000].into_iter().for_each(|done| progress.show(done, Some(1000)));
            drop(progress);
            String::from_utf8(terminal).unwrap().replace(CLEAR, "|")
        };
        assert_eq!(
            [Duration::ZERO, Duration::from_secs(3600)].map(drawn),
            ["|loading x: 50%|loading x: 100%|", ""]
        );
    }
}

//! Finding the user's own lines among the calls that led to an allocation.

use std::backtrace::Backtrace;
use std::env;
use std::path::Path;
use std::sync::Arc;

/// Lists the user's lines that are running on this thread, as `file:line`, innermost first.
pub type ListLines = fn() -> Vec<String>;

/// The crates whose frames are not the user's.
const OWN_CRATES: [&str; 5] =
    ["cuarrow-memory", "cuarrow-column", "cuarrow-compute", "cuarrow-ipc", "cuarrow-testing"];

/// The code that asked for a check.
#[derive(Clone, Debug)]
pub struct Caller {
    /// Where it did so, as `file:line`. A violation that has no line of its own gets this one.
    pub location: String,
    /// For an operation in another language, whose lines a Rust backtrace does not have.
    pub list_lines: Option<ListLines>,
}

/// Where an allocation was made.
#[derive(Clone, Debug)]
pub(super) enum Origin {
    /// Its symbols are slow to look up, so that is left until a rule is broken.
    Backtrace(Arc<Backtrace>),
    Lines(Vec<String>),
}

impl Origin {
    pub(super) fn capture(list_lines: Option<ListLines>) -> Self {
        match list_lines {
            Some(list_lines) => Self::Lines(list_lines()),
            None => Self::Backtrace(Arc::new(Backtrace::force_capture())),
        }
    }

    pub(super) fn backtrace(&self) -> Option<Arc<Backtrace>> {
        match self {
            Self::Backtrace(backtrace) => Some(backtrace.clone()),
            Self::Lines(_) => None,
        }
    }

    /// The user's lines, innermost first. A program without debug information has none.
    pub(super) fn lines(&self) -> Vec<String> {
        match self {
            // Stable Rust gives frames only as text. The alternate form has whole paths.
            Self::Backtrace(backtrace) => users_lines(&format!("{backtrace:#}")),
            Self::Lines(lines) => lines.clone(),
        }
    }
}

/// From the user's innermost frame, up to the check that called the operation.
fn users_lines(backtrace: &str) -> Vec<String> {
    let here = env::current_dir().unwrap_or_default();
    let mut lines: Vec<_> = backtrace
        .lines()
        .filter_map(file_and_line)
        .skip_while(|(file, _)| !is_users(file))
        .take_while(|(file, _)| !is_source_of("cuarrow-testing", file))
        .filter(|(file, _)| is_users(file))
        .map(|(file, line)| {
            let file = Path::new(file);
            format!("{}:{line}", file.strip_prefix(&here).unwrap_or(file).display())
        })
        .collect();
    lines.dedup();
    lines
}

/// Reads `at src/main.rs:12:5`, in which the column is optional.
fn file_and_line(text: &str) -> Option<(&str, &str)> {
    let place = text.trim_start().strip_prefix("at ")?;
    let (file, numbers) = place.split_at(place.rfind(".rs:")? + ".rs".len());
    Some((file, numbers.split(':').nth(1)?))
}

fn is_users(file: &str) -> bool {
    const LIBRARIES: [&str; 4] = ["/rustc/", "/rust/deps/", "/rustlib/src/", "/registry/src/"];
    !LIBRARIES.iter().any(|folder| file.contains(folder))
        && !OWN_CRATES.iter().any(|name| is_source_of(name, file))
}

/// A crate's folder has its name, and perhaps its version.
fn is_source_of(name: &str, file: &str) -> bool {
    let folder = file.rsplit_once("/src/").and_then(|(root, _)| root.rsplit('/').next());
    let version = folder.and_then(|folder| folder.strip_prefix(name));
    matches!(version, Some("" | concat!("-", env!("CARGO_PKG_VERSION"))))
}

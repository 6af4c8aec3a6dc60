//! Finding the user's own lines among the calls that led to an allocation.

use std::backtrace::Backtrace;
use std::env;
use std::path::Path;
use std::sync::Arc;

/// A function that lists the lines of the user's program that are running on this thread, as `file:line`,
/// innermost first. A binding for another language supplies one, since a Rust backtrace does not have that
/// language's lines.
pub type ListLines = fn() -> Vec<String>;

/// The crates whose frames are not the user's.
const OWN_CRATES: [&str; 8] = [
    "cuarrow",
    "cuarrow-base",
    "cuarrow-memory",
    "cuarrow-column",
    "cuarrow-compute",
    "cuarrow-io",
    "cuarrow-ipc",
    "cuarrow-testing",
];

/// The calls that led to an allocation.
#[derive(Clone, Debug)]
pub enum CallSite {
    /// A Rust backtrace. Its symbols are slow to look up, so that is left until a report needs them.
    Backtrace(Arc<Backtrace>),
    /// The lines of a program in another language, which a Rust backtrace does not have.
    Lines(Vec<String>),
}

impl CallSite {
    /// Captures this thread's current calls: the lines from `list_lines` if it is given, and otherwise a Rust
    /// backtrace.
    pub fn capture(list_lines: Option<ListLines>) -> Self {
        match list_lines {
            Some(list_lines) => Self::Lines(list_lines()),
            None => Self::Backtrace(Arc::new(Backtrace::force_capture())),
        }
    }

    /// The whole backtrace, or `None` if the calls are in another language.
    pub fn backtrace(&self) -> Option<Arc<Backtrace>> {
        match self {
            Self::Backtrace(backtrace) => Some(backtrace.clone()),
            Self::Lines(_) => None,
        }
    }

    /// The user's lines, innermost first. A program without debug information has none.
    pub fn lines(&self) -> Vec<String> {
        match self {
            // Stable Rust gives frames only as text. The alternate form has whole paths.
            Self::Backtrace(backtrace) => users_lines(&format!("{backtrace:#}")),
            Self::Lines(lines) => lines.clone(),
        }
    }

    /// As [`lines`](Self::lines), or the user's functions if the program has no debug information.
    pub(crate) fn frames(&self) -> Vec<String> {
        match (self.lines(), self) {
            (lines, Self::Backtrace(backtrace)) if lines.is_empty() => {
                users_functions(&backtrace.to_string())
            }
            (lines, _) => lines,
        }
    }
}

/// The user's lines in a printed backtrace, from the innermost up to the frame of `cuarrow-testing`, if there
/// is one.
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

/// The user's functions in a printed backtrace, whose frames look like `12: my_crate::load`.
fn users_functions(backtrace: &str) -> Vec<String> {
    let is_users = |function: &&str| {
        let name =
            function.trim_start_matches(['<', '&']).split_once("::").map(|(name, _)| name.replace('_', "-"));
        name.is_some_and(|name| {
            !name.contains(' ')
                && !["std", "core", "alloc"].iter().chain(&OWN_CRATES).any(|other| *other == name)
        })
    };
    let frames = backtrace.lines().filter_map(|line| line.trim_start().split_once(": "));
    let functions =
        frames.filter(|(number, _)| number.parse::<usize>().is_ok()).map(|(_, function)| function);
    functions.filter(is_users).map(Into::into).collect()
}

/// Parses a line such as `at src/main.rs:12:5`. The column is optional.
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

/// Whether `file` is a source file of the crate `name`. The crate's folder has that name, with or without the
/// version.
fn is_source_of(name: &str, file: &str) -> bool {
    let folder = file.rsplit_once("/src/").and_then(|(root, _)| root.rsplit('/').next());
    let version = folder.and_then(|folder| folder.strip_prefix(name));
    matches!(version, Some("" | concat!("-", env!("CARGO_PKG_VERSION"))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_frames_of_every_library_crate_are_not_the_users() {
        let backtrace = "   0: cuarrow_base::cores::map_on_cores
             at /build/crates/cuarrow-base/src/cores.rs:46:5
   1: cuarrow::read_all::ReadAll::read_all
             at /build/crates/cuarrow/src/read_all.rs:20:9
   2: my_app::main
             at /build/cuarrow-app/src/main.rs:7:1";
        assert_eq!(users_lines(backtrace), ["/build/cuarrow-app/src/main.rs:7"]);
        assert_eq!(users_functions(backtrace), ["my_app::main"]);
    }

    #[test]
    fn without_debug_information_the_users_functions_are_found() {
        let backtrace =
            "   0: <cuarrow_memory::adaptors::Adapted<A> as cuarrow_memory::MemoryResource>::allocate
   1: cuarrow_io::read
   2: <my_app::Cache as core::default::Default>::default
   3: <F as core::ops::FnOnce<A>>::call_once
   4: my_app::main
   5: std::rt::lang_start_internal
             at /rustc/0/library/std/src/rt.rs:175:24
   6: __libc_start_main";
        assert_eq!(
            users_functions(backtrace),
            ["<my_app::Cache as core::default::Default>::default", "my_app::main"]
        );
    }
}

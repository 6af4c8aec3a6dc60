//! Allocation logs in RMM's CSV format: writing and parsing their lines, and replaying them.

pub(crate) mod file;
mod replay;

use std::fmt;
use std::time::{Duration, SystemTime};

pub use replay::{ReplayLog, ReplaySample};

use crate::stream::Stream;

pub(crate) const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Allocate,
    Failure,
    Free,
}

const ACTIONS: [(Action, &str); 3] =
    [(Action::Allocate, "allocate"), (Action::Failure, "allocate failure"), (Action::Free, "free")];

/// One line of a log.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Record {
    thread: u64,
    /// The time since midnight, in UTC.
    time: Duration,
    action: Action,
    pointer: usize,
    size: usize,
    stream: usize,
}

impl Record {
    pub(crate) fn now(action: Action, pointer: usize, size: usize, stream: &Stream) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = Duration::new(time.as_secs() % DAY.as_secs(), time.subsec_nanos());
        let thread = rustix::thread::gettid().as_raw_nonzero().get() as u64;
        Self { thread, time, action, pointer, size, stream: stream.id() }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { thread, time, action, pointer, size, stream } = self;
        let (seconds, action) = (time.as_secs(), ACTIONS[*action as usize].1);
        write!(
            f,
            "{thread},{:02}:{:02}:{:02}.{:06},",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60,
            time.subsec_micros()
        )?;
        write!(f, "{action},{pointer:#x},{size},{stream:#x}")
    }
}

impl Record {
    /// Takes the fields in the order of [`HEADER`]. An error says what is wrong with them.
    fn parse([thread, time, action, pointer, size, stream]: [&str; 6]) -> Result<Self, String> {
        let bad = |name, text: &str| format!("{text:?} is not {name}");
        Ok(Self {
            thread: thread.parse().map_err(|_| bad("a thread's number", thread))?,
            time: parse_time(time).ok_or_else(|| bad("a time of day", time))?,
            action: ACTIONS
                .iter()
                .find(|(_, name)| *name == action)
                .ok_or_else(|| bad("an action", action))?
                .0,
            pointer: parse_pointer(pointer).ok_or_else(|| bad("a pointer", pointer))?,
            size: size.parse().map_err(|_| bad("a size", size))?,
            stream: parse_pointer(stream).ok_or_else(|| bad("a stream", stream))?,
        })
    }
}

/// Parses a time of day. Older releases of RMM put a colon before the fraction of a second, and tools that
/// save a log again change the fraction's length.
fn parse_time(text: &str) -> Option<Duration> {
    let mut parts = text.splitn(4, [':', '.']);
    let mut part = |limit| parts.next()?.parse().ok().filter(|&part: &u64| part < limit);
    let seconds = part(24)? * 3600 + part(60)? * 60 + part(61)?;
    let nanoseconds = format!("{:0<9.9}", parts.next().unwrap_or_default()).parse().ok()?;
    Some(Duration::new(seconds, nanoseconds))
}

/// Parses a pointer as C's `%p` prints it.
fn parse_pointer(text: &str) -> Option<usize> {
    if text == "(nil)" { Some(0) } else { usize::from_str_radix(text.trim_start_matches("0x"), 16).ok() }
}

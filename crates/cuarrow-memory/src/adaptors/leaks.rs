//! Formatting a list of live allocations as a leak report.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cuarrow_base::Count;

use super::LiveAllocation;
use crate::call_site::CallSite;

const MAX_ENTRIES_SHOWN: usize = 20;
const MAX_CALLERS_SHOWN: usize = 3;

/// What the allocations of one entry have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    /// The user's innermost line, as `file:line`.
    Location(String),
    /// The allocation's size, if the line is not known.
    Size(usize),
}

struct Entry<'a> {
    oldest: &'a LiveAllocation,
    bytes: usize,
    count: usize,
    /// The bytes allocated through each chain of callers.
    callers: BTreeMap<Vec<String>, usize>,
}

/// Formats allocations as a leak report, as [`Tracking::leak_report`](crate::Tracking::leak_report) does
/// below its first line. `live` must have the oldest allocation first.
///
/// The report has one entry for each line of code that allocated, with the most bytes first. Allocations
/// whose line is not known are grouped by size. After 20 entries, the rest are summed in one line.
pub fn describe_leaks(live: &[LiveAllocation]) -> String {
    let mut entries = BTreeMap::new();
    for allocation in live {
        let size = allocation.layout.size();
        let mut frames = allocation.call_site.as_ref().map(CallSite::frames).unwrap_or_default().into_iter();
        let key = frames.next().map_or(Key::Size(size), Key::Location);
        let empty = Entry { oldest: allocation, bytes: 0, count: 0, callers: BTreeMap::new() };
        let entry = entries.entry(key).or_insert(empty);
        (entry.bytes, entry.count) = (entry.bytes + size, entry.count + 1);
        *entry.callers.entry(frames.take(MAX_CALLERS_SHOWN).collect()).or_default() += size;
    }
    let has_locations = entries.keys().any(|key| matches!(key, Key::Location(_)));
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by_key(|(_, entry)| Reverse(entry.bytes));
    let rest = entries.split_off(entries.len().min(MAX_ENTRIES_SHOWN));
    let mut lines: Vec<_> = entries.iter().map(|(key, entry)| entry.describe(key)).collect();
    if !rest.is_empty() {
        let (bytes, count) =
            rest.iter().fold((0, 0), |sum, (_, entry)| (sum.0 + entry.bytes, sum.1 + entry.count));
        lines.push(format!("and {} more bytes in {}", Count(bytes), allocations(count)));
    }
    if !has_locations && live.iter().any(|leak| leak.backtrace.is_some()) {
        lines.push("The backtraces name none of your code. To see it, build with debug information and do not strip.".into());
    }
    lines.join("\n")
}

impl Entry<'_> {
    fn describe(&self, key: &Key) -> String {
        let total = format!("{} bytes in {}", Count(self.bytes), allocations(self.count));
        let LiveAllocation { number, address, .. } = self.oldest;
        let mut text = match key {
            Key::Location(place) => format!("{place}: {total}"),
            Key::Size(_) if self.count == 1 => {
                format!("allocation {number}: {} bytes at {address:#x}", Count(self.bytes))
            }
            Key::Size(size) => {
                format!("{total} of {} bytes each, from allocation {number} at {address:#x}", Count(*size))
            }
        };
        let largest = self.callers.iter().max_by_key(|(_, bytes)| **bytes).map(|(callers, _)| callers);
        if let Some(callers) = largest.filter(|callers| !callers.is_empty()) {
            text += &format!("\n  called from {}", callers.join(", from "));
            if self.callers.len() > 1 {
                text += &format!(" (the largest of {} paths)", Count(self.callers.len()));
            }
        }
        text
    }
}

/// A count in words, such as "1 allocation" or "1,204 allocations".
pub(super) fn allocations(count: usize) -> String {
    format!("{} allocation{}", Count(count), if count == 1 { "" } else { "s" })
}

//! How much memory the host device has, and refusing what a container's limit would not allow.
//!
//! Linux counts a page against a limit when the page is first used, and kills a process if there is then no
//! room. So under a limit, each request is checked against the memory that is left, and its pages are
//! allocated at once.

use std::sync::OnceLock;

use cuarrow_base::{MIB, Mutex, PerProcess, Size};

use super::cgroup::Cgroup;
use crate::error::{Error, ErrorKind, Result};

/// A sixteenth of the limit, up to this much, is left for the program's other needs.
const MAX_MARGIN: usize = 256 * MIB;
/// Reading a cgroup's usage is slow, so one reading serves small requests until they add up to this.
const BYTES_PER_READING: usize = MIB;

fn limits() -> &'static [Cgroup] {
    static LIMITS: PerProcess<OnceLock<Vec<Cgroup>>> = PerProcess::new();
    LIMITS.get().get_or_init(|| Cgroup::all_with_limit_below(machine_memory()))
}

fn machine_memory() -> usize {
    let info = rustix::system::sysinfo();
    info.totalram as usize * info.mem_unit as usize
}

pub(crate) fn total_memory() -> usize {
    limits().iter().map(|group| group.limit).fold(machine_memory(), usize::min)
}

pub(crate) fn free_memory() -> usize {
    let info = rustix::system::sysinfo();
    limits()
        .iter()
        .filter_map(Cgroup::free_bytes)
        .fold(info.freeram as usize * info.mem_unit as usize, usize::min)
}

/// Under a cgroup limit, checks that `len` more bytes fit, and calls `allocate_pages` so that Linux counts
/// them. With no limit, this does nothing.
pub(super) fn commit(len: usize, allocate_pages: impl FnOnce() -> Result<()>) -> Result<()> {
    /// How many more bytes the last reading allows. It stays locked until the pages are counted, so that two
    /// threads cannot both be granted the same free memory.
    static ALLOWANCE: PerProcess<Mutex<usize>> = PerProcess::new();
    if limits().is_empty() {
        return Ok(());
    }
    let (mut allowance, len) = (ALLOWANCE.get().lock(), len.max(rustix::param::page_size()));
    *allowance = match allowance.checked_sub(len) {
        Some(left) => left,
        None => limits().iter().try_fold(BYTES_PER_READING, |least, group| {
            free_bytes_after(group, len).map(|room| room.min(least))
        })?,
    };
    allocate_pages()
}

/// How many bytes `group` would have left after `len` more and the margin. Fails if those do not fit.
fn free_bytes_after(group: &Cgroup, len: usize) -> Result<usize> {
    let Some(free) = group.free_bytes() else { return Ok(usize::MAX) };
    let margin = MAX_MARGIN.min(group.limit / 16);
    free.saturating_sub(margin).checked_sub(len).ok_or_else(|| {
        let message = format!(
            "the container's memory limit of {} has no room for {} more ({} is free, and {} is kept for the rest of the \
             program): free some memory, or raise that limit",
            Size(group.limit),
            Size(len),
            Size(free),
            Size(margin),
        );
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

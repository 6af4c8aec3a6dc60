//! Recording every allocation of one run of an operation.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cuarrow_base::Mutex;
use cuarrow_memory::diagnostics::{CallSite, ListLines};
use cuarrow_memory::{
    Allocation, Device, MemoryKind, MemoryReport, MemoryResource, Resource, Result, Stream,
};

/// The resource that an allocation came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Out,
    Temp,
    Staging,
    /// A resource that the operation was not given.
    Other(String),
}

/// One allocation.
#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) source: Source,
    pub(super) address: usize,
    pub(super) size: usize,
    pub(super) call_site: CallSite,
}

/// The allocations of one run. Requests are numbered across all the run's resources, so that each can be
/// failed in turn.
#[derive(Debug, Default)]
pub(super) struct Journal {
    /// Every allocation, in order.
    pub(super) entries: Vec<Entry>,
    /// The live allocations on the run's own resources. It maps each one's address to its position in
    /// `entries`.
    pub(super) live: BTreeMap<usize, usize>,
    pub(super) requests: usize,
    pub(super) request_to_fail: Option<usize>,
    /// The devices' staging pools, which any operation may use.
    pub(super) staging: Vec<Resource>,
    /// The request that was failed on purpose, once it has been made.
    pub(super) failed: Option<Entry>,
}

impl Entry {
    /// Listing another language's lines may take its interpreter's lock, so the journal must not be locked.
    fn new(source: Source, address: usize, size: usize, list_lines: Option<ListLines>) -> Self {
        Self { source, address, size, call_site: CallSite::capture(list_lines) }
    }
}

impl Journal {
    /// The position of the live allocation that these bytes lie in. Looking it up by address works through
    /// any adaptor or arena that the operation puts over its resources.
    pub(super) fn containing(&self, address: usize, len: usize) -> Option<usize> {
        let (_, &index) = self.live.range(..=address).next_back()?;
        (address + len <= self.entries[index].address + self.entries[index].size).then_some(index)
    }

    /// Records a buffer that the calling thread has allocated, if it is on neither the run's resources nor a
    /// staging pool.
    pub(super) fn observe(
        shared: &Mutex<Self>,
        allocation: &Allocation,
        resource: &Resource,
        list_lines: Option<ListLines>,
    ) {
        let (address, size, journal) = (allocation.address(), allocation.size(), shared.lock());
        if journal.containing(address, size).is_none() && !journal.staging.contains(resource) {
            drop(journal);
            let entry = Entry::new(Source::Other(format!("{resource:?}")), address, size, list_lines);
            shared.lock().entries.push(entry);
        }
    }
}

/// A resource that records its allocations in the journal, and fails the request that the journal names.
pub(super) struct RecordingResource {
    pub(super) source: Source,
    pub(super) upstream: Resource,
    pub(super) journal: Arc<Mutex<Journal>>,
    pub(super) list_lines: Option<ListLines>,
}

impl fmt::Debug for RecordingResource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the contract check's {:?}", self.source)
    }
}

// SAFETY: allocations pass through unchanged.
unsafe impl MemoryResource for RecordingResource {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let mut entry = Entry::new(self.source.clone(), 0, layout.size(), self.list_lines);
        let mut journal = self.journal.lock();
        journal.requests += 1;
        if journal.request_to_fail == Some(journal.requests) {
            journal.failed = Some(entry);
            let (report, name) = (self.report().unwrap_or_default(), format!("{self:?}"));
            return Err(report.refuse(layout.size(), self.device(), &name, Some("it fails on purpose")));
        }
        drop(journal);
        let allocation = self.upstream.allocate(layout, stream)?;
        entry.address = allocation.address();
        let mut journal = self.journal.lock();
        let index = journal.entries.len();
        journal.live.insert(entry.address, index);
        journal.entries.push(entry);
        Ok(allocation)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.journal.lock().live.remove(&allocation.address());
        // SAFETY: the caller's promise.
        unsafe { self.upstream.deallocate(allocation, stream) }
    }

    fn report(&self) -> Option<MemoryReport> {
        self.upstream.report()
    }
}

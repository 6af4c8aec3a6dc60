//! The spill store's bookkeeping: where each entry is, and which entry should move next.
//!
//! The ledger never copies, waits or frees. It returns whatever it gives up, for the caller to drop after unlocking.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::ThreadId;

use cuarrow_memory::Buffer;

use super::file::FilePages;
use super::flat::FlatColumns;
use super::host::HostPages;
use super::image::Image;
use super::report::{SpillReport, Tier};
use crate::location::Location;

pub(super) type Id = u64;

/// A copy of an entry that is off the device.
pub(super) struct Spilled {
    pub(super) image: Arc<Image>,
    pub(super) pages: Pages,
}

pub(super) enum Pages {
    Host(HostPages),
    File(FilePages),
}

/// A batch's rows, or a dictionary's values. An entry always has a `resident` copy on the device, a `spilled` copy, or
/// both.
pub(super) struct Entry {
    resident: Option<Arc<FlatColumns>>,
    /// This copy is kept when the entry comes back to the device, so that spilling the entry again costs nothing.
    pub(super) spilled: Option<Arc<Spilled>>,
    pub(super) is_dictionary: bool,
    /// Where a dictionary's resident values lie. The store uses it to recognise a later batch that has the same values.
    location: Option<Location>,
    /// How many batches use the entry.
    users: usize,
    pub(super) last_use: u64,
    /// Whether a thread is writing a new `spilled` copy.
    pub(super) is_being_written: bool,
    /// The thread that is bringing the entry back to the device.
    pub(super) loading_thread: Option<ThreadId>,
}

impl Entry {
    pub(super) fn resident(&self) -> Option<&Arc<FlatColumns>> {
        self.resident.as_ref()
    }

    pub(super) fn tier(&self) -> Tier {
        match (&self.resident, self.is_on_host()) {
            (Some(_), _) => Tier::Device,
            (None, true) => Tier::Host,
            (None, false) => Tier::File,
        }
    }

    fn is_on_host(&self) -> bool {
        self.spilled.as_ref().is_some_and(|spilled| matches!(spilled.pages, Pages::Host(_)))
    }

    /// The order in which entries give up host memory. Resident entries come first, since their host copies can be
    /// dropped without writing them to the file.
    fn host_order(&self) -> (bool, u64) {
        (self.resident.is_none(), self.last_use)
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: HashMap<Id, Entry>,
    clock: u64,
    /// The resident entries, least recently used first.
    on_device: BTreeMap<u64, Id>,
    on_host: BTreeMap<(bool, u64), Id>,
    dictionaries: HashMap<Location, Id>,
    /// How many buffers of resident entries lie in each allocation, by its address and size.
    allocations: HashMap<(usize, usize), usize>,
    /// The threads that are spilling an entry now.
    pub(super) spilling_threads: Vec<ThreadId>,
    /// How many of those threads are still copying. The others are freeing, which may run a user's code.
    pub(super) copying: usize,
    /// The number of the last spill that succeeded. It only rises.
    pub(super) last_spill: u64,
}

/// The buffers whose memory would go back to a resource, each with its allocation's address and size.
fn allocations(flat: &FlatColumns) -> impl Iterator<Item = ((usize, usize), &Buffer)> {
    let owned = flat.buffers.iter().filter(|buffer| buffer.resource().is_some());
    owned.map(|buffer| ((buffer.allocation().start, buffer.allocation().len()), buffer))
}

impl Ledger {
    /// Adds a resident entry. If a dictionary lies at `location` already, that dictionary's entry gets another user
    /// instead.
    pub(super) fn add(
        &mut self,
        flat: &Arc<FlatColumns>,
        is_dictionary: bool,
        location: Option<Location>,
    ) -> Id {
        if let Some(&id) = location.as_ref().and_then(|location| self.dictionaries.get(location)) {
            self.update(id, |entry| entry.users += 1);
            self.touch(id);
            return id;
        }
        self.clock += 1;
        let (id, last_use) = (self.clock, self.clock);
        let entry = Entry {
            resident: None,
            spilled: None,
            is_dictionary,
            location: None,
            users: 1,
            last_use,
            is_being_written: false,
            loading_thread: None,
        };
        self.entries.insert(id, entry);
        self.make_resident(id, flat, location);
        id
    }

    /// Removes one user of an entry. After the last user, it removes the entry and returns its contents.
    pub(super) fn release(&mut self, id: Id) -> Option<(Option<Arc<FlatColumns>>, Entry)> {
        let entry = self.entries.get_mut(&id)?;
        entry.users -= 1;
        if entry.users > 0 {
            return None;
        }
        let (resident, _) = self.evict(id);
        let entry = self.entries.remove(&id)?;
        self.on_host.remove(&entry.host_order());
        Some((resident, entry))
    }

    pub(super) fn resident_count(&self) -> usize {
        self.on_device.len()
    }

    /// The entry with this id, which must still have a user.
    pub(super) fn entry(&self, id: Id) -> &Entry {
        &self.entries[&id]
    }

    /// Changes an entry, unless it has been removed, and updates its place in the queues.
    pub(super) fn update<T>(&mut self, id: Id, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let entry = self.entries.get_mut(&id)?;
        self.on_device.remove(&entry.last_use);
        self.on_host.remove(&entry.host_order());
        let outcome = change(entry);
        self.on_device.extend(entry.resident.is_some().then_some((entry.last_use, id)));
        self.on_host.extend(entry.is_on_host().then_some((entry.host_order(), id)));
        Some(outcome)
    }

    /// Makes an entry the most recently used.
    pub(super) fn touch(&mut self, id: Id) {
        self.clock += 1;
        let now = self.clock;
        self.update(id, |entry| entry.last_use = now);
    }

    /// Gives an entry its buffers on the device. Does nothing if the entry is resident already.
    pub(super) fn make_resident(&mut self, id: Id, flat: &Arc<FlatColumns>, location: Option<Location>) {
        if self.entry(id).resident.is_some() {
            return;
        }
        allocations(flat).for_each(|(allocation, _)| *self.allocations.entry(allocation).or_default() += 1);
        self.dictionaries.extend(location.clone().map(|location| (location, id)));
        self.update(id, |entry| (entry.resident, entry.location) = (Some(flat.clone()), location));
    }

    /// Takes away an entry's buffers on the device. Also returns the bytes that dropping them will free: the size of
    /// the allocations that no other entry or user holds.
    pub(super) fn evict(&mut self, id: Id) -> (Option<Arc<FlatColumns>>, usize) {
        let (flat, location) =
            self.update(id, |entry| (entry.resident.take(), entry.location.take())).unwrap_or_default();
        location.inspect(|location| _ = self.dictionaries.remove(location));
        let mut in_entry = HashMap::<_, usize>::new();
        let mut freed = 0;
        for (allocation, buffer) in flat.iter().flat_map(|flat| allocations(flat)) {
            let (in_entry, in_store) =
                (in_entry.entry(allocation).or_default(), self.allocations.entry(allocation).or_insert(1));
            (*in_entry, *in_store) = (*in_entry + 1, *in_store - 1);
            if *in_store == 0 {
                freed += if buffer.strong_count() <= *in_entry { allocation.1 } else { 0 };
                self.allocations.remove(&allocation);
            }
        }
        (flat, freed)
    }

    /// Whether dropping these buffers, along with any of the store's buffers that share their allocations, would free
    /// most of their bytes.
    fn is_worth_spilling(&self, flat: &Arc<FlatColumns>) -> bool {
        let is_free = |(allocation, buffer): &(_, &Buffer)| {
            Some(&buffer.strong_count()) <= self.allocations.get(allocation)
        };
        // An empty slice may be all that keeps a large allocation alive, so it counts as one byte.
        let weight = |buffer: &Buffer| buffer.len().max(buffer.resource().is_some().into());
        let free: usize = allocations(flat).filter(is_free).map(|(_, buffer)| weight(buffer)).sum();
        Arc::strong_count(flat) == 1 && 2 * free > flat.buffers.iter().map(weight).sum()
    }

    /// The least recently used entry that nobody holds. Unless `may_write` is set, only entries that have a spilled
    /// copy already are considered.
    ///
    /// Held entries that come before it are in use, so they move to the back of the queue. Otherwise every spill would
    /// look at them again.
    pub(super) fn next_to_spill(&mut self, may_write: bool) -> Option<Id> {
        let mut held = Vec::new();
        let next = self.on_device.values().copied().find(|&id| {
            let entry = self.entry(id);
            let may_go = entry.spilled.is_some() || may_write && !entry.is_being_written;
            let is_free = may_go && entry.resident().is_some_and(|flat| self.is_worth_spilling(flat));
            held.extend((may_go && !is_free).then_some(id));
            is_free
        })?;
        held.into_iter().for_each(|id| self.touch(id));
        Some(next)
    }

    /// The next entry that should give up its host memory, among those whose host memory nobody is reading.
    pub(super) fn next_to_leave_host(&self) -> Option<Id> {
        self.on_host.values().copied().find(|&id| {
            let entry = self.entry(id);
            !entry.is_being_written
                && entry.spilled.as_ref().is_some_and(|spilled| Arc::strong_count(spilled) == 1)
        })
    }

    /// The store's report, without `host_reserved_bytes` and `file_reserved_bytes`.
    pub(super) fn report(&self) -> SpillReport {
        let device_bytes = self.allocations.keys().map(|(_, len)| len).sum();
        let mut report = SpillReport { device_bytes, ..SpillReport::default() };
        for entry in self.entries.values() {
            let batches = usize::from(!entry.is_dictionary);
            let bytes = entry.spilled.as_ref().map_or(0, |spilled| spilled.image.len);
            match entry.tier() {
                Tier::Device => report.device_batches += batches,
                Tier::Host => {
                    (report.host_batches, report.host_bytes) =
                        (report.host_batches + batches, report.host_bytes + bytes)
                }
                Tier::File => {
                    (report.file_batches, report.file_bytes) =
                        (report.file_batches + batches, report.file_bytes + bytes)
                }
            }
        }
        report
    }
}

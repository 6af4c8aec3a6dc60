//! An address range of a pool, and the chunks behind it that other processes can map.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cuarrow_base::Mutex;

use super::Ledger;
use super::mapping::{Mapping, Slots};
use crate::backend::Physical;
use crate::device::Device;
use crate::error::{Error, Result};

/// Ids of regions and chunks start at 1 and are never reused within a process.
fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Someone who has passed a chunk to another process.
pub trait Watcher: Send + Sync {
    /// The pool has given up the chunk. Called before any other takes its slot. Must not block or allocate
    /// from the pool.
    fn retire(&self, chunk: u64);
}

/// Reserved addresses, divided into slots that each hold one chunk or none.
pub struct Region {
    id: u64,
    slots: Arc<Slots>,
    ledger: Arc<Ledger>,
    backed: Mutex<HashMap<usize, Backed>>,
}

struct Backed {
    mapping: Mapping,
    chunk: Arc<Chunk>,
    watchers: Vec<Weak<dyn Watcher>>,
}

/// Physical memory, which counts against its pool's limit for as long as anyone holds this.
pub struct Chunk {
    id: u64,
    physical: Physical,
    len: usize,
    ledger: Arc<Ledger>,
}

impl Region {
    pub(crate) fn reserve(
        device: &Device,
        len: usize,
        chunk_len: usize,
        ledger: Arc<Ledger>,
    ) -> Result<Self> {
        Ok(Self {
            id: next_id(),
            slots: Slots::reserve(device, len, chunk_len)?,
            ledger,
            backed: Mutex::default(),
        })
    }

    /// Unique within this process, and not zero.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The addresses.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.slots.start..self.slots.start + self.slots.len
    }

    /// The size of every chunk and slot.
    pub fn chunk_len(&self) -> usize {
        self.slots.slot_len
    }

    /// The slots under `len` bytes at `offset`.
    #[inline]
    pub(crate) fn slots_under(&self, offset: usize, len: usize) -> Range<usize> {
        self.slots.under(offset, len)
    }

    /// The chunk in `slot`. `watcher` is told when it is retired.
    pub fn watch(&self, slot: usize, watcher: Weak<dyn Watcher>) -> Result<Arc<Chunk>> {
        let mut backed = self.backed.lock();
        let backed =
            backed.get_mut(&slot).ok_or_else(|| Error::invalid(format!("slot {slot} has no chunk")))?;
        backed.watchers.retain(|watcher| watcher.strong_count() > 0);
        backed.watchers.push(watcher);
        Ok(backed.chunk.clone())
    }

    /// Puts a new chunk at `address`.
    ///
    /// # Safety
    ///
    /// `address` starts an empty slot, which no other thread is backing. The region is dropped only when
    /// no work that uses it is pending.
    pub(crate) unsafe fn back(&self, address: usize) -> Result<()> {
        let (slot, len) = (self.slot_at(address), self.chunk_len());
        // SAFETY: the caller's promise, here and in `retire`.
        let (mapping, physical) = unsafe { Mapping::create(&self.slots, slot) }?;
        self.ledger.mapped.fetch_add(len, Ordering::SeqCst);
        self.ledger.held.fetch_add(len, Ordering::SeqCst);
        let chunk = Arc::new(Chunk { id: next_id(), physical, len, ledger: self.ledger.clone() });
        self.backed.lock().insert(slot, Backed { mapping, chunk, watchers: Vec::new() });
        Ok(())
    }

    /// Empties the slot at `address`, and tells those who passed its chunk on. The chunk lives until they have all let go.
    ///
    /// # Safety
    ///
    /// No allocation lies in the slot, and no work that uses it is pending.
    pub(crate) unsafe fn retire(&self, address: usize) -> Weak<Chunk> {
        let Some(backed) = self.backed.lock().remove(&self.slot_at(address)) else { return Weak::new() };
        let chunk = Arc::downgrade(&backed.chunk);
        self.give_up(backed);
        chunk
    }

    #[inline]
    pub(crate) fn count_leased(&self, bytes: isize) {
        self.ledger.leased.fetch_add(bytes, Ordering::SeqCst);
    }

    fn give_up(&self, Backed { mapping, chunk, watchers }: Backed) {
        drop(mapping);
        self.ledger.mapped.fetch_sub(chunk.len, Ordering::SeqCst);
        for watcher in watchers.iter().filter_map(Weak::upgrade) {
            *self.ledger.last_retirement.lock() = Some(Instant::now());
            watcher.retire(chunk.id);
        }
    }

    fn slot_at(&self, address: usize) -> usize {
        (address - self.slots.start) / self.chunk_len()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        std::mem::take(self.backed.get_mut()).into_values().for_each(|backed| self.give_up(backed));
    }
}

impl Chunk {
    /// Unique within this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// A new descriptor, to pass over a socket and then close.
    pub fn export(&self) -> Result<OwnedFd> {
        self.physical.export()
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.ledger.held.fetch_sub(self.len, Ordering::SeqCst);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({})", self.id)
    }
}

impl fmt::Debug for Chunk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chunk({})", self.id)
    }
}

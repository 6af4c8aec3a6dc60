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

/// Is told when a pool retires a chunk, so that it can ask another process to unmap the chunk. See [`Region::watch`].
pub trait RetireCallback: Send + Sync {
    /// Called with the id of a chunk that the pool has given up, before any other chunk takes its slot. It must not
    /// block, or allocate from the pool.
    fn on_retire(&self, chunk: u64);
}

/// An address range that a pool has reserved. It is divided into slots, each of which holds one chunk or none.
///
/// The pool owns its regions. [`Lease::locate`](super::Lease::locate) finds the region of a buffer.
pub struct Region {
    id: u64,
    slots: Arc<Slots>,
    ledger: Arc<Ledger>,
    backed: Mutex<HashMap<usize, BackedSlot>>,
}

/// A slot that holds a chunk.
struct BackedSlot {
    mapping: Mapping,
    chunk: Arc<Chunk>,
    callbacks: Vec<Weak<dyn RetireCallback>>,
}

/// The physical memory behind one slot of a [`Region`]. It counts against its pool's limit for as long as anyone holds
/// it.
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

    /// The region's id, which is unique within this process and is never zero.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The region's addresses.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.slots.start..self.slots.start + self.slots.len
    }

    /// The size of every chunk and slot.
    pub fn chunk_len(&self) -> usize {
        self.slots.slot_len
    }

    /// The slots that contain the `len` bytes at `offset`.
    #[inline]
    pub(crate) fn slots_under(&self, offset: usize, len: usize) -> Range<usize> {
        self.slots.under(offset, len)
    }

    /// Returns the chunk in `slot`, and registers `callback` to be called when the pool retires it. Fails if the slot
    /// is empty.
    pub fn watch(&self, slot: usize, callback: Weak<dyn RetireCallback>) -> Result<Arc<Chunk>> {
        let mut backed = self.backed.lock();
        let backed =
            backed.get_mut(&slot).ok_or_else(|| Error::invalid(format!("slot {slot} has no chunk")))?;
        backed.callbacks.retain(|callback| callback.strong_count() > 0);
        backed.callbacks.push(callback);
        Ok(backed.chunk.clone())
    }

    /// Puts a new chunk at `address`.
    ///
    /// # Safety
    ///
    /// `address` must be the start of an empty slot, which no other thread is filling. The region must be dropped only
    /// when no work that uses it is pending.
    pub(crate) unsafe fn back(&self, address: usize) -> Result<()> {
        let slot = self.slot_at(address);
        let len = self.chunk_len();
        // SAFETY: the caller guarantees that the slot is empty. The mapping is dropped by `retire` or with the region,
        // and both require that no work is pending.
        let (mapping, physical) = unsafe { Mapping::create(&self.slots, slot) }?;
        self.ledger.mapped.fetch_add(len, Ordering::SeqCst);
        self.ledger.held.fetch_add(len, Ordering::SeqCst);
        let chunk = Arc::new(Chunk { id: next_id(), physical, len, ledger: self.ledger.clone() });
        self.backed.lock().insert(slot, BackedSlot { mapping, chunk, callbacks: Vec::new() });
        Ok(())
    }

    /// Empties the slot at `address`, and calls the chunk's callbacks. The chunk lives until everyone who holds it has
    /// dropped it.
    ///
    /// # Safety
    ///
    /// No allocation may lie in the slot, and no work that uses the slot may be pending.
    pub(crate) unsafe fn retire(&self, address: usize) -> Weak<Chunk> {
        let Some(backed) = self.backed.lock().remove(&self.slot_at(address)) else { return Weak::new() };
        let chunk = Arc::downgrade(&backed.chunk);
        self.unmap_and_notify(backed);
        chunk
    }

    #[inline]
    pub(crate) fn count_leased(&self, bytes: isize) {
        self.ledger.leased.fetch_add(bytes, Ordering::SeqCst);
    }

    fn unmap_and_notify(&self, BackedSlot { mapping, chunk, callbacks }: BackedSlot) {
        drop(mapping);
        self.ledger.mapped.fetch_sub(chunk.len, Ordering::SeqCst);
        for callback in callbacks.iter().filter_map(Weak::upgrade) {
            *self.ledger.last_retirement.lock() = Some(Instant::now());
            callback.on_retire(chunk.id);
        }
    }

    fn slot_at(&self, address: usize) -> usize {
        (address - self.slots.start) / self.chunk_len()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        std::mem::take(self.backed.get_mut()).into_values().for_each(|backed| self.unmap_and_notify(backed));
    }
}

impl Chunk {
    /// The chunk's id, which is unique within this process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Creates a file descriptor for the chunk. Send it over a socket, and then close it. The other process gives it to
    /// [`Mirror::map`](super::Mirror::map).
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

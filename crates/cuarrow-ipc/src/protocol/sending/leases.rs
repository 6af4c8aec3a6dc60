//! The columns that a receiver holds.

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use cuarrow_memory::Result;
use cuarrow_memory::share::Lease;

use crate::protocol::held::{EndedLeases, Held};
use crate::protocol::violation;

#[derive(Default)]
pub(super) struct Leases {
    /// Each batch with a column still leased, by the id of its first column's lease.
    batches: BTreeMap<u64, Sent>,
    next_id: u64,
    /// To be dropped when the connection is unlocked.
    pub(super) ended: EndedLeases,
}

struct Sent {
    stream: u64,
    held: Held,
    since: Instant,
}

impl Leases {
    /// Starts a lease on each column, and returns the first's id.
    pub(super) fn start(&mut self, stream: u64, held: Held) -> u64 {
        let (first, count) = (self.next_id, held.column_count());
        tracing::trace!(first, count, "leases have started");
        self.next_id += count as u64;
        if count > 0 {
            self.batches.insert(first, Sent { stream, held, since: Instant::now() });
        }
        first
    }

    /// Ends leases. `emptied` gets the stream of each batch whose last column has come back.
    pub(super) fn release(&mut self, ids: &[u64], mut emptied: impl FnMut(u64)) -> Result<()> {
        let not_held = |id| violation(format!("it released lease {id}, which it does not hold"));
        let mut ids = ids.iter().copied().peekable();
        while let Some(&id) = ids.peek() {
            let (&first, batch) = self.batches.range_mut(..=id).next_back().ok_or_else(|| not_held(id))?;
            let own = first..first + batch.held.column_count() as u64;
            if !own.contains(&id) {
                return Err(not_held(id));
            }
            while let Some(id) = ids.next_if(|id| own.contains(id)) {
                if !batch.held.release((id - first) as usize, &mut self.ended) {
                    return Err(not_held(id));
                }
            }
            if !batch.held.has_columns_left() {
                emptied(batch.stream);
                self.batches.remove(&first);
            }
        }
        Ok(())
    }

    /// Ends the leases of a batch that never reached the receiver.
    pub(super) fn take_back(&mut self, first: u64) -> Option<u64> {
        let batch = self.batches.remove(&first)?;
        self.ended.add(batch.held);
        Some(batch.stream)
    }

    pub(super) fn end_all(&mut self) {
        mem::take(&mut self.batches).into_values().for_each(|batch| self.ended.add(batch.held));
    }

    /// Each lease on a buffer, with its stream and the time that it began, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Instant, &Lease)> {
        self.batches
            .values()
            .flat_map(|batch| batch.held.buffers().map(|lease| (batch.stream, batch.since, lease)))
    }
}

impl Drop for Leases {
    /// Leases are left only if the connection's thread has panicked. The receiver may still be reading them.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.batches));
    }
}

//! A sender's record of the columns that its receiver holds.

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use cuarrow_memory::Result;
use cuarrow_memory::share::Lease;

use crate::protocol::leased_buffers::{EndedLeases, LeasedBuffers};
use crate::protocol::violation;

#[derive(Default)]
pub(super) struct Leases {
    /// Each batch that still has a leased column, by the lease id of its first column.
    batches: BTreeMap<u64, SentBatch>,
    next_id: u64,
    /// Leases that have ended. They are dropped when the link is unlocked.
    pub(super) ended: EndedLeases,
}

struct SentBatch {
    stream: u64,
    buffers: LeasedBuffers,
    since: Instant,
}

impl Leases {
    /// Starts a lease on each column of a batch, and returns the id of the first lease.
    pub(super) fn start(&mut self, stream: u64, buffers: LeasedBuffers) -> u64 {
        let first = self.next_id;
        let count = buffers.column_count();
        tracing::trace!(first, count, "leases have started");
        self.next_id += count as u64;
        if count > 0 {
            self.batches.insert(first, SentBatch { stream, buffers, since: Instant::now() });
        }
        first
    }

    /// Ends the leases with these ids. For each batch whose last column is released, calls `emptied` with its stream's
    /// id.
    pub(super) fn release(&mut self, ids: &[u64], mut emptied: impl FnMut(u64)) -> Result<()> {
        let not_held = |id| violation(format!("it released lease {id}, which it does not hold"));
        let mut ids = ids.iter().copied().peekable();
        while let Some(&id) = ids.peek() {
            let (&first, batch) = self.batches.range_mut(..=id).next_back().ok_or_else(|| not_held(id))?;
            let own = first..first + batch.buffers.column_count() as u64;
            if !own.contains(&id) {
                return Err(not_held(id));
            }
            while let Some(id) = ids.next_if(|id| own.contains(id)) {
                if !batch.buffers.release((id - first) as usize, &mut self.ended) {
                    return Err(not_held(id));
                }
            }
            if !batch.buffers.has_columns_left() {
                emptied(batch.stream);
                self.batches.remove(&first);
            }
        }
        Ok(())
    }

    /// Ends the leases of a batch that never reached the receiver, and returns its stream's id.
    pub(super) fn end_unsent(&mut self, first: u64) -> Option<u64> {
        let batch = self.batches.remove(&first)?;
        self.ended.add(batch.buffers);
        Some(batch.stream)
    }

    pub(super) fn end_all(&mut self) {
        mem::take(&mut self.batches).into_values().for_each(|batch| self.ended.add(batch.buffers));
    }

    /// Each leased buffer, with its stream's id and the time when it was sent, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Instant, &Lease)> {
        self.batches
            .values()
            .flat_map(|batch| batch.buffers.iter().map(|lease| (batch.stream, batch.since, lease)))
    }
}

impl Drop for Leases {
    /// Leases remain here only if the connection's thread has panicked. The receiver may still be reading the memory,
    /// so it is leaked.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.batches));
    }
}

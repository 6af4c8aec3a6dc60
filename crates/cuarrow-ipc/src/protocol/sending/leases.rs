//! The columns that a receiver holds.

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use cuarrow_memory::Result;
use cuarrow_memory::share::Lease;

use crate::protocol::outgoing::{ColumnLease, EndedLeases};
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
    columns: Vec<Option<ColumnLease>>,
    held: usize,
    since: Instant,
}

impl Leases {
    /// Starts a lease on each column, and returns the first's id.
    pub(super) fn start(&mut self, stream: u64, columns: Vec<Option<ColumnLease>>) -> u64 {
        let (first, held) = (self.next_id, columns.len());
        tracing::trace!(first, count = held, "leases have started");
        self.next_id += held as u64;
        if held > 0 {
            self.batches.insert(first, Sent { stream, columns, held, since: Instant::now() });
        }
        first
    }

    /// Ends leases. `emptied` gets the stream of each batch whose last column has come back.
    pub(super) fn release(&mut self, ids: &[u64], mut emptied: impl FnMut(u64)) -> Result<()> {
        let not_held = |id| violation(format!("it released lease {id}, which it does not hold"));
        let mut ids = ids.iter().copied().peekable();
        while let Some(&id) = ids.peek() {
            let (&first, batch) = self.batches.range_mut(..=id).next_back().ok_or_else(|| not_held(id))?;
            let own = first..first + batch.columns.len() as u64;
            if !own.contains(&id) {
                return Err(not_held(id));
            }
            while let Some(id) = ids.next_if(|id| own.contains(id)) {
                self.ended.push(batch.columns[(id - first) as usize].take().ok_or_else(|| not_held(id))?);
                batch.held -= 1;
            }
            if batch.held == 0 {
                emptied(batch.stream);
                self.batches.remove(&first);
            }
        }
        Ok(())
    }

    /// Ends the leases of a batch that never reached the receiver.
    pub(super) fn take_back(&mut self, first: u64) -> Option<u64> {
        let batch = self.batches.remove(&first)?;
        self.ended.add(batch.columns);
        Some(batch.stream)
    }

    pub(super) fn end_all(&mut self) {
        mem::take(&mut self.batches).into_values().for_each(|batch| self.ended.add(batch.columns));
    }

    /// Each lease on a buffer, with its stream and the time that it began, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Instant, &Lease)> {
        self.batches.values().flat_map(|batch| {
            batch.columns.iter().flatten().flatten().map(|lease| (batch.stream, batch.since, lease))
        })
    }
}

impl Drop for Leases {
    /// Leases are left only if the connection's thread has panicked. The receiver may still be reading them.
    fn drop(&mut self) {
        mem::forget(mem::take(&mut self.batches));
    }
}

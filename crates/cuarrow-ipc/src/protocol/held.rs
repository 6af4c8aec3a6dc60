//! The buffers that a sender holds for its receiver.

use std::panic::{self, AssertUnwindSafe};

use cuarrow_memory::Event;
use cuarrow_memory::share::Lease;

/// The buffers of one batch, column by column.
pub(super) struct Held {
    /// Each is taken when its column is released.
    buffers: Vec<Option<Lease>>,
    /// Where each column's buffers end, and whether it has been released.
    columns: Vec<(usize, bool)>,
    columns_left: usize,
}

impl Held {
    pub(super) fn for_columns(count: usize) -> Self {
        Self { buffers: Vec::with_capacity(count), columns: Vec::with_capacity(count), columns_left: 0 }
    }

    /// Adds a buffer to the column that has not been [ended](Self::end_column) yet.
    #[inline]
    pub(super) fn push(&mut self, buffer: Lease) {
        self.buffers.push(Some(buffer));
    }

    pub(super) fn end_column(&mut self) {
        self.columns.push((self.buffers.len(), false));
        self.columns_left += 1;
    }

    pub(super) fn column_count(&self) -> usize {
        self.columns.len()
    }

    pub(super) fn has_columns_left(&self) -> bool {
        self.columns_left > 0
    }

    /// The buffers that are still held, each with its position, from the position `first`.
    pub(super) fn buffers_from(&self, first: usize) -> impl Iterator<Item = (usize, &Lease)> {
        (first..)
            .zip(&self.buffers[first..])
            .filter_map(|(position, buffer)| Some((position, buffer.as_ref()?)))
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &Lease> {
        self.buffers.iter().filter_map(Option::as_ref)
    }

    /// False if the column has been released before.
    pub(super) fn release(&mut self, column: usize, ended: &mut EndedLeases) -> bool {
        let (start, (end, is_released)) =
            (column.checked_sub(1).map_or(0, |before| self.columns[before].0), self.columns[column]);
        if !is_released {
            (self.columns[column].1, self.columns_left) = (true, self.columns_left - 1);
            ended.leases.reserve(self.buffers.len() - start);
            ended.leases.extend(self.buffers[start..end].iter_mut().map(Option::take));
        }
        !is_released
    }
}

/// Leases that have ended. Dropping them may free memory, and so run a user's resource or destructor.
#[derive(Default)]
pub(crate) struct EndedLeases {
    leases: Vec<Option<Lease>>,
    events: Vec<Event>,
}

impl EndedLeases {
    pub(crate) fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.events.is_empty()
    }

    /// An event may have the last handle of a user's stream.
    pub(super) fn add_events(&mut self, mut events: Vec<Event>) {
        self.events.append(&mut events);
    }

    pub(super) fn add(&mut self, mut batch: Held) {
        self.leases.append(&mut batch.buffers);
    }
}

impl Drop for EndedLeases {
    fn drop(&mut self) {
        for lease in &mut self.leases {
            // One panic must not take the other leases with it.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(lease.take())));
        }
    }
}

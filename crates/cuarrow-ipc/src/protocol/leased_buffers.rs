//! The buffers that a sender holds for its receiver.

use std::panic::{self, AssertUnwindSafe};

use cuarrow_memory::Event;
use cuarrow_memory::share::Lease;

/// The buffers of one batch, column by column.
pub(super) struct LeasedBuffers {
    /// A buffer becomes `None` when its column is released.
    buffers: Vec<Option<Lease>>,
    columns: Vec<Column>,
    /// How many columns have not been released.
    columns_left: usize,
}

#[derive(Clone, Copy)]
struct Column {
    /// The index in `buffers` after the column's last buffer.
    end: usize,
    is_released: bool,
}

impl LeasedBuffers {
    pub(super) fn for_columns(count: usize) -> Self {
        Self { buffers: Vec::with_capacity(count), columns: Vec::with_capacity(count), columns_left: 0 }
    }

    /// Adds a buffer to the current column. Call [`Self::end_column`] after the column's last buffer.
    #[inline]
    pub(super) fn push(&mut self, buffer: Lease) {
        self.buffers.push(Some(buffer));
    }

    pub(super) fn end_column(&mut self) {
        self.columns.push(Column { end: self.buffers.len(), is_released: false });
        self.columns_left += 1;
    }

    pub(super) fn column_count(&self) -> usize {
        self.columns.len()
    }

    pub(super) fn has_columns_left(&self) -> bool {
        self.columns_left > 0
    }

    /// The buffers that are still leased, each with its position, starting at position `first`.
    pub(super) fn iter_from(&self, first: usize) -> impl Iterator<Item = (usize, &Lease)> {
        (first..)
            .zip(&self.buffers[first..])
            .filter_map(|(position, buffer)| Some((position, buffer.as_ref()?)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lease> {
        self.buffers.iter().filter_map(Option::as_ref)
    }

    /// Moves a column's leases to `ended`. Returns false if the column was already released.
    pub(super) fn release(&mut self, column: usize, ended: &mut EndedLeases) -> bool {
        let start = column.checked_sub(1).map_or(0, |before| self.columns[before].end);
        let Column { end, is_released } = self.columns[column];
        if !is_released {
            self.columns[column].is_released = true;
            self.columns_left -= 1;
            ended.leases.reserve(self.buffers.len() - start);
            ended.leases.extend(self.buffers[start..end].iter_mut().map(Option::take));
        }
        !is_released
    }
}

/// Leases that have ended. Dropping them may free memory, which can run a user's resource or destructor, so drop this
/// only while the link is unlocked.
#[derive(Default)]
pub(crate) struct EndedLeases {
    leases: Vec<Option<Lease>>,
    events: Vec<Event>,
}

impl EndedLeases {
    pub(crate) fn is_empty(&self) -> bool {
        self.leases.is_empty() && self.events.is_empty()
    }

    /// Events are dropped here too, because an event may hold the last reference to a user's stream.
    pub(super) fn add_events(&mut self, mut events: Vec<Event>) {
        self.events.append(&mut events);
    }

    pub(super) fn add(&mut self, mut batch: LeasedBuffers) {
        self.leases.append(&mut batch.buffers);
    }
}

impl Drop for EndedLeases {
    fn drop(&mut self) {
        for lease in &mut self.leases {
            // A panic in one destructor must not stop the other leases from ending.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(lease.take())));
        }
    }
}

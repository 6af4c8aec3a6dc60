//! [`Spillable`]: the handle of a batch in a spill store.

use std::collections::HashMap;
use std::sync::Arc;
use std::{fmt, mem, slice};

use arrow_schema::SchemaRef;
use cuarrow_base::Size;
use cuarrow_memory::share::Lease;
use cuarrow_memory::{
    Buffer, Error, ErrorKind, ExecContext, Pool, Resource, Result, check_not_forked, check_same_device,
};

use super::flat::FlatColumns;
use super::ledger::Id;
use super::mover::Mover;
use super::report::Tier;
use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::location::Location;

/// A batch that may leave the device, from [`SpillStore::put`](super::SpillStore::put).
///
/// Clones are the same batch. The batch leaves the store when the last clone is dropped, and keeps the store working
/// until then.
#[derive(Clone)]
pub struct Spillable {
    stored: Arc<EntryHandle>,
    schema: SchemaRef,
    num_rows: usize,
}

impl Spillable {
    pub(super) fn new(mover: &Arc<Mover>, batch: &DeviceRecordBatch) -> Result<Self> {
        let stored = Arc::new(EntryHandle::new(mover, batch.columns(), false)?);
        Ok(Self { stored, schema: batch.schema(), num_rows: batch.num_rows() })
    }

    /// The batch, on the device. Nothing is copied if it is there already, and it stays there while the result is held.
    ///
    /// A spilled batch is copied to `out` on the context's stream, which may spill other batches. If `out` is the
    /// store's pool itself, the store keeps the copy for later calls. On any other resource, such as a reservation, the
    /// copy is yours alone and is freed when you drop it.
    ///
    /// After an error the batch is where it was. Damage to the file is [`InvalidData`](ErrorKind::InvalidData).
    pub fn get(&self, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        let all: Vec<_> = (0..self.schema.fields().len()).collect();
        DeviceRecordBatch::from_parts(self.schema(), self.columns(&all, ctx, out)?, self.num_rows)
    }

    /// As [`get`](Self::get), for the columns at these positions, in this order. The other columns of a spilled batch stay
    /// off the device, and the copy is then yours alone.
    pub fn get_columns(
        &self,
        indices: &[usize],
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let schema = self.schema.project(indices).map_err(|cause| {
            Error::new(ErrorKind::InvalidArgument, "cannot project the batch").with_source(cause)
        })?;
        DeviceRecordBatch::from_parts(schema.into(), self.columns(indices, ctx, out)?, self.num_rows)
    }

    fn columns(&self, indices: &[usize], ctx: &ExecContext, out: &Resource) -> Result<Vec<DeviceArray>> {
        let Mover { pool, generation, .. } = &*self.stored.mover;
        check_not_forked(*generation)?;
        check_same_device("store", pool.device(), "context", ctx.device())?;
        check_same_device("store", pool.device(), "resource", out.device())?;
        self.stored.columns(indices, &mut HashMap::new(), ctx, out)
    }

    /// Where the batch's rows are now. Another thread may move them at any time.
    pub fn tier(&self) -> Result<Tier> {
        let EntryHandle { mover, id, .. } = &*self.stored;
        check_not_forked(mover.generation)?;
        Ok(mover.ledger.lock().entry(*id).tier())
    }

    /// The schema.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.num_rows
    }
}

impl fmt::Debug for Spillable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Spillable")
            .field("num_rows", &self.num_rows)
            .field("num_columns", &self.schema.fields().len())
            .field("tier", &self.tier().ok())
            .finish_non_exhaustive()
    }
}

/// One user of an entry in the ledger. Dropping it releases the entry.
struct EntryHandle {
    mover: Arc<Mover>,
    id: Id,
    /// For each column, the values of its dictionaries.
    dictionaries: Vec<Vec<EntryHandle>>,
    /// Whether the entry is a dictionary's values that other batches may share. Values that have dictionaries of their
    /// own are not shared, since the inner values move separately.
    is_shared: bool,
}

impl EntryHandle {
    fn new(mover: &Arc<Mover>, arrays: &[DeviceArray], is_dictionary: bool) -> Result<Self> {
        let (flat, dictionaries) = FlatColumns::of(arrays);
        if !is_dictionary {
            check_in_pool(&flat, &mover.pool)?;
        }
        // Record the writes' events now, so that a spill does not also wait for work that is queued on their streams
        // later.
        flat.buffers.iter().try_for_each(|buffer| Lease::new(buffer).record_write_event())?;
        let is_shared = is_dictionary && dictionaries.iter().all(Vec::is_empty);
        let (flat, location) = (Arc::new(flat), arrays.first().filter(|_| is_shared).map(Location::of));
        let id = mover.ledger.lock().add(&flat, is_dictionary, location);
        let mut stored = Self { mover: mover.clone(), id, dictionaries: Vec::new(), is_shared };
        for column in dictionaries {
            let column = column.iter().map(|values| Self::new(mover, slice::from_ref(values), true));
            stored.dictionaries.push(column.collect::<Result<_>>()?);
        }
        Ok(stored)
    }

    /// The columns at `indices`, on the device. `known` has the dictionaries that this call has loaded so far.
    #[allow(unsafe_code)]
    fn columns(
        &self,
        indices: &[usize],
        known: &mut HashMap<Id, DeviceArray>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Vec<DeviceArray>> {
        let mut is_wanted = vec![false; self.dictionaries.len()];
        indices.iter().for_each(|&index| is_wanted[index] = true);
        let stays_resident = out == &*self.mover.pool && !is_wanted.contains(&false);
        let locate = |flat: &FlatColumns| {
            // SAFETY: shared values have no dictionaries.
            self.is_shared.then(|| unsafe { flat.column(0, Vec::new()) })?.ok().as_ref().map(Location::of)
        };
        let flat = self.mover.load((self.id, indices), stays_resident, locate, ctx, out)?;
        let column = |&index: &usize| {
            let mut dictionaries = Vec::new();
            for stored in &self.dictionaries[index] {
                if !known.contains_key(&stored.id) {
                    let values = stored.columns(&[0], known, ctx, out)?.swap_remove(0);
                    known.insert(stored.id, values);
                }
                dictionaries.push(known[&stored.id].clone());
            }
            // SAFETY: `dictionaries` were stored from the column's own dictionaries, in order.
            unsafe { flat.column(index, dictionaries) }
        };
        indices.iter().map(column).collect()
    }
}

/// Fails unless most of the columns' bytes lie in `pool`.
fn check_in_pool(flat: &FlatColumns, pool: &Pool) -> Result<()> {
    let all: usize = flat.buffers.iter().map(Buffer::len).sum();
    let outside: usize = flat.buffers.iter().filter(|buffer| !pool.contains(buffer)).map(Buffer::len).sum();
    if outside == 0 || 2 * outside < all {
        return Ok(());
    }
    let message = format!(
        "{} of the batch's {} are not in the store's pool, so spilling it would make no room there: make the batch with that pool \
         as `out`, or copy it with `ensure_on`",
        Size(outside),
        Size(all)
    );
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

impl Drop for EntryHandle {
    fn drop(&mut self) {
        // A forked child shares the parent's file, and must free no part of it.
        if !self.mover.generation.is_current() {
            return mem::forget(self.mover.clone());
        }
        let _freed_without_the_lock = self.mover.ledger.lock().release(self.id);
    }
}

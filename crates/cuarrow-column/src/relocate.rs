//! Moving arrays to another resource of the same device. Buffers that may stay where they are, are not copied.

use std::collections::HashMap;
use std::{mem, slice};

use arrow_schema::DataType;
use cuarrow_memory::share::{Lease, clear_when_freed};
use cuarrow_memory::{Buffer, ExecContext, Pool, Resource, Result};

use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::transfer::{self, Purpose, TransferError};

impl DeviceArray {
    /// The same array with every buffer on `out`. Only buffers that are elsewhere are copied, and only the parts that
    /// the rows need.
    ///
    /// To find those parts, the call may wait for the array's writes. It does not wait if the type has a fixed width
    /// and the rows start at a whole byte.
    pub fn ensure_on(&self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Relocation::new(Keep::OnOut, ctx, out).array(self)
    }
}

impl DeviceRecordBatch {
    /// The same batch with every buffer on `out`. See [`DeviceArray::ensure_on`].
    pub fn ensure_on(&self, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Relocation::new(Keep::OnOut, ctx, out).batch(self)
    }
}

/// Which buffers a [`Relocation`] leaves where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Buffers that are on the relocation's `out` already.
    OnOut,
    /// Buffers that another process can map. A [sparse slice](DeviceArray::is_sparse_slice) still gets new views, and
    /// drops the data buffers that those views do not use.
    Shareable,
    /// No buffers. The copies then hold nothing of any other row, apart from a dictionary's values.
    Nothing,
}

/// Each original buffer with its copy, by the original's address and length. The original is held so that no other
/// buffer can take its address.
type Copies = HashMap<(usize, usize), (Buffer, Buffer)>;

/// Copies batches to a resource. Of each buffer, it copies only the part that the rows need.
///
/// A buffer or a dictionary that appears twice, in one batch or in consecutive batches, is copied once. To recognise
/// it, the relocation keeps the last batch's originals and copies alive.
#[derive(Debug)]
pub struct Relocation {
    keep: Keep,
    ctx: ExecContext,
    out: Resource,
    clears_on_free: bool,
    only_in: Option<Pool>,
    /// The copied buffers and dictionaries of the last batch. Older ones are dropped, so that their originals can be
    /// freed.
    copies: Copies,
    dictionaries: Vec<(DeviceArray, DeviceArray)>,
    bytes_copied: usize,
}

impl Relocation {
    /// Starts a relocation to `out`. Its copies run on the stream of `ctx`.
    pub fn new(keep: Keep, ctx: &ExecContext, out: &Resource) -> Self {
        let (ctx, out) = (ctx.clone(), out.clone());
        Self {
            keep,
            ctx,
            out,
            clears_on_free: false,
            only_in: None,
            copies: Copies::new(),
            dictionaries: Vec::new(),
            bytes_copied: 0,
        }
    }

    /// Makes each copy be filled with zeros when it is freed.
    pub fn clear_on_free(self) -> Self {
        Self { clears_on_free: true, ..self }
    }

    /// Keeps a buffer only if it also lies in `pool`. With `None`, there is no such condition.
    pub fn keep_only_in(self, pool: Option<&Pool>) -> Self {
        Self { only_in: pool.cloned(), ..self }
    }

    /// The resource on which the copies are made.
    pub fn resource(&self) -> &Resource {
        &self.out
    }

    /// The size of the copies made so far.
    pub fn bytes_copied(&self) -> usize {
        self.bytes_copied
    }

    /// Drops the last batch's buffers and their copies, so that they can be freed. Its dictionaries are still
    /// remembered.
    pub fn release_last_batch(&mut self) {
        self.copies.clear();
    }

    /// The batch, with copies in place of the buffers that may not stay. Fails if memory runs out, or if an offset that
    /// has to be followed is invalid.
    pub fn batch(&mut self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        let columns =
            self.arrays(batch.columns()).map_err(|failure| failure.naming_column(batch.schema().fields()))?;
        Ok(batch.with_columns(columns))
    }

    /// As [`Self::batch`], for an array.
    pub fn array(&mut self, array: &DeviceArray) -> Result<DeviceArray> {
        Ok(self.arrays(slice::from_ref(array)).map_err(TransferError::into_error)?.swap_remove(0))
    }

    fn arrays(&mut self, arrays: &[DeviceArray]) -> Result<Vec<DeviceArray>, TransferError> {
        let Self { keep, ctx, out, clears_on_free, only_in, copies, dictionaries, bytes_copied } = self;
        let (keep, out, mut earlier) = (*keep, &*out, mem::take(copies));
        let keeps = |buffer: &Buffer| match keep {
            // An empty slice still holds its allocation. Only an empty buffer with no allocation can always stay.
            _ if buffer.is_empty() && buffer.resource().is_none() => true,
            _ if only_in.as_ref().is_some_and(|pool| !pool.contains(buffer)) => false,
            Keep::OnOut => buffer.resource() == Some(out),
            Keep::Shareable => Lease::locate(buffer).is_some(),
            Keep::Nothing => false,
        };
        let mut count = |copy: Buffer| {
            *bytes_copied += copy.len();
            if *clears_on_free {
                clear_when_freed(&copy);
            }
            copy
        };
        let mut place = |buffer: &Buffer, is_new: bool| {
            let key = (buffer.address(), buffer.len());
            if is_new {
                return Ok(count(buffer.clone()));
            } else if keeps(buffer) && !buffer.is_empty() {
                return Ok(buffer.clone());
            }
            let known = copies.remove(&key).or_else(|| earlier.remove(&key));
            let pair =
                known.map_or_else(|| buffer.copy(ctx, out).map(|copy| (buffer.clone(), count(copy))), Ok)?;
            Ok(copies.entry(key).or_insert(pair).1.clone())
        };
        let purpose = if keep == Keep::Nothing { Purpose::IsolatedCopy } else { Purpose::Copy };
        transfer::copy(
            arrays,
            purpose,
            dictionaries,
            &|array| !(keep == Keep::Shareable && array.is_sparse_slice()) && all_buffers(array, &keeps),
            &mut place,
            ctx,
            out,
        )
    }
}

/// The same rows, starting at offset zero in buffers that hold no other row's values. Dictionaries' values stay as they
/// are.
///
/// Where a slice of a buffer will do, the result shares that buffer. Bits and offsets that must change are rewritten on
/// the host, and uploaded to `out`. The call may wait for the array's writes.
pub fn trimmed(array: &DeviceArray, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    fn find_dictionaries(array: &DeviceArray, found: &mut Vec<(DeviceArray, DeviceArray)>) {
        match (array.data_type(), array.children()) {
            (DataType::Dictionary(..), [values]) => found.push((values.clone(), values.clone())),
            (_, children) => children.iter().for_each(|child| find_dictionaries(child, found)),
        }
    }
    let (mut dictionaries, mut in_place) = (Vec::new(), |buffer: &Buffer, _| Ok(buffer.clone()));
    find_dictionaries(array, &mut dictionaries);
    let arrays = slice::from_ref(array);
    let trimmed =
        transfer::copy(arrays, Purpose::Download, &mut dictionaries, &|_| false, &mut in_place, ctx, out);
    Ok(trimmed.map_err(TransferError::into_error)?.swap_remove(0))
}

fn all_buffers(array: &DeviceArray, test: &impl Fn(&Buffer) -> bool) -> bool {
    array.own_buffers().all(test) && array.children().iter().all(|child| all_buffers(child, test))
}

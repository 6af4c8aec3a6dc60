//! Copying to another resource those of an array's buffers that cannot stay where they are.

use std::collections::HashMap;
use std::{mem, slice};

use arrow_schema::DataType;
use cuarrow_memory::share::{Lease, clear_when_freed};
use cuarrow_memory::{Buffer, ExecContext, Pool, Resource, Result};

use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::transfer::{self, Failure, Purpose};

impl DeviceArray {
    /// The same array with every buffer on `out`. Only those that are elsewhere are copied, and only as much of them as
    /// the rows need. Finding that may wait for the array's writes, unless it has a fixed width and starts at a whole byte.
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
    /// Those that are on its resource.
    OnOut,
    /// Those that another process can map. A [sparse slice](DeviceArray::is_sparse_slice) gets new views, and drops the data
    /// buffers that they do not use.
    Shareable,
    /// None. The copies then hold nothing of any other row, apart from a dictionary's values.
    Nothing,
}

/// By address and length. Each original is held beside its copy, so that no other buffer can take its address.
type Copies = HashMap<(usize, usize), (Buffer, Buffer)>;

/// Copies to `out` as much of each buffer as the rows need. What appears twice, in a batch or in consecutive ones, is
/// copied once.
#[derive(Debug)]
pub struct Relocation {
    keep: Keep,
    ctx: ExecContext,
    out: Resource,
    clears: bool,
    only_in: Option<Pool>,
    /// The last batch's copied buffers and dictionaries. Older ones are forgotten, so that their originals can be freed.
    copies: Copies,
    dictionaries: Vec<(DeviceArray, DeviceArray)>,
    bytes_copied: usize,
}

impl Relocation {
    /// Starts with nothing copied.
    pub fn new(keep: Keep, ctx: &ExecContext, out: &Resource) -> Self {
        let (ctx, out) = (ctx.clone(), out.clone());
        Self {
            keep,
            ctx,
            out,
            clears: false,
            only_in: None,
            copies: Copies::new(),
            dictionaries: Vec::new(),
            bytes_copied: 0,
        }
    }

    /// Has each copy filled with zeros when it is freed.
    pub fn clearing(self) -> Self {
        Self { clears: true, ..self }
    }

    /// Also copies what would be kept, if it does not lie in `pool`.
    pub fn keeping_only_in(self, pool: Option<&Pool>) -> Self {
        Self { only_in: pool.cloned(), ..self }
    }

    /// Where the copies go.
    pub fn resource(&self) -> &Resource {
        &self.out
    }

    /// The size of the copies made so far.
    pub fn bytes_copied(&self) -> usize {
        self.bytes_copied
    }

    /// Lets go of the last batch, apart from its dictionaries.
    pub fn forget_rows(&mut self) {
        self.copies.clear();
    }

    /// The batch, with copies in place of the buffers that cannot stay.
    pub fn batch(&mut self, batch: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        let columns =
            self.arrays(batch.columns()).map_err(|failure| failure.among(batch.schema().fields()))?;
        Ok(batch.with_columns(columns))
    }

    /// As [`Self::batch`], for an array.
    pub fn array(&mut self, array: &DeviceArray) -> Result<DeviceArray> {
        Ok(self.arrays(slice::from_ref(array)).map_err(Failure::into_error)?.swap_remove(0))
    }

    fn arrays(&mut self, arrays: &[DeviceArray]) -> Result<Vec<DeviceArray>, Failure> {
        let Self { keep, ctx, out, clears, only_in, copies, dictionaries, bytes_copied } = self;
        let (keep, out, mut earlier) = (*keep, &*out, mem::take(copies));
        let keeps = |buffer: &Buffer| match keep {
            // An empty slice still holds its memory, so only a buffer with no memory is at home everywhere.
            _ if buffer.is_empty() && buffer.resource().is_none() => true,
            _ if only_in.as_ref().is_some_and(|pool| !pool.contains(buffer)) => false,
            Keep::OnOut => buffer.resource() == Some(out),
            Keep::Shareable => Lease::locate(buffer).is_some(),
            Keep::Nothing => false,
        };
        let mut count = |copy: Buffer| {
            *bytes_copied += copy.len();
            if *clears {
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
        let purpose = if keep == Keep::Nothing { Purpose::ExactCopy } else { Purpose::Copy };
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

/// The same rows, starting at offset zero in buffers that hold no other row's values. Dictionaries stay as they are.
///
/// Values are not copied where a part of their buffer will do. Bits and offsets that must change go through the host to `out`.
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
    Ok(trimmed.map_err(Failure::into_error)?.swap_remove(0))
}

fn all_buffers(array: &DeviceArray, test: &impl Fn(&Buffer) -> bool) -> bool {
    array.own_buffers().all(test) && array.children().iter().all(|child| all_buffers(child, test))
}

//! Downloading arrays and batches, and validating them on the host.

use std::slice;

use arrow_array::{ArrayRef, RecordBatch, make_array};
use arrow_buffer::Buffer as HostBuffer;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_data::ArrayData;
use cuarrow_base::map_on_cores;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::failure::Failure;
use super::landing::Landing;
use super::plan::{Node, Piece, Plan, Purpose, Terms};
use super::{contents, host_array};
use crate::array::{DeviceArray, mark_checked, unchecked};
use crate::batch::DeviceRecordBatch;
use crate::error::invalid;
use crate::layout::Layout;

/// Dictionaries on a device, each with its copy on the host.
pub(crate) type Dictionaries = Vec<(DeviceArray, ArrayData)>;

impl DeviceArray {
    /// Downloads the array's rows, waits for them, and validates them in full.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<ArrayRef> {
        download_one(self, &mut Vec::new(), Landing::Ordinary(ctx))
    }

    /// As [`to_host`](Self::to_host), but downloads straight into memory from `pinned`, such as a `PinnedPool`, which
    /// saves a second copy. The result holds that memory, so it can also be uploaded again at the bus's full speed.
    pub fn to_host_pinned(&self, ctx: &ExecContext, pinned: &Resource) -> Result<ArrayRef> {
        download_one(self, &mut Vec::new(), Landing::Pinned(ctx, pinned))
    }
}

impl DeviceRecordBatch {
    /// Downloads the batch, waits for it, and validates it in full.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), Landing::Ordinary(ctx))
    }

    /// Downloads the batch into pinned memory. See [`DeviceArray::to_host_pinned`].
    pub fn to_host_pinned(&self, ctx: &ExecContext, pinned: &Resource) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), Landing::Pinned(ctx, pinned))
    }

    pub(crate) fn download(
        &self,
        dictionaries: &mut Dictionaries,
        landing: Landing<'_>,
    ) -> Result<RecordBatch> {
        let columns = download(self.columns(), dictionaries, landing)
            .map_err(|failure| failure.among(self.schema_ref().fields()))?;
        self.with_host_columns(columns)
    }

    /// The batch on the host, given its downloaded columns. As in pyarrow, a column that is not nullable may have
    /// nulls.
    pub(crate) fn with_host_columns(&self, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        let shapes = self.columns().iter().map(|column| (column.data_type(), self.num_rows()));
        if !shapes.eq(columns.iter().map(|column| (column.data_type(), column.len()))) {
            return Err(invalid("the batch does not match its schema"));
        }
        // SAFETY: the columns have the schema's types and this many rows.
        #[allow(unsafe_code)]
        Ok(unsafe { RecordBatch::new_unchecked(self.schema(), columns, self.num_rows()) })
    }
}

/// Downloads arrays, waits for them, and validates them. Dictionaries that are in `dictionaries` are not downloaded
/// again. Afterwards, `dictionaries` holds those of these arrays.
pub(crate) fn download(
    arrays: &[DeviceArray],
    dictionaries: &mut Dictionaries,
    landing: Landing<'_>,
) -> Result<Vec<ArrayRef>, Failure> {
    let purpose = if matches!(landing, Landing::InPlace(_)) { Purpose::Import } else { Purpose::Download };
    let plan = Plan::of(arrays, Terms { purpose, landing, known: dictionaries, stays: &|_, _| None })?;
    let on_device = plan.pieces.iter().filter_map(|piece| match piece {
        Piece::Original(buffer) => Some(buffer),
        Piece::Rewritten(_) => None,
    });
    let mut fetched = landing.fetch(&on_device.collect::<Vec<_>>())?.into_iter();
    let buffers = plan.pieces.iter().filter_map(|piece| match piece {
        Piece::Original(_) => fetched.next(),
        Piece::Rewritten(bytes) => Some(bytes.clone()),
    });
    let buffers: Vec<HostBuffer> = buffers.collect();

    let nodes = &plan.nodes;
    let to_check = nodes.iter().filter(|node| Layout::of(node.data_type).is_ok_and(Layout::needs_validation));
    let bytes = to_check.flat_map(|node| &buffers[node.buffers.clone()]).map(HostBuffer::len).sum();
    let own = |node: &Node<'_, _>| (node.validity.map(|bits| &buffers[bits]), &buffers[node.buffers.clone()]);
    let are_sure = map_on_cores(nodes, bytes, |node| {
        let ((validity, buffers), items) =
            (own(node), node.children.first().map_or(0, |&child| nodes[child].len));
        node.ready.is_none() && contents::are_surely_valid(node.data_type, node.len, validity, buffers, items)
    });
    let (data, downloaded) = plan.assemble(|index, node, children| {
        let (validity, buffers) = own(node);
        // SAFETY: the quick check for this node was made on these buffers, and with a child of this length.
        #[allow(unsafe_code)]
        unsafe {
            host_array::validated(
                node.data_type,
                node.len,
                validity.cloned(),
                buffers.to_vec(),
                children,
                are_sure[index],
            )
        }
    })?;
    *dictionaries = downloaded;
    Ok(data.into_iter().map(make_array).collect())
}

/// As [`download`], for one array.
pub(crate) fn download_one(
    array: &DeviceArray,
    dictionaries: &mut Dictionaries,
    landing: Landing<'_>,
) -> Result<ArrayRef> {
    Ok(download(slice::from_ref(array), dictionaries, landing).map_err(Failure::into_error)?.swap_remove(0))
}

/// Downloads batches in turn. A dictionary that consecutive batches share is downloaded once, so the last batch's
/// dictionaries stay alive until the next call.
#[derive(Debug, Default)]
pub struct Downloader(Dictionaries);

impl Downloader {
    /// As [`DeviceRecordBatch::to_host`].
    pub fn download(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<RecordBatch> {
        batch.download(&mut self.0, Landing::Ordinary(ctx))
    }
}

/// Validates an array's contents by downloading them, unless they are known to be valid. All rows of the array that it
/// was sliced from are checked, and the result is recorded for every slice. Fails with `InvalidData` if they are
/// invalid.
pub fn validate_on_host(array: &DeviceArray, ctx: &ExecContext) -> Result<()> {
    let Some(whole) = unchecked(array) else { return Ok(()) };
    whole.children().iter().try_for_each(|child| validate_on_host(child, ctx))?;
    if Layout::of(whole.data_type())?.needs_validation() {
        whole.to_host(ctx)?;
    }
    // SAFETY: the download has checked all of this level's rows, or the level has nothing that could be invalid. Each
    // child has been checked in full.
    #[allow(unsafe_code)]
    unsafe {
        mark_checked(&whole)
    };
    Ok(())
}

/// The number of nulls. If it is not known, the call downloads and counts the validity bits, which waits for the
/// stream.
pub fn null_count_on_host(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    let (None, Some(bits)) = (array.known_null_count(), array.validity()) else {
        return Ok(array.known_null_count().unwrap_or(0));
    };
    let (skipped, len) = (array.offset() % 8, array.len());
    let bits = bits.slice(array.offset() / 8, (skipped + len).div_ceil(8))?.to_host(ctx)?;
    Ok(len - UnalignedBitChunk::new(&bits, skipped, len).count_ones())
}

//! Downloading arrays and batches, and validating them on the host.

use std::slice;

use arrow_array::{ArrayRef, RecordBatch, make_array};
use arrow_buffer::Buffer as HostBuffer;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_data::ArrayData;
use cuarrow_base::map_on_cores;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::destination::Destination;
use super::failure::TransferError;
use super::plan::{Node, Plan, PlanOptions, PlannedBuffer, Purpose};
use super::{host_array, quick_check};
use crate::array::{DeviceArray, mark_checked, whole_if_unchecked};
use crate::batch::DeviceRecordBatch;
use crate::error::invalid_data;
use crate::layout::Layout;

/// Dictionaries on a device, each with its copy on the host.
pub(crate) type DownloadedDictionaries = Vec<(DeviceArray, ArrayData)>;

impl DeviceArray {
    /// Downloads the array's rows, waits for them, and validates them in full.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<ArrayRef> {
        download_one(self, &mut Vec::new(), Destination::Pageable(ctx))
    }

    /// As [`to_host`](Self::to_host), but downloads straight into memory from `pinned`, such as a `PinnedPool`, which
    /// saves a second copy. The result holds that memory, so it can also be uploaded again at the bus's full speed.
    pub fn to_host_pinned(&self, ctx: &ExecContext, pinned: &Resource) -> Result<ArrayRef> {
        download_one(self, &mut Vec::new(), Destination::Pinned(ctx, pinned))
    }
}

impl DeviceRecordBatch {
    /// Downloads the batch, waits for it, and validates it in full.
    pub fn to_host(&self, ctx: &ExecContext) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), Destination::Pageable(ctx))
    }

    /// Downloads the batch into pinned memory. See [`DeviceArray::to_host_pinned`].
    pub fn to_host_pinned(&self, ctx: &ExecContext, pinned: &Resource) -> Result<RecordBatch> {
        self.download(&mut Vec::new(), Destination::Pinned(ctx, pinned))
    }

    pub(crate) fn download(
        &self,
        dictionaries: &mut DownloadedDictionaries,
        destination: Destination<'_>,
    ) -> Result<RecordBatch> {
        let columns = download(self.columns(), dictionaries, destination)
            .map_err(|failure| failure.naming_column(self.schema_ref().fields()))?;
        self.with_host_columns(columns)
    }

    /// The batch on the host, given its downloaded columns. As in pyarrow, a column that is not nullable may have
    /// nulls.
    pub(crate) fn with_host_columns(&self, columns: Vec<ArrayRef>) -> Result<RecordBatch> {
        let shapes = self.columns().iter().map(|column| (column.data_type(), self.num_rows()));
        if !shapes.eq(columns.iter().map(|column| (column.data_type(), column.len()))) {
            return Err(invalid_data("the batch does not match its schema"));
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
    dictionaries: &mut DownloadedDictionaries,
    destination: Destination<'_>,
) -> Result<Vec<ArrayRef>, TransferError> {
    let purpose =
        if matches!(destination, Destination::InPlace(_)) { Purpose::Import } else { Purpose::Download };
    let plan =
        Plan::of(arrays, PlanOptions { purpose, destination, known: dictionaries, may_stay: &|_, _| None })?;
    let on_device = plan.buffers.iter().filter_map(|piece| match piece {
        PlannedBuffer::Original(buffer) => Some(buffer),
        PlannedBuffer::Rewritten(_) => None,
    });
    let mut fetched = destination.fetch(&on_device.collect::<Vec<_>>())?.into_iter();
    let buffers = plan.buffers.iter().filter_map(|piece| match piece {
        PlannedBuffer::Original(_) => fetched.next(),
        PlannedBuffer::Rewritten(bytes) => Some(bytes.clone()),
    });
    let buffers: Vec<HostBuffer> = buffers.collect();

    let nodes = &plan.nodes;
    let to_check = nodes.iter().filter(|node| Layout::of(node.data_type).is_ok_and(Layout::needs_validation));
    let bytes = to_check.flat_map(|node| &buffers[node.buffers.clone()]).map(HostBuffer::len).sum();
    let buffers_of =
        |node: &Node<'_, _>| (node.validity.map(|bits| &buffers[bits]), &buffers[node.buffers.clone()]);
    let passed_quick_check = map_on_cores(nodes, bytes, |node| {
        let ((validity, buffers), items) =
            (buffers_of(node), node.children.first().map_or(0, |&child| nodes[child].len));
        node.existing.is_none()
            && quick_check::passes_quick_check(node.data_type, node.len, validity, buffers, items)
    });
    let (data, downloaded) = plan.assemble(|index, node, children| {
        let (validity, buffers) = buffers_of(node);
        // SAFETY: the quick check for this node was made on these buffers, and with a child of this length.
        #[allow(unsafe_code)]
        unsafe {
            host_array::validated(
                node.data_type,
                node.len,
                validity.cloned(),
                buffers.to_vec(),
                children,
                passed_quick_check[index],
            )
        }
    })?;
    *dictionaries = downloaded;
    Ok(data.into_iter().map(make_array).collect())
}

/// As [`download`], for one array.
pub(crate) fn download_one(
    array: &DeviceArray,
    dictionaries: &mut DownloadedDictionaries,
    destination: Destination<'_>,
) -> Result<ArrayRef> {
    Ok(download(slice::from_ref(array), dictionaries, destination)
        .map_err(TransferError::into_error)?
        .swap_remove(0))
}

/// Downloads batches in turn. A dictionary that consecutive batches share is downloaded once, so the last batch's
/// dictionaries stay alive until the next call.
#[derive(Debug, Default)]
pub struct Downloader(DownloadedDictionaries);

impl Downloader {
    /// As [`DeviceRecordBatch::to_host`].
    pub fn download(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<RecordBatch> {
        batch.download(&mut self.0, Destination::Pageable(ctx))
    }
}

/// Validates an array's contents by downloading them, unless they are known to be valid. All rows of the array that it
/// was sliced from are checked, and the result is recorded for every slice. Fails with `InvalidData` if they are
/// invalid.
pub fn validate_on_host(array: &DeviceArray, ctx: &ExecContext) -> Result<()> {
    let Some(whole) = whole_if_unchecked(array) else { return Ok(()) };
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

//! Moving arrays between the host and a device.
//!
//! An [`upload`] joins any number of chunks on the way. A download, or a copy on the device, first makes a [`Plan`] of the
//! bytes that the rows need. Each then moves all its bytes at once.

mod contents;
mod copy;
mod crossing;
mod hidden;
mod host_array;
mod landing;
mod plan;
mod ranges;
mod rebase;
mod upload;
mod views;

use std::slice;

use arrow_array::{ArrayRef, RecordBatch, make_array};
use arrow_buffer::Buffer as HostBuffer;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_data::ArrayData;
use arrow_schema::FieldRef;
use cuarrow_base::map_on_cores;
use cuarrow_memory::{Error, ExecContext, Result};

pub(crate) use self::copy::copy;
pub use self::crossing::Crossing;
pub(crate) use self::landing::Landing;
use self::plan::Node;
pub(crate) use self::plan::{Piece, Plan, Purpose, Terms};
pub use self::upload::{Chunks, TableUpload, Uploaded};
pub(crate) use self::upload::{upload, upload_chunks, upload_in_steps};
use crate::array::{DeviceArray, mark_checked, unchecked};
use crate::batch::{DeviceRecordBatch, in_column};
use crate::layout::Layout;
pub use crate::split::in_groups;

/// An error, with the position of the array at fault if it was one array's.
pub(crate) struct Failure {
    array: Option<usize>,
    error: Error,
}

impl Failure {
    fn in_array(index: usize) -> impl FnOnce(Error) -> Self {
        move |error| Self { array: Some(index), error }
    }

    pub(crate) fn into_error(self) -> Error {
        self.error
    }

    /// The error, naming the column. `fields` are those of the arrays, in order.
    pub(crate) fn among<'a>(self, fields: impl IntoIterator<Item = &'a FieldRef>) -> Error {
        match self.array.and_then(|index| fields.into_iter().nth(index)) {
            Some(field) => in_column(field, self.error),
            None => self.error,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { array: None, error }
    }
}

/// Dictionaries on a device, each with its copy on the host.
pub(crate) type Dictionaries = Vec<(DeviceArray, ArrayData)>;

/// `dictionaries` are not downloaded again. They are replaced by those that these arrays have.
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
        // SAFETY: that check was of these buffers, and of a child of this length.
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

/// Downloads batches in turn. A dictionary that consecutive ones have comes down once.
#[derive(Debug, Default)]
pub struct Downloader(Dictionaries);

impl Downloader {
    /// As [`DeviceRecordBatch::to_host`].
    pub fn download(&mut self, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<RecordBatch> {
        batch.download(&mut self.0, Landing::Ordinary(ctx))
    }
}

/// Validates what is not yet known to be valid, by downloading it, and records that.
pub fn validate_on_host(array: &DeviceArray, ctx: &ExecContext) -> Result<()> {
    let Some(whole) = unchecked(array) else { return Ok(()) };
    whole.children().iter().try_for_each(|child| validate_on_host(child, ctx))?;
    if Layout::of(whole.data_type())?.needs_validation() {
        whole.to_host(ctx)?;
    }
    // SAFETY: the download has checked all of this level's rows, and each child has been checked in full.
    #[allow(unsafe_code)]
    unsafe {
        mark_checked(&whole)
    };
    Ok(())
}

/// The number of nulls. If that is unknown, the validity bits are downloaded and counted.
pub fn null_count_on_host(array: &DeviceArray, ctx: &ExecContext) -> Result<usize> {
    let (None, Some(bits)) = (array.known_null_count(), array.validity()) else {
        return Ok(array.known_null_count().unwrap_or(0));
    };
    let (skipped, len) = (array.offset() % 8, array.len());
    let bits = bits.slice(array.offset() / 8, (skipped + len).div_ceil(8))?.to_host(ctx)?;
    Ok(len - UnalignedBitChunk::new(&bits, skipped, len).count_ones())
}

//! Moving arrays between the host and a device.
//!
//! Both directions, and copies on the device, first make a [`Plan`] of the bytes that the rows need, then move them all at once.
//! An upload leaves [`Flat`] arrays out of the plan, and moves their bytes with the rest.

mod copy;
mod flat;
mod hidden;
mod host_array;
mod plan;
mod ranges;
mod rebase;
mod source;

use std::slice;

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::Buffer as HostBuffer;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_data::ArrayData;
use arrow_schema::FieldRef;
use cuarrow_memory::{__private as memory, Buffer, Error, ExecContext, Resource, Result};

pub(crate) use self::copy::copy;
use self::flat::Flat;
pub(crate) use self::plan::Purpose;
use self::plan::{Node, Piece, Plan, Terms};
use crate::array::{DeviceArray, mark_checked, unchecked};
use crate::batch::in_column;
use crate::layout::{Layout, check_type};
use crate::structure::Parts;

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

/// Dictionaries on the host, each with its copy on a device.
pub(crate) type Uploaded = Vec<(ArrayData, DeviceArray)>;

/// `dictionaries` are not uploaded again. They are replaced by those that these arrays have.
pub(crate) fn upload(
    arrays: &[&dyn Array],
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, Failure> {
    for (index, array) in arrays.iter().enumerate() {
        check_type(array.data_type()).map_err(Failure::in_array(index))?;
    }
    let flats: Vec<_> = arrays.iter().map(|&array| Flat::of(array)).collect();
    let others = || (0..arrays.len()).filter(|&index| flats[index].is_none());
    let among_all =
        |failure: Failure| Failure { array: failure.array.and_then(|nth| others().nth(nth)), ..failure };
    let data: Vec<_> = others().map(|index| arrays[index].to_data()).collect();
    let terms = Terms {
        purpose: Purpose::Upload,
        landing: Landing::Ordinary(ctx),
        known: dictionaries,
        stays: &|_, _| None,
    };
    let plan = Plan::of(&data, terms).map_err(among_all)?;

    let mut sources: Vec<&[u8]> = plan
        .pieces
        .iter()
        .map(|(Piece::Original(bytes) | Piece::Rewritten(bytes))| bytes.as_slice())
        .collect();
    let mut null_count = |node: &Node<'_, DeviceArray>| {
        let Some(bits) = node.validity else { return 0 };
        let nulls = node.len - UnalignedBitChunk::new(sources[bits], 0, node.len).count_ones();
        if nulls == 0 {
            sources[bits] = &[];
        }
        nulls
    };
    let null_counts: Vec<usize> = plan.nodes.iter().map(&mut null_count).collect();
    sources.extend(flats.iter().flatten().flat_map(Flat::sources));
    // The nodes take the pieces in order, and then the flat arrays theirs.
    let mut buffers = memory::upload(&sources, ctx, out)?.into_iter();

    // SAFETY: arrow-rs's arrays are valid, and their parts are so too.
    #[allow(unsafe_code)]
    let build = |parts: Parts| parts.build().inspect(|array| unsafe { mark_checked(array) });
    let made = plan.assemble(|index, node, children| {
        build(Parts {
            data_type: node.data_type.clone(),
            offset: 0,
            len: node.len,
            null_count: Some(null_counts[index]),
            validity: node.validity.and_then(|_| buffers.next()).filter(|_| null_counts[index] > 0),
            buffers: buffers.by_ref().take(node.buffers.len()).collect(),
            children,
        })
    });
    let (planned, uploaded) = made.map_err(among_all)?;
    *dictionaries = uploaded;
    let (mut planned, mut all) = (planned.into_iter(), Vec::with_capacity(arrays.len()));
    for (index, flat) in flats.iter().enumerate() {
        match flat {
            Some(flat) => all.push(build(flat.parts(&mut buffers)).map_err(Failure::in_array(index))?),
            None => all.extend(planned.next()),
        }
    }
    Ok(all)
}

/// As [`upload`], for one array.
pub(crate) fn upload_one(
    array: &dyn Array,
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    Ok(upload(&[array], dictionaries, ctx, out).map_err(Failure::into_error)?.swap_remove(0))
}

/// Where downloads go.
#[derive(Clone, Copy)]
pub(crate) enum Landing<'a> {
    Ordinary(&'a ExecContext),
    /// Straight into the memory of a pinned resource.
    Pinned(&'a ExecContext, &'a Resource),
    /// Nowhere: the function presents bytes that are on the host already.
    InPlace(&'a dyn Fn(&Buffer) -> Result<HostBuffer>),
}

impl Landing<'_> {
    /// Downloads buffers into memory that arrow-rs owns.
    fn fetch(self, buffers: &[&Buffer]) -> Result<Vec<HostBuffer>> {
        let fetched = match self {
            Self::Ordinary(ctx) => memory::download(buffers, ctx, None)?,
            Self::Pinned(ctx, pinned) => memory::download(buffers, ctx, Some(pinned))?,
            Self::InPlace(present) => return buffers.iter().copied().map(present).collect(),
        };
        Ok(fetched.into_iter().map(|bytes| bytes::Bytes::from_owner(bytes).into()).collect())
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
    let plan = Plan::of(
        arrays,
        Terms { purpose: Purpose::Download, landing, known: dictionaries, stays: &|_, _| None },
    )?;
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

    let (data, downloaded) = plan.assemble(|_, node, children| {
        let validity = node.validity.map(|bits| buffers[bits].clone());
        host_array::validated(
            node.data_type,
            node.len,
            validity,
            buffers[node.buffers.clone()].to_vec(),
            children,
        )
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

//! Moving arrays between the host and a device.
//!
//! Both directions first make a [`Plan`] of the bytes that the rows need, then move them all at once.
//! An upload leaves [`Flat`] arrays out of the plan, and moves their bytes with the rest.

mod flat;
mod plan;
mod rebase;
mod source;

use std::mem;

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::Buffer as HostBuffer;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_data::ArrayData;
use arrow_schema::{DataType, FieldRef};
use cuarrow_memory::{__private as memory, Buffer, Error, ErrorKind, ExecContext, Resource, Result};

use self::flat::Flat;
use self::plan::{Node, Piece, Plan};
use crate::array::{DeviceArray, mark_checked};
use crate::batch::in_column;
use crate::layout::check_type;
use crate::structure::{Parts, invalid};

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

pub(crate) fn upload(
    arrays: &[&dyn Array],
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
    let plan = Plan::of(&data, &[], Landing::Ordinary(ctx)).map_err(among_all)?;

    let mut sources: Vec<&[u8]> = plan
        .pieces
        .iter()
        .map(|(Piece::Original(bytes) | Piece::Rewritten(bytes))| bytes.as_slice())
        .collect();
    let mut null_count = |node: &Node<'_>| {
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
    let (mut planned, mut all) = (plan.roots(made.map_err(among_all)?), Vec::with_capacity(arrays.len()));
    for (index, flat) in flats.iter().enumerate() {
        match flat {
            Some(flat) => all.push(build(flat.parts(&mut buffers)).map_err(Failure::in_array(index))?),
            None => all.extend(planned.next()),
        }
    }
    Ok(all)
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
    let known = mem::take(dictionaries);
    let plan = Plan::of(arrays, &known, landing)?;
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

    let data = plan.assemble(|_, node, children: Vec<ArrayData>| {
        if let Some(copy) = node.known {
            return Ok(copy.clone());
        }
        check_validation_cost(node, &children)?;
        ArrayData::builder(node.data_type.clone())
            .len(node.len)
            .null_bit_buffer(node.validity.map(|bits| buffers[bits].clone()))
            .buffers(buffers[node.buffers.clone()].to_vec())
            .child_data(children)
            .align_buffers(true)
            .build()
            .map_err(|cause| invalid("the contents are malformed").with_source(cause))
    })?;
    dictionaries.extend(plan.dictionaries().map(|(values, node)| (values.clone(), data[node].clone())));
    Ok(plan.roots(data).map(make_array).collect())
}

/// To check the items of a nullable fixed-size list, arrow-rs makes a bit for each. Items of a type with
/// no buffers can be numberless.
fn check_validation_cost(node: &Node<'_>, children: &[ArrayData]) -> Result<()> {
    const MOST_EMPTY_ITEMS: usize = 1 << 30;
    match (node.data_type, node.validity, children) {
        (DataType::FixedSizeList(item, _), Some(_), [items])
            if !item.is_nullable()
                && items.len() > MOST_EMPTY_ITEMS.max(8 * items.get_buffer_memory_size()) =>
        {
            let message = "a fixed-size list with nulls may have up to 2^30 items that take no memory";
            Err(Error::new(ErrorKind::Unsupported, message))
        }
        _ => Ok(()),
    }
}

/// Downloads arrays of any lengths. A dictionary that they share stays shared.
pub fn download_together(arrays: &[DeviceArray], ctx: &ExecContext) -> Result<Vec<ArrayRef>> {
    download(arrays, &mut Vec::new(), Landing::Ordinary(ctx)).map_err(Failure::into_error)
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

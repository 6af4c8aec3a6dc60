//! Taking a column apart into buffers and children, and putting one together, in pyarrow's order.

use cuarrow::Result;
use cuarrow::arrow::datatypes::{DataType, FieldRef};
use cuarrow::column::DeviceArray;
use cuarrow::column::parts::{Extent, Layout, Parts, check_extent, check_type, child_fields};
use cuarrow::memory::{self as core, Device};

use crate::array::Array;
use crate::buffer::Buffer;
use crate::error::invalid;
use crate::types::unnamed;

/// The validity bits or `None`, the other buffers, and then the same for each child but a dictionary's values.
pub fn buffers(array: &DeviceArray) -> Vec<Option<Buffer>> {
    // Operations ignore the bits of an array that is said to have no nulls, so a user's kernel must too.
    let validity = array.validity().filter(|_| array.is_empty() || array.known_null_count() != Some(0));
    let own = [validity].into_iter().chain(array.buffers().iter().map(Some));
    let children = if matches!(array.data_type(), DataType::Dictionary(..)) { &[] } else { array.children() };
    own.map(|buffer| buffer.cloned().map(Buffer)).chain(children.iter().flat_map(buffers)).collect()
}

pub fn children(array: &DeviceArray) -> Vec<Array> {
    let fields = child_fields(array.data_type());
    let child = |(index, child): (usize, &DeviceArray)| match fields.get(index) {
        Some(field) => Array::new(child.clone(), field),
        None => Array::new(child.clone(), &unnamed(child.data_type())),
    };
    array.children().iter().enumerate().map(child).collect()
}

/// The numbers that `Array.from_buffers` is given.
pub struct Counts {
    len: usize,
    offset: usize,
    null_count: Option<usize>,
}

impl Counts {
    pub fn new(length: i64, offset: i64, null_count: i64) -> Result<Self> {
        let count = |name: &str, count: i64| {
            usize::try_from(count).map_err(|_| invalid(format!("{name} cannot be {count}")))
        };
        Ok(Self {
            len: count("length", length)?,
            offset: count("offset", offset)?,
            null_count: (null_count != -1).then(|| count("null_count", null_count)).transpose()?,
        })
    }
}

/// Refuses a buffer that was given as numbers of one width, where the type has numbers of another.
/// A buffer of plain bytes is accepted for any type.
pub fn check_widths(data_type: &DataType, widths: &[usize]) -> Result<()> {
    if matches!(data_type, DataType::FixedSizeBinary(_) | DataType::Interval(_)) {
        return Ok(());
    }
    for ((index, &given), extent) in widths.iter().enumerate().skip(1).zip(Layout::of(data_type)?.extents()) {
        if let Extent::Rows(wanted) | Extent::Offsets(wanted) = extent
            && wanted.width <= 8
            && ![1, wanted.width].contains(&given)
        {
            return Err(invalid(format!(
                "buffers[{index}] has {}-bit numbers, and {data_type} needs {}-bit ones there",
                8 * given,
                8 * wanted.width
            )));
        }
    }
    Ok(())
}

/// Checks the structure. The contents are checked when they are first used.
pub fn assemble(
    field: &FieldRef,
    Counts { len, offset, null_count }: Counts,
    buffers: Vec<Option<core::Buffer>>,
    children: Vec<DeviceArray>,
    device: &Device,
) -> Result<Array> {
    let data_type = field.data_type().clone();
    check_type(&data_type)?;
    let layout = Layout::of(&data_type)?;
    let (needed, given) = (1 + layout.extents().len(), buffers.len());
    if given < needed || given > needed && layout != Layout::Views {
        let more = if layout == Layout::Views { " or more" } else { "" };
        let advice = if data_type.is_nested() { ": its children go in `children=`" } else { "" };
        return Err(invalid(format!(
            "{data_type} takes a list of {needed}{more} buffers, starting with its validity bits or None, \
             not of {given}{advice}"
        )));
    }
    let mut buffers = buffers.into_iter();
    let validity = buffers.next().flatten();
    let buffers = buffers.map(|buffer| buffer.unwrap_or_else(|| core::Buffer::empty(device))).collect();
    let parts = Parts { data_type, offset, len, null_count, validity, buffers, children };
    // `build` checks these too, but its errors do not count the validity bits as a buffer, and the caller's list does.
    for ((buffer, extent), index) in parts.buffers.iter().zip(layout.extents()).zip(1..) {
        check_extent(buffer, extent, offset + len)
            .map_err(|error| error.context(format!("buffers[{index}]")))?;
    }
    Ok(Array::new(parts.build()?, field))
}

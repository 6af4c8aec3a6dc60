//! Making an array from its parts, and checking its structure: all that can be known without reading the device.

use arrow_schema::DataType;
use cuarrow_base::Count;
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::array::DeviceArray;
use crate::error::invalid_data;
use crate::layout::{Extent, Layout, check_depth, child_fields, child_types};

/// What an array is made of. Unlike [`DeviceArray::try_new`], it has an offset and a null count. [`build`](Self::build)
/// makes the array.
#[derive(Debug)]
pub struct Parts {
    /// The type.
    pub data_type: DataType,
    /// The number of rows in the buffers that come before the array's first row.
    pub offset: usize,
    /// The number of rows.
    pub len: usize,
    /// The number of clear validity bits, if it is known. Memory safety does not depend on it being right.
    pub null_count: Option<usize>,
    /// The validity bits.
    pub validity: Option<Buffer>,
    /// The buffers after the validity bits, in the order of Arrow's columnar format.
    pub buffers: SmallVec<[Buffer; 2]>,
    /// The children. A dictionary's one child is its values.
    pub children: Vec<DeviceArray>,
}

impl DeviceArray {
    /// Makes an array of `len` rows from buffers in Arrow's layout. To get an array with an offset, slice the result.
    ///
    /// `buffers` are the buffers that follow the validity bits, in the order of Arrow's columnar format. A dictionary's
    /// values are its one child. This call checks counts, sizes, alignment and child types. Contents, such as offsets
    /// and UTF-8, are checked when they are used.
    ///
    /// ```
    /// use arrow_schema::DataType;
    /// use cuarrow_column::DeviceArray;
    /// use cuarrow_memory::{BufferMut, Device, ExecContext};
    ///
    /// let ctx = ExecContext::new(&Device::detect())?;
    /// let zeros = BufferMut::zeroed(80, &ctx, ctx.temp())?.freeze();
    /// assert!(DeviceArray::try_new(DataType::Int64, 10, None, [zeros.clone()], []).is_ok());
    /// assert!(DeviceArray::try_new(DataType::Int64, 11, None, [zeros], []).is_err());
    /// # Ok::<(), cuarrow_memory::Error>(())
    /// ```
    pub fn try_new(
        data_type: DataType,
        len: usize,
        validity: Option<Buffer>,
        buffers: impl IntoIterator<Item = Buffer>,
        children: impl IntoIterator<Item = DeviceArray>,
    ) -> Result<Self> {
        let (buffers, children) = (buffers.into_iter().collect(), children.into_iter().collect());
        Parts { data_type, offset: 0, len, null_count: None, validity, buffers, children }.build()
    }
}

impl Parts {
    /// Checks the structure, and makes the array. Fails if a count, size, alignment or child type is wrong, or if the
    /// buffers are on different devices. The contents are validated when they are used.
    pub fn build(self) -> Result<DeviceArray> {
        let depth = 1 + self.children.iter().map(DeviceArray::depth).max().unwrap_or(0);
        check_depth(depth)?;
        self.check()?;
        let Self { data_type, offset, len, null_count, validity, buffers, mut children } = self;
        if !children.is_empty() {
            children
                .iter_mut()
                .zip(child_fields(&data_type))
                .for_each(|(child, field)| child.set_ordered_from(field));
        }
        let devices = validity.iter().chain(&buffers).map(Buffer::device);
        let device = common_device(devices.chain(children.iter().filter_map(DeviceArray::device)))?;
        let null_count = match validity {
            Some(_) if len > 0 => null_count,
            _ => Some(if data_type == DataType::Null { len } else { 0 }),
        };
        let whole = (offset, len, null_count);
        Ok(DeviceArray::from_checked_parts(data_type, whole, validity, buffers, children, device, depth))
    }

    fn check(&self) -> Result<()> {
        let layout = Layout::of(&self.data_type)?;
        let rows = self.offset.checked_add(self.len).filter(|&rows| i64::try_from(rows).is_ok());
        let rows =
            rows.ok_or_else(|| invalid_data("an array's offset and length must add up to less than 2^63"))?;
        self.check_validity(layout, rows)?;
        self.check_buffers(layout, rows)?;
        self.check_children(layout, rows)
    }

    fn check_validity(&self, layout: Layout, rows: usize) -> Result<()> {
        match (&self.validity, self.null_count) {
            (Some(_), _) if !layout.has_validity() => {
                Err(invalid_data(format!("{} has no validity bits", self.data_type)))
            }
            (_, Some(nulls)) if nulls > self.len => {
                Err(invalid_data(format!("{} nulls in {} rows", Count(nulls), Count(self.len))))
            }
            (Some(bits), _) => {
                check_extent(bits, Extent::Bits, rows).map_err(|error| error.context("validity bits"))
            }
            (None, Some(1..)) if layout != Layout::Null => {
                Err(invalid_data("there are nulls, but no validity bits"))
            }
            (None, _) => Ok(()),
        }
    }

    fn check_buffers(&self, layout: Layout, rows: usize) -> Result<()> {
        let (extents, given) = (layout.extents(), self.buffers.len());
        if given < extents.len() || given > extents.len() && layout != Layout::Views {
            let (data_type, needed) = (&self.data_type, extents.len());
            return Err(invalid_data(format!(
                "{data_type} has {needed} buffers besides its validity bits, not {given}"
            )));
        }
        self.buffers.iter().zip(extents).enumerate().try_for_each(|(index, (buffer, extent))| {
            check_extent(buffer, extent, rows).map_err(|error| error.context(format!("buffer {index}")))
        })
    }

    fn check_children(&self, layout: Layout, rows: usize) -> Result<()> {
        if matches!(layout, Layout::Fixed(_)) && self.children.is_empty() {
            return Ok(());
        }
        let types = child_types(&self.data_type);
        if types.len() != self.children.len() {
            let (data_type, needed, given) = (&self.data_type, types.len(), self.children.len());
            return Err(invalid_data(format!("{data_type} has {needed} children, not {given}")));
        }
        let needed = match layout {
            Layout::StructOrFixedList(each) => rows.saturating_mul(each),
            Layout::SparseUnion => rows,
            Layout::RunEnds(_) => self.children[0].len().max(self.len.min(1)),
            _ => 0,
        };
        for (index, (child, expected)) in self.children.iter().zip(types).enumerate() {
            if child.data_type() != expected {
                return Err(invalid_data(format!("child {index} is {}, not {expected}", child.data_type())));
            }
            if child.len() < needed {
                return Err(invalid_data(format!(
                    "child {index} has {} rows, and needs {}",
                    Count(child.len()),
                    Count(needed)
                )));
            }
        }
        match layout {
            Layout::RunEnds(_) if self.children[0].known_null_count() != Some(0) => {
                Err(invalid_data("run ends must be known to have no nulls"))
            }
            Layout::RunEnds(width) if rows >> (8 * width - 1) != 0 => {
                Err(invalid_data(format!("{} rows are too many for run ends of {width} bytes", Count(rows))))
            }
            _ => Ok(()),
        }
    }
}

/// Checks that a buffer is large enough for `rows`, and aligned for its elements.
pub fn check_extent(buffer: &Buffer, extent: Extent, rows: usize) -> Result<()> {
    let (needed, align) = match extent {
        Extent::Bits => (rows.div_ceil(8), 1),
        // Arrow lets an empty array leave out its one offset.
        Extent::Offsets(element) if rows > 0 => ((rows + 1).saturating_mul(element.width), element.align),
        Extent::Rows(element) | Extent::Offsets(element) => {
            (rows.saturating_mul(element.width), element.align)
        }
        Extent::Any => (0, 1),
    };
    if buffer.len() < needed {
        let (has, rows, needed) = (Count(buffer.len()), Count(rows), Count(needed));
        return Err(invalid_data(format!("it has {has} bytes, and {rows} rows need {needed}")));
    }
    if !buffer.is_empty() && !buffer.address().is_multiple_of(align) {
        return Err(invalid_data(format!(
            "its address, {:#x}, is not aligned to {align} bytes",
            buffer.address()
        )));
    }
    Ok(())
}

/// The device that all of `devices` are, or `None` if there are none. Fails if they differ.
pub(crate) fn common_device<'a>(mut devices: impl Iterator<Item = &'a Device>) -> Result<Option<Device>> {
    let Some(first) = devices.next() else { return Ok(None) };
    match devices.find(|&other| other != first) {
        None => Ok(Some(first.clone())),
        Some(other) => {
            Err(Error::new(ErrorKind::DeviceMismatch, format!("buffers are on both {first} and {other}")))
        }
    }
}

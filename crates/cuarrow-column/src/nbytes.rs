//! Counting the bytes that an array's rows refer to, as pyarrow does.

use std::ops::Range;

use arrow_schema::{DataType, UnionFields};
use cuarrow_base::Count;
use cuarrow_memory::{Buffer, ExecContext, Result};

use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::error::{in_column, invalid_data};
use crate::layout::{Layout, child_types};

impl DeviceArray {
    /// The bytes that the rows refer to, as pyarrow's `nbytes` counts them.
    ///
    /// A slice counts only its own rows, but a dictionary's values, a view's data and a list view's child count in
    /// full. As in pyarrow, the last offset and a struct's validity bits are left out. A dense union's child counts
    /// from the first row that is used to the last.
    ///
    /// If the type has strings, binaries, lists, maps, dense unions or runs in it, the call must read their offsets,
    /// and so waits for the device.
    ///
    /// ```
    /// use arrow_array::StringArray;
    /// use cuarrow_column::DeviceArray;
    /// use cuarrow_memory::{Device, ExecContext};
    ///
    /// let ctx = ExecContext::new(&Device::detect())?;
    /// let array = DeviceArray::from_host(&StringArray::from(vec!["a", "bc", "def"]), &ctx, ctx.temp())?;
    /// assert_eq!(array.slice(1, 2)?.nbytes(&ctx)?, 2 * 4 + 5);
    /// # Ok::<(), cuarrow_memory::Error>(())
    /// ```
    pub fn nbytes(&self, ctx: &ExecContext) -> Result<usize> {
        let layout = Layout::of(self.data_type())?;
        let (first, len, children) = (self.offset(), self.len(), self.children());
        let rows = first..first + len;
        let bits = rows.end.div_ceil(8) - first / 8;
        let has_validity = self.validity().is_some() && !matches!(self.data_type(), DataType::Struct(_));
        let children_bytes = |rows: Range<usize>| -> Result<usize> {
            children.iter().map(|child| child.slice(rows.start, rows.len())?.nbytes(ctx)).sum()
        };
        let values = match (layout, self.data_type()) {
            (Layout::Null, _) => 0,
            (Layout::Bits, _) => bits,
            (Layout::Fixed(element), _) => len * element.width,
            (Layout::Bytes(width), _) => {
                len * width + offset_span(self, width, self.buffers()[1].len(), ctx)?.len()
            }
            (Layout::Views, _) => len * 16 + self.buffers()[1..].iter().map(Buffer::len).sum::<usize>(),
            (Layout::List(width), _) => {
                len * width + children_bytes(offset_span(self, width, children[0].len(), ctx)?)?
            }
            (Layout::ListView(width), _) => 2 * len * width + children[0].nbytes(ctx)?,
            (Layout::StructOrFixedList(each), _) => children_bytes(first * each..rows.end * each)?,
            (Layout::DenseUnion, DataType::Union(fields, _)) => {
                len * 5 + dense_children_bytes(self, fields, ctx)?
            }
            (Layout::SparseUnion | Layout::DenseUnion, _) => len + children_bytes(rows)?,
            (Layout::Dictionary(width), _) => len * width + children[0].nbytes(ctx)?,
            (Layout::RunEnds(width), _) => children_bytes(runs(self, width, ctx)?)?,
        };
        Ok(values + if has_validity { bits } else { 0 })
    }
}

impl DeviceRecordBatch {
    /// The sum of the columns' [`nbytes`](DeviceArray::nbytes), which may wait for the device.
    pub fn nbytes(&self, ctx: &ExecContext) -> Result<usize> {
        let schema = self.schema();
        let columns = self.columns().iter().zip(schema.fields());
        columns.map(|(column, field)| column.nbytes(ctx).map_err(|error| in_column(field, error))).sum()
    }
}

/// Whether [`DeviceArray::nbytes`] reads the device, and so waits for it, for arrays of this type.
pub fn nbytes_reads_device(data_type: &DataType) -> bool {
    matches!(
        Layout::of(data_type),
        Ok(Layout::Bytes(_) | Layout::List(_) | Layout::DenseUnion | Layout::RunEnds(_))
    ) || child_types(data_type).into_iter().any(nbytes_reads_device)
}

/// The range of bytes or child rows from the array's first offset to its last. Fails if the range goes past `limit`.
fn offset_span(array: &DeviceArray, width: usize, limit: usize, ctx: &ExecContext) -> Result<Range<usize>> {
    let offsets = &array.buffers()[0];
    // Arrow lets an empty array leave out its one offset.
    if array.is_empty() && offsets.len() < (array.offset() + 1) * width {
        return Ok(0..0);
    }
    let offset = |row| download(offsets, row..row + 1, width, ctx).map(|offsets| offsets[0]);
    let (start, end) = (offset(array.offset())?, offset(array.offset() + array.len())?);
    match (usize::try_from(start), usize::try_from(end)) {
        (Ok(start), Ok(end)) if start <= end && end <= limit => Ok(start..end),
        _ if array.is_empty() => Ok(0..0),
        _ => Err(invalid_data(format!(
            "the offsets go from {start} to {end}, not upwards within 0 to {}",
            Count(limit)
        ))),
    }
}

/// The bytes of a dense union's children. Each child counts from the first row that is used to the last.
fn dense_children_bytes(union: &DeviceArray, fields: &UnionFields, ctx: &ExecContext) -> Result<usize> {
    let rows = union.offset()..union.offset() + union.len();
    let ids = download(&union.buffers()[0], rows.clone(), 1, ctx)?;
    let offsets = download(&union.buffers()[1], rows, 4, ctx)?;
    let child_bytes = |((id, _), child): ((i8, _), &DeviceArray)| {
        let used =
            ids.iter().zip(&offsets).filter(|&(&row_id, _)| row_id == i64::from(id)).map(|(_, &at)| at);
        match used.clone().min().zip(used.max()) {
            None => child.slice(0, 0)?.nbytes(ctx),
            Some((first, last)) if first >= 0 && (last as usize) < child.len() => {
                child.slice(first as usize, (last - first) as usize + 1)?.nbytes(ctx)
            }
            Some(_) => Err(invalid_data(format!("an offset of type id {id} is outside its child"))),
        }
    };
    fields.iter().zip(union.children()).map(child_bytes).sum()
}

/// The runs in which the array's rows lie.
fn runs(array: &DeviceArray, width: usize, ctx: &ExecContext) -> Result<Range<usize>> {
    let (ends, end) = (&array.children()[0], array.offset() + array.len());
    let ends = download(&ends.buffers()[0], ends.offset()..ends.offset() + ends.len(), width, ctx)?;
    let run_of = |row: usize| ends.iter().position(|&end| end > row as i64);
    if array.is_empty() {
        let run = run_of(array.offset()).unwrap_or(ends.len());
        return Ok(run..run);
    }
    let runs = run_of(array.offset()).zip(run_of(end - 1)).map(|(first, last)| first..last + 1);
    runs.ok_or_else(|| invalid_data(format!("the runs end before row {}", Count(end))))
}

/// Downloads the signed integers of this width at these positions in a buffer.
fn download(buffer: &Buffer, positions: Range<usize>, width: usize, ctx: &ExecContext) -> Result<Vec<i64>> {
    if positions.is_empty() {
        return Ok(Vec::new());
    }
    let bytes = buffer.slice(positions.start * width, positions.len() * width)?.to_host(ctx)?;
    let widen = |integer: &[u8]| {
        let mut wide = [0; 8];
        wide[8 - width..].copy_from_slice(integer);
        i64::from_le_bytes(wide) >> (8 * (8 - width))
    };
    Ok(bytes.chunks_exact(width).map(widen).collect())
}

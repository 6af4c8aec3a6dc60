//! [`Column`], the kernel argument for an array of any type, and helpers for the nulls and offsets of arrays.
//!
//! A column describes one *level* of an array: its own buffers, without its children.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::Layout;
use cuarrow_memory::{Buffer, ExecContext, Result};

use super::buffers::upload_words;
use super::{Arguments, Declarations, Param, kernel_enum};
use crate::kernel_params;

kernel_params! {
    /// A bitmap that starts at the bit `offset`. If `data` is `None`, every bit is set.
    #[derive(Clone, Default)]
    pub(crate) struct Bits {
        pub(crate) data: Option<Buffer>,
        pub(crate) offset: usize,
    }
    with "bits.cuh";
}

impl Bits {
    /// The validity of an array. If the array is known to have no nulls, its bitmap is left out, so that all kernels
    /// agree on its nulls.
    pub(crate) fn validity(array: &DeviceArray) -> Self {
        Self { data: array.validity().filter(|_| may_have_nulls(array)).cloned(), offset: array.offset() }
    }

    /// The values of a boolean array.
    pub(crate) fn values(array: &DeviceArray) -> Self {
        Self { data: Some(array.buffers()[0].clone()), offset: array.offset() }
    }
}

kernel_enum! {
    /// How a level's values are stored.
    #[derive(Default)]
    pub(crate) enum Kind {
        #[default]
        Nothing,
        Bits,
        Fixed,
        Offsets,
        Views,
        ListViews,
    }
}

kernel_params! {
    /// The kernel argument for one level of an array. It is valid only on the stream that created it.
    #[derive(Clone, Default)]
    pub(crate) struct Column {
        pub(crate) validity: Bits,
        /// The first buffer, from the array's first row on. For booleans it is the whole bitmap, which is read at the
        /// validity's offset.
        pub(crate) values: Option<Buffer>,
        /// The second buffer: the bytes of strings, the sizes of list views, or a table of the data buffers of views.
        data: Data,
        pub(crate) kind: Kind,
        /// The bytes of one entry of `values`.
        pub(crate) width: usize,
    }
    with "column.cuh";
    /// A view of up to this many bytes holds them inline.
    const MAX_INLINE_BYTES: u32 = 12;
}

#[derive(Clone, Default)]
struct Data {
    buffer: Option<Buffer>,
    /// Keeps alive the buffers whose addresses are in a table of views.
    _held: Option<DeviceArray>,
}

impl Param for Data {
    fn declare(declarations: &mut Declarations) -> String {
        Buffer::declare(declarations)
    }

    fn write(&self, arguments: &mut Arguments) {
        self.buffer.write(arguments);
    }
}

impl Column {
    /// The top level of an array. The values of a dictionary's column are its keys, and those of a union's are its
    /// type ids. A type with no buffer has only its validity.
    pub(crate) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        let (mut data, mut held) = (None, None);
        let (kind, width) = match Layout::of(array.data_type())? {
            Layout::Null => return Ok(Self::default()),
            Layout::Bits => (Kind::Bits, 0),
            Layout::Fixed(element) => (Kind::Fixed, element.width),
            Layout::Dictionary(width) => (Kind::Fixed, width),
            Layout::SparseUnion | Layout::DenseUnion => (Kind::Fixed, 1),
            Layout::StructOrFixedList(_) | Layout::RunEnds(_) => (Kind::Fixed, 0),
            Layout::List(width) => (Kind::Offsets, width),
            Layout::Bytes(width) => {
                data = Some(array.buffers()[1].clone());
                (Kind::Offsets, width)
            }
            Layout::ListView(width) => {
                data = Some(buffer_from_offset(array, 1, width)?);
                (Kind::ListViews, width)
            }
            Layout::Views => {
                let entry = |buffer: &Buffer| Ok([buffer.ptr(ctx.stream())?.address(), buffer.len()]);
                let table = array.buffers()[1..].iter().map(entry).collect::<Result<Vec<_>>>()?;
                (data, held) =
                    (Some(upload_words(table.as_flattened(), ctx, ctx.temp())?), Some(array.clone()));
                (Kind::Views, 16)
            }
        };
        let values = array.buffers().first().map(|_| buffer_from_offset(array, 0, width)).transpose()?;
        Ok(Self {
            validity: Bits::validity(array),
            values,
            data: Data { buffer: data, _held: held },
            kind,
            width,
        })
    }

    /// A column with the same nulls as this one, and with other values of a fixed width.
    pub(crate) fn with_values(&self, values: Buffer, width: usize) -> Self {
        Self {
            validity: self.validity.clone(),
            values: Some(values),
            kind: Kind::Fixed,
            width,
            ..Self::default()
        }
    }
}

/// Whether the array's own validity may have a null.
pub(crate) fn may_have_nulls(array: &DeviceArray) -> bool {
    array.known_null_count() != Some(0)
}

/// Whether the array is a dictionary, a union or a run-end array whose rows may refer to null values.
pub(crate) fn may_have_null_values(array: &DeviceArray) -> bool {
    matches!(array.data_type(), DataType::Dictionary(..) | DataType::Union(..) | DataType::RunEndEncoded(..))
        && array.children().iter().any(may_have_logical_nulls)
}

/// Whether a row may be null, either by its own validity bit or because it refers to a null value.
pub(crate) fn may_have_logical_nulls(array: &DeviceArray) -> bool {
    may_have_nulls(array) || may_have_null_values(array)
}

/// The rows of `child` that belong to the rows of `parent`, where each parent row has `list_size` child rows.
pub(crate) fn child_slice(
    parent: &DeviceArray,
    child: &DeviceArray,
    list_size: usize,
) -> Result<DeviceArray> {
    child.slice(parent.offset() * list_size, parent.len() * list_size)
}

/// The array's buffer at `index`, starting at the array's offset. Each row takes `width` bytes.
pub(crate) fn buffer_from_offset(array: &DeviceArray, index: usize, width: usize) -> Result<Buffer> {
    let (buffer, start) = (&array.buffers()[index], array.offset() * width);
    buffer.slice(start, buffer.len() - start)
}

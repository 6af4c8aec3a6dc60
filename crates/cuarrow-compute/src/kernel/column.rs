//! One level of an array of any type, as kernels take it.

use arrow_schema::DataType;
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::Layout;
use cuarrow_memory::{Buffer, ExecContext, Result};

use super::buffers::upload_words;
use super::{Arguments, Declarations, Param, kernel_enum};
use crate::kernel_params;

kernel_params! {
    /// A bitmap from some bit on. With no data, every bit is set.
    #[derive(Clone, Default)]
    pub(crate) struct Bits {
        pub(crate) data: Option<Buffer>,
        pub(crate) offset: usize,
    }
    with "bits.cuh";
}

impl Bits {
    /// An array that is known to have no nulls is always read without its bits, so all kernels agree on its nulls.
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
    /// It is good for the stream of the context that made it.
    #[derive(Clone, Default)]
    pub(crate) struct Column {
        pub(crate) validity: Bits,
        /// It starts at the first row, except for bits, which share the validity's offset.
        pub(crate) values: Option<Buffer>,
        /// The bytes under offsets, the sizes of list views, or a table of the buffers under views.
        data: Data,
        pub(crate) kind: Kind,
        pub(crate) width: usize,
    }
    with "column.cuh";
    /// The most bytes that a view holds itself.
    const MAX_INLINE_BYTES: u32 = 12;
}

#[derive(Clone, Default)]
struct Data {
    buffer: Option<Buffer>,
    /// The owner of the addresses in a table of views.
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
    /// Of a dictionary this is the keys, and of a union the type ids. A type with no buffer has just its validity.
    pub(crate) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        let (mut data, mut held) = (None, None);
        let (kind, width) = match Layout::of(array.data_type())? {
            Layout::Null => return Ok(Self::default()),
            Layout::Bits => (Kind::Bits, 0),
            Layout::Fixed(element) => (Kind::Fixed, element.width),
            Layout::Dictionary(width) => (Kind::Fixed, width),
            Layout::SparseUnion | Layout::DenseUnion => (Kind::Fixed, 1),
            Layout::Grouped(_) | Layout::RunEnds(_) => (Kind::Fixed, 0),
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

    /// Other values, of a fixed width, with the same nulls.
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

pub(crate) fn may_have_nulls(array: &DeviceArray) -> bool {
    array.known_null_count() != Some(0)
}

/// Whether the rows of a dictionary, a union or a run-end array may stand for values that are null.
pub(crate) fn may_have_null_values(array: &DeviceArray) -> bool {
    matches!(array.data_type(), DataType::Dictionary(..) | DataType::Union(..) | DataType::RunEndEncoded(..))
        && array.children().iter().any(may_have_logical_nulls)
}

/// Whether a row may be null, by its own validity bit or by the value that it stands for.
pub(crate) fn may_have_logical_nulls(array: &DeviceArray) -> bool {
    may_have_nulls(array) || may_have_null_values(array)
}

/// The rows of a child that has `list_size` for every row of its parent.
pub(crate) fn child_slice(parent: &DeviceArray, child: &DeviceArray, list_size: usize) -> Result<DeviceArray> {
    child.slice(parent.offset() * list_size, parent.len() * list_size)
}

/// One of an array's buffers, whose rows have this width, without those before the array's first.
pub(crate) fn buffer_from_offset(array: &DeviceArray, index: usize, width: usize) -> Result<Buffer> {
    let (buffer, start) = (&array.buffers()[index], array.offset() * width);
    buffer.slice(start, buffer.len() - start)
}

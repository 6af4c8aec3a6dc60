//! How an element-wise function reads each type. `inputs.cuh` has the readers.

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::Layout;
use cuarrow_memory::{ExecContext, Result};

use crate::errors::unsupported;
use crate::kernel::column::{Column, child_slice};
use crate::kernel::element_of;
use crate::plan::order::value_type;
use crate::plan::{Family, family};

/// The C++ that reads one input. A reader is made from one `Column` for each level of the input's type.
pub(super) struct Reader {
    pub(super) type_name: String,
    /// The initialiser of the reader.
    pub(super) value: String,
}

impl Reader {
    /// The reader for a type. `levels` is the number of `Column` parameters that earlier readers use, and this adds
    /// its own.
    pub(super) fn of(data_type: &DataType, levels: &mut usize) -> Result<Self> {
        let level = *levels;
        *levels += 1;
        let leaf = |type_name| Ok(Self { type_name, value: format!("{{level{level}}}") });
        let (outer, child) = match (data_type, Layout::of(data_type)?, items_of(data_type)) {
            (DataType::Dictionary(_, values), Layout::Dictionary(width), _) => {
                (format!("ReadDictionary<{width}"), &**values)
            }
            (_, Layout::List(width), Some(items)) => {
                (format!("ReadList<Kind::Offsets, {width}"), items.data_type())
            }
            (_, Layout::ListView(width), Some(items)) => {
                (format!("ReadList<Kind::ListViews, {width}"), items.data_type())
            }
            (_, Layout::StructOrFixedList(list_size), Some(items)) => {
                (format!("ReadList<Kind::Fixed, {list_size}"), items.data_type())
            }
            (_, Layout::Bytes(width), _) => return leaf(format!("ReadBytes<Kind::Offsets, {width}>")),
            (_, Layout::Views, _) => return leaf("ReadBytes<Kind::Views, 16>".into()),
            (DataType::FixedSizeBinary(width), ..) => {
                return leaf(format!("ReadBytes<Kind::Fixed, {width}>"));
            }
            _ => return leaf(format!("ReadNumber<{}>", number_of(data_type)?)),
        };
        let Self { type_name, value } = Self::of(child, levels)?;
        Ok(Self { type_name: format!("{outer}, {type_name}>"), value: format!("{{level{level}, {value}}}") })
    }
}

/// Appends a `Column` for each level of an array, in the order in which its [`Reader`] takes them.
pub(super) fn add_levels(array: &DeviceArray, levels: &mut Vec<Column>, ctx: &ExecContext) -> Result<()> {
    levels.push(Column::of(array, ctx)?);
    match (array.children().first(), Layout::of(array.data_type())?) {
        (Some(items), Layout::StructOrFixedList(list_size)) => {
            add_levels(&child_slice(array, items, list_size)?, levels, ctx)
        }
        (Some(child), _) => add_levels(child, levels, ctx),
        (None, _) => Ok(()),
    }
}

/// Whether a function that is declared for the type `a` can read the type `b`, because it would see the same values.
pub(super) fn has_same_values(a: &DataType, b: &DataType) -> bool {
    let (a, b) = (value_type(a), value_type(b));
    match (a, items_of(a), items_of(b)) {
        // The function may rely on the fixed size.
        (DataType::FixedSizeBinary(_), ..) => a == b,
        (DataType::FixedSizeList(_, size), ..) if !matches!(b, DataType::FixedSizeList(_, other) if other == size) => {
            false
        }
        (DataType::Decimal128(_, scale), ..) => matches!(b, DataType::Decimal128(_, other) if other == scale),
        (_, Some(a), Some(b)) => has_same_values(a.data_type(), b.data_type()),
        _ => a == b || matches!(family(a), Some(Family::Text | Family::Binary)) && family(a) == family(b),
    }
}

/// The C++ type of a number or a boolean.
pub(super) fn number_of(data_type: &DataType) -> Result<&'static str> {
    let number = if let DataType::Decimal128(..) = data_type { Some("i128") } else { element_of(data_type) };
    number.ok_or_else(|| unsupported(format!("an element-wise function cannot use {data_type}")))
}

fn items_of(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(items) | LargeList(items) | ListView(items) | LargeListView(items) | FixedSizeList(items, _) => {
            Some(items)
        }
        _ => None,
    }
}

//! How each data type is laid out in buffers and children. The rest of the crate handles these layouts, not the types.

use arrow_schema::{DataType, Field, FieldRef, IntervalUnit, TimeUnit, UnionMode};
use cuarrow_memory::{Error, ErrorKind, Result};
use smallvec::{SmallVec, smallvec};

/// The deepest that types may nest. `Int32` has depth 1, and a list of it depth 2.
pub(crate) const MAX_DEPTH: usize = 64;

/// How a type's buffers and children hold its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// No buffers.
    Null,
    /// One bit for each row.
    Bits,
    /// One element for each row.
    Fixed(Element),
    /// A buffer of offsets of this width, and a buffer of bytes.
    Bytes(usize),
    /// Sixteen-byte views, then any number of buffers of bytes.
    Views,
    /// Offsets of this width into one child.
    List(usize),
    /// Offsets and sizes of this width into one child.
    ListView(usize),
    /// A struct, or a fixed-size list. Each row consists of this many rows of every child.
    StructOrFixedList(usize),
    /// Type ids, and children as long as the array.
    SparseUnion,
    /// Type ids, and offsets into the children.
    DenseUnion,
    /// Keys of this width into one child.
    Dictionary(usize),
    /// Two children: run ends of this width, and values.
    RunEnds(usize),
}

/// A value of fixed size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    /// Its size in bytes.
    pub width: usize,
    pub(crate) align: usize,
}

impl Element {
    /// Arrow's IPC format aligns to 8 bytes only, so no element may need more.
    const fn of(width: usize) -> Self {
        Self { width, align: if width < 8 { width } else { 8 } }
    }
}

/// What one buffer must hold, which gives its smallest size and its alignment.
#[derive(Clone, Copy, Debug)]
pub enum Extent {
    /// One bit for each row.
    Bits,
    /// One element for each row.
    Rows(Element),
    /// One element for each row, and one more.
    Offsets(Element),
    /// Any number of bytes. Only the contents of other buffers say how many are needed.
    Any,
}

impl Layout {
    /// The layout of a type. Fails if the type's own parameters are impossible. [`check_type`] also checks its
    /// children.
    pub fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        let impossible =
            |why: &str| Error::new(ErrorKind::InvalidData, format!("impossible type {data_type}: {why}"));
        let size = |size: i32| usize::try_from(size).map_err(|_| impossible("its size is negative"));
        let fixed = |width| Self::Fixed(Element::of(width));
        let decimal = |width, precision: u8, max_precision| match (1..=max_precision).contains(&precision) {
            true => Ok(fixed(width)),
            false => Err(impossible(&format!("its precision must be from 1 to {max_precision}"))),
        };
        Ok(match data_type {
            Null => Self::Null,
            Boolean => Self::Bits,
            Int8 | UInt8 => fixed(1),
            Int16 | UInt16 | Float16 => fixed(2),
            Time32(TimeUnit::Microsecond | TimeUnit::Nanosecond)
            | Time64(TimeUnit::Second | TimeUnit::Millisecond) => {
                return Err(impossible("its unit belongs to the other width"));
            }
            Int32 | UInt32 | Float32 | Date32 | Time32(_) | Interval(IntervalUnit::YearMonth) => fixed(4),
            Int64 | UInt64 | Float64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) => fixed(8),
            Interval(IntervalUnit::DayTime) => Self::Fixed(Element { width: 8, align: 4 }),
            Interval(IntervalUnit::MonthDayNano) => fixed(16),
            Decimal32(precision, _) => decimal(4, *precision, 9)?,
            Decimal64(precision, _) => decimal(8, *precision, 18)?,
            Decimal128(precision, _) => decimal(16, *precision, 38)?,
            Decimal256(precision, _) => decimal(32, *precision, 76)?,
            FixedSizeBinary(width) => Self::Fixed(Element { width: size(*width)?, align: 1 }),
            Binary | Utf8 => Self::Bytes(4),
            LargeBinary | LargeUtf8 => Self::Bytes(8),
            BinaryView | Utf8View => Self::Views,
            List(_) => Self::List(4),
            LargeList(_) => Self::List(8),
            Map(entries, _) => match entries.data_type() {
                Struct(pair) if pair.len() == 2 && !entries.is_nullable() && !pair[0].is_nullable() => {
                    Self::List(4)
                }
                _ => {
                    return Err(impossible(
                        "its entries must be a key and a value, with no null entry or key",
                    ));
                }
            },
            ListView(_) => Self::ListView(4),
            LargeListView(_) => Self::ListView(8),
            FixedSizeList(_, rows) => Self::StructOrFixedList(size(*rows)?),
            Struct(_) => Self::StructOrFixedList(1),
            Union(fields, mode) => {
                let ids = fields.iter().try_fold(0_u128, |seen, (id, _)| {
                    let bit = 1 << u8::try_from(id).ok()?;
                    (seen & bit == 0).then_some(seen | bit)
                });
                ids.ok_or_else(|| impossible("its type ids must be distinct, and not negative"))?;
                if *mode == UnionMode::Dense { Self::DenseUnion } else { Self::SparseUnion }
            }
            Dictionary(key, _) => match key.primitive_width() {
                Some(width) if key.is_dictionary_key_type() => Self::Dictionary(width),
                _ => return Err(impossible("its keys must be integers")),
            },
            RunEndEncoded(ends, _) => match ends.data_type().primitive_width() {
                Some(width) if ends.data_type().is_run_ends_type() && !ends.is_nullable() => {
                    Self::RunEnds(width)
                }
                _ => return Err(impossible("its run ends must be Int16, Int32 or Int64, and not nullable")),
            },
        })
    }

    /// Whether arrays may have validity bits.
    pub fn has_validity(self) -> bool {
        !matches!(self, Self::Null | Self::SparseUnion | Self::DenseUnion | Self::RunEnds(_))
    }

    /// Whether the buffers can hold something invalid, such as an offset that is out of bounds.
    pub fn needs_validation(self) -> bool {
        !matches!(self, Self::Null | Self::Bits | Self::Fixed(_) | Self::StructOrFixedList(_))
    }

    /// What each buffer after the validity bits must hold. [`Self::Views`] also has any number of data buffers, which
    /// are not listed.
    pub fn extents(self) -> SmallVec<[Extent; 2]> {
        let rows = |width| Extent::Rows(Element::of(width));
        match self {
            Self::Null | Self::StructOrFixedList(_) | Self::RunEnds(_) => smallvec![],
            Self::Bits => smallvec![Extent::Bits],
            Self::Fixed(element) => smallvec![Extent::Rows(element)],
            Self::Bytes(width) => smallvec![Extent::Offsets(Element::of(width)), Extent::Any],
            Self::Views => smallvec![rows(16)],
            Self::List(width) => smallvec![Extent::Offsets(Element::of(width))],
            Self::ListView(width) => smallvec![rows(width), rows(width)],
            Self::SparseUnion => smallvec![rows(1)],
            Self::DenseUnion => smallvec![rows(1), rows(4)],
            Self::Dictionary(width) => smallvec![rows(width)],
        }
    }
}

/// The fields of an array's children, in order. A dictionary's values have no field, so they are not listed.
pub fn child_fields(data_type: &DataType) -> SmallVec<[&FieldRef; 2]> {
    use DataType::*;
    match data_type {
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _)
        | Map(item, _) => smallvec![item],
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(ends, values) => smallvec![ends, values],
        _ => smallvec![],
    }
}

/// The same type, with `change` made to each of its [`child_fields`], in order.
pub fn with_child_fields(data_type: &DataType, mut change: impl FnMut(&Field) -> Field) -> DataType {
    use DataType::*;
    let mut change = |field: &FieldRef| FieldRef::new(change(field));
    match data_type {
        List(item) => List(change(item)),
        LargeList(item) => LargeList(change(item)),
        ListView(item) => ListView(change(item)),
        LargeListView(item) => LargeListView(change(item)),
        FixedSizeList(item, len) => FixedSizeList(change(item), *len),
        Map(entries, is_sorted) => Map(change(entries), *is_sorted),
        Struct(fields) => Struct(fields.iter().map(change).collect()),
        Union(fields, mode) => Union(fields.iter().map(|(id, field)| (id, change(field))).collect(), *mode),
        RunEndEncoded(ends, values) => RunEndEncoded(change(ends), change(values)),
        other => other.clone(),
    }
}

/// The types of an array's children, in order. A dictionary's one child is its values.
#[inline]
pub fn child_types(data_type: &DataType) -> SmallVec<[&DataType; 2]> {
    match data_type {
        DataType::Dictionary(_, values) => smallvec![&**values],
        flat if flat.is_primitive() => smallvec![],
        other => child_fields(other).into_iter().map(|field| field.data_type()).collect(),
    }
}

/// Checks that arrays of this type can exist: its parameters and those of all its children are possible, and it does
/// not nest too deep.
pub fn check_type(data_type: &DataType) -> Result<()> {
    fn check_at(data_type: &DataType, depth: usize) -> Result<()> {
        check_depth(depth)?;
        match Layout::of(data_type)? {
            Layout::Fixed(_) => Ok(()),
            _ => child_types(data_type).into_iter().try_for_each(|child| check_at(child, depth + 1)),
        }
    }
    check_at(data_type, 1)
}

/// Fails if `depth` is deeper than types may nest. A type with no children has depth 1.
pub fn check_depth(depth: usize) -> Result<()> {
    if depth <= MAX_DEPTH {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Unsupported, format!("types may nest only {MAX_DEPTH} deep")))
}

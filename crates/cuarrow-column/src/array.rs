//! [`DeviceArray`]: one column on a device.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::LocalKey;

use arrow_schema::{DataType, Field};
use cuarrow_base::{Recycled, RecycledArc, Spares};
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, Result};
use smallvec::SmallVec;

/// An Arrow array of any type, in Arrow's own layout, whose values are on a device.
///
/// The type, the length and the buffers' sizes are kept on the host, and are checked when the array is made. Cloning
/// and slicing copy nothing.
///
/// ```
/// use arrow_array::{Array, StringArray};
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let names = StringArray::from(vec![Some("EWR"), None, Some("JFK")]);
/// let array = DeviceArray::from_host(&names, &ctx, ctx.temp())?;
/// assert_eq!(array.known_null_count(), Some(1));
/// assert_eq!(array.slice(1, 2)?.to_host(&ctx)?.to_data(), names.slice(1, 2).to_data());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceArray {
    data: RecycledArc<Data>,
    offset: usize,
    len: usize,
    null_count: Option<usize>,
    /// Whether a dictionary is ordered. arrow-rs keeps this flag in a `Field`, but an array on its own has no field.
    is_ordered: bool,
}

/// What all clones and slices of an array share.
struct Data {
    data_type: DataType,
    validity: Option<Buffer>,
    buffers: Buffers,
    children: Vec<DeviceArray>,
    device: Option<Device>,
    depth: usize,
    /// The offset, length and null count that the array was made with. Every slice lies within those rows.
    whole: (usize, usize, Option<usize>),
    /// Whether the contents of all rows in `whole`, and of the children, are known to be valid.
    checked: AtomicBool,
}

thread_local!(static SPARE_DATA: Spares<Data> = const { Spares::empty() });

impl Recycled for Data {
    const SPARES: &'static LocalKey<Spares<Self>> = &SPARE_DATA;
}

/// An array's buffers. One or two buffers need no allocation. Unlike a `SmallVec`, this enum is built in place, without
/// a copy.
enum Buffers {
    One([Buffer; 1]),
    Two([Buffer; 2]),
    Any(Vec<Buffer>),
}

impl From<SmallVec<[Buffer; 2]>> for Buffers {
    fn from(mut buffers: SmallVec<[Buffer; 2]>) -> Self {
        if buffers.len() == 1 {
            return Self::One([buffers.swap_remove(0)]);
        }
        buffers.into_inner().map_or_else(|buffers| Self::Any(buffers.into_vec()), Self::Two)
    }
}

impl DeviceArray {
    /// Makes an array of parts whose structure has been checked. `whole` is the offset, the length and the null count.
    #[inline(always)]
    pub(crate) fn from_checked_parts(
        data_type: DataType,
        whole: (usize, usize, Option<usize>),
        validity: Option<Buffer>,
        buffers: SmallVec<[Buffer; 2]>,
        children: Vec<Self>,
        device: Option<Device>,
        depth: usize,
    ) -> Self {
        let data = RecycledArc::new_with(|| Data {
            data_type,
            validity,
            buffers: buffers.into(),
            children,
            device,
            depth,
            whole,
            checked: false.into(),
        });
        Self { data, offset: whole.0, len: whole.1, null_count: whole.2, is_ordered: false }
    }

    /// As [`Self::from_checked_parts`], for a fixed-width type, which has one buffer and no children.
    #[inline(always)]
    pub(crate) fn of_fixed_width(
        data_type: DataType,
        whole: (usize, usize, Option<usize>),
        validity: Option<Buffer>,
        values: Buffer,
    ) -> Self {
        let data = RecycledArc::new_with(
            #[inline(always)]
            || Data {
                data_type,
                validity,
                device: Some(values.device().clone()),
                buffers: Buffers::One([values]),
                children: Vec::new(),
                depth: 1,
                whole,
                // Values of a fixed width cannot be invalid.
                checked: true.into(),
            },
        );
        Self { data, offset: whole.0, len: whole.1, null_count: whole.2, is_ordered: false }
    }

    /// `len` rows from `offset`, sharing this array's buffers. The null count may become unknown.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        check_rows(offset, len, self.len)?;
        let null_count = match self.null_count {
            known if len == self.len => known,
            Some(nulls) if nulls == self.len => Some(len),
            Some(0) => Some(0),
            _ => (len == 0).then_some(0),
        };
        Ok(Self { data: self.data.clone(), offset: self.offset + offset, len, null_count, ..*self })
    }

    /// The type.
    #[inline]
    pub fn data_type(&self) -> &DataType {
        &self.data.data_type
    }

    /// Whether this is a dictionary whose values are in a meaningful order. Operations compare and sort such an array
    /// by that order.
    ///
    /// A column of a batch takes this flag from its field, and so does a child.
    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// The same array, with its dictionary [ordered](Self::is_ordered) or not. Other types are left as they are.
    #[must_use]
    pub fn with_ordered(mut self, is_ordered: bool) -> Self {
        self.is_ordered = is_ordered && matches!(self.data_type(), DataType::Dictionary(..));
        self
    }

    /// Marks the array as an ordered dictionary if `field` says that it is one.
    #[inline]
    pub(crate) fn set_ordered_from(&mut self, field: &Field) {
        self.is_ordered = field.dict_is_ordered() == Some(true);
    }

    /// The number of rows.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of rows that come before this array's first row, in its validity bits and buffers. As in Arrow's C
    /// interface, the offset also applies to the children of a struct, a fixed-size list and a sparse union.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of nulls, if it is known without reading the device.
    ///
    /// This counts clear validity bits, or every row of a `Null` array. Nulls in children do not count.
    #[inline]
    pub fn known_null_count(&self) -> Option<usize> {
        self.null_count
    }

    /// The validity bits, if there are any.
    #[inline]
    pub fn validity(&self) -> Option<&Buffer> {
        self.data.validity.as_ref()
    }

    /// The buffers after the validity bits.
    #[inline]
    pub fn buffers(&self) -> &[Buffer] {
        match &self.data.buffers {
            Buffers::One(buffers) => buffers,
            Buffers::Two(buffers) => buffers,
            Buffers::Any(buffers) => buffers,
        }
    }

    /// The children. A dictionary's one child is its values.
    #[inline]
    pub fn children(&self) -> &[DeviceArray] {
        &self.data.children
    }

    /// The device of the buffers. An array with no buffers, such as a `Null` array, has no device and can be used on
    /// any.
    #[inline]
    pub fn device(&self) -> Option<&Device> {
        self.data.device.as_ref()
    }

    /// Whether this is a slice of string or binary views that holds more data buffers than it has rows. The slice then
    /// uses few of those buffers, and describing them all to another process would cost more than copying its rows. The
    /// buffers of a dictionary's values do not count.
    #[inline]
    pub fn is_sparse_slice(&self) -> bool {
        /// Describing this many buffers is faster than reading the views to find which are used.
        const MAX_ALWAYS_KEPT_BUFFERS: usize = 64;
        fn data_buffers(array: &DeviceArray) -> usize {
            let children =
                if let DataType::Dictionary(..) = array.data_type() { &[] } else { array.children() };
            array.buffers().len().saturating_sub(2) + children.iter().map(data_buffers).sum::<usize>()
        }
        self.len < self.data.whole.1 && data_buffers(self) > MAX_ALWAYS_KEPT_BUFFERS.max(self.len)
    }

    /// How deep the type nests. An array with no children has depth 1.
    pub(crate) fn depth(&self) -> usize {
        self.data.depth
    }

    /// The total size of the array's buffers and its children's, including the parts that the rows do not use.
    pub(crate) fn size_of_buffers(&self) -> usize {
        let children = self.children().iter().map(Self::size_of_buffers);
        self.own_buffers().map(Buffer::len).chain(children).fold(0, usize::saturating_add)
    }

    /// The validity bits and the other buffers, but not the children's.
    pub(crate) fn own_buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.data.validity.iter().chain(self.buffers())
    }
}

/// A key that is equal for clones of one array, and differs for any other array. It is meaningful only while the array
/// is alive.
pub fn array_identity(array: &DeviceArray) -> (usize, usize, usize) {
    (RecycledArc::address(&array.data), array.offset, array.len)
}

/// The whole array of which `array` is a slice, if its contents have yet to be validated. Gives `None` if they are
/// known to be valid.
pub fn whole_if_unchecked(array: &DeviceArray) -> Option<DeviceArray> {
    let (offset, len, null_count) = array.data.whole;
    let whole = || DeviceArray { data: array.data.clone(), offset, len, null_count, ..*array };
    (!array.data.checked.load(Ordering::Relaxed)).then(whole)
}

/// Records that an array's contents are valid. Kernels then rely on them, for every slice of the array.
///
/// # Safety
///
/// In all rows that [`whole_if_unchecked`] returns, and in all children, the offsets, type ids and run ends are valid. So are
/// the views and keys that are not null, and text that is not null is UTF-8.
#[allow(unsafe_code)]
pub unsafe fn mark_checked(array: &DeviceArray) {
    array.data.checked.store(true, Ordering::Relaxed);
}

/// Checks that `len` rows from `offset` lie within `rows` rows.
pub(crate) fn check_rows(offset: usize, len: usize, rows: usize) -> Result<()> {
    if offset.checked_add(len).is_some_and(|end| end <= rows) {
        return Ok(());
    }
    Err(Error::new(ErrorKind::InvalidArgument, format!("cannot take {len} rows from row {offset} of {rows}")))
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceArray")
            .field("data_type", self.data_type())
            .field("len", &self.len)
            .field("offset", &self.offset)
            .field("null_count", &self.null_count)
            .field("device", &self.device())
            .finish_non_exhaustive()
    }
}

//! Safeguards around arrow-rs's `take`, `filter` and `concat`.
//!
//! Those functions panic on a result that is too large for its offsets, and rename the fields of run-end encoded types.
//! They also refuse a null in a field that is not nullable, which pyarrow allows.

use std::mem::discriminant;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use arrow_array::{ArrayRef, make_array};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType, FieldRef};
use cuarrow_base::Count;
use cuarrow_memory::{Error, ErrorKind, Result};

use crate::error::invalid_argument;
use crate::layout::{Layout, child_types};

/// Calls a function of arrow-rs. Its error, or its panic on a result that does not fit its type, becomes an
/// [`InvalidArgument`](ErrorKind::InvalidArgument) error.
pub fn call_arrow<T>(function: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    let result = catch_panic(function)
        .map_err(|message| invalid_argument(format!("the result does not fit its type: {message}")))?;
    result.map_err(|cause| invalid_argument("there can be no such result").with_source(cause))
}

/// Runs `work`. If it panics, the error is the panic's message, and whatever `work` was changing may be left half changed.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|cause| {
        let message = cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref().copied());
        message.unwrap_or_default().to_owned()
    })
}

/// Fails unless an offset or a run end of `width` bytes can hold `total`. The width is 2, 4 or 8.
pub fn check_fits(total: usize, width: usize) -> Result<()> {
    if total >> (8 * width - 1) == 0 {
        return Ok(());
    }
    let (total, bits) = (Count(total), 8 * width);
    let advice = if width == 4 { ": use a large type, or fewer rows at a time" } else { "" };
    let message =
        format!("the result would need offsets up to {total}, which overflow its type's {bits} bits{advice}");
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

/// Checks that the concatenation of arrays of one type would fit that type.
pub(crate) fn check_concat(parts: &[ArrayRef]) -> Result<()> {
    let parts: Vec<_> = parts.iter().map(|part| part.to_data()).collect();
    let rows = parts.iter().map(|part| (part, 0..part.len())).collect();
    parts.first().map_or(Ok(()), |first| check_rows_fit(first.data_type(), rows, 0))
}

/// Checks that taking the rows at `indices` would give a result that fits the array's type. `None` stands for a null.
///
/// # Panics
///
/// It may panic if an index is out of bounds.
pub fn check_take(array: &ArrayRef, indices: impl Iterator<Item = Option<usize>>) -> Result<()> {
    if !may_overflow(array.data_type()) {
        return Ok(());
    }
    let (data, mut nulls) = (array.to_data(), 0);
    let rows = indices.inspect(|index| nulls += usize::from(index.is_none())).flatten();
    let rows = rows.map(|row| (&data, row..row + 1)).collect();
    check_rows_fit(array.data_type(), rows, nulls)
}

/// Whether a result of this type could overflow its offsets or run ends. arrow-rs then panics, or, for strings, gives
/// an error that lacks the size.
fn may_overflow(data_type: &DataType) -> bool {
    match Layout::of(data_type) {
        Ok(Layout::Bytes(4) | Layout::List(_) | Layout::RunEnds(_)) => true,
        Ok(Layout::Dictionary(_)) => false,
        _ => child_types(data_type).into_iter().any(may_overflow),
    }
}

/// Checks that a result made of these ranges of rows, and of `nulls` more null rows, fits `data_type`.
fn check_rows_fit(data_type: &DataType, rows: Vec<(&ArrayData, Range<usize>)>, nulls: usize) -> Result<()> {
    if !may_overflow(data_type) {
        return Ok(());
    }
    let integer = |data: &ArrayData, buffer: usize, width, index: usize| match width {
        2 => data.buffer::<i16>(buffer)[index] as usize,
        4 => data.buffer::<i32>(buffer)[index] as usize,
        _ => data.buffer::<i64>(buffer)[index] as usize,
    };
    let total = |lens: &mut dyn Iterator<Item = usize>, first| lens.fold(first, usize::saturating_add);
    let rows = rows.iter().filter(|(_, rows)| !rows.is_empty()).map(|(data, rows)| (*data, rows.clone()));
    let children = child_types(data_type);
    match Layout::of(data_type)? {
        Layout::Bytes(width) | Layout::List(width) => {
            let rows = rows.filter(|(data, rows)| rows.len() > 1 || data.is_valid(rows.start));
            let items = rows.map(|(data, rows)| {
                (data, integer(data, 0, width, rows.start)..integer(data, 0, width, rows.end))
            });
            check_fits(total(&mut items.clone().map(|(_, items)| items.len()), 0), width)?;
            let items = items.flat_map(|(data, items)| Some((data.child_data().first()?, items)));
            children.first().map_or(Ok(()), |child| check_rows_fit(child, items.collect(), 0))
        }
        Layout::RunEnds(width) => {
            check_fits(total(&mut rows.clone().map(|(_, rows)| rows.len()), nulls), width)
        }
        layout @ (Layout::StructOrFixedList(_) | Layout::SparseUnion) => {
            let each = if let Layout::StructOrFixedList(each) = layout { each } else { 1 };
            children.iter().enumerate().try_for_each(|(index, child)| {
                let items = rows.clone().map(|(data, rows)| {
                    (
                        &data.child_data()[index],
                        (data.offset() + rows.start) * each..(data.offset() + rows.end) * each,
                    )
                });
                check_rows_fit(child, items.collect(), nulls.saturating_mul(each))
            })
        }
        Layout::DenseUnion => {
            let DataType::Union(fields, _) = data_type else { return Ok(()) };
            fields.iter().enumerate().try_for_each(|(index, (id, field))| {
                let all_rows = rows.clone().flat_map(|(data, rows)| rows.map(move |row| (data, row)));
                let items =
                    all_rows.filter(|&(data, row)| data.buffer::<i8>(0)[row] == id).map(|(data, row)| {
                        let item = integer(data, 1, 4, row);
                        (&data.child_data()[index], item..item + 1)
                    });
                check_rows_fit(field.data_type(), items.collect(), 0)
            })
        }
        _ => Ok(()),
    }
}

/// The same array, with every struct field and list item in its type made nullable. [`with_type`] restores the original
/// type.
pub fn with_nullable_fields(array: ArrayRef) -> ArrayRef {
    fn field(field: &FieldRef, is_nullable: bool) -> FieldRef {
        let inner = field.as_ref().clone().with_data_type(nullable_type(field.data_type()));
        inner.with_nullable(is_nullable || field.is_nullable()).into()
    }
    fn nullable_type(data_type: &DataType) -> DataType {
        use DataType::*;
        match data_type {
            List(item) => List(field(item, true)),
            LargeList(item) => LargeList(field(item, true)),
            ListView(item) => ListView(field(item, true)),
            LargeListView(item) => LargeListView(field(item, true)),
            FixedSizeList(item, len) => FixedSizeList(field(item, true), *len),
            Struct(fields) => Struct(fields.iter().map(|child| field(child, true)).collect()),
            Union(fields, mode) => {
                Union(fields.iter().map(|(id, child)| (id, field(child, false))).collect(), *mode)
            }
            RunEndEncoded(ends, values) => RunEndEncoded(ends.clone(), field(values, false)),
            Dictionary(keys, values) => Dictionary(keys.clone(), nullable_type(values).into()),
            Map(entries, is_sorted) => {
                let Struct(pair) = entries.data_type() else { return data_type.clone() };
                let pair = pair.iter().enumerate().map(|(index, child)| field(child, index > 0)).collect();
                Map(entries.as_ref().clone().with_data_type(Struct(pair)).into(), *is_sorted)
            }
            other => other.clone(),
        }
    }
    let data_type = nullable_type(array.data_type());
    with_type(array, &data_type)
}

/// The same array with the type `data_type`, which may differ from the array's only in the names of fields and in
/// whether they are nullable.
///
/// # Panics
///
/// If nested types differ in any other way. An array that is not nested is returned as it is.
#[allow(unsafe_code)]
pub fn with_type(array: ArrayRef, data_type: &DataType) -> ArrayRef {
    fn renamed(data: ArrayData, to: &DataType) -> ArrayData {
        use DataType::*;
        let (from, children) = (data.data_type(), child_types(to));
        let is_alike = match (from, to) {
            (Union(a, _), Union(b, _)) => a.iter().map(|(id, _)| id).eq(b.iter().map(|(id, _)| id)),
            (Dictionary(a, _), Dictionary(b, _)) => a == b,
            _ if children.is_empty() => from == to,
            _ => discriminant(from) == discriminant(to),
        };
        assert!(
            is_alike
                && Layout::of(from).ok() == Layout::of(to).ok()
                && children.len() == data.child_data().len()
        );
        let children =
            data.child_data().iter().zip(children).map(|(child, to)| renamed(child.clone(), to)).collect();
        // SAFETY: the types have the same layout and the same rules for their values, apart from where a null may be.
        unsafe { data.into_builder().data_type(to.clone()).child_data(children).build_unchecked() }
    }
    match data_type.is_nested() || matches!(data_type, DataType::RunEndEncoded(..)) {
        true => make_array(renamed(array.to_data(), data_type)),
        false => array,
    }
}

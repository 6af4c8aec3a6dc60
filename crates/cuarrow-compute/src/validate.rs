//! Checking the contents of arrays from outside, before kernels rely on them.

use std::collections::HashSet;

use arrow_schema::DataType;
use cuarrow_column::__private::{Layout, identity, mark_checked, unchecked};
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::{Count, Profiled};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use crate::columns::{Columns, Shape, blame, check_device, each};
use crate::cuda::column::{Column, from_first_row};
use crate::cuda::kernels::*;
use crate::cuda::scratch::{Fault, Faults, Words};
use crate::host::is_host;

/// Checks that offsets, views, keys, type ids and run ends lie within what they point at, and that text is UTF-8.
///
/// The text or the view of a null row may be anything.
///
/// Operations do this themselves, once for each array that came from buffers or from another process, so call it
/// only to choose when that wait happens. On a card, a slice is checked along with the whole array that it is from.
///
/// ```
/// use arrow_schema::DataType;
/// use cuarrow_column::DeviceArray;
/// use cuarrow_memory::{Buffer, Device, ErrorKind, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let offsets = Buffer::from_host(&[0, 0, 0, 0, 9, 0, 0, 0], &ctx, ctx.temp())?;
/// let text = Buffer::from_host(b"short", &ctx, ctx.temp())?;
/// let array = DeviceArray::try_new(DataType::Utf8, 1, None, [offsets, text], [])?;
/// assert_eq!(cuarrow_compute::validate(&array, &ctx).unwrap_err().kind(), ErrorKind::InvalidData);
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
pub fn validate(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    check_device(input, ctx)?;
    if is_host(ctx) {
        return each(input, |array| unchecked(array).map_or(Ok(()), |_| array.to_host(ctx).map(drop)))
            .map(drop);
    }
    let levels = unchecked_levels(input);
    let checks: Vec<_> = levels.iter().filter(|(_, array)| has_contents(array)).collect();
    if !checks.is_empty() {
        let _range = Profiled::new("validate");
        let mut faults = Faults::new(checks.len(), ctx)?;
        for (slot, (column, array)) in checks.iter().enumerate() {
            check(array, &mut faults, slot, ctx).map_err(|error| blame(input, *column, error))?;
        }
        if let Some((slot, fault)) = faults.first(ctx)? {
            let (column, array) = checks[slot];
            return Err(blame(input, *column, explain(array, fault)));
        }
    }
    // SAFETY: every level that had not been checked has passed.
    levels.iter().for_each(|(_, array)| unsafe { mark_checked(array) });
    Ok(())
}

/// What an operation does first. On the host device, it validates the copy that it works on instead.
pub(crate) fn prepare(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    if is_host(ctx) { check_device(input, ctx) } else { validate(input, ctx) }
}

/// The arrays and their descendants that are still to be checked, each with the position of its column.
fn unchecked_levels(input: &impl Columns) -> Vec<(usize, DeviceArray)> {
    let columns = input.arrays().iter().enumerate();
    let mut levels: Vec<_> =
        columns.filter_map(|(column, array)| Some((column, unchecked(array)?))).collect();
    let (mut seen, mut next) = (HashSet::new(), 0);
    while let Some((column, parent)) = levels.get(next).cloned() {
        let children = parent.children().iter().filter_map(unchecked);
        levels.extend(children.filter(|child| seen.insert(identity(child))).map(|child| (column, child)));
        next += 1;
    }
    levels
}

fn has_contents(array: &DeviceArray) -> bool {
    !array.is_empty() && Layout::of(array.data_type()).is_ok_and(Layout::needs_validation)
}

/// Queues the check of one level.
fn check(array: &DeviceArray, faults: &mut Faults, slot: usize, ctx: &ExecContext) -> Result<()> {
    let (layout, children) = (Layout::of(array.data_type())?, array.children());
    let is_text = matches!(array.data_type(), DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
    let subject = if let Layout::RunEnds(_) = layout { &children[0] } else { array };
    let (column, mut work) = (Column::of(subject, ctx)?, subject.len());
    let offsets = (layout == Layout::DenseUnion).then(|| from_first_row(array, 1, 4)).transpose()?;
    let kernel = match layout {
        Layout::Bytes(_) | Layout::List(_) => &CHECK_OFFSETS,
        Layout::ListView(_) => &CHECK_LIST_VIEWS,
        Layout::Views => &CHECK_VIEWS,
        Layout::SparseUnion | Layout::DenseUnion => &CHECK_UNION,
        Layout::RunEnds(_) => &CHECK_RUNS,
        _ => return check_keys(array, children[0].len(), faults, slot, ctx),
    };
    let launch = kernel.launch(ctx).arg(&column).and(subject.len()).and(&mut faults.0).and(slot);
    let launch = match (layout, array.data_type()) {
        (Layout::Bytes(_), _) => {
            work = work.max(array.buffers()[1].len());
            launch.arg(array.buffers()[1].len()).arg(is_text)
        }
        (Layout::List(_), _) => launch.arg(children[0].len()).arg(false),
        (Layout::ListView(_), _) => launch.arg(children[0].len()),
        (Layout::Views, _) => launch.arg(array.buffers().len() - 1).arg(is_text),
        (_, DataType::Union(fields, _)) => {
            let mut lens = [usize::MAX; 128];
            fields.iter().zip(children).for_each(|((id, _), child)| lens[id as usize] = child.len());
            launch.arg(offsets.as_ref()).arg(Words(lens))
        }
        _ => launch.arg(array.offset() + array.len()),
    };
    // SAFETY: the arguments match. The structure's check covers the rows' own buffers, and the kernel follows an
    // offset or a view only after comparing it with these limits.
    unsafe { launch.run_over(work) }
}

/// Queues a check that each integer, or each key of a dictionary, is null or in `0..limit`.
pub(crate) fn check_keys(
    keys: &DeviceArray,
    limit: usize,
    faults: &mut Faults,
    slot: usize,
    ctx: &ExecContext,
) -> Result<()> {
    let column = Column::of(keys, ctx)?;
    let is_signed = match keys.data_type() {
        DataType::Dictionary(key, _) => key.is_signed_integer(),
        integer => integer.is_signed_integer(),
    };
    let limit = if is_signed { limit.min(1 << (8 * column.width - 1)) } else { limit };
    let launch = CHECK_KEYS.launch(ctx).arg(&column).and(keys.len()).and(&mut faults.0).and(slot).arg(limit);
    // SAFETY: the arguments match, and the kernel reads only the array's rows.
    unsafe { launch.run_over(keys.len().div_ceil(8)) }
}

fn explain(array: &DeviceArray, Fault { row, cause }: Fault) -> Error {
    // As in validate.cu.
    const NOT_UTF8: usize = 1;
    const MISMATCH: usize = 2;
    const UNKNOWN_ID: usize = 3;
    const SHORT: usize = 4;
    let (row, child) = (Count(row), Count(array.children().first().map_or(0, DeviceArray::len)));
    let message = match (cause, Layout::of(array.data_type())) {
        (NOT_UTF8, _) => format!("row {row} is not UTF-8"),
        (MISMATCH, _) => {
            format!("view {row} has padding that is not zero, or a prefix that is not its value's")
        }
        (UNKNOWN_ID, _) => format!("row {row} has an unknown type id"),
        (SHORT, _) => format!("the runs end before row {}", Count(array.offset() + array.len())),
        (_, Ok(Layout::Bytes(_))) => {
            let bytes = Count(array.buffers()[1].len());
            format!("the offsets of row {row} go backwards, or outside its {bytes}-byte data buffer")
        }
        (_, Ok(Layout::Views)) => format!("view {row} names bytes that do not exist"),
        (_, Ok(Layout::Dictionary(_))) => {
            format!("the key of row {row} is outside its {child}-value dictionary")
        }
        (_, Ok(Layout::DenseUnion)) => format!("the offset of row {row} is outside its child"),
        (_, Ok(Layout::RunEnds(_))) => format!("run {row} does not end after the one before"),
        _ => format!("the offsets of row {row} go backwards, or outside its {child}-row child"),
    };
    Error::new(ErrorKind::InvalidData, format!("{}: {message}", array.data_type()))
}

//! Validating on a GPU the contents of arrays that came from raw buffers or from another process.

use std::collections::HashSet;

use arrow_schema::DataType;
use cuarrow_base::{Count, NvtxRange};
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::{Layout, array_identity, mark_checked, whole_if_unchecked};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use crate::columns::{Columns, ColumnsExt, with_column_name};
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::faults::{Fault, FaultReporter, Faults};
use crate::kernel::BoundedVec;
use crate::kernel::column::{Column, buffer_from_offset};
use crate::{In, Kernel, kernel_params};

kernel_params! {
    /// The parameters for checking one level of an array.
    struct Check<'a> {
        column: Column,
        rows: usize,
        /// The number of bytes, buffers or child rows that the rows may point at. For a run-end array, the row that
        /// the runs must reach.
        limit: usize,
        is_text: bool,
        faults: FaultReporter<'a>,
    }
    /// This constant and the next four are the causes of faults.
    const OUT_OF_BOUNDS: u32 = 0;
    const NOT_UTF8: u32 = 1;
    const BAD_VIEW_BYTES: u32 = 2;
    const UNKNOWN_ID: u32 = 3;
    const RUNS_TOO_SHORT: u32 = 4;
    /// The number of indices that a thread loads at a time.
    const PER_THREAD: usize = 8;
}

kernel_params! {
    struct CheckUnion<'a> {
        check: Check<'a>,
        /// It is null for a sparse union.
        offsets: In<'a, i32>,
        /// The length of the child with each type id, or -1 if no child has that id.
        lens: BoundedVec<i64, 128>,
    }
}

builtins! {
    in "validate.cu";
    CHECK_OFFSETS: Check = "check_offsets";
    CHECK_LIST_VIEWS: Check = "check_list_views";
    CHECK_VIEWS: Check = "check_views";
    CHECK_INDICES: Check = "check_indices";
    CHECK_RUNS: Check = "check_runs";
    CHECK_UNION: CheckUnion = "check_union";
}

pub(crate) fn validate(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    let levels = unchecked_levels(input);
    let checks: Vec<_> = levels.iter().filter(|(_, array)| needs_kernel(array)).collect();
    if !checks.is_empty() {
        let _range = NvtxRange::new("validate");
        let mut faults = Faults::new(checks.len(), ctx)?;
        for (slot, (column, array)) in checks.iter().enumerate() {
            check(array, &mut faults, slot, ctx).map_err(|error| with_column_name(input, *column, error))?;
        }
        if let Some((slot, fault)) = faults.first(ctx)? {
            let (column, array) = checks[slot];
            return Err(with_column_name(input, *column, error_for(array, fault)));
        }
    }
    // SAFETY: every level that had not been checked has passed.
    levels.iter().for_each(|(_, array)| unsafe { mark_checked(array) });
    Ok(())
}

/// The arrays and their descendants that are still to be checked, each with the position of its column.
fn unchecked_levels(input: &impl Columns) -> Vec<(usize, DeviceArray)> {
    let columns = input.arrays().iter().enumerate();
    let mut levels: Vec<_> =
        columns.filter_map(|(column, array)| Some((column, whole_if_unchecked(array)?))).collect();
    let (mut seen, mut next) = (HashSet::new(), 0);
    while let Some((column, parent)) = levels.get(next).cloned() {
        let children = parent.children().iter().filter_map(whole_if_unchecked);
        levels
            .extend(children.filter(|child| seen.insert(array_identity(child))).map(|child| (column, child)));
        next += 1;
    }
    levels
}

/// Whether this level has offsets, views, keys, type ids or run ends to check.
fn needs_kernel(array: &DeviceArray) -> bool {
    !array.is_empty() && Layout::of(array.data_type()).is_ok_and(Layout::needs_validation)
}

/// Queues the check of one level.
fn check(array: &DeviceArray, faults: &mut Faults, slot: usize, ctx: &ExecContext) -> Result<()> {
    let (layout, children) = (Layout::of(array.data_type())?, array.children());
    let is_text = matches!(array.data_type(), DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
    let subject = if let Layout::RunEnds(_) = layout { &children[0] } else { array };
    let (column, rows) = (Column::of(subject, ctx)?, subject.len());
    let (kernel, limit) = match layout {
        Layout::Bytes(_) => (&CHECK_OFFSETS, array.buffers()[1].len()),
        Layout::List(_) => (&CHECK_OFFSETS, children[0].len()),
        Layout::ListView(_) => (&CHECK_LIST_VIEWS, children[0].len()),
        Layout::Views => (&CHECK_VIEWS, array.buffers().len() - 1),
        Layout::RunEnds(_) => (&CHECK_RUNS, array.offset() + array.len()),
        Layout::Dictionary(_) => return check_indices(array, children[0].len(), faults.reporter(slot), ctx),
        _ => {
            return check_union(
                array,
                Check { column, rows, limit: 0, is_text, faults: faults.reporter(slot) },
                ctx,
            );
        }
    };
    let work = if let Layout::Bytes(_) = layout { rows.max(limit) } else { rows };
    // SAFETY: the sizes of the rows' own buffers were checked when the array was made, and the kernel follows an
    // offset or a view only after comparing it with the limit.
    unsafe {
        kernel
            .launch(ctx, &Check { column, rows, limit, is_text, faults: faults.reporter(slot) })
            .run_over(work)
    }
}

fn check_union(array: &DeviceArray, check: Check, ctx: &ExecContext) -> Result<()> {
    let mut lens = vec![-1; 128];
    if let DataType::Union(fields, _) = array.data_type() {
        fields
            .iter()
            .zip(array.children())
            .for_each(|((id, _), child)| lens[id as usize] = child.len() as i64);
    }
    let offsets = (array.buffers().len() > 1).then(|| buffer_from_offset(array, 1, 4)).transpose()?;
    let params = CheckUnion { check, offsets: offsets.as_ref().into(), lens: BoundedVec(lens) };
    // SAFETY: the sizes of the ids and the offsets were checked when the array was made, and the kernel follows
    // neither.
    unsafe { CHECK_UNION.launch(ctx, &params).run_over(array.len()) }
}

pub(super) fn check_indices_kernel() -> &'static Kernel {
    CHECK_INDICES.kernel()
}

/// Queues a check that each integer, or each key of a dictionary, is null or in `0..limit`.
pub(super) fn check_indices(
    keys: &DeviceArray,
    limit: usize,
    faults: FaultReporter,
    ctx: &ExecContext,
) -> Result<()> {
    let column = Column::of(keys, ctx)?;
    let is_signed = match keys.data_type() {
        DataType::Dictionary(key, _) => key.is_signed_integer(),
        integer => integer.is_signed_integer(),
    };
    let limit = if is_signed { limit.min(1 << (8 * column.width - 1)) } else { limit };
    let params = Check { column, rows: keys.len(), limit, is_text: false, faults };
    // SAFETY: the kernel reads only the array's rows.
    unsafe { CHECK_INDICES.launch(ctx, &params).run_over(keys.len().div_ceil(PER_THREAD)) }
}

fn error_for(array: &DeviceArray, Fault { row, cause }: Fault) -> Error {
    let (row, child) = (Count(row), Count(array.children().first().map_or(0, DeviceArray::len)));
    let message = match (cause, Layout::of(array.data_type())) {
        (NOT_UTF8, _) => format!("row {row} is not UTF-8"),
        (BAD_VIEW_BYTES, _) => {
            format!("view {row} has padding that is not zero, or a prefix that is not its value's")
        }
        (UNKNOWN_ID, _) => format!("row {row} has an unknown type id"),
        (RUNS_TOO_SHORT, _) => format!("the runs end before row {}", Count(array.offset() + array.len())),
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

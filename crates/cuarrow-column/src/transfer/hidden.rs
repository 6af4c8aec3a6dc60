//! Erasing hidden rows from a copy that another user will see. A row is hidden if it is null, or if a parent's row is
//! null.
//!
//! Each function takes `visible`, which has a bit for each row that is being copied.

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, Buffer, MutableBuffer};

use super::ranges::Ranges;
use super::rebase::rows_of_runs;

/// The visible rows among `rows`.
pub(super) fn visible_rows(rows: &Ranges, visible: &BooleanBuffer) -> Ranges {
    rows.iter()
        .cloned()
        .flatten()
        .zip(visible)
        .filter(|&(_, is_visible)| is_visible)
        .map(|(row, _)| row..row + 1)
        .collect()
}

/// Values of one width, with zeros in the hidden rows.
pub(super) fn zeroed(values: &Buffer, width: usize, visible: &BooleanBuffer) -> Buffer {
    let mut kept = MutableBuffer::from_len_zeroed(values.len());
    for (start, end) in visible.set_slices() {
        kept[start * width..end * width].copy_from_slice(&values[start * width..end * width]);
    }
    kept.into()
}

/// Bits, with zeros in the hidden rows and after the last row.
pub(super) fn zeroed_bits(bits: &BooleanBuffer, visible: &BooleanBuffer) -> Buffer {
    bits.iter().zip(visible).map(|(bit, is_visible)| bit && is_visible).collect()
}

/// Takes the offsets of the visible rows, and adds an empty row for each hidden row.
pub(super) fn with_empty_rows(offsets: &Buffer, width: usize, visible: &BooleanBuffer) -> Buffer {
    let (mut all, mut last) = (MutableBuffer::from_len_zeroed(width), 0);
    for is_visible in visible {
        last += usize::from(is_visible);
        all.extend_from_slice(&offsets[last * width..][..width]);
    }
    all.into()
}

/// Which rows of a child are visible, if each row of the parent has `each` of them.
pub(super) fn visible_items(visible: &BooleanBuffer, each: usize) -> BooleanBuffer {
    let mut items = BooleanBufferBuilder::new(visible.len() * each);
    visible.iter().for_each(|is_visible| items.append_n(each, is_visible));
    items.finish()
}

/// Which of the `len` rows of a union's child are visible. The child has the type id `id`. A sparse union has no
/// `offsets`.
pub(super) fn visible_members(
    (ids, offsets): (&Buffer, Option<&Buffer>),
    (id, len): (i8, usize),
    visible: Option<&BooleanBuffer>,
) -> BooleanBuffer {
    let mut members = BooleanBufferBuilder::new(len);
    members.append_n(len, false);
    for row in
        (0..ids.len()).filter(|&row| ids[row] as i8 == id && visible.is_none_or(|visible| visible.value(row)))
    {
        members.set_bit(offsets.map_or(row, |offsets| offsets.typed_data::<i32>()[row] as usize), true);
    }
    members.finish()
}

/// Which runs have a visible row.
pub(super) fn visible_runs(ends: &Buffer, width: usize, visible: &BooleanBuffer) -> BooleanBuffer {
    let runs = rows_of_runs(ends, width).into_iter();
    runs.map(|run| visible.slice(run.start, run.len()).count_set_bits() > 0).collect()
}

//! Merging dictionaries on the host. Every part of cuarrow that merges dictionaries uses this code.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use arrow_array::{Array, ArrayRef, BooleanArray, UInt64Array};
use arrow_row::{RowConverter, SortField};
use arrow_schema::{ArrowError, DataType};
use cuarrow_base::{Count, core_count, map_on_cores, map_row_ranges};
use cuarrow_memory::{Buffer, Error, ErrorKind, Result};

use crate::array::DeviceArray;
use crate::arrow_rs::{with_nullable_fields, with_type};
use crate::layout::child_types;

/// The result of [`merge`]: one dictionary, in which no value repeats.
#[derive(Debug)]
pub struct Merged {
    /// The distinct values.
    pub values: ArrayRef,
    /// For each value that was given, its position in `values`.
    pub positions: Vec<usize>,
}

impl Merged {
    /// Makes the dictionary fit keys of `key_type`. If it has too many values for them, the values that no row uses are
    /// dropped. If it still has too many, the call fails.
    ///
    /// `visit` is called only if there are too many values. For each row that is not null, it must call its argument
    /// with the position of the row's value among the values that were merged. A dropped value gets position zero.
    pub(crate) fn fit_keys(
        self,
        key_type: &DataType,
        visit: impl FnOnce(&mut dyn FnMut(usize)) -> Result<()>,
    ) -> Result<Self> {
        let capacity = key_capacity(key_type);
        if self.values.len() as u128 <= capacity {
            return Ok(self);
        }
        let mut is_used = vec![false; self.values.len()];
        visit(&mut |given| is_used[self.positions[given]] = true)?;
        let count =
            |kept: &mut usize, &is_used| Some(if is_used { std::mem::replace(kept, *kept + 1) } else { 0 });
        let new: Vec<usize> = is_used.iter().scan(0, count).collect();
        let values =
            arrow_select::filter::filter(&self.values, &BooleanArray::from(is_used)).map_err(unmergeable)?;
        if values.len() as u128 > capacity {
            let (count, capacity) = (Count(values.len()), Count(capacity as usize));
            let message = format!(
                "the dictionaries have {count} distinct values, and {key_type} keys can count {capacity}"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(Self { values, positions: self.positions.iter().map(|&old| new[old]).collect() })
    }
}

/// The number of distinct values that keys of this integer type can refer to.
pub fn key_capacity(key_type: &DataType) -> u128 {
    1 << (8 * key_type.primitive_width().unwrap_or(8) - usize::from(key_type.is_signed_integer()))
}

/// Merges dictionaries that lie end to end in `all`, and have the lengths `lens`. Two values are equal if their bytes
/// are.
///
/// The result has the values in the order in which they first appear. If the dictionaries are ordered, the result
/// instead keeps the order of every dictionary, and the call fails unless exactly one order does so.
pub fn merge(all: &ArrayRef, lens: &[usize], is_ordered: bool) -> Result<Merged> {
    let (data_type, all) = (all.data_type(), &with_nullable_fields(all.clone()));
    let (mut first_rows, mut positions) = distinct(all).map_err(unmergeable)?;
    if is_ordered {
        let nulls = all.logical_nulls();
        let null =
            nulls.and_then(|nulls| nulls.iter().position(|is_valid| !is_valid)).map(|row| positions[row]);
        let order = unique_order(&positions, lens, first_rows.len(), null)?;
        let mut ranks = vec![0; order.len()];
        order.iter().enumerate().for_each(|(rank, &value)| ranks[value] = rank);
        positions.iter_mut().for_each(|position| *position = ranks[*position]);
        first_rows = order.iter().map(|&value| first_rows[value]).collect();
    }
    let values = arrow_select::take::take(all, &UInt64Array::from(first_rows), None).map_err(unmergeable)?;
    Ok(Merged { values: with_type(values, data_type), positions })
}

/// The row in which each distinct value first appears; and, for each row, the position of its value among the distinct
/// values.
fn distinct(all: &ArrayRef) -> Result<(Vec<u64>, Vec<usize>), ArrowError> {
    let converter = RowConverter::new(vec![SortField::new(all.data_type().clone())])?;
    // For a nested type, each block could encode all of the children again. A size of zero keeps such an array in one
    // block.
    let bytes = if child_types(all.data_type()).is_empty() { all.get_buffer_memory_size() } else { 0 };
    // A value's hash picks its group. Equal values are in one group, so the groups can be searched in parallel.
    let (groups, hasher) = (core_count().min(256), RandomState::new());
    let encode = |rows: Range<usize>| {
        let values = converter.convert_columns(&[all.slice(rows.start, rows.len())])?;
        let group_of = |value| (hasher.hash_one(value) % groups as u64) as u8;
        let row_groups: Vec<_> = values.iter().map(group_of).collect();
        Ok((rows.start, values, row_groups))
    };
    let blocks =
        map_row_ranges(all.len(), bytes, encode).into_iter().collect::<Result<Vec<_>, ArrowError>>()?;
    // For each row of a group, the first row that has its value.
    let search = |group| {
        let (mut seen, mut found) = (HashMap::new(), Vec::new());
        for (start, values, row_groups) in &blocks {
            let rows = (0..row_groups.len()).filter(|&row| usize::from(row_groups[row]) == group);
            found.extend(rows.map(|row| *seen.entry(values.row(row)).or_insert(start + row)));
        }
        found.into_iter()
    };
    let mut found = map_on_cores(0..groups, all.get_buffer_memory_size(), search);

    let (mut first_rows, mut positions) = (Vec::new(), Vec::with_capacity(all.len()));
    let row_groups = blocks.iter().flat_map(|(_, _, row_groups)| row_groups);
    for (row, first) in row_groups.filter_map(|&group| found[usize::from(group)].next()).enumerate() {
        if first == row {
            positions.push(first_rows.len());
            first_rows.push(row as u64);
        } else {
            positions.push(positions[first]);
        }
    }
    Ok((first_rows, positions))
}

pub(crate) fn unmergeable(cause: ArrowError) -> Error {
    Error::new(ErrorKind::Unsupported, "the dictionaries cannot be merged").with_source(cause)
}

/// The `count` distinct values, in the only order that every dictionary agrees with. A null has no order, and goes
/// last.
fn unique_order(
    mut values: &[usize],
    lens: &[usize],
    count: usize,
    null: Option<usize>,
) -> Result<Vec<usize>> {
    // For each value: the values that directly follow it in some dictionary, and the number that directly precede it.
    let (mut successors, mut predecessors) = (vec![Vec::new(); count], vec![0_usize; count]);
    for &len in lens {
        let (dictionary, mut seen) = (values.split_off(..len).unwrap_or_default(), HashSet::new());
        let dictionary: Vec<_> =
            dictionary.iter().copied().filter(|&value| Some(value) != null && seen.insert(value)).collect();
        for pair in dictionary.windows(2) {
            successors[pair[0]].push(pair[1]);
            predecessors[pair[1]] += 1;
        }
    }
    let mut next: Vec<_> =
        (0..count).filter(|&value| predecessors[value] == 0 && Some(value) != null).collect();
    let mut order = Vec::with_capacity(count);
    while let [value] = next[..] {
        order.push(value);
        next.clear();
        for &successor in &successors[value] {
            predecessors[successor] -= 1;
            next.extend((predecessors[successor] == 0).then_some(successor));
        }
    }
    order.extend(null);
    let problem = match next.len() {
        0 if order.len() == count => return Ok(order),
        0 => "they disagree about the order of their values",
        _ => "they have different values, and do not say how all of those are ordered",
    };
    let message =
        format!("the ordered dictionaries cannot be merged: {problem}. Give them all the same values");
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

/// Fails if dictionaries have far more rows than bytes, since merging them could then exhaust the host's memory.
pub(crate) fn check_row_count(parts: &[DeviceArray]) -> Result<()> {
    // Rows of some types take no memory, so an array can have any number. Concatenating or merging takes memory for
    // each row.
    const MAX_EMPTY_ROWS: usize = 1 << 24;
    fn measure(array: &DeviceArray) -> (usize, usize) {
        let this_level = (array.len(), array.own_buffers().map(Buffer::len).sum());
        array
            .children()
            .iter()
            .map(measure)
            .fold(this_level, |(rows, bytes), child| (rows.max(child.0), bytes + child.1))
    }
    let beyond_bytes = |(rows, bytes): (usize, usize)| rows.saturating_sub(8 * bytes);
    if parts.iter().map(measure).map(beyond_bytes).fold(0, usize::saturating_add) > MAX_EMPTY_ROWS {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "the dictionaries have over 2^24 rows that take no memory",
        ));
    }
    Ok(())
}

//! Giving several arrays one dictionary.
//!
//! [`merge`] merges dictionaries that are on the host. [`SharedDictionary`] and [`concat_on_host`] take arrays on a device. This
//! crate launches no kernel, so they download the dictionaries' values first.

use std::collections::HashMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, make_array};
use arrow_buffer::MutableBuffer;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use cuarrow_memory::{ExecContext, Result};

use crate::array::DeviceArray;
use crate::arrow_rs::{call_arrow, check_concat, with_nullable_fields, with_type};
use crate::batch::DeviceRecordBatch;
use crate::error::in_column;
use crate::location::Location;
pub use crate::merge::{Merged, key_capacity, merge};
use crate::merge::{check_row_count, unmergeable};
use crate::transfer::{Destination, DownloadedDictionaries, download_one};

/// One dictionary on the host that can replace the dictionaries of several arrays. It recognises the arrays by their
/// addresses, so hold them for as long as you use it.
#[derive(Debug)]
pub struct SharedDictionary {
    values: ArrayRef,
    /// For each of the old dictionaries, the new key of each of its values.
    keys: HashMap<Location, ArrayRef>,
}

impl SharedDictionary {
    /// Downloads and merges the dictionaries of arrays of one type. Gives `None` if the arrays are not dictionaries, or
    /// share their values already.
    ///
    /// Values that no row uses are dropped only if there are too many values for the key type. The call fails if there
    /// are still too many, or as [`merge`] does.
    ///
    /// # Panics
    ///
    /// If `parts` is empty. It may also panic if their types differ.
    pub fn of(parts: &[DeviceArray], ctx: &ExecContext) -> Result<Option<Self>> {
        let DataType::Dictionary(key_type, _) = parts[0].data_type() else { return Ok(None) };
        // The range of each distinct dictionary among the values of them all.
        let (mut ranges, mut distinct, mut len) = (HashMap::new(), Vec::new(), 0_usize);
        for values in parts.iter().map(|part| &part.children()[0]) {
            ranges.entry(Location::of(values)).or_insert_with(|| {
                distinct.push(values.clone());
                len = len.saturating_add(values.len());
                len - values.len()..len
            });
        }
        if distinct.len() == 1 {
            return Ok(None);
        }
        let lens: Vec<_> = distinct.iter().map(DeviceArray::len).collect();
        let merged = merge(&concat_dictionaries(&distinct, ctx)?, &lens, parts[0].is_ordered())?;
        let merged = merged.fit_keys(key_type, |mark| {
            let mut downloaded = DownloadedDictionaries::new();
            for part in parts {
                let first = ranges[&Location::of(&part.children()[0])].start;
                used_keys(&download_one(part, &mut downloaded, Destination::Pageable(ctx))?)
                    .for_each(|key| mark(first + key));
            }
            Ok(())
        })?;
        let width = key_type.primitive_width().unwrap_or(8);
        let keys_of = |positions: &[usize]| {
            let mut keys = MutableBuffer::new(width * positions.len());
            positions.iter().for_each(|position| keys.extend_from_slice(&position.to_le_bytes()[..width]));
            let keys = ArrayData::builder((**key_type).clone()).len(positions.len()).add_buffer(keys.into());
            keys.build().map(make_array).map_err(unmergeable)
        };
        let keys =
            ranges.into_iter().map(|(location, range)| Ok((location, keys_of(&merged.positions[range])?)));
        Ok(Some(Self { keys: keys.collect::<Result<_>>()?, values: merged.values }))
    }

    /// The merged values.
    pub fn values(&self) -> &ArrayRef {
        &self.values
    }

    /// For one of the arrays, the new key of each of its dictionary's values.
    ///
    /// # Panics
    ///
    /// If `part` has a dictionary that was not given to [`of`](Self::of).
    pub fn new_keys(&self, part: &DeviceArray) -> &ArrayRef {
        &self.keys[&Location::of(&part.children()[0])]
    }
}

/// The keys of a dictionary array's rows that are not null.
fn used_keys(array: &ArrayRef) -> impl Iterator<Item = usize> {
    let dictionary = array.as_any_dictionary();
    let keys = if dictionary.values().is_empty() { vec![] } else { dictionary.normalized_keys() };
    keys.into_iter().enumerate().filter(|&(row, _)| array.is_valid(row)).map(|(_, key)| key)
}

/// Downloads the parts of a column one at a time, and gives them all the same dictionaries.
#[derive(Debug)]
pub(crate) struct UnifyingDownloader {
    /// An item for each dictionary that is not inside another, in depth-first order. It is `None` if the parts share
    /// that dictionary already.
    shared: Vec<Option<SharedDictionary>>,
    downloaded: DownloadedDictionaries,
}

impl UnifyingDownloader {
    /// The parts must have one type, and be held for as long as the result is used.
    fn of(parts: &[DeviceArray], ctx: &ExecContext) -> Result<Self> {
        let found: Vec<_> = parts.iter().map(outermost_dictionaries).collect();
        let share = |nth| {
            SharedDictionary::of(
                &found.iter().map(|dictionaries| DeviceArray::clone(dictionaries[nth])).collect::<Vec<_>>(),
                ctx,
            )
        };
        let shared = (0..found.first().map_or(0, Vec::len)).map(share).collect::<Result<_>>()?;
        Ok(Self { shared, downloaded: DownloadedDictionaries::new() })
    }

    /// Downloads batches of one schema, each when it is asked for. Each column has the same dictionaries in all the
    /// batches.
    pub(crate) fn batches<'a>(
        batches: &'a [DeviceRecordBatch],
        ctx: &'a ExecContext,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + 'a> {
        let fields = batches.first().map(|first| first.schema().fields().clone()).unwrap_or_default();
        let unify = |(index, field): (usize, &arrow_schema::FieldRef)| {
            let parts: Vec<_> = batches.iter().map(|batch| batch.columns()[index].clone()).collect();
            Self::of(&parts, ctx).map_err(|error| in_column(field, error))
        };
        let mut columns = fields.iter().enumerate().map(unify).collect::<Result<Vec<_>>>()?;
        Ok(batches.iter().map(move |batch| {
            let parts = columns.iter_mut().zip(batch.columns()).zip(&fields);
            let arrays = parts.map(|((column, part), field)| {
                column.download(part, ctx).map_err(|error| in_column(field, error))
            });
            batch.with_host_columns(arrays.collect::<Result<_>>()?)
        }))
    }

    fn download(&mut self, part: &DeviceArray, ctx: &ExecContext) -> Result<ArrayRef> {
        let array = download_one(part, &mut self.downloaded, Destination::Pageable(ctx))?;
        if self.shared.iter().all(Option::is_none) {
            return Ok(array);
        }
        with_shared_dictionaries(array.to_data(), &mut self.shared.iter().zip(outermost_dictionaries(part)))
            .map(make_array)
    }
}

fn outermost_dictionaries(array: &DeviceArray) -> Vec<&DeviceArray> {
    match array.data_type() {
        DataType::Dictionary(..) => vec![array],
        _ => array.children().iter().flat_map(outermost_dictionaries).collect(),
    }
}

/// Gives a downloaded array the shared dictionaries. For each outermost dictionary in turn, `dictionaries` has its
/// replacement, if it needs one, and its array on the device.
#[allow(unsafe_code)]
fn with_shared_dictionaries<'a>(
    data: ArrayData,
    dictionaries: &mut impl Iterator<Item = (&'a Option<SharedDictionary>, &'a DeviceArray)>,
) -> Result<ArrayData> {
    if let DataType::Dictionary(..) = data.data_type() {
        let Some((Some(shared), part)) = dictionaries.next() else { return Ok(data) };
        let old = make_array(data.clone());
        let keys = arrow_select::take::take(shared.new_keys(part), old.as_any_dictionary().keys(), None);
        let builder = keys.map_err(unmergeable)?.to_data().into_builder().data_type(data.data_type().clone());
        return builder.child_data(vec![shared.values.to_data()]).build().map_err(unmergeable);
    }
    let children = data
        .child_data()
        .iter()
        .map(|child| with_shared_dictionaries(child.clone(), dictionaries))
        .collect::<Result<_>>()?;
    // SAFETY: each child has the type, length and nulls that it had.
    Ok(unsafe { data.into_builder().child_data(children).build_unchecked() })
}

/// Downloads arrays of one type, and concatenates them. Their dictionaries are merged. Fails if the contents are
/// invalid, or if the result does not fit the type.
///
/// # Panics
///
/// If `parts` is empty. It may also panic if their types differ.
pub fn concat_on_host(parts: &[DeviceArray], ctx: &ExecContext) -> Result<ArrayRef> {
    let mut unified = UnifyingDownloader::of(parts, ctx)?;
    let data_type = parts[0].data_type();
    let parts = parts.iter().map(|part| unified.download(part, ctx).map(with_nullable_fields));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    check_concat(&parts)?;
    let parts: Vec<&dyn Array> = parts.iter().map(AsRef::as_ref).collect();
    Ok(with_type(call_arrow(|| arrow_select::concat::concat(&parts))?, data_type))
}

/// As [`concat_on_host`], for the values of dictionaries. It also fails if they have more than 2^24 rows that take no
/// memory.
pub fn concat_dictionaries(parts: &[DeviceArray], ctx: &ExecContext) -> Result<ArrayRef> {
    check_row_count(parts)?;
    concat_on_host(parts, ctx)
}

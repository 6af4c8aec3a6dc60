//! The end of an upload: choosing dictionaries and widths, sending the remaining bytes, and making the arrays.

use std::mem;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_data::ArrayData;
use arrow_schema::DataType;
use cuarrow_memory::transfer::{Part, upload_parts};
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};
use smallvec::SmallVec;

use super::dictionaries::{ChunkDictionaries, DictionarySet, UploadedDictionaries};
use super::level::{LevelPlan, in_child};
use super::piece::{Change, Piece};
use super::target::{PartialUploads, TargetBuffer};
use crate::array::{DeviceArray, mark_checked};
use crate::arrow_rs::check_fits;
use crate::layout::{Layout, with_child_fields};
use crate::merge::{check_row_count, key_capacity, merge};
use crate::structure::Parts;
use crate::transfer::failure::TransferError;
use crate::transfer::ranges::Ranges;

/// A dictionary of the result: one that an earlier upload put on the device, or the plan of a new one.
enum ResultDictionary {
    Known(DeviceArray),
    New(Box<LevelPlan>),
}

/// Chooses each level's final type and dictionary.
struct TypeChooser<'a> {
    /// Whether a type whose offsets or keys are too narrow gets wider ones. Otherwise that is an error.
    may_widen: bool,
    known: &'a mut UploadedDictionaries,
    /// The dictionaries of the result. Each comes after the dictionaries that are inside it.
    dictionaries: DictionarySet<ResultDictionary>,
    ctx: &'a ExecContext,
}

/// Finishes an upload, and makes an array from each level. Dictionaries that are in `known` are not uploaded again.
/// Afterwards, `known` holds those of these arrays.
pub(super) fn finish(
    mut levels: Vec<LevelPlan>,
    mut partial: PartialUploads,
    may_widen: bool,
    known: &mut UploadedDictionaries,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, TransferError> {
    let mut chooser = TypeChooser { may_widen, known, dictionaries: DictionarySet::default(), ctx };
    for (index, level) in levels.iter_mut().enumerate() {
        chooser.choose_type(level).map_err(TransferError::in_array(index))?;
    }
    let mut started = Vec::new();
    levels.iter_mut().for_each(|level| level.find_targets(TargetBuffer::has_started, &mut started));
    partial.take_from(started);
    partial.send(ctx, out)?;

    let mut sources = Vec::with_capacity(2 * levels.len());
    for (_, values) in &chooser.dictionaries.all {
        if let ResultDictionary::New(level) = values {
            collect_unsent(level, &mut sources);
        }
    }
    levels.iter().for_each(|level| collect_unsent(level, &mut sources));
    let uploaded = upload_parts(&sources.iter().map(SmallVec::as_slice).collect::<Vec<_>>(), ctx, out)?;
    drop(sources);

    let mut builder = ArrayBuilder {
        partial,
        uploaded: uploaded.into_iter(),
        dictionaries: DictionarySet::default(),
        ctx,
        out,
    };
    for (data, values) in chooser.dictionaries.all {
        let array = match values {
            ResultDictionary::Known(array) => array,
            ResultDictionary::New(level) => builder.array(*level)?,
        };
        builder.dictionaries.push(data, array);
    }
    let arrays = levels
        .into_iter()
        .enumerate()
        .map(|(index, level)| builder.array(level).map_err(TransferError::in_array(index)));
    let arrays = arrays.collect::<Result<_, _>>()?;
    known.0 = builder.dictionaries;
    Ok(arrays)
}

impl TypeChooser<'_> {
    /// Checks that the level's rows, which are now all known, fit its type. Also gives a dictionary level its one
    /// dictionary.
    fn choose_type(&mut self, level: &mut LevelPlan) -> Result<()> {
        for (index, child) in level.children.iter_mut().enumerate() {
            self.choose_type(child).map_err(|error| in_child(&level.data_type, index, error))?;
        }
        if self.may_widen && !level.children.is_empty() {
            let mut types = level.children.iter().map(|child| child.data_type.clone());
            level.data_type = with_child_fields(&level.data_type, |field| {
                field.clone().with_data_type(types.next().unwrap_or_else(|| field.data_type().clone()))
            });
        }
        let (last_offset, width) = match level.layout {
            Layout::Bytes(width) => (level.data_size, width),
            Layout::List(width) | Layout::ListView(width) => (level.children[0].len, width),
            Layout::DenseUnion => (level.children.iter().map(|child| child.len).max().unwrap_or(0), 4),
            Layout::RunEnds(width) => (level.len, width),
            Layout::Dictionary(width) => return self.choose_dictionary(level, width),
            _ => return Ok(()),
        };
        let Err(overflow) = check_fits(last_offset, width) else { return Ok(()) };
        level.data_type = match &level.data_type {
            _ if !self.may_widen => return Err(overflow),
            DataType::Utf8 => DataType::LargeUtf8,
            DataType::Binary => DataType::LargeBinary,
            DataType::List(item) => DataType::LargeList(item.clone()),
            DataType::ListView(item) => DataType::LargeListView(item.clone()),
            _ => return Err(overflow),
        };
        for piece in level.targets.iter_mut().flat_map(|target| &mut target.pieces) {
            if let Piece::Integers { new_width, .. } = piece {
                *new_width = 8;
            }
        }
        Ok(())
    }

    fn choose_dictionary(&mut self, level: &mut LevelPlan, width: usize) -> Result<()> {
        let (Some(distinct), DataType::Dictionary(key_type, value_type)) =
            (&mut level.dictionaries, &mut level.data_type)
        else {
            return Ok(());
        };
        let values = match &distinct.values.all[..] {
            [] => ArrayData::new_empty(value_type),
            [(only, ())] => only.clone(),
            _ => self.merge(distinct, &mut level.targets[0].pieces, (key_type, width))?.to_data(),
        };
        distinct.chosen = match (self.dictionaries.find(&values), self.known.0.find(&values)) {
            (Some(position), _) => position,
            (None, Some(known)) => {
                self.dictionaries.push(values, ResultDictionary::Known(self.known.0.all[known].1.clone()))
            }
            (None, None) => {
                let mut values_level = Box::new(LevelPlan::new(value_type, false)?);
                values_level.append(&[(&values, (0..values.len()).into())])?;
                let may_widen = mem::replace(&mut self.may_widen, false);
                self.choose_type(&mut values_level)?;
                self.may_widen = may_widen;
                self.dictionaries.push(values, ResultDictionary::New(values_level))
            }
        };
        Ok(())
    }

    /// Merges a column's dictionaries, and arranges for each chunk's `keys` to be changed to match as they are
    /// uploaded.
    fn merge(
        &self,
        distinct: &ChunkDictionaries,
        keys: &mut [Piece],
        (key_type, width): (&mut DataType, usize),
    ) -> Result<ArrayRef> {
        let all: Vec<_> = distinct.values.all.iter().map(|(values, ())| values).collect();
        // The dictionaries are concatenated by uploading them as one array and downloading that. An upload handles
        // every type, and merges the dictionaries inside them.
        let mut joined = LevelPlan::new(all[0].data_type(), false)?;
        joined
            .append(&all.iter().map(|&values| (values, Ranges::from(0..values.len()))).collect::<Vec<_>>())?;
        let joined = finish(
            vec![joined],
            PartialUploads::default(),
            false,
            &mut UploadedDictionaries::default(),
            self.ctx,
            self.ctx.temp(),
        );
        let joined = joined.map_err(TransferError::into_error)?;
        check_row_count(&joined)?;
        let joined = joined[0].to_host(self.ctx)?;
        let lens: Vec<_> = all.iter().map(|values| values.len()).collect();
        let starts: Vec<_> = lens.iter().scan(0, |end, len| Some(mem::replace(end, *end + len))).collect();

        let mut merged = merge(&joined, &lens, distinct.is_ordered)?;
        if self.may_widen && merged.values.len() as u128 > key_capacity(key_type) {
            let wider = [DataType::Int16, DataType::Int32]
                .into_iter()
                .find(|wider| merged.values.len() as u128 <= key_capacity(wider));
            *key_type = wider.unwrap_or(DataType::Int64);
        }
        merged = merged.fit_keys(key_type, |mark| {
            for (piece, (dictionary, validity)) in keys.iter().zip(&distinct.chunks) {
                let Piece::Integers { bytes, .. } = piece else { continue };
                let valid = bytes
                    .chunks(width)
                    .enumerate()
                    .filter(|&(row, _)| validity.as_ref().is_none_or(|bits| bits.value(row)));
                let read = |key: &[u8]| key.iter().rfold(0, |high, &low| high << 8 | usize::from(low));
                valid.for_each(|(_, key)| mark(starts[*dictionary] + read(key)));
            }
            Ok(())
        })?;
        let new_keys: Vec<Arc<[usize]>> = starts
            .iter()
            .zip(&lens)
            .map(|(&start, len)| merged.positions[start..start + len].into())
            .collect();
        for (piece, (dictionary, _)) in keys.iter_mut().zip(&distinct.chunks) {
            if let Piece::Integers { new_width, change, .. } = piece {
                (*new_width, *change) =
                    (key_type.primitive_width().unwrap_or(8), Change::LookUp(new_keys[*dictionary].clone()));
            }
        }
        Ok(merged.values)
    }
}

/// Adds to `sources` the parts of each buffer that has not started to upload, in the order in which [`ArrayBuilder`]
/// takes the buffers.
fn collect_unsent<'a>(level: &'a LevelPlan, sources: &mut Vec<SmallVec<[Part<'a>; 2]>>) {
    let bits = [(level.null_count > 0, &level.validity), (level.layout == Layout::Bits, &level.booleans)];
    sources.extend(
        bits.into_iter().filter(|&(has, _)| has).map(|(_, bits)| [bits.as_part()].into_iter().collect()),
    );
    sources.extend(
        level.targets.iter().filter(|target| !target.has_started()).map(|target| target.parts().collect()),
    );
    level.children.iter().for_each(|child| collect_unsent(child, sources));
}

/// Makes the arrays from their plans and the uploaded buffers.
struct ArrayBuilder<'a> {
    partial: PartialUploads,
    uploaded: std::vec::IntoIter<Buffer>,
    dictionaries: DictionarySet<DeviceArray>,
    ctx: &'a ExecContext,
    out: &'a Resource,
}

impl ArrayBuilder<'_> {
    fn array(&mut self, level: LevelPlan) -> Result<DeviceArray> {
        let LevelPlan { data_type, layout, len, null_count, targets, children, dictionaries, .. } = level;
        let validity = (null_count > 0).then(|| self.uploaded.next()).flatten();
        let mut buffers: SmallVec<_> =
            self.uploaded.by_ref().take(usize::from(layout == Layout::Bits)).collect();
        for target in targets {
            buffers
                .extend(self.partial.finish(&target, self.ctx, self.out)?.or_else(|| self.uploaded.next()));
        }
        let children = match dictionaries {
            Some(distinct) => vec![self.dictionaries.all[distinct.chosen].1.clone()],
            None => children.into_iter().map(|child| self.array(child)).collect::<Result<_>>()?,
        };
        let array =
            Parts { data_type, offset: 0, len, null_count: Some(null_count), validity, buffers, children }
                .build()?;
        // SAFETY: arrow-rs's arrays are valid, and each offset, view and key has moved with what it points at.
        #[allow(unsafe_code)]
        unsafe {
            mark_checked(&array)
        };
        Ok(array)
    }
}

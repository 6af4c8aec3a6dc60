//! Finding equal dictionaries on the host, so that each is uploaded once.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use arrow_buffer::BooleanBuffer;
use arrow_data::ArrayData;

use crate::array::DeviceArray;
use crate::transfer::plan::MAX_COMPARISONS;

/// Distinct dictionaries, each with an item that belongs to it.
#[derive(Debug)]
pub(super) struct DictionarySet<T> {
    pub(super) all: Vec<(ArrayData, T)>,
    by_fingerprint: HashMap<u64, Vec<usize>>,
}

impl<T> Default for DictionarySet<T> {
    fn default() -> Self {
        Self { all: Vec::new(), by_fingerprint: HashMap::new() }
    }
}

impl<T> DictionarySet<T> {
    /// The position of an equal dictionary.
    pub(super) fn find(&mut self, values: &ArrayData) -> Option<usize> {
        let is_same =
            |seen: &ArrayData| seen.ptr_eq(values) || seen.child_data().is_empty() && seen == values;
        let mut similar = self.by_fingerprint.get(&fingerprint(values))?.iter().rev().take(MAX_COMPARISONS);
        let position = *similar.find(|&&position| is_same(&self.all[position].0))?;
        // The next chunk most likely has this same copy of the dictionary, and can then be matched by its address.
        self.all[position].0 = values.clone();
        Some(position)
    }

    /// Adds a dictionary, and returns its position.
    pub(super) fn push(&mut self, values: ArrayData, item: T) -> usize {
        self.by_fingerprint.entry(fingerprint(&values)).or_default().push(self.all.len());
        self.all.push((values, item));
        self.all.len() - 1
    }
}

fn fingerprint(values: &ArrayData) -> u64 {
    let last_bytes = values.buffers().last().map(|buffer| &buffer[buffer.len().saturating_sub(64)..]);
    let child = values.child_data().first().map(fingerprint);
    BuildHasherDefault::<DefaultHasher>::new().hash_one((values.len(), last_bytes, child))
}

/// The dictionaries of the last upload, with their copies on the device, so that the next upload need not send them
/// again. It keeps both alive until the next upload, or until it is dropped.
#[derive(Debug, Default)]
pub struct UploadedDictionaries(pub(super) DictionarySet<DeviceArray>);

/// The distinct dictionaries of one column's chunks.
#[derive(Debug)]
pub(super) struct ChunkDictionaries {
    pub(super) is_ordered: bool,
    pub(super) values: DictionarySet<()>,
    /// For each chunk, the position of its dictionary, and the validity of its keys.
    pub(super) chunks: Vec<(usize, Option<BooleanBuffer>)>,
    /// The position of the column's final dictionary among all the dictionaries of the upload.
    pub(super) chosen: usize,
}

impl ChunkDictionaries {
    pub(super) fn new(is_ordered: bool) -> Self {
        Self { is_ordered, values: DictionarySet::default(), chunks: Vec::new(), chosen: 0 }
    }

    pub(super) fn add(&mut self, values: &ArrayData, validity: Option<BooleanBuffer>) {
        let position = self.values.find(values).unwrap_or_else(|| self.values.push(values.clone(), ()));
        self.chunks.push((position, validity));
    }
}

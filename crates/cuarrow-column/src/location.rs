//! Telling when two arrays are the same rows of the same memory.

use arrow_schema::DataType;

use crate::array::DeviceArray;

/// A key that is equal for arrays that have the same rows of the same memory, even if they were made separately, as the
/// dictionaries of received batches are. It is meaningful only while both arrays are alive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location(DataType, Vec<usize>);

impl Location {
    /// The location of an array and its children.
    pub fn of(array: &DeviceArray) -> Self {
        fn describe(array: &DeviceArray, words: &mut Vec<usize>) {
            words.extend([
                array.offset(),
                array.len(),
                array.validity().map_or(0, |_| 1),
                array.buffers().len(),
            ]);
            words.extend(array.own_buffers().flat_map(|buffer| [buffer.address(), buffer.len()]));
            array.children().iter().for_each(|child| describe(child, words));
        }
        let mut words = Vec::new();
        describe(array, &mut words);
        Self(array.data_type().clone(), words)
    }
}

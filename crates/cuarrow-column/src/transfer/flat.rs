//! Arrays of numbers and times, which go up as they lie. In a wide batch, planning them would outlast their copy.

use arrow_array::cast::AsArray;
use arrow_array::{Array, downcast_primitive};
use arrow_schema::DataType;
use cuarrow_memory::Buffer;

use crate::structure::Parts;

pub(super) struct Flat<'a> {
    data_type: &'a DataType,
    len: usize,
    null_count: usize,
    validity: Option<&'a [u8]>,
    values: &'a [u8],
}

impl<'a> Flat<'a> {
    /// `None` for any other type, and for validity bits that would have to be shifted.
    pub(super) fn of(array: &'a dyn Array) -> Option<Self> {
        macro_rules! values {
            ($type:ty) => {
                array.as_primitive_opt::<$type>()?.values().inner().as_slice()
            };
        }
        let (data_type, len) = (array.data_type(), array.len());
        let values = downcast_primitive! { data_type => (values), _ => return None };
        let (null_count, validity) = match array.nulls().filter(|nulls| nulls.null_count() > 0) {
            None => (0, None),
            Some(nulls) if nulls.offset() % 8 == 0 => {
                (nulls.null_count(), Some(&nulls.validity()[nulls.offset() / 8..][..len.div_ceil(8)]))
            }
            Some(_) => return None,
        };
        Some(Self { data_type, len, null_count, validity, values })
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = &'a [u8]> {
        self.validity.into_iter().chain([self.values])
    }

    /// Takes what its sources became.
    pub(super) fn parts(&self, uploaded: &mut impl Iterator<Item = Buffer>) -> Parts {
        Parts {
            data_type: self.data_type.clone(),
            offset: 0,
            len: self.len,
            null_count: Some(self.null_count),
            validity: self.validity.and_then(|_| uploaded.next()),
            buffers: uploaded.take(1).collect(),
            children: Vec::new(),
        }
    }
}

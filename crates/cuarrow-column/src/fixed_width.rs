//! Making many arrays of one fixed-width type.

use arrow_schema::DataType;
use cuarrow_memory::{Buffer, Result};

use crate::array::DeviceArray;
use crate::layout::{Element, Layout};
use crate::structure::Parts;

/// A type whose rows are elements of one size. It is checked once, so each array of it takes only a few comparisons.
#[derive(Clone, Debug)]
pub struct FixedWidth {
    data_type: DataType,
    element: Element,
}

impl FixedWidth {
    /// `None` for a type of any other layout.
    pub fn of(data_type: &DataType) -> Option<Self> {
        let Ok(Layout::Fixed(element)) = Layout::of(data_type) else { return None };
        Some(Self { data_type: data_type.clone(), element })
    }

    /// As [`Parts::build`], with one buffer of `values`.
    #[inline(always)]
    pub fn build(
        &self,
        (offset, len, null_count): (usize, usize, Option<usize>),
        validity: Option<Buffer>,
        values: Buffer,
    ) -> Result<DeviceArray> {
        let (Element { width, align }, rows) = (self.element, offset.saturating_add(len));
        let are_bits_plain = match &validity {
            Some(bits) => {
                bits.len() >= rows.div_ceil(8) && bits.device() == values.device() && null_count <= Some(len)
            }
            None => null_count <= Some(0),
        };
        let is_plain = are_bits_plain
            && len > 0
            && i64::try_from(rows).is_ok()
            && values.len() >= rows.saturating_mul(width)
            && values.address() & (align - 1) == 0;
        let data_type = self.data_type.clone();
        if !is_plain {
            let buffers = [values].into_iter().collect();
            return Parts { data_type, offset, len, null_count, validity, buffers, children: Vec::new() }
                .build();
        }
        let null_count = if validity.is_some() { null_count } else { Some(0) };
        Ok(DeviceArray::of_fixed_width(data_type, (offset, len, null_count), validity, values))
    }
}

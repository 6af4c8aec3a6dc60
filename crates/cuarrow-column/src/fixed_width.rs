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

    /// Makes an array as [`Parts::build`] does, with one buffer of `values`, and adds it to `arrays`.
    ///
    /// Returning the array instead would make the compiler copy it through the stack, which shows in profiles of a channel.
    #[inline(always)]
    pub fn push_array(
        &self,
        arrays: &mut Vec<DeviceArray>,
        (offset, len, null_count): (usize, usize, Option<usize>),
        validity: Option<Buffer>,
        values: Buffer,
    ) -> Result<()> {
        let data_type = self.data_type.clone();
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
        if is_plain {
            let null_count = if validity.is_some() { null_count } else { Some(0) };
            let whole = (offset, len, null_count);
            arrays.push(DeviceArray::of_fixed_width(data_type, whole, validity, values));
        } else {
            let buffers = [values].into_iter().collect();
            arrays.push(
                Parts { data_type, offset, len, null_count, validity, buffers, children: Vec::new() }
                    .build()?,
            );
        }
        Ok(())
    }
}

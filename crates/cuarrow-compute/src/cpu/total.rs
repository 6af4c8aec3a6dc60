//! Adding integers and decimals exactly, on the host device.

use arrow_buffer::i256;
use arrow_schema::DataType;

use super::value::digits_as_float;
use crate::plan::totals::range_of;

#[derive(Clone, Copy, Default)]
pub(super) struct ExactTotal {
    digits: i256,
    /// The number of times that `digits` has wrapped upwards, minus the times that it has wrapped downwards.
    wraps: i64,
}

impl ExactTotal {
    #[inline]
    pub(super) fn add(&mut self, value: i256) {
        let has_wrapped;
        (self.digits, has_wrapped) = self.digits.overflowing_add(value);
        self.wraps += i64::from(has_wrapped) * if value.is_negative() { -1 } else { 1 };
    }

    /// The total, if it fits this type.
    pub(super) fn as_type(self, to: &DataType) -> Option<i256> {
        let [least, greatest] = range_of(to);
        (self.wraps == 0 && (least..=greatest).contains(&self.digits)).then_some(self.digits)
    }

    pub(super) fn as_float(self) -> f64 {
        digits_as_float(self.digits) + self.wraps as f64 * 2_f64.powi(256)
    }
}

//! Choosing how the keys of a row are encoded as the first word of a slot in the hash table.

use std::fmt::Write;

use arrow_schema::DataType;

use crate::plan::order::Order;

/// What the first word of a slot holds. encoding.cuh has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyFormat {
    /// Keys of up to 32 bits together, and a row that has them.
    Bits32,
    /// Keys of up to 64 bits together.
    Bits64,
    /// Part of a hash of the keys, and a row with which to compare them.
    Hashed,
}

pub(crate) struct Encoding {
    pub(crate) format: KeyFormat,
    /// Whether a null key equals another null key. If not, a row with a null key is left out of the table.
    nulls_match: bool,
    /// For each key, whether it has an extra bit that says that it is null. If there is only one key, its null has a
    /// reserved slot instead.
    null_bits: Vec<bool>,
}

impl Encoding {
    /// The encoding for some keys. Each is given as the type of its values, and whether it may be null.
    pub(crate) fn new(keys: &[(&DataType, bool)], nulls_match: bool) -> Self {
        let null_bits: Vec<_> =
            keys.iter().map(|&(_, may_be_null)| may_be_null && nulls_match && keys.len() > 1).collect();
        let bits_of = |(&(data_type, _), &null_bit): (&(&DataType, _), &bool)| match Order::of(data_type) {
            Ok(Order::Bytes) => None,
            _ => Some(data_type.primitive_width().map_or(1, |width| 8 * width) + usize::from(null_bit)),
        };
        let format = match keys.iter().zip(&null_bits).map(bits_of).sum() {
            Some(..=32_usize) => KeyFormat::Bits32,
            Some(..=64) => KeyFormat::Bits64,
            _ => KeyFormat::Hashed,
        };
        Self { format, nulls_match, null_bits }
    }

    /// The constants that encoding.cuh needs in front of it.
    pub(crate) fn constants(&self) -> String {
        format!(
            "constexpr bool IS_64_BITS = {}, IS_HASHED = {}, NULLS_MATCH = {};\nconstexpr int KEYS = {};\n",
            self.format == KeyFormat::Bits64,
            self.format == KeyFormat::Hashed,
            self.nulls_match,
            self.null_bits.len()
        )
    }

    /// The C++ of `code_of` and `have_same_keys`, for a program whose keys are its outputs from `first` on.
    pub(crate) fn functions(&self, first: usize) -> String {
        let (mut adds, mut comparisons) = (String::new(), String::new());
        for (output, null_bit) in (first..).zip(&self.null_bits) {
            _ = write!(adds, " code.add<{null_bit}>(row.value{output});");
            _ = write!(comparisons, " && is_same_key(a.value{output}, b.value{output})");
        }
        format!(
            "__device__ __forceinline__ KeyCode code_of(const Row& row, u64 seed) {{ KeyCode code(seed);{adds} return code; }}\n\
             template <class Other>\n\
             __device__ __forceinline__ bool have_same_keys(const Row& a, const Other& b) {{ return true{comparisons}; }}\n"
        )
    }
}

//! Columns as tensors and back, through DLPack and the CUDA array interface.

pub mod dlpack;
pub mod export;
pub mod import;
mod shape;
pub mod writable;

use cuarrow::arrow::datatypes::DataType;

/// A type that tensors have too.
pub struct Element {
    pub data_type: DataType,
    /// NumPy's letter for it.
    pub kind: char,
    /// DLPack's code for it.
    code: u8,
    /// Its size in a tensor, in bytes.
    size: usize,
}

macro_rules! elements {
    ($($kind:literal $code:literal: $($name:ident $size:literal),+;)+) => {
        [$($(Element { data_type: DataType::$name, kind: $kind, code: $code, size: $size }),+),+]
    };
}

pub static ELEMENTS: [Element; 12] = elements! {
    'i' 0: Int8 1, Int16 2, Int32 4, Int64 8;
    'u' 1: UInt8 1, UInt16 2, UInt32 4, UInt64 8;
    'f' 2: Float16 2, Float32 4, Float64 8;
    'b' 6: Boolean 1;
};

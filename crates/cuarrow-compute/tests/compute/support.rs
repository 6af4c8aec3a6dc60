//! The imports, fixtures and generated data that the tests share.

pub use std::sync::Arc;

pub use arrow_array::cast::AsArray;
pub use arrow_array::types::*;
pub use arrow_array::*;
pub use arrow_schema::{DataType, Field, Schema, SortOptions, TimeUnit};
pub use cuarrow_column::{DeviceArray, DeviceRecordBatch};
pub use cuarrow_compute::*;
pub use cuarrow_harness::device_tests;
pub use cuarrow_harness::{Peer, assert_fails};
pub use cuarrow_memory::{
    Buffer, BufferMut, Device, Direct, ErrorKind, ExecContext, Poison, Resource, Result,
};
pub use cuarrow_testing::{Generator, Stall, assert_resource_contract, data_types};
pub use rand::rngs::SmallRng;
pub use rand::{Rng, SeedableRng};

pub use crate::model::{Cell, Table, cells};

/// Lengths around the edges of a byte, a warp and a block, and one at which each thread takes several rows.
pub const LENGTHS: [usize; 13] = [0, 1, 7, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1_200_001];

/// Each buffer is an allocation of its own, so that compute-sanitizer sees a read past its end.
pub fn upload(array: &dyn Array, ctx: &ExecContext) -> DeviceArray {
    DeviceArray::from_host(array, ctx, &Direct::new(ctx.device())).unwrap()
}

/// A generated array, and the same on the device at an odd offset.
pub fn generated(data_type: &DataType, len: usize, nulls: f64, ctx: &ExecContext) -> (ArrayRef, DeviceArray) {
    let whole = Generator::new(len as u64).null_share(nulls).array(data_type, len + 3);
    (whole.slice(3, len), upload(&whole, ctx).slice(3, len).unwrap())
}

/// Lengths around the edges of the built-in kernels' tiles too, each with a share of nulls.
pub fn lengths_and_null_shares() -> impl Iterator<Item = (usize, f64)> {
    let lengths = [0, 1, 31, 32, 33, 255, 257, 1023, 1024, 2047, 2049, 4096, 4097, 8191, 8193, 40_001];
    lengths.into_iter().zip([0.3, 0.0, 0.05, 1.0, 0.6].into_iter().cycle())
}

/// A type for each way in which kernels move values.
pub fn layouts() -> Vec<DataType> {
    use DataType::*;
    let list = DataType::new_list(Int16, true);
    vec![
        Boolean,
        Int8,
        UInt16,
        Float32,
        Int64,
        Decimal128(38, 0),
        FixedSizeBinary(6),
        Utf8,
        LargeBinary,
        Utf8View,
        list,
    ]
}

/// A context and an output resource whose memory is poisoned. Their guard bytes are checked at the end.
pub struct Rig {
    pub ctx: ExecContext,
    pub out: Resource,
    poison: Poison,
}

impl Rig {
    pub fn new(device: &Device) -> Self {
        let poison = Poison::new(ExecContext::new(device).unwrap().temp());
        // compute-sanitizer sees a read past the end only of a buffer that is an allocation of its own.
        let is_exact = std::env::var_os("CUARROW_EXACT_TESTS").is_some();
        let out = if is_exact { Resource::clone(&Direct::new(device)) } else { Resource::clone(&poison) };
        Self { ctx: ExecContext::builder(device).temp(&out).build().unwrap(), out, poison }
    }

    pub fn upload_array(&self, array: &dyn Array) -> DeviceArray {
        upload(array, &self.ctx)
    }

    /// A generated batch with columns `c0`, `c1` and so on, and the same on the device at an odd offset.
    pub fn batch(&self, types: &[DataType], rows: usize, nulls: f64) -> (RecordBatch, DeviceRecordBatch) {
        let whole =
            Generator::new(rows as u64).null_share(nulls).batch(&Arc::new(schema_of(types)), rows + 5);
        (whole.slice(3, rows), self.upload_batch(&whole).slice(3, rows).unwrap())
    }

    pub fn upload_batch(&self, batch: &RecordBatch) -> DeviceRecordBatch {
        DeviceRecordBatch::from_host(batch, &self.ctx, &Direct::new(self.ctx.device())).unwrap()
    }

    pub fn download(&self, array: Result<DeviceArray>) -> ArrayRef {
        array.unwrap().to_host(&self.ctx).unwrap()
    }

    #[track_caller]
    pub fn assert_same(&self, found: Result<DeviceRecordBatch>, expected: &RecordBatch) {
        self.assert_rows(found, &Table::of(expected));
    }

    #[track_caller]
    pub fn assert_rows(&self, found: Result<DeviceRecordBatch>, expected: &Table) {
        Table::of(&found.unwrap().to_host(&self.ctx).unwrap()).assert_is(expected);
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.poison.check().unwrap();
        }
    }
}

pub fn schema_of(types: &[DataType]) -> Schema {
    let field =
        |(index, data_type): (usize, &DataType)| Field::new(format!("c{index}"), data_type.clone(), true);
    Schema::new(types.iter().enumerate().map(field).collect::<Vec<_>>())
}

pub fn batch_of(columns: &[ArrayRef]) -> RecordBatch {
    let types: Vec<_> = columns.iter().map(|column| column.data_type().clone()).collect();
    RecordBatch::try_new(Arc::new(schema_of(&types)), columns.to_vec()).unwrap()
}

/// The types that have an order.
pub fn flat_types() -> Vec<DataType> {
    let is_flat =
        |data_type: &DataType| !data_type.is_nested() && !matches!(data_type, DataType::RunEndEncoded(..));
    let keep = |data_type: &DataType| match data_type {
        DataType::Dictionary(_, values) => is_flat(values),
        other => is_flat(other),
    };
    data_types().into_iter().filter(keep).collect()
}

pub fn try_function(inputs: &[(&str, DataType)], expression: &str, output: DataType) -> Result<Elementwise> {
    // SAFETY: the tests' expressions are arithmetic that is defined for all inputs of their types.
    unsafe { Elementwise::new(inputs, expression, output) }
}

/// A function of `x`, from one type to the same.
pub fn function_of_x(expression: &str, data_type: DataType) -> Elementwise {
    try_function(&[("x", data_type.clone())], expression, data_type).unwrap()
}

pub const SUMS: &str = r#"#include "cuarrow.cuh"
using namespace cuarrow;
extern "C" __global__ void sums(Strings<i32> words, Lists<i64> lists, Values<u8> items, i64* sums) {
  for (i64 row = first_row(); row < words.len; row += row_step()) {
    i64 sum = 0;
    Bytes word = words[row];
    Range list = lists.range(row);
    for (i64 at = 0; at < word.len; at++) sum += word.data[at];
    for (i64 at = list.start; at < list.start + list.len; at++) sum += items.is_valid(at) ? 1000 * items[at] : 0;
    sums[row] = words.is_valid(row) && lists.is_valid(row) ? sum : -1;
  }
}"#;

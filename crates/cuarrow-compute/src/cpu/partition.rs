//! Partitioning on the host device.

use arrow_array::{Array, UInt32Array};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::rows::RowBytes;
use super::select::gather;
use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::kernel::buffers::as_word;
use crate::plan::order::value_type;

/// The input's rows in order of their partitions, and the row at which each partition ends.
pub(crate) fn partition(
    input: &impl Columns,
    keys: &impl Columns,
    partitions: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(Vec<DeviceArray>, Vec<usize>)> {
    let mut hashes = vec![0; keys.rows()];
    map_columns(keys, |key| key.to_host(ctx).map(|key| mix_column(&mut hashes, &key)))?;
    let part = |row: u32| ((u128::from(hashes[row as usize]) * partitions as u128) >> 64) as usize;
    let mut order: Vec<u32> = (0..keys.rows() as u32).collect();
    order.sort_by_key(|&row| part(row));
    let ends = (0..partitions).map(|index| order.partition_point(|&row| part(row) <= index)).collect();
    Ok((gather(input, &UInt32Array::from(order), ctx, out)?, ends))
}

/// Mixes one key into the hash of each row. `cuda/ops/partition/partition.cu` must calculate the same hash.
fn mix_column(hashes: &mut [u64], key: &dyn Array) {
    let (nulls, values) = (key.logical_nulls(), RowBytes::of(key));
    let is_float = value_type(key.data_type()).is_floating();
    for (row, hash) in hashes.iter_mut().enumerate() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            *hash = mix(*hash, u64::MAX);
        } else {
            let bytes = values.get(row);
            let words = bytes.chunks(8).map(as_word);
            let words = words.map(|word| if is_float { canonical(word, bytes.len()) } else { word });
            *hash = words.fold(mix(*hash, bytes.len() as u64), mix);
        }
    }
}

/// A float's bits, with 0.0 for -0.0 and the positive quiet NaN for every NaN.
fn canonical(bits: u64, width: usize) -> u64 {
    let infinity = match width {
        2 => 0x1f << 10,
        4 => 0xff << 23,
        _ => 0x7ff << 52,
    };
    match bits & ((1 << (8 * width - 1)) - 1) {
        0 => 0,
        magnitude if magnitude > infinity => infinity | infinity >> 1,
        _ => bits,
    }
}

/// A step of SplitMix64. Users store and send partitioned data, so this function must never change.
fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ hash >> 31
}

//! Splitting rows by a hash of their keys.

use arrow_array::{Array, UInt32Array};
use cuarrow_memory::__private::{Count, Profiled};
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::key::{Key, value_type};
use super::{check_keys, radix};
use crate::columns::{Columns, Shape, each, invalid};
use crate::cuda::kernels::{FIND_PARTITIONS, HASH_ROWS};
use crate::cuda::scratch::{fetch_words, values};
use crate::host::{self, is_host};
use crate::select::{Indices, Ownership, Selection, select};
use crate::validate::prepare;

const MOST_PARTITIONS: usize = 1 << 20;
/// As in partition.cu.
const KEYS: usize = 8;

/// Splits rows into 1 to 2^20 `partitions` by a hash of their `keys`. Rows keep their order within each.
///
/// Keys are of the types that [`sort_indices`](crate::sort_indices) takes. A row's partition depends only on its
/// keys' bytes: it is the same on both devices, and for a string in any layout or in a dictionary. -0.0 goes with 0.0, and
/// every NaN with every other.
///
/// The partitions are slices of one result, so they can be sent without a copy, and its memory returns when the last
/// of them goes. This waits for their sizes.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let flights = record_batch!(("delay", Int64, [2, 75, -4]), ("to", Utf8, ["MIA", "MIA", "MIA"]))?;
/// let flights = DeviceRecordBatch::from_host(&flights, &ctx, ctx.temp())?;
/// let parts = cuarrow_compute::hash_partition(&flights, &flights.project(&[1])?, 4, &ctx, ctx.temp())?;
/// assert_eq!(parts.iter().map(|part| part.num_rows()).max(), Some(3));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn hash_partition<T: Columns>(
    input: &T,
    keys: &impl Columns,
    partitions: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<T>> {
    let _range = Profiled::new("hash_partition");
    let rows = input.rows();
    check_keys(keys)?;
    if !(1..=MOST_PARTITIONS).contains(&partitions) {
        return Err(invalid(format!("there can be 1 to 2^20 partitions, not {}", Count(partitions))));
    }
    if keys.rows() != rows {
        return Err(invalid(format!(
            "the keys have {} rows, and the input {}",
            Count(keys.rows()),
            Count(rows)
        )));
    }
    prepare(input, ctx)?;
    prepare(keys, ctx)?;
    let (whole, ends) = if is_host(ctx) {
        let (order, ends) = on_host(keys, partitions, ctx)?;
        (input.with(host::take(input, &order, ctx, out)?, rows)?, ends)
    } else {
        // SAFETY: both are validated, and the order is a permutation of their rows.
        unsafe {
            let (order, ends) = on_card(keys, partitions, ctx)?;
            (
                select(
                    input,
                    &Selection::Indices(Indices::plain(Some(order), 4, rows)),
                    Ownership::Shared,
                    ctx,
                    out,
                )?,
                ends,
            )
        }
    };
    let starts = [0].into_iter().chain(ends.iter().copied());
    let slice = |(start, end): (usize, &usize)| {
        whole.with(each(&whole, |array| array.slice(start, end - start))?, end - start)
    };
    starts.zip(&ends).map(slice).collect()
}

/// The rows in order of their partitions, and where each partition ends.
///
/// # Safety
///
/// The keys are validated, and have passed `check_keys`.
unsafe fn on_card(keys: &impl Columns, partitions: usize, ctx: &ExecContext) -> Result<(Buffer, Vec<usize>)> {
    let (rows, keys) = (keys.rows(), each(keys, |key| Key::of(key, ctx))?);
    // SAFETY: the arguments match, and the caller vouches for the reads. Each launch of the hash writes all of the
    // hashes or, if it is the last, all of the parts. Those are below `partitions`, so the bits cover them.
    unsafe {
        let (mut parts, mut before) = (values(rows, 4, ctx, ctx.temp())?, None);
        for (index, group) in keys.chunks(KEYS).enumerate() {
            let is_last = (index + 1) * KEYS >= keys.len();
            let mut after = (!is_last).then(|| values(rows, 8, ctx, ctx.temp())).transpose()?;
            let launch =
                HASH_ROWS.launch(ctx).table(group.iter(), KEYS, |launch, key| launch.and(key)).arg(rows);
            launch.arg(before.as_ref()).arg(after.as_mut()).arg(partitions).arg(&mut parts).run_over(rows)?;
            before = after.map(BufferMut::freeze);
        }
        let (parts, bits) = (parts.freeze(), partitions.next_power_of_two().ilog2().max(1));
        let order = radix::sort(vec![parts.clone()], bits, None, rows, ctx, ctx.temp())?;
        let mut ends = values(partitions, 8, ctx, ctx.temp())?;
        let launch = FIND_PARTITIONS.launch(ctx).arg(&parts).arg(&order).arg(rows).arg(partitions);
        launch.arg(&mut ends).run_over(partitions)?;
        Ok((order, fetch_words(&ends.freeze(), ctx)?))
    }
}

fn on_host(keys: &impl Columns, partitions: usize, ctx: &ExecContext) -> Result<(UInt32Array, Vec<usize>)> {
    let mut hashes = vec![0; keys.rows()];
    each(keys, |key| key.to_host(ctx).map(|key| mix_column(&mut hashes, &key)))?;
    let part = |row: u32| ((u128::from(hashes[row as usize]) * partitions as u128) >> 64) as usize;
    let mut order: Vec<u32> = (0..keys.rows() as u32).collect();
    order.sort_by_key(|&row| part(row));
    let ends = (0..partitions).map(|index| order.partition_point(|&row| part(row) <= index)).collect();
    Ok((order.into(), ends))
}

fn mix_column(hashes: &mut [u64], key: &dyn Array) {
    let (nulls, values) = (key.logical_nulls(), host::Rows::of(key));
    let is_float = value_type(key.data_type()).is_floating();
    for (row, hash) in hashes.iter_mut().enumerate() {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            *hash = mix(*hash, u64::MAX);
        } else {
            let bytes = values.get(row);
            let words =
                bytes.chunks(8).map(|word| word.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)));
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

/// A step of SplitMix64. Stored and sent data depend on it, so it never changes.
fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ hash >> 31
}

//! Inputs of up to billions of rows, at which 32-bit counts would wrap.

use crate::aggregates::only_row;
use crate::inputs::{floats, int64s, rows_for_device};
use crate::support::*;

device_tests![
    more_than_a_billion_rows_are_concatenated,
    row_numbers_do_not_wrap: cuda,
    many_tiles_sort_stably: cuda,
    a_group_may_have_more_than_two_billion_rows: cuda,
    a_billion_distinct_keys_are_a_billion_groups: cuda,
    a_hundred_million_distinct_rows_are_all_kept,
    the_top_of_many_sorted_rows_is_their_end,
];

fn filled(byte: u8, rows: usize, ctx: &ExecContext) -> DeviceArray {
    let mut bytes = BufferMut::zeroed(rows, ctx, ctx.temp()).unwrap();
    bytes.fill(byte, ctx).unwrap();
    DeviceArray::try_new(DataType::Int8, rows, None, [bytes.freeze()], []).unwrap()
}

fn window(array: &DeviceArray, first: usize, ctx: &ExecContext) -> Vec<i8> {
    array.slice(first, 2).unwrap().to_host(ctx).unwrap().as_primitive::<Int8Type>().values().to_vec()
}

fn more_than_a_billion_rows_are_concatenated(device: &Device) {
    let rows = if device == &Device::host() { 4_000_000 } else { 400_000_000 };
    let ctx = ExecContext::new(device).unwrap();
    let joined = concat(&[1, 2, 3].map(|byte| filled(byte, rows, &ctx)), &ctx, ctx.temp()).unwrap();
    assert_eq!(joined.len(), 3 * rows);
    assert_eq!(
        [rows - 1, 2 * rows - 1, 3 * rows - 2].map(|first| window(&joined, first, &ctx)),
        [[1, 2], [2, 3], [3, 3]]
    );
}

fn row_numbers_do_not_wrap(device: &Device) {
    const ROWS: usize = (1 << 32) + 5;
    let ctx = ExecContext::new(device).unwrap();
    let (out, parts) =
        (ctx.temp(), [(0, 1), (1, ROWS - 2), (9, 1)].map(|(byte, rows)| filled(byte, rows, &ctx)));
    let values = concat(&parts, &ctx, out).unwrap();
    let batch =
        DeviceRecordBatch::try_new(schema_of(&[DataType::Int8]).into(), vec![values.clone()]).unwrap();
    let kept =
        filter(&values, &evaluate(&col("c0").gt(lit(0)), &batch, &ctx, out).unwrap(), &ctx, out).unwrap();
    assert_eq!((kept.len(), window(&kept, ROWS - 3, &ctx)), (ROWS - 1, vec![1, 9]));
    assert_eq!(window(&compact(&values, &ctx, out).unwrap(), ROWS - 2, &ctx), [1, 9]);
    assert_eq!(*max(&values, &ctx, out).unwrap().to_host(&ctx).unwrap(), Int8Array::from(vec![9]));
    assert_eq!(
        *sum(&values, &ctx, out).unwrap().to_host(&ctx).unwrap(),
        Int64Array::from(vec![ROWS as i64 + 7])
    );
}

fn many_tiles_sort_stably(device: &Device) {
    // Keys that tie often are sorted by all their bits at once, and the others by their leading bits first.
    // In the first, each key has about six rows. In the second, a few tie in full, and more in their leading bits.
    check_a_large_sort(device, 100_000_007, "(x * 2654435761u >> 8) * 0x9e3779b97f4a7c15ull");
    check_a_large_sort(
        device,
        (1 << 24) + 5,
        "u64 k = (x % 50 ? x : x / 2) * 0x9e3779b97f4a7c15ull; return (k ^ k >> 29) * k;",
    );
}

/// `scramble` makes a key from a row's number.
fn check_a_large_sort(device: &Device, count: usize, scramble: &str) {
    let ctx = ExecContext::new(device).unwrap();
    let (out, options) = (ctx.temp(), [SortOptions::default()]);
    let rows = sort_indices(&filled(0, count, &ctx), &options, &ctx, out).unwrap();
    let keys = try_function(&[("x", DataType::UInt32)], scramble, DataType::UInt64)
        .unwrap()
        .apply(&[&rows], &ctx, out)
        .unwrap();
    let order = sort_indices(&keys, &options, &ctx, out).unwrap();
    let sorted = take(&keys, &order, &ctx, out).unwrap();

    let neighbours = [(&sorted, 0), (&sorted, 1), (&order, 0), (&order, 1)]
        .map(|(array, first)| array.slice(first, count - 1).unwrap());
    let schema = schema_of(&neighbours.each_ref().map(|array| array.data_type().clone()));
    let neighbours = DeviceRecordBatch::try_new(schema.into(), neighbours.into()).unwrap();
    // Pairs that strictly increase are distinct, so the order is a permutation.
    let increases = col("c0").lt(col("c1")).or(col("c0").eq(col("c1")).and(col("c2").lt(col("c3"))));
    let always = min(&evaluate(&increases, &neighbours, &ctx, out).unwrap(), &ctx, out).unwrap();
    assert_eq!(*always.to_host(&ctx).unwrap(), BooleanArray::from(vec![true]));
}

fn batch_from(columns: &[DeviceArray]) -> DeviceRecordBatch {
    let types: Vec<_> = columns.iter().map(|column| column.data_type().clone()).collect();
    DeviceRecordBatch::try_new(schema_of(&types).into(), columns.to_vec()).unwrap()
}

/// A `UInt32` column `c0` that counts up from zero.
fn counting(rows: usize, ctx: &ExecContext) -> DeviceRecordBatch {
    batch_from(&[sort_indices(&filled(0, rows, ctx), &[SortOptions::default()], ctx, ctx.temp()).unwrap()])
}

fn a_group_may_have_more_than_two_billion_rows(device: &Device) {
    const ROWS: usize = (1 << 31) + 8;
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let batch = batch_from(&[filled(1, ROWS, ctx), filled(2, ROWS, ctx)]);
    let aggregates = [("count", col("c1").count()), ("mean", col("c1").mean())];
    let expected = [cells(&int64s([1, 2_147_483_656])), cells(&floats([2.0]))].concat();
    let mut aggregator = Aggregator::new(&aggregates, &["c0"], None).unwrap();
    for first in (0..ROWS).step_by(1 << 29) {
        aggregator.push(&batch.slice(first, (ROWS - first).min(1 << 29)).unwrap(), ctx).unwrap();
    }
    assert_eq!(only_row(&rig, aggregator.finish(ctx, out)), expected);
    assert_eq!(only_row(&rig, aggregate(&batch, &aggregates, &["c0"], None, ctx, out)), expected);
}

fn a_billion_distinct_keys_are_a_billion_groups(device: &Device) {
    const ROWS: i64 = 1_100_000_000;
    let ctx = &ExecContext::new(device).unwrap();
    let out = ctx.temp();
    let keys = evaluate(&col("c0").cast(DataType::Int32), &counting(ROWS as usize, ctx), ctx, out).unwrap();
    let groups = aggregate(&batch_from(&[keys]), &[("rows", count_rows())], &["c0"], None, ctx, out).unwrap();
    assert_eq!(groups.num_rows(), ROWS as usize);
    let values =
        |row: Result<DeviceRecordBatch>| Table::of(&row.unwrap().to_host(ctx).unwrap()).columns.concat();
    assert_eq!(values(max(&groups, ctx, out)), cells(&int64s([ROWS - 1, 1])));
    assert_eq!(values(sum(&groups, ctx, out)), cells(&int64s([ROWS * (ROWS - 1) / 2, ROWS])));
}

fn a_hundred_million_distinct_rows_are_all_kept(device: &Device) {
    let (ctx, rows) = (&ExecContext::new(device).unwrap(), rows_for_device(device, 100_000, 100_000_000));
    let (out, numbers) = (ctx.temp(), counting(rows, ctx));
    // Only the fourth column is unique.
    let column =
        |limit: u64| evaluate(&(col("c0").cast(DataType::UInt64) % lit(limit)), &numbers, ctx, out).unwrap();
    let batch = batch_from(&[1, 2, 10, u64::MAX, 100, 1000].map(column));
    let found = distinct(&batch, &[], ctx, out).unwrap();
    assert_eq!(found.num_rows(), rows);
    for (found, expected) in found.columns().iter().zip(batch.columns()) {
        let same =
            evaluate(&col("c0").eq(col("c1")), &batch_from(&[found.clone(), expected.clone()]), ctx, out);
        assert_eq!(
            *min(&same.unwrap(), ctx, out).unwrap().to_host(ctx).unwrap(),
            BooleanArray::from(vec![true])
        );
    }
}

fn the_top_of_many_sorted_rows_is_their_end(device: &Device) {
    // On a GPU, each thread takes many rows of its chunk, and there are several rounds.
    let (ctx, rows) = (&ExecContext::new(device).unwrap(), rows_for_device(device, 100_000, 100_000_007));
    let batch = counting(rows, ctx);
    for k in [1, 500, 5000] {
        let found = top_k(&batch, k, &[("c0", true)], ctx, ctx.temp()).unwrap().to_host(ctx).unwrap();
        assert_eq!(**found.column(0), UInt32Array::from_iter_values((0..rows as u32).rev().take(k)));
    }
}

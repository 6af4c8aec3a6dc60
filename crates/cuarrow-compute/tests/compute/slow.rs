use crate::support::*;

device_tests![more_than_a_billion_rows_join, row_numbers_do_not_wrap: cuda, many_tiles_sort_stably: cuda];

fn filled(byte: u8, rows: usize, ctx: &ExecContext) -> DeviceArray {
    let mut bytes = BufferMut::zeroed(rows, ctx, ctx.temp()).unwrap();
    bytes.fill(byte, ctx).unwrap();
    DeviceArray::try_new(DataType::Int8, rows, None, [bytes.freeze()], []).unwrap()
}

fn window(array: &DeviceArray, first: usize, ctx: &ExecContext) -> Vec<i8> {
    array.slice(first, 2).unwrap().to_host(ctx).unwrap().as_primitive::<Int8Type>().values().to_vec()
}

fn more_than_a_billion_rows_join(device: &Device) {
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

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
    const ROWS: usize = 100_000_007;
    let ctx = ExecContext::new(device).unwrap();
    let (out, options) = (ctx.temp(), [SortOptions::default()]);
    let rows = sort_indices(&filled(0, ROWS, &ctx), &options, &ctx, out).unwrap();
    // Each key has about six rows.
    let scramble = "(x * 2654435761u >> 8) * 0x9e3779b97f4a7c15ull";
    let keys = try_function(&[("x", DataType::UInt32)], scramble, DataType::UInt64)
        .unwrap()
        .apply(&[&rows], &ctx, out)
        .unwrap();
    let order = sort_indices(&keys, &options, &ctx, out).unwrap();
    let sorted = take(&keys, &order, &ctx, out).unwrap();

    let neighbours = [(&sorted, 0), (&sorted, 1), (&order, 0), (&order, 1)]
        .map(|(array, first)| array.slice(first, ROWS - 1).unwrap());
    let schema = schema_of(&neighbours.each_ref().map(|array| array.data_type().clone()));
    let neighbours = DeviceRecordBatch::try_new(schema.into(), neighbours.into()).unwrap();
    // Pairs that strictly increase are distinct, so the order is a permutation.
    let increases = col("c0").lt(col("c1")).or(col("c0").eq(col("c1")).and(col("c2").lt(col("c3"))));
    let always = min(&evaluate(&increases, &neighbours, &ctx, out).unwrap(), &ctx, out).unwrap();
    assert_eq!(*always.to_host(&ctx).unwrap(), BooleanArray::from(vec![true]));
}

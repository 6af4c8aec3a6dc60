//! The resource contract of the built-in operations: results lie on `out`, and nothing leaks when memory runs out.

use arrow_schema::UnionMode;
use cuarrow_memory::Statistics;

use crate::aggregates::all_of;
use crate::inputs::*;
use crate::keyed_model::Function::*;
use crate::keyed_model::{JOIN_TYPES, Query};
use crate::select::{indices, mask};
use crate::support::*;

device_tests![
    picking_rows_keeps_the_contract,
    concatenating_keeps_the_contract,
    calculating_keeps_the_contract,
    ordering_keeps_the_contract,
    a_filter_takes_only_its_result_from_out,
    aggregating_keeps_the_contract,
    aggregating_in_batches_keeps_the_contract,
    joining_keeps_the_contract,
    a_join_table_lies_on_out,
    choosing_rows_by_keys_keeps_the_contract,
    growing_a_hash_table_keeps_the_contract: cuda,
];

/// A batch of one column for each layout. Those with children have some that a result may share.
fn one_of_each_layout(rig: &Rig, rows: usize) -> Vec<DeviceRecordBatch> {
    use DataType::*;
    let shared = Struct(
        vec![
            Field::new("view", Utf8View, true),
            Field::new("key", Dictionary(Int8.into(), Int8.into()), true),
        ]
        .into(),
    );
    let item = Arc::new(Field::new("item", shared, true));
    let union = |mode| Union([(1, item.clone())].into_iter().collect(), mode);
    let runs = RunEndEncoded(Field::new("run_ends", Int32, false).into(), item.clone());
    let nested = [
        List(item.clone()),
        ListView(item.clone()),
        FixedSizeList(item.clone(), 2),
        union(UnionMode::Sparse),
        union(UnionMode::Dense),
        runs,
    ];
    [Null, Boolean, Int64, Utf8]
        .into_iter()
        .chain(nested)
        .map(|data_type| rig.batch(&[data_type], rows, 0.3).1)
        .collect()
}

fn picking_rows_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let ((_, mask), (_, indices)) = (mask(&rig, 20, 0.5, 0.1), indices(&rig, &DataType::Int8, 9, 20, 0.3));
    for batch in one_of_each_layout(&rig, 20) {
        assert_resource_contract(device, |ctx, out| filter(&batch, &mask, ctx, out));
        assert_resource_contract(device, |ctx, out| take(&batch, &indices, ctx, out));
        assert_resource_contract(device, |ctx, out| compact(&batch, ctx, out));
    }
}

fn concatenating_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    for (first, second) in one_of_each_layout(&rig, 20).iter().zip(&one_of_each_layout(&rig, 7)) {
        assert_resource_contract(device, |ctx, out| concat([first, second], ctx, out));
        assert_resource_contract(device, |ctx, out| concat([first], ctx, out));
    }
}

fn calculating_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let (_, batch) = rig.batch(&[DataType::Int8, DataType::Utf8View], 3, 0.3);
    let expr = (col("c0").cast(DataType::Int64) + lit(1)).gt(lit(0)).and(col("c1").lt(lit("m")));
    assert_resource_contract(device, |ctx, out| evaluate(&expr, &batch, ctx, out));
    assert_resource_contract(device, |ctx, out| {
        Ok([min(&batch, ctx, out)?, max(&batch, ctx, out)?, count(&batch, ctx, out)?])
    });
    let one = batch.columns()[0].slice(1, 1).unwrap();
    assert_resource_contract(device, |ctx, out| Ok([sum(&one, ctx, out)?, sum_checked(&one, ctx, out)?]));
}

fn ordering_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let (_, batch) = rig.batch(&[DataType::Utf8, DataType::Int64], 50, 0.3);
    for rows in [1, 50] {
        let (batch, options) = (batch.slice(0, rows).unwrap(), [SortOptions::default(); 2]);
        let report = assert_resource_contract(device, |ctx, out| sort_indices(&batch, &options, ctx, out));
        assert_eq!(report.out.total_bytes, 4 * rows);
        assert_resource_contract(device, |ctx, out| hash_partition(&batch, &batch, 3, ctx, out));
    }
}

fn a_filter_takes_only_its_result_from_out(device: &Device) {
    let rig = Rig::new(device);
    let (values, mask) = (
        rig.upload_array(&Int32Array::from(vec![Some(4), None, Some(6)])),
        rig.upload_array(&BooleanArray::from(vec![true, true, false])),
    );
    let report = assert_resource_contract(device, |ctx, out| filter(&values, &mask, ctx, out));
    let kept = filter(&values, &mask, &rig.ctx, &rig.out).unwrap();
    assert_eq!(report.out.total_bytes, 8 + kept.validity().unwrap().len());
    assert_eq!(*rig.download(Ok(kept)), Int32Array::from(vec![Some(4), None]));
}

/// A key of each kind: one that a kernel writes, one that is gathered, and two whose results share buffers.
fn key_types() -> [DataType; 4] {
    [DataType::Int64, DataType::Utf8, DataType::Utf8View, dictionary_of(DataType::Int8, DataType::Utf8)]
}

/// A key that repeats, and then a number for each row.
fn keyed(rig: &Rig, data_type: &DataType, rows: usize) -> Input {
    let pool = Generator::new(1).array(data_type, 12);
    Input::new(rig, &[ColumnMaker::of(rows).drawn_from(&pool), row_numbers(rows)])
}

fn aggregating_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let check =
        |query: Query, input: &Input| assert_resource_contract(device, |ctx, out| query.run(input, ctx, out));
    for data_type in key_types() {
        for rows in [0, 20] {
            check(Query::new(1, [(Rows, 1), (Sum, 1)]), &keyed(&rig, &data_type, rows));
        }
    }
    let views = keyed(&rig, &DataType::Utf8View, 20);
    check(Query::new(0, [(Min, 0), (Distinct, 1)]), &views);
    check(Query::new(1, [(Distinct, 1)]), &views);
    // More keys than a kernel takes, and then more aggregates, of which the last is gathered.
    let mut columns = ColumnMaker::of(20);
    let mut arrays: Vec<_> = (0..17).map(|_| columns.generated(&DataType::Int8, 0.3)).collect();
    arrays.extend([row_numbers(20), columns.generated(&DataType::Utf8View, 0.3)]);
    let wide = Input::new(&rig, &arrays);
    check(Query::new(17, [(Rows, 17), (Sum, 17)]), &wide);
    check(Query::new(1, [all_of(&[Min, Max], 1..13), vec![(Min, 18)]].concat()), &wide);
}

fn aggregating_in_batches_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let [.., views, dictionary] = key_types();
    for (data_type, measures) in [(views, vec![(Mean, 1), (Distinct, 1)]), (dictionary, vec![(Rows, 1)])] {
        let (input, query) = (keyed(&rig, &data_type, 20), Query::new(1, measures));
        assert_resource_contract(device, |ctx, out| {
            let mut aggregator = query.aggregator(&input);
            aggregator.push(&input.on_device, ctx)?;
            aggregator.push(&input.slice(3, 9).on_device, ctx)?;
            aggregator.finish(ctx, out)
        });
    }
}

fn joining_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let check = |left: &DeviceRecordBatch, right: &DeviceRecordBatch, how| {
        assert_resource_contract(device, |ctx, out| join(left, right, &["c0"], how, ctx, out));
    };
    let (repeated, unique) = (
        keyed(&rig, &DataType::Int64, 20).on_device,
        rig.upload_batch(&batch_of(&[int64s(0..9), int64s(0..9)])),
    );
    let narrow = rig.upload_batch(&batch_of(&[stored(&DataType::Int8, (5..20).map(Some))]));
    for how in JOIN_TYPES {
        let few = repeated.slice(2, 9).unwrap();
        check(&repeated, &few, how);
        check(&few, &repeated, how);
        check(&unique, &unique.slice(2, 5).unwrap(), how);
    }
    check(&narrow, &unique, JoinType::Inner);
    for data_type in key_types() {
        check(&keyed(&rig, &data_type, 20).on_device, &keyed(&rig, &data_type, 7).on_device, JoinType::Full);
    }
    for payload in one_of_each_layout(&rig, 9) {
        let right = with_key(&unique, &payload).slice(2, 5).unwrap();
        check(&unique, &right, JoinType::Left);
    }
}

/// A batch of the first column of `key` and the first column of `payload`.
fn with_key(key: &DeviceRecordBatch, payload: &DeviceRecordBatch) -> DeviceRecordBatch {
    let columns = [key, payload].map(|batch| batch.columns()[0].clone());
    let schema = schema_of(&columns.each_ref().map(|column| column.data_type().clone()));
    DeviceRecordBatch::try_new(schema.into(), columns.into()).unwrap()
}

fn a_join_table_lies_on_out(device: &Device) {
    let rig = Rig::new(device);
    let wide = Input::new(&rig, &vec![stored(&DataType::Int8, [1, 2, 1].map(Some)); 17]);
    let inputs = key_types().map(|data_type| (keyed(&rig, &data_type, 20), 1));
    for (input, keys) in inputs.into_iter().chain([(wide, 17)]) {
        let (batch, on) = (&input.on_device, input.names(keys));
        let [temp, home] = [(); 2].map(|()| Statistics::new(&rig.out));
        let ctx = ExecContext::builder(device).temp(&temp).build().unwrap();
        let table = JoinTable::new(batch, &on, &ctx, &home).unwrap();
        ctx.synchronize().unwrap();
        let usage = home.usage();
        assert_eq!((temp.usage().current_bytes, usage.current_bytes), (0, usage.total_bytes));
        assert_eq!(usage.current_bytes > 0, device.cuda_ordinal().is_some());

        assert_resource_contract(device, |ctx, out| table.join(batch, JoinType::Inner, ctx, out));
        drop(table);
        ctx.synchronize().unwrap();
        assert_eq!(home.usage().current_bytes, 0);
        // The check cannot list a table's buffers, but it can fail each of its allocations.
        assert_resource_contract(device, |ctx, _| JoinTable::new(batch, &on, ctx, ctx.temp()).map(drop));
    }
}

fn choosing_rows_by_keys_keeps_the_contract(device: &Device) {
    let rig = Rig::new(device);
    for batch in key_types().map(|data_type| keyed(&rig, &data_type, 20).on_device) {
        assert_resource_contract(device, |ctx, out| distinct(&batch, &["c0"], ctx, out));
        assert_resource_contract(device, |ctx, out| encode(&batch.columns()[0], ctx, out));
        assert_resource_contract(device, |ctx, out| {
            sort(&batch, &[("c0", SortOptions::default())], ctx, out)
        });
        for k in [0, 5] {
            assert_resource_contract(device, |ctx, out| top_k(&batch, k, &[("c0", true)], ctx, out));
        }
    }
    // On a GPU this many rows need a round of chunks, in which the larger `k` sorts its candidates.
    let batch = rig.upload_batch(&batch_of(&[row_numbers(rows_for_device(device, 2000, 150_000))]));
    for k in [100, 1100] {
        let report = assert_resource_contract(device, |ctx, out| top_k(&batch, k, &[("c0", true)], ctx, out));
        assert_eq!(report.out.total_bytes, 8 * k);
    }
}

fn growing_a_hash_table_keeps_the_contract(device: &Device) {
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Sum, 1)]));
    let input = Input::new(&rig, &[int64s((0..300_000).map(scattered)), row_numbers(300_000)]);
    assert_resource_contract(device, |ctx, out| query.run(&input, ctx, out));
}

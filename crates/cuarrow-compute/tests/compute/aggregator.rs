//! Aggregating batch by batch.

use arrow_buffer::i256;
use cuarrow_memory::Statistics;

use crate::aggregates::{all_of, huge_values, levels, of_floats, only_row, special_floats};
use crate::inputs::*;
use crate::keyed_model::Function::*;
use crate::keyed_model::*;
use crate::support::*;

device_tests![
    many_batches_give_what_one_would,
    many_small_batches_after_a_large_one_are_all_merged,
    floats_keep_their_accuracy_and_their_rules_across_batches,
    a_total_need_fit_only_at_the_end,
    a_mean_never_overflows_across_batches,
    dictionaries_may_differ_between_batches,
    an_ordered_dictionary_keeps_its_order_across_batches,
    memory_does_not_grow_with_the_batches,
    no_batch_is_kept_alive,
    a_batch_that_fails_adds_nothing,
];

/// Pushes slices with these numbers of rows, and then the rest. Checks the result after the first, and at the end.
#[track_caller]
fn check_in_batches(rig: &Rig, query: &Query, input: &Input, lens: &[usize]) {
    let (mut aggregator, mut first) = (query.aggregator(input), 0);
    for (index, &len) in lens.iter().enumerate() {
        aggregator.push(&input.slice(first, len).on_device, &rig.ctx).unwrap();
        first += len;
        if index == 0 {
            query.assert_result(rig, aggregator.finish(&rig.ctx, &rig.out), &input.host.slice(0, len));
        }
    }
    aggregator.push(&input.slice(first, input.rows() - first).on_device, &rig.ctx).unwrap();
    query.assert_result(rig, aggregator.finish(&rig.ctx, &rig.out), &input.host);
}

fn many_batches_give_what_one_would(device: &Device) {
    use DataType::*;
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(700));
    let arrays = [
        columns.repeating(&Utf8, 40, 0.1),
        columns.summable(&Int32, 0.5),
        columns.summable(&Decimal64(15, -2), 0.5),
        columns.summable(&Decimal256(72, 3), 0.5),
        columns.summable(&Duration(TimeUnit::Second), 0.5),
        columns.generated(&Boolean, 0.5),
        columns.generated(&Utf8View, 0.5),
        Arc::new(BooleanArray::from(columns.each(0.1, |_, random| random.random_bool(0.8)))),
    ];
    let measures = [
        vec![(Rows, 0), (Count, 1), (Distinct, 0), (Var(1), 1), (Min, 2), (Max, 3), (Sum, 4)],
        all_of(&[Sum, Mean], 1..4),
        all_of(&[Sum, Mean, Any, All], 5..6),
        vec![(Max, 6)],
    ];
    // There are enough batches for a merge on the way.
    let (input, lens) = (Input::sliced(&rig, &arrays), [vec![0, 1, 100, 0], vec![10; 40]].concat());
    for keys in [0, 1] {
        check_in_batches(&rig, &Query::new(keys, measures.concat()).filtered_by(7), &input, &lens);
    }
    check_in_batches(&rig, &Query::new(0, [(Distinct, 0)]), &input, &lens);
    check_in_batches(&rig, &Query::new(1, []), &input, &lens);
}

fn many_small_batches_after_a_large_one_are_all_merged(device: &Device) {
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Sum, 1)]));
    let input = |rows| Input::new(&rig, &[ColumnMaker::of(rows).below(rows as i64, 0.0), row_numbers(rows)]);
    check_in_batches(&rig, &query, &input(3000), &[vec![2000], vec![3; 140]].concat());
    // These results are large enough to be merged at once.
    let rows = rows_for_device(device, 1000, 100_000);
    check_in_batches(&rig, &query, &input(4 * rows), &[rows; 3]);
}

fn floats_keep_their_accuracy_and_their_rules_across_batches(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(1000));
    // The batches have different means.
    let values =
        floats(columns.each(0.3, |row, random| 1e9 + row as f64 / 100.0 + random.random_range(0.0..1.0)));
    check_in_batches(&rig, &of_floats(), &Input::new(&rig, &[columns.below(7, 0.0), values]), &[20; 45]);
    check_in_batches(&rig, &of_floats(), &Input::new(&rig, &special_floats(1)), &[64]);
    check_in_batches(&rig, &of_floats(), &Input::new(&rig, &special_floats(2)), &[128, 64]);
}

fn a_total_need_fit_only_at_the_end(device: &Device) {
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Sum, 1)]));
    let nines = i256::from(10).wrapping_pow(38) - i256::ONE;
    for (data_type, greatest) in [(DataType::Int64, i64::MAX.into()), (DataType::Decimal128(38, 0), nines)] {
        let values = [greatest, greatest, greatest, -greatest, -greatest].map(Some);
        let input = Input::new(&rig, &[int64s([1; 5]), stored(&data_type, values)]);
        let mut aggregator = query.aggregator(&input);
        aggregator.push(&input.slice(0, 3).on_device, &rig.ctx).unwrap();
        let words = format!("column \"Sum of c1\": overflow: the sum does not fit {data_type}");
        assert_fails(aggregator.finish(&rig.ctx, &rig.out), ErrorKind::Arithmetic, &words);
        aggregator.push(&input.slice(3, 2).on_device, &rig.ctx).unwrap();
        query.assert_result(&rig, aggregator.finish(&rig.ctx, &rig.out), &input.host);
    }
}

fn a_mean_never_overflows_across_batches(device: &Device) {
    let rig = Rig::new(device);
    check_in_batches(
        &rig,
        &Query::new(1, all_of(&[Mean], 1..6)),
        &Input::new(&rig, &huge_values(900)),
        &[20; 40],
    );
}

/// A dictionary of its own for each batch, with some values that its rows do not use.
fn own_dictionary(batch: usize) -> ArrayRef {
    let values = texts((0..100).map(|index| {
        Some(format!("name {}", if index < 10 { (index + batch) % 20 } else { 100 * batch + index }))
    }));
    Arc::new(DictionaryArray::new(
        Int8Array::from_iter((0..30).map(|row| (row > 0).then_some(row % 10))),
        values,
    ))
}

fn dictionaries_may_differ_between_batches(device: &Device) {
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Max, 1)]));
    // Together, the dictionaries have more values than their keys can number. The rows do not.
    let inputs: Vec<_> =
        (0..40).map(|batch| Input::new(&rig, &[own_dictionary(batch), own_dictionary(3 * batch)])).collect();
    let mut aggregator = query.aggregator(&inputs[0]);
    inputs.iter().for_each(|input| aggregator.push(&input.on_device, &rig.ctx).unwrap());
    let whole = [0, 1].map(|column| {
        let text = |cell| if let Cell::Bytes(bytes) = cell { String::from_utf8(bytes).ok() } else { None };
        let rows = inputs.iter().flat_map(|input| cells(input.host.column(column))).map(text);
        cast_to(&texts(rows), inputs[0].host.column(column).data_type())
    });
    query.assert_result(&rig, aggregator.finish(&rig.ctx, &rig.out), &batch_of(&whole));
}

fn an_ordered_dictionary_keeps_its_order_across_batches(device: &Device) {
    let rig = Rig::new(device);
    let extremes = [("least", col("level").min()), ("greatest", col("level").max())];
    let mut aggregator = Aggregator::new(&extremes, &[], None).unwrap();
    for key in [Some(2), None, Some(0), Some(1)] {
        aggregator.push(&levels(&rig, &[key]), &rig.ctx).unwrap();
    }
    assert_eq!(
        only_row(&rig, aggregator.finish(&rig.ctx, &rig.out)),
        cells(&texts(["low", "high"].map(Some)))
    );
}

fn memory_does_not_grow_with_the_batches(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(60));
    let temp = Statistics::new(&rig.out);
    let ctx = ExecContext::builder(device).temp(&temp).build().unwrap();
    let input = Input::new(
        &rig,
        &[columns.repeating(&DataType::Utf8View, 20, 0.1), own_dictionary(0).slice(0, 30)]
            .map(|column| columns.drawn_from(&column)),
    );
    let query = Query::new(1, [(Rows, 1), (Max, 1)]);
    let mut aggregator = query.aggregator(&input);
    let mut peak_after = |batches| {
        (0..batches).for_each(|_| aggregator.push(&input.on_device, &ctx).unwrap());
        temp.usage().peak_bytes
    };
    let (early, late) = (peak_after(100), peak_after(400));
    assert!(early > 0 && late <= early + early / 10, "{early} bytes after 100 batches, and {late} after 500");
    let whole = input.host.columns().iter().map(|column| picked(column, (0..500 * 60).map(|row| row % 60)));
    query.assert_result(&rig, aggregator.finish(&ctx, &rig.out), &batch_of(&whole.collect::<Vec<_>>()));
    drop(aggregator);
    ctx.synchronize().unwrap();
    assert_eq!(temp.usage().current_bytes, 0);
}

fn no_batch_is_kept_alive(device: &Device) {
    use DataType::*;
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Max, 1), (Distinct, 1)]));
    let home = Statistics::new(&rig.out);
    for types in [[Utf8View, dictionary_of(Int8, Utf8)], [dictionary_of(Int8, Utf8View), Utf8View]] {
        let input = Input::new(&rig, &types.map(|data_type| ColumnMaker::of(50).generated(&data_type, 0.1)));
        let mut aggregator = query.aggregator(&input);
        for rows in [input.slice(0, 1), input.slice(1, 49)] {
            let batch = DeviceRecordBatch::from_host(&rows.host, &rig.ctx, &home).unwrap();
            aggregator.push(&batch, &rig.ctx).unwrap();
            assert!(home.usage().current_bytes > 0);
            drop(batch);
            rig.ctx.synchronize().unwrap();
            assert_eq!(home.usage().current_bytes, 0);
        }
        query.assert_result(&rig, aggregator.finish(&rig.ctx, &rig.out), &input.host);
    }
}

fn a_batch_that_fails_adds_nothing(device: &Device) {
    use ErrorKind::{Arithmetic, InvalidArgument};
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let aggregates = [("rows", count_rows()), ("ratios", (lit(6_i64) / col("c1")).count_distinct())];
    assert_fails(
        Aggregator::new(&aggregates, &["rows"], None),
        InvalidArgument,
        "two columns are named \"rows\"",
    );
    let mut aggregator = Aggregator::new(&aggregates, &["c0"], None).unwrap();
    assert_fails(aggregator.finish(ctx, out), InvalidArgument, "there is no batch");

    let mut push = |columns: &[ArrayRef]| aggregator.push(&Input::new(&rig, columns).on_device, ctx);
    // A batch that fails does not set the types either.
    assert_fails(push(&[floats([1.0])]), InvalidArgument, "batch 0");
    push(&[int64s([7, 7]), int64s([1, 2])]).unwrap();
    assert_fails(
        push(&[int64s([7, 8]), int64s([3, 0])]),
        Arithmetic,
        "batch 1: column \"ratios\": division by zero in row 1",
    );
    assert_fails(
        push(&[floats([7.0]), int64s([1])]),
        InvalidArgument,
        "column \"c0\": it is Float64, where Int64 is expected",
    );
    assert_fails(
        push(&[int64s([7]), floats([1.0])]),
        InvalidArgument,
        "column \"c1\": it is Float64, where Int64 is expected",
    );
    assert_fails(push(&[int64s([7])]), InvalidArgument, "\"c1\"");
    // Columns that are not read may change.
    push(&[int64s([7]), int64s([2]), floats([0.5])]).unwrap();
    assert_eq!(only_row(&rig, aggregator.finish(ctx, out)), cells(&int64s([7, 3, 2])));
}

//! `top_k` and `sort`. order.rs has the tests of the order itself.

use std::cmp::Ordering;

use crate::aggregates::levels;
use crate::inputs::*;
use crate::support::*;

device_tests![
    the_top_of_every_flat_type_is_as_in_the_model,
    any_k_is_as_in_the_model,
    a_large_k_of_many_rows_is_as_in_the_model,
    sorted_and_equal_rows_keep_their_order,
    numbers_come_before_nan_and_nan_before_nulls,
    the_last_value_of_a_type_comes_before_nulls,
    later_keys_break_ties,
    texts_with_a_common_prefix_are_compared_to_their_ends,
    an_ordered_dictionary_goes_by_its_order,
    every_type_follows_its_keys,
    mistakes_are_errors,
];

/// The rows in order of the first columns.
fn sorted(table: &Table, options: &[SortOptions]) -> Vec<Option<usize>> {
    let mut rows = Vec::from_iter(0..table.columns[0].len());
    rows.sort_by(|&a, &b| {
        let mut orders =
            table.columns.iter().zip(options).map(|(key, &options)| key[a].order(&key[b], options));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    rows.into_iter().map(Some).collect()
}

/// The first columns are the keys, and each has its direction.
#[track_caller]
fn check_top(rig: &Rig, input: &Input, descending: &[bool], ks: &[usize]) {
    let options: Vec<_> =
        descending.iter().map(|&descending| SortOptions { descending, nulls_first: false }).collect();
    let by: Vec<_> = input.names(descending.len()).into_iter().zip(descending.iter().copied()).collect();
    let table = Table::of(&input.host);
    let order = sorted(&table, &options);
    for &k in ks {
        rig.assert_rows(
            top_k(&input.on_device, k, &by, &rig.ctx, &rig.out),
            &table.pick(order.iter().copied().take(k)),
        );
    }
}

/// A number for each row shows which of some equal rows were chosen.
#[track_caller]
fn check_both_directions(rig: &Rig, key: ArrayRef, ks: &[usize]) {
    let input = Input::sliced(rig, &[key.clone(), row_numbers(key.len())]);
    [false, true].into_iter().for_each(|descending| check_top(rig, &input, &[descending], ks));
}

/// On a GPU, 500 of this many rows take two rounds if they are sorted. 600 take one with more chunks, and 1,100 have too
/// many chunks to rank without a sort.
fn many(device: &Device) -> ColumnMaker {
    ColumnMaker::of(rows_for_device(device, 1500, 150_000))
}

const KS: [usize; 5] = [1, 100, 500, 600, 1100];

fn the_top_of_every_flat_type_is_as_in_the_model(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(rows_for_device(device, 200, 5000)));
    for data_type in flat_types() {
        check_both_directions(&rig, columns.generated(&data_type, 0.2), &[30]);
    }
}

fn any_k_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    for (rows, nulls) in
        lengths_and_null_shares().filter(|&(rows, _)| rows <= rows_for_device(device, 1024, usize::MAX))
    {
        let ks = [0, 1, 100, 512, 513, 600, 5000, rows.saturating_sub(1), rows, usize::MAX];
        check_both_directions(&rig, ColumnMaker::of(rows + 3).generated(&DataType::Int64, nulls), &ks);
    }
    for data_type in [DataType::Int64, DataType::Float32, DataType::Int16] {
        check_both_directions(&rig, many(device).generated(&data_type, 0.1), &KS);
    }
}

fn a_large_k_of_many_rows_is_as_in_the_model(device: &Device) {
    // On a GPU, these are just enough rows that 5,000 are not found by sorting them all.
    let (rig, rows) = (Rig::new(device), rows_for_device(device, 6000, 650_000));
    let input = Input::new(&rig, &[ColumnMaker::of(rows).below(100_000, 0.1), row_numbers(rows)]);
    check_top(&rig, &input, &[true], &[100, 5000]);
}

fn sorted_and_equal_rows_keep_their_order(device: &Device) {
    let rig = Rig::new(device);
    type Key = fn(usize) -> i64;
    let lengths_and_null_shares: [(f64, Key); 4] =
        [(0.0, |row| row as i64), (0.0, |row| row as i64 / 700), (0.0, |_| 7), (1.0, |_| 7)];
    for (nulls, key) in lengths_and_null_shares {
        check_both_directions(&rig, int64s(many(device).each(nulls, |row, _| key(row))), &KS);
    }
}

fn numbers_come_before_nan_and_nan_before_nulls(device: &Device) {
    let rig = Rig::new(device);
    let batch = rig.upload_batch(&batch_of(&[int64s([None, Some(4), Some(9)])]));
    for (descending, expected) in [(true, [9, 4]), (false, [4, 9])] {
        rig.assert_same(
            top_k(&batch, 2, &[("c0", descending)], &rig.ctx, &rig.out),
            &batch_of(&[int64s(expected)]),
        );
    }
    // So few rows have values that the largest `k` reaches the nulls.
    let values = [f64::NAN, -f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, 1.5];
    let share = 800.0 / rows_for_device(device, 1500, 150_000) as f64;
    let key = floats(many(device).each(1.0 - share, |_, random| values[random.random_range(0..7)]));
    for data_type in [DataType::Float64, DataType::Float32] {
        check_both_directions(&rig, cast_to(&key, &data_type), &KS);
    }
}

fn the_last_value_of_a_type_comes_before_nulls(device: &Device) {
    let rig = Rig::new(device);
    let values = ColumnMaker::of(6000).each(0.97, |row, _| [i64::MIN, i64::MAX, 0, -1][row % 4]);
    for data_type in [DataType::Int64, DataType::UInt64] {
        check_both_directions(&rig, stored(&data_type, values.iter().copied()), &[300]);
    }
}

fn later_keys_break_ties(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), many(device));
    let arrays = [
        columns.below(3, 0.3),
        columns.generated(&dictionary_of(DataType::Int8, DataType::Utf8), 0.2),
        columns.drawn_from(&floats([Some(0.0), Some(-0.0), Some(f64::NAN), Some(2.0), None])),
        columns.repeating(&DataType::Decimal128(38, 0), 50, 0.1),
        columns.generated(&DataType::Int32, 0.0),
    ];
    for descending in [[true, false, true, false], [false, true, false, true]] {
        check_top(&rig, &Input::sliced(&rig, &arrays), &descending, &KS);
    }
}

fn texts_with_a_common_prefix_are_compared_to_their_ends(device: &Device) {
    let rig = Rig::new(device);
    let key = texts(many(device).each(0.1, |row, random| {
        format!("https://example.com/{}{}", random.random_range(0..3000), "\0".repeat(row % 3))
    }));
    check_both_directions(&rig, key.clone(), &KS);
    check_both_directions(&rig, cast_to(&key, &DataType::Utf8View), &[100]);
}

fn an_ordered_dictionary_goes_by_its_order(device: &Device) {
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let batch = levels(&rig, &[Some(1), None, Some(2), Some(0)]);
    let words = |found: Result<DeviceRecordBatch>| cells(found.unwrap().to_host(ctx).unwrap().column(0));
    assert_eq!(
        words(top_k(&batch, 2, &[("level", true)], ctx, out)),
        cells(&texts(["high", "medium"].map(Some)))
    );
    let expected = texts([None, Some("low"), Some("medium"), Some("high")]);
    assert_eq!(words(sort(&batch, &[("level", SortOptions::default())], ctx, out)), cells(&expected));
}

fn every_type_follows_its_keys(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(50));
    let mut arrays = vec![columns.below(4, 0.2), columns.repeating(&DataType::Utf8, 5, 0.2)];
    arrays.extend(data_types().iter().map(|data_type| columns.generated(data_type, 0.3)));
    let whole = Input::sliced(&rig, &arrays);
    for input in [&whole, &whole.slice(0, 0)] {
        check_top(&rig, input, &[true, false], &[0, 9]);
        let (table, options) =
            (Table::of(&input.host), [SortOptions::default().desc(), SortOptions::default().nulls_last()]);
        let found = sort(&input.on_device, &[("c0", options[0]), ("c1", options[1])], &rig.ctx, &rig.out);
        rig.assert_rows(found, &table.pick(sorted(&table, &options)));
    }
}

fn mistakes_are_errors(device: &Device) {
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let (_, batch) = rig.batch(&[DataType::Int64, DataType::new_list(DataType::Int8, true)], 5, 0.2);
    for (names, kind, words) in [
        (&[][..], ErrorKind::InvalidArgument, "at least one key"),
        (&["c9"], ErrorKind::InvalidArgument, "\"c9\""),
        (&["c0", "c1"], ErrorKind::Unsupported, "column \"c1\""),
    ] {
        let by: Vec<_> = names.iter().map(|&name| (name, true)).collect();
        [0, 2].into_iter().for_each(|k| assert_fails(top_k(&batch, k, &by, ctx, out), kind, words));
        let by: Vec<_> = names.iter().map(|&name| (name, SortOptions::default())).collect();
        assert_fails(sort(&batch, &by, ctx, out), kind, words);
    }
}

//! `aggregate` of one batch. keys.rs has the tests of its keys.

use arrow_buffer::i256;
use arrow_schema::IntervalUnit;

use crate::inputs::*;
use crate::keyed_model::Function::*;
use crate::keyed_model::*;
use crate::support::*;

device_tests![
    every_number_has_every_aggregate,
    every_flat_type_has_a_least_and_a_greatest,
    an_ordered_dictionary_has_extremes_in_its_own_order,
    nested_values_are_counted,
    groups_of_any_size_and_order_are_as_in_the_model,
    millions_of_rows_in_few_groups_are_each_counted_once,
    no_keys_give_one_row_and_no_rows_give_no_group,
    exact_sums_carry_between_their_digits,
    a_sum_fails_only_if_its_total_does_not_fit,
    decimal_sums_are_exact_with_128_keys_and_with_129,
    a_mean_never_overflows,
    a_variance_far_from_zero_is_accurate,
    nan_and_negative_zero_follow_the_rules,
    bytes_under_null_keys_make_no_groups,
    only_selected_rows_make_groups,
    arithmetic_errors_count_only_in_selected_rows,
    distinct_values_are_counted_as_keys_are_compared,
    more_aggregates_than_a_kernel_takes_stay_with_their_groups,
    mistakes_are_errors,
];

/// Each function of each column.
pub fn all_of(functions: &[Function], columns: std::ops::Range<usize>) -> Vec<(Function, usize)> {
    columns.flat_map(|column| functions.iter().map(move |&function| (function, column))).collect()
}

/// Numbers of rows and of groups: too few rows for a GPU's cache, enough for it, and so many groups that some have
/// one value or none.
fn sizes(device: &Device) -> [(usize, i64); 3] {
    [(500, 7), (rows_for_device(device, 100, 40_000), 5), (300, 150)]
}

fn every_number_has_every_aggregate(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let sets: [&[_]; 6] = [
        &[Int8, UInt16, Int64, Float16],
        &[UInt8, Int32, UInt64, Float32],
        &[Int16, UInt32, Float64, Boolean],
        &[Decimal32(5, 2), Decimal64(15, -3)],
        &[Decimal128(35, 10)],
        &[Decimal256(72, 4)],
    ];
    for types in sets {
        for (rows, groups) in sizes(device) {
            let mut columns = ColumnMaker::of(rows);
            let mut arrays = vec![columns.below(groups, 0.1)];
            arrays.extend(types.iter().map(|data_type| columns.summable(data_type, 0.3)));
            let functions = [Sum, Mean, Min, Max, Var(0), Std(1)];
            Query::new(1, all_of(&functions, 1..arrays.len())).check(&rig, &Input::sliced(&rig, &arrays));
        }
    }
    for (rows, groups) in sizes(device) {
        let mut columns = ColumnMaker::of(rows);
        let arrays = [
            columns.below(groups, 0.1),
            columns.summable(&Duration(TimeUnit::Second), 0.3),
            columns.summable(&dictionary_of(Int8, Int64), 0.3),
            columns.generated(&Boolean, 0.3),
            Arc::new(BooleanArray::from(vec![true; rows])),
            Arc::new(BooleanArray::from(vec![false; rows])),
        ];
        let measures = [vec![(Sum, 1)], all_of(&[Sum, Mean, Var(2), Count], 2..3), all_of(&[Any, All], 3..6)];
        Query::new(1, measures.concat()).check(&rig, &Input::sliced(&rig, &arrays));
    }
}

fn every_flat_type_has_a_least_and_a_greatest(device: &Device) {
    let (rig, mut types) = (Rig::new(device), flat_types());
    types.retain(|data_type| !matches!(data_type, DataType::Interval(_)));
    for types in types.chunks(12) {
        for (rows, groups) in sizes(device) {
            let mut columns = ColumnMaker::of(rows);
            let mut arrays = vec![columns.below(groups, 0.1)];
            arrays.extend(types.iter().map(|data_type| columns.generated(data_type, 0.3)));
            Query::new(1, all_of(&[Min, Max], 1..arrays.len())).check(&rig, &Input::sliced(&rig, &arrays));
        }
    }
}

/// A column `level`, whose order is low, medium, high.
pub fn levels(rig: &Rig, keys: &[Option<i8>]) -> DeviceRecordBatch {
    let array =
        DictionaryArray::new(Int8Array::from(keys.to_vec()), texts(["low", "medium", "high"].map(Some)));
    let field = Field::new("level", array.data_type().clone(), true).with_dict_is_ordered(true);
    rig.upload_batch(&RecordBatch::try_new(Schema::new(vec![field]).into(), vec![Arc::new(array)]).unwrap())
}

/// The cells of a result that has one row.
#[track_caller]
pub fn only_row(rig: &Rig, found: Result<DeviceRecordBatch>) -> Vec<Cell> {
    let [row] = rows_of(&found.unwrap().to_host(&rig.ctx).unwrap()).try_into().unwrap();
    row
}

fn an_ordered_dictionary_has_extremes_in_its_own_order(device: &Device) {
    let rig = Rig::new(device);
    let extremes = [("least", col("level").min()), ("greatest", col("level").max())];
    let found = aggregate(&levels(&rig, &[Some(2), None, Some(1)]), &extremes, &[], None, &rig.ctx, &rig.out);
    assert_eq!(only_row(&rig, found), cells(&texts(["medium", "high"].map(Some))));
}

fn nested_values_are_counted(device: &Device) {
    use DataType::*;
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(300));
    let pair = Struct(vec![Field::new("item", Int8, true)].into());
    let types = [
        Null,
        Utf8,
        Interval(IntervalUnit::DayTime),
        DataType::new_list(Int8, true),
        pair,
        dictionary_of(Int8, Utf8),
    ];
    let mut arrays = vec![columns.below(9, 0.1)];
    arrays.extend(types.iter().map(|data_type| columns.generated(data_type, 0.4)));
    Query::new(1, all_of(&[Count], 0..7)).check(&rig, &Input::sliced(&rig, &arrays));
}

/// Gives the group of a row.
type Spread = fn(usize, &mut SmallRng) -> usize;

const SPREADS: [Spread; 7] = [
    |_, _| 5,
    |_, random| random.random_range(0..4),
    |_, random| random.random_range(0..1000),
    |_, random| random.random_range(0..5000),
    |row, _| row / 300,
    |row, random| if random.random_bool(0.99) { 3 } else { row },
    |row, _| row,
];

fn groups_of_any_size_and_order_are_as_in_the_model(device: &Device) {
    // On a GPU, each block has more rows than its cache samples, and the cache has room for about 200 of these states.
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(rows_for_device(device, 2000, 300_000)));
    let values = [
        columns.summable(&DataType::Decimal128(38, 2), 0.1),
        columns.summable(&DataType::Float64, 0.0),
        columns.repeating(&DataType::Utf8, 1000, 0.1),
    ];
    let query = Query::new(1, [(Rows, 0), (Mean, 1), (Max, 1), (Sum, 2), (Min, 2), (Var(1), 2), (Min, 3)]);
    for (index, spread) in SPREADS.into_iter().enumerate() {
        let groups = columns.each(0.01, spread).into_iter();
        let key = match index % 2 {
            0 => int64s(groups.map(|group| group.map(scattered))),
            _ => texts(groups.map(|group| group.map(|group| format!("group {group}")))),
        };
        query.check(&rig, &Input::sliced(&rig, &[&[key], &values[..]].concat()));
    }
}

fn millions_of_rows_in_few_groups_are_each_counted_once(device: &Device) {
    // A GPU's blocks sample their rows in three rounds, which can find more keys than their caches hold.
    let (rig, rows) = (Rig::new(device), rows_for_device(device, 10_000, 3_400_000));
    let (query, numbers) =
        (Query::new(1, [(Rows, 1), (Sum, 1)]), Int64Array::from_iter_values(0..rows as i64));
    for spread in &SPREADS[2..6] {
        let (mut random, mut totals) = (SmallRng::seed_from_u64(1), vec![(0, 0); rows]);
        let key = |row| {
            let group = spread(row, &mut random);
            totals[group] = (totals[group].0 + 1, totals[group].1 + row as i64);
            scattered(group)
        };
        let input = Input::new(
            &rig,
            &[Arc::new(Int64Array::from_iter_values((0..rows).map(key))), Arc::new(numbers.clone())],
        );
        let groups: Vec<_> = totals.into_iter().enumerate().filter(|(_, (count, _))| *count > 0).collect();
        let expected = batch_of(&[
            int64s(groups.iter().map(|&(group, _)| scattered(group))),
            int64s(groups.iter().map(|&(_, (count, _))| count)),
            int64s(groups.iter().map(|&(_, (_, sum))| sum)),
        ]);
        let found = query.run(&input, &rig.ctx, &rig.out).unwrap().to_host(&rig.ctx).unwrap();
        assert!(rows_of(&found) == rows_of(&expected), "{} groups, for {}", found.num_rows(), groups.len());
    }
}

fn no_keys_give_one_row_and_no_rows_give_no_group(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let measures =
        [(Rows, 0), (Sum, 0), (Count, 1), (Max, 1), (Mean, 2), (Std(0), 2), (Min, 3), (Any, 4), (All, 4)];
    for nulls in [0.0, 1.0] {
        let mut columns = ColumnMaker::of(20_000);
        let arrays = [
            columns.below(9, nulls),
            columns.generated(&Utf8, nulls),
            columns.summable(&Float32, nulls),
            columns.summable(&Decimal128(38, 0), nulls),
            columns.generated(&Boolean, nulls),
        ];
        let whole = Input::new(&rig, &arrays);
        for rows in [0, 1, 33, rows_for_device(device, 1000, 19_990)] {
            Query::new(0, measures).check(&rig, &whole.slice(5, rows));
        }
        Query::new(1, measures).check(&rig, &whole.slice(5, 0));
    }
    let only_rows = RecordBatchOptions::new().with_row_count(Some(20_000));
    let no_columns = RecordBatch::try_new_with_options(Schema::empty().into(), vec![], &only_rows).unwrap();
    let found =
        aggregate(&rig.upload_batch(&no_columns), &[("rows", count_rows())], &[], None, &rig.ctx, &rig.out);
    assert_eq!(only_row(&rig, found), cells(&int64s([20_000])));
}

fn exact_sums_carry_between_their_digits(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for rows in [1000, rows_for_device(device, 2000, 40_000)] {
        // Values at the edges of 32-bit digits. Each large one is cancelled by its opposite, half of the rows later.
        let edge_values = |data_type: &DataType, most_bits: u8| {
            let half = ColumnMaker::of(rows / 2).each(0.1, |_, random| {
                let bits =
                    (32 * random.random_range(0..8) + [0, 31][random.random_range(0..2)]).min(most_bits);
                ((i256::ONE << bits) + i256::from(random.random_range(-1..2)))
                    * i256::from([1, -1][random.random_range(0..2)])
            });
            let opposite = |value: &Option<i256>| value.map(|value| i256::from(i32::MAX) - value);
            stored(data_type, half.iter().copied().chain(half.iter().map(opposite)))
        };
        let unsigned =
            (0..rows as i64).map(|row| Some(if row < 5 { i64::MIN + row } else { (1 << 32) - row % 3 }));
        let arrays = [
            int64s((0..rows as i64).map(|row| row % 5)),
            edge_values(&Int64, 62),
            edge_values(&Decimal128(38, 0), 126),
            edge_values(&Decimal256(76, 0), 252),
            stored(&UInt64, unsigned),
            stored(&UInt32, vec![Some(-1_i64); rows]),
            stored(&Int32, vec![Some(i32::MIN); rows]),
        ];
        Query::new(1, all_of(&[Sum], 1..7)).check(&rig, &Input::new(&rig, &arrays));
    }
}

fn a_sum_fails_only_if_its_total_does_not_fit(device: &Device) {
    use DataType::*;
    let (rig, query) = (Rig::new(device), Query::new(1, [(Rows, 1), (Sum, 1)]));
    let nines = |digits| i256::from(10).wrapping_pow(digits) - i256::ONE;
    let limits = [
        (Int64, i64::MIN.into(), i64::MAX.into()),
        (UInt64, i256::ZERO, i256::from_i128(u64::MAX.into())),
        (Decimal32(9, 0), -nines(9), nines(9)),
        (Decimal64(18, 0), -nines(18), nines(18)),
        (Decimal128(38, 0), -nines(38), nines(38)),
        (Decimal256(76, 0), -nines(76), nines(76)),
    ];
    for (data_type, least, greatest) in limits {
        // The last row is a group of its own.
        let input = |values: &[i256]| {
            let keys = int64s((0..=values.len()).map(|row| i64::from(row == values.len())));
            Input::new(
                &rig,
                &[keys, stored(&data_type, values.iter().chain([&i256::ONE]).map(|&value| Some(value)))],
            )
        };
        let (mut fitting, mut too_large) =
            (vec![vec![greatest - i256::ONE, i256::ONE]], vec![vec![greatest, i256::ONE]]);
        // These pass the end of 256 bits, too.
        too_large.push(vec![greatest; 12]);
        if least != i256::ZERO {
            fitting.extend([
                vec![least + i256::ONE, i256::MINUS_ONE],
                [vec![greatest; 13], vec![-greatest; 12]].concat(),
            ]);
            too_large.extend([vec![least, i256::MINUS_ONE], vec![least; 12]]);
        }
        fitting.iter().for_each(|values| query.check(&rig, &input(values)));
        for values in too_large {
            let words = format!("column \"Sum of c1\": overflow: the sum does not fit {data_type}");
            assert_fails(query.run(&input(&values), &rig.ctx, &rig.out), ErrorKind::Arithmetic, &words);
        }
    }
}

fn decimal_sums_are_exact_with_128_keys_and_with_129(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(rows_for_device(device, 3000, 60_000)));
    for keys in [128, 129] {
        let arrays = [columns.below(keys, 0.0), columns.summable(&DataType::Decimal128(38, 0), 0.0)];
        Query::new(1, [(Rows, 1), (Sum, 1)]).check(&rig, &Input::new(&rig, &arrays));
    }
}

/// Keys, and then values whose sums would overflow.
pub fn huge_values(rows: usize) -> [ArrayRef; 6] {
    use DataType::*;
    let (mut columns, nines) =
        (ColumnMaker::of(rows), |digits| i256::from(10).wrapping_pow(digits) - i256::ONE);
    [
        columns.below(3, 0.0),
        int64s(vec![i64::MAX; rows]),
        stored(&UInt64, vec![Some(-1); rows]),
        stored(&Decimal128(38, 5), vec![Some(-nines(38)); rows]),
        stored(&Decimal256(76, 0), vec![Some(nines(76)); rows]),
        columns.drawn_from(&floats([1.7e308, 1.6e308, -1e307, 2e270, 1e269, 3.0])),
    ]
}

fn a_mean_never_overflows(device: &Device) {
    let (rig, query) = (Rig::new(device), Query::new(1, all_of(&[Mean], 1..6)));
    for rows in [100, rows_for_device(device, 200, 20_000)] {
        query.check(&rig, &Input::new(&rig, &huge_values(rows)));
    }
    let mut two = huge_values(2);
    two[0] = int64s([0, 0]);
    let means = only_row(&rig, query.run(&Input::new(&rig, &two), &rig.ctx, &rig.out));
    assert_eq!(means[1].float(), Some(9.223372036854776e18));
}

/// Every aggregate of floats in `c1`, by `c0`.
pub fn of_floats() -> Query {
    Query::new(1, all_of(&[Count, Sum, Mean, Min, Max, Var(0), Std(1)], 1..2))
}

fn a_variance_far_from_zero_is_accurate(device: &Device) {
    let rig = Rig::new(device);
    for (rows, groups) in sizes(device) {
        let mut columns = ColumnMaker::of(rows);
        let values = floats(columns.each(0.1, |_, random| 1e9 + random.random_range(0.0..1.0)));
        of_floats().check(&rig, &Input::new(&rig, &[columns.below(groups, 0.0), values]));
    }
    let constant = Input::new(&rig, &[int64s([0; 4]), floats([Some(0.1), Some(0.1), None, Some(0.1)])]);
    let found = only_row(&rig, of_floats().run(&constant, &rig.ctx, &rig.out));
    assert_eq!(found[6..], cells(&floats([0.0, 0.0])));
}

/// A group for each pair of special floats.
pub fn special_floats(repeats: usize) -> [ArrayRef; 2] {
    let numbers = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, -2.5];
    let values: Vec<_> = numbers.map(Some).into_iter().chain([None]).collect();
    let rows = (0..128).cycle().take(128 * repeats);
    let value = |row: usize| values[if row < 64 { row / 8 } else { row % 8 }];
    [int64s(rows.clone().map(|row| row as i64 % 64)), floats(rows.map(value))]
}

fn nan_and_negative_zero_follow_the_rules(device: &Device) {
    let rig = Rig::new(device);
    for repeats in [1, rows_for_device(device, 2, 150)] {
        of_floats().check(&rig, &Input::new(&rig, &special_floats(repeats)));
    }
}

fn bytes_under_null_keys_make_no_groups(device: &Device) {
    let rig = Rig::new(device);
    let keys = [stored(&DataType::UInt8, [Some(1); 70]), stored(&DataType::Date32, [None::<i32>; 70])];
    let found = Query::new(2, [(Rows, 0)]).run(&Input::new(&rig, &keys), &rig.ctx, &rig.out);
    assert_eq!(only_row(&rig, found), cells(&int64s([Some(1), None, Some(70)])));
}

fn only_selected_rows_make_groups(device: &Device) {
    let rig = Rig::new(device);
    // The last has dense keys, too many for a GPU's first table. Those of the other rows are far outside their range.
    let lengths_and_null_shares = [
        (500, 200, 0.5),
        (500, 9, 0.0),
        (rows_for_device(device, 900, 40_000), 50, 0.02),
        (rows_for_device(device, 900, 400_000), 400_000, 0.9),
    ];
    for (rows, groups, share) in lengths_and_null_shares {
        let mut columns = ColumnMaker::of(rows);
        let selected = columns.each(0.1, |_, random| random.random_bool(share));
        let keys = columns.each(0.01, |row, random| match selected[row] {
            Some(true) => random.random_range(0..groups),
            _ => [scattered(row), 1][row % 2],
        });
        let arrays =
            [int64s(keys), columns.summable(&DataType::Int32, 0.1), Arc::new(BooleanArray::from(selected))];
        for keys in [0, 1] {
            Query::new(keys, [(Rows, 1), (Sum, 1)]).filtered_by(2).check(&rig, &Input::sliced(&rig, &arrays));
        }
    }
}

fn arithmetic_errors_count_only_in_selected_rows(device: &Device) {
    let rig = Rig::new(device);
    for rows in [100, rows_for_device(device, 200, 20_000) as i64] {
        // The divisor is zero in rows 50, 70, 90 and so on.
        let divisor = |row: i64| if row >= 50 && row % 20 == 10 { 0 } else { 1 + row % 3 };
        let input = Input::new(
            &rig,
            &[int64s(vec![1; rows as usize]), int64s(0..rows), int64s((0..rows).map(divisor))],
        );
        let run = |predicate: Expr| {
            let aggregates = [("rows", count_rows()), ("ratio", (col("c1") / col("c2")).sum())];
            aggregate(&input.on_device, &aggregates, &["c0"], Some(&predicate), &rig.ctx, &rig.out)
        };
        let kept = (0..rows).filter(|&row| divisor(row) > 0);
        let expected = [1, kept.clone().count() as i64, kept.map(|row| row / divisor(row)).sum()];
        assert_eq!(only_row(&rig, run(col("c2").gt(lit(0_i64)))), cells(&int64s(expected)));
        let failed = run(col("c1").gt(lit(60_i64)));
        assert_fails(failed, ErrorKind::Arithmetic, "column \"ratio\": division by zero in row 70");
        let failed = run((col("c1") / col("c2")).lt(lit(0_i64)));
        assert_fails(failed, ErrorKind::Arithmetic, "division by zero in row 50");
    }
}

fn distinct_values_are_counted_as_keys_are_compared(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(600));
    let arrays = [
        columns.below(60, 0.1),
        columns.drawn_from(&floats([
            Some(0.0),
            Some(-0.0),
            Some(f64::NAN),
            Some(-f64::NAN),
            Some(1.0),
            None,
        ])),
        columns.generated(&dictionary_of(DataType::Int8, DataType::Utf8), 0.4),
        columns.generated(&DataType::Boolean, 0.1),
    ];
    let input = Input::sliced(&rig, &arrays);
    for input in [&input, &input.slice(0, 0)] {
        Query::new(1, [(Distinct, 1), (Rows, 1), (Distinct, 2)]).filtered_by(3).check(&rig, input);
        Query::new(0, [(Distinct, 0)]).check(&rig, input);
    }
}

fn more_aggregates_than_a_kernel_takes_stay_with_their_groups(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(rows_for_device(device, 600, 20_000)));
    let mut arrays = vec![columns.repeating(&DataType::Utf8, rows_for_device(device, 100, 3000), 0.1)];
    arrays.extend((0..13).map(|_| columns.summable(&DataType::Int32, 0.0)));
    // A kernel takes 24 aggregates.
    for keys in [0, 1] {
        Query::new(keys, all_of(&[Sum, Min, Max, Mean], 1..14)).check(&rig, &Input::sliced(&rig, &arrays));
    }
}

fn mistakes_are_errors(device: &Device) {
    use ErrorKind::{InvalidArgument, Unsupported};
    let rig = Rig::new(device);
    let types = [DataType::Int64, DataType::Utf8, DataType::new_list(DataType::Int8, true), DataType::Date32];
    let (_, batch) = rig.batch(&types, 5, 0.2);
    let run = |aggregates: &[(&str, Aggregate)], by: &[&str], predicate: Option<Expr>| {
        aggregate(&batch, aggregates, by, predicate.as_ref(), &rig.ctx, &rig.out)
    };
    assert_fails(run(&[], &[], None), InvalidArgument, "at least one key or aggregate");
    assert_fails(run(&[], &["c0", "c0"], None), InvalidArgument, "two columns are named \"c0\"");
    assert_fails(
        run(&[("c0", count_rows())], &["c0"], None),
        InvalidArgument,
        "two columns are named \"c0\"",
    );
    assert_fails(run(&[], &["c9"], None), InvalidArgument, "\"c9\"");
    assert_fails(run(&[], &["c2"], None), Unsupported, "column \"c2\"");
    assert_fails(
        run(&[], &["c0"], Some(col("c0"))),
        InvalidArgument,
        "the filter: it must be Boolean, not Int64",
    );
    for (own, kind, words) in [
        (col("c9").sum(), InvalidArgument, "\"c9\""),
        (col("c1").sum(), Unsupported, "column \"result\": Utf8 cannot be summed"),
        (col("c3").mean(), Unsupported, "Date32 cannot have a mean"),
        (col("c1").var(0), Unsupported, "Utf8 cannot have a variance"),
        (col("c0").any(), Unsupported, "Int64 cannot be used as a condition"),
        (col("c2").max(), Unsupported, "cannot have a minimum or a maximum"),
        (col("c2").count_distinct(), Unsupported, "column \"result\""),
    ] {
        assert_fails(run(&[("result", own)], &["c0"], None), kind, words);
    }
}

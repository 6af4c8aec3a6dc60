//! `join` and `JoinTable`. keys.rs has more tests of their keys.

use std::thread;

use arrow_schema::UnionMode;

use crate::inputs::*;
use crate::keyed_model::*;
use crate::support::*;

device_tests![
    every_join_is_as_in_the_model_with_either_side_smaller,
    sides_that_match_wholly_or_not_at_all_are_as_in_the_model,
    a_common_key_pairs_all_of_its_rows,
    large_sides_with_repeated_keys_are_as_in_the_model,
    several_keys_all_have_to_match,
    a_float_key_keeps_the_bits_of_its_own_side,
    integers_of_different_types_match_by_value,
    layouts_of_text_match_by_value,
    dictionaries_match_by_value,
    every_type_is_a_payload,
    a_payload_that_cannot_be_null_is_refused_only_without_a_match,
    keys_may_have_other_names_and_places,
    a_side_whose_rows_each_appear_once_is_shared,
    a_table_serves_many_threads,
    a_result_of_too_many_rows_is_refused_with_its_size,
    equal_keys_that_match_nothing_give_no_rows,
    a_million_nulls_match_nothing,
    mistakes_are_errors,
];

/// The keys, and then a number for each row.
fn side(rig: &Rig, keys: &[ArrayRef]) -> Input {
    Input::new(rig, &[keys, &[row_numbers(keys[0].len())]].concat())
}

/// Checks the joins with each of the two inputs on the left.
#[track_caller]
fn check_both_ways(rig: &Rig, [a, b]: [&Input; 2], keys: usize, types: &[JoinType]) {
    Sides { left: a, right: b, keys }.check(rig, types);
    Sides { left: b, right: a, keys }.check(rig, types);
}

fn every_join_is_as_in_the_model_with_either_side_smaller(device: &Device) {
    let rig = Rig::new(device);
    let keys = |rows: usize, is_unique, nulls| {
        let key = |row: usize, random: &mut SmallRng| {
            if is_unique { row * 2 } else { random.random_range(0..rows) }
        };
        let keys = ColumnMaker::of(rows + 3).each(nulls, |row, random| scattered(key(row, random)));
        side(&rig, &[int64s(keys)]).slice(3, rows)
    };
    for (small, large, nulls) in [
        (1, 1, 0.0),
        (31, 33, 0.2),
        (64, 257, 0.0),
        (rows_for_device(device, 200, 2049), rows_for_device(device, 300, 8193), 0.1),
    ] {
        for [is_small_unique, is_large_unique] in [[true, true], [true, false], [false, true], [false, false]]
        {
            let sides = [&keys(small, is_small_unique, nulls), &keys(large, is_large_unique, nulls)];
            check_both_ways(&rig, sides, 1, &JOIN_TYPES);
        }
    }
}

fn sides_that_match_wholly_or_not_at_all_are_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    // With the last two, a join has as many rows as a side does, although that side's do not each appear once.
    let all = [
        int64s(0..0),
        int64s([None; 3]),
        int64s(0..4),
        int64s([3, 2, 1, 0, 0]),
        int64s(50..90),
        int64s([1, 1]),
        int64s([9, 1, 9, 1]),
    ];
    let all = all.map(|keys| side(&rig, &[keys]));
    for (left, right) in all.iter().flat_map(|left| all.iter().map(move |right| (left, right))) {
        let (sides, table) = (
            Sides { left, right, keys: 1 },
            JoinTable::new(&right.on_device, &["c0"], &rig.ctx, &rig.out).unwrap(),
        );
        sides.check(&rig, &JOIN_TYPES);
        for how in JOIN_TYPES {
            sides.assert_result(table.join(&left.on_device, how, &rig.ctx, &rig.out), how, &rig.ctx);
        }
    }
}

fn a_common_key_pairs_all_of_its_rows(device: &Device) {
    let rig = Rig::new(device);
    // On a GPU, one probe row has several tiles of pairs, and many rows in a row have none.
    let rows = rows_for_device(device, 300, 17_000);
    let common = ColumnMaker::of(rows)
        .each(0.001, |row, random| if random.random_bool(0.99) { -1 } else { row as i64 });
    let rare = (0..rows as i64 + 9).map(|row| if [0, rows as i64 / 2].contains(&row) { -1 } else { row });
    check_both_ways(&rig, [&side(&rig, &[int64s(common)]), &side(&rig, &[int64s(rare)])], 1, &JOIN_TYPES);
    // The pairs end at the edge of a tile, and just after it.
    for (a, b) in [(32, 64), (3, 683)] {
        let sides =
            [a, b].map(|rows| side(&rig, &[int64s((0..=rows).map(|row| if row < rows { 0 } else { rows }))]));
        check_both_ways(&rig, sides.each_ref(), 1, &[JoinType::Inner, JoinType::Right]);
    }
}

fn large_sides_with_repeated_keys_are_as_in_the_model(device: &Device) {
    // On a GPU the smaller side outgrows the first table, and is indexed directly. The larger has keys beyond both its ends.
    let (rig, rows) = (Rig::new(device), rows_for_device(device, 1000, 330_000));
    let small = ColumnMaker::of(rows).each(0.01, |row, _| (row - row / 10) as i64);
    let large =
        ColumnMaker::of(rows + 1).each(0.01, |_, random| random.random_range(-500..rows as i64 + 500));
    let (left, right) = (&side(&rig, &[int64s(small)]), &side(&rig, &[int64s(large)]));
    Sides { left, right, keys: 1 }.check(&rig, &[JoinType::Full, JoinType::Anti]);
}

fn several_keys_all_have_to_match(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for types in [vec![Int32, Int32], vec![Utf8, Utf8], vec![Int8; 17]] {
        let [a, b] = [60, 90].map(|rows| {
            let mut columns = ColumnMaker::of(rows);
            let key = |(index, data_type)| match index {
                0 | 1 | 16 => cast_to(&columns.below(4, 0.1), data_type),
                _ => cast_to(&columns.below(1, 0.01), data_type),
            };
            side(&rig, &types.iter().enumerate().map(key).collect::<Vec<_>>())
        });
        check_both_ways(&rig, [&a, &b], types.len(), &JOIN_TYPES);
    }
}

fn a_float_key_keeps_the_bits_of_its_own_side(device: &Device) {
    let rig = Rig::new(device);
    let a = side(&rig, &[floats([Some(0.0), Some(f64::NAN), Some(1.0), None])]);
    let b = side(&rig, &[floats([Some(-f64::NAN), None, Some(-0.0), Some(2.0), Some(0.0)])]);
    check_both_ways(&rig, [&a, &b], 1, &JOIN_TYPES);
}

/// A full join needs the same types on both sides.
const ALL_BUT_FULL: [JoinType; 5] =
    [JoinType::Inner, JoinType::Left, JoinType::Right, JoinType::Semi, JoinType::Anti];

fn integers_of_different_types_match_by_value(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    // Some of these have the same bits as others, once they are cut to a narrower type.
    let values = [0, 1, -1, 127, -128, 255, 257, (1 << 32) + 1, i64::MIN, i64::MAX];
    let keys = |data_type: &DataType, rows| {
        side(
            &rig,
            &[ColumnMaker::of(rows)
                .drawn_from(&stored(data_type, values.map(Some).into_iter().chain([None])))],
        )
    };
    for (small, large) in [(Int8, Int64), (Int64, UInt8), (UInt64, Int64)] {
        check_both_ways(&rig, [&keys(&small, 30), &keys(&large, 40)], 1, &ALL_BUT_FULL);
    }
    let encoded = side(&rig, &[cast_to(&int64s(values), &dictionary_of(Int16, Int64))]);
    for other in [keys(&Int8, 8), keys(&Int8, 40)] {
        check_both_ways(&rig, [&encoded, &other], 1, &ALL_BUT_FULL);
    }
}

fn layouts_of_text_match_by_value(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let pool = Generator::new(1).array(&Utf8, 30);
    let keys = |pool: &dyn Array, data_type: &DataType, rows| {
        side(&rig, &[cast_to(&ColumnMaker::of(rows).drawn_from(pool), data_type)])
    };
    for (small, large) in [(Utf8, Utf8View), (Utf8View, LargeUtf8), (dictionary_of(Int8, Utf8), Utf8)] {
        check_both_ways(&rig, [&keys(&pool, &small, 40), &keys(&pool, &large, 70)], 1, &ALL_BUT_FULL);
    }
    let fixed = Generator::new(1).array(&FixedSizeBinary(5), 30);
    check_both_ways(
        &rig,
        [&keys(&fixed, &FixedSizeBinary(5), 40), &keys(&fixed, &Binary, 70)],
        1,
        &ALL_BUT_FULL,
    );
}

fn dictionaries_match_by_value(device: &Device) {
    let rig = Rig::new(device);
    let encoded = |keys: Vec<Option<i8>>, values: &[Option<&str>]| {
        side(&rig, &[Arc::new(DictionaryArray::new(Int8Array::from(keys), texts(values.iter().copied())))])
    };
    let [left, right] =
        [["p", "q"], ["q", "z"]].map(|values| encoded(vec![Some(0), Some(1)], &values.map(Some)));
    let found = join(&left.on_device, &right.on_device, &["c0"], JoinType::Left, &rig.ctx, &rig.out).unwrap();
    let expected = batch_of(&[texts([Some("p"), Some("q")]), int64s([0, 1]), int64s([None, Some(0)])]);
    assert_eq!(rows_of(&found.to_host(&rig.ctx).unwrap()), rows_of(&expected));

    // A GPU looks up each value once if there are fewer values than rows, and otherwise each row.
    let drawn = |rows, values: &[Option<&str>]| {
        encoded(ColumnMaker::of(rows).each(0.1, |_, random| random.random_range(0..6)), values)
    };
    let (a, b) = (
        [Some("p"), None, Some("q"), Some("r"), Some("q"), Some("")],
        [Some("q"), Some("z"), None, Some(""), Some("p"), Some("p")],
    );
    for (small, large) in [(4, 5), (5, 100), (30, 100)] {
        check_both_ways(&rig, [&drawn(small, &a), &drawn(large + 3, &b).slice(3, large)], 1, &JOIN_TYPES);
    }
    let nulls = Input::new(&rig, &[new_null_array(left.host.column(0).data_type(), 9), row_numbers(9)]);
    check_both_ways(&rig, [&left, &nulls], 1, &JOIN_TYPES);
}

fn every_type_is_a_payload(device: &Device) {
    let rig = Rig::new(device);
    let [a, b] = [15, 24].map(|rows| {
        let mut columns = ColumnMaker::of(rows);
        let mut arrays = vec![columns.below(16, 0.1)];
        arrays.extend(data_types().iter().map(|data_type| columns.generated(data_type, 0.3)));
        Input::sliced(&rig, &arrays)
    });
    check_both_ways(&rig, [&a, &b], 1, &[JoinType::Inner, JoinType::Full, JoinType::Anti]);
    // With no rows to take from, every row is null.
    Sides { left: &a, right: &b.slice(0, 0), keys: 1 }.check(&rig, &[JoinType::Left]);
}

fn a_payload_that_cannot_be_null_is_refused_only_without_a_match(device: &Device) {
    let rig = Rig::new(device);
    // A union's nulls are those of its children.
    let child = Arc::new(Field::new("strict", DataType::Int8, false));
    let union = DataType::Union([(3, child)].into_iter().collect(), UnionMode::Dense);
    let right = &Input::new(&rig, &[int64s([1, 2]), ColumnMaker::of(2).generated(&union, 0.0)]);
    Sides { left: &side(&rig, &[int64s([2, 2, 1])]), right, keys: 1 }.check(&rig, &JOIN_TYPES);
    let found = join(
        &side(&rig, &[int64s([2, 5, 1])]).on_device,
        &right.on_device,
        &["c0"],
        JoinType::Left,
        &rig.ctx,
        &rig.out,
    );
    assert_fails(found, ErrorKind::InvalidArgument, "null");
}

/// A batch of columns that cannot be null.
fn named(rig: &Rig, columns: &[(&str, &[i64])]) -> DeviceRecordBatch {
    let columns = columns.iter().map(|&(name, values)| (name, int64s(values.iter().copied()), false));
    rig.upload_batch(&RecordBatch::try_from_iter_with_nullable(columns).unwrap())
}

fn keys_may_have_other_names_and_places(device: &Device) {
    let rig = Rig::new(device);
    let left = named(&rig, &[("size", &[10, 20]), ("owner", &[1, 2]), ("id", &[7, 8])]);
    let right = named(&rig, &[("size", &[30, 40, 50]), ("id", &[2, 3, 2])]);
    // A question mark follows a column that may be null, and a zero stands for a null.
    let cases: [(_, _, &[[i64; 4]]); 4] = [
        (JoinType::Inner, "size owner id size2", &[[20, 2, 8, 30], [20, 2, 8, 50]]),
        (JoinType::Left, "size owner id size2?", &[[10, 1, 7, 0], [20, 2, 8, 30], [20, 2, 8, 50]]),
        (JoinType::Right, "size? id? size2 id2", &[[0, 0, 40, 3], [20, 8, 30, 2], [20, 8, 50, 2]]),
        (
            JoinType::Full,
            "size? owner? id? size2?",
            &[[0, 3, 0, 40], [10, 1, 7, 0], [20, 2, 8, 30], [20, 2, 8, 50]],
        ),
    ];
    for (how, names, rows) in cases {
        let options = JoinOptions::new(how).left_on(&["owner"]).suffix("2");
        let found =
            join(&left, &right, &["id"], options, &rig.ctx, &rig.out).unwrap().to_host(&rig.ctx).unwrap();
        let fields = found.schema_ref().fields().iter();
        let fields =
            fields.map(|field| format!("{}{}", field.name(), if field.is_nullable() { "?" } else { "" }));
        assert_eq!(fields.collect::<Vec<_>>().join(" "), names);
        let expected: Vec<_> =
            rows.iter().map(|row| cells(&int64s(row.map(|value| (value > 0).then_some(value))))).collect();
        assert_eq!(rows_of(&found), expected);
    }
}

fn a_side_whose_rows_each_appear_once_is_shared(device: &Device) {
    let rig = Rig::new(device);
    let (left, right) = (side(&rig, &[ColumnMaker::of(100).below(10, 0.0)]), side(&rig, &[int64s(0..10)]));
    for (right, how) in [(&right, JoinType::Inner), (&right.slice(0, 5), JoinType::Left)] {
        let found = join(&left.on_device, &right.on_device, &["c0"], how, &rig.ctx, &rig.out).unwrap();
        for (found, own) in found.columns().iter().zip(left.on_device.columns()) {
            assert_eq!(found.buffers()[0].address(), own.buffers()[0].address());
        }
        Sides { left: &left, right, keys: 1 }.assert_result(Ok(found), how, &rig.ctx);
    }
}

fn a_table_serves_many_threads(device: &Device) {
    let rig = Rig::new(device);
    let pool = Generator::new(1).array(&DataType::Utf8, 200);
    let right = &side(&rig, &[ColumnMaker::of(150).drawn_from(&pool)]);
    let table = &JoinTable::new(&right.on_device, &["c0"], &rig.ctx, &rig.out).unwrap();
    assert_eq!((table.device(), table.batch().num_rows()), (device, 150));
    thread::scope(|scope| {
        for rows in [0, 1, 50, 100, 200, 300] {
            let pool = &pool;
            scope.spawn(move || {
                let own = Rig::new(device);
                let left = &side(&own, &[ColumnMaker::of(rows).drawn_from(pool)]);
                for how in JOIN_TYPES {
                    Sides { left, right, keys: 1 }.assert_result(
                        table.join(&left.on_device, how, &own.ctx, &own.out),
                        how,
                        &own.ctx,
                    );
                }
            });
        }
    });
}

fn a_result_of_too_many_rows_is_refused_with_its_size(device: &Device) {
    let rig = Rig::new(device);
    let zeros = rig.upload_batch(&batch_of(&[Arc::new(Int64Array::from(vec![0; 65_536]))]));
    let found = join(&zeros, &zeros, &["c0"], JoinType::Inner, &rig.ctx, &rig.out);
    assert_fails(found, ErrorKind::Unsupported, "4,294,967,296 rows");
}

fn equal_keys_that_match_nothing_give_no_rows(device: &Device) {
    let rig = Rig::new(device);
    let equal = rig.upload_batch(&batch_of(&[Arc::new(Int64Array::from(vec![
        0;
        rows_for_device(
            device, 200_000, 5_000_000
        )
    ]))]));
    let (table, others) =
        (JoinTable::new(&equal, &["c0"], &rig.ctx, &rig.out).unwrap(), batch_of(&[int64s(1..=1000)]));
    rig.assert_same(
        table.join(&rig.upload_batch(&others), JoinType::Inner, &rig.ctx, &rig.out),
        &others.slice(0, 0),
    );
}

fn a_million_nulls_match_nothing(device: &Device) {
    let rig = Rig::new(device);
    let keys: Int64Array = (0..=1_000_000).map(|row| (row == 654_321).then_some(1)).collect();
    let batch = rig.upload_batch(&batch_of(&[Arc::new(keys)]));
    rig.assert_same(
        join(&batch, &batch, &["c0"], JoinType::Semi, &rig.ctx, &rig.out),
        &batch_of(&[int64s([1])]),
    );
}

fn mistakes_are_errors(device: &Device) {
    use DataType::*;
    use ErrorKind::{InvalidArgument, Unsupported};
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let (_, batch) = rig.batch(&[Int64, DataType::new_list(Int8, true), Int8], 5, 0.2);
    let run = |on: &[&str], options: JoinOptions| join(&batch, &batch, on, options, ctx, out);
    let inner = || JoinOptions::new(JoinType::Inner);
    assert_fails(run(&[], inner()), InvalidArgument, "at least one key");
    assert_fails(run(&["c9"], inner()), InvalidArgument, "the right side");
    assert_fails(run(&["c0"], inner().left_on(&["c9"])), InvalidArgument, "the left side");
    assert_fails(
        run(&["c0"], inner().left_on(&["c0", "c2"])),
        InvalidArgument,
        "has 2 keys, and the right side 1",
    );
    assert_fails(run(&["c1"], inner()), Unsupported, "column \"c1\"");
    assert_fails(run(&["c0"], inner().suffix("")), InvalidArgument, "choose another suffix");
    assert_fails(
        run(&["c0"], JoinOptions::new(JoinType::Full).left_on(&["c2"])),
        InvalidArgument,
        "a full join",
    );
    assert_fails(JoinTable::new(&batch, &["c1"], ctx, out), Unsupported, "column \"c1\"");

    let time = |unit, zone: Option<&str>| Timestamp(unit, zone.map(Into::into));
    for types in [
        [Int64, Float64],
        [Float32, Float64],
        [Utf8, Binary],
        [Int32, Date32],
        [Decimal128(10, 2), Decimal128(10, 3)],
        [time(TimeUnit::Second, None), time(TimeUnit::Second, Some("UTC"))],
        [time(TimeUnit::Second, None), time(TimeUnit::Millisecond, None)],
    ] {
        let (_, batch) = rig.batch(&types, 5, 0.2);
        let words = format!("the left key \"c0\" is {}, and the right key \"c1\" is {}", types[0], types[1]);
        assert_fails(
            join(&batch, &batch, &["c1"], inner().left_on(&["c0"]), ctx, out),
            InvalidArgument,
            &words,
        );
    }
}

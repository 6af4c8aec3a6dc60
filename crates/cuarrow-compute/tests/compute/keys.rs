//! Which keys are equal. Groups, joins, `distinct` and `encode` share a hash table, so each input goes to all of them.

use arrow_buffer::i256;
use arrow_schema::IntervalUnit;

use crate::inputs::*;
use crate::keyed_model::Function::*;
use crate::keyed_model::*;
use crate::support::*;

device_tests![
    every_flat_type_is_a_key,
    keys_that_differ_in_one_bit_differ,
    keys_of_zero_bits_are_neither_null_nor_lost,
    zeros_of_both_signs_are_one_key_and_so_are_all_nans,
    several_keys_of_any_total_width_are_told_apart,
    a_boundary_between_two_texts_is_part_of_the_key,
    more_keys_than_a_kernel_takes_are_told_apart,
    texts_of_every_length_are_equal_at_every_alignment,
    keys_of_a_mebibyte_are_compared_to_their_ends,
    dictionaries_are_compared_by_value,
    any_number_of_rows_is_keyed,
    scattered_keys_outgrow_the_first_table,
    texts_outgrow_the_first_table,
    dense_keys_outgrow_the_first_table,
    multiples_of_two_to_the_32_do_not_collide,
];

/// The keys, and then a number for each row. The first three rows are left out.
fn with_numbers(rig: &Rig, keys: &[ArrayRef]) -> Input {
    Input::sliced(rig, &[keys, &[row_numbers(keys[0].len())]].concat())
}

#[track_caller]
fn check_groups_and_joins(rig: &Rig, input: &Input) {
    let keys = input.host.num_columns() - 1;
    Query::new(keys, [(Rows, keys), (Sum, keys)]).check(rig, input);
    // The right side has nine keys in ten, once each. It lacks the least and the greatest.
    let columns = Table::of(&input.host).columns;
    let ends = [columns[0].iter().filter(|key| **key != Cell::Null).min(), columns[0].iter().max()];
    let mut rows = first_rows(&columns[..keys]);
    if rows.len() > 100 {
        rows.retain(|&row| !ends.contains(&Some(&columns[0][row])));
    }
    let rows = rows.into_iter().enumerate().filter(|(index, _)| index % 10 != 2).map(|(_, row)| row);
    let right: Vec<_> = input.host.columns().iter().map(|column| picked(column, rows.clone())).collect();
    Sides { left: input, right: &Input::new(rig, &right), keys }.check(rig, &[JoinType::Left]);
    if keys == 1 && !matches!(input.host.column(0).data_type(), DataType::Dictionary(..)) {
        check_encode(rig, input);
    }
}

#[track_caller]
fn check_keys(rig: &Rig, keys: &[ArrayRef]) {
    let input = with_numbers(rig, keys);
    check_groups_and_joins(rig, &input);
    check_distinct(rig, &input, keys.len());
}

/// Checks few enough rows that a GPU's blocks have no cache, and enough that they have.
#[track_caller]
fn check_with_and_without_cache(rig: &Rig, keys: impl Fn(&mut ColumnMaker) -> Vec<ArrayRef>) {
    for rows in [700, rows_for_device(rig.ctx.device(), 50, 20_000)] {
        check_keys(rig, &keys(&mut ColumnMaker::of(rows)));
    }
}

fn every_flat_type_is_a_key(device: &Device) {
    let rig = Rig::new(device);
    for data_type in flat_types() {
        for (rows, nulls) in [(300, 0.2), (rows_for_device(device, 40, 17_000), 0.0)] {
            let key = ColumnMaker::of(rows).repeating(&data_type, 40, nulls);
            check_groups_and_joins(&rig, &with_numbers(&rig, &[key]));
        }
    }
}

fn keys_that_differ_in_one_bit_differ(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let intervals = [IntervalUnit::DayTime, IntervalUnit::MonthDayNano].map(Interval);
    for data_type in [Int32, Int64, Float64, Decimal128(38, 0), Decimal256(76, 0)].iter().chain(&intervals) {
        let bits = (0..8 * data_type.primitive_width().unwrap()).map(|bit| Some(i256::ONE << bit as u8));
        let pool = stored(data_type, bits.chain([Some(i256::ZERO), None]));
        check_groups_and_joins(&rig, &with_numbers(&rig, &[ColumnMaker::of(2000).drawn_from(&pool)]));
    }
}

fn keys_of_zero_bits_are_neither_null_nor_lost(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    // A GPU flips the sign bit, marks an empty slot with zero, and marks a reserved one with one.
    let wide = [i64::MIN, i64::MIN + 1, -1, 0, 1, i64::MAX];
    let narrow = [i32::MIN, i32::MIN + 1, -1, 0, 1, i32::MAX].map(i64::from);
    for (data_type, values) in [(Int64, wide), (UInt64, wide), (Int32, narrow)] {
        let pool = stored(&data_type, values.map(Some).into_iter().chain([None]));
        check_with_and_without_cache(&rig, |columns| vec![columns.drawn_from(&pool)]);
        for only in [0, 3, 6] {
            check_keys(&rig, &[ColumnMaker::of(40).drawn_from(&pool.slice(only, 1))]);
        }
    }
    let pool = stored(&Int32, narrow.map(Some));
    check_with_and_without_cache(&rig, |columns| vec![columns.drawn_from(&pool), columns.drawn_from(&pool)]);
}

fn zeros_of_both_signs_are_one_key_and_so_are_all_nans(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for (data_type, sign, infinity) in
        [(Float16, 1_i128 << 15, 0x7c00), (Float32, 1 << 31, 0x7f80 << 16), (Float64, 1 << 63, 0x7ff << 52)]
    {
        let bits = [0, 1, infinity, infinity + 1, sign - 1].into_iter().flat_map(|bits| [bits, bits | sign]);
        let pool = stored(&data_type, bits.map(|bits| Some(i256::from_i128(bits))).chain([None]));
        for rows in [300, rows_for_device(device, 100, 20_000)] {
            let input = with_numbers(&rig, &[ColumnMaker::of(rows).drawn_from(&pool)]);
            check_groups_and_joins(&rig, &input);
            // A group has the bits of its first row.
            let found = Query::new(1, [(Rows, 1), (Sum, 1)]).run(&input, &rig.ctx, &rig.out).unwrap();
            let keys = [cells(input.host.column(0))];
            let mut expected: Vec<_> =
                first_rows(&keys).into_iter().map(|row| vec![keys[0][row].clone()]).collect();
            expected.sort();
            assert_eq!(rows_of(&found.project(&[0]).unwrap().to_host(&rig.ctx).unwrap()), expected);
            if data_type == Float64 {
                check_distinct(&rig, &input, 1);
            }
        }
    }
}

fn several_keys_of_any_total_width_are_told_apart(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    // With a bit for each null, these take 32, 34, 64 and 66 bits. The last is hashed whatever its nulls.
    let lengths_and_null_shares = [
        vec![Int16, UInt8, Boolean, Boolean, Null],
        vec![Int16, Float16],
        vec![Int32, UInt16, Int8, Boolean, Boolean],
        vec![Int32, Int32],
        vec![Utf8View, Float64, Decimal128(38, 0), Interval(IntervalUnit::MonthDayNano), Boolean],
    ];
    for types in lengths_and_null_shares {
        check_with_and_without_cache(&rig, |columns| {
            let with_null = |data_type: &DataType| {
                // A null must differ from the value whose bits are all zero.
                let pool = match data_type.primitive_width() {
                    Some(width) => stored(
                        data_type,
                        [
                            None,
                            Some(0.into()),
                            Some(i256::ONE << (8 * width - 1) as u8),
                            Some(i256::MINUS_ONE),
                        ],
                    ),
                    None => return columns.repeating(data_type, 12, 0.3),
                };
                columns.drawn_from(&pool)
            };
            types.iter().map(with_null).collect()
        });
    }
}

fn a_boundary_between_two_texts_is_part_of_the_key(device: &Device) {
    let rig = Rig::new(device);
    let pool =
        texts(["", "a", "aa", "\0", "a\0", "aaaaaaaa", "aaaaaaaaa"].map(Some).into_iter().chain([None]));
    check_with_and_without_cache(&rig, |columns| vec![columns.drawn_from(&pool), columns.drawn_from(&pool)]);
}

fn more_keys_than_a_kernel_takes_are_told_apart(device: &Device) {
    let rig = Rig::new(device);
    // A kernel takes 16 keys, so these need one table, two and three.
    for count in [16, 17, 32] {
        // Each of these rows differs from the last in one key: by its value, or by being null.
        let pool = |key: usize| {
            let value = |row: usize| (row != count + key).then_some(i64::from(row == key));
            stored(&DataType::Int8, (0..=2 * count).map(value))
        };
        let rows = (0..400).map(|row| row * 11 % (2 * count + 1) + usize::from(row % 3 == 0));
        let keys: Vec<_> =
            (0..count).map(|key| picked(&pool(key), rows.clone().map(|row| row % (2 * count + 1)))).collect();
        check_keys(&rig, &keys);
    }
}

fn texts_of_every_length_are_equal_at_every_alignment(device: &Device) {
    let rig = Rig::new(device);
    let (mut rows, mut bytes) = (vec![String::new(); 3], 0);
    for (len, alignment) in (0..=40).flat_map(|len| (0..8).map(move |alignment| (len, alignment))) {
        let text: String = ('A'..).take(len).collect();
        // The text itself, and others that differ from it in one byte or in a zero at the end.
        let changed = |at: usize| {
            text.chars().enumerate().map(|(own, letter)| if own == at { '!' } else { letter }).collect()
        };
        for own in
            [text.clone(), changed(0), changed(len / 2), changed(len.saturating_sub(1)), format!("{text}\0")]
        {
            let padding = "-".repeat((8 + alignment - bytes % 8) % 8);
            bytes += padding.len() + own.len();
            rows.extend([padding, own]);
        }
    }
    let key = texts(rows.iter().map(Some));
    check_keys(&rig, std::slice::from_ref(&key));
    for data_type in [DataType::LargeBinary, DataType::Utf8View] {
        check_groups_and_joins(&rig, &with_numbers(&rig, &[cast_to(&key, &data_type)]));
    }
    for width in [1, 7, 9, 17] {
        let key = ColumnMaker::of(200).repeating(&DataType::FixedSizeBinary(width), 30, 0.1);
        check_groups_and_joins(&rig, &with_numbers(&rig, &[key]));
    }
}

fn keys_of_a_mebibyte_are_compared_to_their_ends(device: &Device) {
    let (rig, body) = (Rig::new(device), "x".repeat((1 << 20) - 1));
    let long = ["a", "b", "a", "", "b"].map(|end| format!("{body}{end}"));
    check_keys(&rig, &[texts(["", "", "y"].into_iter().chain(long.iter().map(String::as_str)).map(Some))]);
}

fn dictionaries_are_compared_by_value(device: &Device) {
    let rig = Rig::new(device);
    // With 256 rows for each of its values, a dictionary of text has them replaced by numbers of 8 or 16 bits.
    for (values, rows) in [(12, 100), (12, 5000), (5000, 100), (300, rows_for_device(device, 400, 80_000))] {
        let value = |index: usize| (index % 7 != 3).then(|| format!("value {}", index % (values * 3 / 4)));
        let keys = ColumnMaker::of(rows).each(0.1, |_, random| random.random_range(0..values as i16));
        let key = DictionaryArray::new(Int16Array::from(keys), texts((0..values).map(value)));
        check_keys(&rig, &[Arc::new(key)]);
    }
    // Only the values have nulls.
    let keys: UInt8Array = (0..5000).map(|row| (row % 7) as u8).collect();
    let values = floats([Some(0.0), None, Some(-0.0), Some(f64::NAN), None, Some(2.0), Some(-f64::NAN)]);
    check_groups_and_joins(&rig, &with_numbers(&rig, &[Arc::new(DictionaryArray::new(keys, values))]));
}

fn any_number_of_rows_is_keyed(device: &Device) {
    let rig = Rig::new(device);
    let around_the_cache = [16_384, 16_385].map(|rows| (rows, 0.1));
    for (rows, nulls) in lengths_and_null_shares()
        .chain(around_the_cache)
        .filter(|&(rows, _)| rows <= rows_for_device(device, 2049, usize::MAX))
    {
        check_keys(&rig, &[ColumnMaker::of(rows + 3).below(1 + rows as i64 / 2, nulls)]);
    }
}

/// More distinct keys than a GPU's first table has slots, with some nulls, and a key that is common enough to be cached.
fn mostly_distinct<T>(device: &Device, key: impl Fn(usize) -> T) -> Vec<Option<T>> {
    let rows = rows_for_device(device, 3000, 630_000);
    // The factor is a prime that divides neither number of rows, so this only shuffles them.
    ColumnMaker::of(rows).each(0.01, |row, _| key(if row % 25 < 1 { 77 } else { row * 7919 % rows }))
}

fn scattered_keys_outgrow_the_first_table(device: &Device) {
    let rig = Rig::new(device);
    check_keys(&rig, &[int64s(mostly_distinct(device, scattered))]);
    check_keys(&rig, &[stored(&DataType::Int32, mostly_distinct(device, scattered))]);
}

fn texts_outgrow_the_first_table(device: &Device) {
    check_keys(&Rig::new(device), &[texts(mostly_distinct(device, |number| format!("customer {number}")))]);
}

fn dense_keys_outgrow_the_first_table(device: &Device) {
    let rig = Rig::new(device);
    // The first range has gaps, and crosses zero. The others are at the ends of their types.
    check_keys(&rig, &[stored(&DataType::Int32, mostly_distinct(device, |number| 2 * number as i64 - 1000))]);
    check_keys(
        &rig,
        &[int64s(mostly_distinct(device, |number| i64::MIN + number.saturating_sub(77) as i64))],
    );
    let highest =
        stored(&DataType::UInt64, mostly_distinct(device, |number| !(number.saturating_sub(77) as i64)));
    check_groups_and_joins(&rig, &with_numbers(&rig, &[highest]));
}

fn multiples_of_two_to_the_32_do_not_collide(device: &Device) {
    let keys = int64s((0..rows_for_device(device, 10_000, 300_000) as i64).map(|number| number << 32));
    check_keys(&Rig::new(device), &[keys]);
}

//! `offsets`, `cumulative_sum` and `validity`.

use arrow_cast::cast;

use crate::support::*;

device_tests![
    validity_takes_any_number_of_arrays,
    offsets_add_up_the_lengths,
    offsets_that_do_not_fit_give_the_true_size,
    totals_are_those_of_a_loop,
    a_total_that_overflows_names_its_row,
    validity_starts_at_bit_zero,
    scans_keep_the_contract,
];

/// Small numbers, with a share of nulls, on the host and at an odd offset on the device.
fn numbers(rig: &Rig, data_type: &DataType, rows: usize, nulls: f64) -> (Vec<Option<i64>>, DeviceArray) {
    let mut random = SmallRng::seed_from_u64(rows as u64);
    let most = if data_type == &DataType::Boolean { 2 } else { 100 };
    let number = |_| Some(random.random_range(0..most)).filter(|_| !random.random_bool(nulls));
    let all: Vec<_> = (0..rows + 3).map(number).collect();
    let on_device = rig.upload_array(&cast(&Int64Array::from(all.clone()), data_type).unwrap());
    (all[3..].to_vec(), on_device.slice(3, rows).unwrap())
}

fn as_int64s(array: &dyn Array) -> Vec<Option<i64>> {
    cast(array, &DataType::Int64).unwrap().as_primitive::<Int64Type>().iter().collect()
}

fn offsets_add_up_the_lengths(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for ((rows, nulls), data_type) in
        lengths_and_null_shares().chain([(1_200_001, 0.1)]).zip([Int8, UInt16, Int32, UInt64].iter().cycle())
    {
        let (lengths, on_device) = numbers(&rig, data_type, rows, nulls);
        let mut expected = vec![Some(0)];
        for length in lengths {
            expected.push(expected[expected.len() - 1].map(|end| end + length.unwrap_or(0)));
        }
        for found in
            [offsets::<i32>(&on_device, &rig.ctx, &rig.out), offsets::<i64>(&on_device, &rig.ctx, &rig.out)]
        {
            let (found, total) = found.unwrap();
            assert!(as_int64s(&rig.download(Ok(found))) == expected, "{rows} rows of {data_type}");
            assert_eq!(Some(total as i64), expected[rows]);
        }
    }
}

fn offsets_that_do_not_fit_give_the_true_size(device: &Device) {
    use ErrorKind::InvalidArgument;
    let rig = Rig::new(device);
    let (ctx, out, lengths) =
        (&rig.ctx, &rig.out, rig.upload_array(&Int32Array::from(vec![i32::MAX, 0, i32::MAX, 9])));
    assert_eq!(offsets::<i32>(&lengths.slice(0, 2).unwrap(), ctx, out).unwrap().1, i32::MAX as usize);
    let error = offsets::<i32>(&lengths, ctx, out).unwrap_err().to_string();
    assert!(error.contains("4,294,967,303"), "{error}");
    assert_eq!(offsets::<i64>(&lengths, ctx, out).unwrap().1, 4_294_967_303);

    let large = |lengths: &dyn Array| offsets::<i64>(&rig.upload_array(lengths), ctx, out);
    assert_fails(large(&Int8Array::from(vec![5, -1, -2])), InvalidArgument, "row 1 is negative");
    assert_fails(large(&Int64Array::from(vec![1, i64::MAX, 1])), InvalidArgument, "up to row 1 add up");
    assert_fails(large(&UInt64Array::from(vec![0, 0, u64::MAX])), InvalidArgument, "up to row 2 add up");
    assert_fails(large(&Float32Array::from(vec![1.0])), InvalidArgument, "not Float32");
}

fn totals_are_those_of_a_loop(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let duration = Duration(TimeUnit::Second);
    let types = [
        (Int8, Int64),
        (UInt32, UInt64),
        (Boolean, UInt64),
        (Float32, Float64),
        (duration.clone(), duration),
    ];
    for (data_type, total_type) in types {
        for (rows, nulls) in lengths_and_null_shares() {
            let ((numbers, on_device), mut total) = (numbers(&rig, &data_type, rows, nulls), 0);
            let add = |number: Option<i64>| {
                total += number?;
                Some(total)
            };
            let expected: Vec<_> = numbers.into_iter().map(add).collect();
            let found = rig.download(cumulative_sum(&on_device, &rig.ctx, &rig.out));
            assert!(
                found.data_type() == &total_type && as_int64s(&found) == expected,
                "{rows} rows of {data_type}"
            );
        }
    }
}

fn a_total_that_overflows_names_its_row(device: &Device) {
    let rig = Rig::new(device);
    let totals = |array: &dyn Array| cumulative_sum(&rig.upload_array(array), &rig.ctx, &rig.out);
    let swings = Int64Array::from(vec![i64::MIN, i64::MAX, i64::MAX, 1]);
    assert_eq!(*rig.download(totals(&swings)), Int64Array::from(vec![i64::MIN, -1, i64::MAX - 1, i64::MAX]));
    let late = Int64Array::from([vec![0; 9000], vec![i64::MIN, -1, 5]].concat());
    assert_fails(totals(&late), ErrorKind::Arithmetic, "row 9,001");
    assert_fails(totals(&UInt64Array::from(vec![u64::MAX, 1])), ErrorKind::Arithmetic, "row 1");
    assert_fails(totals(&StringArray::from(vec!["a"])), ErrorKind::Unsupported, "Utf8");
}

fn validity_starts_at_bit_zero(device: &Device) {
    let rig = Rig::new(device);
    let valid_rows = |arrays: &[DeviceArray]| -> Vec<bool> {
        let bits = validity(arrays, &rig.ctx, &rig.out).unwrap().map(|bits| bits.to_host(&rig.ctx).unwrap());
        (0..arrays[0].len())
            .map(|row| bits.as_ref().is_none_or(|bits| bits[row / 8] >> (row % 8) & 1 == 1))
            .collect()
    };
    let words = rig.upload_array(&StringArray::from(vec![None, Some("a"), Some("b")]));
    assert_eq!(valid_rows(&[words.slice(1, 2).unwrap()]), [true, true]);

    let keyed = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8.into());
    let (batch, on_device) =
        rig.batch(&[DataType::Int8, keyed, DataType::new_list(DataType::Int8, true)], 1000, 0.2);
    let columns = Table::of(&batch).columns;
    let expected: Vec<_> =
        (0..1000).map(|row| columns.iter().all(|column| column[row] != Cell::Null)).collect();
    assert_eq!(valid_rows(on_device.columns()), expected);
    assert_fails(
        validity([&words, &on_device.columns()[0]], &rig.ctx, &rig.out),
        ErrorKind::InvalidArgument,
        "3 and 1,000",
    );
}

fn scans_keep_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let (_, lengths) = numbers(&rig, &DataType::Int16, 50, 0.3);
    assert_resource_contract(device, |ctx, out| Ok(offsets::<i32>(&lengths, ctx, out)?.0));
    assert_resource_contract(device, |ctx, out| cumulative_sum(&lengths, ctx, out));
    assert_resource_contract(device, |ctx, out| Ok(validity([&lengths], ctx, out)?.unwrap()));
}

fn validity_takes_any_number_of_arrays(device: &Device) {
    let rig = Rig::new(device);
    // The slice that starts at `first` has its null in row 1,499 - `first`.
    let whole = rig.upload_array(&(0..3003).map(|row| (row != 1499).then_some(1)).collect::<Int8Array>());
    let arrays: Vec<_> = (0..1500).map(|first| whole.slice(first, 1504).unwrap()).collect();
    let bits = validity(&arrays, &rig.ctx, &rig.out).unwrap().unwrap().to_host(&rig.ctx).unwrap();
    assert_eq!((&bits[..187], bits[187]), (&[0; 187][..], 0xf0));
    assert_resource_contract(device, |ctx, out| validity(&arrays[..70], ctx, out));
}

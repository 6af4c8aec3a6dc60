//! `sum`, `min` and `max` of whole columns.

use arrow_buffer::i256;
use arrow_cast::cast;

use crate::support::*;

device_tests![
    sums_are_exact_or_overflow,
    narrow_columns_widen,
    only_the_total_must_fit,
    a_decimal_total_fits_its_precision,
    floats_sum_within_the_stated_tolerance,
    a_long_sum_of_narrow_floats_does_not_stall,
    extremes_are_those_of_the_model,
    extremes_skip_nan,
    a_batch_becomes_one_row,
];

fn fits(total: i256, data_type: &DataType) -> bool {
    use DataType::*;
    let bits = 8 * data_type.primitive_width().unwrap();
    match data_type {
        Decimal32(digits, _) | Decimal64(digits, _) | Decimal128(digits, _) | Decimal256(digits, _) => {
            total.to_string().trim_start_matches('-').len() <= usize::from(*digits)
        }
        _ if data_type.is_unsigned_integer() => total.as_i128() >> bits == 0,
        _ => matches!(total.as_i128() >> (bits - 1), 0 | -1),
    }
}

fn check_sums(rig: &Rig, array: &dyn Array, on_device: &DeviceArray) {
    use DataType::*;
    let own = array.data_type();
    let wide = match *own {
        Decimal32(_, scale) => Decimal32(9, scale),
        Decimal64(_, scale) => Decimal64(18, scale),
        Decimal128(_, scale) => Decimal128(38, scale),
        Decimal256(_, scale) => Decimal256(76, scale),
        Duration(unit) => Duration(unit),
        _ if own.is_signed_integer() => Int64,
        _ => UInt64,
    };
    let values = cells(array)
        .into_iter()
        .filter_map(|cell| if let Cell::Integer(value) = cell { Some(value) } else { None });
    let values: Vec<i256> = values.collect();
    // The high bits cannot wrap, and show whether the total did.
    let high_bits = values.iter().fold(0_i128, |total, &value| total + (value >> 200_u8).as_i128());
    let total = values.into_iter().reduce(i256::wrapping_add);
    for (found, to) in
        [(sum(on_device, &rig.ctx, &rig.out), &wide), (sum_checked(on_device, &rig.ctx, &rig.out), own)]
    {
        if high_bits.abs() > 1 << 54 || total.is_some_and(|total| !fits(total, to)) {
            assert_fails(found, ErrorKind::Arithmetic, "overflow");
            continue;
        }
        let found = rig.download(found);
        assert_eq!((found.data_type(), cells(&found)), (to, vec![total.map_or(Cell::Null, Cell::Integer)]));
    }
}

fn sums_are_exact_or_overflow(device: &Device) {
    let rig = Rig::new(device);
    let is_whole = |data_type: &DataType| {
        data_type.is_numeric() && !data_type.is_floating() || matches!(data_type, DataType::Duration(_))
    };
    let small = data_types()
        .into_iter()
        .filter(is_whole)
        .flat_map(|data_type| [1, 2, 3, 4, 5000].map(|rows| (data_type.clone(), (rows, 0.2))));
    for (data_type, (rows, nulls)) in
        small.chain(lengths_and_null_shares().chain([(600_000, 0.1)]).map(|shape| (DataType::Int32, shape)))
    {
        let (array, on_device) = generated(&data_type, rows, nulls, &rig.ctx);
        check_sums(&rig, &array, &on_device);
    }
}

fn narrow_columns_widen(device: &Device) {
    let rig = Rig::new(device);
    let total = |array: &dyn Array| rig.download(sum(&rig.upload_array(array), &rig.ctx, &rig.out));
    assert_eq!(*total(&Int32Array::from(vec![50_000; 100_000])), Int64Array::from(vec![5_000_000_000]));
    assert_eq!(*total(&UInt8Array::from(vec![1; 1000])), UInt64Array::from(vec![1000]));
    let (flags, on_device) = generated(&DataType::Boolean, 9000, 0.2, &rig.ctx);
    let expected = flags.as_boolean().iter().filter(|&flag| flag == Some(true)).count();
    assert_eq!(*rig.download(sum(&on_device, &rig.ctx, &rig.out)), UInt64Array::from(vec![expected as u64]));
}

fn only_the_total_must_fit(device: &Device) {
    let rig = Rig::new(device);
    // The values meet in one thread, one warp, one block, and across blocks.
    for gap in [1, 9, 300, 9000] {
        for signs in [[1, -1, 1], [1, 1, -1], [-1, -1, 1], [1, 1, 1], [-1, -1, -1]] {
            let mut values = vec![0; 3 * gap];
            signs.iter().enumerate().for_each(|(at, sign)| values[at * gap] = sign * i64::MAX);
            let values = Int64Array::from(values);
            check_sums(&rig, &values, &rig.upload_array(&values));
        }
    }
}

fn a_decimal_total_fits_its_precision(device: &Device) {
    let rig = Rig::new(device);
    let prices = Decimal128Array::from(vec![80_025, 70_050]).with_precision_and_scale(5, 2).unwrap();
    check_sums(&rig, &prices, &rig.upload_array(&prices));
    // Twelve of these pass the end of 256 bits, and land on a value that would fit.
    let largest = i256::from(10).wrapping_pow(76) - i256::ONE;
    let huge = Decimal256Array::from(vec![largest; 12]).with_precision_and_scale(76, 0).unwrap();
    assert_fails(sum(&rig.upload_array(&huge), &rig.ctx, &rig.out), ErrorKind::Arithmetic, "overflow");
}

fn floats_sum_within_the_stated_tolerance(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    for (data_type, rows) in
        [(DataType::Float16, 2000), (DataType::Float32, 3000), (DataType::Float64, 70_000)]
    {
        let values: Float64Array =
            (0..rows).map(|row| (row % 7 > 0).then(|| random.random_range(-1.0..3.0))).collect();
        let values = cast(&values, &data_type).unwrap();
        let (exact, size) = cells(&values)
            .iter()
            .filter_map(Cell::float)
            .fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
        let total = rig.download(sum(&rig.upload_array(&values), &rig.ctx, &rig.out));
        let error = (total.as_primitive::<Float64Type>().value(0) - exact).abs();
        assert!(error <= f64::from(rows) * f64::EPSILON * size, "{data_type}");
        let own = rig.download(sum_checked(&rig.upload_array(&values), &rig.ctx, &rig.out));
        assert_eq!(&own, &cast(&total, &data_type).unwrap());
    }
}

fn a_long_sum_of_narrow_floats_does_not_stall(device: &Device) {
    let rig = Rig::new(device);
    // In `f32`, 2^24 + 1 rounds back to 2^24.
    let values = Float32Array::from([vec![16_777_216.0], vec![1.0; 100_000]].concat());
    assert_eq!(
        *rig.download(sum(&rig.upload_array(&values), &rig.ctx, &rig.out)),
        Float64Array::from(vec![16_877_216.0])
    );
    let ones = rig.upload_array(&cast(&Float32Array::from(vec![1.0; 70_000]), &DataType::Float16).unwrap());
    assert_eq!(*rig.download(sum(&ones, &rig.ctx, &rig.out)), Float64Array::from(vec![70_000.0]));
    assert_fails(sum_checked(&ones, &rig.ctx, &rig.out), ErrorKind::Arithmetic, "does not fit Float16");
}

fn check_extremes(rig: &Rig, array: &dyn Array, on_device: &DeviceArray) {
    for (descending, found) in
        [(false, min(on_device, &rig.ctx, &rig.out)), (true, max(on_device, &rig.ctx, &rig.out))]
    {
        let first = cells(array).into_iter().min_by(|a, b| a.order(b, SortOptions::new(descending, false)));
        let found = rig.download(found);
        assert_eq!(
            (found.data_type(), cells(&found)),
            (array.data_type(), vec![first.unwrap_or(Cell::Null)])
        );
    }
}

fn extremes_are_those_of_the_model(device: &Device) {
    let rig = Rig::new(device);
    let every = flat_types()
        .into_iter()
        .flat_map(|data_type| [(0, 0.0), (5, 1.0), (2500, 0.3)].map(|shape| (data_type.clone(), shape)));
    for (data_type, (rows, nulls)) in
        every.chain(lengths_and_null_shares().map(|shape| (DataType::Float32, shape)))
    {
        let (array, on_device) = generated(&data_type, rows, nulls, &rig.ctx);
        check_extremes(&rig, &array, &on_device);
    }
}

fn extremes_skip_nan(device: &Device) {
    let rig = Rig::new(device);
    let ends = |values: Vec<Option<f64>>| {
        let on_device = rig.upload_array(&Float64Array::from(values));
        [min, max].map(|end| cells(&rig.download(end(&on_device, &rig.ctx, &rig.out)))[0].float().unwrap())
    };
    assert_eq!(ends(vec![Some(-f64::NAN), Some(1.0), None, Some(f64::NAN), Some(-2.0)]), [-2.0, 1.0]);
    assert!(ends(vec![None, Some(f64::NAN)]).iter().all(|end| end.is_nan()));
}

fn a_batch_becomes_one_row(device: &Device) {
    let rig = Rig::new(device);
    let batch = record_batch!(
        ("delay", Int32, [Some(9), None, Some(-4), Some(1)]),
        ("to", Utf8, ["A", "MIA", "IAH", "B"])
    );
    let (batch, ctx, out) = (rig.upload_batch(&batch.unwrap()).slice(1, 3).unwrap(), &rig.ctx, &rig.out);
    rig.assert_same(
        max(&batch, ctx, out),
        &record_batch!(("delay", Int32, [1]), ("to", Utf8, ["MIA"])).unwrap(),
    );
    rig.assert_same(
        count(&batch, ctx, out),
        &record_batch!(("delay", Int64, [2]), ("to", Int64, [3])).unwrap(),
    );
    assert_fails(sum(&batch, ctx, out), ErrorKind::Unsupported, "column \"to\": Utf8 cannot be summed");
    let endless = DeviceArray::try_new(DataType::Null, 1 << 60, None, [], []).unwrap();
    assert_eq!(*rig.download(max(&endless, ctx, out)), NullArray::new(1));
    let (_, lists) = generated(&DataType::new_list(DataType::Int8, true), 1, 0.0, ctx);
    assert_fails(min(&lists, ctx, out), ErrorKind::Unsupported, "List(Int8) cannot be ordered");
}

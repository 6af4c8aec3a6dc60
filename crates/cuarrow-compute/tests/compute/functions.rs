//! The scalar functions of expressions, and arithmetic on decimals.

use arrow_buffer::i256;

use crate::support::*;

device_tests![
    searches_of_text_are_as_in_rust,
    is_in_is_as_in_the_model,
    signs_and_nans_are_as_in_rust,
    decimals_add_and_multiply_exactly,
    a_decimal_that_outgrows_its_type_is_an_error,
    a_part_is_found_at_the_end_of_a_long_text,
];

fn values_of(rig: &Rig, expr: &Expr, columns: &[ArrayRef]) -> Result<ArrayRef> {
    evaluate(expr, &rig.upload_batch(&batch_of(columns)), &rig.ctx, &rig.out)?.to_host(&rig.ctx)
}

fn searches_of_text_are_as_in_rust(device: &Device) {
    use DataType::*;
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    let [texts, parts] = [20, 4].map(|longest| -> StringArray {
        let mut word = |_| {
            let word: String =
                (0..random.random_range(0..longest)).map(|_| ['a', 'é'][random.random_range(0..2)]).collect();
            random.random_bool(0.9).then_some(word)
        };
        (0..500).map(&mut word).collect()
    });
    type Search = (fn(Expr, Expr) -> Expr, fn(&str, &str) -> bool);
    let searches: [Search; 3] = [
        (Expr::starts_with, |text, part| text.starts_with(part)),
        (Expr::ends_with, |text, part| text.ends_with(part)),
        (Expr::contains, |text, part| text.contains(part)),
    ];
    for data_type in [Utf8, Utf8View, Dictionary(Int16.into(), LargeUtf8.into())] {
        let columns = [arrow_cast::cast(&texts, &data_type).unwrap(), Arc::new(parts.clone())];
        for (search, model) in searches {
            let expected: BooleanArray =
                texts.iter().zip(&parts).map(|(text, part)| Some(model(text?, part?))).collect();
            assert_eq!(*values_of(&rig, &search(col("c0"), col("c1")), &columns).unwrap(), expected);
            let expected: BooleanArray = texts.iter().map(|text| Some(model(text?, "aéa"))).collect();
            assert_eq!(*values_of(&rig, &search(col("c0"), lit("aéa")), &columns).unwrap(), expected);
        }
    }
}

fn is_in_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    let same = |a: &Cell, b: &Cell| a.order(b, SortOptions::default()).is_eq();
    for data_type in crate::expressions::comparable() {
        let (array, _) = generated(&data_type, 200, 0.1, &rig.ctx);
        let all = cells(&array);
        for count in [0, 3, 60] {
            let wanted = (0..count).map(|row| Scalar::new(array.slice(row, 1)));
            let is_wanted = |cell| Some(all[..count].iter().any(|wanted| same(wanted, cell)));
            let found = values_of(&rig, &col("c0").is_in(wanted), std::slice::from_ref(&array)).unwrap();
            assert!(*found == all.iter().map(is_wanted).collect::<BooleanArray>(), "{count} of {data_type}");
        }
    }
    let bytes: ArrayRef = Arc::new(UInt8Array::from(vec![0, 44, 255]));
    let found = values_of(&rig, &col("c0").is_in([300, -1, 0]), &[bytes]).unwrap();
    assert_eq!(*found, BooleanArray::from(vec![true, false, false]));
}

fn signs_and_nans_are_as_in_rust(device: &Device) {
    let rig = Rig::new(device);
    let floats =
        Float32Array::from(vec![Some(-0.0), Some(-2.5), None, Some(-f32::NAN), Some(f32::NEG_INFINITY)]);
    let columns: [ArrayRef; 1] = [Arc::new(floats.clone())];
    let doubles = floats.unary::<_, Float64Type>(f64::from);
    let halves = floats.unary::<_, Float16Type>(<Float16Type as ArrowPrimitiveType>::Native::from_f32);
    let cases: [(ArrayRef, ArrayRef); 3] = [
        (columns[0].clone(), Arc::new(floats.unary::<_, Float32Type>(f32::abs))),
        (Arc::new(doubles.clone()), Arc::new(doubles.unary::<_, Float64Type>(f64::abs))),
        (
            Arc::new(halves.clone()),
            Arc::new(halves.unary::<_, Float16Type>(|half| half.copysign(Default::default()))),
        ),
    ];
    for (signed, expected) in cases {
        assert_eq!(*values_of(&rig, &col("c0").abs(), &[signed]).unwrap(), *expected);
    }
    assert_eq!(
        *values_of(&rig, &col("c0").is_nan(), &columns).unwrap(),
        BooleanArray::from_unary(&floats, f32::is_nan)
    );
    let magnitudes =
        |numbers: Vec<i8>| values_of(&rig, &col("c0").abs(), &[Arc::new(Int8Array::from(numbers))]);
    assert_eq!(*magnitudes(vec![-127, 0, 5]).unwrap(), Int8Array::from(vec![127, 0, 5]));
    assert_fails(magnitudes(vec![1, -128]), ErrorKind::Arithmetic, "row 1");
}

/// Generated values, with as many digits as the type allows.
fn within_precision(data_type: &DataType) -> ArrayRef {
    use DataType::*;
    let (Decimal32(digits, scale)
    | Decimal64(digits, scale)
    | Decimal128(digits, scale)
    | Decimal256(digits, scale)) = *data_type
    else {
        return Generator::new(0).array(data_type, 300);
    };
    let (any, bound) = (
        Generator::new(digits.into()).array(&Decimal256(76, 0), 300),
        i256::from(10).wrapping_pow(digits.into()),
    );
    let within: Decimal256Array = any.as_primitive::<Decimal256Type>().unary(|value| value % bound);
    arrow_cast::cast(&within.with_precision_and_scale(digits, scale).unwrap(), data_type).unwrap()
}

fn decimals_add_and_multiply_exactly(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for (of_a, of_b, scales, sum_type, product_type) in [
        (Decimal128(15, 2), Decimal128(12, 4), [2, 4], Decimal128(18, 4), Decimal128(28, 6)),
        (Decimal32(9, 3), Int64, [3, 0], Decimal128(23, 3), Decimal128(29, 3)),
        (Decimal256(40, 1), Decimal64(18, 5), [1, 5], Decimal256(45, 5), Decimal256(59, 6)),
    ] {
        let batch = batch_of(&[of_a, of_b].map(|data_type| within_precision(&data_type)));
        let digits = Table::of(&batch).columns;
        let [to_a, to_b] =
            scales.map(|scale: u32| i256::from(10).wrapping_pow(scales[0].max(scales[1]) - scale));
        let check = |expr: Expr, data_type: &DataType, model: &dyn Fn(i256, i256) -> i256| {
            let row = |pair: (&Cell, &Cell)| match pair {
                (&Cell::Integer(a), &Cell::Integer(b)) => Cell::Integer(model(a, b)),
                _ => Cell::Null,
            };
            let found = values_of(&rig, &expr, batch.columns()).unwrap();
            assert_eq!(
                (found.data_type(), cells(&found)),
                (data_type, digits[0].iter().zip(&digits[1]).map(row).collect())
            );
        };
        check(col("c0") + col("c1"), &sum_type, &|a, b| a * to_a + b * to_b);
        check(col("c0") - col("c1"), &sum_type, &|a, b| a * to_a - b * to_b);
        check(col("c0") * col("c1"), &product_type, &|a, b| a * b);
    }
}

fn a_decimal_that_outgrows_its_type_is_an_error(device: &Device) {
    let rig = Rig::new(device);
    let calculate = |expr: Expr, digits: Vec<i128>| {
        values_of(
            &rig,
            &expr,
            &[Arc::new(Decimal128Array::from(digits).with_precision_and_scale(38, 0).unwrap())],
        )
    };
    let (square, root, most) = (|| col("c0") * col("c0"), 10_i128.pow(19), 10_i128.pow(38) - 1);
    assert_eq!(
        cells(&calculate(square(), vec![1 - root]).unwrap()),
        [Cell::Integer(i256::from_i128((root - 1).pow(2)))]
    );
    for too_large in [root, -most, 1 << 64] {
        assert_fails(calculate(square(), vec![1, too_large]), ErrorKind::Arithmetic, "row 1");
    }
    assert_fails(calculate(col("c0") + lit(1), vec![most - 1, most]), ErrorKind::Arithmetic, "row 1");
    assert_fails(calculate(col("c0") + col("c0"), vec![-most]), ErrorKind::Arithmetic, "row 0");
    assert_fails(calculate(col("c0") / col("c0"), vec![1]), ErrorKind::Unsupported, "cast them to Float64");
}

fn a_part_is_found_at_the_end_of_a_long_text(device: &Device) {
    let rig = Rig::new(device);
    let texts = StringArray::from_iter_values(["yz", "y", "zy"].map(|end| "x".repeat(200) + end));
    let batch = rig.upload_batch(&batch_of(&[Arc::new(texts)]));
    let found = evaluate(&col("c0").contains(lit("yz")), &batch, &rig.ctx, &rig.out);
    assert_eq!(*rig.download(found), BooleanArray::from(vec![true, false, false]));
}

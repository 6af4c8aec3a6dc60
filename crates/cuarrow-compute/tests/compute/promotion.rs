//! Operands of different types. The Python tests compare random pairs of number types with pyarrow.

use std::cmp::Ordering::{Equal, Greater, Less};

use arrow_cast::cast;

use crate::expressions::{bits_of, check, compared, run};
use crate::support::*;

device_tests![
    a_literal_keeps_its_value,
    a_float_literal_makes_arithmetic_floating,
    different_types_compare_exactly,
    times_are_converted_to_the_finer_unit,
    zoned_and_naive_timestamps_do_not_mix,
];

fn parsed(text: &str, data_type: &DataType) -> ArrayRef {
    cast(&StringArray::from(vec![text]), data_type).unwrap()
}

fn a_literal_keeps_its_value(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let long = "long ".repeat(1000);
    let instant = |nanoseconds| {
        lit(Scalar::new(TimestampNanosecondArray::from(vec![nanoseconds]).with_timezone("UTC")))
    };
    let second = |second| lit(TimestampSecondArray::new_scalar(second));
    // Each row has a value, a literal that equals it, and a greater one that its type cannot hold.
    let cases = [
        (Int8, "-128", lit(-128), lit(128)),
        (UInt64, "3", lit(3.0), lit(3.5)),
        (Float32, "0.1", lit(0.1), lit(1e300)),
        (Float64, "9007199254740992", lit(1_i64 << 53), lit((1_i64 << 53) + 1)),
        (Decimal128(5, 2), "1.25", lit(1.25), lit(1.255)),
        (Decimal128(38, 18), "0", lit(0.0), lit(1e-19)),
        (Decimal256(3, 2), "9", lit(9), lit(10)),
        (Timestamp(TimeUnit::Second, Some("+01:00".into())), "1970-01-01T00:00:00Z", instant(0), instant(1)),
        (Utf8View, &long, lit(&*long), lit("m")),
        (Dictionary(Int8.into(), LargeUtf8.into()), "JFK", lit("JFK"), lit("LGA")),
        (Date32, "1970-01-02", second(86_400), second(86_401)),
    ];
    for (data_type, text, same, greater) in cases {
        let column = [parsed(text, &data_type)];
        let holds = col("c0").eq(same).and(col("c0").lt(greater.clone())).and(greater.not_eq(col("c0")));
        check(&rig, &holds, &column, &BooleanArray::from(vec![true]));
    }
    let small = [parsed("200", &UInt8)];
    check(&rig, &(col("c0") + lit(5)), &small, &UInt8Array::from(vec![205]));
    check(&rig, &(col("c0") + lit(-1000)), &small, &Int32Array::from(vec![-800]));
    check(&rig, &(col("c0") * lit(2_i64).cast(Int64)), &small, &Int64Array::from(vec![400]));
    assert_fails(run(&rig, &col("c0").wrapping_mul(lit(1000)), &small), ErrorKind::InvalidArgument, "wraps");
    check(&rig, &lit("a").lt(lit("b")), &small, &BooleanArray::from(vec![true]));
    check(&rig, &lit(1_u16), &small, &UInt16Array::from(vec![1]));
    let null = || lit(Scalar::new(NullArray::new(1)));
    check(&rig, &(lit(2) + null()).fill_null(lit(7_u8)), &small, &Int32Array::from(vec![7]));
    check(&rig, &null().is_null().and(null()), &small, &BooleanArray::from(vec![None]));
    let inexact = run(&rig, &(col("c0") + lit(i64::MAX)), &[parsed("1", &Float64)]);
    assert_fails(inexact, ErrorKind::InvalidArgument, "does not fit Float64 exactly");
}

fn a_float_literal_makes_arithmetic_floating(device: &Device) {
    let rig = Rig::new(device);
    let minutes: [ArrayRef; 1] = [Arc::new(Int32Array::from(vec![90, 59]))];
    check(&rig, &(col("c0") / lit(60.0)), &minutes, &Float64Array::from(vec![1.5, 59.0 / 60.0]));
    check(&rig, &(col("c0") / lit(60)), &minutes, &Int32Array::from(vec![1, 0]));
    check(&rig, &(lit(7) / lit(2.0)), &minutes, &Float64Array::from(vec![3.5; 2]));
    check(
        &rig,
        &(col("c0") * lit(0.1)),
        &[parsed("3", &DataType::Float32)],
        &Float32Array::from(vec![3.0 * 0.1]),
    );
}

fn different_types_compare_exactly(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    for ((a, left), (b, right), ordering) in [
        (("-1", Int8), ("18446744073709551615", UInt64), Some(Less)),
        (("9223372036854775807", Int64), ("9223372036854775807", UInt64), Some(Equal)),
        (("9007199254740993", Int64), ("9007199254740992", Float64), Some(Greater)),
        (("9223372036854775807", Int64), ("9223372036854775808", Float32), Some(Less)),
        (("18446744073709551615", UInt64), ("18446744073709551616", Float64), Some(Less)),
        (("16777217", Int32), ("16777216", Float32), Some(Greater)),
        (("0", Int64), ("-0.0", Float16), Some(Equal)),
        (("0", UInt64), ("NaN", Float64), None),
        (("9999-12-31", Date32), ("2020-01-01", Timestamp(TimeUnit::Nanosecond, None)), Some(Greater)),
        (("1970-01-02", Date32), ("1970-01-02", Timestamp(TimeUnit::Second, None)), Some(Equal)),
        (("01:00:00", Time32(TimeUnit::Second)), ("01:00:00", Time64(TimeUnit::Microsecond)), Some(Equal)),
        (("1.5", Decimal32(2, 1)), ("1.500", Decimal128(38, 3)), Some(Equal)),
        (("-1.01", Decimal64(9, 2)), ("-1", Int8), Some(Less)),
        (
            ("2020-01-01", Date32),
            ("2020-01-01T00:00:00.001", Timestamp(TimeUnit::Millisecond, None)),
            Some(Less),
        ),
    ] {
        let columns = [parsed(a, &left), parsed(b, &right)];
        let reversed = ordering.map(std::cmp::Ordering::reverse);
        check(&rig, &compared(&col("c0"), &col("c1")), &columns, &UInt8Array::from(vec![bits_of(ordering)]));
        check(&rig, &compared(&col("c1"), &col("c0")), &columns, &UInt8Array::from(vec![bits_of(reversed)]));
    }
}

fn times_are_converted_to_the_finer_unit(device: &Device) {
    let rig = Rig::new(device);
    let instants: [ArrayRef; 1] =
        [Arc::new(TimestampMillisecondArray::from(vec![5]).with_timezone("Asia/Tokyo"))];
    let later = TimestampMillisecondArray::from(vec![2005]).with_timezone("Asia/Tokyo");
    check(&rig, &(col("c0") + lit(DurationSecondArray::new_scalar(2))), &instants, &later);
    let later = TimestampNanosecondArray::from(vec![5_000_002]).with_timezone("Asia/Tokyo");
    check(&rig, &(col("c0") + lit(DurationNanosecondArray::new_scalar(2))), &instants, &later);
    let far: [ArrayRef; 2] = [
        Arc::new(TimestampSecondArray::from(vec![1 << 40])),
        Arc::new(TimestampNanosecondArray::from(vec![0])),
    ];
    assert_fails(run(&rig, &(col("c0") - col("c1")), &far), ErrorKind::Arithmetic, "overflow in row 0");
}

fn zoned_and_naive_timestamps_do_not_mix(device: &Device) {
    let rig = Rig::new(device);
    let naive = TimestampSecondArray::from(vec![0]);
    let columns: [ArrayRef; 2] = [Arc::new(naive.clone().with_timezone("-05:00")), Arc::new(naive.clone())];
    for other in [col("c1"), lit(Scalar::new(naive))] {
        for expr in [col("c0") - other.clone(), other.clone().lt(col("c0")), col("c0").fill_null(other)] {
            assert_fails(run(&rig, &expr, &columns), ErrorKind::InvalidArgument, "time zone");
        }
    }
}

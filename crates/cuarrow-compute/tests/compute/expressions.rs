//! The operators of expressions: arithmetic, comparisons and logic.

use std::cmp::Ordering;

use arrow_arith::{boolean, numeric};
use arrow_cast::cast;
use arrow_ord::cmp;
use arrow_schema::ArrowError;
use arrow_select::nullif::nullif;
use arrow_select::zip::zip;

use crate::support::*;

device_tests![
    checked_arithmetic_is_as_in_arrow,
    wrapping_arithmetic_is_as_in_arrow,
    times_add_and_subtract_as_in_arrow,
    comparisons_are_as_in_the_model,
    short_expressions_are_right_in_thousands_of_rows,
    an_error_names_the_first_of_thousands_of_rows,
    floor_division_is_as_in_python,
    an_error_counts_only_in_the_rows_that_are_selected,
    logic_and_nulls_are_as_in_arrow,
    a_product_is_rounded_before_it_is_added_at_every_length,
    literals_and_names_cause_no_recompile: cuda,
    what_cannot_fail_does_not_wait: cuda,
    mistakes_are_errors_that_name_the_type,
    long_chains_work_up_to_the_stated_limit,
];

type Oracle = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;
type Operator = fn(Expr, Expr) -> Expr;

const CHECKED: [(Operator, Oracle); 5] = [
    (|a, b| a + b, numeric::add),
    (|a, b| a - b, numeric::sub),
    (|a, b| a * b, numeric::mul),
    (|a, b| a / b, numeric::div),
    (|a, b| a % b, numeric::rem),
];

fn numbers() -> Vec<DataType> {
    data_types().into_iter().filter(|data_type| data_type.is_integer() || data_type.is_floating()).collect()
}

/// Values at the edges of every numeric type, as far as this one has them, and a null.
pub fn edge_values(data_type: &DataType) -> ArrayRef {
    let powers = [7, 8, 15, 16, 31, 32, 63, 64].map(|power| 1_i128 << power);
    let whole =
        powers.into_iter().flat_map(|power| [power - 1, power, -power, -power - 1]).chain([0, 1, -1, 3]);
    let whole = whole.map(|value| value.to_string());
    let floats = ["-0.0", "-0.9", "127.9", "-128.9", "255.5", "1e-42", "1e300", "inf", "-inf", "NaN", "-NaN"];
    let text: StringArray = whole.chain(floats.map(String::from)).map(Some).collect();
    let values = cast(&text, data_type).unwrap();
    let values = arrow_select::filter::filter(&values, &boolean::is_not_null(&values).unwrap()).unwrap();
    arrow_select::concat::concat(&[&values, &new_null_array(data_type, 1)]).unwrap()
}

/// Every pair of some values.
fn pairs(values: &ArrayRef) -> [ArrayRef; 2] {
    let len = values.len() as u32;
    let pick = |at: &dyn Fn(u32) -> u32| {
        arrow_select::take::take(values, &UInt32Array::from_iter_values((0..len * len).map(at)), None)
    };
    [pick(&|row| row / len).unwrap(), pick(&|row| row % len).unwrap()]
}

pub fn run(rig: &Rig, expr: &Expr, columns: &[ArrayRef]) -> Result<ArrayRef> {
    evaluate(expr, &rig.upload_batch(&batch_of(columns)), &rig.ctx, &rig.out)?.to_host(&rig.ctx)
}

#[track_caller]
pub fn check(rig: &Rig, expr: &Expr, columns: &[ArrayRef], expected: &dyn Array) {
    let found = run(rig, expr, columns).unwrap();
    assert_eq!((found.data_type(), found.len()), (expected.data_type(), expected.len()));
    let pairs = || cells(&found).into_iter().zip(cells(expected));
    if let Some(row) = pairs().position(|(a, b)| a != b && !(a.is_nan() && b.is_nan())) {
        let show = |array: &dyn Array| array.slice(row, 1);
        let inputs: Vec<_> = columns.iter().map(|column| show(column)).collect();
        panic!("{expr:?} of {inputs:?} is {:?}, not {:?}", show(&found), show(expected));
    }
}

/// The rows on which arrow-rs succeeds must agree together, and some on which it fails must each fail.
fn check_arithmetic(rig: &Rig, expr: &Expr, oracle: Oracle, [a, b]: &[ArrayRef; 2]) {
    let fails = |row| oracle(&a.slice(row, 1), &b.slice(row, 1)).is_err();
    let skipped: BooleanArray = (0..a.len()).map(|row| Some(fails(row))).collect();
    let sound = nullif(a, &skipped).unwrap();
    check(rig, expr, &[sound.clone(), b.clone()], &oracle(&sound, b).unwrap());
    let failing: Vec<_> = (0..a.len()).filter(|&row| fails(row)).collect();
    let on_device = rig.upload_batch(&batch_of(&[a.clone(), b.clone()]));
    for &row in failing.iter().step_by(failing.len() / 20 + 1) {
        let words = match oracle(&a.slice(row, 1), &b.slice(row, 1)) {
            Err(ArrowError::DivideByZero) => "division by zero",
            _ => "overflow",
        };
        assert_fails(
            evaluate(expr, &on_device.slice(row, 1).unwrap(), &rig.ctx, &rig.out),
            ErrorKind::Arithmetic,
            words,
        );
    }
}

fn checked_arithmetic_is_as_in_arrow(device: &Device) {
    let rig = Rig::new(device);
    for data_type in numbers() {
        let operands = pairs(&edge_values(&data_type));
        for (operator, oracle) in CHECKED {
            check_arithmetic(&rig, &operator(col("c0"), col("c1")), oracle, &operands);
        }
        if !data_type.is_unsigned_integer() {
            let values = edge_values(&data_type);
            check_arithmetic(&rig, &-col("c0"), |a, _| numeric::neg(a.get().0), &[values.clone(), values]);
        }
    }
}

fn wrapping_arithmetic_is_as_in_arrow(device: &Device) {
    let rig = Rig::new(device);
    for data_type in numbers().into_iter().filter(DataType::is_integer) {
        let [a, b] = pairs(&edge_values(&data_type));
        let expr =
            col("c0").wrapping_mul(col("c1")).wrapping_add(col("c0")).wrapping_sub(col("c1")).wrapping_neg();
        let sum = numeric::add_wrapping(&numeric::mul_wrapping(&a, &b).unwrap(), &a).unwrap();
        check(
            &rig,
            &expr,
            &[a, b.clone()],
            &numeric::neg_wrapping(&numeric::sub_wrapping(&sum, &b).unwrap()).unwrap(),
        );
    }
}

fn times_add_and_subtract_as_in_arrow(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let (instant, span) =
        (Timestamp(TimeUnit::Millisecond, Some("+01:00".into())), Duration(TimeUnit::Millisecond));
    let [add, subtract, ..] = CHECKED;
    for (left, (operator, oracle), right) in [
        (&instant, subtract, &Timestamp(TimeUnit::Millisecond, Some("-05:00".into()))),
        (&instant, add, &span),
        (&span, add, &instant),
        (&instant, subtract, &span),
        (&span, (Expr::wrapping_add as Operator, numeric::add as Oracle), &span),
        (&span, (|a, _| -a, |a, _| numeric::neg(a.get().0)), &span),
        (&Date32, subtract, &Date32),
        (&Date64, subtract, &Date64),
    ] {
        let [a, b] = pairs(&edge_values(if left == &Date32 { &Int32 } else { &Int64 }));
        let operands = [cast(&a, left).unwrap(), cast(&b, right).unwrap()];
        check_arithmetic(&rig, &operator(col("c0"), col("c1")), oracle, &operands);
    }
}

/// All six comparisons, as the bits of one byte.
pub fn compared(a: &Expr, b: &Expr) -> Expr {
    let comparisons = [Expr::eq, Expr::not_eq, Expr::lt, Expr::lt_eq, Expr::gt, Expr::gt_eq];
    let bits = comparisons.into_iter().map(|compare| compare(a.clone(), b.clone()).cast(DataType::UInt8));
    bits.reduce(|high, bit| high.wrapping_mul(lit(2)).wrapping_add(bit)).unwrap()
}

/// The byte that [`compared`] gives for an ordering, where `None` stands for NaN.
pub fn bits_of(ordering: Option<Ordering>) -> u8 {
    match ordering {
        Some(Ordering::Equal) => 0b10_01_01,
        Some(Ordering::Less) => 0b01_11_00,
        Some(Ordering::Greater) => 0b01_00_11,
        None => 0b01_00_00,
    }
}

fn compared_by_model<'a>(pairs: impl Iterator<Item = (&'a Cell, &'a Cell)>) -> UInt8Array {
    pairs.map(|(a, b)| (*a != Cell::Null && *b != Cell::Null).then(|| bits_of(a.compare(b)))).collect()
}

pub fn comparable() -> impl Iterator<Item = DataType> {
    let values = |data_type: &DataType| {
        if let DataType::Dictionary(_, values) = data_type { *values.clone() } else { data_type.clone() }
    };
    flat_types()
        .into_iter()
        .filter(move |data_type| !matches!(values(data_type), DataType::Null | DataType::Interval(_)))
}

fn comparisons_are_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    for data_type in comparable() {
        let values = if numbers().contains(&data_type) {
            edge_values(&data_type)
        } else {
            Generator::new(3).array(&data_type, 25)
        };
        let [a, b] = pairs(&values);
        let on_device = rig.upload_batch(&batch_of(&[a.clone(), b.clone()])).slice(3, a.len() - 3).unwrap();
        let (a, b) = (a.slice(3, on_device.num_rows()), b.slice(3, on_device.num_rows()));
        let found = rig.download(evaluate(&compared(&col("c0"), &col("c1")), &on_device, &rig.ctx, &rig.out));
        assert_eq!(*found, compared_by_model(cells(&a).iter().zip(&cells(&b))), "{data_type}");
        if !data_type.is_integer() && !data_type.is_temporal() {
            for one in (0..6).map(|row| Scalar::new(values.slice(row, 1))) {
                let found = rig.download(evaluate(
                    &compared(&lit(one.clone()), &col("c1")),
                    &on_device,
                    &rig.ctx,
                    &rig.out,
                ));
                let expected = compared_by_model(cells(one.get().0).iter().cycle().zip(&cells(&b)));
                assert_eq!(*found, expected, "{data_type}");
            }
        }
    }
}

/// A GPU runs a short expression over whole tiles of up to 1,024 rows, and over the remaining rows in a second loop.
fn short_expressions_are_right_in_thousands_of_rows(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(2));
    let words = DataType::Dictionary(DataType::Int16.into(), DataType::Utf8.into());
    let fixed_width = [DataType::Boolean, DataType::Int8, DataType::Decimal256(40, 2)];
    for data_type in fixed_width.into_iter().chain([DataType::Utf8, DataType::BinaryView, words]) {
        let values = Generator::new(5).null_share(0.2).array(&data_type, 12);
        let rows = UInt32Array::from_iter_values((0..2600).map(|_| random.random_range(0..12)));
        let whole = arrow_select::take::take(&values, &rows, None).unwrap();
        let (on_device, [a, b]) = (rig.upload_array(&whole), [3, 37].map(|first| whole.slice(first, 2500)));
        let columns = [3, 37].map(|first| on_device.slice(first, 2500).unwrap());
        let batch =
            DeviceRecordBatch::try_new(batch_of(&[a.clone(), b.clone()]).schema(), columns.into()).unwrap();
        let (x, y) = (|| col("c0"), || col("c1"));
        let outputs = [("equal", x().eq(y())), ("unequal", x().not_eq(y())), ("less", x().lt(y()))];
        let found = select(&batch, &outputs, None, &rig.ctx, &rig.out).unwrap().to_host(&rig.ctx).unwrap();
        let oracles = [cmp::eq, cmp::neq, cmp::lt];
        for (found, oracle) in found.columns().iter().zip(oracles) {
            assert_eq!(found.as_boolean(), &oracle(&a, &b).unwrap(), "{data_type}");
        }
    }
}

fn an_error_names_the_first_of_thousands_of_rows(device: &Device) {
    let rig = Rig::new(device);
    for row in ["5", "800", "1,023", "1,024", "2,047", "2,048", "2,499"] {
        let first: i32 = row.replace(',', "").parse().unwrap();
        let divisors = Arc::new(Int32Array::from_iter_values((0..2500).map(|at| i32::from(at < first))));
        let found = run(&rig, &(lit(12) / col("c0")), &[divisors]);
        assert_fails(found, ErrorKind::Arithmetic, &format!("division by zero in row {row}"));
    }
}

fn floor_division_is_as_in_python(device: &Device) {
    let rig = Rig::new(device);
    let (quotient, rest) = (col("c0").floor_div(col("c1")), col("c0").floor_mod(col("c1")));
    let integers = |values: &[i8]| Arc::new(Int8Array::from(values.to_vec())) as ArrayRef;
    let operands = [integers(&[7, -7, 7, -7, -6, -128]), integers(&[2, 2, -2, -2, 3, 127])];
    check(&rig, &quotient, &operands, &integers(&[3, -4, -4, 3, -2, -2]));
    check(&rig, &rest, &operands, &integers(&[1, 1, -1, -1, 0, 126]));
    check(&rig, &rest, &[integers(&[-128]), integers(&[-1])], &integers(&[0]));
    let kind = ErrorKind::Arithmetic;
    assert_fails(
        run(&rig, &quotient, &[integers(&[1, -128]), integers(&[1, -1])]),
        kind,
        "overflow in row 1",
    );
    assert_fails(run(&rig, &rest, &[integers(&[1]), integers(&[0])]), kind, "division by zero in row 0");

    let floats = |values: &[f64]| Arc::new(Float64Array::from(values.to_vec())) as ArrayRef;
    let operands = [floats(&[1.0, -7.5, 6.0, -1.0]), floats(&[0.1, 2.0, -3.0, f64::INFINITY])];
    check(&rig, &quotient, &operands, &floats(&[9.0, -4.0, -2.0, -1.0]));
    check(&rig, &rest, &operands, &floats(&[0.099_999_999_999_999_95, 0.5, -0.0, f64::INFINITY]));
    let ratio = col("c0").true_div(col("c1"));
    check(&rig, &ratio, &[integers(&[1, -1]), integers(&[2, 0])], &floats(&[0.5, f64::NEG_INFINITY]));
}

fn an_error_counts_only_in_the_rows_that_are_selected(device: &Device) {
    let rig = Rig::new(device);
    let columns: [ArrayRef; 2] =
        [Arc::new(Int32Array::from(vec![4, 0, 3])), Arc::new(Int32Array::from(vec![None, Some(7), None]))];
    let share = || lit(12) / col("c0");
    check(
        &rig,
        &if_else(col("c0").eq(lit(0)), lit(-1), share()),
        &columns,
        &Int32Array::from(vec![3, -1, 4]),
    );
    check(&rig, &col("c1").fill_null(share()), &columns, &Int32Array::from(vec![3, 7, 4]));
    for expr in [if_else(col("c0").lt(lit(4)), share(), lit(0)), if_else(share().gt(lit(0)), lit(1), lit(1))]
    {
        assert_fails(run(&rig, &expr, &columns), ErrorKind::Arithmetic, "division by zero in row 1");
    }
}

fn logic_and_nulls_are_as_in_arrow(device: &Device) {
    let rig = Rig::new(device);
    let flags = pairs(&(Arc::new(BooleanArray::from(vec![Some(true), None, Some(false)])) as ArrayRef));
    let (a, b) = (flags[0].as_boolean(), flags[1].as_boolean());
    check(&rig, &col("c0").and(col("c1")), &flags, &boolean::and_kleene(a, b).unwrap());
    check(
        &rig,
        &col("c0").or(!col("c1")),
        &flags,
        &boolean::or_kleene(a, &boolean::not(b).unwrap()).unwrap(),
    );
    for data_type in [DataType::Boolean, DataType::Float16, DataType::Date64] {
        let (batch, _) = rig.batch(&[data_type.clone(), data_type, DataType::Boolean], 99, 0.4);
        let (x, y, condition) = (batch.column(0), batch.column(1), batch.column(2).as_boolean());
        check(
            &rig,
            &if_else(col("c2"), col("c0"), col("c1")),
            batch.columns(),
            &zip(condition, x, y).unwrap(),
        );
        let filled = zip(&boolean::is_null(x).unwrap(), y, x).unwrap();
        check(&rig, &col("c0").fill_null(col("c1")), batch.columns(), &filled);
    }
    let keyed = |values| DataType::Dictionary(DataType::UInt8.into(), Box::new(values));
    let list = DataType::new_list(DataType::Int8, true);
    for data_type in [DataType::Null, DataType::Utf8View, list.clone(), keyed(DataType::Utf8), keyed(list)] {
        let (batch, _) = rig.batch(&[data_type], 99, 0.4);
        check(
            &rig,
            &col("c0").is_not_null(),
            batch.columns(),
            &boolean::is_not_null(batch.column(0)).unwrap(),
        );
    }
}

fn a_product_is_rounded_before_it_is_added_at_every_length(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    for (rows, nulls) in lengths_and_null_shares() {
        let mut column = |_| -> ArrayRef {
            Arc::new(
                (0..rows + 1)
                    .map(|_| Some(random.random::<f64>()).filter(|_| !random.random_bool(nulls)))
                    .collect::<Float64Array>(),
            )
        };
        let whole = batch_of(&[0, 1, 2].map(&mut column));
        let (on_device, batch) = (rig.upload_batch(&whole).slice(1, rows).unwrap(), whole.slice(1, rows));
        let sum =
            numeric::add(&numeric::mul(batch.column(0), batch.column(1)).unwrap(), batch.column(2)).unwrap();
        let expr = col("c0") * col("c1") + col("c2");
        assert_eq!(&rig.download(evaluate(&expr, &on_device, &rig.ctx, &rig.out)), &sum);
        let above = rig.download(evaluate(&expr.gt(lit(1)), &on_device, &rig.ctx, &rig.out));
        assert_eq!(*above, cmp::gt(&sum, &Float64Array::new_scalar(1.0)).unwrap());
    }
}

fn literals_and_names_cause_no_recompile(device: &Device) {
    let rig = Rig::new(device);
    let matches = |name: &str, word: &str, number: Option<i64>| {
        let columns: [(_, ArrayRef); 2] =
            [(name, Arc::new(StringArray::from(vec!["a"]))), ("n", Arc::new(Int64Array::from(vec![2])))];
        let batch = rig.upload_batch(&RecordBatch::try_from_iter(columns).unwrap());
        let expr = col(name).eq(lit(word)).or(col("n").eq(lit(Scalar::new(Int64Array::from(vec![number])))));
        rig.download(evaluate(&expr, &batch, &rig.ctx, &rig.out)).as_boolean().iter().next().unwrap()
    };
    assert_eq!(matches("word", "a", Some(1)), Some(true));
    let before = inspect::compilations();
    assert_eq!(matches("\"); #error", &"b".repeat(5000), Some(3)), Some(false));
    assert_eq!(matches("", "", None), None);
    assert_eq!(inspect::compilations(), before);
}

fn what_cannot_fail_does_not_wait(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let batch = record_batch!(("x", Int32, [1, 2, 3]), ("word", Utf8View, ["a", "b", "c"])).unwrap();
    let batch = DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp()).unwrap();
    let add = |number: i32, word: String| {
        let expr = if_else(col("word").eq(lit(word)), lit(0), col("x").wrapping_add(lit(number)));
        let result = evaluate(&expr, &batch, &ctx, ctx.temp()).unwrap();
        (sum(&result, &ctx, ctx.temp()).unwrap(), result)
    };
    // Loading a module may wait for the whole device.
    add(0, "a".into());
    let stall = Stall::new(ctx.stream()).unwrap();
    let (total, result) = add(1, "none".into());
    drop(std::hint::black_box((0..1000).map(|len| vec![b'a'; len]).collect::<Vec<_>>()));
    assert!(!ctx.stream().record().unwrap().is_complete().unwrap());
    drop(stall);
    assert_eq!(*result.to_host(&ctx).unwrap(), Int32Array::from(vec![2, 3, 4]));
    assert_eq!(*total.to_host(&ctx).unwrap(), Int64Array::from(vec![9]));
}

fn mistakes_are_errors_that_name_the_type(device: &Device) {
    use DataType::*;
    use ErrorKind::{InvalidArgument, Unsupported};
    let rig = Rig::new(device);
    let (batch, _) =
        rig.batch(&[UInt8, Int64, Utf8, Decimal128(9, 2), DataType::new_list(Int8, true), Date32], 4, 0.0);
    for (expr, kind, words) in [
        (col("nowhere"), InvalidArgument, "there is no column \"nowhere\""),
        (col("c0").lt(col("c5")), InvalidArgument, "the operands are UInt8 and Date32: cast"),
        (col("c0").gt(lit("1")), InvalidArgument, "the literal 1 (Utf8) does not fit UInt8"),
        (col("c2") + col("c2"), Unsupported, "Utf8 cannot be used in arithmetic"),
        (col("c3") % lit(2), Unsupported, "decimals cannot be divided exactly"),
        (col("c4").eq(col("c4")), Unsupported, "List(Int8) cannot be compared"),
        (col("c5") + col("c5"), Unsupported, "Add on Date32 and Date32"),
        (-col("c0"), Unsupported, "UInt8 cannot be negated"),
        (!col("c1"), Unsupported, "Int64 cannot be used as a condition"),
        (col("c2").fill_null(lit("")), Unsupported, "Utf8 cannot be filled in"),
        (col("c1").cast(Utf8), Unsupported, "Int64 cannot be cast to Utf8"),
        (lit("text"), Unsupported, "Utf8 cannot be the result"),
    ] {
        assert_fails(run(&rig, &expr, batch.columns()), kind, words);
    }
}

fn long_chains_work_up_to_the_stated_limit(device: &Device) {
    let rig = Rig::new(device);
    let any_of =
        |count: i32| (0..count).map(|at| col("c0").eq(lit(3 * at))).reduce(|rest, one| one.or(rest)).unwrap();
    let column: [ArrayRef; 1] = [Arc::new(Int32Array::from(vec![0, 1, 897, 900]))];
    check(&rig, &any_of(300), &column, &BooleanArray::from(vec![true, false, true, false]));
    let doubled = (0..100).fold(col("c0"), |expr, _| expr.clone() + expr);
    for expr in [any_of(50_000), doubled] {
        assert_fails(run(&rig, &expr, &column), ErrorKind::Unsupported, "4,096 operands and operators");
    }
}

/// Expressions that between them use every operator on every kind of value.
pub fn one_of_each() -> Vec<(Expr, Schema)> {
    let types: Vec<_> = numbers().into_iter().chain([DataType::Boolean]).collect();
    let arithmetic = numbers().into_iter().enumerate().map(|(index, data_type)| {
        let own = col(format!("c{index}"));
        let cast = (0..types.len()).map(|from| col(format!("c{from}")).cast(data_type.clone()));
        let mixed = cast
            .zip(CHECKED.iter().cycle())
            .fold(own.clone(), |all, (next, (operator, _))| operator(all, next));
        let floors = own.clone().floor_div(own.clone()).floor_mod(col("c0").try_cast(data_type)).trunc();
        if_else(!own.clone().is_null(), mixed, floors.wrapping_neg()).fill_null(own).cast(DataType::Boolean)
    });
    let ordered: Vec<_> = comparable().collect();
    let comparisons = ordered.iter().enumerate().map(|(index, data_type)| {
        col(format!("c{index}")).lt(lit(Scalar::new(Generator::new(0).null_share(0.0).array(data_type, 1))))
    });
    let exact = [
        DataType::Int64,
        DataType::UInt64,
        DataType::Float64,
        DataType::Decimal32(5, 2),
        DataType::Decimal256(40, 0),
    ];
    let mixed = [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1), (0, 3), (1, 4), (3, 4)]
        .map(|(a, b)| col(format!("c{a}")).lt(col(format!("c{b}"))));
    vec![
        (mixed.into_iter().reduce(Expr::or).unwrap(), schema_of(&exact)),
        (arithmetic.reduce(Expr::and).unwrap(), schema_of(&types)),
        (comparisons.reduce(Expr::or).unwrap(), schema_of(&ordered)),
    ]
}

//! Expressions with several outputs: `select`, `with_columns`, and `filter` by an expression.

use crate::support::*;

device_tests![
    select_is_a_filter_of_each_expression,
    an_error_counts_only_in_the_rows_that_are_kept,
    with_columns_replaces_adds_and_shares,
    a_row_of_a_result_is_an_operand,
    select_and_with_columns_keep_the_contract,
    mistakes_name_the_column,
];

fn select_is_a_filter_of_each_expression(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let wide = col("c0").cast(Int64) * col("c1");
    let columns =
        [("list", col("c2")), ("wide", wide.clone()), ("is_big", wide.gt(lit(1000))), ("own", col("c1"))];
    for (rows, nulls) in lengths_and_null_shares() {
        let (batch, on_device) = rig.batch(&[Int16, Int8, DataType::new_list(Utf8, true)], rows, nulls);
        let (a, b) =
            (batch.column(0).as_primitive::<Int16Type>(), batch.column(1).as_primitive::<Int8Type>());
        let wide: Int64Array = a.iter().zip(b).map(|(a, b)| Some(i64::from(a?) * i64::from(b?))).collect();
        let is_big: BooleanArray = wide.iter().map(|wide| Some(wide? > 1000)).collect();
        let arrays = [batch.column(2).clone(), Arc::new(wide), Arc::new(is_big), batch.column(1).clone()];
        let named = columns.iter().zip(arrays).map(|((name, _), array)| (name, array, true));
        let all = Table::of(&RecordBatch::try_from_iter_with_nullable(named).unwrap());
        rig.assert_rows(select(&on_device, &columns, None, &rig.ctx, &rig.out), &all);

        let kept = || (0..rows).filter(|&row| b.is_valid(row) && b.value(row) > 0).map(Some);
        let predicate = col("c1").gt(lit(0));
        rig.assert_rows(
            select(&on_device, &columns, Some(&predicate), &rig.ctx, &rig.out),
            &all.pick(kept()),
        );
        rig.assert_rows(filter(&on_device, &predicate, &rig.ctx, &rig.out), &Table::of(&batch).pick(kept()));
    }
}

fn fractions(rig: &Rig) -> DeviceRecordBatch {
    rig.upload_batch(
        &record_batch!(("d", Int32, [7, 8, -9, 10]), ("m", Int32, [Some(2), Some(0), Some(2), None]))
            .unwrap(),
    )
}

fn an_error_counts_only_in_the_rows_that_are_kept(device: &Device) {
    let rig = Rig::new(device);
    let (batch, quotient) = (fractions(&rig), [("q", col("d").floor_div(col("m")))]);
    let quotients = |predicate: Expr| select(&batch, &quotient, Some(&predicate), &rig.ctx, &rig.out);
    rig.assert_same(quotients(col("m").not_eq(lit(0))), &record_batch!(("q", Int32, [3, -5])).unwrap());
    // The row is counted in the input.
    assert_fails(quotients(col("d").gt(lit(7))), ErrorKind::Arithmetic, "row 1");
    let guarded = if_else(col("m").not_eq(lit(0)), quotient[0].1.clone(), lit(0));
    assert_eq!(
        *rig.download(evaluate(&guarded, &batch, &rig.ctx, &rig.out)),
        Int32Array::from(vec![3, 0, -5, 0])
    );
}

fn with_columns_replaces_adds_and_shares(device: &Device) {
    let rig = Rig::new(device);
    let (batch, columns) = (fractions(&rig), [("old", col("d")), ("d", col("d") + lit(1))]);
    let result = with_columns(&batch, &columns, &rig.ctx, &rig.out).unwrap();
    let address = |batch: &DeviceRecordBatch| batch.columns()[1].buffers()[0].address();
    assert_eq!(address(&result), address(&batch));
    let expected = record_batch!(
        ("d", Int32, [8, 9, -8, 11]),
        ("m", Int32, [Some(2), Some(0), Some(2), None]),
        ("old", Int32, [7, 8, -9, 10])
    );
    rig.assert_same(Ok(result), &expected.unwrap());
}

fn a_row_of_a_result_is_an_operand(device: &Device) {
    let rig = Rig::new(device);
    let batch = fractions(&rig);
    let total = sum(&batch.columns()[0], &rig.ctx, &rig.out).unwrap();
    let share = |total| evaluate(&col("d").true_div(scalar(total)), &batch, &rig.ctx, &rig.out);
    assert_eq!(*rig.download(share(&total)), Float64Array::from(vec![0.4375, 0.5, -0.5625, 0.625]));
    let null = batch.columns()[1].slice(3, 1).unwrap();
    assert_eq!(rig.download(share(&null)).null_count(), 4);
    assert_fails(share(&batch.columns()[0]), ErrorKind::InvalidArgument, "one row");
}

fn select_and_with_columns_keep_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let (batch, predicate) = (fractions(&rig), col("m").gt(lit(0)));
    let columns = [("d", col("d")), ("sum", col("d") + col("m")), ("known", col("m").is_in([0, 2]))];
    assert_resource_contract(device, |ctx, out| select(&batch, &columns, Some(&predicate), ctx, out));
    assert_resource_contract(device, |ctx, out| with_columns(&batch, &columns, ctx, out));
    assert_resource_contract(device, |ctx, out| filter(&batch, &predicate, ctx, out));
}

fn mistakes_name_the_column(device: &Device) {
    use ErrorKind::{Arithmetic, InvalidArgument};
    let rig = Rig::new(device);
    let batch = fractions(&rig);
    let run = |columns: &[(&str, Expr)], predicate: Option<Expr>| {
        select(&batch, columns, predicate.as_ref(), &rig.ctx, &rig.out)
    };
    assert_fails(
        run(&[("a", col("d")), ("a", col("m"))], None),
        InvalidArgument,
        "two columns are named \"a\"",
    );
    assert_fails(run(&[("a", col("d") + lit(1)), ("b", col("d") / col("m"))], None), Arithmetic, "\"b\"");
    assert_fails(run(&[("a", col("d"))], Some(col("m"))), InvalidArgument, "Int32");
}

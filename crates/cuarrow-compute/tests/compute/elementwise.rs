//! `Elementwise`, with every type of input and output.

use crate::support::*;

device_tests![
    a_row_is_null_if_any_input_is,
    a_null_under_two_dictionaries_is_null,
    every_flat_type_is_copied_or_refused,
    text_is_read_in_every_layout,
    lists_are_read_in_every_layout,
    lists_are_written_with_their_null_items,
    scalars_cause_no_recompile,
    a_multiply_and_an_add_round_twice,
    a_function_keeps_the_contract_and_compiles_once,
    pushing_keeps_the_contract,
    bytes_that_are_not_text_are_an_error,
    inputs_are_checked,
];

pub const UPPER: &str =
    "for (i64 i = 0; i < s.len; i++) out.push(s[i] >= 'a' && s[i] <= 'z' ? s[i] - 32 : s[i]);";
pub const WORDS: &str = "for (i64 start = 0, at = 0; at <= s.len; at++) {
  if (at < s.len && s[at] != ' ') continue;
  if (at == start) out.push_null();
  else out.push(Bytes{s.data + start, at - start});
  start = at + 1;
}";

fn a_row_is_null_if_any_input_is(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let out = Poison::new(ctx.temp());
    let inputs = [("flag", DataType::Boolean), ("a", DataType::Int16), ("b", DataType::UInt8)];
    let pick = try_function(&inputs, "flag ? a : b", DataType::Int64).unwrap();
    let less = try_function(&inputs[1..], "a < b", DataType::Boolean).unwrap();
    for (len, nulls) in LENGTHS.into_iter().flat_map(|len| [(len, 0.0), (len, 0.2), (len.min(300), 1.0)]) {
        let [(flag, flag_there), (a, a_there), (b, b_there)] =
            [DataType::Boolean, DataType::Int16, DataType::UInt8]
                .map(|data_type| generated(&data_type, len, nulls, &ctx));
        let pairs = || {
            a.as_primitive::<Int16Type>()
                .iter()
                .zip(b.as_primitive::<UInt8Type>())
                .map(|(a, b)| Some((i64::from(a?), i64::from(b?))))
        };
        let picked: Int64Array = flag
            .as_boolean()
            .iter()
            .zip(pairs())
            .map(|(flag, pair)| Some(if flag? { pair?.0 } else { pair?.1 }))
            .collect();
        let compared: BooleanArray = pairs().map(|pair| pair.map(|(a, b)| a < b)).collect();
        let apply = |function: &Elementwise, inputs: &[_]| {
            function.apply(inputs, &ctx, &out).unwrap().to_host(&ctx).unwrap()
        };
        assert!(apply(&pick, &[&flag_there, &a_there, &b_there]).as_primitive() == &picked, "{len} {nulls}");
        assert!(apply(&less, &[&a_there, &b_there]).as_boolean() == &compared, "{len} {nulls}");
    }
    out.check().unwrap();
}

fn a_null_under_two_dictionaries_is_null(device: &Device) {
    let rig = Rig::new(device);
    let inner =
        DictionaryArray::new(Int8Array::from(vec![1, 0]), Arc::new(Int32Array::from(vec![Some(5), None])));
    let outer = DictionaryArray::new(Int8Array::from(vec![0, 1]), Arc::new(inner));
    let copy = try_function(&[("x", outer.data_type().clone())], "x", DataType::Int32).unwrap();
    let found = rig.download(copy.apply(&[&rig.upload_array(&outer)], &rig.ctx, &rig.out));
    assert_eq!(*found, Int32Array::from(vec![None, Some(5)]));
}

fn every_flat_type_is_copied_or_refused(device: &Device) {
    use DataType::*;
    let (rig, mut refused) = (Rig::new(device), vec![]);
    for data_type in flat_types().into_iter().filter(|data_type| !matches!(data_type, Dictionary(..))) {
        let (array, on_device) = generated(&data_type, 70, 0.2, &rig.ctx);
        let (source, output) = match data_type {
            Utf8 | LargeUtf8 | Binary | LargeBinary => ("out.push(x);", data_type.clone()),
            Utf8View | BinaryView | FixedSizeBinary(_) => ("out.push(x);", Binary),
            _ => ("x", data_type.clone()),
        };
        match try_function(&[("x", data_type.clone())], source, output) {
            Ok(copy) => {
                assert_eq!(cells(&rig.download(copy.apply(&[&on_device], &rig.ctx, &rig.out))), cells(&array))
            }
            failed => {
                assert_fails(failed, ErrorKind::Unsupported, &data_type.to_string());
                refused.push(data_type);
            }
        }
    }
    refused.retain(|data_type| !matches!(data_type, Null | Float16 | Decimal256(..) | Interval(_)));
    assert_eq!(refused, []);
}

fn text_is_read_in_every_layout(device: &Device) {
    use DataType::*;
    let (rig, upper) = (Rig::new(device), try_function(&[("s", Utf8)], UPPER, Utf8).unwrap());
    for data_type in [Utf8, LargeUtf8, Utf8View, Dictionary(Int16.into(), Utf8.into())] {
        for (rows, nulls) in lengths_and_null_shares() {
            let (words, on_device) = generated(&data_type, rows, nulls, &rig.ctx);
            let upper_case = |cell| match cell {
                Cell::Bytes(bytes) => Cell::Bytes(bytes.to_ascii_uppercase()),
                null => null,
            };
            let expected: Vec<_> = cells(&words).into_iter().map(upper_case).collect();
            let found = rig.download(upper.apply(&[&on_device], &rig.ctx, &rig.out));
            assert!(cells(&found) == expected, "{rows} rows of {data_type}");
        }
    }
}

fn lists_are_read_in_every_layout(device: &Device) {
    use DataType::*;
    let (rig, item) = (Rig::new(device), Arc::new(Field::new_list_field(Utf8, true)));
    let source = "for (i64 i = 0; i < words.len; i++) if (words.is_valid(i)) out.push(words[i]); else out.push(\"?\");";
    for data_type in
        [List(item.clone()), LargeList(item.clone()), ListView(item.clone()), FixedSizeList(item, 3)]
    {
        let (lists, on_device) = generated(&data_type, 300, 0.2, &rig.ctx);
        let join = try_function(&[("words", data_type.clone())], source, LargeUtf8).unwrap();
        let text = |item| if let Cell::Bytes(bytes) = item { bytes } else { b"?".to_vec() };
        let joined = |cell| match cell {
            Cell::Items(items) => Cell::Bytes(items.into_iter().flat_map(text).collect()),
            null => null,
        };
        let expected: Vec<_> = cells(&lists).into_iter().map(joined).collect();
        assert!(
            cells(&rig.download(join.apply(&[&on_device], &rig.ctx, &rig.out))) == expected,
            "{data_type}"
        );
    }
}

fn lists_are_written_with_their_null_items(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let source =
        "for (i64 i = x.len - 1; i >= 0; i--) if (x.is_valid(i)) out.push(x[i]); else out.push_null();";
    let lists = [Boolean, Int16, Decimal128(38, 2), Utf8].map(|item| DataType::new_list(item, true));
    for data_type in lists.into_iter().chain([DataType::new_large_list(LargeBinary, true)]) {
        let reverse = function_of_x(source, data_type.clone());
        for (rows, nulls) in [(0, 0.0), (33, 1.0), (257, 0.0), (5000, 0.3)] {
            let (lists, on_device) = generated(&data_type, rows, nulls, &rig.ctx);
            let mut expected = cells(&lists);
            for cell in &mut expected {
                if let Cell::Items(items) = cell {
                    items.reverse();
                }
            }
            let found = rig.download(reverse.apply(&[&on_device], &rig.ctx, &rig.out));
            assert!(
                found.data_type() == &data_type && cells(&found) == expected,
                "{rows} rows of {data_type}"
            );
        }
    }
}

fn scalars_cause_no_recompile(device: &Device) {
    let process = Peer::spawn_with(device, &[("CUARROW_CACHE_DIR", "")], |device, _| {
        let rig = Rig::new(device);
        let inputs = [("s", DataType::Utf8), ("end", DataType::Utf8), ("times", DataType::UInt8)];
        let source = "out.push(s); for (int i = 0; i < times; i++) out.push(end);";
        let pad = try_function(&inputs, source, DataType::Utf8).unwrap();
        let words = rig.upload_array(&StringArray::from(vec![Some("a"), None, Some("")]));
        let call =
            |end, times| rig.download(pad.call(&[Operand::Column(&words), end, times], &rig.ctx, &rig.out));
        let exclaimed = call(Operand::Literal("!".into()), Operand::Literal(2.into()));
        assert_eq!(*exclaimed, StringArray::from(vec![Some("a!!"), None, Some("!!")]));

        let (compilations, counts) =
            (inspect::compilations(), rig.upload_array(&UInt8Array::from(vec![None, Some(1)])));
        let [null, one] = [0, 1].map(|row| counts.slice(row, 1).unwrap());
        let asked = call(Operand::Literal("?.".into()), Operand::Scalar(&one));
        assert_eq!(*asked, StringArray::from(vec![Some("a?."), None, Some("?.")]));
        assert_eq!(call(Operand::Column(&words), Operand::Scalar(&null)).null_count(), 3);
        assert_eq!(inspect::compilations(), compilations);
    });
    process.join();
}

fn a_multiply_and_an_add_round_twice(device: &Device) {
    let (ctx, near_one) = (ExecContext::new(device).unwrap(), 1.0 + 2_f64.powi(-30));
    let (twice, once) = (near_one * near_one - 1.0, near_one.mul_add(near_one, -1.0));
    let x = upload(&Float64Array::from(vec![near_one]), &ctx);
    let result = function_of_x("x * x - 1", DataType::Float64)
        .apply(&[&x], &ctx, ctx.temp())
        .unwrap()
        .to_host(&ctx)
        .unwrap();
    assert!(twice != once && result.as_primitive::<Float64Type>().value(0) == twice);
}

fn a_function_keeps_the_contract_and_compiles_once(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let (_, x) = generated(&DataType::Float32, 100, 0.2, &ctx);
    let halve = |ctx: &ExecContext, out: &_| function_of_x("x / 2", DataType::Float32).apply(&[&x], ctx, out);
    halve(&ctx, ctx.temp()).unwrap();
    let (compilations, report) = (inspect::compilations(), assert_resource_contract(device, halve));
    assert_eq!(
        (report.out.current_bytes, report.temp.total_bytes, inspect::compilations()),
        (400 + 16, 0, compilations)
    );
}

fn pushing_keeps_the_contract(device: &Device) {
    let (rig, text) = (Rig::new(device), [("s", DataType::Utf8)]);
    let sentences = rig.upload_array(&StringArray::from(vec![Some("to  be"), None, Some("or")]));
    let upper = try_function(&text, UPPER, DataType::Utf8).unwrap();
    let words = try_function(&text, WORDS, DataType::new_list(DataType::Utf8, true)).unwrap();
    for function in [upper, words] {
        assert_resource_contract(device, |ctx, out| function.apply(&[&sentences], ctx, out));
    }
}

fn bytes_that_are_not_text_are_an_error(device: &Device) {
    let rig = Rig::new(device);
    let first_byte = function_of_x("if (x.len) out.push(x[0]);", DataType::Utf8);
    let cut = first_byte
        .apply(&[&rig.upload_array(&StringArray::from(vec!["a", "é"]))], &rig.ctx, &rig.out)
        .unwrap();
    assert_fails(validate(&cut, &rig.ctx), ErrorKind::InvalidData, "UTF");
}

fn inputs_are_checked(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let add =
        try_function(&[("a", DataType::Int8), ("b", DataType::Int8)], "a + b", DataType::Int32).unwrap();
    let (x, wider) =
        (upload(&Int8Array::from(vec![1, 2]), &ctx), upload(&Int32Array::from(vec![1, 2]), &ctx));
    let apply = |inputs: &[&DeviceArray]| add.apply(inputs, &ctx, ctx.temp());
    assert_fails(apply(&[&x]), ErrorKind::InvalidArgument, "was given [Int8]");
    assert_fails(apply(&[&x, &wider]), ErrorKind::InvalidArgument, "was given [Int8, Int32]");
    assert_fails(apply(&[&x, &x.slice(1, 1).unwrap()]), ErrorKind::InvalidArgument, "2 and 1 rows");
    let call = |operands: &[Operand]| add.call(operands, &ctx, ctx.temp());
    assert_fails(
        call(&[Operand::Column(&x), Operand::Literal(300.into())]),
        ErrorKind::InvalidArgument,
        "300",
    );
    assert_fails(
        call(&[Operand::Column(&x), Operand::Scalar(&x)]),
        ErrorKind::InvalidArgument,
        "one row, not 2",
    );
    assert_fails(
        try_function(&[("a b", DataType::Int8)], "1", DataType::Int8),
        ErrorKind::InvalidArgument,
        "\"a b\"",
    );
    assert_fails(
        try_function(&[("a", DataType::Int8)], "", DataType::Utf8View),
        ErrorKind::Unsupported,
        "Utf8View",
    );
    assert_fails(try_function(&[], "1", DataType::Int8), ErrorKind::InvalidArgument, "at least one");
}

//! Uploading, slicing and downloading every type.

use std::collections::HashMap;

use crate::support::*;

device_tests![
    every_type_comes_back_equal,
    a_sliced_batch_of_every_type_comes_back_equal,
    slices_on_the_device_equal_slices_on_the_host,
    a_slice_keeps_its_nulls_where_they_were,
    null_counts_are_exact_or_unknown,
    metadata_survives_and_projection_follows_arrow,
    a_batch_may_have_rows_and_no_columns,
    a_dictionary_may_hold_another,
    accessors_and_formatters_read_no_values,
];

fn every_type_comes_back_equal(device: &Device) {
    let (ctx, out) = setup(device);
    for (seed, (len, nulls)) in
        [(0, 0.2), (1, 0.0), (67, 0.0), (67, 0.3), (67, 1.0), (600, 0.1)].into_iter().enumerate()
    {
        let mut generator = Generator::new(seed as u64).null_share(nulls);
        for data_type in data_types() {
            let array = generator.array(&data_type, len);
            assert_same(&DeviceArray::from_host(&array, &ctx, &out).unwrap().to_host(&ctx).unwrap(), &array);
        }
    }
    assert_eq!(out.usage().current_bytes, 0);
}

fn a_sliced_batch_of_every_type_comes_back_equal(device: &Device) {
    let ((ctx, out), mut generator) = (setup(device), Generator::new(5).null_share(0.3));
    let columns = data_types().into_iter().map(|data_type| ("c", generator.array(&data_type, 80)));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    for (offset, len) in [(0, 80), (16, 0), (8, 1), (24, 41), (3, 70), (72, 8)] {
        let slice = batch.slice(offset, len);
        let back = DeviceRecordBatch::from_host(&slice, &ctx, &out).unwrap().to_host(&ctx).unwrap();
        back.columns().iter().zip(slice.columns()).for_each(|(back, sent)| assert_same(back, sent));
    }
}

fn slices_on_the_device_equal_slices_on_the_host(device: &Device) {
    let ((ctx, out), mut generator) = (setup(device), Generator::new(7));
    for data_type in data_types() {
        let array = generator.array(&data_type, 80);
        let uploaded = DeviceArray::from_host(&array, &ctx, &out).unwrap();
        for (offset, len) in [(0, 0), (80, 0), (13, 0), (79, 1), (8, 16), (3, 70)] {
            assert_same(
                &uploaded.slice(offset, len).unwrap().to_host(&ctx).unwrap(),
                &array.slice(offset, len),
            );
        }
        let twice = uploaded.slice(5, 60).unwrap().slice(6, 41).unwrap();
        assert_same(&twice.ensure_on(&ctx, ctx.temp()).unwrap().to_host(&ctx).unwrap(), &array.slice(11, 41));
    }
}

fn a_slice_keeps_its_nulls_where_they_were(device: &Device) {
    let (ctx, out) = setup(device);
    let words: StringArray = (0..70).map(|row| (row < 68).then(|| row.to_string())).collect();
    let slice =
        DeviceArray::from_host(&words, &ctx, &out).unwrap().slice(45, 25).unwrap().to_host(&ctx).unwrap();
    assert_eq!((0..slice.len()).filter(|&row| slice.is_null(row)).collect::<Vec<_>>(), [23, 24]);
}

fn null_counts_are_exact_or_unknown(device: &Device) {
    let (ctx, out) = setup(device);
    let upload = |array: &dyn Array| DeviceArray::from_host(array, &ctx, &out).unwrap();
    let some = Int32Array::from(vec![None, Some(1), Some(2), None]);
    let counts = |array: DeviceArray| {
        [(0, 4), (1, 2), (1, 0)].map(|(at, len)| array.slice(at, len).unwrap().known_null_count())
    };
    assert_eq!(counts(upload(&some)), [Some(2), None, Some(0)]);
    assert_eq!(counts(upload(&Int32Array::new_null(4))), [Some(4), Some(2), Some(0)]);
    assert_eq!(counts(upload(&NullArray::new(4))), [Some(4), Some(2), Some(0)]);
    let none = upload(&some.slice(1, 2));
    assert!(none.known_null_count() == Some(0) && none.validity().is_none());
}

fn metadata_survives_and_projection_follows_arrow(device: &Device) {
    let (ctx, out) = setup(device);
    let note = |text: &str| HashMap::from([("note".to_owned(), text.to_owned())]);
    let item = Field::new("inner", DataType::Utf8, true).with_metadata(note("nested"));
    let fields = vec![
        Field::new("a", DataType::Int8, false).with_metadata(note("field")),
        Field::new_list("b", item, true),
    ];
    let batch = Generator::new(1).batch(&Arc::new(Schema::new(fields).with_metadata(note("schema"))), 20);
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    assert_eq!(uploaded.to_host(&ctx).unwrap(), batch);
    let narrowed = uploaded.project(&[1, 0, 1]).unwrap().slice(3, 9).unwrap();
    assert_eq!(narrowed.to_host(&ctx).unwrap(), batch.project(&[1, 0, 1]).unwrap().slice(3, 9));
    assert_fails(uploaded.project(&[2]), ErrorKind::InvalidArgument, "2");
    assert_fails(uploaded.slice(15, 6), ErrorKind::InvalidArgument, "6 rows from row 15 of 20");
    assert_fails(uploaded.columns()[0].slice(usize::MAX, 2), ErrorKind::InvalidArgument, "of 20");
}

fn a_batch_may_have_rows_and_no_columns(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = Generator::new(0).batch(&Arc::new(Schema::empty()), 9);
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    assert_eq!(uploaded.slice(2, 5).unwrap().to_host(&ctx).unwrap().num_rows(), 5);
}

fn a_dictionary_may_hold_another(device: &Device) {
    let (ctx, out) = setup(device);
    let dictionary = |values| DataType::Dictionary(DataType::Int8.into(), Box::new(values));
    let array = Generator::new(3).array(&dictionary(dictionary(DataType::Utf8)), 30);
    assert_same(&DeviceArray::from_host(&array, &ctx, &out).unwrap().to_host(&ctx).unwrap(), &array);
}

fn accessors_and_formatters_read_no_values(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = record_batch!(("word", Utf8, [Some("a"), None, Some("ccc")])).unwrap();
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    assert_eq!((uploaded.num_rows(), uploaded.num_columns(), uploaded.device()), (3, 1, Some(device)));
    assert!(uploaded.column_by_name("other").is_none());
    let word = uploaded.column_by_name("word").unwrap();
    assert_eq!((word.len(), word.is_empty(), word.offset(), word.children().len()), (3, false, 0, 0));
    assert_eq!(
        word.validity().into_iter().chain(word.buffers()).map(Buffer::len).collect::<Vec<_>>(),
        [1, 16, 4]
    );
    assert!(format!("{uploaded:#?} {:?}", word.buffers()).contains(&format!("on {device}")));
}

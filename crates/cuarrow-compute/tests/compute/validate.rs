//! `validate`, on arrays whose offsets, keys or text are wrong.

use arrow_schema::UnionMode;
use cuarrow_memory::Statistics;

use crate::support::*;

device_tests![
    valid_arrays_of_every_type_pass,
    bad_contents_are_errors_that_leave_the_device_usable,
    text_is_judged_as_rust_judges_it,
    an_array_is_checked_only_once: cuda,
];

/// The same buffers, as if they came from outside.
fn rebuilt(array: &DeviceArray) -> DeviceArray {
    let (buffers, children) = (array.buffers().to_vec(), array.children().iter().map(rebuilt));
    let rows = array.offset() + array.len();
    let whole =
        DeviceArray::try_new(array.data_type().clone(), rows, array.validity().cloned(), buffers, children);
    whole.unwrap().slice(array.offset(), array.len()).unwrap()
}

fn valid_arrays_of_every_type_pass(device: &Device) {
    let rig = Rig::new(device);
    for rows in [0, 300] {
        let (_, on_device) = rig.batch(&data_types(), rows, 0.3);
        let outside =
            DeviceRecordBatch::try_new(on_device.schema(), on_device.columns().iter().map(rebuilt).collect());
        validate(&outside.unwrap(), &rig.ctx).unwrap();
    }
}

fn bad_contents_are_errors_that_leave_the_device_usable(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let bytes = |bytes: &[u8]| Buffer::from_host(bytes, &rig.ctx, &Direct::new(device)).unwrap();
    let ints = |ints: &[i32]| bytes(&ints.iter().flat_map(|int| int.to_ne_bytes()).collect::<Vec<_>>());
    let (two, item) =
        (rig.upload_array(&Int8Array::from(vec![1, 2])), Arc::new(Field::new("item", Int8, true)));
    let make = |data_type: &DataType, buffers: Vec<Buffer>, children: &[&DeviceArray]| {
        DeviceArray::try_new(data_type.clone(), 2, None, buffers, children.iter().copied().cloned()).unwrap()
    };
    let text = |offsets: &[i32], text: &[u8]| make(&Utf8, vec![ints(offsets), bytes(text)], &[]);
    let views = |view: [i32; 4]| make(&Utf8View, vec![ints(&[[0; 4], view].concat()), bytes(&[0; 20])], &[]);
    let union = |mode| Union([(5, item.clone())].into_iter().collect(), mode);
    let (keyed, ends) = (Dictionary(Int32.into(), Int8.into()), Arc::new(Field::new("ends", Int32, false)));
    let runs = |at: Vec<i32>| {
        make(
            &RunEndEncoded(ends.clone(), item.clone()),
            vec![],
            &[&rig.upload_array(&Int32Array::from(at)), &two],
        )
    };
    let short_runs = [rig.upload_array(&Int32Array::from(vec![1])), two.slice(0, 1).unwrap()];
    let cases = [
        (text(&[0, 1, 4096], b"abc"), "row 1 go backwards, or outside its 3-byte data buffer"),
        (text(&[-1, 1, 2], b"abc"), "offsets of row 0"),
        (text(&[0, 2, 1], b"abc"), "offsets of row 1"),
        (text(&[0, 1, 3], b"a\xffc"), "row 1 is not UTF-8"),
        (text(&[0, 1, 2], "é".as_bytes()), "row 0 is not UTF-8"),
        (views([13, 0, 1, 0]), "view 1 names bytes"),
        (views([13, 0, 0, 8]), "view 1 names bytes"),
        (views([-1, 0, 0, -1]), "view 1 names bytes"),
        (views([13, 7, 0, 0]), "view 1 has padding"),
        (views([1, 0, 0, 7]), "view 1 has padding"),
        (views([1, 0xff, 0, 0]), "row 1 is not UTF-8"),
        (
            make(&List(item.clone()), vec![ints(&[0, 1, 3])], &[&two]),
            "row 1 go backwards, or outside its 2-row child",
        ),
        (make(&ListView(item.clone()), vec![ints(&[0, 1]), ints(&[2, i32::MAX])], &[&two]), "row 1"),
        (make(&ListView(item.clone()), vec![ints(&[0, 1]), ints(&[-1, 0])], &[&two]), "row 0"),
        (make(&keyed, vec![ints(&[1, 2])], &[&two]), "the key of row 1 is outside its 2-value dictionary"),
        (make(&keyed, vec![ints(&[-1, 0])], &[&two]), "the key of row 0"),
        (make(&union(UnionMode::Sparse), vec![bytes(&[5, 0x85])], &[&two]), "row 1 has an unknown type id"),
        (make(&union(UnionMode::Dense), vec![bytes(&[5, 5]), ints(&[0, 2])], &[&two]), "offset of row 1"),
        (runs(vec![0, 2]), "run 0 does not end after"),
        (make(runs(vec![1, 2]).data_type(), vec![], &short_runs.each_ref()), "the runs end before row 2"),
    ];
    let (mask, zero) = (
        rig.upload_array(&BooleanArray::from(vec![true, false])),
        rig.upload_array(&Int8Array::from(vec![0])),
    );
    // Run ends before a slice are not looked at on the host.
    for (bad, words) in
        cases.iter().filter(|(_, words)| device != &Device::host() || !words.starts_with("run 0"))
    {
        let words = if device == &Device::host() { "" } else { words };
        assert_fails(validate(bad, &rig.ctx), ErrorKind::InvalidData, words);
        let field = Field::new("inner", bad.data_type().clone(), true);
        let nested = make(&Struct(vec![field].into()), vec![], &[bad]);
        let batch = DeviceRecordBatch::try_new(schema_of(&[nested.data_type().clone()]).into(), vec![nested])
            .unwrap();
        let (ctx, out) = (&rig.ctx, &rig.out);
        for result in [
            filter(&batch, &mask, ctx, out).map(drop),
            take(&batch, &zero, ctx, out).map(drop),
            compact(&batch, ctx, out).map(drop),
            concat([&batch], ctx, out).map(drop),
            evaluate(&col("c0").is_null(), &batch, ctx, out).map(drop),
            hash_partition(&batch, &mask, 2, ctx, out).map(drop),
        ] {
            assert_fails(result, ErrorKind::InvalidData, "column \"c0\"");
        }
        if flat_types().contains(bad.data_type()) {
            assert_fails(max(bad, ctx, out), ErrorKind::InvalidData, words);
            assert_fails(
                sort_indices(bad, &[SortOptions::default()], ctx, out),
                ErrorKind::InvalidData,
                words,
            );
            assert_fails(hash_partition(&two, bad, 2, ctx, out), ErrorKind::InvalidData, words);
        }
    }
    // A null key may hold anything.
    let hidden = DeviceArray::try_new(keyed, 2, Some(bytes(&[0b10])), [ints(&[i32::MIN, 1])], [two]).unwrap();
    let order = sort_indices(&hidden, &[SortOptions::default().nulls_last()], &rig.ctx, &rig.out);
    assert_eq!(*rig.download(order), UInt32Array::from(vec![1, 0]));
}

fn text_is_judged_as_rust_judges_it(device: &Device) {
    const EDGES: [u8; 17] = [
        0x7f, 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc1, 0xc2, 0xdf, 0xe0, 0xed, 0xef, 0xf0, 0xf3, 0xf4, 0xf5,
    ];
    let (rig, mut random, mut passed) = (Rig::new(device), SmallRng::seed_from_u64(1), 0);
    for case in 0..400 {
        let mut text = vec![b'a'; [0, 20, 200][case % 3]];
        text.push(EDGES[case % EDGES.len()]);
        let more = if case % 5 == 0 {
            random.random_range(0..5)
        } else {
            text[text.len() - 1].leading_ones().max(1) - 1
        };
        text.extend((0..more).map(|_| EDGES[random.random_range(1..8)]));
        let is_valid = str::from_utf8(&text).is_ok();
        passed += usize::from(is_valid);
        let layouts: [(DataType, ArrayRef); 2] = [
            (DataType::LargeUtf8, Arc::new(LargeBinaryArray::from_iter_values([&b"x"[..], &text]))),
            (DataType::Utf8View, Arc::new(BinaryViewArray::from_iter_values([&b"x"[..], &text]))),
        ];
        for (data_type, binary) in layouts {
            let binary = DeviceArray::from_host(&binary, &rig.ctx, &rig.out).unwrap();
            let array = DeviceArray::try_new(data_type, 2, None, binary.buffers().to_vec(), []).unwrap();
            assert_eq!(validate(&array, &rig.ctx).is_ok(), is_valid, "{text:x?}");
        }
    }
    assert!((50..350).contains(&passed), "{passed}");
}

fn an_array_is_checked_only_once(device: &Device) {
    let temp = Statistics::new(ExecContext::new(device).unwrap().temp());
    let ctx = ExecContext::builder(device).temp(&temp).build().unwrap();
    let (_, uploaded) = generated(&DataType::Utf8, 100, 0.3, &ctx);
    let cost = |array: &DeviceArray| {
        let before = temp.usage().total_bytes;
        validate(array, &ctx).unwrap();
        temp.usage().total_bytes - before
    };
    let outside = rebuilt(&uploaded);
    assert_eq!([&uploaded, &outside.slice(1, 1).unwrap(), &outside].map(cost), [0, 8, 0]);
    assert_eq!(cost(&compact(&outside, &ctx, &temp).unwrap()), 0);
}

//! Arrays and batches whose type, structure or contents are wrong.

use arrow_schema::TimeUnit;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    bad_structure_is_refused_when_an_array_is_made,
    impossible_types_are_refused,
    nesting_stops_at_the_stated_depth,
    a_batch_must_match_its_schema,
    a_host_batch_must_match_its_schema_to_the_name,
    countless_empty_items_take_no_time_to_download,
    bad_contents_are_named_on_download,
    damaged_buffers_give_an_error_or_a_valid_array,
];

fn bytes(bytes: &[u8], ctx: &ExecContext) -> Buffer {
    Buffer::from_host(bytes, ctx, ctx.temp()).unwrap()
}

fn int32s(values: &[i32], ctx: &ExecContext) -> Buffer {
    bytes(&values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>(), ctx)
}

fn bad_structure_is_refused_when_an_array_is_made(device: &Device) {
    let (ctx, _) = setup(device);
    let (four, bit) = (int32s(&[0; 4], &ctx), bytes(&[0xff], &ctx));
    let child = DeviceArray::try_new(DataType::Int32, 4, None, [four.clone()], []).unwrap();
    let list = |item| DataType::new_fixed_size_list(item, 2, true);
    let cases = [
        (DataType::Int32, 5, None, vec![four.clone()], vec![], "it has 16 bytes, and 5 rows need 20"),
        (DataType::Int32, 2, None, vec![four.slice(2, 8).unwrap()], vec![], "not aligned to 4 bytes"),
        (DataType::Int32, 1, None, vec![], vec![], "1 buffers besides its validity bits, not 0"),
        (DataType::Int8, 9, Some(bit.clone()), vec![four.clone()], vec![], "validity bits: it has 1 bytes"),
        (DataType::Null, 1, Some(bit.clone()), vec![], vec![], "no validity bits"),
        (DataType::Null, usize::MAX, None, vec![], vec![], "less than 2^63"),
        (DataType::Int64, 1 << 61, None, vec![four.clone()], vec![], "it has 16 bytes"),
        (DataType::Utf8, 4, None, vec![four.clone(), bit], vec![], "4 rows need 20"),
        (DataType::Int32, 1, None, vec![four], vec![child.clone()], "0 children, not 1"),
        (list(DataType::Int64), 1, None, vec![], vec![child.clone()], "child 0 is Int32, not Int64"),
        (list(DataType::Int32), 3, None, vec![], vec![child], "child 0 has 4 rows, and needs 6"),
    ];
    for (data_type, len, validity, buffers, children, words) in cases {
        assert_fails(
            DeviceArray::try_new(data_type, len, validity, buffers, children),
            ErrorKind::InvalidData,
            words,
        );
    }
}

fn impossible_types_are_refused(_: &Device) {
    let item = Arc::new(Field::new("item", DataType::Int32, true));
    for data_type in [
        DataType::FixedSizeBinary(-1),
        DataType::FixedSizeList(item.clone(), -1),
        DataType::Decimal128(200, 2),
        DataType::Time32(TimeUnit::Nanosecond),
        DataType::Map(item.clone(), false),
        DataType::RunEndEncoded(item.clone(), item),
        DataType::Dictionary(DataType::Float32.into(), DataType::Utf8.into()),
    ] {
        assert_fails(
            DeviceArray::try_new(data_type, 0, None, [], []),
            ErrorKind::InvalidData,
            "impossible type",
        );
    }
}

fn nesting_stops_at_the_stated_depth(device: &Device) {
    let (ctx, out) = setup(device);
    let wrap = |inner: ArrayRef, _| {
        Arc::new(StructArray::from(vec![(Arc::new(Field::new("f", inner.data_type().clone(), true)), inner)]))
            as ArrayRef
    };
    let deepest = (1..64).fold(Arc::new(Int8Array::from(vec![1])) as ArrayRef, wrap);
    let uploaded = DeviceArray::from_host(&deepest, &ctx, &out).unwrap();
    assert_same(&uploaded.to_host(&ctx).unwrap(), &deepest);
    let deeper = wrap(deepest, 0);
    assert_fails(DeviceArray::from_host(&deeper, &ctx, &out), ErrorKind::Unsupported, "64 deep");
    assert_fails(
        DeviceArray::try_new(deeper.data_type().clone(), 1, None, [], [uploaded]),
        ErrorKind::Unsupported,
        "64 deep",
    );
}

fn a_batch_must_match_its_schema(device: &Device) {
    let (ctx, out) = setup(device);
    let column = DeviceArray::from_host(&Int32Array::from(vec![Some(1), None]), &ctx, &out).unwrap();
    let batch = |fields: &[(DataType, bool)], columns: &[DeviceArray]| {
        let fields: Vec<_> = fields
            .iter()
            .map(|(data_type, nullable)| Field::new("x", data_type.clone(), *nullable))
            .collect();
        DeviceRecordBatch::try_new(Arc::new(Schema::new(fields)), columns.to_vec())
    };
    let (int, columns) = ((DataType::Int32, true), [column.clone(), column.slice(0, 1).unwrap()]);
    assert_fails(batch(&[], &columns), ErrorKind::InvalidData, "0 fields, but there are 2 columns");
    assert_fails(
        batch(&[int.clone(), int], &columns),
        ErrorKind::InvalidData,
        "it has 1 rows, but the batch has 2",
    );
    assert_fails(
        batch(&[(DataType::Utf8, true)], &columns[..1]),
        ErrorKind::InvalidData,
        "column \"x\": it is Int32",
    );
    assert_fails(batch(&[(DataType::Int32, false)], &columns[..1]), ErrorKind::InvalidData, "not nullable");
}

fn a_host_batch_must_match_its_schema_to_the_name(device: &Device) {
    let ((ctx, out), loosely) = (setup(device), RecordBatchOptions::new().with_match_field_names(false));
    let field = Field::new_list("x", Field::new("element", DataType::Int8, true), true);
    let column = Generator::new(0).array(&DataType::new_list(DataType::Int8, true), 3);
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::new(vec![field])), vec![column], &loosely)
        .unwrap();
    assert_fails(DeviceRecordBatch::from_host(&batch, &ctx, &out), ErrorKind::InvalidData, "element");
}

fn countless_empty_items_take_no_time_to_download(device: &Device) {
    let ((ctx, _), rows, empty) = (setup(device), 1 << 20, DataType::Struct(Default::default()));
    let items = DeviceArray::try_new(empty.clone(), rows * i32::MAX as usize, None, [], []).unwrap();
    let (lists, nulls) =
        (DataType::new_fixed_size_list(empty, i32::MAX, false), bytes(&vec![0; rows / 8], &ctx));
    let array = DeviceArray::try_new(lists, rows, Some(nulls), [], [items]).unwrap();
    assert_eq!(array.to_host(&ctx).unwrap().null_count(), rows);
}

fn bad_contents_are_named_on_download(device: &Device) {
    let (ctx, _) = setup(device);
    let schema = Arc::new(Schema::new(vec![
        Field::new("fine", DataType::Null, true),
        Field::new("tailnum", DataType::Utf8, true),
    ]));
    for (offsets, words) in [
        ([0, 1, 4096], "column \"tailnum\": offset 2 is 4,096, past the end of its 3-byte data buffer"),
        ([0, 2, 1], "column \"tailnum\": offset 2 is 1, which is below 2"),
        ([-1, 0, 1], "column \"tailnum\": offset 0 is -1, which is below 0"),
        ([0, 1, 3], "column \"tailnum\": the contents are malformed"),
    ] {
        let nulls = DeviceArray::try_new(DataType::Null, 2, None, [], []).unwrap();
        let text = DeviceArray::try_new(
            DataType::Utf8,
            2,
            None,
            [int32s(&offsets, &ctx), bytes(b"ab\xff", &ctx)],
            [],
        );
        let batch = DeviceRecordBatch::try_new(schema.clone(), vec![nulls, text.unwrap()]).unwrap();
        assert_fails(batch.to_host(&ctx), ErrorKind::InvalidData, words);
    }
}

fn damaged_buffers_give_an_error_or_a_valid_array(device: &Device) {
    fn damage(array: &DeviceArray, random: &mut SmallRng, ctx: &ExecContext) -> DeviceArray {
        let mut spoil = |buffer: &Buffer| {
            let mut contents = buffer.to_host(ctx).unwrap();
            if !contents.is_empty() && random.random_bool(0.4) {
                let at = random.random_range(0..contents.len());
                contents[at] = [0, 1, 0x7f, 0x80, 0xff, random.random()][random.random_range(0..6)];
            }
            bytes(&contents, ctx)
        };
        let (validity, buffers) =
            (array.validity().map(&mut spoil), array.buffers().iter().map(spoil).collect::<Vec<_>>());
        let children: Vec<_> = array.children().iter().map(|child| damage(child, random, ctx)).collect();
        DeviceArray::try_new(array.data_type().clone(), array.len(), validity, buffers, children).unwrap()
    }
    let ((ctx, out), mut generator, mut random) =
        (setup(device), Generator::new(5), SmallRng::seed_from_u64(5));
    let (mut valid, mut refused) = (0, 0);
    for data_type in data_types() {
        let uploaded = DeviceArray::from_host(&generator.array(&data_type, 9), &ctx, &out).unwrap();
        for attempt in 0..20 {
            match damage(&uploaded, &mut random, &ctx).slice(attempt % 3, 7).unwrap().to_host(&ctx) {
                Ok(array) => valid += array.to_data().validate_full().map(|()| 1).unwrap(),
                Err(error) => refused += usize::from(error.kind() == ErrorKind::InvalidData),
            }
        }
    }
    assert!(
        valid > 500 && refused > 500 && valid + refused == 20 * data_types().len(),
        "{valid} and {refused}"
    );
}

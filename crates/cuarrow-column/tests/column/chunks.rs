//! Uploading chunks as one array, and validating downloads on all cores.

use arrow_array::cast::AsArray;
use arrow_cast::display::array_value_to_string;
use cuarrow_column::ffi::ArrowDeviceArray;
use cuarrow_column::ffi::upload_all;
use cuarrow_column::transfer::TableUpload;
use cuarrow_testing::assert_resource_contract;

use crate::support::*;

device_tests![
    chunks_of_every_type_come_back_in_order,
    chunks_are_uploaded_a_step_at_a_time,
    chunks_that_span_many_rounds_are_shifted_whole,
    chunks_are_matched_to_the_schema,
    dictionaries_are_merged_and_keep_their_order,
    keys_that_run_out_are_an_error_or_get_wider,
    joining_keeps_the_resource_contract,
    one_bad_value_among_many_is_found,
];

#[track_caller]
fn assert_joined(found: &dyn Array, chunks: &[ArrayRef]) {
    // arrow-rs compares all the children of a sparse union, and a merge keeps only what each row selects.
    let shown = |array: &dyn Array| {
        let is_null = |row| array.logical_nulls().is_some_and(|nulls| nulls.is_null(row));
        (0..array.len())
            .map(|row| (!is_null(row)).then(|| array_value_to_string(array, row).unwrap()))
            .collect::<Vec<_>>()
    };
    let has_merged_unions = matches!(found.data_type(), DataType::Dictionary(_, values) if matches!(**values, DataType::Union(..)));
    let mut row = 0;
    for chunk in chunks {
        let own = found.slice(row, chunk.len());
        if has_merged_unions {
            assert_eq!(shown(&own), shown(chunk))
        } else {
            assert_same(&own, chunk)
        }
        row += chunk.len();
    }
    assert_eq!(found.len(), row);
}

fn field(data_type: &DataType) -> Field {
    Field::new("c", data_type.clone(), true)
}

fn chunks_of_every_type_come_back_in_order(device: &Device) {
    let (ctx, out) = setup(device);
    for (seed, lens) in [&[][..], &[0, 0], &[5, 0, 19, 1, 8], &[8, 16, 3]].into_iter().enumerate() {
        for data_type in data_types() {
            // Only some chunks have nulls.
            let chunk = |(nth, &len)| {
                Generator::new((10 * seed + nth) as u64)
                    .null_share([0.3, 0.0][nth % 2])
                    .array(&data_type, len)
            };
            let chunks: Vec<_> = lens.iter().enumerate().map(chunk).collect();
            let joined = DeviceArray::from_host_chunks(&field(&data_type), &chunks, &ctx, &out).unwrap();
            assert_joined(&joined.to_host(&ctx).unwrap(), &chunks);
        }
    }
    assert_eq!(out.usage().current_bytes, 0);
}

fn chunks_are_uploaded_a_step_at_a_time(device: &Device) {
    let ((ctx, out), mut generator, schema) = (setup(device), Generator::new(3), schema_of(data_types()));
    let batches = [7, 0, 13, 1].map(|rows| generator.batch(&schema, rows));
    let steps = || {
        batches.iter().map(|batch| {
            Ok((batch.num_rows(), batch.columns().iter().map(|column| vec![column.clone()]).collect()))
        })
    };
    let upload = |rows| {
        TableUpload::new(schema.clone(), rows, &ctx, &out)?
            .append(steps(), |_| Ok(()))?
            .finish(&mut Default::default())
    };
    for rows in [None, Some(21)] {
        for (index, column) in upload(rows).unwrap().to_host(&ctx).unwrap().columns().iter().enumerate() {
            assert_joined(column, &batches.each_ref().map(|batch| batch.column(index).clone()));
        }
    }
    assert_fails(upload(Some(22)), ErrorKind::InvalidData, "fewer rows than were expected");
    assert_fails(upload(Some(20)), ErrorKind::InvalidArgument, "do not fit");
    assert_eq!(out.usage().current_bytes, 0);
}

fn chunks_that_span_many_rounds_are_shifted_whole(device: &Device) {
    let (ctx, out) = setup(device);
    let words = |rows: usize| (0..rows).map(|row| (row % 7 != 3).then(|| "é".repeat(row % 11)));
    let flags = |rows: usize| {
        BooleanArray::new(
            (0..rows).map(|row| row % 3 == 0).collect(),
            Some((0..rows).map(|row| row % 5 > 0).collect()),
        )
    };
    let wholes: [ArrayRef; 4] = [
        Arc::new(words(700_001).collect::<StringArray>()),
        Arc::new(words(300_001).collect::<StringViewArray>()),
        // Every other value is left out, so the rest are gathered.
        arrow_select::take::take(
            &words(300_001).collect::<StringViewArray>(),
            &UInt32Array::from_iter_values((0..150_000).map(|row| 2 * row)),
            None,
        )
        .unwrap(),
        Arc::new(flags(9_000_011)),
    ];
    for whole in wholes {
        let chunks = [whole.slice(5, 3), whole.slice(1, whole.len() - 1), whole.clone()];
        let joined = DeviceArray::from_host_chunks(&field(whole.data_type()), &chunks, &ctx, &out).unwrap();
        assert!(joined.buffers().len() <= 2);
        assert_joined(&joined.to_host(&ctx).unwrap(), &chunks);
    }
}

fn chunks_are_matched_to_the_schema(device: &Device) {
    let (ctx, out) = setup(device);
    let first = record_batch!(("n", Int32, [1]), ("s", Utf8, ["a"])).unwrap();
    let join = |other: RecordBatch| {
        DeviceRecordBatch::from_host_chunks(first.schema(), &[first.clone(), other], &ctx, &out)
    };
    let joined = join(record_batch!(("s", Utf8, ["bc"]), ("n", Int32, [2])).unwrap()).unwrap();
    assert_eq!(
        joined.to_host(&ctx).unwrap(),
        record_batch!(("n", Int32, [1, 2]), ("s", Utf8, ["a", "bc"])).unwrap()
    );
    let wide = record_batch!(("n", Int64, [2]), ("s", Utf8, ["b"])).unwrap();
    assert_fails(join(wide.clone()), ErrorKind::InvalidArgument, r#"chunk 1: column "n": it is Int64"#);
    let chunks = [first.column(0).clone(), wide.column(0).clone()];
    assert_fails(
        DeviceArray::from_host_chunks(&field(&DataType::Int32), &chunks, &ctx, &out),
        ErrorKind::InvalidArgument,
        "a chunk is Int64",
    );
}

fn categories(keys: &[i8], values: &[impl AsRef<str>]) -> ArrayRef {
    Arc::new(Int8DictionaryArray::new(keys.to_vec().into(), Arc::new(StringArray::from_iter_values(values))))
}

fn dictionaries_are_merged_and_keep_their_order(device: &Device) {
    let (ctx, out) = setup(device);
    let chunks = [categories(&[1, 0], &["mid", "hi"]), categories(&[0], &["lo", "mid"])];
    for (is_ordered, expected) in [(false, ["mid", "hi", "lo"]), (true, ["lo", "mid", "hi"])] {
        let field = field(chunks[0].data_type()).with_dict_is_ordered(is_ordered);
        let joined = DeviceArray::from_host_chunks(&field, &chunks, &ctx, &out).unwrap();
        assert_eq!(joined.is_ordered(), is_ordered);
        let joined = joined.to_host(&ctx).unwrap();
        assert_joined(&joined, &chunks);
        assert_same(joined.as_any_dictionary().values(), &StringArray::from_iter_values(expected));
    }
    let (field, clash) =
        (field(chunks[0].data_type()).with_dict_is_ordered(true), categories(&[0], &["hi", "mid"]));
    assert_fails(
        DeviceArray::from_host_chunks(&field, &[chunks[0].clone(), clash], &ctx, &out),
        ErrorKind::InvalidArgument,
        "disagree",
    );
}

fn keys_that_run_out_are_an_error_or_get_wider(device: &Device) {
    let (ctx, out) = setup(device);
    let chunk = |letter: char, used: i8| {
        categories(
            &(0..used).collect::<Vec<_>>(),
            &(0..100).map(|n| format!("{letter}{n}")).collect::<Vec<_>>(),
        )
    };
    let (few, many) = ([chunk('a', 60), chunk('b', 60)], [chunk('a', 100), chunk('b', 100)]);
    let join = |chunks| DeviceArray::from_host_chunks(&field(few[0].data_type()), chunks, &ctx, &out);
    assert_joined(&join(&few).unwrap().to_host(&ctx).unwrap(), &few);
    assert_fails(join(&many), ErrorKind::InvalidArgument, "200 distinct values");

    let upload =
        TableUpload::new(schema_of(vec![few[0].data_type().clone()]), None, &ctx, &out).unwrap().widening();
    let batch = upload
        .append([Ok((200, vec![many.to_vec()]))], |_| Ok(()))
        .unwrap()
        .finish(&mut Default::default())
        .unwrap();
    let expected: Vec<_> =
        ['a', 'b'].iter().flat_map(|letter| (0..100).map(move |n| format!("{letter}{n}"))).collect();
    assert_same(
        batch.to_host(&ctx).unwrap().column(0),
        &expected.iter().map(String::as_str).collect::<Int16DictionaryArray>(),
    );
}

fn joining_keeps_the_resource_contract(device: &Device) {
    let dictionary = DataType::Dictionary(DataType::Int16.into(), DataType::Utf8.into());
    let (mut generator, schema) =
        (Generator::new(1), schema_of(vec![DataType::Int64, DataType::Utf8, DataType::Utf8View, dictionary]));
    let chunks = [9, 30].map(|rows| generator.batch(&schema, rows));
    assert_resource_contract(device, |ctx, out| {
        DeviceRecordBatch::from_host_chunks(schema.clone(), &chunks, ctx, out)
    });
}

/// The checks go by blocks, so the damage is put at their edges too.
fn one_bad_value_among_many_is_found(device: &Device) {
    const ROWS: usize = 200_000;
    let (ctx, out) = setup(device);
    let text = || (0..ROWS).map(|row| if row % 2 == 0 { "short" } else { "longer than twelve bytes" });
    let keys = Int32DictionaryArray::new(
        Int32Array::from_value(1, ROWS),
        Arc::new(StringArray::from(vec!["a", "b"])),
    );
    let (strings, views) = (
        StringArray::from_iter_values(text()).into_data(),
        StringViewArray::from_iter_values(text()).into_data(),
    );
    // The array, the buffer, the byte of an even row to damage, and its new value.
    type Damage<'a> = (&'a arrow_data::ArrayData, usize, fn(usize) -> usize, u8);
    let damages: [Damage<'_>; 9] = [
        (&strings, 0, |row| 4 * row + 7, 0x7f),
        (&strings, 1, |row| 29 * row / 2, 0xff),
        (&views, 0, |row| 16 * row + 4, 0xff),
        (&views, 0, |row| 16 * row + 15, 1),
        (&views, 0, |row| 16 * row + 20, b'x'),
        (&views, 0, |row| 16 * row + 27, 1),
        (&views, 0, |row| 16 * row + 31, 1),
        (&views, 1, |row| 24 * (row % 100) + 9, 0xff),
        (&keys.into_data(), 0, |row| 4 * row, 2),
    ];
    for (nth, (data, buffer, place, byte)) in damages.into_iter().enumerate() {
        for row in [0, 28_570, 28_572, 100_000, ROWS - 2] {
            let mut buffers = data.buffers().to_vec();
            let mut bytes = buffers[buffer].to_vec();
            bytes[place(row)] = byte;
            buffers[buffer] = arrow_buffer::Buffer::from_slice_ref(bytes);

            let on_device = buffers.iter().map(|bytes| Buffer::from_host(bytes, &ctx, &out).unwrap());
            let children = data
                .child_data()
                .iter()
                .map(|child| DeviceArray::from_host(&make_array(child.clone()), &ctx, &out).unwrap());
            let array =
                DeviceArray::try_new(data.data_type().clone(), ROWS, None, on_device, children).unwrap();
            assert_eq!(
                array.to_host(&ctx).err().map(|error| error.kind()),
                Some(ErrorKind::InvalidData),
                "damage {nth}, row {row}"
            );

            // SAFETY: the bad array is only exported, and its buffers have the sizes that the interface says.
            let imported = unsafe {
                let bad = data.clone().into_builder().buffers(buffers).build_unchecked();
                let chunks = [data, &bad, data]
                    .map(|chunk| ArrowDeviceArray::from(arrow_array::ffi::FFI_ArrowArray::new(chunk)));
                upload_all(&field(data.data_type()), chunks.into(), &ctx, &out)
            };
            assert_eq!(
                imported.err().map(|error| error.kind()),
                Some(ErrorKind::InvalidData),
                "damage {nth}, row {row}"
            );
        }
    }
    assert_eq!(out.usage().current_bytes, 0);
}

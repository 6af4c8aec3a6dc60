//! `concat` of arrays and of batches.

use crate::support::*;

device_tests![
    every_type_is_concatenated_as_in_the_model,
    pieces_meet_at_any_bit_and_byte,
    sliced_strings_are_concatenated,
    a_dictionary_that_all_have_is_not_repeated,
    dictionaries_too_many_for_their_keys_are_merged,
    columns_are_matched_by_name,
    inputs_must_be_alike,
];

fn check(rig: &Rig, parts: &[(RecordBatch, DeviceRecordBatch)]) {
    let expected = parts.iter().map(|(batch, _)| Table::of(batch)).reduce(Table::followed_by).unwrap();
    rig.assert_rows(concat(parts.iter().map(|(_, on_device)| on_device), &rig.ctx, &rig.out), &expected);
}

fn every_type_is_concatenated_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    let [a, b, none] =
        [(37, 0.3), (20, 0.0), (0, 0.5)].map(|(rows, nulls)| rig.batch(&data_types(), rows, nulls));
    let slice = (a.0.slice(9, 4), a.1.slice(9, 4).unwrap());
    check(&rig, &[a.clone(), none.clone(), b, slice.clone()]);
    check(&rig, &[slice, a]);
    check(&rig, &[none]);
}

fn pieces_meet_at_any_bit_and_byte(device: &Device) {
    let rig = Rig::new(device);
    let mut parts: Vec<_> =
        lengths_and_null_shares().map(|(rows, nulls)| rig.batch(&layouts(), rows, nulls)).collect();
    let (batch, on_device) = parts[8].clone();
    parts.extend((0..70).map(|row| (batch.slice(row, row % 9), on_device.slice(row, row % 9).unwrap())));
    check(&rig, &parts);
    let types = [DataType::Boolean, DataType::Decimal256(76, 0)];
    check(&rig, &[rig.batch(&types, 3, 0.5), rig.batch(&types, 70_000, 0.5)]);
}

fn sliced_strings_are_concatenated(device: &Device) {
    let rig = Rig::new(device);
    let first = rig.upload_array(&StringArray::from(vec!["a", "bb", "ccc"])).slice(1, 2).unwrap();
    let second = rig.upload_array(&StringArray::from(vec!["w", "xx", "y"])).slice(2, 1).unwrap();
    assert_eq!(
        *rig.download(concat([&first, &second], &rig.ctx, &rig.out)),
        StringArray::from(vec!["bb", "ccc", "y"])
    );
}

fn a_dictionary_that_all_have_is_not_repeated(device: &Device) {
    let rig = Rig::new(device);
    let names = rig.upload_array(&["EWR", "JFK", "EWR"].into_iter().collect::<DictionaryArray<Int8Type>>());
    let joined = concat([&names; 100], &rig.ctx, &rig.out).unwrap();
    assert_eq!((joined.len(), joined.children()[0].len()), (300, 2));

    // Received batches describe one dictionary anew each time. Concatenated, these would be too many for their keys.
    let values = StringViewArray::from_iter_values((0..100).map(|value| value.to_string()));
    let first = rig.upload_array(&DictionaryArray::new(Int8Array::from(vec![99]), Arc::new(values)));
    let values =
        DeviceArray::try_new(DataType::Utf8View, 100, None, first.children()[0].buffers().to_vec(), []);
    let second =
        DeviceArray::try_new(first.data_type().clone(), 1, None, first.buffers().to_vec(), values).unwrap();
    assert_eq!(concat([&first, &second], &rig.ctx, &rig.out).unwrap().children()[0].len(), 100);
}

fn dictionaries_too_many_for_their_keys_are_merged(device: &Device) {
    let rig = Rig::new(device);
    let part = |values: std::ops::Range<i32>| {
        let keys = Int8Array::from_iter_values((0..values.len()).map(|key| key as i8));
        let batch =
            batch_of(&[Arc::new(DictionaryArray::new(keys, Arc::new(Int32Array::from_iter_values(values))))]);
        (batch.clone(), rig.upload_batch(&batch))
    };
    check(&rig, &[part(0..100), part(0..28)]);
    check(&rig, &[part(0..100), part(5..105)]);
    let too_many = concat([&part(0..100).1, &part(100..200).1], &rig.ctx, &rig.out);
    assert_fails(too_many, ErrorKind::InvalidArgument, "column \"c0\"");
}

fn columns_are_matched_by_name(device: &Device) {
    let rig = Rig::new(device);
    let join =
        |parts: [RecordBatch; 2]| concat(&parts.map(|part| rig.upload_batch(&part)), &rig.ctx, &rig.out);
    let first = record_batch!(("price", Int64, [100]), ("count", Int64, [1])).unwrap();
    let swapped = record_batch!(("count", Int64, [2]), ("price", Int64, [200])).unwrap();
    let both = record_batch!(("price", Int64, [100, 200]), ("count", Int64, [1, 2])).unwrap();
    rig.assert_same(join([first.clone(), swapped]), &both);
    let renamed = record_batch!(("price", Int64, [200]), ("total", Int64, [2])).unwrap();
    assert_fails(join([first, renamed]), ErrorKind::InvalidArgument, "\"count\"");
}

fn inputs_must_be_alike(device: &Device) {
    let (rig, kind) = (Rig::new(device), ErrorKind::InvalidArgument);
    let join = |parts: &[DeviceRecordBatch]| concat(parts, &rig.ctx, &rig.out);
    let of = |types: &[DataType]| rig.batch(types, 9, 0.5).1;
    assert_fails(join(&[]), kind, "nothing to concatenate");
    assert_fails(join(&[of(&[DataType::Int8]), of(&[])]), kind, "input 1: it has 0 columns");
    assert_fails(
        join(&[of(&[DataType::Int8]), of(&[DataType::UInt8])]),
        kind,
        "it is UInt8, where Int8 is expected",
    );
    let strict =
        RecordBatch::try_from_iter([("c0", Arc::new(Int8Array::from(vec![1])) as ArrayRef)]).unwrap();
    assert_fails(
        join(&[rig.upload_batch(&strict), of(&[DataType::Int8])]),
        kind,
        "column \"c0\": it would get nulls",
    );
    let endless = DeviceArray::try_new(DataType::Null, 1 << 62, None, [], []).unwrap();
    assert_fails(concat([&endless; 4], &rig.ctx, &rig.out), kind, "2^63 rows");
}

//! Ordered dictionaries, and the merge of dictionaries.

use crate::support::*;

device_tests![
    an_ordered_dictionary_goes_by_its_order,
    a_merge_repeats_no_value,
    a_merge_keeps_the_order_or_fails,
    a_key_that_points_to_a_null_is_null,
    too_many_values_are_refused,
    merging_and_ranking_keep_the_contract,
];

const LEVELS: [&str; 3] = ["low", "medium", "high"];

fn encoded(rig: &Rig, keys: &[i8], values: &[&str], is_ordered: bool) -> DeviceRecordBatch {
    let array =
        DictionaryArray::new(Int8Array::from(keys.to_vec()), Arc::new(StringArray::from(values.to_vec())));
    let field = Field::new("level", array.data_type().clone(), true).with_dict_is_ordered(is_ordered);
    rig.upload_batch(&RecordBatch::try_new(Schema::new(vec![field]).into(), vec![Arc::new(array)]).unwrap())
}

fn words(words: &[&str]) -> Vec<Cell> {
    cells(&StringArray::from(words.to_vec()))
}

fn an_ordered_dictionary_goes_by_its_order(device: &Device) {
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    for (is_ordered, greatest, above, order) in
        [(true, "high", [false, true, true], [0, 2, 1]), (false, "medium", [false, false, true], [1, 0, 2])]
    {
        // The order survives an operation, and a column's leaving its batch.
        let batch = compact(&encoded(&rig, &[0, 2, 1], &LEVELS, is_ordered), ctx, out).unwrap();
        let column = &batch.columns()[0];
        assert_eq!(cells(&rig.download(max(column, ctx, out))), words(&[greatest]));
        let found = evaluate(&col("level").gt(lit("low")), &batch, ctx, out);
        assert_eq!(*rig.download(found), BooleanArray::from(above.to_vec()));
        let found = sort_indices(column, &[SortOptions::default()], ctx, out);
        assert_eq!(*rig.download(found), UInt32Array::from(order.to_vec()));
    }
    let batch = encoded(&rig, &[0], &LEVELS, true);
    let unknown = evaluate(&col("level").lt(lit("huge")), &batch, ctx, out);
    assert_fails(unknown, ErrorKind::InvalidArgument, "is not one of the ordered dictionary's values");
    assert_eq!(
        *rig.download(evaluate(&col("level").eq(lit("huge")), &batch, ctx, out)),
        BooleanArray::from(vec![false])
    );
}

/// Concatenates the parts, and returns the result's rows and its dictionary's values.
fn concatenated(rig: &Rig, parts: &[DeviceRecordBatch]) -> Result<[Vec<Cell>; 2]> {
    let column = concat(parts, &rig.ctx, &rig.out)?.to_host(&rig.ctx)?.column(0).clone();
    Ok([cells(&column), cells(column.as_any_dictionary().values())])
}

fn a_merge_repeats_no_value(device: &Device) {
    let rig = Rig::new(device);
    let parts = [encoded(&rig, &[1, 0], &["a", "b"], false), encoded(&rig, &[2, 0], &["c", "b", "a"], false)];
    assert_eq!(concatenated(&rig, &parts).unwrap(), [words(&["b", "a", "a", "c"]), words(&["a", "b", "c"])]);
}

fn a_merge_keeps_the_order_or_fails(device: &Device) {
    let rig = Rig::new(device);
    let join = |first: &[&str], second: &[&str]| {
        concatenated(&rig, &[first, second].map(|values| encoded(&rig, &[1], values, true)))
    };
    assert_eq!(join(&LEVELS[1..], &LEVELS[..2]).unwrap(), [words(&["high", "medium"]), words(&LEVELS)]);
    assert_fails(join(&["a", "b"], &["b", "a"]), ErrorKind::InvalidArgument, "they disagree");
    assert_fails(join(&["a", "b"], &["a", "c"]), ErrorKind::InvalidArgument, "do not say how");
    let mixed = [true, false].map(|is_ordered| encoded(&rig, &[0], &LEVELS, is_ordered));
    assert_fails(concatenated(&rig, &mixed), ErrorKind::InvalidArgument, "ordered");
}

fn a_key_that_points_to_a_null_is_null(device: &Device) {
    let rig = Rig::new(device);
    let values = Arc::new(StringArray::from(vec![None, Some("a")]));
    let column =
        rig.upload_array(&DictionaryArray::new(Int8Array::from(vec![Some(0), Some(1), None]), values));
    assert_eq!(*rig.download(count(&column, &rig.ctx, &rig.out)), Int64Array::from(vec![1]));
    assert_eq!(cells(&rig.download(min(&column, &rig.ctx, &rig.out))), words(&["a"]));
}

fn too_many_values_are_refused(device: &Device) {
    let rig = Rig::new(device);
    let parts = [1 << 45, 1 << 46].map(|len| {
        let values = DeviceArray::try_new(DataType::Null, len, None, [], []);
        let data_type = DataType::Dictionary(DataType::Int64.into(), DataType::Null.into());
        DeviceArray::try_new(
            data_type,
            1,
            None,
            rig.upload_array(&Int64Array::from(vec![0])).buffers().to_vec(),
            values,
        )
        .unwrap()
    });
    assert_fails(concat(&parts, &rig.ctx, &rig.out), ErrorKind::Unsupported, "take no memory");
    assert_fails(
        min(&parts[0].clone().with_ordered(true), &rig.ctx, &rig.out),
        ErrorKind::Unsupported,
        "take no memory",
    );
}

fn merging_and_ranking_keep_the_contract(device: &Device) {
    let rig = Rig::new(device);
    let parts = [&LEVELS[1..], &LEVELS[..2]].map(|values| encoded(&rig, &[1, 0], values, true));
    assert_resource_contract(device, |ctx, out| concat(&parts, ctx, out));
    assert_resource_contract(device, |ctx, out| max(&parts[0], ctx, out));
    assert_resource_contract(device, |ctx, out| sort_indices(&parts[0], &[SortOptions::default()], ctx, out));
    assert_resource_contract(device, |ctx, out| evaluate(&col("level").lt(lit("high")), &parts[0], ctx, out));
}

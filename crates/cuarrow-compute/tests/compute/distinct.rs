//! `distinct` and `encode`. keys.rs has the tests of their keys.

use crate::inputs::*;
use crate::keyed_model::*;
use crate::support::*;

device_tests![
    the_first_row_of_a_key_keeps_a_payload_of_every_type,
    with_no_names_every_column_is_a_key,
    the_first_row_wins_however_the_keys_are_spread,
    a_dictionary_is_not_encoded_again,
    mistakes_are_errors,
];

fn the_first_row_of_a_key_keeps_a_payload_of_every_type(device: &Device) {
    let (rig, mut columns) = (Rig::new(device), ColumnMaker::of(60));
    let mut arrays = vec![columns.below(30, 0.1)];
    arrays.extend(data_types().iter().map(|data_type| columns.generated(data_type, 0.3)));
    check_distinct(&rig, &Input::sliced(&rig, &arrays), 1);
}

fn with_no_names_every_column_is_a_key(device: &Device) {
    let rig = Rig::new(device);
    let rows = |pairs: &[[&str; 2]]| {
        batch_of(
            &[0, 1].map(|at| texts(pairs.iter().map(|pair| Some(pair[at]).filter(|text| *text != "null")))),
        )
    };
    let input =
        rig.upload_batch(&rows(&[["a", "b"], ["b", "null"], ["a", "b"], ["null", "b"], ["b", "null"]]));
    rig.assert_same(
        distinct(&input, &[], &rig.ctx, &rig.out),
        &rows(&[["a", "b"], ["b", "null"], ["null", "b"]]),
    );
    rig.assert_same(distinct(&input, &["c1"], &rig.ctx, &rig.out), &rows(&[["a", "b"], ["b", "null"]]));
}

fn the_first_row_wins_however_the_keys_are_spread(device: &Device) {
    // On a GPU, a block samples rows at random in a second round. A key's first row may come before the one it samples.
    let (rig, rows) = (Rig::new(device), rows_for_device(device, 5000, 2_200_000));
    let mut random = SmallRng::seed_from_u64(1);
    let groups: Vec<_> = (0..rows).map(|row| row / 200 + random.random_range(0..20)).collect();
    let mut is_seen = vec![false; rows];
    let firsts: Vec<_> =
        (0..rows).filter(|&row| !std::mem::replace(&mut is_seen[groups[row]], true)).collect();
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows as i64));
    let keys: [ArrayRef; 3] = [
        Arc::new(Int32Array::from_iter_values(groups.iter().map(|&group| group as i32))),
        Arc::new(Int64Array::from_iter_values(groups.iter().map(|&group| scattered(group)))),
        Arc::new(StringArray::from_iter_values(groups.iter().map(usize::to_string))),
    ];
    for key in keys {
        let input = Input::new(&rig, &[key, numbers.clone()]);
        let expected: Vec<_> =
            input.host.columns().iter().map(|column| picked(column, firsts.iter().copied())).collect();
        rig.assert_same(distinct(&input.on_device, &["c0"], &rig.ctx, &rig.out), &batch_of(&expected));
    }
}

fn a_dictionary_is_not_encoded_again(device: &Device) {
    let rig = Rig::new(device);
    let (array, on_device) = generated(&dictionary_of(DataType::UInt8, DataType::Utf8), 40, 0.2, &rig.ctx);
    let found = rig.download(encode(&on_device, &rig.ctx, &rig.out));
    assert_eq!((found.data_type(), cells(&found)), (array.data_type(), cells(&array)));
}

fn mistakes_are_errors(device: &Device) {
    let rig = Rig::new(device);
    let (ctx, out) = (&rig.ctx, &rig.out);
    let (_, batch) = rig.batch(&[DataType::Int64, DataType::new_list(DataType::Int8, true)], 5, 0.2);
    assert_fails(distinct(&batch, &["c9"], ctx, out), ErrorKind::InvalidArgument, "\"c9\"");
    assert_fails(distinct(&batch, &[], ctx, out), ErrorKind::Unsupported, "column \"c1\"");
    assert_fails(
        distinct(&batch.project(&[]).unwrap(), &[], ctx, out),
        ErrorKind::InvalidArgument,
        "at least one key",
    );
    assert_fails(
        encode(&batch.columns()[1], ctx, out),
        ErrorKind::Unsupported,
        "cannot be ordered or hashed",
    );
}

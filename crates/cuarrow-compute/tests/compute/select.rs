//! `filter`, `take` and `compact`.

use cuarrow_memory::{Limit, Statistics};
use cuarrow_testing::HoldsBuffers;

use crate::support::*;

device_tests![
    filtering_every_type_is_as_in_the_model,
    filtering_at_the_edges_of_tiles_is_as_in_the_model,
    taking_from_every_type_is_as_in_the_model,
    taking_by_every_integer_is_as_in_the_model,
    a_compacted_slice_has_the_same_rows_and_shares_nothing,
    compacting_keeps_only_what_the_rows_need,
    compacting_drops_the_items_of_rows_that_were_filtered_out,
    long_rows_and_runs_of_empty_ones_are_gathered,
    wide_rows_of_a_fixed_size_are_gathered,
    nulls_at_the_end_of_a_slice_stay_in_place,
    no_rows_still_have_an_offset,
    temporaries_stay_within_their_cap,
    bad_masks_and_indices_are_errors,
    a_null_index_needs_somewhere_to_go,
    offsets_that_would_overflow_are_errors,
];

/// A mask that keeps this share of the rows that are not null, and the same on the device at an odd offset.
pub fn mask(rig: &Rig, len: usize, share: f64, nulls: f64) -> (BooleanArray, DeviceArray) {
    let mut random = SmallRng::seed_from_u64(len as u64);
    let whole: BooleanArray = (0..len + 5)
        .map(|_| Some(random.random_bool(share)).filter(|_| !random.random_bool(nulls)))
        .collect();
    (whole.slice(5, len), rig.upload_array(&whole).slice(5, len).unwrap())
}

pub fn indices(
    rig: &Rig,
    data_type: &DataType,
    len: usize,
    below: usize,
    nulls: f64,
) -> (ArrayRef, DeviceArray) {
    let mut random = SmallRng::seed_from_u64(len as u64);
    let index = |_| (below > 0 && !random.random_bool(nulls)).then(|| random.random_range(0..below) as u64);
    let whole = arrow_cast::cast(&(0..len + 1).map(index).collect::<UInt64Array>(), data_type).unwrap();
    (whole.slice(1, len), rig.upload_array(&whole).slice(1, len).unwrap())
}

fn check_filter(rig: &Rig, types: &[DataType], (rows, nulls): (usize, f64), masks: &[(f64, f64)]) {
    let (batch, on_device) = rig.batch(types, rows, nulls);
    for &(share, nulls) in masks {
        let (mask, mask_there) = mask(rig, rows, share, nulls);
        rig.assert_rows(filter(&on_device, &mask_there, &rig.ctx, &rig.out), &filtered(&batch, &mask));
    }
}

fn filtered(batch: &RecordBatch, mask: &BooleanArray) -> Table {
    Table::of(batch)
        .pick(mask.iter().enumerate().filter(|&(_, keep)| keep == Some(true)).map(|(row, _)| Some(row)))
}

fn taken(batch: &RecordBatch, indices: &dyn Array) -> Table {
    let row = |index| if let Cell::Integer(row) = index { Some(row.as_i128() as usize) } else { None };
    Table::of(batch).pick(cells(indices).into_iter().map(row))
}

fn filtering_every_type_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    check_filter(&rig, &data_types(), (100, 0.3), &[(0.5, 0.2), (0.0, 0.0), (1.0, 0.0)]);
    check_filter(&rig, &data_types(), (33, 0.0), &[(0.7, 0.0)]);
    check_filter(&rig, &[], (9, 0.0), &[(0.5, 0.0)]);
}

fn filtering_at_the_edges_of_tiles_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    for shape in lengths_and_null_shares() {
        check_filter(&rig, &layouts(), shape, &[(0.5, 0.1), (0.999, 0.0), (0.001, 0.0)]);
    }
    // This mask starts at a whole byte.
    let (batch, on_device) = rig.batch(&layouts(), 9000, 0.1);
    let mask: BooleanArray = (0..9000).map(|row| Some(row % 3 == 0)).collect();
    rig.assert_rows(
        filter(&on_device, &rig.upload_array(&mask), &rig.ctx, &rig.out),
        &filtered(&batch, &mask),
    );
}

fn check_take(rig: &Rig, types: &[DataType], index: &DataType, rows: usize, (len, nulls): (usize, f64)) {
    let (batch, on_device) = rig.batch(types, rows, if len % 2 == 0 { 0.0 } else { 0.3 });
    let (indices, indices_there) = indices(rig, index, len, rows, nulls);
    rig.assert_rows(take(&on_device, &indices_there, &rig.ctx, &rig.out), &taken(&batch, &indices));
}

fn taking_from_every_type_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    for shape in [(101, 0.2), (70, 0.3), (33, 0.0), (0, 0.0)] {
        check_take(&rig, &data_types(), &DataType::Int32, 40, shape);
    }
    check_take(&rig, &data_types(), &DataType::Int32, 0, (5, 1.0));
}

fn wide_rows_of_a_fixed_size_are_gathered(device: &Device) {
    use DataType::*;
    let (rig, list) = (Rig::new(device), |item, size| DataType::new_fixed_size_list(item, size, true));
    let types = [
        FixedSizeBinary(257),
        FixedSizeBinary(40_000),
        list(UInt8, 1030),
        list(list(Float32, 16), 5),
        list(Boolean, 67),
    ];
    for shape in [(30, 0.2), (31, 0.0)] {
        check_take(&rig, &types, &Int32, 20, shape);
        check_filter(&rig, &types, shape, &[(0.5, 0.1)]);
    }
}

fn taking_by_every_integer_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    let integers: Vec<_> = data_types().into_iter().filter(DataType::is_integer).collect();
    for (shape, index) in lengths_and_null_shares().zip(integers.iter().cycle()) {
        let rows = match index {
            DataType::Int8 => 128,
            DataType::UInt8 => 256,
            _ => 3000,
        };
        check_take(&rig, &layouts(), index, rows, shape);
    }
}

fn a_compacted_slice_has_the_same_rows_and_shares_nothing(device: &Device) {
    let rig = Rig::new(device);
    for rows in [0, 70] {
        let (batch, on_device) = rig.batch(&data_types(), rows, 0.3);
        let compacted = compact(&on_device, &rig.ctx, &rig.out).unwrap();
        compacted
            .for_each_buffer(&mut |buffer| assert!(buffer.resource().is_none_or(|home| *home == rig.out)));
        rig.assert_same(Ok(compacted), &batch);
    }
}

fn compacting_keeps_only_what_the_rows_need(device: &Device) {
    let rig = Rig::new(device);
    let list_view = DataType::ListView(Field::new("item", DataType::Utf8, true).into());
    let types = [layouts(), vec![list_view]].concat();
    let (batch, on_device) = rig.batch(&types, 20_000, 0.1);
    let out = Statistics::new(&rig.out);
    let compacted = compact(&on_device.slice(9000, 1).unwrap(), &rig.ctx, &out);
    assert!(out.usage().current_bytes < 1000, "{:?}", out.usage());
    rig.assert_same(compacted, &batch.slice(9000, 1));

    // Views that repeat one value do not each get a copy of it.
    let (long, zeros) = (StringViewArray::from(vec!["x".repeat(1000)]), UInt8Array::from(vec![0; 1000]));
    let repeated = arrow_select::take::take(&long, &zeros, None).unwrap();
    let compacted = compact(&rig.upload_array(&repeated), &rig.ctx, &out);
    assert_eq!(out.usage().current_bytes, 17_000);
    assert_eq!(&rig.download(compacted), &repeated);
}

fn compacting_drops_the_items_of_rows_that_were_filtered_out(device: &Device) {
    let rig = Rig::new(device);
    let (items, item) =
        (Arc::new(Int32Array::from_iter_values(0..1000)), Field::new("item", DataType::Int32, true));
    // The rows that stay lie at both ends, and two of them overlap.
    let (starts, sizes) = (vec![0, 1, 3, 998], vec![2, 2, 995, 2]);
    let lists = ListViewArray::new(item.into(), starts.into(), sizes.into(), items, None);
    let mask = rig.upload_array(&BooleanArray::from(vec![true, true, false, true]));
    let kept =
        compact(&filter(&rig.upload_array(&lists), &mask, &rig.ctx, &rig.out).unwrap(), &rig.ctx, &rig.out)
            .unwrap();
    let items = rig.download(Ok(kept.children()[0].clone()));
    assert!(
        items.as_primitive::<Int32Type>().values().iter().all(|item| !(3..998).contains(item)),
        "{items:?}"
    );
    assert_eq!(cells(&rig.download(Ok(kept))), [0, 1, 3].map(|row| cells(&lists)[row].clone()));
}

fn long_rows_and_runs_of_empty_ones_are_gathered(device: &Device) {
    let rig = Rig::new(device);
    let text = |row: usize| match row % 1500 {
        7 => (0..100_000 + row).map(|at| char::from(b'a' + (at % 23) as u8)).collect(),
        8 | 1499 => row.to_string(),
        _ => String::new(),
    };
    let batch = batch_of(&[Arc::new(StringArray::from_iter_values((0..5000).map(text)))]);
    let backwards = UInt16Array::from_iter_values((0..5000).rev());
    let found = take(&rig.upload_batch(&batch), &rig.upload_array(&backwards), &rig.ctx, &rig.out);
    rig.assert_rows(found, &taken(&batch, &backwards));
}

fn nulls_at_the_end_of_a_slice_stay_in_place(device: &Device) {
    let rig = Rig::new(device);
    let words: StringArray = (0..70).map(|row| (row < 68).then(|| row.to_string())).collect();
    let (slice, all) = (
        rig.upload_array(&words).slice(45, 25).unwrap(),
        rig.upload_array(&BooleanArray::from(vec![true; 25])),
    );
    for copy in
        [Ok(slice.clone()), filter(&slice, &all, &rig.ctx, &rig.out), compact(&slice, &rig.ctx, &rig.out)]
    {
        let copy = rig.download(copy);
        assert_eq!((copy.len(), (0..25).filter(|&row| copy.is_null(row)).collect()), (25, vec![23, 24]));
    }
}

fn no_rows_still_have_an_offset(device: &Device) {
    let rig = Rig::new(device);
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1)]), Some([Some(2)])]);
    let none = filter(
        &rig.upload_array(&lists),
        &rig.upload_array(&BooleanArray::from(vec![false; 2])),
        &rig.ctx,
        &rig.out,
    )
    .unwrap();
    assert_eq!((none.len(), none.buffers()[0].to_host(&rig.ctx).unwrap()), (0, vec![0; 4]));
}

fn temporaries_stay_within_their_cap(device: &Device) {
    const ROWS: usize = 10_000_000;
    let rig = Rig::new(device);
    let temp = Statistics::new(&Limit::new(rig.ctx.temp(), 1 << 20));
    let ctx = ExecContext::builder(device).temp(&temp).build().unwrap();
    let values = rig.upload_array(&UInt8Array::from([1, 2, 3, 4].repeat(ROWS / 4)));
    let mask = BooleanArray::new_from_packed(vec![0b0001_0001_u8; ROWS / 8], 0, ROWS);
    let kept = rig.download(filter(&values, &rig.upload_array(&mask), &ctx, &rig.out));
    assert!(*kept == UInt8Array::from(vec![1; ROWS / 4]));
    assert!(temp.usage().peak_bytes <= 1 << 20 && temp.usage().current_bytes == 0);
}

fn bad_masks_and_indices_are_errors(device: &Device) {
    let (rig, kind) = (Rig::new(device), ErrorKind::InvalidArgument);
    let (ctx, out, values) = (&rig.ctx, &rig.out, rig.upload_array(&Int16Array::from_iter_values(0..300)));
    assert_fails(filter(&values, &values, ctx, out), kind, "a mask must be Boolean, not Int16");
    let long = rig.upload_array(&BooleanArray::from(vec![true; 301]));
    assert_fails(filter(&values, &long, ctx, out), kind, "the mask has 301 rows, and the input 300");
    assert_fails(
        filter(&values, &long.slice(0, 10).unwrap(), ctx, out),
        kind,
        "the mask has 10 rows, and the input 300",
    );
    assert_fails(take(&values, &long, ctx, out), kind, "indices must be integers, not Boolean");
    let outside: [&dyn Array; 5] = [
        &Int8Array::from(vec![0, -1, -1]),
        &Int32Array::from(vec![299, 300, 0]),
        &Int64Array::from(vec![0, i64::MIN, -1]),
        &Int64Array::from(vec![0, 1 << 32, 0]),
        &UInt64Array::from(vec![0, u64::MAX, 0]),
    ];
    for indices in outside {
        assert_fails(
            take(&values, &rig.upload_array(indices), ctx, out),
            kind,
            "the index in row 1 is outside the input's 300",
        );
    }
    let hidden = Int32Array::new(vec![-7, 2].into(), Some(vec![false, true].into()));
    assert_eq!(
        *rig.download(take(&values, &rig.upload_array(&hidden), ctx, out)),
        Int16Array::from(vec![None, Some(2)])
    );
    if device != &Device::host() {
        let elsewhere = ExecContext::new(&Device::host()).unwrap();
        assert_fails(compact(&values, &elsewhere, elsewhere.temp()), ErrorKind::DeviceMismatch, "cuda:0");
    }
}

fn a_null_index_needs_somewhere_to_go(device: &Device) {
    let rig = Rig::new(device);
    let strict = |data_type| Arc::new(Field::new("strict", data_type, false));
    let whole = rig.upload_array(&Int32Array::from(vec![None, Some(1), Some(0)]));
    let union = |mode| DataType::Union([(3, strict(DataType::Int8))].into_iter().collect(), mode);
    let fields = [
        strict(DataType::Int8),
        Field::new("sparse", union(arrow_schema::UnionMode::Sparse), true).into(),
        Field::new("dense", union(arrow_schema::UnionMode::Dense), true).into(),
        Field::new("runs", DataType::RunEndEncoded(strict(DataType::Int32), strict(DataType::Int8)), true)
            .into(),
    ];
    for field in fields {
        let batch = Generator::new(0).batch(&Arc::new(Schema::new([field])), 5);
        let on_device = rig.upload_batch(&batch);
        assert_fails(take(&on_device, &whole, &rig.ctx, &rig.out), ErrorKind::InvalidArgument, "null");
        let found = take(&on_device, &whole.slice(1, 2).unwrap(), &rig.ctx, &rig.out);
        rig.assert_rows(found, &Table::of(&batch).pick([Some(1), Some(0)]));
    }
}

fn offsets_that_would_overflow_are_errors(device: &Device) {
    let rig = Rig::new(device);
    let zeros = rig.upload_array(&UInt8Array::from(vec![0; 1 << 15]));
    let long = rig.upload_array(&StringArray::from(vec!["x".repeat(1 << 16)]));
    let runs = rig.upload_array(
        &RunArray::<Int16Type>::try_new(&Int16Array::from(vec![1]), &Int8Array::from(vec![5])).unwrap(),
    );
    for values in [long, runs] {
        assert_fails(
            take(&values, &zeros, &rig.ctx, &rig.out),
            ErrorKind::InvalidArgument,
            "overflow its type",
        );
    }
}

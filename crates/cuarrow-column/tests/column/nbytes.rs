//! Sizes worked out from Arrow's format. The Python tests compare every type with pyarrow.

use cuarrow_testing::Stall;

use crate::support::*;

device_tests![
    a_slice_counts_only_its_rows,
    no_slice_of_any_type_is_larger_than_its_array,
    values_of_a_fixed_width_are_counted_without_waiting,
    bad_offsets_are_an_error_that_names_the_column,
];

fn a_slice_counts_only_its_rows(device: &Device) {
    let (ctx, out) = setup(device);
    let batch =
        record_batch!(("n", Int64, [Some(1), None, Some(3)]), ("s", Utf8, ["a", "bc", "def"])).unwrap();
    let batch = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    assert_eq!(batch.nbytes(&ctx).unwrap(), (1 + 3 * 8) + (3 * 4 + 6));
    assert_eq!(batch.slice(1, 1).unwrap().nbytes(&ctx).unwrap(), (1 + 8) + (4 + 2));
}

fn no_slice_of_any_type_is_larger_than_its_array(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = Generator::new(0).batch(&schema_of(data_types()), 40);
    for array in DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap().columns() {
        let sizes = [(40, 0), (13, 9), (5, 30), (0, 40)]
            .map(|(offset, len)| array.slice(offset, len).unwrap().nbytes(&ctx).unwrap());
        assert!(sizes[1..].is_sorted() && sizes[0] <= sizes[3], "{}: {sizes:?}", array.data_type());
    }
}

fn values_of_a_fixed_width_are_counted_without_waiting(device: &Device) {
    let (ctx, out) = setup(device);
    let array = DeviceArray::from_host(&Int16Array::from(vec![1; 5]), &ctx, &out).unwrap();
    let _stall = Stall::new(ctx.stream()).unwrap();
    let after_the_stall = ctx.stream().record().unwrap();
    assert_eq!(array.nbytes(&ctx).unwrap(), 10);
    assert!(!after_the_stall.is_complete().unwrap());
}

fn bad_offsets_are_an_error_that_names_the_column(device: &Device) {
    let (ctx, out) = setup(device);
    for offsets in [[0_i32, 9], [3, 1], [-1, 2]] {
        let buffers = [offsets.map(i32::to_le_bytes).as_flattened(), b"short"]
            .map(|bytes| Buffer::from_host(bytes, &ctx, &out).unwrap());
        let array = DeviceArray::try_new(DataType::Utf8, 1, None, buffers, []).unwrap();
        let batch = DeviceRecordBatch::try_new(schema_of(vec![DataType::Utf8]), vec![array]).unwrap();
        assert_fails(batch.nbytes(&ctx), ErrorKind::InvalidData, "column \"c0\": the offsets go from");
    }
}

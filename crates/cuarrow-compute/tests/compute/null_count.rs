//! `null_count`, at every offset.

use crate::support::*;

device_tests![
    every_slice_of_every_type_counts_as_in_the_model,
    bits_may_start_at_any_byte_and_any_bit,
    null_count_keeps_the_contract
];

fn every_slice_of_every_type_counts_as_in_the_model(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let cases = data_types()
        .into_iter()
        .map(|data_type| (data_type, 90))
        .chain(LENGTHS.map(|len| (DataType::Boolean, len)));
    for (data_type, len) in cases {
        let (array, on_device) = generated(&data_type, len, 0.3, &ctx);
        let expected = cells(&array).iter().filter(|&cell| *cell == Cell::Null).count();
        assert_eq!(null_count(&on_device, &ctx).unwrap(), expected, "{data_type} {len}");
    }
}

fn bits_may_start_at_any_byte_and_any_bit(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let (bytes, on_device) = generated(&DataType::UInt8, 37, 0.0, &ctx);
    let bytes = bytes.as_primitive::<UInt8Type>().values();
    for skip in 0..9 {
        let bits = on_device.buffers()[0].slice(3 + skip, 37 - skip).unwrap();
        let array =
            DeviceArray::try_new(DataType::Struct(Default::default()), 8 * bits.len(), Some(bits), [], [])
                .unwrap();
        for (first, len) in
            [(0, array.len()), (1, 1), (5, 58), (7, 129), (63, 65), (64, 128), (69, array.len() - 69)]
        {
            let expected =
                (first..first + len).filter(|bit| bytes[skip + bit / 8] >> (bit % 8) & 1 == 0).count();
            assert_eq!(
                null_count(&array.slice(first, len).unwrap(), &ctx).unwrap(),
                expected,
                "{skip} {first} {len}"
            );
        }
    }
}

fn null_count_keeps_the_contract(device: &Device) {
    let (_, array) = generated(&DataType::Int8, 100, 0.3, &ExecContext::new(device).unwrap());
    assert_eq!(array.known_null_count(), None);
    assert_eq!(assert_resource_contract(device, |ctx, _| null_count(&array, ctx)).out.total_bytes, 0);
}

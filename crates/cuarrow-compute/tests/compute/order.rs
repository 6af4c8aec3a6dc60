//! `sort_indices` and `hash_partition`.

use arrow_cast::cast;
use cuarrow_memory::Arena;

use crate::support::*;

device_tests![
    every_flat_type_sorts_as_in_the_model,
    sorting_at_the_edges_of_tiles_is_as_in_the_model,
    several_keys_sort_as_in_the_model,
    keys_that_use_few_bits_or_all_of_them_sort_as_in_the_model,
    strings_of_any_length_sort_as_in_the_model,
    strings_with_a_common_prefix_sort_as_in_the_model,
    partitions_are_those_of_the_model,
    every_layout_is_partitioned_as_in_the_model,
    floats_that_are_one_key_are_in_one_part,
    every_flat_type_is_partitioned_alike_on_both_devices: cuda,
    valid_bits_and_empty_batches_survive_partitioning,
    mistakes_are_errors,
];

const OPTIONS: [SortOptions; 4] = [
    SortOptions { descending: false, nulls_first: true },
    SortOptions { descending: true, nulls_first: false },
    SortOptions { descending: false, nulls_first: false },
    SortOptions { descending: true, nulls_first: true },
];

#[track_caller]
fn check_sort(rig: &Rig, (batch, on_device): &(RecordBatch, DeviceRecordBatch), first_option: usize) {
    let options: Vec<_> = OPTIONS.into_iter().cycle().skip(first_option).take(batch.num_columns()).collect();
    let (keys, mut rows) = (Table::of(batch).columns, Vec::from_iter(0..batch.num_rows()));
    rows.sort_by(|&a, &b| {
        let mut orders = keys.iter().zip(&options).map(|(key, &options)| key[a].order(&key[b], options));
        orders.find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    });
    let expected = UInt32Array::from_iter_values(rows.into_iter().map(|row| row as u32));
    let found = rig.download(sort_indices(on_device, &options, &rig.ctx, &rig.out));
    assert!(*found == expected, "{} rows of {} by {options:?}", batch.num_rows(), batch.schema());
}

fn check_columns(rig: &Rig, columns: &[ArrayRef]) {
    let both = (batch_of(columns), rig.upload_batch(&batch_of(columns)));
    (0..4).for_each(|option| check_sort(rig, &both, option));
}

fn every_flat_type_sorts_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    for (index, data_type) in flat_types().into_iter().enumerate() {
        check_sort(&rig, &rig.batch(std::slice::from_ref(&data_type), 300, 0.2), index);
        check_sort(&rig, &rig.batch(&[data_type], 12, 0.0), index + 1);
    }
}

fn sorting_at_the_edges_of_tiles_is_as_in_the_model(device: &Device) {
    let rig = Rig::new(device);
    let large_tiles = device.cuda_ordinal().map(|_| ((1 << 20) + 4097, 0.1));
    for (index, (rows, nulls)) in
        lengths_and_null_shares().chain([(32_768, 0.0), (70_001, 0.1)]).chain(large_tiles).enumerate()
    {
        check_sort(&rig, &rig.batch(&[DataType::Int64], rows, nulls), index);
        check_sort(&rig, &rig.batch(&[DataType::UInt8], rows, nulls), index);
    }
}

fn several_keys_sort_as_in_the_model(device: &Device) {
    use DataType::*;
    let rig = Rig::new(device);
    let keyed = Dictionary(Int8.into(), Utf8.into());
    check_sort(&rig, &rig.batch(&[Boolean, keyed, Int8, Float64, Utf8], 9000, 0.5), 0);
    check_sort(&rig, &rig.batch(&vec![Boolean; 30], 3000, 0.3), 1);
    check_sort(&rig, &rig.batch(&flat_types(), 200, 0.95), 2);
}

fn keys_that_use_few_bits_or_all_of_them_sort_as_in_the_model(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    let choices: [&[i64]; 6] = [
        &[7],
        &[-1, 0],
        &[i64::MIN, 0],
        &[i64::MIN, i64::MAX, 5],
        &[i64::MIN + 1, i64::MAX],
        &[4097, 8193, 1 << 45 | 1],
    ];
    for values in choices {
        for nulls in [0.0, 0.3] {
            let pick =
                |_| Some(values[random.random_range(0..values.len())]).filter(|_| !random.random_bool(nulls));
            check_columns(&rig, &[Arc::new((0..100).map(pick).collect::<Int64Array>())]);
        }
    }
    let floats = [0.0, -0.0, f64::NAN, -f64::NAN, f64::INFINITY, -1.0, f64::NEG_INFINITY, 1e-320];
    check_columns(&rig, &[Arc::new(Float64Array::from(floats.repeat(2)))]);
    // The high words are equal, or differ only in sign.
    check_columns(
        &rig,
        &[Arc::new(Decimal256Array::from_iter_values(
            [3, -2, i128::MAX, 0, -9, 3].map(arrow_buffer::i256::from_i128),
        ))],
    );
    let intervals = [(0, 1, -1), (0, -1, 5), (0, 1, 1), (-1, 9, 0)]
        .map(|(months, days, nanos)| IntervalMonthDayNanoType::make_value(months, days, nanos));
    check_columns(&rig, &[Arc::new(IntervalMonthDayNanoArray::from(intervals.to_vec()))]);
}

fn strings_of_any_length_sort_as_in_the_model(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    for prefix in [0, 6, 28, 29, 500] {
        let word = |_| {
            let tail = (0..random.random_range(0..5)).map(|_| [0, 1, 0xff][random.random_range(0..3)]);
            Some([vec![b'x'; prefix], tail.collect()].concat()).filter(|_| random.random_bool(0.9))
        };
        check_columns(&rig, &[Arc::new((0..1003).map(word).collect::<BinaryArray>())]);
    }
}

/// With 2^20 rows, a GPU sorts longer strings by their bytes.
fn strings_with_a_common_prefix_sort_as_in_the_model(device: &Device) {
    let (rig, mut random) = (Rig::new(device), SmallRng::seed_from_u64(1));
    let most = if device == &Device::host() { 1000 } else { 1 << 20 };
    for (rows, prefix, middle, leading_nulls) in
        [(500, 5000, 0, 0), (500, 47, 0, 100), (500, 47, 300, 0), (most, 47, 40, 3)]
    {
        let url = |row| {
            let middle = ["a", "b"][random.random_range(0..2)].repeat(middle);
            (row >= leading_nulls)
                .then(|| format!("{}{middle}{}", "/".repeat(prefix), random.random_range(0..100_000)))
        };
        let urls = batch_of(&[Arc::new((0..rows).map(url).collect::<StringArray>())]);
        check_sort(&rig, &(urls.clone(), rig.upload_batch(&urls)), rows + prefix + leading_nulls);
    }
}

/// The hash that the documentation promises, for one key.
fn model(bytes: Option<&[u8]>, partitions: u64) -> usize {
    let mix = |hash: u64, word: u64| {
        let steps = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
        steps.into_iter().fold((hash ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15), |x, (shift, factor)| {
            (x ^ x >> shift).wrapping_mul(factor)
        })
    };
    // SplitMix64's published first output for the seed 0.
    assert_eq!(mix(0, 0), 0xe220_a839_7b1d_cdaf);
    let hash = bytes.map_or(mix(0, u64::MAX), |bytes| {
        let mut padded = bytes.to_vec();
        padded.resize(bytes.len().next_multiple_of(8), 0);
        padded
            .as_chunks()
            .0
            .iter()
            .fold(mix(0, bytes.len() as u64), |hash, word| mix(hash, u64::from_le_bytes(*word)))
    });
    ((u128::from(hash) * u128::from(partitions)) >> 64) as usize
}

fn partitions_are_those_of_the_model(device: &Device) {
    let rig = Rig::new(device);
    let (batch, on_device) =
        rig.batch(&[DataType::Utf8, DataType::Int32, DataType::new_list(DataType::Int8, true)], 9000, 0.1);
    let (table, words, numbers) = (Table::of(&batch), batch.column(0), batch.column(1));
    let by_word = words
        .as_string::<i32>()
        .iter()
        .map(|word| word.map(|word| word.as_bytes().to_vec()))
        .collect::<Vec<_>>();
    let by_number = numbers
        .as_primitive::<Int32Type>()
        .iter()
        .map(|number| number.map(|number| number.to_le_bytes().to_vec()))
        .collect();
    let keyed = DataType::Dictionary(DataType::Int16.into(), DataType::LargeUtf8.into());
    for (key, bytes, partitions) in [
        (words.clone(), &by_word, 1),
        (words.clone(), &by_word, 7),
        (cast(words, &DataType::Utf8View).unwrap(), &by_word, 7),
        (cast(words, &keyed).unwrap(), &by_word, 16),
        (numbers.clone(), &by_number, 300),
    ] {
        let mut expected = vec![vec![]; partitions];
        bytes
            .iter()
            .zip(0..)
            .for_each(|(bytes, row)| expected[model(bytes.as_deref(), partitions as u64)].push(row));
        let found =
            hash_partition(&on_device, &rig.upload_array(&key), partitions, &rig.ctx, &rig.out).unwrap();
        assert_eq!(found.len(), partitions);
        for (found, rows) in found.into_iter().zip(expected) {
            rig.assert_rows(Ok(found), &table.pick(rows.into_iter().map(Some)));
        }
    }
}

fn every_layout_is_partitioned_as_in_the_model(device: &Device) {
    let (rig, types) = (Rig::new(device), [vec![DataType::UInt64], layouts()].concat());
    for ((rows, nulls), partitions) in
        lengths_and_null_shares().zip([2, 8, 200, 256, 257, 33, 1].into_iter().cycle())
    {
        let (batch, on_device) = rig.batch(&types, rows, nulls);
        let (table, mut expected) = (Table::of(&batch), vec![vec![]; partitions]);
        for (row, key) in batch.column(0).as_primitive::<UInt64Type>().iter().enumerate() {
            let bytes = key.map(u64::to_le_bytes);
            expected[model(bytes.as_ref().map(|bytes| &bytes[..]), partitions as u64)].push(Some(row));
        }
        let found =
            hash_partition(&on_device, &on_device.columns()[0], partitions, &rig.ctx, &rig.out).unwrap();
        assert!(found.iter().map(DeviceRecordBatch::num_rows).eq(expected.iter().map(Vec::len)));
        rig.assert_rows(concat(&found, &rig.ctx, &rig.out), &table.pick(expected.concat()));
    }
}

fn floats_that_are_one_key_are_in_one_part(device: &Device) {
    let rig = Rig::new(device);
    let odd_nan = f64::from_bits(0x7ffc_0000_0000_0000);
    let keys = Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN, odd_nan, 1.5]);
    let rows = rig.upload_array(&UInt8Array::from_iter_values(0..6));
    for data_type in [DataType::Float16, DataType::Float32, DataType::Float64] {
        let keys = cast(&keys, &data_type).unwrap();
        let (data, width) = (keys.to_data(), data_type.primitive_width().unwrap());
        let parts = hash_partition(&rows, &rig.upload_array(&keys), 1000, &rig.ctx, &rig.out).unwrap();
        for (row, same_key) in [(0, vec![0, 1]), (2, vec![2, 3, 4]), (5, vec![5])] {
            let part = &parts[model(Some(&data.buffers()[0][row * width..][..width]), 1000)];
            assert_eq!(*rig.download(Ok(part.clone())), UInt8Array::from(same_key), "{data_type}");
        }
    }
}

fn every_flat_type_is_partitioned_alike_on_both_devices(device: &Device) {
    let rigs = [Rig::new(device), Rig::new(&Device::host())];
    for types in flat_types().into_iter().map(|data_type| vec![data_type]).chain([flat_types()]) {
        let [gpu, host] = rigs.each_ref().map(|rig| {
            let (numbers, (_, keys)) =
                (rig.upload_array(&UInt8Array::from_iter_values(0..200)), rig.batch(&types, 200, 0.2));
            let parts = hash_partition(&numbers, &keys, 3, &rig.ctx, &rig.out).unwrap();
            parts.into_iter().map(|part| rig.download(Ok(part))).collect::<Vec<_>>()
        });
        assert_eq!(gpu, host, "{types:?}");
    }
}

fn valid_bits_and_empty_batches_survive_partitioning(device: &Device) {
    let rig = Rig::new(device);
    // All that this arena hands back is zeros.
    let out = Arena::new(rig.ctx.temp(), 1 << 16).unwrap();
    drop(BufferMut::zeroed(1 << 16, &rig.ctx, &out).unwrap());
    let (words, bits) = (
        rig.upload_array(&StringArray::from(vec!["p", "q", "r"])),
        Buffer::from_host(&[0xff], &rig.ctx, &rig.out),
    );
    let words = DeviceArray::try_new(DataType::Utf8, 3, bits.ok(), words.buffers().to_vec(), []).unwrap();
    let parts = hash_partition(&words, &words, 2, &rig.ctx, &out).unwrap();
    assert!(parts.iter().all(|part| null_count(part, &rig.ctx).unwrap() == 0));
    let sorted = arrow_ord::sort::sort(&rig.download(concat(&parts, &rig.ctx, &rig.out)), None).unwrap();
    assert_eq!(*sorted, StringArray::from(vec!["p", "q", "r"]));

    let (empty, on_device) = rig.batch(&[DataType::Int32], 0, 0.0);
    let parts = hash_partition(&on_device, &on_device, 4, &rig.ctx, &rig.out).unwrap();
    assert_eq!(parts.len(), 4);
    parts.into_iter().for_each(|part| rig.assert_same(Ok(part), &empty));
}

fn mistakes_are_errors(device: &Device) {
    use ErrorKind::{InvalidArgument, Unsupported};
    let rig = Rig::new(device);
    let (ctx, out, (_, batch)) =
        (&rig.ctx, &rig.out, rig.batch(&[DataType::Int8, DataType::new_list(DataType::Int8, true)], 4, 0.0));
    let (key, endless) =
        (&batch.columns()[0], DeviceArray::try_new(DataType::Null, 1 << 32, None, [], []).unwrap());
    assert_fails(
        sort_indices(&batch, &OPTIONS[..2], ctx, out),
        Unsupported,
        "column \"c1\": List(Int8) cannot be ordered",
    );
    assert_fails(
        sort_indices(key, &OPTIONS, ctx, out),
        InvalidArgument,
        "there are 1 keys, and options for 4",
    );
    assert_fails(
        sort_indices(&batch.project(&[]).unwrap(), &[], ctx, out),
        InvalidArgument,
        "at least one key",
    );
    assert_fails(sort_indices(&endless, &OPTIONS[..1], ctx, out), Unsupported, "fewer than 2^32 rows");
    assert_fails(hash_partition(&batch, key, 0, ctx, out), InvalidArgument, "1 to 2^20 partitions, not 0");
    assert_fails(
        hash_partition(&batch, &key.slice(0, 3).unwrap(), 2, ctx, out),
        InvalidArgument,
        "the keys have 3 rows",
    );
}

//! Reading and writing files: every type, the resource contract, memory use, damage and stopping.

use std::fs;
use std::io::Cursor;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_compute::{col, lit};
use cuarrow_harness::{assert_fails, device_tests};
use cuarrow_io::{Compression, Format, ReadOptions, Source, WriteOptions};
use cuarrow_memory::{Device, ErrorKind, ExecContext, Pool, Result, Statistics};
use cuarrow_testing::{Generator, assert_resource_contract, data_types};

device_tests![
    every_type_comes_back_or_is_refused_by_name,
    reading_keeps_the_resource_contract,
    a_scan_of_ten_times_the_rows_takes_no_more_of_the_heap,
    damage_anywhere_in_a_file_is_an_error_or_harmless: host,
    a_read_can_be_stopped,
];

fn setup(device: &Device) -> (ExecContext, Statistics) {
    (ExecContext::new(device).unwrap(), Statistics::new(&Pool::new(device).unwrap()))
}

fn encoded(batches: &[RecordBatch], options: WriteOptions, ctx: &ExecContext) -> Result<Vec<u8>> {
    let (mut bytes, on_device) = (Vec::new(), DeviceRecordBatch::from_host_many(batches, ctx, ctx.temp())?);
    options.write_to(&mut bytes, batches[0].schema(), on_device, ctx).map(|_| bytes)
}

fn source(bytes: &[u8]) -> Source {
    Source::reader("the bytes", Cursor::new(bytes.to_vec()))
}

/// Numbers, text, views and a dictionary that differs between the batches.
fn mixed() -> [RecordBatch; 2] {
    let dictionary = DataType::Dictionary(DataType::Int16.into(), DataType::Utf8.into());
    let types = [
        DataType::Int64,
        DataType::Utf8,
        DataType::Utf8View,
        dictionary,
        DataType::new_list(DataType::Int8, true),
    ];
    let fields =
        ["n", "s", "v", "d", "l"].into_iter().zip(types).map(|(name, own)| Field::new(name, own, true));
    let (schema, mut generator) = (Arc::new(Schema::new(fields.collect::<Vec<_>>())), Generator::new(2));
    [20, 30].map(|rows| generator.batch(&schema, rows))
}

fn every_type_comes_back_or_is_refused_by_name(device: &Device) {
    let ((ctx, out), mut generator) = (setup(device), Generator::new(4));
    for data_type in data_types() {
        let schema = Arc::new(Schema::new(vec![Field::new("odd", data_type.clone(), true)]));
        let batches = [17, 9].map(|rows| generator.batch(&schema, rows));
        let name = data_type.to_string();
        // Random times and intervals do not fit Parquet's units, nor random decimals their precision.
        let may_be_refused = name.contains("Union")
            || data_type.is_temporal()
            || data_type.is_decimal()
            || ["Struct()", "FixedSizeBinary(0)"].contains(&&*name);
        let is_expanded = name.contains("RunEndEncoded")
            || name.contains("Dictionary")
                && !name.contains("Dictionary(Int16, Utf8)")
                && !matches!(&data_type, DataType::Dictionary(_, values) if values.is_primitive() || **values == DataType::Utf8);
        for format in [Format::Parquet, Format::ArrowFile, Format::ArrowStream] {
            let bytes = match encoded(&batches, WriteOptions::new().format(format), &ctx) {
                Err(error)
                    if format == Format::Parquet
                        && may_be_refused
                        && error.to_string().contains(r#"column "odd""#) =>
                {
                    continue;
                }
                bytes => bytes.unwrap_or_else(|error| panic!("{name} as {format:?}: {error}")),
            };
            let read = cuarrow_io::read(source(&bytes), &ctx, &out)
                .unwrap_or_else(|error| panic!("{name} as {format:?}: {error}"));
            let read = read.to_host(&ctx).unwrap();
            assert!(
                format == Format::Parquet && is_expanded || read.schema() == schema,
                "{name} as {format:?}: {:?}",
                read.schema()
            );
            let expected: Vec<_> = batches.iter().flat_map(|batch| shown(batch.column(0))).collect();
            assert_eq!(shown(read.column(0)), expected, "{name} as {format:?}");
        }
    }
    assert_eq!(out.usage().current_bytes, 0);
}

/// Each row as text, which is the same however the values are encoded.
fn shown(array: &ArrayRef) -> Vec<String> {
    let options = arrow_cast::display::FormatOptions::new().with_null("null");
    let formatter = arrow_cast::display::ArrayFormatter::try_new(array, &options).unwrap();
    (0..array.len()).map(|row| formatter.value(row).to_string()).collect()
}

fn reading_keeps_the_resource_contract(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let positive = || ReadOptions::new().columns(["v", "d"]).filter(col("n").gt(lit(0)));
    for format in [Format::Parquet, Format::ArrowStream] {
        let bytes = encoded(&mixed(), WriteOptions::new().format(format), &ctx).unwrap();
        for options in [ReadOptions::new(), positive(), ReadOptions::new().shard(1, 2).batch_rows(9)] {
            assert_resource_contract(device, |ctx, out| options.clone().read(source(&bytes), ctx, out));
            assert_resource_contract(device, |ctx, out| {
                options.clone().scan(source(&bytes), ctx, out)?.collect::<Result<Vec<_>>>()
            });
        }
    }
}

fn a_scan_of_ten_times_the_rows_takes_no_more_of_the_heap(device: &Device) {
    // Each thread may be 4 MiB ahead, and the smaller table must be longer than that.
    let rows = 500_000 * (4 + std::thread::available_parallelism().unwrap().get() as i64) / 8;
    let ((ctx, out), folder) = (setup(device), tempfile::tempdir().unwrap());
    let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..rows));
    let text: ArrayRef = Arc::new(StringArray::from_iter_values(
        (0..rows).map(|row| ["x".repeat(60), "y".repeat(70)][row as usize % 2].clone()),
    ));
    let batch = DeviceRecordBatch::from_host(
        &RecordBatch::try_from_iter([("n", numbers), ("s", text)]).unwrap(),
        &ctx,
        &out,
    )
    .unwrap();
    let path = folder.path().join("one.parquet");
    cuarrow_io::write(&path, batch.schema(), [batch], &ctx).unwrap();
    let growth = |copies: usize| {
        crate::heap::growth(|| {
            let scan = cuarrow_io::scan(Source::paths(vec![&path; copies]), &ctx, &out).unwrap();
            assert_eq!(scan.map(|batch| batch.unwrap().num_rows()).sum::<usize>(), copies * rows as usize);
        })
    };
    let (once, ten_times) = (growth(1), growth(10));
    assert!(ten_times < 2 * once, "{once} bytes, and then {ten_times}");
}

fn damage_anywhere_in_a_file_is_an_error_or_harmless(device: &Device) {
    let (ctx, out) = setup(device);
    let bytes =
        encoded(&mixed(), WriteOptions::new().format(Format::Parquet).compression(Compression::None), &ctx)
            .unwrap();
    let mut refused = 0;
    for (place, change) in (0..bytes.len()).flat_map(|place| [(place, 1), (place, 0xff)]) {
        let mut damaged = bytes.clone();
        damaged[place] ^= change;
        let growth = crate::heap::growth(|| match cuarrow_io::read(source(&damaged), &ctx, &out) {
            Ok(batch) => batch
                .to_host(&ctx)
                .unwrap()
                .columns()
                .iter()
                .for_each(|column| column.to_data().validate_full().unwrap()),
            Err(error) => {
                assert!(error.to_string().starts_with("cannot read the bytes"), "byte {place}: {error}");
                refused += 1;
            }
        });
        assert!(growth < 64 << 20, "byte {place} took {growth} bytes");
    }
    assert!(refused > 500 && out.usage().current_bytes == 0);
}

fn a_read_can_be_stopped(device: &Device) {
    let ((ctx, out), folder) = (setup(device), tempfile::tempdir().unwrap());
    for (name, format) in [("p", Format::Parquet), ("a", Format::ArrowFile)] {
        let path = folder.path().join(name);
        fs::write(&path, encoded(&mixed(), WriteOptions::new().format(format), &ctx).unwrap()).unwrap();
        let mut scan = ReadOptions::new().stop_if(|| true).scan(&path, &ctx, &out).unwrap();
        assert_fails(scan.next().unwrap(), ErrorKind::Aborted, "stopped");
        assert!(scan.next().is_none());
    }
}

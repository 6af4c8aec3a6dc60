//! CUDA IPC handles, and the Arrow IPC bytes behind them.

use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::*;
use arrow_ipc::reader::StreamReader;
use arrow_schema::{DataType, SchemaRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch, IpcReader};
use cuarrow_harness::{Peer, assert_fails, device_tests, eventually};
use cuarrow_ipc::handle::{self, Encoded, Handle};
use cuarrow_memory::*;
use cuarrow_testing::{assert_resource_contract, data_types};

use crate::support::{MIB, random_batch};

device_tests![
    slices_of_every_type_are_encoded_as_arrow_reads_them,
    sliced_strings_and_lists_give_their_own_rows,
    a_dictionary_is_encoded_only_when_it_changes,
    a_handle_is_read_and_written_as_arrow_does: host,
    the_host_points_to_channels: host,
    another_process_opens_a_handle_twice: cuda,
    a_process_that_sees_no_gpu_gets_an_error: cuda,
    opening_a_gibibyte_downloads_only_metadata: cuda,
    an_export_opens_in_its_own_process_and_exposes_only_zeros: cuda,
    only_direct_memory_can_be_exported: cuda,
    exporting_keeps_the_contract: cuda,
    a_thousand_exports_leave_the_gpu_as_it_was: cuda,
];

pub fn to_hex(handle: Handle) -> String {
    handle.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn from_hex(text: &str) -> Handle {
    let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap());
    Handle::from_bytes(&bytes.collect::<Vec<_>>()).unwrap()
}

/// The tests keep each export until its readers have said that they are done.
pub fn open(handle: Handle, schema: Option<SchemaRef>, ctx: &ExecContext) -> Result<Vec<DeviceRecordBatch>> {
    // SAFETY: each test keeps its export, unchanged, until the readers have finished.
    let region = unsafe { handle.open(ctx.device()) }?;
    schema
        .into_iter()
        .fold(IpcReader::builder(), |builder, schema| builder.schema(schema))
        .read_buffer(region, ctx, ctx.temp())?
        .collect()
}

fn generated(types: Vec<DataType>, seed: u64) -> RecordBatch {
    random_batch(types, seed, 40)
}

fn upload(batch: &RecordBatch, ctx: &ExecContext) -> DeviceRecordBatch {
    DeviceRecordBatch::from_host(batch, ctx, ctx.temp()).unwrap()
}

/// What arrow-rs reads from the encoding of some batches, and that encoding's size.
fn through_arrow(batches: &[DeviceRecordBatch], ctx: &ExecContext) -> (Vec<RecordBatch>, usize) {
    let encoded = Encoded::stream(&batches[0].schema(), batches, ctx).unwrap();
    let bytes = encoded.write(encoded.size(), ctx, ctx.temp()).unwrap().to_host(ctx).unwrap();
    (StreamReader::try_new(&bytes[..], None).unwrap().map(|batch| batch.unwrap()).collect(), bytes.len())
}

fn slices_of_every_type_are_encoded_as_arrow_reads_them(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let [a, b] = [1, 2].map(|seed| generated(data_types(), seed));
    let a_on_device = upload(&a, &ctx);
    let b_on_device = upload(&b, &ctx);
    let slices =
        [a_on_device.slice(3, 20), a_on_device.slice(8, 9), b_on_device.slice(40, 0), Ok(b_on_device)]
            .map(Result::unwrap);
    assert!(through_arrow(&slices, &ctx).0 == [a.slice(3, 20), a.slice(8, 9), b.slice(40, 0), b]);
}

fn sliced_strings_and_lists_give_their_own_rows(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(
        [vec![Some(1)], vec![], vec![Some(2), Some(3)]].map(Some),
    );
    let long = "a".repeat(100_000);
    for first in ["a", &long] {
        let columns: [(_, ArrayRef); 2] = [
            ("word", Arc::new(StringArray::from(vec![first, "bc", "def"]))),
            ("list", Arc::new(lists.clone())),
        ];
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        let (read, size) = through_arrow(&[upload(&batch, &ctx).slice(1, 2).unwrap()], &ctx);
        assert!(read == [batch.slice(1, 2)] && size < 2000, "{size}");
    }
}

fn a_dictionary_is_encoded_only_when_it_changes(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let [a, b] = ["a", "b"].map(|letter| {
        let column: DictionaryArray<Int32Type> = [&*letter.repeat(100_000)].into_iter().collect();
        RecordBatch::try_from_iter([("code", Arc::new(column) as ArrayRef)]).unwrap()
    });
    let a_on_device = upload(&a, &ctx);
    let b_on_device = upload(&b, &ctx);
    let (read, size) =
        through_arrow(&[a_on_device.clone(), a_on_device.clone(), b_on_device.clone(), b_on_device], &ctx);
    assert!(read == [a.clone(), a, b.clone(), b] && size < 210_000, "{size}");
    assert_fails(
        Encoded::batch(&a_on_device, &ctx),
        ErrorKind::InvalidArgument,
        "column \"code\": a batch on its own has no place",
    );
}

fn a_handle_is_read_and_written_as_arrow_does(_: &Device) {
    let sized = |len: i64, raw: usize| [&len.to_ne_bytes()[..], &vec![7; raw]].concat();
    [sized(0, 0), sized(1234, 64)]
        .into_iter()
        .for_each(|bytes| assert_eq!(Handle::from_bytes(&bytes).unwrap().to_bytes(), bytes));
    for (bytes, words) in
        [(vec![], "not 0"), (sized(1, 0), "not 8"), (sized(1, 65), "not 73"), (sized(-1, 64), "size is -1")]
    {
        assert_fails(Handle::from_bytes(&bytes), ErrorKind::InvalidData, words);
    }
}

fn the_host_points_to_channels(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let batch = upload(&generated(vec![DataType::Int8], 1), &ctx);
    let out = Direct::new(device);
    assert_fails(
        handle::export(&batch.schema(), [&batch], &ctx, &out),
        ErrorKind::Unsupported,
        "use a channel",
    );
    assert_fails(handle::export_batch(&batch, &ctx, &out), ErrorKind::Unsupported, "use a channel");
    assert_fails(
        open(Handle::from_bytes(&[0; 8]).unwrap(), None, &ctx),
        ErrorKind::Unsupported,
        "use a channel",
    );
}

fn another_process_opens_a_handle_twice(device: &Device) {
    let mut reader = Peer::spawn(device, |device, test| {
        let ctx = ExecContext::new(device).unwrap();
        let handle = from_hex(&test.hear());
        let expected = generated(data_types(), 1);
        let [first, second] = [(); 2].map(|()| open(handle, None, &ctx).unwrap());
        assert!(first[0].to_host(&ctx).unwrap() == expected);
        drop(first);
        ctx.synchronize().unwrap();
        assert!(second[1].to_host(&ctx).unwrap() == expected.slice(5, 9));
        let too_long = [&(1_i64 << 30).to_ne_bytes(), &handle.to_bytes()[8..]].concat();
        assert_fails(
            open(Handle::from_bytes(&too_long).unwrap(), None, &ctx),
            ErrorKind::InvalidData,
            "the handle claims",
        );
    });
    let ctx = ExecContext::new(device).unwrap();
    let batch = upload(&generated(data_types(), 1), &ctx);
    let export =
        handle::export(&batch.schema(), [&batch, &batch.slice(5, 9).unwrap()], &ctx, &Direct::new(device))
            .unwrap();
    reader.say(to_hex(export.handle()));
    reader.join();
}

fn a_process_that_sees_no_gpu_gets_an_error(device: &Device) {
    let mut reader = Peer::spawn_with(&Device::host(), &[("CUDA_VISIBLE_DEVICES", "")], |_, test| {
        let handle = from_hex(&test.hear());
        assert_fails(Device::cuda(0), ErrorKind::DeviceUnavailable, "cuda:0");
        assert_fails(
            open(handle, None, &ExecContext::new(&Device::detect()).unwrap()),
            ErrorKind::Unsupported,
            "host device",
        );
    });
    let ctx = ExecContext::new(device).unwrap();
    let export =
        handle::export_batch(&upload(&generated(vec![DataType::Int8], 1), &ctx), &ctx, &Direct::new(device))
            .unwrap();
    reader.say(to_hex(export.handle()));
    reader.join();
}

/// A context that counts what passes through the host.
fn counting_context(device: &Device) -> (ExecContext, Statistics) {
    let staging = Statistics::new(&PinnedPool::new(device));
    (ExecContext::builder(device).staging(&staging).build().unwrap(), staging)
}

fn opening_a_gibibyte_downloads_only_metadata(device: &Device) {
    const ROWS: usize = 8 * MIB;
    let mut reader = Peer::spawn(device, |device, test| {
        let (ctx, staging) = counting_context(device);
        let batches = open(from_hex(&test.hear()), None, &ctx).unwrap();
        assert!((1..64 << 10).contains(&staging.usage().total_bytes), "{:?}", staging.usage());
        let last = batches[0].columns()[15].slice(ROWS - 1, 1).unwrap().to_host(&ctx).unwrap();
        assert_eq!(*last, Int64Array::from(vec![0x0f0f_0f0f_0f0f_0f0f]));
    });
    let (ctx, staging) = counting_context(device);
    let columns = (0..16).map(|byte| {
        let mut values = BufferMut::zeroed(8 * ROWS, &ctx, ctx.temp()).unwrap();
        values.fill(byte, &ctx).unwrap();
        DeviceArray::try_new(DataType::Int64, ROWS, None, [values.freeze()], []).unwrap()
    });
    let batch =
        DeviceRecordBatch::try_new(generated(vec![DataType::Int64; 16], 1).schema(), columns.collect())
            .unwrap();
    let export = handle::export(&batch.schema(), [&batch], &ctx, &Direct::new(device)).unwrap();
    assert!(export.buffer().len() > 1 << 30 && staging.usage().total_bytes < 64 << 10);
    reader.say(to_hex(export.handle()));
    reader.join();
}

fn an_export_opens_in_its_own_process_and_exposes_only_zeros(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let out = Statistics::new(&Direct::new(device));
    let batch = generated(vec![DataType::Utf8], 1);
    let export = handle::export_batch(&upload(&batch, &ctx), &ctx, &out).unwrap();
    assert_eq!((out.usage().total_count, out.usage().total_bytes), (1, 2 * MIB));
    // SAFETY: the export holds that much, and outlives the download.
    let page = unsafe {
        Buffer::from_foreign(device, MemoryKind::Device, export.buffer().address(), 2 * MIB, None, ())
    };
    assert!(page.to_host(&ctx).unwrap()[export.buffer().len()..].iter().all(|&byte| byte == 0));
    let opened = open(export.handle(), Some(batch.schema()), &ctx).unwrap();
    drop(export);
    assert_eq!(opened[0].to_host(&ctx).unwrap(), batch);
    drop(opened);
    assert_eq!(out.usage().current_bytes, 0);
}

fn only_direct_memory_can_be_exported(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let batch = upload(&generated(vec![DataType::Int8], 1), &ctx);
    let direct = Direct::new(device);
    let unfit: [Resource; 5] = [
        Pool::builder(device).limit(2 * MIB).build().unwrap().into(),
        DriverPool::new(device).unwrap().into(),
        Arena::new(&direct, 8 * MIB).unwrap().into(),
        Poison::new(&direct).into(),
        PinnedPool::new(device).into(),
    ];
    for out in unfit.iter().map(Statistics::new) {
        assert_fails(
            handle::export_batch(&batch, &ctx, &out),
            ErrorKind::InvalidArgument,
            "`out` must be `Direct`",
        );
        assert_eq!(out.usage().current_bytes, 0);
    }
}

/// The contract's check passes a pool as `out`, which cannot be exported. So this tests only the step that allocates.
fn exporting_keeps_the_contract(device: &Device) {
    let batch =
        upload(&generated(vec![DataType::Utf8, DataType::Boolean], 1), &ExecContext::new(device).unwrap())
            .slice(3, 9)
            .unwrap();
    assert_resource_contract(device, |ctx, out| {
        Encoded::stream(&batch.schema(), [&batch], ctx)?.write(2 * MIB, ctx, out)
    });
}

fn a_thousand_exports_leave_the_gpu_as_it_was(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let out = Direct::new(device);
    let batch = upload(&generated(vec![DataType::Int64], 1), &ctx);
    let export = || drop(handle::export_batch(&batch, &ctx, &out).unwrap());
    export();
    eventually("the first export is freed", || out.report().reserved_bytes == 0);
    let before = device.free_memory().unwrap();
    (0..1000).for_each(|_| export());
    eventually("the GPU's free memory is back", || device.free_memory().unwrap() >= before);
}

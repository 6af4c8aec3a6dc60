//! Ranges of rows, copies, and reading to the host.

use arrow_array::{ArrayRef, Int32Array, RecordBatch, StringViewArray};
use arrow_select::concat::concat_batches;
use cuarrow_memory::{FailNth, Statistics};
use cuarrow_testing::assert_resource_contract;

use crate::support::*;

device_tests![
    any_range_of_rows_is_the_same_as_a_slice,
    copies_hold_nothing_of_the_servers,
    a_copy_that_fails_loses_no_batch,
    copies_cross_between_devices: cuda,
    a_reader_that_cannot_see_the_gpu_gets_copies: cuda,
    a_table_on_the_host_is_split_evenly,
    a_slice_of_views_takes_only_the_buffers_of_its_rows,
];

fn numbers(rows: std::ops::Range<usize>) -> RecordBatch {
    let column = Int32Array::from_iter(rows.map(|row| (row % 5 > 0).then_some(row as i32)));
    RecordBatch::try_from_iter_with_nullable([("n", Arc::new(column) as ArrayRef, true)]).unwrap()
}

fn put(TestServer { server, producer, .. }: &TestServer, batches: &[RecordBatch]) -> Ticket {
    let uploaded = DeviceRecordBatch::from_host_many(batches, &producer.ctx, &producer.pool).unwrap();
    server.put("t", batches[0].schema(), uploaded).unwrap()
}

fn on_host(receiver: Receiver) -> Vec<RecordBatch> {
    let ctx = ExecContext::new(receiver.device()).unwrap();
    receiver.to_host(&ctx).map(|batch| batch.unwrap()).collect()
}

fn any_range_of_rows_is_the_same_as_a_slice(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = put(&served, &[0..0, 0..3, 3..3, 3..4, 4..13, 13..13].map(numbers));
    let joined = |batches: Vec<RecordBatch>| concat_batches(&numbers(0..0).schema(), &batches).unwrap();
    for (start, stop) in
        (0..16).flat_map(|start| (start..16).chain([usize::MAX]).map(move |stop| (start, stop)))
    {
        assert_eq!(
            joined(on_host(ticket.read().rows(start..stop).open().unwrap())),
            numbers(start.min(13)..stop.min(13))
        );
    }
    assert_eq!(on_host(ticket.read().rows(3..6).shard(1, 2).open().unwrap()), [numbers(4..6)]);
    assert_fails(
        ticket.read().rows(std::ops::Range { start: 2, end: 1 }).open(),
        ErrorKind::Rejected,
        "start at 2 and stop at 1",
    );
}

fn copies_hold_nothing_of_the_servers(device: &Device) {
    let served = TestServer::writable(device);
    let own = Producer::new(device);
    let expected = [1, 2].map(|seed| random_batch(data_types(), seed, 30));
    let read = put(&served, &expected).read().copies_on(&own.ctx, &own.pool);
    assert_eq!(read.clone().open().unwrap().transport(), Transport::Mapped);
    let mut receiver = read.copy(true).open().unwrap();
    let copies: Vec<_> = receiver.by_ref().map(Result::unwrap).collect();
    assert_eq!(receiver.transport(), Transport::Copied);
    served.server.remove("t").unwrap();
    served.producer.await_empty();
    assert!(copies.iter().map(|copy| copy.to_host(&own.ctx).unwrap()).eq(expected));
    drop(copies);
    own.await_live(0);
}

fn a_copy_that_fails_loses_no_batch(device: &Device) {
    let served = TestServer::writable(device);
    let ctx = &served.producer.ctx;
    let ticket = served.put("t", 0..3);
    let out = FailNth::new(ctx.temp(), 4);
    let mut receiver = ticket.read().copy(true).copies_on(ctx, &out).open().unwrap();
    assert_batch(&next(&mut receiver), 0);
    assert_eq!(receiver.recv().unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(receiver.zip(1..).map(|(batch, byte)| assert_batch(&batch.unwrap(), byte)).count(), 2);
}

fn copies_cross_between_devices(gpu: &Device) {
    for (theirs, ours) in [(gpu, &Device::host()), (&Device::host(), gpu)] {
        let served = TestServer::writable(theirs);
        let own = Producer::new(ours);
        let expected = [random_batch(data_types(), 1, 30)];
        let receiver =
            put(&served, &expected).read().copy(true).copies_on(&own.ctx, &own.pool).open().unwrap();
        assert!(receiver.device() == ours && on_host(receiver) == expected);
    }
}

fn a_reader_that_cannot_see_the_gpu_gets_copies(device: &Device) {
    let served = TestServer::writable(device);
    let mut blind = Peer::spawn_with(&Device::host(), &[("CUDA_VISIBLE_DEVICES", "")], |host, test| {
        let ticket: Ticket = test.hear().parse().unwrap();
        assert_fails(ticket.read().copy(false).open(), ErrorKind::DeviceMismatch, "cannot see GPU-");
        let receiver = ticket.read().rows(5..145).open().unwrap();
        assert_eq!((receiver.transport(), receiver.device()), (Transport::Copied, host));
        let expected = [(0, 5), (1, 0), (2, 0), (3, 0), (4, 0)].map(|(seed, start)| {
            random_batch(data_types(), seed, 30).slice(start, if seed % 4 == 0 { 25 } else { 30 })
        });
        assert!(on_host(receiver) == expected);
        test.say("read");
        test.hear();
    });
    blind.say(put(&served, &[0, 1, 2, 3, 4].map(|seed| random_batch(data_types(), seed, 30))));
    blind.expect("read");
    served.server.remove("t").unwrap();
    served.producer.await_empty();
}

fn a_table_on_the_host_is_split_evenly(device: &Device) {
    let served = TestServer::writable(device);
    let Producer { ctx, pool, .. } = &served.producer;
    let schema = numbers(0..0).schema();
    let split = |rows| {
        DeviceRecordBatch::from_host_split(
            schema.clone(),
            [0..1, 1..1, 1..12, 12..14].map(numbers).map(Ok),
            rows,
            ctx,
            pool,
        )
    };
    let ticket = served.server.put("t", schema.clone(), split(4)).unwrap();
    assert_eq!(on_host(ticket.open().unwrap()), [0..4, 4..8, 8..12, 12..14].map(numbers));
    assert_fails(served.server.put("t", schema.clone(), split(0)), ErrorKind::InvalidArgument, "at least 1");
    assert_resource_contract(device, |ctx, out| {
        DeviceRecordBatch::from_host_split(schema.clone(), [0..3, 3..9].map(numbers).map(Ok), 4, ctx, out)
            .collect::<Result<Vec<_>>>()
    });
}

fn a_slice_of_views_takes_only_the_buffers_of_its_rows(device: &Device) {
    let mut texts = arrow_array::builder::StringViewBuilder::new().with_fixed_block_size(40);
    (0..1000).for_each(|row| texts.append_option((row % 7 > 0).then(|| format!("{row:040}"))));
    let texts: StringViewArray = texts.finish();
    let producer = Producer::new(device);
    let expected = RecordBatch::try_from_iter([("text", Arc::new(texts.clone()) as ArrayRef)]).unwrap();
    let Producer { ctx, pool, .. } = &producer;
    let out = Statistics::new(&producer.pool);
    let upload = |bytes: &[u8]| Buffer::from_host(bytes, ctx, pool).unwrap();
    let buffers =
        [texts.views().inner()].into_iter().chain(texts.data_buffers().iter()).map(|bytes| upload(bytes));
    let validity = arrow_array::Array::nulls(&texts).map(|nulls| upload(nulls.buffer()));
    let column = DeviceArray::try_new(DataType::Utf8View, 1000, validity, buffers, []).unwrap();
    let whole = DeviceRecordBatch::try_new(expected.schema(), vec![column]).unwrap();
    let (mut sender, mut receiver) =
        producer.pair(|request| request.reply(expected.schema(), ctx, &out).unwrap());
    assert_eq!(sender.send(&whole).unwrap().bytes_copied, 0);
    assert_eq!(next(&mut receiver).columns()[0].buffers().len(), 1 + texts.data_buffers().len());
    sender.send(&whole.slice(501, 10).unwrap()).unwrap();
    let slice = next(&mut receiver);
    assert_eq!(
        (slice.columns()[0].buffers().len(), slice.to_host(ctx).unwrap()),
        (1 + 9, expected.slice(501, 10))
    );
    // Its views, and its validity bits.
    assert_eq!(out.usage().current_bytes, 160 + 2);
}

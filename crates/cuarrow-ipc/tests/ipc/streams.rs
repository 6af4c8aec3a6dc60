//! Which batches arrive through a channel, and when.

use std::collections::HashMap;

use arrow_array::RecordBatch;
use cuarrow_memory::{Arena, Direct, DriverPool, FixedSize, Limit, Managed, PinnedPool, Poison};

use crate::support::*;

device_tests![
    every_type_arrives_equal_with_nothing_copied,
    a_batch_goes_out_only_when_its_writes_have_finished,
    a_batch_does_not_wait_for_work_queued_after_it,
    a_column_may_span_chunks,
    send_waits_for_the_window_and_can_be_repeated,
    unshareable_buffers_are_copied_once,
    whatever_is_built_over_a_pool_is_shared_where_it_lies,
    a_forwarded_batch_outlives_the_process_that_forwarded_it,
    only_finish_ends_a_stream_quietly,
    a_batch_must_match_the_stream,
    a_slice_that_must_be_copied_costs_its_own_rows,
    a_batch_of_a_hundred_thousand_columns_arrives,
];

/// Both processes generate these, each for itself.
fn batches_of_every_type() -> Vec<RecordBatch> {
    let note = || HashMap::from([("note".to_owned(), "kept".to_owned())]);
    let fields =
        data_types().into_iter().map(|data_type| Field::new("column", data_type, true).with_metadata(note()));
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()).with_metadata(note()));
    let shapes = [(90, 0.2), (0, 0.2), (90, 1.0), (90, 0.0), (1, 0.5)];
    shapes.map(|(rows, nulls)| Generator::new(rows as u64).null_share(nulls).batch(&schema, rows)).into()
}

fn every_type_arrives_equal_with_nothing_copied(device: &Device) {
    let mut reader = Peer::spawn(device, |device, test| {
        let mut receiver = connect(test);
        let ctx = ExecContext::new(device).unwrap();
        assert_eq!(receiver.device(), device);
        for expected in batches_of_every_type() {
            assert!(next(&mut receiver).to_host(&ctx).unwrap() == expected);
            let rows = expected.num_rows();
            assert!(
                next(&mut receiver).to_host(&ctx).unwrap() == expected.slice(rows / 7 + rows % 2, rows / 2)
            );
        }
        assert!(receiver.recv().unwrap().is_none());
    });
    let producer = Producer::new(device);
    let batches = batches_of_every_type();
    let mut sender = producer.reply(producer.invite(&mut reader), batches[0].schema());
    for batch in DeviceRecordBatch::from_host_many(&batches, &producer.ctx, &producer.pool).unwrap() {
        let rows = batch.num_rows();
        for batch in [batch.clone(), batch.slice(rows / 7 + rows % 2, rows / 2).unwrap()] {
            assert_eq!(sender.send(&batch).unwrap().bytes_copied, 0);
        }
    }
    sender.finish().unwrap();
    reader.join();
    producer.await_empty();
}

fn a_batch_goes_out_only_when_its_writes_have_finished(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let mut receiver = connect(test);
        test.expect("sent");
        receiver.set_timeout(Some(Duration::from_millis(200)));
        assert_fails(receiver.recv(), ErrorKind::TimedOut, "a batch");
        test.say("nothing yet");
        receiver.set_timeout(Some(TIMEOUT));
        assert_batch(&next(&mut receiver), 5);
    });
    drop(producer.batch(0, KIB));
    let stall = Stall::new(producer.ctx.stream()).unwrap();
    assert_eq!(sender.send(&producer.batch(5, KIB)).unwrap().bytes_shared, COLUMNS * KIB);
    reader.say("sent");
    reader.expect("nothing yet");
    // No further call is made: the channel's own thread sends it.
    drop(stall);
    reader.join();
}

fn a_batch_does_not_wait_for_work_queued_after_it(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    sender.send(&producer.batch(0, KIB)).unwrap();
    assert_batch(&next(&mut receiver), 0);
    let earlier = Stall::new(producer.ctx.stream()).unwrap();
    (1..4).for_each(|byte| _ = sender.send(&producer.batch(byte, KIB)).unwrap());
    let later = Stall::new(producer.ctx.stream()).unwrap();
    drop(earlier);
    let batches = [(); 3].map(|()| next(&mut receiver));
    assert!(!producer.ctx.stream().record().unwrap().is_complete().unwrap());
    drop(later);
    batches.iter().zip(1..).for_each(|(batch, byte)| assert_batch(batch, byte));
}

fn a_column_may_span_chunks(device: &Device) {
    // Chunks of 2 MiB, and then of 32.
    for (limit, rows) in [(126 * MIB, 41 * MIB + 1), (256 * MIB, 41 * MIB + 1)] {
        let producer = Producer::with_limit(device, limit);
        let (reader, mut sender) = producer.serve(|_, test| assert_batch(&next(&mut connect(test)), 9));
        sender.send(&producer.batch(9, rows)).unwrap();
        reader.join();
        producer.await_empty();
    }
}

fn send_waits_for_the_window_and_can_be_repeated(device: &Device) {
    let producer = Producer::new(device);
    for window in [1, 2, 5] {
        let (mut sender, mut receiver) =
            producer.pair(|request| producer.reply(request.window(window), schema()));
        (0..window).for_each(|index| _ = sender.send(&producer.batch(index as u8, 10)).unwrap());
        let last = producer.batch(window as u8, 10);
        sender.set_timeout(Some(Duration::from_millis(50)));
        assert_fails(sender.send(&last), ErrorKind::TimedOut, "the receiver to take a batch");
        sender.set_timeout(Some(TIMEOUT));
        (0..window).for_each(|index| assert_batch(&next(&mut receiver), index as u8));
        sender.send(&last).unwrap();
        sender.finish().unwrap();
        assert_batch(&next(&mut receiver), window as u8);
        assert!(receiver.next().is_none());
    }
}

fn unshareable_buffers_are_copied_once(device: &Device) {
    let producer = Producer::new(device);
    let pinned = PinnedPool::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    let shareable = producer.batch(1, 100);
    let other = batch(7, 100, &producer.ctx, &pinned).unwrap();
    let columns = [&shareable, &other, &other].map(|batch| batch.columns()[0].clone());
    let report = sender.send(&DeviceRecordBatch::try_new(schema(), columns.into()).unwrap()).unwrap();
    assert_eq!((report.bytes_shared, report.bytes_copied), (300, 100));
    next(&mut receiver)
        .columns()
        .iter()
        .zip([1, 7, 7])
        .for_each(|(column, byte)| assert_column(column, byte));

    let (mut sender, _receiver) =
        producer.pair(|request| request.reply(schema(), &producer.ctx, &pinned).unwrap());
    assert_fails(sender.send(&other), ErrorKind::Unsupported, "reply with a Pool");
}

fn whatever_is_built_over_a_pool_is_shared_where_it_lies(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    let pool = &producer.pool;
    let resources: [(Resource, bool); 7] = [
        (Arena::new(pool, MIB).unwrap().into(), true),
        (FixedSize::new(pool, KIB, 8).unwrap().into(), true),
        (Limit::new(&Poison::new(pool), MIB).into(), true),
        (Arena::new(&Direct::new(device), MIB).unwrap().into(), false),
        (Direct::new(device).into(), false),
        (DriverPool::new(device).unwrap().into(), false),
        (Managed::new(device).into(), false),
    ];
    for (out, shareable) in resources {
        let copied = sender.send(&batch(3, KIB, &producer.ctx, &out).unwrap()).unwrap().bytes_copied;
        let received = next(&mut receiver);
        let shared = if shareable { COLUMNS * KIB } else { 0 };
        assert_eq!((copied, out.report().unwrap().leased_bytes), (COLUMNS * KIB - shared, shared), "{out:?}");
        assert_batch(&received, 3);
        assert_fails(
            received.columns()[0].buffers()[0].as_host_slice(),
            ErrorKind::Unsupported,
            "another library or process",
        );
    }
}

fn a_forwarded_batch_outlives_the_process_that_forwarded_it(device: &Device) {
    let producer = Producer::new(device);
    let (mut middle, mut sender) = producer.serve(|device, test| {
        let batch = next(&mut connect(test));
        let relay = Producer::new(device);
        let mut sender = relay.reply(relay.invite(test), schema());
        assert_eq!(sender.send(&batch).unwrap().bytes_copied, COLUMNS * KIB);
        drop(relay);
        test.say("forwarded");
        test.hear();
    });
    sender.send(&producer.batch(3, KIB)).unwrap();
    let forwarded = next(&mut connect(&mut middle));
    middle.expect("forwarded");
    middle.kill();
    producer.await_live(0);
    producer.overwrite_free_memory();
    assert_batch(&forwarded, 3);
}

fn only_finish_ends_a_stream_quietly(device: &Device) {
    let producer = Producer::new(device);
    let endings: [(fn(Sender), _); 2] =
        [(|sender| sender.abort("no\nmore").unwrap(), "no\\nmore"), (drop, "without finishing")];
    for (end, words) in endings {
        let (mut sender, mut receiver) = producer.loopback();
        sender.send(&producer.batch(1, 10)).unwrap();
        end(sender);
        assert_batch(&receiver.next().unwrap().unwrap(), 1);
        assert_fails(receiver.next().unwrap(), ErrorKind::Aborted, words);
        assert!(receiver.next().is_none());
        assert_fails(receiver.recv(), ErrorKind::Aborted, words);
    }
}

fn a_batch_must_match_the_stream(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    let good = producer.batch(1, 10);
    assert_fails(
        sender.send(&good.project(&[0]).unwrap()),
        ErrorKind::InvalidArgument,
        "it has 1 columns, where 3 are expected",
    );
    assert_fails(
        sender.send(&good.project(&[0, 2, 2]).unwrap()),
        ErrorKind::InvalidArgument,
        "no column \"c1\"",
    );
    if device.cuda_ordinal().is_some() {
        assert_fails(
            sender.send(&Producer::new(&Device::host()).batch(1, 10)),
            ErrorKind::DeviceMismatch,
            "on host",
        );
    }
    sender.send(&good.project(&[2, 0, 1]).unwrap()).unwrap();
    assert_batch(&next(&mut receiver), 1);
}

fn a_slice_that_must_be_copied_costs_its_own_rows(device: &Device) {
    let producer = Producer::with_limit(device, 2 * MIB);
    let (mut sender, mut receiver) = producer.loopback();
    let slice = batch(1, 4 * MIB, &producer.ctx, &Direct::new(device)).unwrap().slice(MIB + 3, 10).unwrap();
    assert!((30..100).contains(&sender.send(&slice).unwrap().bytes_copied));
    assert_batch(&next(&mut receiver), 1);
}

fn a_batch_of_a_hundred_thousand_columns_arrives(device: &Device) {
    let producer = Producer::new(device);
    let wide = producer
        .batch(1, 10)
        .project(&(0..100_000).map(|index| index % COLUMNS).collect::<Vec<_>>())
        .unwrap();
    let (mut sender, mut receiver) = producer.pair(|request| producer.reply(request, wide.schema()));
    sender.send(&wide).unwrap();
    drop(wide);
    assert_batch(&next(&mut receiver).project(&[99_999, 1, 50_000]).unwrap(), 1);
    producer.await_empty();
}

//! The options of a channel: metadata, forbidding copies, waiting for a listener, and event loops.

use std::io::Write;
use std::os::fd::BorrowedFd;

use cuarrow_memory::Direct;
use rustix::event::{PollFd, PollFlags, poll};

use crate::support::*;

device_tests![
    metadata_arrives_with_its_batch,
    copies_can_be_forbidden,
    a_receiver_can_wait_for_its_listener: host,
    both_ends_can_be_polled,
    a_listener_can_be_polled: host,
    a_shared_dictionary_arrives_with_every_batch,
];

fn metadata_arrives_with_its_batch(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, mut receiver) = producer.loopback();
    let batch = producer.batch(1, 8);
    assert_fails(sender.send_with_metadata(&batch, &vec![0; MIB + 1]), ErrorKind::InvalidArgument, "1 MiB");
    let notes = [b"epoch 3".to_vec(), vec![], vec![9; MIB]];
    notes.iter().for_each(|note| _ = sender.send_with_metadata(&batch, note).unwrap());
    for note in notes {
        assert_batch(&next(&mut receiver), 1);
        assert!(receiver.metadata() == note);
    }
}

fn copies_can_be_forbidden(device: &Device) {
    let producer = Producer::new(device);
    let (mut sender, mut receiver) =
        producer.pair(|request| producer.reply(request.forbid_copies(), schema()));
    let shareable = producer.batch(1, 8);
    let other = batch(1, 8, &producer.ctx, &Direct::new(device)).unwrap();
    let mixed =
        DeviceRecordBatch::try_new(schema(), [&shareable.columns()[..2], &other.columns()[2..]].concat())
            .unwrap();
    assert_fails(
        sender.send(&mixed),
        ErrorKind::InvalidArgument,
        "column \"c2\": it is not on a Pool, and copies are forbidden",
    );
    assert_eq!(sender.send(&shareable).unwrap().bytes_copied, 0);
    assert_batch(&next(&mut receiver), 1);
}

fn a_receiver_can_wait_for_its_listener(_: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("late.sock");
    let patient = Receiver::builder().wait_for_listener();
    assert_fails(
        patient.clone().timeout(Duration::from_millis(20)).connect(&path),
        ErrorKind::TimedOut,
        "a listener at",
    );
    thread::scope(|scope| {
        scope.spawn(|| assert_fails(patient.connect(&path), ErrorKind::Rejected, "reached"));
        thread::sleep(Duration::from_millis(30));
        Listener::bind(&path).unwrap().accept().unwrap().reject("reached");
    });
}

fn is_readable(descriptor: BorrowedFd<'_>, within: Duration) -> bool {
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&within.try_into().unwrap())).unwrap() == 1
}

fn both_ends_can_be_polled(device: &Device) {
    let producer = Producer::new(device);
    let brief = Duration::from_millis(20);
    let (mut sender, mut receiver) = producer.pair(|request| producer.reply(request.window(1), schema()));
    receiver.set_timeout(Some(Duration::ZERO));
    for byte in 0..3 {
        assert!(
            is_readable(sender.poll_fd().unwrap(), TIMEOUT)
                && !is_readable(receiver.poll_fd().unwrap(), brief)
        );
        assert_fails(receiver.recv(), ErrorKind::TimedOut, "a batch");
        sender.send(&producer.batch(byte, 8)).unwrap();
        assert!(
            is_readable(receiver.poll_fd().unwrap(), TIMEOUT)
                && !is_readable(sender.poll_fd().unwrap(), brief)
        );
        assert_batch(&next(&mut receiver), byte);
    }
    sender.finish().unwrap();
    assert!(is_readable(receiver.poll_fd().unwrap(), TIMEOUT) && receiver.recv().unwrap().is_none());
}

fn a_listener_can_be_polled(device: &Device) {
    let mut producer = Producer::new(device);
    producer.listener.set_timeout(Some(Duration::ZERO));
    let listener = &producer.listener;
    let brief = Duration::from_millis(20);
    assert!(!is_readable(listener.poll_fd(), brief));
    let mut slow = UnixStream::connect(&producer.path).unwrap();
    for _ in 0..2 {
        assert!(is_readable(listener.poll_fd(), TIMEOUT));
        assert_fails(listener.accept(), ErrorKind::TimedOut, "a receiver");
        assert!(!is_readable(listener.poll_fd(), brief));
        slow.write_all(&[9]).unwrap();
    }
    thread::scope(|scope| {
        scope.spawn(|| assert_fails(Receiver::connect(&producer.path), ErrorKind::Rejected, "reached"));
        let request = (0..)
            .find_map(|_| is_readable(listener.poll_fd(), TIMEOUT).then(|| listener.accept().ok()).unwrap());
        request.unwrap().reject("reached");
    });
    assert!(!is_readable(listener.poll_fd(), brief));
}

fn a_shared_dictionary_arrives_with_every_batch(device: &Device) {
    let producer = Producer::new(device);
    let keyed = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8View.into());
    let expected = Generator::new(1).batch(&Arc::new(Schema::new(vec![Field::new("code", keyed, true)])), 30);
    let (mut sender, mut receiver) = producer.pair(|request| producer.reply(request, expected.schema()));
    let whole = DeviceRecordBatch::from_host(&expected, &producer.ctx, &producer.pool).unwrap();
    (0..3).for_each(|part| _ = sender.send(&whole.slice(10 * part, 10).unwrap()).unwrap());
    drop(whole);
    // The last batch keeps the dictionary by its own lease.
    let last = (0..3).map(|_| next(&mut receiver)).reduce(|_, later| later).unwrap();
    thread::sleep(Duration::from_millis(20));
    producer.overwrite_free_memory();
    assert_eq!(last.to_host(&producer.ctx).unwrap(), expected.slice(20, 10));
    drop(last);
    producer.await_empty();
}

//! What happens when either end of a channel is killed or stopped.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    memory_returns_when_the_receiver_is_killed,
    batches_stay_readable_when_the_sender_is_killed,
    batches_stay_readable_when_senders_finish_and_exit,
    a_stopped_reader_holds_up_no_other,
    either_end_may_die_in_the_middle_of_a_frame,
];

/// Runs `round` once, to start the threads and caches that outlive a connection. Then
/// checks that more rounds leave nothing behind.
fn leaves_nothing_behind(mut round: impl FnMut(Duration)) {
    let mut random = SmallRng::seed_from_u64(1);
    round(Duration::from_millis(20));
    thread::sleep(Duration::from_millis(100));
    let before = footprint();
    (0..6).for_each(|_| round(Duration::from_micros(random.random_range(0..20_000))));
    await_footprint(before);
}

fn memory_returns_when_the_receiver_is_killed(device: &Device) {
    let producer = Producer::with_limit(device, 100 * MIB);
    leaves_nothing_behind(|delay| {
        let (mut reader, mut sender) = producer.serve(|_, test| {
            let mut receiver = connect(test);
            let mut kept = vec![next(&mut receiver)];
            test.say("receiving");
            kept.extend(receiver.map(Result::unwrap).step_by(3));
        });
        sender.send(&producer.batch(0, MIB)).unwrap();
        reader.expect("receiving");
        let killer = thread::spawn(move || {
            thread::sleep(delay);
            reader.kill();
        });
        let error = (0..).find_map(|_| sender.send(&producer.batch(1, KIB)).err()).unwrap();
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
        killer.join().unwrap();
        producer.await_empty();
    });
}

fn batches_stay_readable_when_the_sender_is_killed(device: &Device) {
    leaves_nothing_behind(|delay| {
        let mut writer = Peer::spawn(device, |device, test| {
            let producer = Producer::with_limit(device, 100 * MIB);
            let mut sender = producer.reply(producer.invite(test), schema());
            let ctx = producer.ctx.clone();
            let pool = producer.pool.clone();
            // A killed process would leave its folder behind.
            drop(producer);
            (0..u32::MAX)
                .for_each(|index| _ = sender.send(&batch(index as u8, KIB, &ctx, &pool).unwrap()).unwrap());
        });
        let mut receiver = connect(&mut writer);
        let first = next(&mut receiver);
        let killer = thread::spawn(move || {
            thread::sleep(delay);
            writer.kill();
        });
        let mut rest: Vec<_> = receiver.collect();
        killer.join().unwrap();
        assert_fails(rest.pop().unwrap(), ErrorKind::Disconnected, "cut short");
        assert_batch(&first, 0);
        let last = rest.into_iter().enumerate().rev().take(20);
        last.for_each(|(index, batch)| assert_batch(&batch.unwrap(), (index + 1) as u8));
    });
}

fn batches_stay_readable_when_senders_finish_and_exit(device: &Device) {
    let receivers = [1, 2].map(|byte| {
        let mut writer = Peer::spawn(device, |device, test| {
            let producer = Producer::new(device);
            let byte = test.hear().parse().unwrap();
            let mut sender = producer.reply(producer.invite(test), schema());
            sender.send(&producer.batch(byte, 1)).unwrap();
            sender.finish().unwrap();
        });
        writer.say(byte);
        let receiver = connect(&mut writer);
        writer.join();
        (byte, receiver)
    });
    for (byte, mut receiver) in receivers {
        assert_batch(&next(&mut receiver), byte);
        assert!(receiver.recv().unwrap().is_none());
    }
}

fn a_stopped_reader_holds_up_no_other(device: &Device) {
    fn read_three(_: &Device, test: &mut Control) {
        let receiver = connect(test);
        test.say("connected");
        assert_eq!(receiver.map(|batch| assert_batch(&batch.unwrap(), 8)).count(), 3);
    }
    let producer = Producer::new(device);
    let [(mut stopped, first), (running, second)] = [producer.serve(read_three), producer.serve(read_three)];
    stopped.expect("connected");
    stopped.stop();
    for mut sender in [first, second] {
        (0..3).for_each(|_| _ = sender.send(&producer.batch(8, KIB)).unwrap());
        sender.finish().unwrap();
    }
    running.join();
    producer.overwrite_free_memory();
    stopped.resume();
    stopped.join();
    producer.await_empty();
}

/// A relay forwards the whole handshake, and then only half of the next frame that one end writes to the socket.
fn either_end_may_die_in_the_middle_of_a_frame(device: &Device) {
    use std::io::{IoSlice, IoSliceMut};
    use std::mem::MaybeUninit;
    use std::os::fd::AsFd;

    use rustix::net::*;

    fn relay(from: &UnixStream, to: &UnixStream, is_whole: bool) {
        let mut bytes = [0; 4096];
        let mut space = [[MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]; 2];
        let [incoming, outgoing] = &mut space;
        let mut incoming = RecvAncillaryBuffer::new(incoming);
        let len = recvmsg(from, &mut [IoSliceMut::new(&mut bytes)], &mut incoming, RecvFlags::empty())
            .unwrap()
            .bytes;
        let files = incoming.drain().filter_map(|message| {
            if let RecvAncillaryMessage::ScmRights(files) = message { Some(files) } else { None }
        });
        let files: Vec<_> = files.flatten().collect();
        let borrowed = files.iter().map(AsFd::as_fd).collect::<Vec<_>>();
        let mut outgoing = SendAncillaryBuffer::new(outgoing);
        outgoing.push(SendAncillaryMessage::ScmRights(&borrowed));
        sendmsg(
            to,
            &[IoSlice::new(&bytes[..if is_whole { len } else { 10 }])],
            &mut outgoing,
            SendFlags::empty(),
        )
        .unwrap();
    }
    let producer = Producer::new(device);
    for cuts_the_sender in [true, false] {
        let [(ours, near), (theirs, far)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let receiver = thread::spawn(|| Receiver::builder().timeout(TIMEOUT).over(theirs).unwrap());
        relay(&far, &near, true);
        let mut sender = producer.reply(Request::from_socket(ours, None).unwrap(), schema());
        relay(&near, &far, true);
        let mut receiver = receiver.join().unwrap();
        sender.send(&producer.batch(1, KIB)).unwrap();
        relay(&near, &far, !cuts_the_sender);
        if !cuts_the_sender {
            relay(&far, &near, false);
        }
        drop((near, far));
        assert_fails(receiver.find(Result::is_err).unwrap(), ErrorKind::Disconnected, "cut short");
        drop(receiver);
        producer.await_empty();
        assert_eq!(sender.send(&producer.batch(1, KIB)).unwrap_err().kind(), ErrorKind::Disconnected);
    }
}

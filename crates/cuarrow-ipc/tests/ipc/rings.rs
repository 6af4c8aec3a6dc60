//! Peers that leave a slot half written, or write invalid data, in their rings. `format/ring.md` gives the layout.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![
    a_slot_that_the_sender_has_half_written_is_not_read,
    a_slot_that_the_receiver_has_half_written_is_not_read,
    nonsense_from_a_reader_ends_only_its_link,
    slots_that_change_while_they_are_read_give_an_error: host,
    more_batches_than_a_ring_holds_arrive_in_order,
];

const HEADER_WORDS: usize = 512;
const SLOT_WORDS: usize = 1 << 14;

/// The ring that this process writes, once both ends have passed theirs. It must have only one connection, and keep it.
fn own_ring() -> &'static [AtomicU64] {
    let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
    eventually("both rings are mapped", || maps().matches("cuarrow-ring").count() == 2);
    let maps = maps();
    let line = maps.lines().find(|line| line.contains("cuarrow-ring") && line.contains(" rw-s ")).unwrap();
    let start = usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
    // SAFETY: the mapping has this many words, which cuarrow too uses only as atomics. It lasts as long as the connection.
    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), HEADER_WORDS + SLOT_WORDS) }
}

/// Writes the start of a slot at the head, as if the process had been killed or stopped midway. It must not be read.
fn start_a_slot() {
    let ring = own_ring();
    let head = ring[0].load(Relaxed) as usize;
    let words = [ring[1].load(Relaxed), 600, u64::MAX, u64::MAX];
    (head..).zip(words).for_each(|(at, word)| ring[HEADER_WORDS + at % SLOT_WORDS].store(word, Relaxed));
}

fn a_slot_that_the_sender_has_half_written_is_not_read(device: &Device) {
    let mut writer = Peer::spawn(device, |device, test| {
        let producer = Producer::new(device);
        let mut sender = producer.reply(producer.invite(test), schema());
        let batches = [1, 2].map(|byte| producer.batch(byte, KIB));
        producer.ctx.synchronize().unwrap();
        // A killed process would leave its folder behind.
        drop(producer);
        for batch in batches {
            own_ring();
            sender.send(&batch).unwrap();
            start_a_slot();
            test.say("half way");
            test.hear();
        }
    });
    let mut receiver = connect(&mut writer);
    writer.expect("half way");
    writer.stop();
    assert_batch(&next(&mut receiver), 1);
    receiver.set_timeout(Some(Duration::from_millis(50)));
    assert_fails(receiver.recv(), ErrorKind::TimedOut, "a batch");
    writer.resume();
    writer.say("go on");
    writer.expect("half way");
    writer.kill();
    receiver.set_timeout(Some(TIMEOUT));
    assert_batch(&next(&mut receiver), 2);
    assert_fails(receiver.recv(), ErrorKind::Disconnected, "cut short");
}

fn a_slot_that_the_receiver_has_half_written_is_not_read(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let mut receiver = connect(test);
        let _held = next(&mut receiver);
        start_a_slot();
        test.say("half way");
        test.hear();
    });
    sender.send(&producer.batch(1, KIB)).unwrap();
    reader.expect("half way");
    reader.stop();
    sender.send(&producer.batch(2, KIB)).unwrap();
    producer.await_live(2 * COLUMNS * KIB);
    reader.kill();
    producer.await_empty();
    assert_fails(sender.finish(), ErrorKind::Disconnected, "the receiver has gone");
}

fn nonsense_from_a_reader_ends_only_its_link(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.put("t", 0..40);
    let mut ours = ticket.open().unwrap();
    for seed in 0..4 {
        served.server.put("spare", schema(), [served.producer.batch(0, 2 * MIB)]).unwrap();
        let mut bad_peer = Peer::spawn(device, |_, test| {
            let (ticket, seed): (Ticket, u64) = (test.hear().parse().unwrap(), test.hear().parse().unwrap());
            let mut receiver = ticket.read().timeout(TIMEOUT).open().unwrap();
            next(&mut Client::new(ticket.path()).read("spare").open().unwrap());
            let held = next(&mut receiver);
            let ring = own_ring();
            let mut random = SmallRng::seed_from_u64(seed);
            // By then the server sleeps, and this end has nothing more to write.
            thread::sleep(Duration::from_millis(100));
            let head = ring[0].load(Relaxed);
            ring[HEADER_WORDS..].iter().for_each(|word| word.store(random.random(), Relaxed));
            if seed % 2 == 0 {
                ring[HEADER_WORDS + head as usize % SLOT_WORDS].store(ring[1].load(Relaxed), Relaxed);
            }
            ring[0].store(head + if seed < 2 { 100 } else { 1 << 40 }, Relaxed);
            test.say("written");
            test.expect("looked at");
            assert_fails(receiver.find(Result::is_err).unwrap(), ErrorKind::Aborted, "broke the protocol");
            assert_batch(&held, 0);
            assert_eq!(ticket.open().unwrap().count(), 40);
        });
        bad_peer.say(&ticket);
        bad_peer.say(seed);
        bad_peer.expect("written");
        // Retiring a chunk that the bad peer has gives its link a turn.
        served.server.remove("spare").unwrap();
        eventually("the chunk is retired", || served.producer.pool.trim().is_ok_and(|bytes| bytes > 0));
        thread::sleep(Duration::from_millis(100));
        bad_peer.say("looked at");
        bad_peer.join();
        assert_batch(&next(&mut ours), seed);
    }
}

fn slots_that_change_while_they_are_read_give_an_error(device: &Device) {
    for seed in 0..8 {
        let mut bad_peer = Peer::spawn(device, |device, test| {
            let producer = Producer::new(device);
            let mut random = SmallRng::seed_from_u64(test.hear().parse().unwrap());
            let mut sender = producer.reply(producer.invite(test), schema());
            let batch = producer.batch(1, KIB);
            drop(producer);
            let ring = own_ring();
            // The connection unmaps its ring when it breaks, so one more mapping is made of it.
            // SAFETY: a length of zero leaves the old mapping as it is, and the kernel picks the new one's addresses.
            let copy = unsafe {
                libc::mremap(ring.as_ptr().cast_mut().cast(), 0, size_of_val(ring), libc::MREMAP_MAYMOVE)
            };
            assert_ne!(copy, libc::MAP_FAILED);
            // SAFETY: as in `own_ring`, and this mapping is never unmapped.
            let ring = unsafe { std::slice::from_raw_parts(copy.cast::<AtomicU64>(), ring.len()) };
            thread::spawn(move || {
                loop {
                    let recent = (ring[0].load(Relaxed) as usize).wrapping_sub(random.random_range(1..200));
                    ring[HEADER_WORDS + recent % SLOT_WORDS]
                        .fetch_xor(1 << random.random_range(0..64), Relaxed);
                }
            });
            while sender.send(&batch).is_ok() {}
        });
        bad_peer.say(seed);
        let ctx = ExecContext::new(device).unwrap();
        // A changed slot may still make sense, and must then describe memory that can be read.
        let error = connect(&mut bad_peer)
            .find_map(|batch| batch.map(|batch| drop(batch.to_host(&ctx))).err())
            .unwrap();
        assert!(
            matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Aborted | ErrorKind::Disconnected),
            "{error}"
        );
        bad_peer.kill();
    }
}

fn more_batches_than_a_ring_holds_arrive_in_order(device: &Device) {
    const COUNT: usize = 3000;
    /// Some are too long for a slot.
    fn note(index: usize) -> Vec<u8> {
        index.to_le_bytes().repeat(if index % 500 == 7 { 5000 } else { 1 })
    }
    let producer = Producer::new(device);
    let mut reader = Peer::spawn(device, |_, test| {
        let mut receiver = connect(test);
        own_ring();
        test.say("connected");
        (0..COUNT).for_each(|index| {
            assert!(next(&mut receiver).num_rows() == 8 && receiver.metadata() == note(index))
        });
        assert!(receiver.recv().unwrap().is_none());
    });
    let mut sender = producer.reply(producer.invite(&mut reader).window(COUNT), schema());
    let batch = producer.batch(1, 8);
    reader.expect("connected");
    reader.stop();
    (0..COUNT).for_each(|index| _ = sender.send_with_metadata(&batch, &note(index)).unwrap());
    reader.resume();
    sender.finish().unwrap();
    reader.join();
}

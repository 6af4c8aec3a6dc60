//! A server and eight readers that check every value, while they are killed, stopped and restarted and the tables replaced.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

device_tests![no_reader_sees_a_wrong_value_and_nothing_is_left_behind];

const READERS: u64 = 8;
const NAMES: [&str; 2] = ["a", "b"];
const BATCHES: usize = 20;

/// A batch's bytes follow from its length, so a reader can check any batch of any table.
fn byte_for(rows: usize) -> u8 {
    (rows % 251) as u8
}

fn read_for_ever(_: &Device, test: &mut Control) {
    let client = Client::with_options(test.hear(), Receiver::builder().label("soak").timeout(TIMEOUT));
    let mut random = SmallRng::seed_from_u64(test.hear().parse().unwrap());
    let mut kept = Vec::<DeviceRecordBatch>::new();
    let check = |batch: &DeviceRecordBatch| assert_batch(batch, byte_for(batch.num_rows()));
    let open = |random: &mut SmallRng| {
        let shards = random.random_range(1..3);
        (client.read(NAMES[random.random_range(0..2)]).shard(0, shards).open().unwrap(), BATCHES / shards)
    };
    // They share the process's link.
    let mut reads = [(); 3].map(|()| open(&mut random));
    for step in 0.. {
        let read = &mut reads[random.random_range(0..3)];
        let batch = read.0.recv().unwrap();
        assert_eq!(batch.is_some(), read.1 > 0);
        match batch.inspect(check) {
            Some(batch) if !random.random_bool(0.02) => {
                read.1 -= 1;
                // Some are kept past their table's replacement, and checked again.
                kept.extend(random.random_bool(0.2).then_some(batch));
            }
            _ => *read = open(&mut random),
        }
        if kept.len() > 4 {
            check(&kept.swap_remove(random.random_range(0..5)));
        }
        if step == 0 {
            test.say("reading");
        }
    }
}

/// `CUARROW_SOAK_KILLS` makes it longer.
fn no_reader_sees_a_wrong_value_and_nothing_is_left_behind(device: &Device) {
    let kills = std::env::var("CUARROW_SOAK_KILLS").map_or(24, |kills| kills.parse().unwrap());
    let TestServer { server, producer, .. } = &TestServer::new(device, 256 * MIB, Server::builder());
    let replace = |name, random: &mut SmallRng| {
        let batches = (0..BATCHES)
            .map(|_| random.random_range(1..60_000))
            .map(|rows| producer.batch(byte_for(rows), rows));
        server.put(name, schema(), batches).unwrap();
    };
    let supervise = |seed: u64, started: &AtomicUsize, kills: usize| {
        let mut random = SmallRng::seed_from_u64(seed);
        while started.fetch_add(1, SeqCst) < kills {
            let mut reader = Peer::spawn(device, read_for_ever);
            reader.say(server.path().display());
            reader.say(random.random::<u64>());
            reader.expect("reading");
            for _ in 0..random.random_range(1..4) {
                thread::sleep(Duration::from_micros(random.random_range(0..60_000)));
                reader.resume();
                assert!(reader.is_running(), "a reader has failed");
                if random.random_bool(0.3) {
                    reader.stop();
                }
            }
        }
    };
    let soak = |kills: usize| {
        let started = AtomicUsize::new(0);
        let is_over = AtomicBool::new(false);
        let mut random = SmallRng::seed_from_u64(0);
        NAMES.into_iter().for_each(|name| replace(name, &mut random));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    replace(NAMES[random.random_range(0..2)], &mut random);
                    _ = random.random_bool(0.2).then(|| producer.pool.trim().unwrap());
                    thread::sleep(Duration::from_millis(15));
                }
            });
            let supervise = &supervise;
            let started = &started;
            let supervisors: Vec<_> =
                (0..READERS).map(|seed| scope.spawn(move || supervise(seed, started, kills))).collect();
            let failures = supervisors.into_iter().filter_map(|supervisor| supervisor.join().err()).count();
            is_over.store(true, SeqCst);
            assert_eq!(failures, 0);
        });
        NAMES.into_iter().for_each(|name| server.remove(name).unwrap());
        producer.await_empty();
        eventually("no reader is left", || server.status().unwrap().readers.is_empty());
    };
    // The first round starts the threads and caches that last as long as the process.
    soak(1);
    thread::sleep(Duration::from_millis(200));
    let before = footprint();
    soak(kills);
    await_footprint(before);
}

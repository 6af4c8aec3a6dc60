//! Any number of reads on a process's one connection to a server.

use rustix::process::Resource as ProcessLimit;

use crate::support::*;

device_tests![
    two_thousand_reads_take_no_more_descriptors_threads_or_mappings_than_one,
    threads_that_start_together_share_one_link,
    a_read_that_is_not_consumed_holds_up_no_other,
    a_read_that_is_dropped_returns_only_its_own_memory,
    a_read_that_is_over_does_not_count_against_the_next: host,
    a_chunk_that_cannot_be_mapped_ends_only_its_read: host,
    a_stopped_process_that_holds_nothing_keeps_no_chunk,
    a_server_that_replaces_a_killed_one_is_reached: host,
    results_of_senders_that_have_exited_take_no_descriptor_or_thread: host,
    a_full_server_is_busy_and_can_still_be_looked_into: host,
    a_reader_with_few_addresses_maps_what_it_needs: host,
];

fn two_thousand_reads_take_no_more_descriptors_threads_or_mappings_than_one(device: &Device) {
    let served = TestServer::writable(device);
    let mut reader = Peer::spawn(device, |_, test| {
        let ticket: Ticket = test.hear().parse().unwrap();
        let start = || ticket.open().map(|mut receiver| (next(&mut receiver), receiver)).unwrap();
        let (first, _) = start();
        assert_batch(&first, 0);
        // The server has mapped this end's ring by the time that it answers again.
        Client::new(ticket.path()).list().unwrap();
        let before = footprint();
        test.say("one");
        test.hear();
        let reads: Vec<_> = (0..2000).map(|_| start()).collect();
        await_footprint(before);
        let address = |batch: &DeviceRecordBatch| batch.columns()[0].buffers()[0].address();
        assert!(reads.iter().all(|(batch, _)| address(batch) == address(&first)));
        test.say("many");
        test.hear();
    });
    reader.say(served.put("t", 0..40));
    reader.expect("one");
    let before = footprint();
    reader.say("go on");
    reader.expect("many");
    await_footprint(before);
    assert_eq!(served.server.status().unwrap().readers.len(), 2001);
    served.server.remove("t").unwrap();
    reader.kill();
    served.producer.await_empty();
}

fn threads_that_start_together_share_one_link(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.put("t", 0..100);
    let barrier = std::sync::Barrier::new(8);
    let read = || {
        barrier.wait();
        (0..20).for_each(|_| assert_eq!(ticket.open().unwrap().map(Result::unwrap).count(), 100));
        let batches: Vec<_> = ticket.open().unwrap().map(Result::unwrap).collect();
        batches.iter().zip(0..).for_each(|(batch, byte)| assert_batch(batch, byte));
        batches
    };
    let all = thread::scope(|scope| [(); 8].map(|()| scope.spawn(read)).map(|thread| thread.join().unwrap()));
    let addresses = all.each_ref().map(|batches| batches[0].columns()[0].buffers()[0].address());
    assert_eq!(addresses, [addresses[0]; 8]);
}

fn a_read_that_is_not_consumed_holds_up_no_other(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.server.put("t", schema(), vec![served.producer.batch(7, 8); 20_000]).unwrap();
    let [idle, busy] = [(); 2].map(|()| served.client.read_ticket(&ticket).open().unwrap());
    assert_eq!(busy.map(Result::unwrap).count(), 20_000);
    assert_eq!(idle.map(Result::unwrap).count(), 20_000);
}

fn a_read_that_is_dropped_returns_only_its_own_memory(device: &Device) {
    let served = TestServer::writable(device);
    let [mut kept, mut dropped] =
        [("a", 0..1), ("b", 10..60)].map(|(name, bytes)| served.put(name, bytes).open().unwrap());
    ["a", "b"].into_iter().for_each(|name| served.server.remove(name).unwrap());
    let column = next(&mut dropped).columns()[1].clone();
    drop(dropped);
    served.producer.await_live((COLUMNS + 1) * KIB);
    served.producer.overwrite_free_memory();
    assert_batch(&next(&mut kept), 0);
    assert_column(&column, 11);
    drop(column);
    served.producer.await_empty();
}

fn a_read_that_is_over_does_not_count_against_the_next(device: &Device) {
    let served = TestServer::new(device, 16 * MIB, Server::builder().max_readers(1));
    let ticket = served.put("t", 0..3);
    (0..200).for_each(|_| assert_eq!(ticket.open().unwrap().map(Result::unwrap).count(), 3));
    assert!(served.client.status().unwrap().readers.is_empty());
}

fn a_chunk_that_cannot_be_mapped_ends_only_its_read(device: &Device) {
    let served = TestServer::writable(device);
    let other = Producer::new(device);
    served.put("a", 0..40);
    served.server.put("b", schema(), [other.batch(7, KIB)]).unwrap();
    let mut reader = Peer::spawn(device, |_, test| {
        let client = Client::with_options(test.hear(), Receiver::builder().timeout(TIMEOUT));
        let mut first = client.read("a").open().unwrap();
        let held = next(&mut first);
        set_limit(ProcessLimit::Nofile, 100);
        let files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        assert_fails(
            client.read("b").open().and_then(|mut read| read.recv()),
            ErrorKind::Io,
            "too many files open",
        );
        drop(files);
        assert_eq!(first.zip(1..).map(|(batch, byte)| assert_batch(&batch.unwrap(), byte)).count(), 39);
        assert_batch(&next(&mut client.read("b").open().unwrap()), 7);
        test.say("holding one");
        test.hear();
        assert_batch(&held, 0);
    });
    reader.say(served.server.path().display());
    reader.expect("holding one");
    served.server.remove("a").unwrap();
    served.producer.await_live(COLUMNS * KIB);
    reader.say("go on");
    reader.join();
}

fn a_stopped_process_that_holds_nothing_keeps_no_chunk(device: &Device) {
    let served = TestServer::writable(device);
    let mut reader = Peer::spawn(device, |_, test| {
        for byte in [1, 2] {
            assert_batch(&next(&mut test.hear().parse::<Ticket>().unwrap().open().unwrap()), byte);
            test.say("read");
        }
    });
    reader.say(served.put("t", 1..2));
    reader.expect("read");
    eventually("it holds nothing", || served.server.status().unwrap().readers.is_empty());
    reader.stop();
    served.server.remove("t").unwrap();
    served.producer.await_empty();
    reader.resume();
    reader.say(served.put("t", 2..3));
    reader.join();
}

/// Serves one batch at the path that the test sends, and replies with its ticket.
fn serve_one(device: &Device, test: &mut Control) {
    let ctx = ExecContext::new(device).unwrap();
    let pool = Pool::builder(device).limit(2 * MIB).build().unwrap();
    let server = Server::bind(test.hear(), &ctx, &pool).unwrap();
    let table = [batch(test.hear().parse().unwrap(), KIB, &ctx, &pool).unwrap()];
    test.say(server.put("t", schema(), table).unwrap());
    test.hear();
}

fn batch_of_a_killed_server(device: &Device, path: &std::path::Path, byte: u8) -> DeviceRecordBatch {
    let mut server = Peer::spawn(device, serve_one);
    server.say(path.display());
    server.say(byte);
    server.hear();
    let batch = next(&mut Client::new(path).read("t").timeout(TIMEOUT).open().unwrap());
    server.kill();
    batch
}

fn a_server_that_replaces_a_killed_one_is_reached(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let batches =
        [1, 2, 3].map(|byte| (batch_of_a_killed_server(device, &folder.path().join("s"), byte), byte));
    batches.iter().for_each(|(batch, byte)| assert_batch(batch, *byte));
}

fn results_of_senders_that_have_exited_take_no_descriptor_or_thread(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let [descriptors, threads, _] = footprint();
    let kept: Vec<_> = (0..20)
        .map(|byte| batch_of_a_killed_server(device, &folder.path().join(byte.to_string()), byte))
        .collect();
    await_footprint([descriptors, threads, usize::MAX]);
    kept.iter().zip(0..).for_each(|(batch, byte)| assert_batch(batch, byte));
}

fn a_full_server_is_busy_and_can_still_be_looked_into(device: &Device) {
    let mut server = Peer::spawn(device, |device, test| {
        set_limit(ProcessLimit::Nofile, 80);
        serve_one(device, test);
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s");
    server.say(path.display());
    server.say(5);
    server.hear();
    // Each of these has a connection of its own.
    let connect = || Receiver::builder().request(r#"{"ask": "read", "table": {"name": "t"}}"#).connect(&path);
    let mut held: Vec<_> = (0..20).map(|_| next(&mut connect().unwrap())).collect();
    assert_fails(connect(), ErrorKind::Busy, "its limit of 20 connections");
    assert_eq!(Client::new(&path).status().unwrap().readers.len(), 20);
    held.pop();
    eventually("there is room again", || connect().is_ok());
    server.kill();
}

fn a_reader_with_few_addresses_maps_what_it_needs(device: &Device) {
    const ROWS: usize = 50 * MIB;
    let served = TestServer::new(device, 16 << 30, Server::builder());
    // Only the ends of each buffer are written, so that this takes little memory.
    let Producer { ctx, pool, .. } = &served.producer;
    let column = |byte: u8| {
        // SAFETY: only the first and the last byte are read, and they are written next.
        let mut bytes = unsafe { BufferMut::uninit(ROWS, ctx, pool) }.unwrap();
        let end = Buffer::from_host(&[byte], ctx, ctx.temp()).unwrap();
        [0, ROWS - 1].into_iter().for_each(|at| bytes.copy_from(at, &end, ctx).unwrap());
        DeviceArray::try_new(DataType::UInt8, ROWS, None, [bytes.freeze()], []).unwrap()
    };
    let batches = (0..40).map(|byte| DeviceRecordBatch::try_new(schema(), vec![column(byte); COLUMNS]));
    let mut reader = Peer::spawn(device, |_, test| {
        let status = std::fs::read_to_string("/proc/self/statm").unwrap();
        // Less than the table takes, and far less than its region.
        set_limit(
            ProcessLimit::As,
            status.split(' ').next().unwrap().parse::<usize>().unwrap() * 4 * KIB + 1900 * MIB,
        );
        let ticket: Ticket = test.hear().parse().unwrap();
        for _ in 0..2 {
            let check = |(batch, byte): (Result<DeviceRecordBatch>, u8)| {
                let column = batch.unwrap().columns()[0].clone();
                [0, ROWS - 1].into_iter().for_each(|row| assert_column(&column.slice(row, 1).unwrap(), byte));
            };
            assert_eq!(ticket.open().unwrap().zip(0..).map(check).count(), 40);
        }
        test.say("read");
        test.hear();
    });
    reader.say(served.server.put("t", schema(), batches).unwrap());
    reader.expect("read");
    reader.kill();
    // Removing the table would fill all of it with zeros.
    std::mem::forget(served.server);
}

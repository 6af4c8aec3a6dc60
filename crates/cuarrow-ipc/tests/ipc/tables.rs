//! The table server, its clients and its tickets.

use cuarrow_memory::Direct;

use crate::support::*;

device_tests![
    a_ticket_opens_all_of_a_table_some_columns_or_a_shard,
    a_replaced_table_stays_whole_until_its_last_reader_lets_go,
    stale_and_foreign_tickets_are_refused_by_name: host,
    a_client_may_put_a_table_and_exit,
    a_put_that_fails_changes_nothing: host,
    a_put_may_be_larger_than_the_clients_pool,
    a_put_matches_columns_by_name_and_copies_only_its_rows,
    a_removed_table_leaves_nothing_for_the_next_reader,
    a_buffer_in_many_batches_is_held_once: host,
    the_status_counts_a_table_on_another_pool,
    a_thousand_fresh_tables_leave_the_pool_as_it_was,
    readers_are_limited_and_nonsense_is_refused: host,
    a_long_answer_arrives_whole: host,
    dropping_the_server_aborts_a_stalled_read: host,
];

fn a_ticket_opens_all_of_a_table_some_columns_or_a_shard(device: &Device) {
    let served = TestServer::writable(device);
    let mut reader = Peer::spawn(device, |_, test| {
        let ticket: Ticket = test.hear().parse().unwrap();
        assert_eq!(
            ticket.open().unwrap().zip(0..).map(|(batch, byte)| assert_batch(&batch.unwrap(), byte)).count(),
            40
        );
        let shard = ticket.read().columns(["c2", "c0"]).shard(1, 3).open().unwrap();
        assert_eq!(*shard.schema(), schema().project(&[2, 0]).unwrap());
        assert_eq!(
            shard
                .zip((1..).step_by(3))
                .map(|(batch, byte)| assert_column(&batch.unwrap().columns()[0], byte + 2))
                .count(),
            13
        );
        assert_eq!(ticket.read().shard(99, 100).open().unwrap().count(), 0);
        assert_fails(ticket.read().shard(3, 3).open(), ErrorKind::Rejected, "no shard 3 of 3");
        assert_fails(
            ticket.read().columns(["c9"]).open(),
            ErrorKind::Rejected,
            "\"t\": there is no column \"c9\"",
        );
    });
    let ticket = served.put("t", 0..40);
    reader.say(&ticket);
    reader.join();
    let listed = served.client.list().unwrap();
    assert_eq!(listed, served.server.list().unwrap());
    assert_eq!(
        (&listed[0].ticket, listed[0].rows, listed[0].batches, listed[0].bytes),
        (&ticket, 40 * KIB, 40, 120 * KIB)
    );
}

fn a_replaced_table_stays_whole_until_its_last_reader_lets_go(device: &Device) {
    let served = TestServer::writable(device);
    let old = served.put("t", 0..40);
    let mut slow = served.client.read("t").label("slow").open().unwrap();
    let first = next(&mut slow);
    served.put("t", 100..101);
    assert_fails(old.open(), ErrorKind::NotFound, "replaced or removed");
    assert_batch(&next(&mut served.client.read("t").open().unwrap()), 100);
    served.client.remove("t").unwrap();
    assert_fails(served.client.read("t").open(), ErrorKind::NotFound, "there is no table \"t\"");
    assert_eq!(slow.zip(1..).map(|(batch, byte)| assert_batch(&batch.unwrap(), byte)).count(), 39);

    served.producer.await_live(COLUMNS * KIB);
    eventually("one reader is left", || served.server.status().unwrap().readers.len() == 1);
    let status = served.client.status().unwrap();
    let reader = &status.readers[0];
    assert_eq!((status.leased_bytes, status.device_uuid), (COLUMNS * KIB, device.uuid()));
    assert_eq!(
        (&*reader.label, &*reader.table, reader.process_id, reader.bytes_held),
        ("slow", "t", Some(std::process::id()), COLUMNS * KIB)
    );
    assert!(reader.oldest_lease.is_some());
    served.producer.overwrite_free_memory();
    assert_batch(&first, 0);
    drop(first);
    served.producer.await_empty();
}

fn stale_and_foreign_tickets_are_refused_by_name(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.put("t", 0..1);
    let TestServer { server, producer, .. } = served;
    drop(server);
    assert_fails(ticket.open(), ErrorKind::Io, "cannot connect");
    let builder = Server::builder().table("t", schema(), [producer.batch(1, 8)]);
    let _again = builder.bind(ticket.path(), &producer.ctx, &producer.pool).unwrap();
    assert_fails(ticket.open(), ErrorKind::NotFound, "an earlier run of the server");
    let foreign: Ticket = ticket.to_string().replace("cuarrow:1:", "cuarrow:1:f").parse().unwrap();
    assert_fails(foreign.open(), ErrorKind::Rejected, "another machine");
    for text in ["", "cuarrow:1:", "cuarrow:2:1:1:1:/s", "cuarrow:1:1:1:x:/s", "cuarrow:1:1:1:1:s"] {
        assert_fails(text.parse::<Ticket>(), ErrorKind::InvalidArgument, "is not a ticket");
    }
}

fn a_client_may_put_a_table_and_exit(device: &Device) {
    let served = TestServer::writable(device);
    let mut writer = Peer::spawn(device, |device, test| {
        let producer = Producer::new(device);
        let whole = batch(7, 100 * KIB, &producer.ctx, &producer.pool).unwrap();
        let slices = (0..100).map(|part| whole.slice(part * KIB, KIB).unwrap());
        let ticket =
            Client::new(test.hear()).put("t", schema(), slices, &producer.ctx, &producer.pool).unwrap();
        test.say(ticket);
    });
    writer.say(served.server.path().display());
    let ticket: Ticket = writer.hear().parse().unwrap();
    writer.join();
    assert_eq!(ticket.open().unwrap().map(|batch| assert_batch(&batch.unwrap(), 7)).count(), 100);
    assert_eq!(served.producer.pool.report().live_bytes, COLUMNS * 100 * KIB);

    // A table that cannot be shared where it lies is copied once, not for each reader.
    served
        .server
        .put("t", schema(), [batch(9, KIB, &served.producer.ctx, &Direct::new(device)).unwrap()])
        .unwrap();
    let held = [(); 2].map(|()| next(&mut served.client.read("t").open().unwrap()));
    served.producer.await_live(COLUMNS * KIB);
    assert_batch(&held[1], 9);
}

fn a_put_matches_columns_by_name_and_copies_only_its_rows(device: &Device) {
    let served = TestServer::new(device, 2 * MIB, Server::builder().allow_changes());
    let own = Producer::new(device);
    let slice = |out: &Resource| {
        batch(1, 4 * MIB, &own.ctx, out).unwrap().slice(MIB + 3, 10).unwrap().project(&[2, 0, 1]).unwrap()
    };
    for ticket in [
        served.client.put("theirs", schema(), [slice(&own.pool)], &own.ctx, &own.pool),
        served.server.put("own", schema(), [slice(&Direct::new(device))]),
    ] {
        assert_batch(&next(&mut ticket.unwrap().open().unwrap()), 1);
    }
    assert!(served.server.status().unwrap().live_bytes < 4 * KIB);
}

fn a_removed_table_leaves_nothing_for_the_next_reader(device: &Device) {
    let served = TestServer::writable(device);
    let own = Producer::new(device);
    let public = served.put("public", 1..2);
    served.put("own", SECRET..SECRET + 1);
    served.client.put("theirs", schema(), [own.batch(SECRET, KIB)], &own.ctx, &own.pool).unwrap();
    let is_exposed = || shows_secret(&next(&mut public.open().unwrap()));
    assert!(is_exposed());
    served.server.remove("own").unwrap();
    served.client.put("theirs", schema(), [own.batch(1, 8)], &own.ctx, &own.pool).unwrap();
    assert!(!is_exposed());
}

fn a_put_that_fails_changes_nothing(device: &Device) {
    let served = TestServer::writable(device);
    let own = Producer::with_limit(device, 64 * MIB);
    let ticket = served.put("t", 5..6);
    let put = |client: &Client, name, rows| {
        client.put(name, schema(), (0..4).map(|_| own.batch(1, rows)), &own.ctx, &own.pool)
    };
    assert_fails(put(&served.client, "t", 2 * MIB), ErrorKind::Rejected, "out of memory");
    assert_fails(put(&served.client, "", 8), ErrorKind::Rejected, "a name has 1 to 4,096 bytes");
    let closed = TestServer::new(device, MIB, Server::builder());
    assert_fails(put(&closed.client, "t", 8), ErrorKind::Rejected, "does not let clients change");
    assert_fails(closed.client.remove("t"), ErrorKind::Rejected, "does not let clients change");
    let other = Arc::new(schema().project(&[0]).unwrap());
    assert_fails(served.server.put("t", other, [own.batch(1, 8)]), ErrorKind::InvalidArgument, "batch 0");

    let broken =
        || [Ok(own.batch(1, 8)), Err(cuarrow_memory::Error::new(ErrorKind::Disconnected, "its source"))];
    assert_fails(served.server.put("t", schema(), broken()), ErrorKind::Disconnected, "its source");
    assert_fails(
        served.client.put("t", schema(), broken(), &own.ctx, &own.pool),
        ErrorKind::Disconnected,
        "its source",
    );

    let mut dying = Peer::spawn(device, |device, test| {
        let producer = Producer::new(device);
        let client = Client::new(test.hear());
        let batches =
            (0..).map(|index| if index < 2 { producer.batch(1, MIB) } else { panic!("{}", test.hear()) });
        _ = client.put("t", schema(), batches, &producer.ctx, &producer.pool);
    });
    dying.say(served.server.path().display());
    eventually("the put is under way", || served.producer.pool.report().live_bytes > MIB);
    dying.kill();
    eventually("its copies are freed", || served.producer.pool.report().live_bytes == COLUMNS * KIB);
    assert_batch(&next(&mut ticket.open().unwrap()), 5);
    own.await_empty();
}

fn a_put_may_be_larger_than_the_clients_pool(device: &Device) {
    let served = TestServer::new(device, 64 * MIB, Server::builder().allow_changes());
    let own = Producer::with_limit(device, 16 * MIB);
    let batches = (0..12).map(|byte| {
        eventually("older batches come back", || own.pool.report().live_bytes <= 2 * COLUMNS * MIB);
        own.batch(byte, MIB)
    });
    let ticket = served.client.put("t", schema(), batches, &own.ctx, &own.pool).unwrap();
    assert_eq!(
        ticket.open().unwrap().zip(0..).map(|(batch, byte)| assert_batch(&batch.unwrap(), byte)).count(),
        12
    );
}

fn a_buffer_in_many_batches_is_held_once(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.server.put("t", schema(), vec![served.producer.batch(1, KIB); 5]).unwrap();
    let _held: Vec<_> = ticket.open().unwrap().collect();
    assert_eq!(served.server.status().unwrap().readers[0].bytes_held, COLUMNS * KIB);
}

fn the_status_counts_a_table_on_another_pool(device: &Device) {
    let served = TestServer::writable(device);
    let other = Producer::with_limit(device, 256 * MIB);
    let ticket = served.server.put("t", schema(), [other.batch(1, 64 * MIB)]).unwrap();
    let held = next(&mut ticket.read().columns(["c1"]).open().unwrap());
    let figures = || {
        served
            .client
            .status()
            .map(|status| (status.live_bytes, status.leased_bytes, status.readers[0].bytes_held))
    };
    assert_eq!(figures().unwrap(), (COLUMNS * 64 * MIB, 64 * MIB, 64 * MIB));
    served.server.remove("t").unwrap();
    assert_eq!(figures().unwrap(), (64 * MIB, 64 * MIB, 64 * MIB));
    assert_column(&held.columns()[0], 2);
}

fn a_thousand_fresh_tables_leave_the_pool_as_it_was(device: &Device) {
    let served = TestServer::new(device, 100 * MIB, Server::builder());
    for round in 0..1000 {
        served.server.put("t", schema(), [served.producer.batch(round as u8, MIB / COLUMNS)]).unwrap();
        assert_eq!(
            served.client.read("t").open().unwrap().map(|batch| batch.unwrap().num_rows()).sum::<usize>(),
            MIB / COLUMNS
        );
        served.server.remove("t").unwrap();
    }
    served.producer.await_live(0);
    assert!(served.producer.pool.report().reserved_bytes <= 32 * MIB, "{:?}", served.producer.pool.report());
}

fn readers_are_limited_and_nonsense_is_refused(device: &Device) {
    let served = TestServer::new(device, 16 * MIB, Server::builder().max_readers(2));
    let ticket = served.put("t", 0..1);
    let [first, _second] = [(); 2].map(|()| next(&mut ticket.open().unwrap()));
    assert_fails(ticket.open(), ErrorKind::Busy, "its limit of 2 readers");
    assert_eq!(served.client.status().unwrap().readers.len(), 2);
    drop(first);
    eventually("there is room again", || ticket.open().is_ok());

    let _silent = UnixStream::connect(ticket.path()).unwrap();
    for (request, words) in [("", "this is a table server"), (r#"{"ask":"later"}"#, "unknown variant")] {
        assert_fails(Receiver::builder().request(request).connect(ticket.path()), ErrorKind::Rejected, words);
    }
}

fn a_long_answer_arrives_whole(device: &Device) {
    let served = TestServer::writable(device);
    (0..600).for_each(|index| _ = served.put(&format!("{index:4000}"), 0..0));
    assert!(served.client.list().unwrap() == served.server.list().unwrap());
}

fn dropping_the_server_aborts_a_stalled_read(device: &Device) {
    let served = TestServer::writable(device);
    let ticket = served.put("t", 0..100);
    let TestServer { server, producer, .. } = served;
    let mut stalled = ticket.open().unwrap();
    let first = next(&mut stalled);
    drop(server);
    assert!(!ticket.path().exists());
    assert_fails(stalled.find(Result::is_err).unwrap(), ErrorKind::Aborted, "the server is stopping");
    assert_batch(&first, 0);
    drop((first, stalled));
    producer.await_empty();
}

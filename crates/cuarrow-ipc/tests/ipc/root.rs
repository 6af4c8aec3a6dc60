//! Peers that belong to other, unprivileged users. These tests need root, to change user.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use cuarrow_column::SpillStore;
use rustix::process::{DumpableBehavior, Resource as ProcessLimit, set_dumpable_behavior};

use crate::support::*;

device_tests![both_ends_must_admit_another_user: host, another_user_sees_only_copies_unless_memory_is_shared, another_user_changes_tables_only_if_allowed_to,
    copies_for_another_user_count_against_the_limit, a_full_server_spills_to_make_room_for_copies,
    another_users_read_that_keeps_more_than_fits_is_aborted, two_thousand_chunks_pass_between_unprivileged_siblings];

const NOBODY: u32 = 65_534;

fn become_nobody() {
    // SAFETY: these calls touch no memory.
    assert_eq!(unsafe { (libc::setgid(NOBODY), libc::setuid(NOBODY)) }, (0, 0));
}

fn both_ends_must_admit_another_user(device: &Device) {
    let mut producer = Producer::new(device);
    fs::set_permissions(producer.path.parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
    let mut reader = Peer::spawn(device, |_, test| {
        become_nobody();
        let path = test.hear();
        let trusting = Receiver::builder().admit_user(0);
        assert_fails(
            trusting.clone().connect(&path),
            ErrorKind::Rejected,
            "user 65534, whom user 0 has not admitted",
        );
        test.say("refused");
        test.expect("admitted");
        assert_fails(
            Receiver::connect(&path),
            ErrorKind::Rejected,
            "user 0, whom user 65534 has not admitted",
        );
        assert_batch(&next(&mut trusting.connect(&path).unwrap()), 4);
    });
    producer.listener.admit_user(NOBODY - 1).unwrap();
    producer.listener.set_timeout(Some(Duration::from_secs(2)));
    reader.say(producer.path.display());
    assert_fails(producer.listener.accept(), ErrorKind::TimedOut, "a receiver");
    reader.expect("refused");
    producer.listener.admit_user(NOBODY).unwrap();
    reader.say("admitted");
    let request = producer.listener.accept().unwrap();
    assert_eq!(request.user_id(), NOBODY);
    let mut sender = producer.reply(request, schema());
    sender.send(&producer.batch(4, KIB)).unwrap();
    reader.join();
}

fn another_user_sees_only_copies_unless_memory_is_shared(device: &Device) {
    for is_shared in [false, true] {
        let mut producer = Producer::new(device);
        fs::set_permissions(producer.path.parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
        producer.listener.admit_user(NOBODY).unwrap();
        let public = producer.batch(4, KIB);
        let _secret = producer.batch(SECRET, KIB);
        let mut reader = Peer::spawn(device, |_, test| {
            become_nobody();
            let batch = next(&mut Receiver::builder().admit_user(0).connect(test.hear()).unwrap());
            assert_batch(&batch, 4);
            test.say(shows_secret(&batch));
        });
        let request = producer.invite(&mut reader);
        let mut sender = producer.reply(if is_shared { request.share_memory() } else { request }, schema());
        assert_eq!(sender.send(&public).unwrap().bytes_copied, if is_shared { 0 } else { COLUMNS * KIB });
        reader.expect(&is_shared.to_string());
        reader.join();
    }
}

fn another_user_changes_tables_only_if_allowed_to(device: &Device) {
    let owner = Server::builder().allow_changes();
    for (builder, expected) in [
        (owner.clone().admit_user(NOBODY), "sees false, puts false, removes false"),
        (owner.clone().share_memory_with(NOBODY), "sees true, puts false, removes false"),
        (owner.allow_changes_by(NOBODY), "sees false, puts true, removes true"),
    ] {
        let TestServer { server, producer, .. } = TestServer::new(device, 16 * MIB, builder);
        fs::set_permissions(server.path().parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
        server.put("public", schema(), [producer.batch(4, KIB)]).unwrap();
        server.put("secret", schema(), [producer.batch(SECRET, KIB)]).unwrap();
        let mut other = Peer::spawn(device, |device, test| {
            become_nobody();
            let client = Client::with_options(test.hear(), Receiver::builder().admit_user(0));
            let own = Producer::new(device);
            let sees = shows_secret(&next(&mut client.read("public").open().unwrap()));
            let puts = client.put("new", schema(), [own.batch(1, 8)], &own.ctx, &own.pool).is_ok();
            test.say(format!("sees {sees}, puts {puts}, removes {}", client.remove("secret").is_ok()));
        });
        other.say(server.path().display());
        other.expect(expected);
        other.join();
    }
}

fn copies_for_another_user_count_against_the_limit(device: &Device) {
    let TestServer { server, producer, .. } =
        TestServer::new(device, 24 * MIB, Server::builder().admit_user(NOBODY));
    fs::set_permissions(server.path().parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
    server.put("t", schema(), [producer.batch(1, KIB), producer.batch(2, 2 * MIB)]).unwrap();
    let mut other = Peer::spawn(device, |_, test| {
        become_nobody();
        let client = Client::with_options(test.hear(), Receiver::builder().admit_user(0));
        let read = || client.read("t").open()?.collect::<Result<Vec<_>>>();
        let mut small = Vec::new();
        while test.hear() == "keep the small batch" {
            small.push(read().unwrap().swap_remove(0));
            test.say("kept");
        }
        let whole = read().unwrap();
        assert_fails(read(), ErrorKind::Aborted, "for another user");
        assert_batch(&whole[1], 2);
    });
    other.say(server.path().display());
    for kept in 1..=4 {
        other.say("keep the small batch");
        other.expect("kept");
        eventually("each reader holds one chunk", || {
            server.status().unwrap().reserved_bytes == (8 + 2 * kept) * MIB
        });
    }
    other.say("keep both");
    other.join();
}

fn a_full_server_spills_to_make_room_for_copies(device: &Device) {
    let producer = Producer::with_limit(device, 12 * MIB);
    let store = SpillStore::builder(&producer.pool).build().unwrap();
    let path = producer.path.with_file_name("s");
    let server = Server::builder()
        .admit_user(NOBODY)
        .spill(&store)
        .bind(&path, &producer.ctx, &producer.pool)
        .unwrap();
    fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
    server.put("t", schema(), (0..12).map(|byte| producer.batch(byte, MIB / 2))).unwrap();
    assert_eq!(producer.pool.report().live_bytes, 12 * MIB);
    let mut other = Peer::spawn(device, |_, test| {
        become_nobody();
        let options = Receiver::builder().admit_user(0).timeout(TIMEOUT);
        let mut read = Client::with_options(test.hear(), options).read("t").open().unwrap();
        let first = next(&mut read);
        (1..12).for_each(|byte| assert_batch(&next(&mut read), byte));
        assert_batch(&first, 0);
    });
    other.say(path.display());
    other.join();
}

fn another_users_read_that_keeps_more_than_fits_is_aborted(device: &Device) {
    let producer = Producer::with_limit(device, 8 * MIB);
    let store = SpillStore::builder(&producer.pool).build().unwrap();
    let path = producer.path.with_file_name("s");
    let builder = Server::builder()
        .admit_user(NOBODY)
        .spill(&store)
        .spill_timeout(std::time::Duration::from_millis(200));
    let server = builder.bind(&path, &producer.ctx, &producer.pool).unwrap();
    fs::set_permissions(path.parent().unwrap(), fs::Permissions::from_mode(0o755)).unwrap();
    server.put("t", schema(), (0..30).map(|byte| producer.batch(byte, MIB / 2))).unwrap();
    let mut other = Peer::spawn(device, |_, test| {
        become_nobody();
        let options = Receiver::builder().admit_user(0).timeout(TIMEOUT);
        let read = Client::with_options(test.hear(), options).read("t").open().unwrap();
        assert_fails(read.collect::<Result<Vec<_>>>(), ErrorKind::Aborted, "no room for the next batch");
    });
    other.say(path.display());
    other.join();
}

/// Neither may trace the other, or take its descriptors. A chunk on the host keeps a descriptor open in its sender, so
/// there that end is allowed more.
fn two_thousand_chunks_pass_between_unprivileged_siblings(device: &Device) {
    const POOLS: usize = 40;
    const CHUNKS_EACH: usize = 50;
    fn restrict(descriptors: usize) {
        set_limit(ProcessLimit::Nofile, descriptors);
        become_nobody();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    }
    let mut writer = Peer::spawn(device, |device, test| {
        restrict(if device == &Device::host() { 2100 } else { 1024 });
        let producer = Producer::new(device);
        let mut sender = producer.reply(producer.invite(test).window(POOLS), schema());
        for index in 0..POOLS {
            let pool = Pool::builder(device).limit(CHUNKS_EACH * 2 * MIB).build().unwrap();
            // SAFETY: only the last byte is read, and it is written next.
            let mut bytes = unsafe { BufferMut::uninit(pool.limit(), &producer.ctx, &pool) }.unwrap();
            let last =
                cuarrow_memory::Buffer::from_host(&[index as u8], &producer.ctx, &producer.pool).unwrap();
            bytes.copy_from(pool.limit() - 1, &last, &producer.ctx).unwrap();
            let column =
                DeviceArray::try_new(DataType::UInt8, pool.limit(), None, [bytes.freeze()], []).unwrap();
            let batch = DeviceRecordBatch::try_new(schema(), vec![column; COLUMNS]).unwrap();
            assert_eq!(sender.send(&batch).unwrap().bytes_copied, 0);
        }
        sender.finish().unwrap();
    });
    let mut reader = Peer::spawn(device, |_, test| {
        restrict(1024);
        let batches: Vec<_> = connect(test).map(Result::unwrap).collect();
        assert_eq!(batches.len(), POOLS);
        for (index, batch) in batches.iter().enumerate() {
            assert_column(&batch.columns()[0].slice(batch.num_rows() - 1, 1).unwrap(), index as u8);
        }
    });
    reader.say(writer.hear());
    reader.join();
    writer.join();
}

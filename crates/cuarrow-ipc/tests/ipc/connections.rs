//! Listening, connecting and the handshake.

use std::fs;
use std::io::Write;

use crate::support::*;

device_tests![
    a_request_reaches_the_sender_and_can_be_rejected: host,
    waits_end_at_their_deadlines: host,
    silent_and_nonsensical_clients_hold_up_no_others: host,
    a_path_has_one_listener_and_nothing_else_there_is_lost: host,
    an_old_server_leaves_a_new_ones_socket,
    a_schema_that_cannot_be_sent_fails_both_ends: host,
    a_receiver_that_cannot_see_the_gpu_is_told_so: cuda,
    connections_leave_nothing_behind,
];

fn a_request_reaches_the_sender_and_can_be_rejected(device: &Device) {
    let producer = Producer::new(device);
    let mut reader = Peer::spawn(device, |_, test| {
        let path = test.hear();
        let options = Receiver::builder().label("trainer");
        assert_fails(
            options.clone().request(vec![0; MIB + 1]).connect(&path),
            ErrorKind::InvalidArgument,
            "1 MiB",
        );
        assert_fails(options.request(vec![7; MIB]).connect(&path), ErrorKind::Rejected, "no such table");
    });
    let request = producer.invite(&mut reader);
    assert_eq!((request.label(), request.process_id()), ("trainer", Some(reader.id())));
    assert!(request.body() == vec![7; MIB]);
    request.reject("no such table");
    reader.join();
}

fn waits_end_at_their_deadlines(device: &Device) {
    let mut producer = Producer::new(device);
    let brief = Duration::from_millis(20);
    producer.listener.set_timeout(Some(brief));
    assert_fails(producer.listener.accept(), ErrorKind::TimedOut, "a receiver");
    assert_fails(Receiver::builder().timeout(brief).connect(&producer.path), ErrorKind::TimedOut, "reply");
    let (socket, _silent) = UnixStream::pair().unwrap();
    assert_fails(Request::from_socket(socket, Some(brief)), ErrorKind::TimedOut, "request");
    assert_fails(Receiver::connect(producer.path.with_extension("none")), ErrorKind::Io, "test.none");
}

fn silent_and_nonsensical_clients_hold_up_no_others(device: &Device) {
    let producer = Producer::new(device);
    let greetings: [&[u8]; 5] =
        [b"", b"\x08\0", b"GET / HTTP/1.1\r\n\r\n", &[0; 64], b"\x08\0\0\0\xff\xff\xff\xffCUAR"];
    let _clients = greetings.map(|greeting| {
        let mut client = UnixStream::connect(&producer.path).unwrap();
        client.write_all(greeting).unwrap();
        client
    });
    let (mut sender, mut receiver) = producer.loopback();
    sender.send(&producer.batch(1, 10)).unwrap();
    assert_batch(&next(&mut receiver), 1);
}

fn a_path_has_one_listener_and_nothing_else_there_is_lost(_: &Device) {
    let folder = tempfile::tempdir().unwrap();
    for name in ["short".to_owned(), "long".repeat(50)] {
        let path = folder.path().join(name);
        fs::write(&path, "precious").unwrap();
        assert_fails(Listener::bind(&path), ErrorKind::Io, "not a socket");
        assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
        fs::remove_file(&path).unwrap();

        let mut dead = Peer::spawn(&Device::host(), |_, test| {
            let _listener = Listener::bind(test.hear()).unwrap();
            test.say("listening");
            test.hear();
        });
        dead.say(path.display());
        dead.expect("listening");
        assert_fails(Listener::bind(&path), ErrorKind::Io, "another listener");
        dead.kill();

        thread::scope(|scope| {
            let racers = [(); 4].map(|()| scope.spawn(|| Listener::bind(&path)));
            let winners: Vec<_> = racers.into_iter().filter_map(|racer| racer.join().unwrap().ok()).collect();
            assert_eq!(winners.len(), 1);
            scope.spawn(|| assert_fails(Receiver::connect(&path), ErrorKind::Rejected, "reached"));
            winners[0].accept().unwrap().reject("reached");
        });
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}

fn an_old_server_leaves_a_new_ones_socket(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let ctx = ExecContext::new(device).unwrap();
    let path = folder.path().join("s");
    let files = || fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    let old = Server::bind(&path, &ctx, ctx.temp()).unwrap();
    files().for_each(|file| fs::remove_file(file).unwrap());
    let new = Server::bind(&path, &ctx, ctx.temp()).unwrap();
    drop(old);
    assert!(Client::new(&path).list().unwrap().is_empty());
    assert_fails(Listener::bind(&path), ErrorKind::Io, "another listener is there");
    drop(new);
    assert_eq!(files().count(), 0);
}

fn a_schema_that_cannot_be_sent_fails_both_ends(device: &Device) {
    let producer = Producer::new(device);
    let dictionary = |values| DataType::Dictionary(DataType::Int8.into(), Box::new(values));
    let nested =
        Arc::new(Schema::new(vec![Field::new("twice", dictionary(dictionary(DataType::Utf8)), true)]));
    for (schema, window, kind, words) in
        [(nested, 1, ErrorKind::Unsupported, "twice"), (schema(), 0, ErrorKind::InvalidArgument, "window")]
    {
        thread::scope(|scope| {
            scope.spawn(|| assert_fails(Receiver::connect(&producer.path), ErrorKind::Rejected, words));
            assert_fails(
                producer.listener.accept().unwrap().window(window).reply(
                    schema,
                    &producer.ctx,
                    &producer.pool,
                ),
                kind,
                words,
            );
        });
    }
}

fn a_receiver_that_cannot_see_the_gpu_is_told_so(device: &Device) {
    let producer = Producer::new(device);
    let mut blind = Peer::spawn_with(&Device::host(), &[("CUDA_VISIBLE_DEVICES", "")], |_, test| {
        assert_fails(Receiver::connect(test.hear()), ErrorKind::DeviceMismatch, "cannot see GPU-");
    });
    let mut sender = producer.reply(producer.invite(&mut blind), schema());
    let _ = sender.send(&producer.batch(1, KIB));
    blind.join();
    assert_fails(sender.send(&producer.batch(1, KIB)), ErrorKind::Disconnected, "device mismatch");
    producer.await_empty();
}

fn connections_leave_nothing_behind(device: &Device) {
    connect_and_disconnect(device, 300);
}

pub fn connect_and_disconnect(device: &Device, times: usize) {
    let producer = Producer::new(device);
    let batch = producer.batch(1, KIB);
    let exchange = || {
        let (mut sender, mut receiver) = producer.loopback();
        sender.send(&batch).unwrap();
        next(&mut receiver);
    };
    let resident_pages = || {
        fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<usize>().unwrap()
    };
    (0..100).for_each(|_| exchange());
    thread::sleep(Duration::from_millis(100));
    let before = footprint();
    let pages = resident_pages();
    (0..times).for_each(|_| exchange());
    await_footprint(before);
    assert!(resident_pages() < pages + 4096, "{pages} pages became {}", resident_pages());
}

//! Tests that repeat a connection many times, or use up a process's descriptors.

use crate::support::*;

device_tests![ten_thousand_connections_leave_nothing_behind, a_descriptor_that_is_lost_is_an_error: host, a_listener_out_of_descriptors_drops_silent_connections: host];

fn ten_thousand_connections_leave_nothing_behind(device: &Device) {
    crate::connections::connect_and_disconnect(device, 10_000);
}

fn a_descriptor_that_is_lost_is_an_error(device: &Device) {
    use rustix::process::Resource;

    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let mut receiver = connect(test);
        set_limit(Resource::Nofile, 3);
        test.say("full");
        assert_fails(receiver.recv(), ErrorKind::Io, "too many files open");
    });
    reader.expect("full");
    let sent = sender.send(&producer.batch(1, KIB));
    reader.join();
    assert_fails(sent.and_then(|_| sender.finish()), ErrorKind::Disconnected, "a descriptor was lost");
    producer.await_empty();
}

fn a_listener_out_of_descriptors_drops_silent_connections(device: &Device) {
    use rustix::process::Resource;

    let mut listener = Peer::spawn(device, |device, test| {
        let producer = Producer::new(device);
        set_limit(Resource::Nofile, 40);
        test.say(producer.path.display());
        loop {
            producer.listener.accept().unwrap().reject("reached");
        }
    });
    let path = listener.hear();
    let _silent: Vec<_> = (0..60).map(|_| UnixStream::connect(&path).unwrap()).collect();
    let reached = |error: cuarrow_memory::Error| error.to_string().contains("reached");
    eventually("a request gets through", || {
        Receiver::builder().timeout(TIMEOUT).connect(&path).is_err_and(reached)
    });
    listener.kill();
}

//! Children that are forked with no `exec`.

use crate::support::*;

device_tests![
    leases_return_when_the_receiver_dies_although_its_child_lives,
    a_childs_drops_end_nothing,
    a_dead_senders_child_keeps_neither_its_stream_nor_its_path: host,
];

/// Runs `child` in a fork, and returns its process id.
fn fork(child: impl FnOnce()) -> i32 {
    // SAFETY: the child uses only cuarrow's handles, which support forks, and exits through `_exit`.
    unsafe {
        let id = libc::fork();
        assert!(id >= 0, "fork: {}", std::io::Error::last_os_error());
        if id == 0 {
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).is_err().into());
        }
        id
    }
}

/// A child that sleeps until it is killed, on drop.
struct Sleeper(i32);

impl Sleeper {
    fn start(test: &mut Control) {
        test.say(fork(|| thread::sleep(Duration::from_secs(100))));
    }

    fn hear_of(parent: &mut Peer) -> Self {
        let id = parent.hear().parse().unwrap();
        // `kill` treats ids of zero and below as groups of processes.
        assert!(id > 1);
        Self(id)
    }

    fn is_alive(&self) -> bool {
        // SAFETY: signal 0 only checks that the process exists.
        unsafe { libc::kill(self.0, 0) == 0 }
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        // SAFETY: the process is this test's grandchild, which has not ended by itself yet.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }
}

fn leases_return_when_the_receiver_dies_although_its_child_lives(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let mut receiver = connect(test);
        let _held = next(&mut receiver);
        Sleeper::start(test);
        test.hear();
    });
    sender.send(&producer.batch(1, KIB)).unwrap();
    let child = Sleeper::hear_of(&mut reader);
    producer.await_live(COLUMNS * KIB);
    reader.kill();
    producer.await_live(0);
    assert!(child.is_alive());
}

fn a_childs_drops_end_nothing(device: &Device) {
    let producer = Producer::new(device);
    let (mut reader, mut sender) = producer.serve(|_, test| {
        let mut receiver = connect(test);
        let batch = next(&mut receiver);
        let mut status = -1;
        let mut inherited = Some((receiver, batch));
        let child = fork(|| {
            let (mut receiver, _batch) = inherited.take().unwrap();
            assert_fails(receiver.recv(), ErrorKind::Forked, "fork");
        });
        // SAFETY: the pointer is to a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        let (mut receiver, batch) = inherited.unwrap();
        test.say("forked");
        assert_batch(&next(&mut receiver), 2);
        assert_batch(&batch, 1);
    });
    sender.send(&producer.batch(1, KIB)).unwrap();
    reader.expect("forked");
    producer.await_live(COLUMNS * KIB);
    producer.overwrite_free_memory();
    sender.send(&producer.batch(2, KIB)).unwrap();
    reader.join();
}

fn a_dead_senders_child_keeps_neither_its_stream_nor_its_path(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("test.sock");
    let mut writer = Peer::spawn(device, |device, test| {
        let ctx = ExecContext::new(device).unwrap();
        let listener = Listener::bind(test.hear()).unwrap();
        let _sender = listener.accept().unwrap().reply(schema(), &ctx, ctx.temp()).unwrap();
        Sleeper::start(test);
        test.hear();
    });
    writer.say(path.display());
    let mut receiver = Receiver::builder().wait_for_listener().timeout(TIMEOUT).connect(&path).unwrap();
    let child = Sleeper::hear_of(&mut writer);
    writer.kill();
    assert_fails(receiver.recv(), ErrorKind::Disconnected, "cut short");
    eventually("the path is free", || Listener::bind(&path).is_ok());
    assert!(child.is_alive());
}

//! Tests the client and the server against recordings of the first release's other end. See `testdata/README.md`.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;
use std::{iter, thread};

use arrow_array::{RecordBatch, record_batch};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_harness::{assert_fails, eventually};
use cuarrow_memory::{Device, ErrorKind, ExecContext, Pool};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::messages::Answer;
use super::{Client, Server};
use crate::protocol::{LIMITS_ON_RECEIVER, LIMITS_ON_SENDER, Message};
use crate::transport::{Deadline, FramedSocket};

const FROM_CLIENT: &[u8] = include_bytes!("../../../../testdata/server-v1/read.client");
const FROM_SERVER: &[u8] = include_bytes!("../../../../testdata/server-v1/read.server");
const CHUNK: &[u8] = include_bytes!("../../../../testdata/server-v1/read.chunk");

fn table() -> [RecordBatch; 2] {
    let whole =
        record_batch!(("n", Int32, [Some(1), None, Some(3)]), ("s", Utf8, [Some("a"), Some("bc"), None]))
            .unwrap();
    [whole.clone(), whole.slice(1, 2)]
}

fn frames(bytes: &[u8]) -> impl Iterator<Item = (&[u8], Message)> {
    crate::protocol::replay::split_frames(bytes).map(|frame| (frame, Message::decode(frame).unwrap().1))
}

/// Sends frames as they were recorded. Each frame that carries a descriptor is sent with `file`.
fn replay<'a>(
    socket: &FramedSocket,
    frames: impl Iterator<Item = (&'a [u8], Message)>,
    file: BorrowedFd<'_>,
) {
    for (frame, message) in frames {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let files = [file];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if let Message::Hello { .. } | Message::Chunk(_) = message {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        // A client that refuses the stream may have gone.
        _ = sendmsg(socket.fd(), &[IoSlice::new(frame)], &mut control, SendFlags::NOSIGNAL);
    }
}

fn next_message(socket: &mut FramedSocket) -> Option<Message> {
    socket.receive(Deadline::after(Some(Duration::from_secs(30))), "a frame").ok()
}

#[test]
fn a_released_server_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let ctx = ExecContext::new(&Device::host()).unwrap();
    let path = folder.path().join("s");
    let chunk = fs::memfd_create("chunk", MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::io::write(&chunk, CHUNK).unwrap();
    fs::ftruncate(&chunk, 2 << 20).and_then(|()| fs::fcntl_add_seals(&chunk, SealFlags::SHRINK)).unwrap();
    let listener = UnixListener::bind(&path).unwrap();
    let serve_one = || {
        let mut socket = FramedSocket::new(listener.accept().unwrap().0.into(), LIMITS_ON_RECEIVER);
        let Some(Message::Hello { version: 1, request, .. }) = next_message(&mut socket) else {
            panic!("no Hello")
        };
        replay(&socket, frames(FROM_SERVER), chunk.as_fd());
        assert!(
            iter::from_fn(|| next_message(&mut socket))
                .all(|message| matches!(message, Message::Progress(_) | Message::Cancel(_)))
        );
        request
    };
    let requests = thread::scope(|scope| {
        let servers = [(); 3].map(|()| scope.spawn(serve_one));
        let reads = [(); 2].map(|()| Client::new(&path).read("t").open().unwrap());
        reads.into_iter().for_each(|read| assert!(read.to_host(&ctx).map(Result::unwrap).eq(table())));
        assert_fails(
            Client::new(&path).read("t").rows(0..1).open(),
            ErrorKind::Unsupported,
            "an earlier release",
        );
        servers.map(|server| server.join().unwrap())
    });
    let Some((_, Message::Hello { request, .. })) = frames(FROM_CLIENT).next() else { panic!("no Hello") };
    assert_eq!(requests.iter().filter(|&ours| *ours == request).count(), 2);
}

#[test]
fn a_released_client_is_served() {
    let folder = tempfile::tempdir().unwrap();
    let device = Device::host();
    let ctx = ExecContext::new(&device).unwrap();
    let pool = Pool::builder(&device).limit(2 << 20).build().unwrap();
    let server = Server::bind(folder.path().join("s"), &ctx, &pool).unwrap();
    server
        .put("t", table()[0].schema(), DeviceRecordBatch::from_host_many(&table(), &ctx, &pool).unwrap())
        .unwrap();
    let mut socket = FramedSocket::new(UnixStream::connect(server.path()).unwrap().into(), LIMITS_ON_SENDER);
    let (lifeline, _held) = rustix::pipe::pipe().unwrap();
    replay(&socket, frames(FROM_CLIENT).take(1), lifeline.as_fd());
    for (_, recorded) in frames(FROM_SERVER) {
        match (next_message(&mut socket).unwrap(), recorded) {
            (Message::Accept { version, features, .. }, Message::Accept { .. }) => {
                assert_eq!((version, features), (1, 0))
            }
            (Message::Batch(ours), Message::Batch(recorded)) => {
                assert_eq!((ours.rows, ours.nodes), (recorded.rows, recorded.nodes))
            }
            (ours, recorded) => assert_eq!(ours.name(), recorded.name()),
        }
    }
    assert!(pool.report().leased_bytes > 0);
    replay(&socket, frames(FROM_CLIENT).skip(1), lifeline.as_fd());
    eventually("the recorded releases have ended every lease", || pool.report().leased_bytes == 0);
    assert!(socket.try_receive().is_ok_and(|message| message.is_none()));
}

#[test]
fn a_released_answer_has_nothing_spilled() {
    let json = r#"{
        "tables": [{"name": "t", "ticket": "cuarrow:1:0:1:1:/s", "rows": 3, "columns": 2, "batches": 1, "bytes": 9}],
        "status": {"device_uuid": [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
                   "reserved_bytes": 9, "live_bytes": 9, "leased_bytes": 0, "readers": []}
    }"#;
    let Answer { tables, status, .. } = serde_json::from_str(json).unwrap();
    assert_eq!((tables[0].0.host_batches, tables[0].0.file_batches, status.unwrap().0.spill), (0, 0, None));
}

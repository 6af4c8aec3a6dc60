//! Gives arbitrary messages to both state machines, for the fuzzer and for tests of the inputs that it has found.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Weak};

use arrow_schema::{DataType, Field, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{BufferMut, Device, ExecContext, IoContext, Pool, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::{
    Endpoint, FIRST_STREAM, Message, Notify, Outgoing, Receiving, STREAMS, Sending, ServerEvent,
    StreamParams, VERSION, schema,
};

/// The size of the memory that comes with each `Chunk`.
const CHUNK: u64 = 2 << 20;
/// How many streams the receiver opens.
const STREAMS_OPENED: u64 = 3;

/// A notifier that does nothing.
pub(super) fn no_notifier() -> Weak<dyn Notify> {
    struct Nobody;
    impl Notify for Nobody {
        fn notify(&self) {}
    }
    Weak::<Nobody>::new()
}

/// Splits `bytes` into frames, and gives each one that decodes to a receiver and a sender.
///
/// Returns the number of frames that were decoded. Fails only if the system cannot provide memory or descriptors, and
/// never because of `bytes`.
pub fn replay_frames(bytes: &[u8]) -> Result<usize> {
    replay_messages(split_frames(bytes).filter_map(|frame| Message::decode(frame).ok()))
}

/// The whole frames in `bytes`, each with its length prefix.
pub(crate) fn split_frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || bytes.split_off(..4 + u32::from_le_bytes(*bytes.first_chunk()?) as usize))
}

/// Gives each message to a receiver and to a server, and returns the number of messages. The receiver is replaced at
/// each `Accept` of the first stream. The server answers each request with one batch.
pub(crate) fn replay_messages(messages: impl Iterator<Item = (u64, Message)>) -> Result<usize> {
    let device = Device::host();
    let ctx = ExecContext::for_thread(&device)?;
    let pool = Pool::builder(&device).limit(CHUNK as usize).build()?;
    let one_column = Arc::new(Schema::new(vec![Field::new("n", DataType::Int8, true)]));
    let column =
        DeviceArray::try_new(DataType::Int8, 1, None, [BufferMut::zeroed(1, &ctx, &pool)?.freeze()], [])?;
    ctx.synchronize()?;
    let params = StreamParams { device: device.uuid(), schema: schema::encode(&one_column)?, window: 2 };
    let batch = DeviceRecordBatch::try_new(one_column, vec![column])?;
    let fresh = || Receiving::new(STREAMS, Some(device.clone()), no_notifier());
    let mut sending = Sending::new(STREAMS, no_notifier()).served(String::new(), Default::default());
    let mut receiving = fresh();
    let mut count = 0;
    deliver(
        &mut receiving,
        FIRST_STREAM,
        Message::Accept { version: VERSION, features: STREAMS, params: params.clone() },
    )?;

    for (stream, message) in messages {
        count += 1;
        if let (FIRST_STREAM, Message::Accept { .. }) = (stream, &message) {
            receiving = fresh();
        }
        if count <= STREAMS_OPENED as usize && receiving.is_shared() == Some(true) {
            receiving.open(String::new(), Default::default());
        }
        deliver(&mut receiving, stream, message.clone())?;
        while let Some(Ok(Some((batch, _)))) = receiving.take(stream) {
            _ = batch.to_host(&ctx);
        }
        while let Some(event) = sending.next_event() {
            if let (ServerEvent::Opened { stream, .. }, Some(outgoing)) = (event, Outgoing::of(&batch)) {
                sending.accept(stream, params.clone());
                sending.try_queue(stream, outgoing);
            }
        }
        deliver(&mut sending, stream, message)?;
    }
    sending.on_disconnected(None);
    sending.on_peer_gone();
    sending.finish_turn();
    assert_eq!(pool.report().leased_bytes, 0, "a lease outlived its connection");
    Ok(count)
}

/// Gives one message to an endpoint. A real connection would end at a message that breaks the rules. Here the error is
/// ignored, so that later messages are still tested.
fn deliver(endpoint: &mut impl Endpoint, stream: u64, message: Message) -> Result<()> {
    let mut descriptors = VecDeque::new();
    if let Message::Chunk(_) = message {
        let memory = fs::memfd_create("replay", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC)
            .io_context("cannot make a chunk")?;
        fs::ftruncate(&memory, CHUNK)
            .and_then(|()| fs::fcntl_add_seals(&memory, SealFlags::SHRINK))
            .io_context("cannot make a chunk")?;
        descriptors.push_back(Ok(memory));
    }
    iter::from_fn(|| endpoint.next_message()).for_each(drop);
    _ = endpoint.receive(stream, message, &mut descriptors);
    endpoint.finish_turn();
    Ok(())
}

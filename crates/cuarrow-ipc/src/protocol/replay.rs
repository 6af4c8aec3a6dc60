//! Feeding arbitrary messages to both state machines, for the fuzzer and for the inputs that it has found.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Weak};

use arrow_schema::{DataType, Field, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::IoContext;
use cuarrow_memory::{BufferMut, Device, ExecContext, Pool, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::{
    Doorbell, Event, FIRST_STREAM, Message, Outgoing, Receiving, Role, STREAMS, Sending, Terms, VERSION,
    schema,
};

/// The size of the memory that comes with each `Chunk`.
const CHUNK: u64 = 2 << 20;
/// How many streams the receiver opens.
const STREAMS_OPENED: u64 = 3;

/// A bell that wakes nobody.
pub(super) fn silent() -> Weak<dyn Doorbell> {
    struct Silent;
    impl Doorbell for Silent {
        fn ring(&self) {}
    }
    Weak::<Silent>::new()
}

/// Gives each frame to both state machines. Returns how many could be decoded. An error is this machine's, not the frames'.
pub fn replay_frames(bytes: &[u8]) -> Result<usize> {
    replay_messages(split_frames(bytes).filter_map(|frame| Message::decode(frame).ok()))
}

/// The whole frames in `bytes`, each with its length in front.
pub(crate) fn split_frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || bytes.split_off(..4 + u32::from_le_bytes(*bytes.first_chunk()?) as usize))
}

/// Gives each message to a receiver, which starts afresh at each `Accept` of the first stream, and to a server that answers
/// each request with one batch. Returns how many there were.
pub(crate) fn replay_messages(messages: impl Iterator<Item = (u64, Message)>) -> Result<usize> {
    let device = Device::host();
    let (ctx, pool) =
        (ExecContext::for_thread(&device)?, Pool::builder(&device).limit(CHUNK as usize).build()?);
    let one_column = Arc::new(Schema::new(vec![Field::new("n", DataType::Int8, true)]));
    let column =
        DeviceArray::try_new(DataType::Int8, 1, None, [BufferMut::zeroed(1, &ctx, &pool)?.freeze()], [])?;
    ctx.synchronize()?;
    let terms = Terms { device: device.uuid(), schema: schema::encode(&one_column)?, window: 2 };
    let batch = DeviceRecordBatch::try_new(one_column, vec![column])?;
    let fresh = || Receiving::new(STREAMS, Some(device.clone()), silent());
    let mut sending = Sending::new(STREAMS, silent()).served(String::new(), Default::default());
    let (mut receiving, mut count) = (fresh(), 0);
    deliver(
        &mut receiving,
        FIRST_STREAM,
        Message::Accept { version: VERSION, features: STREAMS, terms: terms.clone() },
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
            if let (Event::Opened { stream, .. }, Some(outgoing)) = (event, Outgoing::of(&batch)) {
                sending.accept(stream, terms.clone());
                sending.offer(stream, outgoing);
            }
        }
        deliver(&mut sending, stream, message)?;
    }
    sending.disconnected(None);
    sending.peer_gone();
    sending.tidy();
    assert_eq!(pool.report().leased_bytes, 0, "a lease outlived its connection");
    Ok(count)
}

/// A message that breaks the rules is passed over, where a connection would end, so that later ones still count.
fn deliver(role: &mut impl Role, stream: u64, message: Message) -> Result<()> {
    let mut descriptors = VecDeque::new();
    if let Message::Chunk(_) = message {
        let memory = fs::memfd_create("replay", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC)
            .or_io("cannot make a chunk")?;
        fs::ftruncate(&memory, CHUNK)
            .and_then(|()| fs::fcntl_add_seals(&memory, SealFlags::SHRINK))
            .or_io("cannot make a chunk")?;
        descriptors.push_back(Ok(memory));
    }
    iter::from_fn(|| role.next()).for_each(drop);
    _ = role.receive(stream, message, &mut descriptors);
    role.tidy();
    Ok(())
}

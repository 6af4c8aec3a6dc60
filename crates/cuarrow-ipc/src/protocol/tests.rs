//! Tests of the two state machines, driven step by step, and against peers that break the rules.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
use flatbuffers::FlatBufferBuilder;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::fixtures::*;
use super::message::{ChunkInfo, Description, Node, Progress, Span};
use super::*;

const CHUNK: usize = 2 << 20;

fn two_columns() -> SchemaRef {
    Arc::new(Schema::new(["a", "b"].map(|name| Field::new(name, DataType::Int32, true)).to_vec()))
}

/// A sender with one batch queued, whose columns are `rows` long.
fn sender(rows: usize) -> (Sending, Pool) {
    let device = Device::host();
    let ctx = ExecContext::new(&device).unwrap();
    let pool = Pool::builder(&device).limit(63 * CHUNK).build().unwrap();
    let columns = [(); 2].map(|()| {
        let values = BufferMut::zeroed(4 * rows, &ctx, &pool).unwrap().freeze();
        DeviceArray::try_new(DataType::Int32, rows, None, [values], []).unwrap()
    });
    let mut sending = pair(0, &two_columns(), 2).0;
    assert!(
        sending
            .try_queue(
                FIRST_STREAM,
                Outgoing::of(&DeviceRecordBatch::try_new(two_columns(), columns.into()).unwrap()).unwrap()
            )
            .is_none()
    );
    (sending, pool)
}

fn names(endpoint: &mut impl Endpoint) -> Vec<&'static str> {
    std::iter::from_fn(|| endpoint.next_message()).map(|envelope| envelope.message.name()).collect()
}

fn plain(message: Message) -> Envelope {
    Envelope::new(FIRST_STREAM, message)
}

fn with_file(info: ChunkInfo, descriptor: Option<OwnedFd>) -> Envelope {
    Envelope { stream: FIRST_STREAM, message: Message::Chunk(info), descriptor }
}

fn memfd(len: usize, seals: SealFlags) -> Option<OwnedFd> {
    let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, len as u64).unwrap();
    fs::fcntl_add_seals(&file, seals).unwrap();
    Some(file)
}

const CHUNK_INFO: ChunkInfo =
    ChunkInfo { id: 1, region: 1, region_len: 4 * CHUNK, chunk_len: CHUNK, slot: 1 };

fn chunk(info: ChunkInfo) -> Envelope {
    with_file(info, memfd(CHUNK, SealFlags::SHRINK))
}

/// A batch of two rows, whose second column is at this span.
fn batch(region: u64, offset: usize, len: u64) -> Envelope {
    let spans = vec![Span::new(1, CHUNK as u64, 8), Span::new(region, offset as u64, len)];
    plain(Message::Batch(Description {
        rows: 2,
        nodes: vec![Node::new(2, 0, 0, 1, false, false); 2],
        spans,
        metadata: "note".into(),
    }))
}

fn progress(delivered: u64, mapped: u64, released: &[u64], unmapped: &[u64]) -> Envelope {
    plain(Message::Progress(Progress {
        delivered,
        mapped,
        released: released.into(),
        unmapped: unmapped.into(),
    }))
}

#[test]
fn a_chunk_is_passed_once_and_before_its_batch() {
    assert_eq!(names(&mut sender(2).0), ["Chunk", "Batch"]);
    assert_eq!(names(&mut sender(CHUNK / 4 + 64).0), ["Chunk", "Chunk", "Chunk", "Batch"]);
}

#[test]
fn a_receiver_that_breaks_the_rules_ends_no_lease() {
    let cases = [
        (progress(2, 1, &[], &[]), "ahead of what was sent"),
        (progress(1, 2, &[], &[]), "ahead of what was sent"),
        (progress(1, 1, &[0], &[]), "released lease 0"),
        (progress(1, 1, &[2], &[]), "released lease 2"),
        (progress(1, 1, &[], &[u64::MAX]), "was not retired"),
        (plain(Message::Finish), "a receiver sent Finish"),
        (plain(Message::Open { label: String::new(), request: Bytes::new() }), "a receiver sent Open"),
        (Envelope::new(1, Message::Cancel(String::new())), "never opened stream 1"),
    ];
    for (envelope, words) in cases {
        let (mut sending, pool) = sender(64);
        names(&mut sending);
        deliver(&mut sending, progress(1, 1, &[0], &[])).unwrap();
        let error = deliver(&mut sending, envelope).unwrap_err();
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(words), "{error:?}");
        sending.on_disconnected(Some(error));
        sending.finish_turn();
        assert_eq!((pool.report().leased_bytes, sending.is_done()), (256, false));
        sending.on_peer_gone();
        sending.finish_turn();
        assert_eq!((pool.report().live_bytes, sending.is_done()), (0, true));
    }
}

#[test]
fn a_sender_that_breaks_the_rules_gets_an_error() {
    let other = ChunkInfo { id: 2, slot: 2, ..CHUNK_INFO };
    let described =
        |nodes, spans| plain(Message::Batch(Description { rows: 0, nodes, spans, metadata: Bytes::new() }));
    let cases = [
        (vec![batch(1, 2 * CHUNK - 4, 8)], "outside the chunks passed"),
        (vec![batch(1, 0, 8)], "outside the chunks passed"),
        (vec![batch(1, CHUNK, u64::MAX)], "outside the chunks passed"),
        (vec![batch(2, CHUNK, 8)], "region 2 is unknown"),
        (vec![batch(1, CHUNK, 7)], "column \"b\": buffer 0: it has 7 bytes"),
        (vec![batch(1, CHUNK + 1, 8)], "not aligned"),
        (vec![described(vec![], vec![])], "too few"),
        (vec![described(vec![Node::new(0, 0, 0, u32::MAX, true, false); 2], vec![])], "too few"),
        (
            vec![described(vec![Node::new(0, 0, 0, 1, false, false); 3], vec![Span::default(); 2])],
            "more nodes",
        ),
        (vec![batch(1, CHUNK, 8), batch(1, CHUNK, 8), batch(1, CHUNK, 8)], "window"),
        (vec![batch(1, CHUNK, 8), plain(Message::Retire(1))], "still in use"),
        (vec![plain(Message::Retire(2))], "not mapped"),
        (vec![with_file(other, None)], "no descriptor"),
        (vec![with_file(other, memfd(CHUNK - 1, SealFlags::SHRINK))], "holds 2097151 bytes"),
        (vec![with_file(other, memfd(CHUNK, SealFlags::GROW))], "sealed"),
        (vec![chunk(ChunkInfo { id: 1, ..other })], "passed twice"),
        (vec![chunk(ChunkInfo { slot: 1, ..other })], "already holds"),
        (vec![chunk(ChunkInfo { slot: usize::MAX, ..other })], "outside its region"),
        (vec![chunk(ChunkInfo { region_len: 8 * CHUNK, ..other })], "changed its shape"),
        (vec![chunk(ChunkInfo { region: 2, region_len: usize::MAX, ..other })], "16 TiB"),
        (vec![chunk(ChunkInfo { region: 2, chunk_len: 0, ..other })], "power of two"),
        (vec![plain(Message::Finish), batch(1, CHUNK, 8)], "after the end"),
        (vec![Envelope::new(1, Message::Finish)], "after the end"),
        (vec![plain(Message::Closing)], "a sender sent Closing"),
        (vec![progress(0, 0, &[], &[])], "a sender sent Progress"),
    ];
    for (mut envelopes, words) in cases {
        let mut receiving = pair(0, &two_columns(), 2).1;
        let last = envelopes.pop().unwrap();
        [chunk(CHUNK_INFO)]
            .into_iter()
            .chain(envelopes)
            .for_each(|envelope| deliver(&mut receiving, envelope).unwrap());
        let error = deliver(&mut receiving, last).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(words),
            "{words}: {error:?}"
        );
        receiving.on_disconnected(Some(error));
        receiving.drop_stream(FIRST_STREAM);
        receiving.finish_turn();
        assert!(receiving.is_done(), "{words}");
    }
}

fn every_message() -> [Message; 10] {
    let schema = schema::encode(&two_columns()).unwrap();
    [
        Message::Hello {
            version: 1,
            features: 0,
            label: "label".into(),
            request: Bytes::from_static(b"table"),
        },
        progress(1, 2, &[3, 4], &[5]).message,
        Message::Cancel("why".into()),
        Message::Accept {
            version: 1,
            features: 0,
            params: StreamParams { device: [9; 16], schema, window: 3 },
        },
        Message::Reject { reason: "why".into(), kind: ErrorKind::NotFound },
        chunk(CHUNK_INFO).message,
        batch(1, 2, 3).message,
        Message::Retire(6),
        Message::Finish,
        Message::Abort("why".into()),
    ]
}

#[test]
fn the_frames_of_version_one_still_decode() {
    let recorded =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/channel-v1.frames")).unwrap();
    let mut rest = &recorded[..];
    for mut expected in every_message() {
        let len = 4 + u32::from_le_bytes(*rest.first_chunk().unwrap()) as usize;
        let (stream, found) = Message::decode(rest.split_off(..len).unwrap()).unwrap();
        // Another arrow-rs may write the same schema in other bytes.
        if let (
            Message::Accept { params: StreamParams { schema: found, .. }, .. },
            Message::Accept { params: StreamParams { schema, .. }, .. },
        ) = (&found, &mut expected)
        {
            assert_eq!(schema::decode(found).unwrap(), *two_columns());
            schema.clone_from(found);
        }
        assert_eq!((stream, found), (FIRST_STREAM, expected));
    }
    assert!(rest.is_empty());
}

#[test]
fn messages_survive_encoding_and_damaged_ones_never_panic() {
    let mut builder = FlatBufferBuilder::new();
    let mut random = SmallRng::seed_from_u64(0);
    let mut seed = Vec::<u8>::new();
    let later = [
        Message::Open { label: "label".into(), request: Bytes::from_static(b"table") },
        Message::Reject { reason: "why".into(), kind: ErrorKind::Busy },
        Message::Closing,
        Message::Ring,
        Message::Wake,
    ];
    for (message, stream) in every_message().into_iter().chain(later).zip(0..) {
        message.encode(stream, &mut builder);
        let frame = builder.finished_data();
        assert_eq!(Message::decode(frame).unwrap(), (stream, message));
        seed.extend(frame);
        for _ in 0..3000 {
            let mut damaged = frame.to_vec();
            damaged[random.random_range(4..frame.len())] = random.random();
            let outcome = Message::decode(&damaged).and_then(|(_, message)| match message {
                Message::Accept { params, .. } => schema::decode(&params.schema).map(drop),
                _ => Ok(()),
            });
            assert!(outcome.err().is_none_or(|error| error.kind() == ErrorKind::Protocol));
        }
    }
    assert_eq!(replay::replay_frames(&seed).unwrap(), 15);
}

#[test]
fn the_deepest_schema_can_be_sent() {
    let deepest = (1..64).fold(DataType::Int8, |item, _| DataType::new_list(item, true));
    let schema = Schema::new(vec![Field::new("deep", deepest, true)]);
    assert_eq!(schema::decode(&schema::encode(&schema).unwrap()).unwrap(), schema);
}

#[test]
fn a_dictionary_is_described_again_only_when_it_differs() {
    let device = Device::host();
    let ctx = ExecContext::new(&device).unwrap();
    let pool = Pool::new(&device).unwrap();
    let keyed = |values| DataType::Dictionary(DataType::Int8.into(), Box::new(values));
    let types =
        [keyed(DataType::new_list(keyed(DataType::Utf8), true)), DataType::Int8, keyed(DataType::Utf8)];
    let schema = Arc::new(Schema::new(types.map(|data_type| Field::new("c", data_type, true)).to_vec()));
    let [a, b] = [1, 2].map(|seed| {
        DeviceRecordBatch::from_host(&cuarrow_testing::Generator::new(seed).batch(&schema, 9), &ctx, &pool)
            .unwrap()
    });
    let mixed =
        DeviceRecordBatch::try_new(schema.clone(), [&b.columns()[..2], &a.columns()[2..]].concat()).unwrap();
    ctx.synchronize().unwrap();
    let (mut sending, mut receiving) = pair(0, &schema, 9);
    for (batch, nodes) in [(&a, 7), (&a.slice(1, 2).unwrap(), 5), (&mixed, 7), (&mixed, 5), (&b, 5), (&a, 7)]
    {
        assert!(sending.try_queue(FIRST_STREAM, Outgoing::of(batch).unwrap()).is_none());
        for envelope in std::iter::from_fn(|| sending.next_message()) {
            assert!(
                !matches!(&envelope.message, Message::Batch(description) if description.nodes.len() != nodes)
            );
            deliver(&mut receiving, envelope).unwrap();
        }
        let (received, _) = receiving.take(FIRST_STREAM).unwrap().unwrap().unwrap();
        assert_eq!(received.to_host(&ctx).unwrap(), batch.to_host(&ctx).unwrap());
    }

    // Taking a batch restores the budget that its repeats used. Leaving it in the queue does not.
    assert_eq!(*receiving.repeat_budget(), incoming::MAX_REPEATED);
    *receiving.repeat_budget() = 20;
    let mut outcomes = (0..3).map(|_| {
        assert!(sending.try_queue(FIRST_STREAM, Outgoing::of(&a).unwrap()).is_none());
        deliver(&mut receiving, sending.next_message().unwrap())
    });
    outcomes.next().unwrap().unwrap();
    assert!(outcomes.find_map(Result::err).unwrap().to_string().contains("repeat over"));
    sending.on_peer_gone();
}

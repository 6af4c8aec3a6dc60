//! Drives both state machines and a real pool through seeded random sequences of everything that can happen to them.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::fixtures::*;
use super::*;

const WINDOW: u32 = 3;

/// One direction of the connection. A message may wait in it for any length of time.
#[derive(Default)]
struct Pipe(VecDeque<Envelope>);

impl Pipe {
    fn deliver(&mut self, endpoint: &mut impl Endpoint) {
        self.0.pop_front().into_iter().for_each(|envelope| deliver(endpoint, envelope).unwrap());
    }
}

/// Returns how many columns were checked, and how many chunks were retired.
fn run(seed: u64, ctx: &ExecContext) -> (usize, usize) {
    let mut random = SmallRng::seed_from_u64(seed);
    // Every new batch is filled with its own byte, so memory that is reused too soon shows in what the receiver holds.
    let pool = Pool::builder(ctx.device()).limit(6 << 20).build().unwrap();
    let schema = Arc::new(Schema::new(vec![Field::new("bytes", DataType::UInt8, false); 2]));
    let (mut sending, receiving) = pair(if seed.is_multiple_of(2) { 0 } else { STREAMS }, &schema, WINDOW);
    let mut receiving = Some(receiving);
    let mut streams = vec![FIRST_STREAM];
    let mut down = Pipe::default();
    let mut up = Pipe::default();
    let mut is_connected = true;
    let mut held = Vec::<(DeviceArray, u8)>::new();
    let mut checked = 0;
    let mut retired = 0;
    let mut check = |(column, byte): &(DeviceArray, u8)| {
        let bytes = &column.buffers()[0];
        let ends = [0, bytes.len() - 1].map(|at| bytes.slice(at, 1).unwrap().to_host(ctx).unwrap()[0]);
        assert_eq!(ends, [*byte; 2], "seed {seed}");
        checked += 1;
    };
    let mut closed = 0;
    let mut serve = |sending: &mut Sending| {
        while let Some(event) = sending.next_event() {
            match event {
                ServerEvent::Opened { stream, .. } => _ = sending.accept(stream, params(&schema, WINDOW)),
                _ => closed += usize::from(matches!(event, ServerEvent::Closed(_))),
            }
        }
        sending.finish_turn();
    };

    for step in 0..250_u8 {
        let stream = streams[random.random_range(0..streams.len())];
        let is_late = step > 100 || streams.len() > 1;
        match (random.random_range(0..208), &mut receiving) {
            (0..30, _) => {
                let rows = [100, 70_000, 1_100_000][random.random_range(0..3)];
                let column = |_| {
                    let mut bytes = BufferMut::zeroed(rows, ctx, &pool).ok()?;
                    bytes.fill(step, ctx).unwrap();
                    DeviceArray::try_new(DataType::UInt8, rows, None, [bytes.freeze()], []).ok()
                };
                let Some(columns) = (0..2).map(column).collect() else { continue };
                let mut batch =
                    Outgoing::of(&DeviceRecordBatch::try_new(schema.clone(), columns).unwrap()).unwrap();
                batch.prepare(&[step, stream as u8]).unwrap();
                ctx.synchronize().unwrap();
                drop(sending.try_queue(stream, batch));
            }
            (30..60, _) if is_connected => {
                let count = |envelope: &Envelope| {
                    retired += usize::from(matches!(envelope.message, Message::Retire(_)))
                };
                down.0.extend(sending.next_message().inspect(count));
            }
            (60..90, Some(receiving)) => down.deliver(receiving),
            (90..110, Some(receiving)) => {
                if let Some(Ok(Some((batch, note)))) = receiving.take(stream) {
                    assert_eq!(note[1], stream as u8);
                    held.extend(batch.columns().iter().map(|column| (column.clone(), note[0])));
                }
            }
            (110..135, _) if !held.is_empty() => check(&held.swap_remove(random.random_range(0..held.len()))),
            (135..160, Some(receiving)) if is_connected => up.0.extend(receiving.next_message()),
            (160..185, _) => up.deliver(&mut sending),
            (185..196, _) => _ = pool.trim().unwrap(),
            (196 | 197, Some(receiving)) if is_late => receiving.drop_stream(stream),
            (198 | 199, _) if is_late => sending.end(stream, Message::Finish),
            (200 | 201, _) if step > 100 && is_connected => {
                down = Pipe::default();
                up = Pipe::default();
                is_connected = false;
                sending.on_written();
                sending.on_disconnected(None);
                receiving.iter_mut().for_each(|receiving| receiving.on_disconnected(None));
                // Either just the socket has broken, or the receiver has died.
                if random.random() {
                    held = Vec::new();
                    receiving = None;
                    sending.on_peer_gone();
                }
            }
            (202.., Some(receiving)) if receiving.is_shared() == Some(true) && streams.len() < 4 => {
                streams.push(receiving.open(String::new(), Default::default()));
            }
            _ => {}
        }
        serve(&mut sending);
    }

    // Once a receiver has released everything, the pool must empty even though the receiver is still alive.
    held.drain(..).for_each(|column| check(&column));
    if let Some(receiving) = receiving.as_mut().filter(|_| is_connected) {
        streams.iter().for_each(|&stream| receiving.drop_stream(stream));
        for _ in 0..100 {
            down.0.extend(sending.next_message());
            down.deliver(receiving);
            up.0.extend(receiving.next_message());
            up.deliver(&mut sending);
            serve(&mut sending);
        }
    } else {
        sending.on_peer_gone();
    }
    serve(&mut sending);
    assert_eq!((pool.report().leased_bytes, pool.report().live_bytes), (0, 0), "seed {seed}");
    assert!(!is_connected || closed == (seed % 2) as usize * streams.len(), "seed {seed}");
    (checked, retired)
}

#[test]
fn leased_memory_is_never_reused_and_always_returns() {
    let ctx = ExecContext::new(&Device::host()).unwrap();
    let (checked, retired): (Vec<_>, Vec<_>) = (0..120).map(|seed| run(seed, &ctx)).unzip();
    assert!(
        checked.iter().sum::<usize>() > 300 && retired.iter().sum::<usize>() > 10,
        "{checked:?} {retired:?}"
    );
}

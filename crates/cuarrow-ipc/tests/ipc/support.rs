pub use std::os::unix::net::UnixStream;
use std::path::PathBuf;
pub use std::sync::Arc;
pub use std::thread;
pub use std::time::Duration;

pub use arrow_schema::{DataType, Field, Schema, SchemaRef};
pub use cuarrow_column::{DeviceArray, DeviceRecordBatch};
pub use cuarrow_harness::device_tests;
pub use cuarrow_harness::{Control, Peer, assert_fails, eventually};
pub use cuarrow_ipc::*;
pub use cuarrow_memory::{
    Buffer, BufferMut, Device, ErrorKind, ExecContext, MemoryKind, Pool, Resource, Result,
};
pub use cuarrow_testing::{Generator, Stall, data_types};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The columns of the batches that [`Producer::batch`] makes.
pub const COLUMNS: usize = 3;

/// A sending process: a small pool, and a socket.
pub struct Producer {
    pub ctx: ExecContext,
    pub pool: Pool,
    pub listener: Listener,
    pub path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Producer {
    pub fn new(device: &Device) -> Self {
        Self::with_limit(device, 16 * MIB)
    }

    pub fn with_limit(device: &Device, limit: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("test.sock");
        let mut listener = Listener::bind(&path).unwrap();
        listener.set_timeout(Some(PATIENCE));
        let (ctx, pool) =
            (ExecContext::new(device).unwrap(), Pool::builder(device).limit(limit).build().unwrap());
        Self { ctx, pool, listener, path, _folder: folder }
    }

    /// Starts a process whose `body` calls [`connect`], and answers it.
    pub fn serve(&self, body: fn(&Device, &mut Control)) -> (Peer, Sender) {
        let mut peer = Peer::spawn(self.ctx.device(), body);
        let sender = self.reply(self.invite(&mut peer), schema());
        (peer, sender)
    }

    pub fn invite(&self, peer: &mut Control) -> Request {
        peer.say(self.path.display());
        self.listener.accept().unwrap()
    }

    pub fn reply(&self, request: Request, schema: SchemaRef) -> Sender {
        let mut sender = request.reply(schema, &self.ctx, &self.pool).unwrap();
        sender.set_timeout(Some(PATIENCE));
        sender
    }

    /// A channel within this process.
    pub fn pair(&self, answer: impl FnOnce(Request) -> Sender) -> (Sender, Receiver) {
        thread::scope(|scope| {
            let receiver = scope.spawn(|| Receiver::builder().timeout(PATIENCE).connect(&self.path).unwrap());
            (answer(self.listener.accept().unwrap()), receiver.join().unwrap())
        })
    }

    pub fn loopback(&self) -> (Sender, Receiver) {
        self.pair(|request| self.reply(request, schema()))
    }

    pub fn batch(&self, byte: u8, rows: usize) -> DeviceRecordBatch {
        batch(byte, rows, &self.ctx, &self.pool).unwrap()
    }

    /// Overwrites all of the pool's memory that is not live.
    pub fn scribble(&self) {
        let mut taken = Vec::new();
        for len in [MIB, 16 * KIB, 256] {
            while let Ok(mut buffer) = BufferMut::zeroed(len, &self.ctx, &self.pool) {
                buffer.fill(0xee, &self.ctx).unwrap();
                taken.push(buffer);
            }
        }
        assert_eq!(self.pool.report().live_bytes, self.pool.limit());
        self.ctx.synchronize().unwrap();
    }

    #[track_caller]
    pub fn await_live(&self, bytes: usize) {
        eventually(&format!("{bytes} bytes are live and leased"), || {
            let report = self.pool.report();
            (report.live_bytes, report.leased_bytes) == (bytes, bytes)
        });
    }

    /// Checks that nothing is live, and that no chunk is kept on a receiver's account.
    #[track_caller]
    pub fn await_empty(&self) {
        self.await_live(0);
        self.pool.trim().unwrap();
        eventually("the pool holds nothing", || self.pool.report().reserved_bytes == 0);
    }
}

pub fn schema() -> SchemaRef {
    Arc::new(Schema::new(
        (0..COLUMNS).map(|index| Field::new(format!("c{index}"), DataType::UInt8, false)).collect::<Vec<_>>(),
    ))
}

/// Each column is `rows` copies of `byte` plus the column's position.
pub fn batch(byte: u8, rows: usize, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
    let column = |index: usize| {
        let mut values = BufferMut::zeroed(rows, ctx, out)?;
        values.fill(byte.wrapping_add(index as u8), ctx)?;
        DeviceArray::try_new(DataType::UInt8, rows, None, [values.freeze()], [])
    };
    DeviceRecordBatch::try_new(schema(), (0..COLUMNS).map(column).collect::<Result<_>>()?)
}

#[track_caller]
pub fn assert_column(column: &DeviceArray, byte: u8) {
    let values = column.to_host(&ExecContext::new(column.device().unwrap()).unwrap()).unwrap().to_data();
    assert!(
        !column.is_empty() && values.buffers()[0].as_slice() == vec![byte; column.len()],
        "not all {byte}"
    );
}

#[track_caller]
pub fn assert_batch(batch: &DeviceRecordBatch, byte: u8) {
    assert_eq!(batch.num_columns(), COLUMNS);
    (0..COLUMNS).for_each(|index| assert_column(&batch.columns()[index], byte.wrapping_add(index as u8)));
}

/// The byte of a batch that some receiver must not see.
pub const SECRET: u8 = 0x50;

/// Looks through the memory that follows the first batch of a new pool, as any receiver of that batch can.
pub fn shows_secret(first: &DeviceRecordBatch) -> bool {
    let (device, address) = (first.device().unwrap(), first.columns()[0].buffers()[0].address());
    // SAFETY: the batch starts a chunk, which has at least 2 MiB, and which stays mapped while the batch is held.
    let chunk = unsafe { Buffer::from_foreign(device, MemoryKind::Device, address, MIB, None, ()) };
    let bytes = chunk.to_host(&ExecContext::new(device).unwrap()).unwrap();
    bytes.iter().any(|byte| (SECRET..SECRET + COLUMNS as u8).contains(byte))
}

pub fn connect(other: &mut Control) -> Receiver {
    Receiver::builder().timeout(PATIENCE).connect(other.hear()).unwrap()
}

#[track_caller]
pub fn next(receiver: &mut Receiver) -> DeviceRecordBatch {
    receiver.recv().unwrap().unwrap()
}

/// This process's descriptors and threads, and its mappings of host chunks and of rings.
pub fn footprint() -> [usize; 3] {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [count("/proc/self/fd"), count("/proc/self/task"), maps.matches("memfd:cuarrow-").count()]
}

#[track_caller]
pub fn await_footprint(before: [usize; 3]) {
    eventually(&format!("the footprint is back to {before:?}"), || {
        footprint().iter().zip(before).all(|(&now, then)| now <= then)
    });
}

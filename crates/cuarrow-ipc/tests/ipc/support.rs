//! Helpers and imports that the tests share.

pub use std::os::unix::net::UnixStream;
use std::path::PathBuf;
pub use std::sync::Arc;
pub use std::thread;
pub use std::time::Duration;

pub use arrow_schema::{DataType, Field, Schema, SchemaRef};
pub use cuarrow_column::{DeviceArray, DeviceRecordBatch};
pub use cuarrow_harness::{Control, Peer, assert_fails, device_tests, eventually};
pub use cuarrow_ipc::*;
pub use cuarrow_memory::{
    Buffer, BufferMut, Device, ErrorKind, ExecContext, MemoryKind, Pool, Resource, Result,
};
pub use cuarrow_testing::{Generator, Stall, data_types};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// The columns of the batches that [`Producer::batch`] makes.
pub const COLUMNS: usize = 3;

/// What a sending process needs: a context, a small pool and a listener.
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
        listener.set_timeout(Some(TIMEOUT));
        let ctx = ExecContext::new(device).unwrap();
        let pool = Pool::builder(device).limit(limit).build().unwrap();
        Self { ctx, pool, listener, path, _folder: folder }
    }

    /// Starts a process whose `body` calls [`connect`], and replies to its request.
    pub fn serve(&self, body: fn(&Device, &mut Control)) -> (Peer, Sender) {
        let mut peer = Peer::spawn(self.ctx.device(), body);
        let sender = self.reply(self.invite(&mut peer), schema());
        (peer, sender)
    }

    /// Tells a peer the socket's path, and waits for its request.
    pub fn invite(&self, peer: &mut Control) -> Request {
        peer.say(self.path.display());
        self.listener.accept().unwrap()
    }

    pub fn reply(&self, request: Request, schema: SchemaRef) -> Sender {
        let mut sender = request.reply(schema, &self.ctx, &self.pool).unwrap();
        sender.set_timeout(Some(TIMEOUT));
        sender
    }

    /// Opens a channel within this process.
    pub fn pair(&self, answer: impl FnOnce(Request) -> Sender) -> (Sender, Receiver) {
        thread::scope(|scope| {
            let receiver = scope.spawn(|| Receiver::builder().timeout(TIMEOUT).connect(&self.path).unwrap());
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
    pub fn overwrite_free_memory(&self) {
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

    /// Waits until nothing is live, and no chunk is still held for a receiver.
    #[track_caller]
    pub fn await_empty(&self) {
        self.await_live(0);
        self.pool.trim().unwrap();
        eventually("the pool holds nothing", || self.pool.report().reserved_bytes == 0);
    }
}

/// A table server, with a client and the producer whose pool it serves from.
pub struct TestServer {
    pub server: Server,
    pub producer: Producer,
    pub client: Client,
}

impl TestServer {
    pub fn new(device: &Device, limit: usize, builder: ServerBuilder) -> Self {
        let producer = Producer::with_limit(device, limit);
        let server = builder
            .bind(producer.path.with_file_name("a server's.sock"), &producer.ctx, &producer.pool)
            .unwrap();
        Self { client: client_of(&server), server, producer }
    }

    /// A server with a pool of 16 MiB, which allows changes.
    pub fn writable(device: &Device) -> Self {
        Self::new(device, 16 * MIB, Server::builder().allow_changes())
    }

    /// Puts a table that has one batch for each of `bytes`.
    pub fn put(&self, name: &str, bytes: std::ops::Range<u8>) -> Ticket {
        self.server.put(name, schema(), bytes.map(|byte| self.producer.batch(byte, KIB))).unwrap()
    }
}

pub fn client_of(server: &Server) -> Client {
    Client::with_options(server.path(), Receiver::builder().timeout(TIMEOUT))
}

/// Lowers both the soft and the hard value of one of this process's limits.
pub fn set_limit(limit: rustix::process::Resource, max: usize) {
    let max = Some(max as u64);
    rustix::process::setrlimit(limit, rustix::process::Rlimit { current: max, maximum: max }).unwrap();
}

/// A random batch with one nullable column of each type.
pub fn random_batch(types: Vec<DataType>, seed: u64, rows: usize) -> arrow_array::RecordBatch {
    let field = |(index, data_type)| Field::new(format!("c{index}"), data_type, true);
    let fields: Vec<_> = types.into_iter().enumerate().map(field).collect();
    Generator::new(seed).batch(&Arc::new(Schema::new(fields)), rows)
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

/// Searches the memory after the first batch of a new pool for [`SECRET`], as any receiver of that batch could.
pub fn shows_secret(first: &DeviceRecordBatch) -> bool {
    let device = first.device().unwrap();
    let address = first.columns()[0].buffers()[0].address();
    // SAFETY: the batch starts a chunk, which has at least 2 MiB, and which stays mapped while the batch is held.
    let chunk = unsafe { Buffer::from_foreign(device, MemoryKind::Device, address, MIB, None, ()) };
    let bytes = chunk.to_host(&ExecContext::new(device).unwrap()).unwrap();
    bytes.iter().any(|byte| (SECRET..SECRET + COLUMNS as u8).contains(byte))
}

pub fn connect(other: &mut Control) -> Receiver {
    Receiver::builder().timeout(TIMEOUT).connect(other.hear()).unwrap()
}

#[track_caller]
pub fn next(receiver: &mut Receiver) -> DeviceRecordBatch {
    receiver.recv().unwrap().unwrap()
}

/// Counts this process's descriptors, its threads, and its mappings of host chunks and rings.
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

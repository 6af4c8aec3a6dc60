//! [`SpillStore`]: holding more batches than fit on the device.
//!
//! The store takes each batch apart into [flat] columns, and the [ledger] records where each batch is. The [mover]
//! copies a batch, as an [image], to [host] memory or to the [mod@file], and back.

mod file;
mod flat;
mod host;
mod image;
mod ledger;
mod mover;
mod report;
mod spillable;

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use cuarrow_memory::{Device, Pool, Result, check_not_forked, check_same_device};

use self::file::SpillFile;
use self::mover::Mover;
pub use self::report::{SpillReport, Tier};
pub use self::spillable::Spillable;
use crate::batch::DeviceRecordBatch;

/// Holds batches that may leave the device when their pool is full. The least recently used batches leave first. They
/// go to pinned host memory, and from there to a file.
///
/// Any allocation or reservation that finds the pool full makes the store spill. A batch stays where it is while you or
/// another process hold it, since spilling it would free nothing. Clones are the same store, and any number of threads
/// may use it.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::{DeviceRecordBatch, SpillStore, Tier};
/// use cuarrow_memory::{BufferMut, Device, ExecContext, Pool};
///
/// let device = Device::detect();
/// let (ctx, pool) = (ExecContext::new(&device)?, Pool::builder(&device).limit(4 << 20).build()?);
/// let store = SpillStore::builder(&pool).host_limit(1 << 30).folder(std::env::temp_dir()).build()?;
///
/// let batch = record_batch!(("id", Int32, [1, 2, 3]))?;
/// let stored = store.put(DeviceRecordBatch::from_host(&batch, &ctx, &pool)?)?;
/// drop(BufferMut::zeroed(4 << 20, &ctx, &pool)?); // needs the whole pool
/// assert_eq!(stored.tier()?, Tier::Host);
/// assert_eq!(stored.get(&ctx, &pool)?.to_host(&ctx)?, batch);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct SpillStore(Arc<Mover>);

/// The options of a [`SpillStore`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SpillStoreBuilder {
    pool: Pool,
    host_limit: Option<usize>,
    folder: Option<PathBuf>,
}

impl SpillStoreBuilder {
    /// The most pinned host memory that batches may take. The default is a quarter of the host's memory. With 0,
    /// batches go straight to the file.
    ///
    /// The memory is pinned as it is needed, and is then kept for reuse until [`SpillStore::trim`].
    pub fn host_limit(mut self, bytes: usize) -> Self {
        self.host_limit = Some(bytes);
        self
    }

    /// The folder in which to make the file for batches that do not fit in host memory. By default, the store has no
    /// file.
    ///
    /// The file has no name, and no other user can read it. It disappears when the store is dropped or the process
    /// ends.
    pub fn folder(mut self, path: impl Into<PathBuf>) -> Self {
        self.folder = Some(path.into());
        self
    }

    /// Makes the store. Fails if no file can be made in the folder.
    pub fn build(self) -> Result<SpillStore> {
        let file = self.folder.as_deref().map(SpillFile::create).transpose()?;
        let host_limit = self.host_limit.unwrap_or_else(|| Device::host().total_memory() / 4);
        let mover = Arc::new(Mover::new(self.pool, host_limit, file));
        mover.pool.when_full(Arc::downgrade(&mover) as Weak<_>);
        Ok(SpillStore(mover))
    }
}

impl SpillStore {
    /// Starts a store that makes room in `pool`.
    pub fn builder(pool: &Pool) -> SpillStoreBuilder {
        SpillStoreBuilder { pool: pool.clone(), host_limit: None, folder: None }
    }

    /// Takes a batch, without copying it or waiting for it. The store can spill the batch once you have dropped your
    /// other clones and slices of it.
    ///
    /// Most of the batch must lie in the pool's memory, directly or through an adaptor or a reservation, since spilling
    /// it would otherwise make no room there. Copy any other batch to the pool first, with
    /// [`ensure_on`](DeviceRecordBatch::ensure_on).
    pub fn put(&self, batch: DeviceRecordBatch) -> Result<Spillable> {
        check_not_forked(self.0.generation)?;
        if let Some(device) = batch.device() {
            check_same_device("store", self.0.pool.device(), "batch", device)?;
        }
        Spillable::new(&self.0, &batch)
    }

    /// Spills now, until `bytes` of the device's memory are freed or every remaining batch is held. Returns the bytes
    /// freed.
    ///
    /// Fails if it freed too little because a batch had nowhere to go. That batch stays where it was.
    pub fn spill(&self, bytes: usize) -> Result<usize> {
        check_not_forked(self.0.generation)?;
        let (freed, outcome) = self.0.spill(bytes);
        outcome.map(|()| freed)
    }

    /// Gives back the host memory that is kept for reuse, and returns its size.
    pub fn trim(&self) -> Result<usize> {
        check_not_forked(self.0.generation)?;
        self.0.host.trim()
    }

    /// How many batches and bytes are in each [`Tier`].
    pub fn report(&self) -> Result<SpillReport> {
        check_not_forked(self.0.generation)?;
        let report = self.0.ledger.lock().report();
        let file_reserved_bytes = self.0.file.as_ref().map_or(0, |file| file.held_bytes());
        Ok(SpillReport { host_reserved_bytes: self.0.host.held_bytes(), file_reserved_bytes, ..report })
    }

    /// The pool in which the store makes room.
    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    /// The most host memory that the store may hold, in bytes.
    pub fn host_limit(&self) -> usize {
        self.0.host.limit
    }
}

impl Drop for SpillStore {
    fn drop(&mut self) {
        // A forked child shares the parent's file, and must free no part of it.
        if !self.0.generation.is_current() {
            mem::forget(self.0.clone());
        }
    }
}

impl fmt::Debug for SpillStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SpillStore({:?})", self.0.pool)
    }
}

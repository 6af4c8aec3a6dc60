//! Loads a table's batches, and stores them on the device or in a spill store.

use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::parts::{Keep, Relocation, with_schema};
use cuarrow_column::{DeviceRecordBatch, HoldsBuffers, SpillStore, Spillable, Tier};
use cuarrow_memory::share::{Lease, check_sharing, clear_when_freed};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result, Stream, check_same_device};

use super::readers::{Extents, bytes_in};
use crate::protocol::{MAX_TEXT_LEN, Outgoing, schema};
use crate::serving::Backpressure;

pub(super) struct Storage {
    pub(super) ctx: ExecContext,
    pub(super) out: Resource,
    pub(super) spilling: Option<Spilling>,
}

pub(super) struct Spilling {
    pub(super) backpressure: Arc<Backpressure>,
    /// Spilled batches are brought back on the server's own CUDA stream, so that no read waits for the application's
    /// work.
    ctx: ExecContext,
}

/// A table that has been loaded, but has no ticket yet.
pub(super) struct LoadedTable {
    pub(super) name: String,
    pub(super) schema: SchemaRef,
    pub(super) encoded_schema: Bytes,
    pub(super) batches: Vec<StoredBatch>,
    pub(super) bytes: usize,
    /// The CUDA streams on which the table's memory will be zeroed when it is freed.
    pub(super) streams: Vec<Stream>,
}

/// One batch of a table.
pub(super) enum StoredBatch {
    OnDevice(DeviceRecordBatch),
    /// Also holds the context and the resource with which the batch is brought back to the device.
    Spillable(Spillable, Arc<(ExecContext, Resource)>),
}

/// Some of a table's columns.
pub(super) struct Projection {
    pub(super) positions: Vec<usize>,
    /// The schema of only those columns.
    pub(super) schema: SchemaRef,
}

impl StoredBatch {
    pub(super) fn num_rows(&self) -> usize {
        match self {
            Self::OnDevice(batch) => batch.num_rows(),
            Self::Spillable(batch, _) => batch.num_rows(),
        }
    }

    pub(super) fn tier(&self) -> Tier {
        match self {
            Self::OnDevice(_) => Tier::Device,
            // This fails only in a forked child, which the server has already refused.
            Self::Spillable(batch, _) => batch.tier().unwrap_or(Tier::Device),
        }
    }

    /// Returns the batch on the device, with all its columns or only those of `projection`.
    pub(super) fn get(&self, projection: Option<&Projection>) -> Result<DeviceRecordBatch> {
        match (self, projection) {
            (Self::OnDevice(batch), None) => Ok(batch.clone()),
            (Self::OnDevice(batch), Some(Projection { positions, schema })) => {
                let columns = positions.iter().map(|&position| batch.columns()[position].clone()).collect();
                DeviceRecordBatch::from_parts(schema.clone(), columns, batch.num_rows())
            }
            (Self::Spillable(batch, destination), _) => {
                let (ctx, out) = &**destination;
                let batch = match projection {
                    None => batch.get(ctx, out)?,
                    Some(Projection { positions, .. }) => batch.get_columns(positions, ctx, out)?,
                };
                batch.for_each_buffer(&mut |buffer| _ = clear_when_freed(buffer));
                Ok(batch)
            }
        }
    }
}

impl Storage {
    /// `spill` is the store, and how long a read may wait for memory.
    pub(super) fn new(
        spill: Option<(SpillStore, Duration)>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        check_same_device("context", ctx.device(), "resource", out.device())?;
        let spilling = |(store, timeout): (SpillStore, _)| {
            check_same_device("context", ctx.device(), "spill store", store.pool().device())?;
            let ctx = ExecContext::builder(ctx.device()).temp(ctx.temp()).staging(ctx.staging()).build()?;
            Result::Ok(Spilling { backpressure: Backpressure::new(store, timeout), ctx })
        };
        Ok(Self { ctx: ctx.clone(), out: out.clone(), spilling: spill.map(spilling).transpose()? })
    }

    pub(super) fn store(&self) -> Option<&SpillStore> {
        self.spilling.as_ref().map(|spilling| &spilling.backpressure.store)
    }

    /// Loads a table one batch at a time, so that earlier batches can be spilled to make room for later ones.
    pub(super) fn load(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<DeviceRecordBatch>>,
    ) -> Result<LoadedTable> {
        if !(1..=MAX_TEXT_LEN).contains(&name.len()) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("a name has 1 to 4,096 bytes, not {}", name.len()),
            ));
        }
        let encoded_schema = schema::encode(&schema)?;
        check_sharing(self.ctx.device())?;
        let mut copies = Relocation::new(Keep::Shareable, &self.ctx, &self.out)
            .clear_on_free()
            .keep_only_in(self.store().map(SpillStore::pool));
        let mut stored = Vec::new();
        let mut size = TableSize::default();
        let mut streams = Vec::from_iter(self.spilling.iter().map(|spilling| spilling.ctx.stream().clone()));
        let spilling = self.spilling.as_ref().map(|Spilling { backpressure, ctx }| {
            (&backpressure.store, Arc::new((ctx.clone(), backpressure.store.pool().clone().into())))
        });
        for (index, batch) in batches.enumerate() {
            let batch = batch?;
            let copied_before = copies.bytes_copied();
            let batch = self.check(batch, &schema).and_then(|batch| copies.batch(&batch));
            let batch = batch.map_err(|error| error.context(format!("batch {index}")))?;
            if copies.bytes_copied() > copied_before && Outgoing::of(&batch).is_none() {
                let message =
                    format!("neither the table nor {:?} has shareable memory: serve from a Pool", self.out);
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            prepare_for_readers(&batch, &mut streams)?;
            size.add(&batch, spilling.is_some());
            stored.push(match &spilling {
                None => StoredBatch::OnDevice(batch),
                Some((store, destination)) => StoredBatch::Spillable(store.put(batch)?, destination.clone()),
            });
        }
        if copies.bytes_copied() > 0 {
            // The copies must finish now, because the originals may belong to a client that is about to be told it can
            // exit.
            self.ctx.synchronize()?;
        }
        Ok(LoadedTable {
            name: name.into(),
            schema,
            encoded_schema,
            batches: stored,
            bytes: size.total(),
            streams,
        })
    }

    fn check(&self, batch: DeviceRecordBatch, schema: &SchemaRef) -> Result<DeviceRecordBatch> {
        if let Some(device) = batch.device().filter(|&device| device != self.ctx.device()) {
            return Err(Error::new(
                ErrorKind::DeviceMismatch,
                format!("it is on {device}, and the server on {}", self.ctx.device()),
            ));
        }
        with_schema(&batch, schema)
    }
}

/// Marks the batch's memory to be zeroed when it is freed, and adds the CUDA streams that will do so to `streams`.
fn prepare_for_readers(batch: &DeviceRecordBatch, streams: &mut Vec<Stream>) -> Result<()> {
    let mut recorded = Ok(());
    batch.for_each_buffer(&mut |buffer| {
        // A reader can see the whole of a chunk, so it could otherwise read what a removed table left there.
        let stream = clear_when_freed(buffer).filter(|&stream| !streams.contains(stream));
        streams.extend(stream.cloned());
        // Record the write's event now: when a reader comes, the writer's stream may be under capture.
        if recorded.is_ok() {
            recorded = Lease::new(buffer).record_write_event();
        }
    });
    recorded
}

/// Adds up the sizes of a table's buffers, counting each once.
#[derive(Default)]
struct TableSize {
    /// The bytes of the buffers that are no longer in `buffers`.
    earlier_bytes: usize,
    buffers: Extents,
    /// The last batch, if it could be spilled. Holding it keeps the addresses in `buffers` from being reused.
    _last: Option<DeviceRecordBatch>,
}

impl TableSize {
    /// If batches can be spilled, their addresses can be reused. A batch is then compared only with the previous batch.
    fn add(&mut self, batch: &DeviceRecordBatch, may_spill: bool) {
        add_extents(batch, &mut self.buffers);
        if may_spill {
            let total = self.total();
            self.buffers.clear();
            add_extents(batch, &mut self.buffers);
            self.earlier_bytes = total - bytes_in(&self.buffers);
            self._last = Some(batch.clone());
        }
    }

    fn total(&self) -> usize {
        self.earlier_bytes + bytes_in(&self.buffers)
    }
}

pub(super) fn add_extents(batch: &DeviceRecordBatch, extents: &mut Extents) {
    batch.for_each_buffer(&mut |buffer| _ = extents.insert((buffer.address(), buffer.len())));
}

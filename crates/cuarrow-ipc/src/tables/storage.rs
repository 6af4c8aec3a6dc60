//! Taking a table's batches in, and keeping them: on the device, or in a spill store.

use std::sync::Arc;
use std::time::Duration;

use arrow_schema::SchemaRef;
use bytes::Bytes;
use cuarrow_column::parts::{Keep, Relocation, with_schema};
use cuarrow_column::{DeviceRecordBatch, HoldsBuffers, SpillStore, Spillable, Tier};
use cuarrow_memory::share::{Lease, check_sharing, clear_when_freed};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result, Stream, check_same_device};

use super::readers::{Extents, bytes_in};
use crate::protocol::{LONGEST_TEXT, Outgoing, schema};
use crate::serving::Pressure;

pub(super) struct Storage {
    pub(super) ctx: ExecContext,
    pub(super) out: Resource,
    pub(super) spilling: Option<Spilling>,
}

pub(super) struct Spilling {
    pub(super) pressure: Arc<Pressure>,
    /// Batches come back on a stream of the server's own, so that no read waits for the application's work.
    ctx: ExecContext,
}

/// A table that has been taken in.
pub(super) struct Contents {
    pub(super) name: String,
    pub(super) schema: SchemaRef,
    pub(super) encoded_schema: Bytes,
    pub(super) batches: Vec<Kept>,
    pub(super) bytes: usize,
    /// The streams on which its memory will be cleared.
    pub(super) streams: Vec<Stream>,
}

/// One batch of a table.
pub(super) enum Kept {
    OnDevice(DeviceRecordBatch),
    /// With the context and the resource on which it comes back.
    Spillable(Spillable, Arc<(ExecContext, Resource)>),
}

impl Kept {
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

    /// The batch on the device: all of it, or the columns at these positions, which have this schema.
    pub(super) fn get(&self, projection: Option<&(Vec<usize>, SchemaRef)>) -> Result<DeviceRecordBatch> {
        match (self, projection) {
            (Self::OnDevice(batch), None) => Ok(batch.clone()),
            (Self::OnDevice(batch), Some((positions, schema))) => {
                let columns = positions.iter().map(|&position| batch.columns()[position].clone()).collect();
                DeviceRecordBatch::from_parts(schema.clone(), columns, batch.num_rows())
            }
            (Self::Spillable(batch, place), _) => {
                let (ctx, out) = &**place;
                let batch = match projection {
                    None => batch.get(ctx, out)?,
                    Some((positions, _)) => batch.get_columns(positions, ctx, out)?,
                };
                batch.for_each_buffer(&mut |buffer| _ = clear_when_freed(buffer));
                Ok(batch)
            }
        }
    }
}

impl Storage {
    /// With a store comes how long a read may wait for room.
    pub(super) fn new(
        spill: Option<(SpillStore, Duration)>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        check_same_device("context", ctx.device(), "resource", out.device())?;
        let spilling = |(store, timeout): (SpillStore, _)| {
            check_same_device("context", ctx.device(), "spill store", store.pool().device())?;
            let ctx = ExecContext::builder(ctx.device()).temp(ctx.temp()).staging(ctx.staging()).build()?;
            Result::Ok(Spilling { pressure: Pressure::new(store, timeout), ctx })
        };
        Ok(Self { ctx: ctx.clone(), out: out.clone(), spilling: spill.map(spilling).transpose()? })
    }

    pub(super) fn store(&self) -> Option<&SpillStore> {
        self.spilling.as_ref().map(|spilling| &spilling.pressure.store)
    }

    /// Takes the batches one at a time, so that earlier ones can be spilled to make room for later ones.
    pub(super) fn take(
        &self,
        name: &str,
        schema: SchemaRef,
        batches: impl Iterator<Item = Result<DeviceRecordBatch>>,
    ) -> Result<Contents> {
        if !(1..=LONGEST_TEXT).contains(&name.len()) {
            return Err(Error::new(
                ErrorKind::InvalidArgument,
                format!("a name has 1 to 4,096 bytes, not {}", name.len()),
            ));
        }
        let encoded_schema = schema::encode(&schema)?;
        check_sharing(self.ctx.device())?;
        let mut copies = Relocation::new(Keep::Shareable, &self.ctx, &self.out)
            .clearing()
            .keeping_only_in(self.store().map(SpillStore::pool));
        let (mut kept, mut size) = (Vec::new(), TableSize::default());
        let mut streams = Vec::from_iter(self.spilling.iter().map(|spilling| spilling.ctx.stream().clone()));
        let spilling = self.spilling.as_ref().map(|Spilling { pressure, ctx }| {
            (&pressure.store, Arc::new((ctx.clone(), pressure.store.pool().clone().into())))
        });
        for (index, batch) in batches.enumerate() {
            let (batch, copied_before) = (batch?, copies.bytes_copied());
            let batch = self.check(batch, &schema).and_then(|batch| copies.batch(&batch));
            let batch = batch.map_err(|error| error.context(format!("batch {index}")))?;
            if copies.bytes_copied() > copied_before && Outgoing::of(&batch).is_none() {
                let message =
                    format!("neither the table nor {:?} has shareable memory: serve from a Pool", self.out);
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            prepare_for_readers(&batch, &mut streams)?;
            size.add(&batch, spilling.is_some());
            kept.push(match &spilling {
                None => Kept::OnDevice(batch),
                Some((store, place)) => Kept::Spillable(store.put(batch)?, place.clone()),
            });
        }
        if copies.bytes_copied() > 0 {
            // The originals may be a client's, which is about to be told that it can exit.
            self.ctx.synchronize()?;
        }
        Ok(Contents {
            name: name.into(),
            schema,
            encoded_schema,
            batches: kept,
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

/// Adds to `streams` those on which the batch's memory will be cleared.
fn prepare_for_readers(batch: &DeviceRecordBatch, streams: &mut Vec<Stream>) -> Result<()> {
    let mut recorded = Ok(());
    batch.for_each_buffer(&mut |buffer| {
        // A reader can see all of a chunk, and so would find what a table had left in it.
        let stream = clear_when_freed(buffer).filter(|&stream| !streams.contains(stream));
        streams.extend(stream.cloned());
        // Record the write's event now: when a reader comes, the writer's stream may be under capture.
        if recorded.is_ok() {
            recorded = Lease::new(buffer).pin_write();
        }
    });
    recorded
}

/// The size of a table's buffers, each counted once.
#[derive(Default)]
struct TableSize {
    earlier_bytes: usize,
    buffers: Extents,
    /// Keeps those buffers, if they could otherwise be spilled and their addresses reused.
    _last: Option<DeviceRecordBatch>,
}

impl TableSize {
    /// A batch that `may_move` is compared only with the one before it.
    fn add(&mut self, batch: &DeviceRecordBatch, may_move: bool) {
        add_extents(batch, &mut self.buffers);
        if may_move {
            let total = self.total();
            self.buffers.clear();
            add_extents(batch, &mut self.buffers);
            (self.earlier_bytes, self._last) = (total - bytes_in(&self.buffers), Some(batch.clone()));
        }
    }

    fn total(&self) -> usize {
        self.earlier_bytes + bytes_in(&self.buffers)
    }
}

pub(super) fn add_extents(batch: &DeviceRecordBatch, extents: &mut Extents) {
    batch.for_each_buffer(&mut |buffer| _ = extents.insert((buffer.address(), buffer.len())));
}

//! Batches that wait in this process until another process takes them. A small [`Offer`] travels in their place, for
//! example through a queue.

use std::borrow::Cow;
use std::collections::HashMap;
use std::iter;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arrow_schema::{Fields, Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_base::{Mutex, PerProcess};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::{check_encodable, with_column_order};
use cuarrow_memory::share::check_sharing;
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, Resource, Result};

use crate::copying::{Copying, can_send_in_place, describe_in_place};
use crate::listener::Listener;
use crate::protocol::schema;
use crate::receiver::Receiver;
use crate::serving::{Delivery, Reply, ServerThreads, Service, StreamRequest, random_id};

/// Identifies a waiting batch. The first process of this user to [take](Self::take) the offer gets the batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// A random id for the process that made the offer. The name of the process's socket is derived from it.
    pub process: u64,
    /// The offer's number within that process.
    pub id: u64,
    /// The UUID of the batch's device.
    pub device: [u8; 16],
}

struct Waiting {
    /// These batches have the same length, and are in shareable memory. Their columns are taken together, as one batch.
    parts: Vec<DeviceRecordBatch>,
    device: Device,
}

impl Waiting {
    fn into_batch(mut self) -> Result<DeviceRecordBatch> {
        if self.parts.len() == 1 {
            return Ok(self.parts.swap_remove(0));
        }
        let fields: Fields =
            self.parts.iter().flat_map(|part| part.schema_ref().fields().iter().cloned()).collect();
        let columns = self.parts.iter().flat_map(DeviceRecordBatch::columns).cloned().collect();
        DeviceRecordBatch::from_parts(Schema::new(fields).into(), columns, self.parts[0].num_rows())
    }
}

struct WaitingBatches {
    process: u64,
    next_id: AtomicU64,
    waiting: Mutex<HashMap<u64, Waiting>>,
    /// The schema that was sent last, and its encoding. A producer usually sends many batches of one schema.
    last_schema: Mutex<Option<(SchemaRef, Bytes)>>,
}

#[derive(Default)]
struct Outbox {
    /// Set by the first offer, and kept for as long as the process lives.
    started: OnceLock<(Arc<WaitingBatches>, ServerThreads)>,
    starting: Mutex<()>,
}

static OUTBOX: PerProcess<Outbox> = PerProcess::new();

fn socket_of(process: u64) -> String {
    format!("\0cuarrow-offers-{process:016x}")
}

fn start() -> Result<&'static (Arc<WaitingBatches>, ServerThreads)> {
    let outbox = OUTBOX.get();
    let _alone = outbox.starting.lock();
    if let Some(started) = outbox.started.get() {
        return Ok(started);
    }
    let process = random_id();
    let batches = Arc::new(WaitingBatches {
        process,
        next_id: AtomicU64::new(0),
        waiting: Mutex::default(),
        last_schema: Mutex::default(),
    });
    let serving = ServerThreads::start(Listener::bind(socket_of(process))?, batches.clone())?;
    Ok(outbox.started.get_or_init(|| (batches, serving)))
}

impl Offer {
    /// Keeps a batch until it is taken or withdrawn. Buffers that are not on a pool are copied first, with the context
    /// and resource that `place_on` returns for their device.
    pub fn new(
        batch: &DeviceRecordBatch,
        place_on: impl FnOnce(&Device) -> Result<(ExecContext, Resource)>,
    ) -> Result<Self> {
        let (batch, device) = shareable(batch, place_on)?;
        let (batches, serving) = start()?;
        serving.expect_request();
        let offer = Self {
            process: batches.process,
            id: batches.next_id.fetch_add(1, Ordering::Relaxed),
            device: device.uuid(),
        };
        batches.waiting.lock().insert(offer.id, Waiting { parts: vec![batch], device });
        Ok(offer)
    }

    /// Whether offering a batch would copy some of it. An offer that copies nothing never waits.
    pub fn would_copy(batch: &DeviceRecordBatch) -> bool {
        !can_send_in_place(batch)
    }

    /// Adds columns to the waiting batch, so that one request takes them all. Returns false if the batch is no longer
    /// waiting, or if the columns have a different length or device.
    pub fn add_columns(
        &self,
        columns: &DeviceRecordBatch,
        place_on: impl FnOnce(&Device) -> Result<(ExecContext, Resource)>,
    ) -> Result<bool> {
        let Some(batches) = self.own_batches() else { return Ok(false) };
        let (columns, device) = shareable(columns, place_on)?;
        let fits = |waiting: &&mut Waiting| {
            waiting.device == device && waiting.parts[0].num_rows() == columns.num_rows()
        };
        let mut all = batches.waiting.lock();
        Ok(all.get_mut(&self.id).filter(fits).map(|waiting| waiting.parts.push(columns.clone())).is_some())
    }

    /// Maps the batch. A process that cannot see the batch's GPU gets a copy, made with the context and resource that
    /// `own_place` returns.
    pub fn take(
        &self,
        own_place: impl FnOnce() -> Result<(ExecContext, Resource)>,
    ) -> Result<DeviceRecordBatch> {
        if let Some(batches) = self.own_batches() {
            return batches.remove(self.id).and_then(Waiting::into_batch);
        }
        let is_to_host =
            Device::from_uuid(self.device).is_err_and(|error| error.kind() == ErrorKind::DeviceMismatch);
        let request = [&self.id.to_le_bytes()[..], &[is_to_host.into()]].concat();
        let receive = || {
            let mut receiver =
                Receiver::builder().request(request).open_shared(Path::new(&socket_of(self.process)))?;
            if is_to_host {
                receiver = own_place().and_then(|(ctx, out)| receiver.copying_to(&ctx, &out))?;
            }
            receiver.recv()?.ok_or_else(taken)
        };
        receive().map_err(|error| {
            if error.kind() != ErrorKind::Disconnected && error.os_error() != Some(libc::ECONNREFUSED) {
                return error;
            }
            let message =
                "the process that sent this batch has exited or was killed before the batch was taken";
            Error::new(ErrorKind::Disconnected, message)
        })
    }

    /// Whether this process made the offer, and still has the batch.
    pub fn is_waiting(&self) -> bool {
        self.own_batches().is_some_and(|batches| batches.waiting.lock().contains_key(&self.id))
    }

    /// Drops the batch, and returns whether it [was waiting](Self::is_waiting).
    pub fn withdraw(&self) -> bool {
        self.own_batches().is_some_and(|batches| batches.remove(self.id).is_ok())
    }

    /// Whether any batch has been requested but not yet sent. This process must not exit while that is true.
    pub fn are_any_being_sent() -> bool {
        OUTBOX.get().started.get().is_some_and(|(_, serving)| serving.has_unfinished_streams())
    }

    fn own_batches(&self) -> Option<&'static WaitingBatches> {
        OUTBOX
            .get()
            .started
            .get()
            .map(|(batches, _)| &**batches)
            .filter(|batches| batches.process == self.process)
    }
}

/// Returns the batch, or a copy of it, that can be sent at any time. Also returns its device.
fn shareable(
    batch: &DeviceRecordBatch,
    place_on: impl FnOnce(&Device) -> Result<(ExecContext, Resource)>,
) -> Result<(DeviceRecordBatch, Device)> {
    let device = batch.device().cloned().unwrap_or_else(Device::host);
    check_sharing(&device)?;
    check_encodable(batch.schema_ref())?;
    let (batch, mut outgoing) = match describe_in_place(batch) {
        Some(outgoing) => (batch.clone(), outgoing),
        None => {
            let mut copying = place_on(&device).map(|(ctx, out)| Copying::Unshareable(ctx, out))?;
            let (copy, _) = copying.copy(batch)?;
            copying.describe(&copy).map(|outgoing| (copy, outgoing))?
        }
    };
    // Record the batch's writes now. An event recorded later would also wait for all the work queued in between.
    outgoing.prepare(&[]).map(|()| (batch, device))
}

fn taken() -> Error {
    Error::new(
        ErrorKind::NotFound,
        "this batch has been taken already, or its sender has given up waiting for that",
    )
}

impl WaitingBatches {
    fn remove(&self, id: u64) -> Result<Waiting> {
        self.waiting.lock().remove(&id).ok_or_else(taken)
    }

    fn encoded_schema(&self, batch: &DeviceRecordBatch) -> Result<Bytes> {
        // `==` on schemas ignores whether a dictionary is ordered, and `with_column_order` does not.
        let is_same = |(schema, _): &&(SchemaRef, Bytes)| {
            batch.schema_ref() == schema && matches!(with_column_order(batch, schema), Ok(Cow::Borrowed(_)))
        };
        if let Some((_, encoded)) = self.last_schema.lock().as_ref().filter(is_same) {
            return Ok(encoded.clone());
        }
        let encoded = schema::encode(batch.schema_ref())?;
        *self.last_schema.lock() = Some((batch.schema(), encoded.clone()));
        Ok(encoded)
    }
}

impl Service for WaitingBatches {
    fn open(self: Arc<Self>, request: StreamRequest<'_>) -> Result<Reply> {
        let Some((id, &[is_to_host])) = request.body.split_first_chunk() else {
            return Err(Error::new(ErrorKind::Rejected, "that is not a request for an offered batch"));
        };
        let waiting = self.remove(u64::from_le_bytes(*id))?;
        let (device, batch) = (waiting.device.clone(), waiting.into_batch()?);
        let delivery = Delivery {
            device,
            copying: Copying::Forbidden,
            to_host_for: (is_to_host != 0).then_some(request.peer.user_id),
            preconditions: Vec::new(),
            memory_wait: None,
        };
        delivery.reply(self.encoded_schema(&batch)?, iter::once(0), move |_| Ok(batch.clone()), ())
    }
}

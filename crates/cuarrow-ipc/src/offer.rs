//! Batches that wait in this process for one other to take them, as when a queue carries a note of where they are.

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
use cuarrow_column::parts::{check_encodable, in_order_of};
use cuarrow_memory::share::check_sharing;
use cuarrow_memory::{Device, Error, ErrorKind, ExecContext, Resource, Result};

use crate::copying::{Copying, can_send_in_place, describe_in_place};
use crate::listener::Listener;
use crate::protocol::schema;
use crate::receiver::Receiver;
use crate::serving::{Asking, Reply, Route, Service, Serving, random_id};

/// Says where a batch waits. The first process of this user to [take](Self::take) it gets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Random for each process that makes offers. It names the process's socket.
    pub process: u64,
    /// Counts that process's offers.
    pub id: u64,
    /// The UUID of the batch's device.
    pub device: [u8; 16],
}

struct Waiting {
    /// These have one length, and lie in shareable memory. Their columns are taken as one batch.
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
    /// Starts with the first offer, and lasts as long as the process.
    started: OnceLock<(Arc<WaitingBatches>, Serving)>,
    starting: Mutex<()>,
}

static OUTBOX: PerProcess<Outbox> = PerProcess::new();

fn socket_of(process: u64) -> String {
    format!("\0cuarrow-offers-{process:016x}")
}

fn start() -> Result<&'static (Arc<WaitingBatches>, Serving)> {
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
    let serving = Serving::start(Listener::bind(socket_of(process))?, batches.clone())?;
    Ok(outbox.started.get_or_init(|| (batches, serving)))
}

impl Offer {
    /// Keeps a batch until it is taken or withdrawn. Buffers that are not on a pool are copied, to where `place_on` says for
    /// their device.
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

    /// Whether offering a batch would copy some of it. If not, that never waits.
    pub fn would_copy(batch: &DeviceRecordBatch) -> bool {
        !can_send_in_place(batch)
    }

    /// Adds columns to the batch that is waiting, so that one request takes them all. False if it has gone, or if they have
    /// another length or device.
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

    /// Maps the batch. A process that cannot see its GPU gets a copy, where `own_place` says.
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

    /// Lets go of the batch, and says whether it [was waiting](Self::is_waiting).
    pub fn withdraw(&self) -> bool {
        self.own_batches().is_some_and(|batches| batches.remove(self.id).is_ok())
    }

    /// Whether a batch has been asked for and not yet sent. While one has, this process must not exit.
    pub fn are_any_leaving() -> bool {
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

/// The batch or a copy of it, ready to be sent at any time, and its device.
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
    // A later wait for the batch's writes would wait for all that has been queued since, too.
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
        // `==` on schemas ignores whether a dictionary is ordered, and `in_order_of` does not.
        let is_same = |(schema, _): &&(SchemaRef, Bytes)| {
            batch.schema_ref() == schema && matches!(in_order_of(batch, schema), Ok(Cow::Borrowed(_)))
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
    fn open(self: Arc<Self>, asking: Asking<'_>) -> Result<Reply> {
        let Some((id, &[is_to_host])) = asking.request.split_first_chunk() else {
            return Err(Error::new(ErrorKind::Rejected, "that is not a request for an offered batch"));
        };
        let waiting = self.remove(u64::from_le_bytes(*id))?;
        let (device, batch) = (waiting.device.clone(), waiting.into_batch()?);
        let route = Route {
            device,
            copying: Copying::Forbidden,
            to_host_for: (is_to_host != 0).then_some(asking.peer.user_id),
            preconditions: Vec::new(),
            patience: None,
        };
        route.reply(self.encoded_schema(&batch)?, iter::once(0), move |_| Ok(batch.clone()), ())
    }
}

//! One stream of a connection, at the receiver.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::share::ReleaseCallback;
use cuarrow_memory::{Buffer, Device, Result};

use super::chunks::Chunks;
use super::leases::Leases;
use crate::protocol::incoming::{MAX_REPEATED, PreparedSchema};
use crate::protocol::message::Description;
use crate::protocol::outgoing::LastDictionaries;
use crate::protocol::readiness::Readiness;
use crate::protocol::violation;

#[derive(Default)]
pub(super) struct ReceivingStream {
    pub(super) accepted: Option<Accepted>,
    /// The batches that the application has not yet taken.
    pub(super) queue: VecDeque<QueuedBatch>,
    /// What the application gets once the queue is empty.
    pub(super) outcome: Option<Result<()>>,
    /// Whether the sender has sent its last message about the stream.
    pub(super) has_ended: bool,
    /// Whether the application has dropped its `Receiver`.
    pub(super) is_dropped: bool,
    /// How many batches the application has taken.
    pub(super) delivered: u64,
    /// The value of `delivered` in the last `Progress` that was queued.
    pub(super) reported: u64,
    /// The value of `delivered` in the last `Progress` that was sent.
    pub(super) last_sent: u64,
    pub(super) readiness: Readiness,
}

/// The state that a stream has once the sender has accepted it.
pub(super) struct Accepted {
    /// `None` if this process cannot use the stream's device.
    pub(super) device: Option<Device>,
    pub(super) prepared: Arc<PreparedSchema>,
    window: usize,
    last_dictionaries: LastDictionaries,
    /// What is left of [`MAX_REPEATED`].
    pub(super) repeat_budget: usize,
}

impl Accepted {
    pub(super) fn new(device: Option<Device>, prepared: Arc<PreparedSchema>, window: usize) -> Self {
        Self {
            device,
            prepared,
            window,
            last_dictionaries: LastDictionaries::default(),
            repeat_budget: MAX_REPEATED,
        }
    }
}

pub(super) struct QueuedBatch {
    batch: DeviceRecordBatch,
    metadata: Bytes,
    /// How many nodes and spans of dictionaries the batch repeats. They return to the budget when the batch is taken.
    repeated: usize,
}

impl ReceivingStream {
    /// Builds a batch and queues it. If the stream is not open, or building fails, the batch's leases end at once.
    pub(super) fn add(
        &mut self,
        description: Description,
        chunks: &mut Chunks,
        leases: &mut Leases,
    ) -> Result<()> {
        let is_open = self.is_open();
        let Some(Accepted { device, prepared, window, last_dictionaries, repeat_budget }) =
            &mut self.accepted
        else {
            return Ok(());
        };
        let leases = leases.start(prepared.schema.fields().len());
        let mut budget_left = *repeat_budget;
        let callback: Arc<dyn ReleaseCallback> = leases.clone();
        let batch = device.as_ref().filter(|_| is_open).map(|device| {
            if self.queue.len() >= *window {
                return Err(violation("it sent more batches than its window"));
            }
            description.build(
                prepared,
                last_dictionaries,
                &mut budget_left,
                #[inline(always)]
                |column, span| {
                    if span.length() == 0 {
                        return Ok(Buffer::empty(device));
                    }
                    let mirror = chunks.mirror(span.region(), device)?;
                    let offset = span.offset() as usize;
                    let len = span.length() as usize;
                    // SAFETY: a sender describes only buffers whose writes have finished, and is trusted not to change
                    // them until the lease ends. The lease ends when the last buffer of its column is released. No
                    // buffer is dropped before its whole column has been counted, unless the batch fails.
                    unsafe { mirror.buffer(offset, len, &callback, column) }
                        .inspect(|_| leases.add_buffer(column))
                },
            )
        });
        leases.end_unused();
        let Some(batch) = batch.transpose()? else { return Ok(()) };
        self.queue.push_back(QueuedBatch {
            batch,
            metadata: description.metadata,
            repeated: *repeat_budget - budget_left,
        });
        *repeat_budget = budget_left;
        self.readiness.update(true);
        Ok(())
    }

    /// Takes the next batch, with its metadata, for the application.
    pub(super) fn deliver(&mut self) -> Option<(DeviceRecordBatch, Bytes)> {
        let QueuedBatch { batch, metadata, repeated } = self.queue.pop_front()?;
        self.accepted.iter_mut().for_each(|accepted| accepted.repeat_budget += repeated);
        self.delivered += 1;
        self.readiness.update(self.is_ready());
        Some((batch, metadata))
    }

    /// Whether the application still expects more from the sender.
    pub(super) fn is_open(&self) -> bool {
        !self.is_dropped && self.outcome.is_none()
    }

    /// Whether the application's next `recv` would return without waiting.
    pub(super) fn is_ready(&self) -> bool {
        !self.queue.is_empty() || !self.is_open()
    }

    /// Whether to report deliveries now. A report is worth a message only when half of the window is unreported.
    pub(super) fn is_report_due(&self) -> bool {
        let half = self.accepted.as_ref().map_or(1, |accepted| accepted.window.div_ceil(2));
        !self.has_ended && self.delivered - self.reported >= half as u64
    }
}

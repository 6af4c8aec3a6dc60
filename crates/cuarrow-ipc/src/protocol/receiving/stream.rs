//! One stream of a connection, at the receiver.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::share::Lender;
use cuarrow_memory::{Buffer, Device, Result};

use super::chunks::Chunks;
use super::leases::Leases;
use crate::protocol::flag::Readiness;
use crate::protocol::incoming::{MOST_REPEATED, Shape};
use crate::protocol::message::Description;
use crate::protocol::outgoing::Described;
use crate::protocol::violation;

#[derive(Default)]
pub(super) struct Inflow {
    pub(super) accepted: Option<Accepted>,
    /// Batches that the application has yet to take.
    pub(super) queue: VecDeque<Arrived>,
    /// What the application gets once the queue is empty.
    pub(super) outcome: Option<Result<()>>,
    /// Whether the sender has sent its last message about the stream.
    pub(super) has_ended: bool,
    /// Whether the application has let go of the stream.
    pub(super) is_dropped: bool,
    pub(super) delivered: u64,
    /// The count in the last report that was queued, and in the last that was sent.
    pub(super) reported: u64,
    pub(super) last_sent: u64,
    pub(super) readiness: Readiness,
}

pub(super) struct Accepted {
    /// `None` if this process cannot use it.
    pub(super) device: Option<Device>,
    pub(super) shape: Arc<Shape>,
    window: usize,
    described: Described,
    /// What is left of [`MOST_REPEATED`].
    pub(super) allowance: usize,
}

impl Accepted {
    pub(super) fn new(device: Option<Device>, shape: Arc<Shape>, window: usize) -> Self {
        Self { device, shape, window, described: Described::default(), allowance: MOST_REPEATED }
    }
}

pub(super) struct Arrived {
    batch: DeviceRecordBatch,
    metadata: Bytes,
    /// How many nodes and spans of dictionaries it repeats.
    repeated: usize,
}

impl Inflow {
    /// Builds a batch and queues it. If the stream is not open, or this fails, its leases end at once.
    pub(super) fn add(
        &mut self,
        description: Description,
        chunks: &mut Chunks,
        leases: &mut Leases,
    ) -> Result<()> {
        let (is_open, Some(Accepted { device, shape, window, described, allowance })) =
            (self.is_open(), &mut self.accepted)
        else {
            return Ok(());
        };
        let (leases, mut left) = (leases.start(shape.schema.fields().len()), *allowance);
        let lender: Arc<dyn Lender> = leases.clone();
        let batch = device.as_ref().filter(|_| is_open).map(|device| {
            if self.queue.len() >= *window {
                return Err(violation("it sent more batches than its window"));
            }
            description.build(
                shape,
                described,
                &mut left,
                #[inline(always)]
                |column, span| {
                    if span.length() == 0 {
                        return Ok(Buffer::empty(device));
                    }
                    let (mirror, offset, len) = (
                        chunks.mirror(span.region(), device)?,
                        span.offset() as usize,
                        span.length() as usize,
                    );
                    // SAFETY: a sender describes only buffers whose writes have finished, and is trusted to leave them
                    // alone until the lease ends, which is when the last of its column's buffers is given back. None is
                    // dropped before its column is whole, unless the batch fails.
                    unsafe { mirror.buffer(offset, len, &lender, column) }.inspect(|_| leases.count(column))
                },
            )
        });
        leases.end_unused();
        let Some(batch) = batch.transpose()? else { return Ok(()) };
        self.queue.push_back(Arrived { batch, metadata: description.metadata, repeated: *allowance - left });
        *allowance = left;
        self.readiness.update(true);
        Ok(())
    }

    /// Takes the next batch, with its metadata, for the application.
    pub(super) fn deliver(&mut self) -> Option<(DeviceRecordBatch, Bytes)> {
        let Arrived { batch, metadata, repeated } = self.queue.pop_front()?;
        self.accepted.iter_mut().for_each(|accepted| accepted.allowance += repeated);
        self.delivered += 1;
        self.readiness.update(self.is_ready());
        Some((batch, metadata))
    }

    /// Whether the application still waits for more from the sender.
    pub(super) fn is_open(&self) -> bool {
        !self.is_dropped && self.outcome.is_none()
    }

    /// Whether the application's next `recv` would return without waiting.
    pub(super) fn is_ready(&self) -> bool {
        !self.queue.is_empty() || !self.is_open()
    }

    /// Deliveries are worth a message only when the sender may be running out of window.
    pub(super) fn is_report_due(&self) -> bool {
        let half = self.accepted.as_ref().map_or(1, |accepted| accepted.window.div_ceil(2));
        !self.has_ended && self.delivered - self.reported >= half as u64
    }
}

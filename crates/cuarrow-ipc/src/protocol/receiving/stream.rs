//! One stream of a connection, at the receiver.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, Result};

use crate::protocol::flag::Readiness;
use crate::protocol::incoming::Shape;
use crate::protocol::outgoing::Described;

#[derive(Default)]
pub(super) struct Inflow {
    pub(super) accepted: Option<Accepted>,
    /// Batches that the application has yet to take.
    pub(super) queue: VecDeque<Arrived>,
    pub(super) described: Described,
    /// What the application gets once the queue is empty.
    pub(super) outcome: Option<Result<()>>,
    /// Whether the sender has sent its last message about the stream.
    pub(super) has_ended: bool,
    /// Whether the application has let go of the stream.
    pub(super) is_dropped: bool,
    pub(super) delivered: u64,
    /// The count that the sender has been told, or is about to be.
    pub(super) reported: u64,
    pub(super) readiness: Readiness,
}

pub(super) struct Accepted {
    /// `None` if this process cannot use it.
    pub(super) device: Option<Device>,
    pub(super) shape: Arc<Shape>,
    pub(super) window: usize,
}

pub(super) struct Arrived {
    pub(super) batch: DeviceRecordBatch,
    pub(super) metadata: Bytes,
    /// How many nodes and spans of dictionaries it repeats.
    pub(super) repeated: usize,
}

impl Inflow {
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

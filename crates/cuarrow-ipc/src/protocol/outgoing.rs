//! Describes a batch as nodes and spans, and leases its buffers for the receiver.

use std::ops::Range;

use arrow_schema::DataType;
use bytes::Bytes;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::share::Lease;
use cuarrow_memory::{Error, ErrorKind, Event, Result};

use super::MAX_SENDER_FRAME_LEN;
use super::leased_buffers::LeasedBuffers;
use super::message::{Description, Node, Span};

/// A batch that is ready to be queued.
pub(crate) struct Outgoing {
    pub(super) description: Description,
    pub(super) buffers: LeasedBuffers,
    /// The events that must complete before the receiver gets any of the batch's chunks.
    pub(super) preconditions: Vec<Event>,
    /// Each outermost dictionary, which is one that is not inside another dictionary.
    dictionaries: Vec<DictionaryRanges>,
}

/// Where the values of a dictionary are in a batch's description.
struct DictionaryRanges {
    nodes: Range<usize>,
    spans: Range<usize>,
}

/// The nodes and spans of a dictionary's values.
#[derive(Default)]
pub(super) struct DictionaryDescription {
    pub(super) nodes: Vec<Node>,
    pub(super) spans: Vec<Span>,
}

/// The latest description of each outermost dictionary of a stream, for `repeats` nodes to refer to.
///
/// It keeps no memory alive. Each batch takes its own leases on its dictionaries.
#[derive(Default)]
pub(super) struct LastDictionaries(Vec<DictionaryDescription>);

impl LastDictionaries {
    pub(super) fn get(&self, index: usize) -> Option<&DictionaryDescription> {
        self.0.get(index)
    }

    pub(super) fn set(&mut self, index: usize, nodes: &[Node], spans: &[Span]) {
        self.0.resize_with(self.0.len().max(index + 1), Default::default);
        self.0[index] = DictionaryDescription { nodes: nodes.into(), spans: spans.into() };
    }
}

impl Outgoing {
    /// Describes a batch and leases its buffers. Returns `None` if a buffer is not in shareable memory.
    pub(crate) fn of(batch: &DeviceRecordBatch) -> Option<Self> {
        let count = batch.num_columns();
        let nodes = Vec::with_capacity(count);
        let spans = Vec::with_capacity(2 * count);
        let description = Description { rows: batch.num_rows(), nodes, spans, metadata: Default::default() };
        let mut outgoing = Self {
            description,
            buffers: LeasedBuffers::for_columns(count),
            preconditions: Vec::new(),
            dictionaries: Vec::new(),
        };
        for column in batch.columns() {
            outgoing.describe(column)?;
            outgoing.buffers.end_column();
        }
        Some(outgoing)
    }

    /// A batch with no columns and no rows, which serves only to carry metadata.
    pub(crate) fn without_columns() -> Self {
        Self {
            description: Description::default(),
            buffers: LeasedBuffers::for_columns(0),
            preconditions: Vec::new(),
            dictionaries: Vec::new(),
        }
    }

    /// Adds the metadata, and checks that the description fits in a frame. Also records an event after the batch's
    /// writes, so that the batch does not wait for work that is queued later.
    pub(crate) fn prepare(&mut self, metadata: &[u8]) -> Result<()> {
        self.description.metadata = Bytes::copy_from_slice(metadata);
        if self.description.encoded_len() > MAX_SENDER_FRAME_LEN {
            return Err(Error::new(ErrorKind::Unsupported, "a batch's description may take up to 256 MiB"));
        }
        self.buffers.iter().try_for_each(Lease::record_write_event)
    }

    /// Replaces each dictionary whose description is the same as in the previous batch with one `repeats` node.
    pub(super) fn abbreviate(&mut self, last: &mut LastDictionaries) {
        if self.dictionaries.is_empty() {
            return;
        }
        let Description { nodes, spans, .. } = &mut self.description;
        // The new description, as far as the end of the last dictionary that was replaced.
        let mut new_nodes = Vec::new();
        let mut new_spans = Vec::new();
        let mut nodes_done = 0;
        let mut spans_done = 0;
        for (index, ranges) in self.dictionaries.drain(..).enumerate() {
            let own_nodes = &nodes[ranges.nodes.clone()];
            let own_spans = &spans[ranges.spans.clone()];
            if last.get(index).is_some_and(|last| last.nodes == own_nodes && last.spans == own_spans) {
                let repeats = Node::new(0, 0, 0, 0, false, true);
                new_nodes.extend(nodes[nodes_done..ranges.nodes.start].iter().chain([&repeats]));
                new_spans.extend(&spans[spans_done..ranges.spans.start]);
                nodes_done = ranges.nodes.end;
                spans_done = ranges.spans.end;
            } else {
                last.set(index, own_nodes, own_spans);
            }
        }
        nodes.splice(..nodes_done, new_nodes);
        spans.splice(..spans_done, new_spans);
    }

    /// Holds back the batch and its chunks until these events have completed.
    pub(crate) fn wait_for(&mut self, events: Vec<Event>) {
        self.preconditions = events;
    }

    pub(super) fn are_preconditions_met(&self) -> Result<bool> {
        self.preconditions.iter().try_fold(true, |all, event| Ok(all && event.is_complete()?))
    }

    /// Whether the device has finished writing every buffer.
    pub(super) fn is_written(&self) -> Result<bool> {
        self.buffers.iter().try_fold(true, |all, lease| Ok(all && lease.is_written()?))
    }

    /// The total size of the buffers.
    pub(crate) fn bytes(&self) -> usize {
        self.description.spans.iter().map(|span| span.length() as usize).sum()
    }

    fn describe(&mut self, array: &DeviceArray) -> Option<()> {
        let Description { nodes, spans, .. } = &mut self.description;
        let first = spans.len();
        for buffer in array.validity().into_iter().chain(array.buffers()) {
            spans.push(if buffer.is_empty() {
                Span::default()
            } else {
                let (region, offset) = Lease::locate(buffer)?;
                self.buffers.push(Lease::new(buffer));
                Span::new(region.id(), offset as u64, buffer.len() as u64)
            });
        }
        let nulls = array.known_null_count().map_or(-1, |nulls| nulls as i64);
        let count = (spans.len() - first) as u32;
        nodes.push(Node::new(
            array.len() as u64,
            array.offset() as u64,
            nulls,
            count,
            array.validity().is_some(),
            false,
        ));
        let first_node = nodes.len();
        let first_span = spans.len();
        let outer = self.dictionaries.len();
        array.children().iter().try_for_each(|child| self.describe(child))?;
        if let DataType::Dictionary(..) = array.data_type() {
            self.dictionaries.truncate(outer);
            self.dictionaries.push(DictionaryRanges {
                nodes: first_node..self.description.nodes.len(),
                spans: first_span..self.description.spans.len(),
            });
        }
        Some(())
    }
}

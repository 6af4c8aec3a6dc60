//! Turning a batch into nodes and spans, and holding its buffers for the receiver.

use std::ops::Range;

use arrow_schema::DataType;
use bytes::Bytes;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::share::Lease;
use cuarrow_memory::{Error, ErrorKind, Event, Result};

use super::LONGEST_SENDER_FRAME;
use super::held::Held;
use super::message::{Description, Node, Span};

/// A batch that is ready to be queued.
pub(crate) struct Outgoing {
    pub(super) description: Description,
    pub(super) held: Held,
    /// What must complete before the receiver gets any of the batch's chunks.
    pub(super) preconditions: Vec<Event>,
    /// The nodes and spans of the values of each dictionary that is not inside another.
    dictionaries: Vec<(Range<usize>, Range<usize>)>,
}

/// How the values of each such dictionary were last described. It is only words: each batch leases them anew.
#[derive(Default)]
pub(super) struct Described(pub(super) Vec<(Vec<Node>, Vec<Span>)>);

impl Described {
    pub(super) fn set(&mut self, index: usize, nodes: &[Node], spans: &[Span]) {
        self.0.resize_with(self.0.len().max(index + 1), Default::default);
        self.0[index] = (nodes.into(), spans.into());
    }
}

impl Outgoing {
    /// `None` if a buffer is not in shareable memory.
    pub(crate) fn of(batch: &DeviceRecordBatch) -> Option<Self> {
        let count = batch.num_columns();
        let (nodes, spans) = (Vec::with_capacity(count), Vec::with_capacity(2 * count));
        let description = Description { rows: batch.num_rows(), nodes, spans, metadata: Default::default() };
        let mut outgoing = Self {
            description,
            held: Held::for_columns(count),
            preconditions: Vec::new(),
            dictionaries: Vec::new(),
        };
        for column in batch.columns() {
            outgoing.describe(column)?;
            outgoing.held.end_column();
        }
        Some(outgoing)
    }

    /// Adds the metadata, and checks the length. Records an event after the batch's writes, so that it does not also wait for
    /// work that is queued later.
    pub(crate) fn prepare(&mut self, metadata: &[u8]) -> Result<()> {
        self.description.metadata = Bytes::copy_from_slice(metadata);
        if self.description.encoded_len() > LONGEST_SENDER_FRAME {
            return Err(Error::new(ErrorKind::Unsupported, "a batch's description may take up to 256 MiB"));
        }
        self.held.buffers().try_for_each(Lease::pin_write)
    }

    /// Puts one node in place of each dictionary that the last batch described in the same words.
    pub(super) fn abbreviate(&mut self, last: &mut Described) {
        if self.dictionaries.is_empty() {
            return;
        }
        let Description { nodes, spans, .. } = &mut self.description;
        let (mut short, mut done) = ((Vec::new(), Vec::new()), (0, 0));
        for (index, (own_nodes, own_spans)) in self.dictionaries.drain(..).enumerate() {
            let own = (&nodes[own_nodes.clone()], &spans[own_spans.clone()]);
            if last.0.get(index).is_some_and(|(nodes, spans)| (&nodes[..], &spans[..]) == own) {
                short.0.extend(
                    nodes[done.0..own_nodes.start].iter().chain([&Node::new(0, 0, 0, 0, false, true)]),
                );
                short.1.extend(&spans[done.1..own_spans.start]);
                done = (own_nodes.end, own_spans.end);
            } else {
                last.set(index, own.0, own.1);
            }
        }
        nodes.splice(..done.0, short.0);
        spans.splice(..done.1, short.1);
    }

    /// Holds back the batch and its chunks until these events have completed.
    pub(crate) fn wait_for(&mut self, events: Vec<Event>) {
        self.preconditions = events;
    }

    pub(super) fn are_preconditions_met(&self) -> Result<bool> {
        self.preconditions.iter().try_fold(true, |all, event| Ok(all && event.is_complete()?))
    }

    pub(super) fn is_written(&self) -> Result<bool> {
        self.held.buffers().try_fold(true, |all, lease| Ok(all && lease.is_written()?))
    }

    /// The size of the buffers.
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
                self.held.push(Lease::new(buffer));
                Span::new(region.id(), offset as u64, buffer.len() as u64)
            });
        }
        let (nulls, count) =
            (array.known_null_count().map_or(-1, |nulls| nulls as i64), (spans.len() - first) as u32);
        nodes.push(Node::new(
            array.len() as u64,
            array.offset() as u64,
            nulls,
            count,
            array.validity().is_some(),
            false,
        ));
        let (first_node, first_span, outer) = (nodes.len(), spans.len(), self.dictionaries.len());
        array.children().iter().try_for_each(|child| self.describe(child))?;
        if let DataType::Dictionary(..) = array.data_type() {
            self.dictionaries.truncate(outer);
            self.dictionaries
                .push((first_node..self.description.nodes.len(), first_span..self.description.spans.len()));
        }
        Some(())
    }
}

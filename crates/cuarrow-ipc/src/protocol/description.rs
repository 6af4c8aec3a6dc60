//! Turning a batch into nodes and spans, and back.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::slice;

use arrow_schema::{DataType, SchemaRef};
use cuarrow_column::__private::{Parts, assemble, child_types, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Lease;
use cuarrow_memory::{Buffer, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::message::{Description, Node, Span};

/// The most nodes and spans that `repeats` may stand for in a receiver's queue, where a few bytes could otherwise take
/// any amount of memory.
pub(super) const MOST_REPEATED: usize = 1 << 23;

/// The buffers of one column, held for the receiver.
pub(super) type ColumnLease = SmallVec<[Lease; 2]>;

/// Leases that have ended. Dropping them may free memory, and so run a user's resource or destructor.
#[derive(Default)]
pub(crate) struct EndedLeases(pub(super) Vec<ColumnLease>);

impl EndedLeases {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for EndedLeases {
    fn drop(&mut self) {
        for lease in self.0.drain(..) {
            // One panic must not take the other leases with it.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(lease)));
        }
    }
}

/// A batch that is ready to be queued.
pub(crate) struct Outgoing {
    pub(super) description: Description,
    pub(super) columns: Vec<ColumnLease>,
    /// The nodes and spans of the values of each dictionary that is not inside another.
    dictionaries: Vec<(Range<usize>, Range<usize>)>,
}

/// How the values of each such dictionary were last described. It is only words: each batch leases them anew.
#[derive(Default)]
pub(super) struct Described(Vec<(Vec<Node>, Vec<Span>)>);

impl Described {
    fn set(&mut self, index: usize, nodes: &[Node], spans: &[Span]) {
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
        let mut outgoing = Self { description, columns: Vec::with_capacity(count), dictionaries: Vec::new() };
        for column in batch.columns() {
            let mut lease = ColumnLease::new();
            outgoing.describe(column, &mut lease)?;
            outgoing.columns.push(lease);
        }
        Some(outgoing)
    }

    pub(crate) fn set_metadata(&mut self, metadata: &[u8]) {
        self.description.metadata = metadata.to_vec().into();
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

    /// Fixes the writes that the batch waits for, while it is the last thing queued on their streams.
    pub(crate) fn pin_writes(&self) -> Result<()> {
        self.columns.iter().flatten().try_for_each(Lease::pin_write)
    }

    pub(crate) fn encoded_len(&self) -> usize {
        self.description.encoded_len()
    }

    /// The size of the buffers.
    pub(crate) fn bytes(&self) -> usize {
        self.description.spans.iter().map(|span| span.length() as usize).sum()
    }

    fn describe(&mut self, array: &DeviceArray, lease: &mut ColumnLease) -> Option<()> {
        let Description { nodes, spans, .. } = &mut self.description;
        let first = spans.len();
        for buffer in array.validity().into_iter().chain(array.buffers()) {
            spans.push(if buffer.is_empty() {
                Span::default()
            } else {
                let (region, offset) = Lease::locate(buffer)?;
                lease.push(Lease::new(buffer));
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
        array.children().iter().try_for_each(|child| self.describe(child, lease))?;
        if let DataType::Dictionary(..) = array.data_type() {
            self.dictionaries.truncate(outer);
            self.dictionaries
                .push((first_node..self.description.nodes.len(), first_span..self.description.spans.len()));
        }
        Some(())
    }
}

impl Description {
    /// Makes the batch that a peer described. `open` takes a column's position and one of its spans.
    ///
    /// The nodes and spans that it repeats are taken out of `allowance`.
    pub(super) fn build(
        &self,
        schema: &SchemaRef,
        last: &mut Described,
        allowance: &mut usize,
        mut open: impl FnMut(usize, &Span) -> Result<Buffer>,
    ) -> Result<DeviceRecordBatch> {
        let mut rest = Rest {
            nodes: self.nodes.iter(),
            spans: &self.spans,
            last: Some((last, allowance)),
            dictionaries: 0,
        };
        let mut columns = Vec::with_capacity(schema.fields().len());
        for (index, field) in schema.fields().iter().enumerate() {
            let column = rest.array(field.data_type(), &mut |span| open(index, span));
            columns.push(column.map_err(|error| in_column(field, error))?);
        }
        if rest.nodes.len() > 0 || !rest.spans.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidData,
                "it has more nodes or spans than its schema needs",
            ));
        }
        assemble(schema.clone(), columns, self.rows)
    }
}

struct Rest<'a> {
    nodes: slice::Iter<'a, Node>,
    spans: &'a [Span],
    /// None inside a dictionary's values.
    last: Option<(&'a mut Described, &'a mut usize)>,
    /// How many outermost dictionaries have gone by.
    dictionaries: usize,
}

impl Rest<'_> {
    fn array(
        &mut self,
        data_type: &DataType,
        open: &mut impl FnMut(&Span) -> Result<Buffer>,
    ) -> Result<DeviceArray> {
        let short = || Error::new(ErrorKind::InvalidData, "it has too few nodes or spans");
        let node = self.nodes.next().filter(|node| !node.repeats()).ok_or_else(short)?;
        let mut spans = self.spans.split_off(..node.span_count() as usize).ok_or_else(short)?.iter();
        let validity = if node.has_validity() { Some(open(spans.next().ok_or_else(short)?)?) } else { None };
        let buffers = spans.map(&mut *open).collect::<Result<_>>()?;
        let children = match data_type {
            DataType::Dictionary(_, values) if self.last.is_some() => vec![self.values(values, open)?],
            _ => child_types(data_type)
                .into_iter()
                .map(|child| self.array(child, open))
                .collect::<Result<_>>()?,
        };
        let (offset, len) = (node.offset() as usize, node.length() as usize);
        let null_count = usize::try_from(node.null_count()).ok();
        Parts { data_type: data_type.clone(), offset, len, null_count, validity, buffers, children }.build()
    }

    /// The values of an outermost dictionary.
    fn values(
        &mut self,
        data_type: &DataType,
        open: &mut impl FnMut(&Span) -> Result<Buffer>,
    ) -> Result<DeviceArray> {
        let (index, nodes, spans) = (self.dictionaries, self.nodes.as_slice(), self.spans);
        self.dictionaries += 1;
        if let Some((last, allowance)) =
            self.last.as_mut().filter(|_| nodes.first().is_some_and(Node::repeats))
        {
            self.nodes.next();
            let unknown =
                || Error::new(ErrorKind::InvalidData, "it repeats a dictionary that it never described");
            let (nodes, spans) = last.0.get(index).ok_or_else(unknown)?;
            **allowance = allowance.checked_sub(nodes.len() + spans.len()).ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidData,
                    "the waiting batches repeat over 2^23 nodes and spans of dictionaries",
                )
            })?;
            return Rest { nodes: nodes.iter(), spans, last: None, dictionaries: 0 }.array(data_type, open);
        }
        let mut inside = Rest { nodes: nodes.iter(), spans, last: None, dictionaries: 0 };
        let values = inside.array(data_type, open)?;
        (self.nodes, self.spans) = (inside.nodes, inside.spans);
        if let Some((last, _)) = &mut self.last {
            last.set(
                index,
                &nodes[..nodes.len() - self.nodes.len()],
                &spans[..spans.len() - self.spans.len()],
            );
        }
        Ok(values)
    }
}

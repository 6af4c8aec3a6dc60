//! Making a batch of the nodes and spans that a peer has sent.

use std::slice;

use arrow_schema::{DataType, SchemaRef};
use cuarrow_column::parts::{Parts, child_types, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, Error, ErrorKind, Result};

use super::message::{Description, Node, Span};
use super::outgoing::Described;

/// The most nodes and spans that `repeats` may stand for in a receiver's queue, where a few bytes could otherwise take
/// any amount of memory.
pub(super) const MOST_REPEATED: usize = 1 << 23;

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
        DeviceRecordBatch::from_parts(schema.clone(), columns, self.rows)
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

//! Making a batch of the nodes and spans that a peer has sent.

use std::slice;

use arrow_schema::{DataType, SchemaRef};
use cuarrow_column::parts::{FixedWidth, Parts, child_types, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::message::{Description, Node, Span};
use super::outgoing::Described;

/// The most nodes and spans that `repeats` may stand for in a receiver's queue, where a few bytes could otherwise take
/// any amount of memory.
pub(super) const MOST_REPEATED: usize = 1 << 23;

/// A schema, with what can be worked out once for all its batches.
pub(super) struct Shape {
    pub(super) schema: SchemaRef,
    fixed_widths: Vec<Option<FixedWidth>>,
}

impl Shape {
    pub(super) fn of(schema: SchemaRef) -> Self {
        Self {
            fixed_widths: schema.fields().iter().map(|field| FixedWidth::of(field.data_type())).collect(),
            schema,
        }
    }
}

impl Description {
    /// Makes the batch that a peer described. `open` takes a column's position and one of its spans.
    ///
    /// The nodes and spans that it repeats are taken out of `allowance`.
    pub(super) fn build(
        &self,
        Shape { schema, fixed_widths }: &Shape,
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
        for (index, (field, fixed_width)) in schema.fields().iter().zip(fixed_widths).enumerate() {
            let blame = |error| in_column(field, error);
            match (fixed_width, rest.nodes.as_slice().first()) {
                (Some(kind), Some(node)) if rest.has_only_values(node) => {
                    rest.push_fixed_width(&mut columns, kind, node, &mut open).map_err(blame)?;
                }
                _ => {
                    columns.push(rest.array(field.data_type(), &mut |span| open(index, span)).map_err(blame)?)
                }
            }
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

/// A node's offset, length and null count.
fn counts(node: &Node) -> (usize, usize, Option<usize>) {
    (node.offset() as usize, node.length() as usize, usize::try_from(node.null_count()).ok())
}

impl Rest<'_> {
    /// Whether the next node has one buffer besides its validity bits.
    fn has_only_values(&self, node: &Node) -> bool {
        let count = 1 + usize::from(node.has_validity());
        !node.repeats() && node.span_count() as usize == count && self.spans.len() >= count
    }

    /// Takes the next node, which [has only values](Self::has_only_values).
    #[inline(always)]
    fn push_fixed_width(
        &mut self,
        columns: &mut Vec<DeviceArray>,
        kind: &FixedWidth,
        node: &Node,
        open: &mut impl FnMut(usize, &Span) -> Result<Buffer>,
    ) -> Result<()> {
        let column = columns.len();
        let (own, rest) = self.spans.split_at(node.span_count() as usize);
        (_, self.spans) = (self.nodes.next(), rest);
        let validity = if node.has_validity() { Some(open(column, &own[0])?) } else { None };
        kind.push_array(columns, counts(node), validity, open(column, &own[own.len() - 1])?)
    }

    fn array(
        &mut self,
        data_type: &DataType,
        open: &mut impl FnMut(&Span) -> Result<Buffer>,
    ) -> Result<DeviceArray> {
        let short = || Error::new(ErrorKind::InvalidData, "it has too few nodes or spans");
        let node = self.nodes.next().filter(|node| !node.repeats()).ok_or_else(short)?;
        let mut spans = self.spans.split_off(..node.span_count() as usize).ok_or_else(short)?.iter();
        let validity = if node.has_validity() { Some(open(spans.next().ok_or_else(short)?)?) } else { None };
        let mut buffers = SmallVec::with_capacity(spans.len());
        for span in spans {
            buffers.push(open(span)?);
        }
        let children = match data_type {
            DataType::Dictionary(_, values) if self.last.is_some() => vec![self.values(values, open)?],
            _ => child_types(data_type)
                .into_iter()
                .map(|child| self.array(child, open))
                .collect::<Result<_>>()?,
        };
        let (offset, len, null_count) = counts(node);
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

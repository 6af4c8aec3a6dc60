//! Builds a batch from the nodes and spans that a peer has sent.

use std::slice;

use arrow_schema::{DataType, SchemaRef};
use cuarrow_column::parts::{FixedWidth, Parts, child_types, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::message::{Description, Node, Span};
use super::outgoing::{DictionaryDescription, LastDictionaries};

/// The most nodes and spans that `repeats` nodes may stand for, over all the batches in a stream's queue. Without a
/// limit, a few bytes from the sender could take any amount of memory.
pub(super) const MAX_REPEATED: usize = 1 << 23;

/// A schema, with the facts about it that are computed once for all its batches.
pub(super) struct PreparedSchema {
    pub(super) schema: SchemaRef,
    /// For each column, its layout if it has a fixed width. Those columns are built by a faster path.
    fixed_widths: Vec<Option<FixedWidth>>,
}

impl PreparedSchema {
    pub(super) fn of(schema: SchemaRef) -> Self {
        Self {
            fixed_widths: schema.fields().iter().map(|field| FixedWidth::of(field.data_type())).collect(),
            schema,
        }
    }
}

impl Description {
    /// Builds the batch that a peer described. `map_span` takes a column's position and one of its spans, and returns
    /// the buffer.
    ///
    /// The nodes and spans of repeated dictionaries are subtracted from `repeat_budget`.
    pub(super) fn build(
        &self,
        PreparedSchema { schema, fixed_widths }: &PreparedSchema,
        last: &mut LastDictionaries,
        repeat_budget: &mut usize,
        mut map_span: impl FnMut(usize, &Span) -> Result<Buffer>,
    ) -> Result<DeviceRecordBatch> {
        let mut cursor = Cursor {
            nodes: self.nodes.iter(),
            spans: &self.spans,
            repeats: Some(Repeats { last, budget: repeat_budget }),
            dictionaries: 0,
        };
        let mut columns = Vec::with_capacity(schema.fields().len());
        for (index, (field, fixed_width)) in schema.fields().iter().zip(fixed_widths).enumerate() {
            let name_column = |error| in_column(field, error);
            match (fixed_width, cursor.nodes.as_slice().first()) {
                (Some(kind), Some(node)) if cursor.has_only_values(node) => {
                    cursor.push_fixed_width(&mut columns, kind, node, &mut map_span).map_err(name_column)?;
                }
                _ => columns.push(
                    cursor
                        .array(field.data_type(), &mut |span| map_span(index, span))
                        .map_err(name_column)?,
                ),
            }
        }
        if cursor.nodes.len() > 0 || !cursor.spans.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidData,
                "it has more nodes or spans than its schema needs",
            ));
        }
        DeviceRecordBatch::from_parts(schema.clone(), columns, self.rows)
    }
}

/// The nodes and spans of a description that have not been read yet.
struct Cursor<'a> {
    nodes: slice::Iter<'a, Node>,
    spans: &'a [Span],
    /// `None` inside a dictionary's values, where no node may repeat an earlier batch.
    repeats: Option<Repeats<'a>>,
    /// How many outermost dictionaries have been read.
    dictionaries: usize,
}

/// What is needed to expand a `repeats` node.
struct Repeats<'a> {
    last: &'a mut LastDictionaries,
    /// What is left of [`MAX_REPEATED`].
    budget: &'a mut usize,
}

/// A node's offset, length and null count.
fn offset_len_and_nulls(node: &Node) -> (usize, usize, Option<usize>) {
    (node.offset() as usize, node.length() as usize, usize::try_from(node.null_count()).ok())
}

impl Cursor<'_> {
    /// Whether `node` has exactly one buffer besides its validity bitmap, and its spans are all present.
    fn has_only_values(&self, node: &Node) -> bool {
        let count = 1 + usize::from(node.has_validity());
        !node.repeats() && node.span_count() as usize == count && self.spans.len() >= count
    }

    /// Adds the next node to `columns` as an array. [`Self::has_only_values`] must be true of the node.
    #[inline(always)]
    fn push_fixed_width(
        &mut self,
        columns: &mut Vec<DeviceArray>,
        kind: &FixedWidth,
        node: &Node,
        map_span: &mut impl FnMut(usize, &Span) -> Result<Buffer>,
    ) -> Result<()> {
        let column = columns.len();
        let (own, rest) = self.spans.split_at(node.span_count() as usize);
        _ = self.nodes.next();
        self.spans = rest;
        let validity = if node.has_validity() { Some(map_span(column, &own[0])?) } else { None };
        kind.push_array(columns, offset_len_and_nulls(node), validity, map_span(column, &own[own.len() - 1])?)
    }

    /// Reads the next node and its children.
    fn array(
        &mut self,
        data_type: &DataType,
        map_span: &mut impl FnMut(&Span) -> Result<Buffer>,
    ) -> Result<DeviceArray> {
        let too_few = || Error::new(ErrorKind::InvalidData, "it has too few nodes or spans");
        let node = self.nodes.next().filter(|node| !node.repeats()).ok_or_else(too_few)?;
        let mut spans = self.spans.split_off(..node.span_count() as usize).ok_or_else(too_few)?.iter();
        let validity =
            if node.has_validity() { Some(map_span(spans.next().ok_or_else(too_few)?)?) } else { None };
        let mut buffers = SmallVec::with_capacity(spans.len());
        for span in spans {
            buffers.push(map_span(span)?);
        }
        let children = match data_type {
            DataType::Dictionary(_, values) if self.repeats.is_some() => {
                vec![self.dictionary_values(values, map_span)?]
            }
            _ => child_types(data_type)
                .into_iter()
                .map(|child| self.array(child, map_span))
                .collect::<Result<_>>()?,
        };
        let (offset, len, null_count) = offset_len_and_nulls(node);
        Parts { data_type: data_type.clone(), offset, len, null_count, validity, buffers, children }.build()
    }

    /// Reads the values of an outermost dictionary, which may repeat those of the previous batch.
    fn dictionary_values(
        &mut self,
        data_type: &DataType,
        map_span: &mut impl FnMut(&Span) -> Result<Buffer>,
    ) -> Result<DeviceArray> {
        let index = self.dictionaries;
        let nodes = self.nodes.as_slice();
        let spans = self.spans;
        self.dictionaries += 1;
        if let Some(Repeats { last, budget }) =
            self.repeats.as_mut().filter(|_| nodes.first().is_some_and(Node::repeats))
        {
            self.nodes.next();
            let unknown =
                || Error::new(ErrorKind::InvalidData, "it repeats a dictionary that it never described");
            let DictionaryDescription { nodes, spans } = last.get(index).ok_or_else(unknown)?;
            **budget = budget.checked_sub(nodes.len() + spans.len()).ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidData,
                    "the waiting batches repeat over 2^23 nodes and spans of dictionaries",
                )
            })?;
            return Cursor { nodes: nodes.iter(), spans, repeats: None, dictionaries: 0 }
                .array(data_type, map_span);
        }
        let mut inside = Cursor { nodes: nodes.iter(), spans, repeats: None, dictionaries: 0 };
        let values = inside.array(data_type, map_span)?;
        self.nodes = inside.nodes;
        self.spans = inside.spans;
        if let Some(Repeats { last, .. }) = &mut self.repeats {
            last.set(
                index,
                &nodes[..nodes.len() - self.nodes.len()],
                &spans[..spans.len() - self.spans.len()],
            );
        }
        Ok(values)
    }
}

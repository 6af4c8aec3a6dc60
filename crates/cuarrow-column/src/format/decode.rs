//! Walking through a message's nodes and buffers, and making its arrays.

use std::ops::Range;

use arrow_ipc as fb;
use cuarrow_base::Count;
use cuarrow_memory::{Buffer, Error, ErrorKind, ExecContext, Resource, Result};

use super::body::{self, WantedBuffer};
use super::dictionaries::Dictionaries;
use super::input::Body;
use super::schema::TypeWithIds;
use crate::array::DeviceArray;
use crate::error::{invalid_data, non_negative};
use crate::layout::Layout;
use crate::structure::Parts;

/// One level of an array. Its buffers are positions in the list of wanted buffers.
pub(super) struct Node<'a> {
    column_type: &'a TypeWithIds,
    len: usize,
    null_count: usize,
    validity: Option<usize>,
    buffers: Range<usize>,
    children: Vec<Node<'a>>,
}

/// Goes through a message column by column, and lists the buffers to load.
pub(super) struct MessageWalk<'m> {
    message: fb::Message<'m>,
    batch: fb::RecordBatch<'m>,
    body_len: usize,
    /// Whether the metadata is from before version 5, when unions had validity bits.
    is_before_v5: bool,
    /// Before version 5, runs had validity bits too, if Arrow C++ wrote them. arrow-rs leaves them out.
    runs_have_validity: bool,
    /// How many nodes, buffers and counts of view buffers have been read.
    read: [usize; 3],
    wanted: Vec<WantedBuffer>,
    has_all_columns: bool,
}

impl<'m> MessageWalk<'m> {
    pub(super) fn new(message: fb::Message<'m>, batch: fb::RecordBatch<'m>, body_len: usize) -> Self {
        Self {
            message,
            batch,
            body_len,
            is_before_v5: message.version() < fb::MetadataVersion::V5,
            runs_have_validity: false,
            read: [0; 3],
            wanted: vec![],
            has_all_columns: true,
        }
    }

    /// Works out from the number of buffers whether the runs among these columns have validity bits. Call it before the
    /// walk.
    pub(super) fn detect_run_validity<'s>(
        &mut self,
        mut column_types: impl Iterator<Item = &'s TypeWithIds>,
    ) {
        if self.is_before_v5 {
            let mut trial = Self::new(self.message, self.batch, self.body_len);
            trial.runs_have_validity = true;
            self.runs_have_validity = column_types.all(|column_type| trial.skip(column_type).is_ok());
        }
    }

    pub(super) fn rows(&self) -> Result<usize> {
        non_negative(self.batch.length(), "its length")
    }

    /// Goes past a column whose buffers are not to be loaded.
    pub(super) fn skip(&mut self, column_type: &TypeWithIds) -> Result<()> {
        let before = self.wanted.len();
        self.column(column_type)?;
        self.wanted.truncate(before);
        self.has_all_columns = false;
        Ok(())
    }

    /// Reads the next column's nodes, and adds its buffers to the wanted buffers.
    pub(super) fn column<'s>(&mut self, column_type: &'s TypeWithIds) -> Result<Node<'s>> {
        let layout = Layout::of(&column_type.data_type)?;
        let nodes = self.batch.nodes().unwrap_or_default();
        let node = nodes.get(self.advance(0, nodes.len(), "nodes")?);
        let (len, mut null_count) =
            (non_negative(node.length(), "its length")?, non_negative(node.null_count(), "its null count")?);
        let is_union = matches!(layout, Layout::SparseUnion | Layout::DenseUnion);
        if is_union && self.is_before_v5 && null_count > 0 {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "it is a union with nulls of its own, from before Arrow 1.0",
            ));
        }
        if !layout.has_validity() {
            null_count = 0;
        }
        let mut validity = None;
        if layout.has_validity()
            || is_union && self.is_before_v5
            || matches!(layout, Layout::RunEnds(_)) && self.runs_have_validity
        {
            let bits = self.buffer()?;
            // With no nulls, the bits may be left out.
            if null_count > 0 {
                validity = Some(self.wanted.len());
                self.wanted.push(bits);
            }
        }
        let (first, mut count) = (self.wanted.len(), layout.extents().len());
        if layout == Layout::Views {
            let counts = self.batch.variadicBufferCounts().unwrap_or_default();
            count += non_negative(
                counts.get(self.advance(2, counts.len(), "counts of buffers")?),
                "its count of buffers",
            )?;
        }
        for _ in 0..count {
            let buffer = self.buffer()?;
            self.wanted.push(buffer);
        }
        let buffers = first..self.wanted.len();
        let children =
            column_type.children.iter().filter(|_| column_type.id.is_none()).map(|child| self.column(child));
        Ok(Node {
            column_type,
            len,
            null_count,
            validity,
            buffers,
            children: children.collect::<Result<_>>()?,
        })
    }

    /// Ends the walk, and returns the wanted buffers on the device.
    pub(super) fn load(self, body: Body<'_>, ctx: &ExecContext, out: &Resource) -> Result<Vec<Buffer>> {
        let (nodes, buffers) =
            (self.batch.nodes().unwrap_or_default(), self.batch.buffers().unwrap_or_default());
        if self.read[..2] != [nodes.len(), buffers.len()] {
            return Err(invalid_data("it has more nodes or buffers than its schema needs"));
        }
        // If buffers could overlap, a small message could stand for a table of any size.
        if self.wanted.iter().map(|(_, bytes)| bytes.len() as u128).sum::<u128>() > self.body_len as u128 {
            return Err(invalid_data("its buffers overlap"));
        }
        body::load(
            body,
            &self.wanted,
            self.has_all_columns,
            body::codec_of(self.message, self.batch)?,
            ctx,
            out,
        )
    }

    fn buffer(&mut self) -> Result<WantedBuffer> {
        let buffers = self.batch.buffers().unwrap_or_default();
        let index = self.advance(1, buffers.len(), "buffers")?;
        let (offset, len) = (buffers.get(index).offset(), buffers.get(index).length());
        match (usize::try_from(offset), usize::try_from(len)) {
            (_, Ok(0)) => Ok((index, 0..0)),
            (Ok(offset), Ok(len)) if offset + len <= self.body_len => Ok((index, offset..offset + len)),
            _ => Err(invalid_data(format!(
                "buffer {index} has {len} bytes at offset {offset}, outside its {}-byte body",
                Count(self.body_len)
            ))),
        }
    }

    /// Returns the position of the next item in one of the message's lists, which has `len` items. `list` is an index
    /// into `read`.
    fn advance(&mut self, list: usize, len: usize, what: &str) -> Result<usize> {
        if self.read[list] == len {
            return Err(invalid_data(format!("the message has too few {what}")));
        }
        self.read[list] += 1;
        Ok(self.read[list] - 1)
    }
}

impl Node<'_> {
    pub(super) fn build(self, loaded: &[Buffer], dictionaries: &mut Dictionaries) -> Result<DeviceArray> {
        let Self { column_type, len, null_count, validity, buffers, children } = self;
        let children = match column_type.id {
            Some(id) => vec![dictionaries.get(id, &column_type.children[0].data_type, null_count >= len)?],
            None => {
                children.into_iter().map(|child| child.build(loaded, dictionaries)).collect::<Result<_>>()?
            }
        };
        let (data_type, null_count) = (column_type.data_type.clone(), Some(null_count));
        let (validity, buffers) = (validity.map(|bits| loaded[bits].clone()), loaded[buffers].into());
        Parts { data_type, offset: 0, len, null_count, validity, buffers, children }.build()
    }
}

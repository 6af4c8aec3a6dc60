//! One table, and the batches that a read takes from it.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_column::parts::ColumnNames;
use cuarrow_column::{DeviceRecordBatch, Tier};
use cuarrow_memory::{Error, ErrorKind, Result, Stream};

use super::messages::{Read, TableInfo};
use super::storage::{Contents, Kept};
use super::ticket::Ticket;
use crate::protocol::schema;

pub(super) struct Table {
    /// All but where its batches are.
    pub(super) info: TableInfo,
    schema: SchemaRef,
    encoded_schema: Bytes,
    names: ColumnNames,
    pub(super) batches: Vec<Kept>,
    /// The first row of each batch.
    starts: Vec<usize>,
    /// The streams on which its memory will be cleared.
    pub(super) streams: Vec<Stream>,
}

impl Table {
    pub(super) fn new(contents: Contents, ticket: Ticket) -> Self {
        let (Contents { name, schema, encoded_schema, batches, bytes, streams }, mut rows) =
            (contents, 0_usize);
        let start = |batch: &Kept| {
            let start = rows;
            rows = rows.saturating_add(batch.num_rows());
            start
        };
        let (names, starts) = (ColumnNames::of(&schema), batches.iter().map(start).collect());
        let columns = schema.fields().len();
        let info = TableInfo {
            name,
            ticket,
            rows,
            columns,
            batches: batches.len(),
            bytes,
            host_batches: 0,
            file_batches: 0,
        };
        Self { info, schema, encoded_schema, names, batches, starts, streams }
    }

    /// Its figures, with where its batches are now.
    pub(super) fn describe(&self) -> TableInfo {
        let tiers: Vec<_> = self.batches.iter().map(Kept::tier).collect();
        let count = |tier| tiers.iter().filter(|&&found| found == tier).count();
        TableInfo { host_batches: count(Tier::Host), file_batches: count(Tier::File), ..self.info.clone() }
    }

    /// The encoded schema, the positions of the batches that a read asks for, and a function that makes each of them.
    pub(super) fn select(
        self: Arc<Self>,
        read: &Read,
    ) -> Result<(
        Bytes,
        impl Iterator<Item = usize> + use<>,
        impl Fn(usize) -> Result<DeviceRecordBatch> + use<>,
    )> {
        let invalid = |message| Error::new(ErrorKind::InvalidArgument, message);
        let ((shard, shards), rows) =
            (read.shard.unwrap_or((0, 1)), read.rows.map(|(start, stop)| start..stop));
        if shard >= shards {
            return Err(invalid(format!("there is no shard {shard} of {shards}: they count from 0")));
        } else if let Some(Range { start, end }) = rows.clone().filter(|rows| rows.start > rows.end) {
            return Err(invalid(format!("the rows cannot start at {start} and stop at {end}")));
        }
        let projection = read.columns.as_ref().map(|names| self.project(names)).transpose()?;
        let encoded = projection
            .as_ref()
            .map_or_else(|| Ok(self.encoded_schema.clone()), |(_, own)| schema::encode(own))?;
        let indices = rows.as_ref().map_or(0..self.batches.len(), |rows| self.batches_over(rows));
        let make = move |index: usize| {
            let (batch, start) = (self.batches[index].get(projection.as_ref())?, self.starts[index]);
            let Some(rows) = &rows else { return Ok(batch) };
            let [first, end] =
                [rows.start, rows.end].map(|row| row.saturating_sub(start).min(batch.num_rows()));
            batch.slice(first, end - first)
        };
        Ok((encoded, indices.skip(shard).step_by(shards), make))
    }

    fn project(&self, names: &[String]) -> Result<(Vec<usize>, SchemaRef)> {
        let positions = self
            .names
            .positions(names)
            .map_err(|error| error.context(format!("table {:?}", self.info.name)))?;
        let fields: Vec<_> =
            positions.iter().map(|&position| self.schema.fields()[position].clone()).collect();
        Ok((positions, Schema::new_with_metadata(fields, self.schema.metadata().clone()).into()))
    }

    /// The batches from the one with the first of these rows to the one with the last.
    fn batches_over(&self, rows: &Range<usize>) -> Range<usize> {
        if rows.start >= rows.end.min(self.info.rows) {
            return 0..0;
        }
        self.starts.partition_point(|&start| start <= rows.start) - 1
            ..self.starts.partition_point(|&start| start < rows.end)
    }
}

//! One table, and the batches that a read takes from it.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::ColumnNames;
use cuarrow_memory::{Error, ErrorKind, Result, Stream};

use super::messages::{Read, TableInfo};
use crate::protocol::schema;

pub(super) struct Table {
    pub(super) info: TableInfo,
    schema: SchemaRef,
    encoded_schema: Bytes,
    names: ColumnNames,
    pub(super) batches: Vec<DeviceRecordBatch>,
    /// The first row of each batch.
    starts: Vec<usize>,
    /// The streams on which its memory will be cleared.
    pub(super) streams: Vec<Stream>,
}

impl Table {
    pub(super) fn new(
        info: TableInfo,
        (schema, encoded_schema): (SchemaRef, Bytes),
        batches: Vec<DeviceRecordBatch>,
        streams: Vec<Stream>,
    ) -> Self {
        let start = |next: &mut usize, batch: &DeviceRecordBatch| {
            Some(std::mem::replace(next, next.saturating_add(batch.num_rows())))
        };
        let (names, starts) = (ColumnNames::of(&schema), batches.iter().scan(0, start).collect());
        Self { info, schema, encoded_schema, names, batches, starts, streams }
    }

    /// The encoded schema and the batches that a read asks for. Each batch is made when it is needed.
    pub(super) fn select(
        self: Arc<Self>,
        read: &Read,
    ) -> Result<(Bytes, impl Iterator<Item = Result<DeviceRecordBatch>> + use<>)> {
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
            let (whole, start) = (&self.batches[index], self.starts[index]);
            let batch = match &projection {
                None => whole.clone(),
                Some((positions, schema)) => {
                    let columns =
                        positions.iter().map(|&position| whole.columns()[position].clone()).collect();
                    DeviceRecordBatch::from_parts(schema.clone(), columns, whole.num_rows())?
                }
            };
            let Some(rows) = &rows else { return Ok(batch) };
            let [first, end] =
                [rows.start, rows.end].map(|row| row.saturating_sub(start).min(batch.num_rows()));
            batch.slice(first, end - first)
        };
        Ok((encoded, indices.skip(shard).step_by(shards).map(make)))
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

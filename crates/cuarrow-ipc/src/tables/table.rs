//! One table, and the selection of its batches for a read.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Schema, SchemaRef};
use bytes::Bytes;
use cuarrow_column::parts::ColumnNames;
use cuarrow_column::{DeviceRecordBatch, Tier};
use cuarrow_memory::{Error, ErrorKind, Result, Stream};

use super::messages::{ReadCommand, TableInfo};
use super::storage::{LoadedTable, Projection, StoredBatch};
use super::ticket::Ticket;
use crate::protocol::schema;

pub(super) struct Table {
    /// Its counts of spilled batches are always zero. [`Self::describe`] fills them in.
    pub(super) info: TableInfo,
    schema: SchemaRef,
    encoded_schema: Bytes,
    names: ColumnNames,
    pub(super) batches: Vec<StoredBatch>,
    /// The first row of each batch.
    starts: Vec<usize>,
    /// The CUDA streams on which the table's memory will be zeroed when it is freed.
    pub(super) streams: Vec<Stream>,
}

/// The part of a table that one read asks for.
pub(super) struct Selection<P, F> {
    pub(super) encoded_schema: Bytes,
    /// The positions in the table of the batches to send.
    pub(super) positions: P,
    /// Returns the batch at a position, with only the selected columns and rows.
    pub(super) batch_at: F,
}

impl Table {
    pub(super) fn new(loaded_table: LoadedTable, ticket: Ticket) -> Self {
        let LoadedTable { name, schema, encoded_schema, batches, bytes, streams } = loaded_table;
        let mut rows = 0_usize;
        let start = |batch: &StoredBatch| {
            let start = rows;
            rows = rows.saturating_add(batch.num_rows());
            start
        };
        let names = ColumnNames::of(&schema);
        let starts = batches.iter().map(start).collect();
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

    /// The table's figures, including how many batches are spilled now.
    pub(super) fn describe(&self) -> TableInfo {
        let tiers: Vec<_> = self.batches.iter().map(StoredBatch::tier).collect();
        let count = |tier| tiers.iter().filter(|&&found| found == tier).count();
        TableInfo { host_batches: count(Tier::Host), file_batches: count(Tier::File), ..self.info.clone() }
    }

    /// Checks a read's options, and selects its batches.
    pub(super) fn select(
        self: Arc<Self>,
        read: &ReadCommand,
    ) -> Result<
        Selection<impl Iterator<Item = usize> + use<>, impl Fn(usize) -> Result<DeviceRecordBatch> + use<>>,
    > {
        let invalid = |message| Error::new(ErrorKind::InvalidArgument, message);
        let (shard, shards) = read.shard.unwrap_or((0, 1));
        let rows = read.rows.map(|(start, stop)| start..stop);
        if shard >= shards {
            return Err(invalid(format!("there is no shard {shard} of {shards}: they count from 0")));
        } else if let Some(Range { start, end }) = rows.clone().filter(|rows| rows.start > rows.end) {
            return Err(invalid(format!("the rows cannot start at {start} and stop at {end}")));
        }
        let projection = read.columns.as_ref().map(|names| self.project(names)).transpose()?;
        let encoded_schema = projection.as_ref().map_or_else(
            || Ok(self.encoded_schema.clone()),
            |projection| schema::encode(&projection.schema),
        )?;
        let indices = rows.as_ref().map_or(0..self.batches.len(), |rows| self.batches_with_rows(rows));
        let batch_at = move |index: usize| {
            let batch = self.batches[index].get(projection.as_ref())?;
            let start = self.starts[index];
            let Some(rows) = &rows else { return Ok(batch) };
            let [first, end] =
                [rows.start, rows.end].map(|row| row.saturating_sub(start).min(batch.num_rows()));
            batch.slice(first, end - first)
        };
        Ok(Selection { encoded_schema, positions: indices.skip(shard).step_by(shards), batch_at })
    }

    fn project(&self, names: &[String]) -> Result<Projection> {
        let positions = self
            .names
            .positions(names)
            .map_err(|error| error.context(format!("table {:?}", self.info.name)))?;
        let fields: Vec<_> =
            positions.iter().map(|&position| self.schema.fields()[position].clone()).collect();
        Ok(Projection {
            positions,
            schema: Schema::new_with_metadata(fields, self.schema.metadata().clone()).into(),
        })
    }

    /// The positions of the batches that contain any of these rows.
    fn batches_with_rows(&self, rows: &Range<usize>) -> Range<usize> {
        if rows.start >= rows.end.min(self.info.rows) {
            return 0..0;
        }
        self.starts.partition_point(|&start| start <= rows.start) - 1
            ..self.starts.partition_point(|&start| start < rows.end)
    }
}

//! The work of decoding one column of one row group, in steps that each take little time and memory.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use cuarrow_column::parts::in_column;
use cuarrow_memory::Result;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use super::column::Column;
use super::convert::converted;
use super::groups::RowGroup;
use super::pages::ColumnChunk;
use super::table::{Table, TableColumn};
use crate::error::invalid_data;
use crate::parquet::arrays::{dictionaries_in, size_of_rows};
use crate::parquet::schema::leaves;
use crate::parquet::{OrInvalid, catching_panics};
use crate::source::cannot_read;

/// The most rows in a step. More would only push the step's buffers out of the CPU's cache.
const MAX_STEP_ROWS: usize = 1 << 17;
/// The most bytes that a step may yield if each of its rows has the longest value. A step of one row may yield more.
const MAX_STEP_BYTES: usize = 64 << 20;

/// Some rows of one column of one row group, which are still to be decoded.
pub(super) struct Task {
    pub(super) column: usize,
    group: Arc<RowGroup>,
    /// The rows of the row group that are left to decode.
    rows: Range<usize>,
    state: State,
}

enum State {
    /// Nothing has been read.
    New,
    /// The pages have been divided among tasks. This task has a range of each leaf's pages, and the number of rows to
    /// decode at a time.
    Divided(Vec<(Arc<ColumnChunk>, Range<usize>)>, usize),
    Decoding(Box<ParquetRecordBatchReader>),
}

/// Decoded rows of one column.
pub(super) struct DecodedChunk {
    /// The position of the first row among all the rows that are read.
    pub(super) row: usize,
    pub(super) array: ArrayRef,
    pub(super) bytes: usize,
}

impl Task {
    pub(super) fn new(group: Arc<RowGroup>, column: usize) -> Self {
        Self { column, rows: 0..group.rows, group, state: State::New }
    }

    /// The position, among all the rows that are read, of the next row that this task will give.
    pub(super) fn row(&self) -> usize {
        self.group.first_row + self.rows.start.saturating_sub(self.group.wanted.start)
    }

    /// Decodes about `step_bytes` bytes. Returns the decoded rows, and the tasks that remain of this task.
    pub(super) fn step(self, table: &Table, step_bytes: usize) -> Result<(Vec<DecodedChunk>, Vec<Self>)> {
        let (field, file) = (table.schema.field(self.column), self.group.file);
        let step = || match &table.columns[self.column] {
            TableColumn::Stored(columns) if matches!(self.state, State::New) => {
                Ok((vec![], self.divide(&columns[file], step_bytes)?))
            }
            TableColumn::Stored(columns) => self.decode(&columns[file], table),
            TableColumn::Folder(folder_column) => {
                let start = self.rows.start.max(self.group.wanted.start);
                let array =
                    folder_column.repeated(file, (self.group.wanted.end - start).min(MAX_STEP_ROWS))?;
                Self { rows: start..self.rows.end, ..self }.advance(array, table)
            }
        };
        catching_panics("it cannot be decoded", step)
            .map_err(|error| cannot_read(&table.files[file].name, in_column(field, error)))
    }

    /// Reads the pages' headers, and divides the task. A column without lists can start at any page, so several threads
    /// can share it.
    fn divide(self, column: &Column, step_bytes: usize) -> Result<Vec<Self>> {
        let (file, metadata) = (column.file.bytes()?, column.file.footer.row_group(self.group.position));
        let open = |(nth, leaf)| {
            ColumnChunk::open(&file, metadata.column(leaf), column.schema.column(nth), 8 * step_bytes)
                .map(Arc::new)
        };
        let chunks = column.leaves.clone().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        let (typical, largest) = self.bytes_per_row(column, &chunks);
        let step_rows = (step_bytes / typical).min(MAX_STEP_BYTES / largest).clamp(1, MAX_STEP_ROWS);
        let part = |rows: Range<usize>, pages| {
            let state = State::Divided(pages, rows.len().div_ceil(rows.len().div_ceil(step_rows).max(1)));
            Self { column: self.column, group: self.group.clone(), rows, state }
        };
        let ([chunk], 0) = (&chunks[..], column.schema.column(0).max_rep_level()) else {
            return Ok(vec![part(
                self.rows.clone(),
                chunks.iter().map(|chunk| (chunk.clone(), 0..chunk.pages.len())).collect(),
            )]);
        };
        if chunk.pages.iter().map(|page| page.values).sum::<usize>() != self.group.rows {
            return Err(wrong_row_count());
        }
        // Each part decodes the dictionary again, so a part must have enough rows to be worth that cost.
        let min_rows = (step_bytes.max(4 * chunk.dictionary_size()) / typical).max(1);
        let (mut parts, mut first_page, mut rows) = (Vec::new(), 0, 0..0);
        for (index, page) in chunk.pages.iter().enumerate() {
            rows.end += page.values;
            if rows.len() >= min_rows || index + 1 == chunk.pages.len() {
                if rows.start.max(self.group.wanted.start) < rows.end.min(self.group.wanted.end) {
                    parts.push(part(rows.clone(), vec![(chunk.clone(), first_page..index + 1)]));
                }
                (first_page, rows) = (index + 1, rows.end..rows.end);
            }
        }
        Ok(parts)
    }

    /// Estimates the bytes in a decoded row: a typical row, and the largest. A dictionary can make rows far larger than
    /// their pages.
    fn bytes_per_row(&self, column: &Column, chunks: &[Arc<ColumnChunk>]) -> (usize, usize) {
        let (mut typical, mut largest) = (1, 1);
        let metadata = column.file.footer.row_group(self.group.position);
        for ((chunk, leaf), position) in chunks.iter().zip(leaves(&column.decoded)).zip(column.leaves.clone())
        {
            let (values, size) = chunk
                .pages
                .iter()
                .fold((0, 0), |(values, size), page| (values + page.values, size + page.size));
            let densest = chunk.pages.iter().map(|page| page.size / page.values.max(1)).max().unwrap_or(0);
            let stated = metadata
                .column(position)
                .unencoded_byte_array_data_bytes()
                .map_or(0, |bytes| bytes.max(0) as usize);
            let (mean, longest) = match leaf.data_type() {
                DataType::Dictionary(..) | DataType::Utf8View | DataType::BinaryView => {
                    (size / values.max(1) + 16, densest)
                }
                &DataType::FixedSizeBinary(width) => (width as usize, 0),
                other => other.primitive_width().map_or_else(
                    || {
                        let (mean, longest) = chunk.dictionary_lens();
                        (4 + mean.max(size.max(stated) / values.max(1)), longest.max(densest))
                    },
                    |width| (width, 0),
                ),
            };
            let in_a_row = |bytes: usize| bytes.saturating_mul(values.div_ceil(self.group.rows));
            (typical, largest) =
                (in_a_row(mean).saturating_add(typical), in_a_row(longest).saturating_add(largest));
        }
        (typical, largest)
    }

    fn decode(mut self, column: &Column, table: &Table) -> Result<(Vec<DecodedChunk>, Vec<Self>)> {
        if let State::Divided(leaves, step_rows) = &self.state {
            let pages =
                leaves.iter().map(|(chunk, pages)| chunk.pages(pages.clone())).collect::<Result<_>>()?;
            self.state = State::Decoding(Box::new(column.reader(pages, *step_rows)?));
        }
        let State::Decoding(reader) = &mut self.state else { return Err(wrong_row_count()) };
        let mut next = || reader.next().transpose().or_invalid("it cannot be decoded");
        let batch = next()?.ok_or_else(wrong_row_count)?;
        if batch.num_rows() > self.rows.len() || batch.num_rows() == self.rows.len() && next()?.is_some() {
            return Err(wrong_row_count());
        }
        self.advance(batch.column(0).clone(), table)
    }

    /// Takes the task's next decoded rows. Returns the wanted rows among them, and the task itself if it has more to
    /// decode.
    fn advance(mut self, array: ArrayRef, table: &Table) -> Result<(Vec<DecodedChunk>, Vec<Self>)> {
        let (field, wanted, mut row) = (table.schema.field(self.column), &self.group.wanted, self.row());
        let decoded_rows = self.rows.start..self.rows.start + array.len();
        let kept = decoded_rows.start.max(wanted.start)..decoded_rows.end.min(wanted.end);
        let mut decoded = Vec::new();
        if !kept.is_empty() {
            // A nested array is converted before it is sliced, since slicing does not slice its children.
            let mut first = decoded_rows.start;
            for array in converted(array, field.data_type())? {
                let (data, part) =
                    (array.to_data(), first.max(kept.start)..(first + array.len()).min(kept.end));
                // The steps of a task share their dictionaries, so only the last step counts their size.
                let dictionaries =
                    dictionaries_in(field, &data).into_iter().filter(|_| decoded_rows.end == self.rows.end);
                let bytes =
                    size_of_rows(&data) + dictionaries.map(|(_, values)| size_of_rows(values)).sum::<usize>();
                if !part.is_empty() {
                    decoded.push(DecodedChunk {
                        row,
                        array: array.slice(part.start - first, part.len()),
                        bytes,
                    });
                    row += part.len();
                }
                first += array.len();
            }
        }
        self.rows.start = decoded_rows.end;
        let has_more = decoded_rows.end < self.rows.end.min(wanted.end);
        Ok((decoded, has_more.then_some(self).into_iter().collect()))
    }
}

fn wrong_row_count() -> cuarrow_memory::Error {
    invalid_data("its pages have another number of rows than the footer says")
}

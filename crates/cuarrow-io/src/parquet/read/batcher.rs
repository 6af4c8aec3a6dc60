//! Dividing the decoded columns into batches. Each column is decoded in steps of its own size, so the columns' chunks
//! end at different rows.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef};
use cuarrow_column::transfer::HostChunks;
use cuarrow_memory::Result;

use super::groups::RowGroup;
use super::table::Table;
use super::task::DecodedChunk;
use super::threads::DecoderThreads;
use crate::parquet::arrays::DictionaryTracker;
use crate::types::has_dictionary;

/// The bytes in a batch of a scan.
pub(super) const SCAN_BATCH_BYTES: usize = 16 << 20;
/// How many bytes each thread may decode ahead of a scan.
pub(super) const SCAN_WINDOW_BYTES: usize = 4 << 20;
/// The bytes in one step of the upload, when the whole table is read.
pub(super) const READ_BATCH_BYTES: usize = 256 << 20;
/// How many bytes each thread may decode ahead, when the whole table is read.
pub(super) const READ_WINDOW_BYTES: usize = 32 << 20;
/// Even a batch whose number of rows was asked for ends at this many bytes, well before 32-bit offsets would overflow.
pub(super) const MAX_BATCH_BYTES: usize = 1 << 30;

/// The limits of a batch. It ends at whichever comes first.
#[derive(Clone, Copy)]
pub(super) struct BatchLimits {
    pub(super) rows: usize,
    pub(super) bytes: usize,
    /// Whether a batch ends before a dictionary that might not merge with the batch's earlier dictionaries.
    pub(super) ends_at_dictionaries: bool,
}

/// Takes decoded chunks from the threads, and groups them into batches on the host.
pub(super) struct Batcher {
    table: Arc<Table>,
    threads: DecoderThreads,
    /// For each column, the last chunk that was taken from the threads, which may have rows left.
    last_chunks: Vec<Option<DecodedChunk>>,
    pub(super) row: usize,
    pub(super) all_rows: usize,
}

impl Batcher {
    pub(super) fn start(
        table: Arc<Table>,
        groups: Vec<Arc<RowGroup>>,
        window_per_core: usize,
    ) -> Result<Self> {
        let all_rows = groups.last().map_or(0, |last| last.first_row + last.wanted.len());
        let last_chunks = table.columns.iter().map(|_| None).collect();
        Ok(Self {
            threads: DecoderThreads::start(table.clone(), groups, window_per_core)?,
            table,
            last_chunks,
            row: 0,
            all_rows,
        })
    }

    /// All the remaining batches. The iterator's `size_hint` is zero after the last batch, so an upload need not ask
    /// for another.
    pub(super) fn batches(&mut self, limits: BatchLimits) -> impl Iterator<Item = Result<HostChunks>> + Send {
        struct Batches<'a>(&'a mut Batcher, BatchLimits);
        impl Iterator for Batches<'_> {
            type Item = Result<HostChunks>;

            fn next(&mut self) -> Option<Self::Item> {
                self.0.next(self.1).transpose()
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                (0, Some(self.0.all_rows - self.0.row))
            }
        }
        Batches(self, limits)
    }

    pub(super) fn next(&mut self, limits: BatchLimits) -> Result<Option<HostChunks>> {
        let (start, count) = (self.row, self.last_chunks.len());
        let last = self.all_rows.min(start.saturating_add(limits.rows));
        if start == last {
            return Ok(None);
        }
        // For each column: its chunks with their first rows, and the bytes in a row of its last chunk.
        let (mut taken, mut row_sizes) = (vec![Vec::new(); count], vec![0.0; count]);
        let mut trackers: Vec<_> = (0..count).map(|_| DictionaryTracker::default()).collect();
        // The row at which each column needs another chunk.
        let mut ends: BinaryHeap<_> = (0..count).map(|column| Reverse((start, column))).collect();
        let (mut row_size, mut bytes_left) = (0.0, limits.bytes as f64);
        'rows: while self.row < last {
            while let Some(&Reverse((_, column))) = ends.peek().filter(|end| end.0.0 == self.row) {
                let last_chunks = self.last_chunks[column]
                    .take()
                    .filter(|last_chunks| last_chunks.row + last_chunks.array.len() > self.row);
                let chunk = self.last_chunks[column]
                    .insert(last_chunks.map_or_else(|| self.threads.take(self.row, column), Ok)?);
                let field = self.table.schema.field(column);
                if limits.ends_at_dictionaries
                    && has_dictionary(field.data_type())
                    && !trackers[column].try_add(field, &chunk.array.to_data())
                {
                    break 'rows;
                }
                let size = chunk.bytes as f64 / chunk.array.len() as f64;
                row_size += size - std::mem::replace(&mut row_sizes[column], size);
                taken[column].push((chunk.row, chunk.array.clone()));
                ends.pop();
                ends.push(Reverse((chunk.row + chunk.array.len(), column)));
            }
            let available = ends.peek().map_or(last, |end| last.min(end.0.0)) - self.row;
            let fitting = if row_size > 0.0 { (bytes_left / row_size) as usize } else { usize::MAX };
            let rows = available.min(fitting.max(usize::from(self.row == start)));
            (self.row, bytes_left) = (self.row + rows, bytes_left - rows as f64 * row_size);
            if rows < available || bytes_left <= 0.0 {
                break;
            }
        }
        let slice_to_batch = |(first, array): (usize, ArrayRef)| {
            let rows = first.max(start)..self.row.min(first + array.len());
            (!rows.is_empty()).then(|| {
                if rows.len() == array.len() { array } else { array.slice(rows.start - first, rows.len()) }
            })
        };
        let columns =
            taken.into_iter().map(|chunks| chunks.into_iter().filter_map(slice_to_batch).collect()).collect();
        Ok(Some((self.row - start, columns)))
    }
}

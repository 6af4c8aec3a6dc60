//! Dividing chunks on the host among batches of one length.

use std::iter;

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use crate::batch::{DeviceRecordBatch, upload_as_one};
use crate::transfer::Uploaded;

impl DeviceRecordBatch {
    /// Uploads a table as batches of `batch_rows` rows, whatever the lengths of its chunks. The last may have fewer.
    ///
    /// Each batch is made when it is asked for, as by [`from_host_chunks`](Self::from_host_chunks). Consecutive batches share
    /// a dictionary that is equal.
    pub fn from_host_split<'a>(
        schema: SchemaRef,
        chunks: impl IntoIterator<Item = Result<RecordBatch>> + 'a,
        batch_rows: usize,
        ctx: &'a ExecContext,
        out: &'a Resource,
    ) -> impl Iterator<Item = Result<Self>> + 'a {
        let mut dictionaries = Uploaded::default();
        in_groups(chunks, batch_rows, RecordBatch::num_rows, RecordBatch::slice)
            .map(move |group| upload_as_one(schema.clone(), &group?, &mut dictionaries, ctx, out))
    }
}

/// Slices of the chunks, in groups that each have `rows` rows. The last may have fewer. An error ends them.
pub fn in_groups<T>(
    chunks: impl IntoIterator<Item = Result<T>>,
    rows: usize,
    len: fn(&T) -> usize,
    slice: fn(&T, usize, usize) -> T,
) -> impl Iterator<Item = Result<Vec<T>>> {
    let (mut chunks, mut rest, mut has_failed) = (chunks.into_iter().fuse(), None, false);
    let mut next_group = move || {
        if rows == 0 {
            return Err(Error::new(ErrorKind::InvalidArgument, "batch_rows must be at least 1"));
        }
        let (mut group, mut wanted) = (Vec::new(), rows);
        while wanted > 0
            && let Some(chunk) = rest.take().map(Ok).or_else(|| chunks.next()).transpose()?
        {
            let taken = wanted.min(len(&chunk));
            group.extend((taken > 0).then(|| slice(&chunk, 0, taken)));
            rest = (taken < len(&chunk)).then(|| slice(&chunk, taken, len(&chunk) - taken));
            wanted -= taken;
        }
        Ok((!group.is_empty()).then_some(group))
    };
    iter::from_fn(
        move || if has_failed { None } else { next_group().inspect_err(|_| has_failed = true).transpose() },
    )
}

//! Uploading record batches: one by one, joined into one, or divided into batches of one length.

use std::{iter, slice};

use arrow_array::{Array, RecordBatch};
use arrow_schema::SchemaRef;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use super::arrays::upload;
use super::dictionaries::UploadedDictionaries;
use super::table::TableUpload;
use crate::batch::DeviceRecordBatch;
use crate::matching::matching_columns;

impl DeviceRecordBatch {
    /// Uploads a batch. See [`DeviceArray::from_host`](crate::DeviceArray::from_host).
    pub fn from_host(batch: &RecordBatch, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        Ok(Self::from_host_many(slice::from_ref(batch), ctx, out)?.swap_remove(0))
    }

    /// Uploads several batches. Equal dictionaries are uploaded once, and the results share them.
    pub fn from_host_many(batches: &[RecordBatch], ctx: &ExecContext, out: &Resource) -> Result<Vec<Self>> {
        let arrays: Vec<&dyn Array> =
            batches.iter().flat_map(RecordBatch::columns).map(AsRef::as_ref).collect();
        let fields = batches.iter().flat_map(|batch| batch.schema_ref().fields().iter());
        let mut columns = upload(&arrays, &mut Default::default(), ctx, out)
            .map_err(|failure| failure.naming_column(fields))?
            .into_iter();
        let join = |batch: &RecordBatch| {
            Self::from_parts(
                batch.schema(),
                columns.by_ref().take(batch.num_columns()).collect(),
                batch.num_rows(),
            )
        };
        batches.iter().map(join).collect()
    }

    /// Uploads the chunks of a table as one batch. Each chunk is copied straight to its place in the result, and the
    /// chunks' dictionaries are merged.
    ///
    /// The chunks' columns are matched to `schema` by name.
    pub fn from_host_chunks(
        schema: SchemaRef,
        chunks: &[RecordBatch],
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        upload_joined_batch(schema, chunks, &mut UploadedDictionaries::default(), ctx, out)
    }

    /// Uploads a table as batches of `batch_rows` rows, whatever the lengths of its chunks. The last may have fewer.
    ///
    /// Each batch is made when it is asked for, as by [`from_host_chunks`](Self::from_host_chunks). Consecutive batches
    /// share their dictionaries if those are equal.
    pub fn from_host_split<'a>(
        schema: SchemaRef,
        chunks: impl IntoIterator<Item = Result<RecordBatch>> + 'a,
        batch_rows: usize,
        ctx: &'a ExecContext,
        out: &'a Resource,
    ) -> impl Iterator<Item = Result<Self>> + 'a {
        let mut dictionaries = UploadedDictionaries::default();
        split_into_groups(chunks, batch_rows, RecordBatch::num_rows, RecordBatch::slice)
            .map(move |group| upload_joined_batch(schema.clone(), &group?, &mut dictionaries, ctx, out))
    }
}

/// See [`DeviceRecordBatch::from_host_chunks`]. Dictionaries that are in `dictionaries` are not uploaded again.
/// Afterwards, `dictionaries` holds this batch's.
fn upload_joined_batch(
    schema: SchemaRef,
    chunks: &[RecordBatch],
    dictionaries: &mut UploadedDictionaries,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let (mut columns, mut rows) = (vec![Vec::new(); schema.fields().len()], 0_usize);
    for (index, chunk) in chunks.iter().enumerate() {
        let positions = matching_columns(chunk.schema_ref(), &schema)
            .map_err(|error| error.context(format!("chunk {index}")))?;
        columns
            .iter_mut()
            .zip(positions)
            .for_each(|(column, position)| column.push(chunk.column(position).clone()));
        rows = rows.saturating_add(chunk.num_rows());
    }
    let batch = TableUpload::new(schema, None, ctx, out)?
        .append([Ok((rows, columns))], |_| Ok(()))?
        .finish(dictionaries)?;
    batch.check_nulls().map(|()| batch)
}

/// Slices chunks into groups that each have `rows` rows. The last group may have fewer.
///
/// `len` gives a chunk's number of rows, and `slice` takes a chunk, an offset and a length. The iterator ends after the
/// first error. Zero `rows` is an error.
pub fn split_into_groups<T>(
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

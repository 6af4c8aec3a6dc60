//! Concatenating the batches that a scan has put on the device.

use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use cuarrow_column::parts::{Downloader, in_column};
use cuarrow_column::transfer::TableUpload;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_compute::{compact_sharing_dictionaries, concat};
use cuarrow_memory::{ErrorKind, ExecContext, Resource, Result};

use crate::error::unsupported;
use crate::types::has_views;

/// Concatenates one column at a time, and drops that column's parts before it starts the next.
pub(super) fn join(
    schema: SchemaRef,
    batches: Vec<DeviceRecordBatch>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    match &batches[..] {
        [] => return DeviceRecordBatch::from_host_chunks(schema, &[], ctx, out),
        [only] => return only.ensure_on(ctx, out),
        _ => {}
    }
    let rows = batches.iter().try_fold(0, |rows, batch| batch.num_rows().checked_add(rows));
    let rows = rows.ok_or_else(|| unsupported("the table has 2^64 rows or more"))?;
    let parts_of = |index: usize| batches.iter().map(|batch| batch.columns()[index].clone()).collect();
    let parts: Vec<Vec<_>> = (0..schema.fields().len()).map(parts_of).collect();
    drop(batches);

    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (field, parts) in schema.fields().iter().zip(parts) {
        let column = match joined(&parts, ctx, out) {
            // The rows do not fit the column's type.
            Err(error) if error.kind() == ErrorKind::InvalidArgument => widened(field, parts, ctx, out)?,
            joined => joined.map_err(|error| in_column(field, error))?,
        };
        fields.push(Field::clone(field).with_data_type(column.data_type().clone()));
        columns.push(column);
    }
    DeviceRecordBatch::from_parts(
        Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone())),
        columns,
        rows,
    )
}

/// Concatenates a column's parts, with every buffer on `out`. `concat` alone would leave dictionaries, and the bytes
/// that views point to, in the parts' temporary memory.
fn joined(parts: &[DeviceArray], ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    match has_views(parts[0].data_type()) {
        true => compact_sharing_dictionaries(&concat(parts, ctx, ctx.temp())?, ctx, out),
        false => concat(parts, ctx, out),
    }?
    .ensure_on(ctx, out)
}

/// Concatenates the parts through the host, since an upload can give a column a wider type.
fn widened(field: &Field, parts: Vec<DeviceArray>, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    let (schema, mut downloader) = (Arc::new(Schema::new(vec![field.clone()])), Downloader::default());
    let steps = parts.into_iter().map(|part| {
        let rows = part.len();
        let part =
            downloader.download(&DeviceRecordBatch::from_parts(schema.clone(), vec![part], rows)?, ctx)?;
        Ok((rows, vec![part.columns().into()]))
    });
    let upload = TableUpload::new(schema.clone(), None, ctx, out)?.widening().append(steps, |_| Ok(()))?;
    Ok(upload.finish(&mut Default::default())?.columns()[0].clone())
}

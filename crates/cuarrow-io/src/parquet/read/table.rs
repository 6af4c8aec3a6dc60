//! The files of a table, and the columns that are read from them.

use std::sync::Arc;

use arrow_schema::{Field, Schema, SchemaRef};
use cuarrow_base::map_on_cores;
use cuarrow_column::parts::in_column;
use cuarrow_memory::Result;

use super::column::Column;
use super::common_type::common_field;
use super::file::ParquetFile;
use crate::parquet::catching_panics;
use crate::partitions::FolderColumn;
use crate::read_options::{ColumnOrigin, ReadOptions, positions_in_later_file};
use crate::source::{Input, cannot_read};

/// Opening a file takes about as long as reading this many bytes.
const OPEN_OVERHEAD_BYTES: usize = 256 << 10;

pub(super) struct Table {
    pub(super) files: Vec<Arc<ParquetFile>>,
    pub(super) schema: SchemaRef,
    pub(super) columns: Vec<TableColumn>,
}

#[derive(Clone)]
pub(super) enum TableColumn {
    /// The column as each file stores it.
    Stored(Arc<[Column]>),
    Folder(FolderColumn),
}

impl Table {
    /// Reads every footer. Also returns how many of the columns were asked for.
    pub(super) fn open(
        inputs: Vec<Input>,
        folder_columns: &[FolderColumn],
        options: &ReadOptions,
    ) -> Result<(Self, usize)> {
        let open = |Input { name, source, .. }| {
            ParquetFile::open(&name, source, options.is_stopped).map_err(|error| cannot_read(&name, error))
        };
        // Waiting for a pipe must not block threads that the whole process shares. A size of zero keeps the work on
        // this thread.
        let has_pipe = inputs.iter().any(|input| input.source.may_block());
        let footer_bytes = if has_pipe { 0 } else { inputs.len() * OPEN_OVERHEAD_BYTES };
        let files = map_on_cores(inputs, footer_bytes, open).into_iter().map(|file| file.map(Arc::new));
        let files = files.collect::<Result<Vec<_>>>()?;
        let first = &files[0];
        let (origins, requested_count) = options
            .choose_columns(&first.names, folder_columns)
            .map_err(|error| cannot_read(&first.name, error))?;

        let stored = ColumnOrigin::positions(&origins);
        let columns_of = |file: &Arc<ParquetFile>| {
            let positions =
                positions_in_later_file(&first.names, &stored, &file.names, options.columns.is_none())?;
            let column = |position| {
                open_column(file, position, file.stored.as_ref().map(|stored| stored.field(position)))
            };
            positions.into_iter().map(column).collect::<Result<Vec<_>>>()
        };
        let by_file = map_on_cores(&files, footer_bytes, |file| {
            columns_of(file).map_err(|error| cannot_read(&file.name, error))
        });
        let mut by_file =
            by_file.into_iter().map(|columns| columns.map(Vec::into_iter)).collect::<Result<Vec<_>>>()?;

        let (mut fields, mut columns) = (Vec::new(), Vec::new());
        for origin in origins {
            if let ColumnOrigin::Folder(folder_column) = origin {
                fields.push(folder_column.field.clone());
                columns.push(TableColumn::Folder(folder_column));
                continue;
            }
            let file_columns: Vec<_> = by_file.iter_mut().filter_map(Iterator::next).collect();
            let field =
                file_columns[1..].iter().try_fold(file_columns[0].field.clone(), |field, other| {
                    common_field(&field, &other.field)
                        .map_err(|error| cannot_read(&other.file.name, in_column(&field, error)))
                })?;
            // If a file's column has another type, open it again, so that the decoder makes the table's kind of string
            // or list directly.
            let as_common = |column: Column| match column.field.data_type() == field.data_type() {
                true => Ok(column),
                false => open_column(&column.file, column.position, Some(&field))
                    .map_err(|error| cannot_read(&column.file.name, error)),
            };
            let file_columns = file_columns.into_iter().map(as_common).collect::<Result<Arc<[_]>>>()?;
            fields.push(field);
            columns.push(TableColumn::Stored(file_columns));
        }
        let schema = Arc::new(Schema::new_with_metadata(fields, first.metadata.clone()));
        Ok((Self { files, schema, columns }, requested_count))
    }
}

fn open_column(file: &Arc<ParquetFile>, position: usize, stored: Option<&Field>) -> Result<Column> {
    catching_panics("its type cannot be read", || Column::new(file, position, stored))
        .map_err(|error| in_column(&file.names[position], error))
}

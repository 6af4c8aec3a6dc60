//! The files of a table, the columns that are read from them, and the row groups.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use cuarrow_base::map_on_cores;
use cuarrow_column::parts::in_column;
use cuarrow_compute::pruning::may_match;
use cuarrow_memory::{ErrorKind, Result};

use super::chunks::{Cutter, Limits};
use super::column::Column;
use super::common::common_field;
use super::file::ParquetFile;
use super::statistics::bounds_of;
use crate::parquet::catching_panics;
use crate::parquet::schema::with_leaves;
use crate::read::partitions::Partition;
use crate::read::source::{Input, cannot_read};
use crate::read::{Origin, ReadOptions, same_columns};
use crate::{invalid_data, unsupported};

/// Opening a file takes about as long as reading this many bytes.
const FOOTER: usize = 256 << 10;

pub(super) struct Table {
    pub(super) files: Vec<Arc<ParquetFile>>,
    pub(super) schema: SchemaRef,
    pub(super) columns: Vec<TableColumn>,
}

#[derive(Clone)]
pub(super) enum TableColumn {
    /// The column of each file.
    Stored(Arc<[Column]>),
    Folder(Partition),
}

/// A row group of which some rows are read.
pub(super) struct Group {
    pub(super) file: usize,
    /// Its position in the file.
    pub(super) position: usize,
    pub(super) rows: usize,
    pub(super) wanted: Range<usize>,
    /// How many rows are read before it.
    pub(super) first_row: usize,
}

impl Table {
    /// Reads every footer. Also returns how many of the columns were asked for.
    pub(super) fn open(
        inputs: Vec<Input>,
        partitions: &[Partition],
        options: &ReadOptions,
    ) -> Result<(Self, usize)> {
        let open = |Input { name, place, .. }| {
            ParquetFile::open(&name, place, options.is_stopped).map_err(|error| cannot_read(&name, error))
        };
        // A wait for a pipe must not hold up threads that the whole process shares.
        let has_pipe = inputs.iter().any(|input| input.place.may_wait());
        let footer_bytes = if has_pipe { 0 } else { inputs.len() * FOOTER };
        let files = map_on_cores(inputs, footer_bytes, open).into_iter().map(|file| file.map(Arc::new));
        let files = files.collect::<Result<Vec<_>>>()?;
        let first = &files[0];
        let (origins, asked_for) =
            options.choose(&first.names, partitions).map_err(|error| cannot_read(&first.name, error))?;

        let stored = Origin::positions(&origins);
        let columns_of = |file: &Arc<ParquetFile>| {
            let positions = same_columns(&first.names, &stored, &file.names, options.columns.is_none())?;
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
            if let Origin::Folder(partition) = origin {
                fields.push(partition.field.clone());
                columns.push(TableColumn::Folder(partition));
                continue;
            }
            let own: Vec<_> = by_file.iter_mut().filter_map(Iterator::next).collect();
            let field = own[1..].iter().try_fold(own[0].field.clone(), |field, other| {
                common_field(&field, &other.field)
                    .map_err(|error| cannot_read(&other.file.name, in_column(&field, error)))
            })?;
            // The decoder can make the table's kind of string or list straight away.
            let as_common = |column: Column| match column.field.data_type() == field.data_type() {
                true => Ok(column),
                false => open_column(&column.file, column.position, Some(&field))
                    .map_err(|error| cannot_read(&column.file.name, error)),
            };
            let own = own.into_iter().map(as_common).collect::<Result<Arc<[_]>>>()?;
            fields.push(with_int96_unit(field, &own, &files, options)?);
            columns.push(TableColumn::Stored(own));
        }
        let schema = Arc::new(Schema::new_with_metadata(fields, first.metadata.clone()));
        Ok((Self { files, schema, columns }, asked_for))
    }

    /// The row groups that have rows in the shard, and that the filter does not rule out.
    pub(super) fn groups(&self, options: &ReadOptions) -> Result<Vec<Arc<Group>>> {
        let (mut groups, mut all_rows) = (Vec::new(), 0_usize);
        for (index, file) in self.files.iter().enumerate() {
            let count = file.footer.num_row_groups();
            let bounds = |name: &str| bounds_of(self, self.schema.index_of(name).ok()?, index);
            let matches = options
                .filter
                .as_ref()
                .map_or_else(|| vec![true; count], |filter| may_match(filter, count, &bounds));
            for (position, group) in file.footer.row_groups().iter().enumerate() {
                let rows = usize::try_from(group.num_rows());
                let rows = rows.map_err(|_| {
                    cannot_read(&file.name, invalid_data("a row group has a negative number of rows"))
                })?;
                let first = all_rows;
                all_rows = all_rows
                    .checked_add(rows)
                    .filter(|&rows| rows >> 63 == 0)
                    .ok_or_else(|| unsupported("the table has 2^63 rows or more"))?;
                groups.extend(matches[position].then_some((index, position, first..all_rows)));
            }
        }
        let (share, mut first_row) = (options.share_of(all_rows), 0);
        let group = |(file, position, rows): (_, _, Range<usize>)| {
            let wanted = share.start.clamp(rows.start, rows.end) - rows.start
                ..share.end.clamp(rows.start, rows.end) - rows.start;
            first_row += wanted.len();
            (!wanted.is_empty()).then(|| {
                Arc::new(Group {
                    file,
                    position,
                    rows: rows.len(),
                    first_row: first_row - wanted.len(),
                    wanted,
                })
            })
        };
        Ok(groups.into_iter().filter_map(group).collect())
    }
}

fn open_column(file: &Arc<ParquetFile>, position: usize, stored: Option<&Field>) -> Result<Column> {
    catching_panics("its type cannot be read", || Column::new(file, position, stored))
        .map_err(|error| in_column(&file.names[position], error))
}

/// Gives a column's INT96 timestamps microseconds, if some do not fit nanoseconds. Only decoding them all can tell: their
/// statistics have no order.
fn with_int96_unit(
    field: Field,
    columns: &Arc<[Column]>,
    files: &[Arc<ParquetFile>],
    options: &ReadOptions,
) -> Result<Field> {
    let Some(column) = columns.iter().find(|column| column.int96_leaves().any(|is_int96| is_int96)) else {
        return Ok(field);
    };
    let schema = Arc::new(Schema::new(vec![field.clone()]));
    let alone =
        Arc::new(Table { files: files.into(), schema, columns: vec![TableColumn::Stored(columns.clone())] });
    let mut cutter = Cutter::start(alone.clone(), alone.groups(&ReadOptions::new())?, super::SCAN_WINDOW)?;
    loop {
        options.check_not_stopped()?;
        match cutter.next(Limits { rows: usize::MAX, bytes: super::SCAN_BATCH, ends_at_dictionaries: false })
        {
            Ok(Some(_)) => {}
            Err(error) if error.kind() == ErrorKind::Arithmetic => break,
            // Any other error comes again if those rows are read.
            Ok(None) | Err(_) => return Ok(field),
        }
    }
    let mut are_int96 = column.int96_leaves();
    Ok(with_leaves(&field, &mut |leaf| match are_int96.next() {
        Some(true) => leaf.clone().with_data_type(DataType::Timestamp(TimeUnit::Microsecond, None)),
        _ => leaf.clone(),
    }))
}

//! The options of a read, and the columns and rows that they select.

use std::ops::Range;

use arrow_schema::{Field, Fields, Schema};
use cuarrow_column::parts::ColumnNames;
use cuarrow_compute::Expr;
use cuarrow_compute::pruning::referenced_columns;
use cuarrow_memory::{Error, ErrorKind, Result};

use crate::error::invalid_argument;
use crate::partitions::FolderColumn;

/// The options of [`read`](crate::read()) and [`scan`](crate::scan()).
#[derive(Clone, Debug)]
#[must_use]
pub struct ReadOptions {
    pub(crate) columns: Option<Vec<String>>,
    pub(crate) filter: Option<Expr>,
    pub(crate) batch_rows: Option<usize>,
    pub(crate) shard: (usize, usize),
    pub(crate) shows_progress: Option<bool>,
    pub(crate) is_stopped: fn() -> bool,
}

impl Default for ReadOptions {
    fn default() -> Self {
        Self {
            columns: None,
            filter: None,
            batch_rows: None,
            shard: (0, 1),
            shows_progress: None,
            is_stopped: || false,
        }
    }
}

impl ReadOptions {
    /// Reads every row and column.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads only the columns with these names, in this order.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Keeps the rows in which `filter` is true. It may use any of the source's columns. A Parquet row group is not read if
    /// its statistics, or its folders, rule it out.
    pub fn filter(self, filter: Expr) -> Self {
        Self { filter: Some(filter), ..self }
    }

    /// The most rows in a batch of a scan. By default, Parquet gives batches of about 16 MiB, and Arrow gives the
    /// file's own batches.
    pub fn batch_rows(self, rows: usize) -> Self {
        Self { batch_rows: Some(rows), ..self }
    }

    /// Divides the rows into `count` even shards, and reads the shard at `index`, counting from zero. Each row is in
    /// exactly one shard.
    pub fn shard(self, index: usize, count: usize) -> Self {
        Self { shard: (index, count), ..self }
    }

    /// Whether a long load shows its progress, if standard error is a terminal. By default, only `read` does.
    pub fn progress(self, is_shown: bool) -> Self {
        Self { shows_progress: Some(is_shown), ..self }
    }

    /// Fails with [`ErrorKind::Aborted`] once `is_stopped` returns true. It is called on the reading thread: between
    /// batches, and when a signal interrupts a wait for a pipe.
    pub fn stop_if(self, is_stopped: fn() -> bool) -> Self {
        Self { is_stopped, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match (self.batch_rows, self.shard) {
            (Some(0), _) => Err(invalid_argument("a batch must have at least one row")),
            (_, (index, count)) if index >= count => {
                Err(invalid_argument(format!("there is no shard {index} of {count}: the first is 0")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_not_stopped(&self) -> Result<()> {
        if (self.is_stopped)() { Err(Error::new(ErrorKind::Aborted, "the read was stopped")) } else { Ok(()) }
    }

    /// The shard's rows of a batch that has `rows` rows and follows `before` others. The shard gets as many rows as it
    /// would if the table's rows were dealt to the shards in turn.
    pub(crate) fn shard_of_batch(&self, before: usize, rows: usize) -> Range<usize> {
        let (count, before) = (self.shard.1 as u128, before as u128);
        // How many of the first rows go to the shards below `index`.
        let below = |index: u128, first: u128| first / count * index + (first % count).min(index);
        let start = |index: usize| {
            (below(index as u128, before + rows as u128) - below(index as u128, before)) as usize
        };
        start(self.shard.0)..start(self.shard.0 + 1)
    }

    /// The shard's rows of a table that has this many rows.
    #[cfg(feature = "parquet")]
    pub(crate) fn shard_of_table(&self, rows: usize) -> Range<usize> {
        let (index, count) = self.shard;
        let start = |index: usize| (rows as u128 * index as u128 / count as u128) as usize;
        start(index)..start(index + 1)
    }

    /// Chooses the columns to read, given the columns that a file stores. The columns that were asked for come first,
    /// followed by any others that the filter needs. Also returns how many were asked for.
    pub(crate) fn choose_columns(
        &self,
        stored: &Fields,
        folder_columns: &[FolderColumn],
    ) -> Result<(Vec<ColumnOrigin>, usize)> {
        // Some writers put a folder's column in the files too.
        let added =
            folder_columns.iter().filter(|folder_column| stored.find(folder_column.field.name()).is_none());
        let origins: Vec<_> = (0..stored.len())
            .map(ColumnOrigin::Stored)
            .chain(added.clone().cloned().map(ColumnOrigin::Folder))
            .collect();
        let fields = stored
            .iter()
            .map(|field| Field::clone(field))
            .chain(added.map(|folder_column| folder_column.field.clone()));
        let all = Schema::new(fields.collect::<Vec<_>>());
        let mut positions = match &self.columns {
            Some(names) => ColumnNames::of(&all).positions(names)?,
            None => (0..origins.len()).collect(),
        };
        let requested_count = positions.len();
        let mut needed: Vec<_> = self.filter.iter().flat_map(referenced_columns).map(String::from).collect();
        needed.sort();
        needed.dedup();
        for position in
            ColumnNames::of(&all).positions(&needed).map_err(|error| error.context("the filter"))?
        {
            if !positions.contains(&position) {
                positions.push(position);
            }
        }
        Ok((positions.into_iter().map(|position| origins[position].clone()).collect(), requested_count))
    }
}

/// Where a column comes from.
#[derive(Clone)]
pub(crate) enum ColumnOrigin {
    /// The column at this position in the first file.
    Stored(usize),
    /// A column that comes from the names of folders.
    Folder(FolderColumn),
}

impl ColumnOrigin {
    /// The positions, in the first file, of the columns that are stored in files.
    pub(crate) fn positions(origins: &[Self]) -> Vec<usize> {
        origins
            .iter()
            .filter_map(|origin| if let Self::Stored(position) = origin { Some(*position) } else { None })
            .collect()
    }
}

/// Takes the positions of the `wanted` columns in the first file, and returns their positions in a later file. If
/// `has_all_columns` is set, the later file may have no other columns.
pub(crate) fn positions_in_later_file(
    first: &Fields,
    wanted: &[usize],
    later: &Fields,
    has_all_columns: bool,
) -> Result<Vec<usize>> {
    let names = |fields: &Fields| fields.iter().map(|field| field.name().clone()).collect::<Vec<_>>();
    if names(first) == names(later) {
        return Ok(wanted.into());
    }
    let positions = ColumnNames::of(&Schema::new(later.clone()))
        .positions(wanted.iter().map(|&position| first[position].name()))?;
    match later.iter().find(|field| has_all_columns && first.find(field.name()).is_none()) {
        Some(extra) => Err(invalid_argument(format!(
            "it has the column {:?}, which the first file lacks: name the columns to read",
            extra.name()
        ))),
        None => Ok(positions),
    }
}

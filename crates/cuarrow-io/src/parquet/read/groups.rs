//! Choosing the row groups of a table that are read.

use std::ops::Range;
use std::sync::Arc;

use cuarrow_compute::pruning::may_match;
use cuarrow_memory::Result;

use super::statistics::bounds_of;
use super::table::Table;
use crate::error::{invalid_data, unsupported};
use crate::read_options::ReadOptions;
use crate::source::cannot_read;

/// A row group of which some rows are read.
pub(super) struct RowGroup {
    pub(super) file: usize,
    /// The row group's position in its file.
    pub(super) position: usize,
    pub(super) rows: usize,
    pub(super) wanted: Range<usize>,
    /// The number of rows that are read from earlier row groups.
    pub(super) first_row: usize,
}

impl Table {
    /// The row groups that have rows in the shard, and that the filter does not rule out.
    pub(super) fn groups(&self, options: &ReadOptions) -> Result<Vec<Arc<RowGroup>>> {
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
        let (share, mut first_row) = (options.shard_of_table(all_rows), 0);
        let group = |(file, position, rows): (_, _, Range<usize>)| {
            let wanted = share.start.clamp(rows.start, rows.end) - rows.start
                ..share.end.clamp(rows.start, rows.end) - rows.start;
            first_row += wanted.len();
            (!wanted.is_empty()).then(|| {
                Arc::new(RowGroup {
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

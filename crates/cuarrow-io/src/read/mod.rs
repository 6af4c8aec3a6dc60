//! Reading tables: the public calls, and the scan that they start.

mod arrow;
mod join;
mod progress;
mod scan;

use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{ExecContext, Resource, Result};

pub use self::scan::Scan;
use crate::read_options::ReadOptions;
use crate::source::Source;

/// Reads a whole table as one batch. The content decides the format: Parquet, an Arrow file or an Arrow stream.
///
/// A column that outgrows its type gets a wider one, such as `LargeUtf8` for over 2 GiB of `Utf8`.
pub fn read(source: impl Into<Source>, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
    ReadOptions::new().read(source, ctx, out)
}

/// Reads a table batch by batch. The host holds only a few batches at a time, however large the table is.
pub fn scan(source: impl Into<Source>, ctx: &ExecContext, out: &Resource) -> Result<Scan> {
    ReadOptions::new().scan(source, ctx, out)
}

impl ReadOptions {
    /// As [`read`], with these options.
    pub fn read(
        self,
        source: impl Into<Source>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let options = Self { batch_rows: None, shows_progress: self.shows_progress.or(Some(true)), ..self };
        Scan::open(source.into(), options, true, ctx, out)?.read_all()
    }

    /// As [`scan()`], with these options.
    pub fn scan(self, source: impl Into<Source>, ctx: &ExecContext, out: &Resource) -> Result<Scan> {
        Scan::open(source.into(), self, false, ctx, out)
    }
}

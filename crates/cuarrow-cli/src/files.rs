//! Loading the file, folder or pipe that an argument names.

use std::io;
use std::path::Path;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::io::{ReadOptions, Scan, Source};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};

/// In place of a path, this stands for standard input or output.
pub const STANDARD_STREAM: &str = "-";

pub struct Table {
    pub schema: SchemaRef,
    pub batches: Vec<DeviceRecordBatch>,
}

#[derive(clap::Args)]
pub struct Batching {
    /// The most rows in a batch [default: about 16 MiB of Parquet, or the batches in an Arrow file]
    #[arg(long, value_name = "ROWS")]
    batch_rows: Option<usize>,
}

impl Batching {
    /// Starts reading the file. A long scan shows its progress on a terminal.
    pub fn scan(&self, path: &Path, ctx: &ExecContext, out: &Resource) -> Result<Scan> {
        let source =
            if path == STANDARD_STREAM { Source::reader("standard input", io::stdin()) } else { path.into() };
        let options = self.batch_rows.into_iter().fold(ReadOptions::new(), ReadOptions::batch_rows);
        options.progress(true).scan(source, ctx, out)
    }
}

impl Table {
    /// Reads all the batches. A long load shows its progress on a terminal.
    pub fn load(source: Source, options: ReadOptions, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let scan = options.progress(true).scan(source, ctx, out)?;
        Ok(Self { schema: scan.schema(), batches: scan.collect::<Result<_>>()? })
    }
}

/// The name of the table that a file or a folder becomes.
pub fn table_name(path: &Path) -> Result<String> {
    let name = match path.extension() {
        _ if path == STANDARD_STREAM => Some("stdin".as_ref()),
        // Spark gives its folders the extension `.parquet`. Any other dot is part of a folder's name.
        Some(extension) if path.is_dir() && extension != "parquet" => path.file_name(),
        _ => path.file_stem(),
    };
    let name = name.ok_or_else(|| {
        Error::new(ErrorKind::InvalidArgument, format!("{path:?} does not end in a name for its table"))
    })?;
    Ok(name.to_string_lossy().into_owned())
}

//! `cuarrow get`.

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use cuarrow::arrow::array::Array;
use cuarrow::arrow::error::ArrowError;
use cuarrow::column::parts::{Downloader, in_column};
use cuarrow::io::{Compression, Format, WriteOptions};
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};
use cuarrow_base::Count;

use crate::client::ServerOptions;
use crate::display::formatter;
use crate::files::STANDARD_STREAM;
use crate::grid::grid;

/// In the printed table, a longer value is cut short. JSON has it whole.
const MAX_CELL_CHARS: usize = 40;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    server: ServerOptions,
    /// The table
    name: String,
    /// Only these columns, in this order
    #[arg(long, value_delimiter = ',', value_name = "a,b")]
    columns: Option<Vec<String>>,
    /// Write the whole table to a file: .arrow, .arrows (a stream) or .parquet. Or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// parquet, arrow or arrows [default: the file's extension, or arrows for standard output]
    #[arg(long)]
    format: Option<Format>,
    /// none, snappy, gzip, brotli, lz4 or zstd [default: snappy for Parquet, none for Arrow]
    #[arg(long)]
    compression: Option<Compression>,
    /// How many rows to print
    #[arg(short = 'n', long, default_value_t = 10, conflicts_with = "output")]
    rows: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let read = options.server.client("get").read(&options.name);
    let receiver = options.columns.iter().fold(read, |read, columns| read.columns(columns)).open()?;
    let (schema, ctx) = (receiver.schema(), ExecContext::new(receiver.device())?);
    let Some(path) = &options.output else {
        if options.format.is_some() || options.compression.is_some() {
            return Err(Error::new(ErrorKind::InvalidArgument, "--format and --compression need -o"));
        }
        return crate::print(&first_rows(receiver, options.rows, &ctx)?, options.server.json);
    };
    let writing = options.format.into_iter().fold(WriteOptions::new(), WriteOptions::format);
    let writing = options.compression.into_iter().fold(writing, WriteOptions::compression);
    if !is_standard_output(path) {
        let rows = writing.write(path, schema, receiver, &ctx)?;
        return crate::print(&Written { file: path.display().to_string(), rows }, options.server.json);
    } else if io::stdout().is_terminal() {
        return Err(Error::new(
            ErrorKind::InvalidArgument,
            "standard output is a terminal: send it to a file or a pipe",
        ));
    }
    // Print no report, since it would corrupt the table on standard output.
    writing.write_to(io::stdout(), schema, receiver, &ctx).map(drop)
}

fn is_standard_output(path: &Path) -> bool {
    path == STANDARD_STREAM || path == "/dev/stdout"
}

#[derive(serde::Serialize)]
struct Written {
    file: String,
    rows: usize,
}

impl fmt::Display for Written {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "wrote {} rows to {:?}", Count(self.rows), self.file)
    }
}

/// Each value as text, or null.
#[derive(serde::Serialize)]
struct Rows {
    columns: Vec<String>,
    rows: Vec<Vec<Option<String>>>,
}

fn first_rows(mut receiver: Receiver, max_rows: usize, ctx: &ExecContext) -> Result<Rows> {
    let mut shown = Rows {
        columns: receiver.schema().fields().iter().map(|field| field.name().clone()).collect(),
        rows: vec![],
    };
    let mut downloader = Downloader::default();
    while shown.rows.len() < max_rows
        && let Some(batch) = receiver.recv()?
    {
        let batch =
            downloader.download(&batch.slice(0, batch.num_rows().min(max_rows - shown.rows.len()))?, ctx)?;
        let mut rows = vec![Vec::new(); batch.num_rows()];
        for (column, field) in batch.columns().iter().zip(batch.schema_ref().fields()) {
            let failed =
                |cause| Error::new(ErrorKind::Unsupported, "it cannot be printed").with_source(cause);
            let cells = cells(column).map_err(|cause| in_column(field, failed(cause)))?;
            rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell));
        }
        shown.rows.extend(rows);
    }
    Ok(shown)
}

/// The text of each of a column's values, or `None` for a null.
fn cells(column: &dyn Array) -> Result<Vec<Option<String>>, ArrowError> {
    let (formatter, nulls) = (formatter(column)?, column.logical_nulls());
    let text = |row| formatter.value(row).try_to_string();
    (0..column.len())
        .map(|row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then(|| text(row)).transpose())
        .collect()
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cell = |value: &Option<String>| match value.as_deref().unwrap_or("null") {
            long if long.chars().count() > MAX_CELL_CHARS => {
                long.chars().take(MAX_CELL_CHARS - 1).chain(['…']).collect()
            }
            short => short.to_owned(),
        };
        f.write_str(&grid(
            [self.columns.clone()]
                .into_iter()
                .chain(self.rows.iter().map(|row| row.iter().map(cell).collect())),
        ))
    }
}

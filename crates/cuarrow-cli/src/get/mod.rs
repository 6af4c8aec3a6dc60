//! `cuarrow get`.

mod output;

use std::fmt;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use cuarrow::arrow::array::Array;
use cuarrow::arrow::ipc::writer::FileWriter;
use cuarrow::arrow::util::display::{ArrayFormatter, FormatOptions};
use cuarrow::column::__private::Unified;
use cuarrow::memory::__private::Count;
use cuarrow::prelude::*;
use cuarrow::{Error, ErrorKind, Result};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use self::output::Output;
use crate::grid::grid;
use crate::table::quietly;
use crate::tables::Place;

/// A longer value is cut, where it is printed in a column.
const LONGEST_CELL: usize = 40;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// The table
    name: String,
    /// Only these columns, in this order
    #[arg(long, value_delimiter = ',', value_name = "a,b")]
    columns: Option<Vec<String>>,
    /// Write the whole table to a file: .arrow, .arrows (a stream) or .parquet
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many rows to print
    #[arg(short = 'n', long, default_value_t = 10, conflicts_with = "output")]
    rows: usize,
}

enum Format {
    File,
    Stream,
    Parquet,
}

pub fn run(options: &Options) -> Result<()> {
    let target =
        options.output.as_deref().map(|path| format_of(path).map(|format| (path, format))).transpose()?;
    let read = options.place.client("get").read(&options.name);
    let receiver = options.columns.iter().fold(read, |read, columns| read.columns(columns)).open()?;
    let ctx = ExecContext::new(receiver.device())?;
    let Some((path, format)) = target else {
        return crate::print(&first_rows(receiver, options.rows, &ctx)?, options.place.json);
    };
    let rows = Output::create(path).and_then(|output| {
        write(receiver, format, &output, &ctx).and_then(|rows| output.commit().map(|()| rows))
    });
    let rows = rows.map_err(|error| error.context(format!("cannot write {path:?}")))?;
    crate::print(&Written { file: path.display().to_string(), rows }, options.place.json)
}

fn format_of(path: &Path) -> Result<Format> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("arrow") => Ok(Format::File),
        Some("arrows") => Ok(Format::Stream),
        Some("parquet") => Ok(Format::Parquet),
        _ => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("{path:?} must end in .arrow, .arrows or .parquet"),
        )),
    }
}

/// Returns the number of rows.
fn write(receiver: Receiver, format: Format, output: &Output, ctx: &ExecContext) -> Result<usize> {
    // The batches stay in the server's memory. Only one at a time comes to the host.
    let (schema, file) = (receiver.schema(), BufWriter::new(output.file()));
    let batches = receiver.collect::<Result<Vec<_>>>()?;
    let failed = "it cannot be encoded";
    match format {
        Format::Stream => {
            let mut writer = IpcWriter::stream(file, schema, Default::default())?;
            batches.iter().try_for_each(|batch| writer.write(batch, ctx))?;
            writer.finish()?;
        }
        Format::File => {
            let unified = Unified::batches(&batches, ctx).map_err(|error| {
                error
                    .context("an .arrow file has one dictionary for each column, which .arrows does not need")
            })?;
            let mut writer = quietly(failed, || FileWriter::try_new(file, &schema))?;
            for batch in unified {
                let batch = batch?;
                quietly(failed, || writer.write(&batch))?;
            }
            quietly(failed, || writer.finish())?;
        }
        Format::Parquet => {
            let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
            let mut writer = quietly(failed, || Ok(ArrowWriter::try_new(file, schema, Some(properties))?))?;
            for batch in &batches {
                let batch = batch.to_host(ctx)?;
                quietly(failed, || Ok(writer.write(&batch)?))?;
            }
            quietly(failed, || Ok(writer.into_inner()?.into_inner().map_err(|error| error.into_error())?))?;
        }
    }
    Ok(batches.iter().fold(0, |rows, batch| batch.num_rows().saturating_add(rows)))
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

fn first_rows(mut receiver: Receiver, most: usize, ctx: &ExecContext) -> Result<Rows> {
    let mut shown = Rows {
        columns: receiver.schema().fields().iter().map(|field| field.name().clone()).collect(),
        rows: vec![],
    };
    while shown.rows.len() < most
        && let Some(batch) = receiver.recv()?
    {
        let batch = batch.slice(0, batch.num_rows().min(most - shown.rows.len()))?.to_host(ctx)?;
        let mut rows = vec![Vec::new(); batch.num_rows()];
        for column in batch.columns() {
            let (options, nulls) = (FormatOptions::new().with_null("null"), column.logical_nulls());
            let formatter =
                quietly("a column cannot be printed", || ArrayFormatter::try_new(column, &options))?;
            for (row, cells) in rows.iter_mut().enumerate() {
                cells.push(
                    nulls
                        .as_ref()
                        .is_none_or(|nulls| nulls.is_valid(row))
                        .then(|| formatter.value(row).to_string()),
                );
            }
        }
        shown.rows.extend(rows);
    }
    Ok(shown)
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cell = |value: &Option<String>| match value.as_deref().unwrap_or("null") {
            long if long.chars().count() > LONGEST_CELL => {
                long.chars().take(LONGEST_CELL - 1).chain(['…']).collect()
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

//! The demo's table, which both of its processes read.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use cuarrow::Result;
use cuarrow::io::{ReadOptions, Source};
use cuarrow::memory::IoContext;
use cuarrow::prelude::*;
use tempfile::NamedTempFile;

use crate::files::{STANDARD_STREAM, Table};

/// The flights that left New York in January 2013.
const SAMPLE: &[u8] = include_bytes!("../../sample.parquet");
/// Small enough that even the sample has several hand-overs to time.
const BATCH_ROWS: usize = 8192;

/// Loads the file or, with no path, the sample that is built into the command.
pub fn load(path: Option<&Path>, ctx: &ExecContext, out: &Resource) -> Result<Table> {
    let source = path.map_or_else(|| Source::reader("the sample table", SAMPLE), Source::from);
    Table::load(source, ReadOptions::new().batch_rows(BATCH_ROWS), ctx, out)
}

/// Copies a pipe to a temporary file, since both processes must read it. Returns `None` for any other path.
pub fn copy_if_pipe(path: &Path) -> Result<Option<NamedTempFile>> {
    let copy = || {
        let mut pipe: Box<dyn Read> = match path.metadata() {
            _ if path == STANDARD_STREAM => Box::new(io::stdin()),
            // The second process has another standard input.
            Ok(found) if path == "/dev/stdin" || !found.is_file() && !found.is_dir() => {
                Box::new(File::open(path)?)
            }
            _ => return Ok(None),
        };
        let mut copy = NamedTempFile::new()?;
        io::copy(&mut pipe, &mut copy).map(|_| Some(copy))
    };
    copy().io_context(format_args!("cannot copy {path:?} to a temporary file"))
}

//! The first rows of a column as text, for `repr`. `cuarrow/_display.py` escapes the text and lays it out.

mod cell;
mod source;

use cuarrow::Result;
use pyo3::prelude::*;

use self::cell::Cell;
use self::source::{OnDevice, Source};
use crate::array::Array;
use crate::error::Raises;
use crate::host::HostArray;
use crate::place::context;
use crate::waiting::{detached, wait_for_inputs};

#[derive(FromPyObject)]
pub enum Column {
    Device(Py<Array>),
    Host(Py<HostArray>),
}

/// Up to `rows` values as text. A text stops soon after `width` characters, and the rest of its value is not read.
///
/// Strings inside a nested value are always in quotes. With `quotes`, so is a string that is the whole value.
#[pyfunction]
pub fn preview(
    py: Python<'_>,
    column: Column,
    rows: usize,
    width: usize,
    quotes: bool,
) -> Raises<Vec<String>> {
    fn cells(column: &impl Source, rows: usize, width: usize, quotes: bool) -> Result<Vec<String>> {
        (0..rows.min(column.len())).map(|row| Cell::of(column, row, width, quotes)).collect()
    }
    detached(py, || match &column {
        Column::Host(column) => cells(&column.get().array.to_data(), rows, width, quotes),
        Column::Device(column) => {
            let array = &column.get().array;
            let ctx = context(array.device(), None, None)?;
            wait_for_inputs(ctx.stream(), array)?;
            cells(&OnDevice { array, ctx: &ctx }, rows, width, quotes)
        }
    })
}

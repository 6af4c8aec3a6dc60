//! ReadArguments and writing files. `cuarrow/io.py` has the public functions.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use cuarrow::io::{ReadOptions, Source, WriteOptions};
use cuarrow::{Error, ErrorKind};
use pyo3::exceptions::{PyBlockingIOError, PyTypeError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::batch::RecordBatch;
use crate::closable::Closable;
use crate::device::{Device, ExecContext};
use crate::error::Raises;
use crate::expression::Expr;
use crate::interpreter::{Any, call};
use crate::place::context_and_output;
use crate::resources::Resource;
use crate::types::{Schema, describe_columns, schema_from};
use crate::waiting::{detached, is_interrupted, raise_later};

/// A Python object with `read` or `write`.
struct FileObject(Py<PyAny>);

/// Runs Python code from a call that is [`detached`]. If it raises, that is what the call raises.
fn attached<T>(work: impl FnOnce(Python<'_>) -> PyResult<T>) -> io::Result<T> {
    Python::attach(work).map_err(|raised| {
        raise_later(raised);
        io::Error::other("Python raised an exception")
    })
}

impl Read for FileObject {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        /// Python makes a new object for each read.
        const MOST: usize = 16 << 20;
        attached(|py| {
            let given = call(&self.0.bind(py).getattr("read")?, (target.len().min(MOST),))?;
            let bytes = given.extract::<PyBackedBytes>().ok().filter(|bytes| bytes.len() <= target.len());
            let bytes = bytes.ok_or_else(|| {
                PyTypeError::new_err(format!(
                    "the file must be open in binary mode, but read() gave {}",
                    given.get_type()
                ))
            })?;
            target[..bytes.len()].copy_from_slice(&bytes);
            Ok(bytes.len())
        })
    }
}

impl Write for FileObject {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        attached(|py| {
            let written = call(&self.0.bind(py).getattr("write")?, (PyBytes::new(py, bytes),))?;
            match written.extract::<usize>() {
                Ok(written) => Ok(written.min(bytes.len())),
                Err(_) if self.0.bind(py).is_instance(&py.import("io")?.getattr("RawIOBase")?)? => {
                    Err(PyBlockingIOError::new_err("the file does not block, and has no room"))
                }
                // Many other objects return nothing, and always take everything.
                Err(_) => Ok(bytes.len()),
            }
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        attached(|py| {
            self.0.bind(py).getattr_opt("flush")?.map_or(Ok(()), |flush| call(&flush, ()).map(drop))
        })
    }
}

/// What `read` and `scan` share. The source is a path, a list of paths, or a file object and its name.
#[derive(FromPyObject)]
pub struct ReadArguments<'py>(
    Origin,
    Option<Vec<String>>,
    Option<PyRef<'py, Expr>>,
    Option<usize>,
    Option<(usize, usize)>,
    bool,
);

#[derive(FromPyObject)]
enum Origin {
    Path(PathBuf),
    Paths(Vec<PathBuf>),
    Object(Py<PyAny>, String),
}

impl ReadArguments<'_> {
    fn into_parts(self) -> (Source, ReadOptions) {
        let Self(origin, columns, filter, batch_rows, shard, shows_progress) = self;
        let options = ReadOptions::new().progress(shows_progress).stop_if(is_interrupted);
        let options = columns.into_iter().fold(options, ReadOptions::columns);
        let options = filter.into_iter().fold(options, |options, filter| options.filter(filter.expr.clone()));
        let options = batch_rows.into_iter().fold(options, ReadOptions::batch_rows);
        let options = shard.into_iter().fold(options, |options, (index, count)| options.shard(index, count));
        match origin {
            Origin::Path(path) => (path.into(), options),
            Origin::Paths(paths) => (Source::paths(paths), options),
            Origin::Object(file, name) => (Source::reader(name, FileObject(file)), options),
        }
    }
}

#[pyfunction]
pub fn read_file(
    py: Python<'_>,
    arguments: ReadArguments<'_>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<RecordBatch> {
    let (source, options) = arguments.into_parts();
    detached(py, || {
        context_and_output(None, ctx, out).and_then(|(ctx, out)| options.read(source, &ctx, &out))
    })
    .map(RecordBatch)
}

#[pyfunction]
pub fn scan_file(
    py: Python<'_>,
    arguments: ReadArguments<'_>,
    ctx: Option<&ExecContext>,
    out: Option<&Resource>,
) -> Raises<Scan> {
    let (source, options) = arguments.into_parts();
    let (scan, device) = detached(py, || {
        let (ctx, out) = context_and_output(None, ctx, out)?;
        options.scan(source, &ctx, &out).map(|scan| (scan, ctx.device().clone()))
    })?;
    Ok(Scan { schema: Schema(scan.schema()), device, batches: Closable::new(Ok(scan), "scan") })
}

/// The batches of a table, in order. Make one with `cuarrow.io.scan`.
#[pyclass(module = "cuarrow.io", frozen)]
pub struct Scan {
    schema: Schema,
    device: cuarrow::memory::Device,
    /// An error is given again and again, since a clean end would hide what is missing.
    batches: Closable<cuarrow::Result<cuarrow::io::Scan>>,
}

#[pymethods]
impl Scan {
    /// The names and types of the batches' columns.
    #[getter]
    fn schema(&self) -> Schema {
        Schema(self.schema.0.clone())
    }

    /// The device that the batches are on.
    #[getter]
    fn device(&self) -> Device {
        Device(self.device.clone())
    }

    /// Stops reading ahead, and closes the files.
    fn close(&self, py: Python<'_>) {
        self.batches.close(py);
    }

    fn __repr__(&self) -> String {
        self.batches.repr(format_args!(
            "cuarrow.io.Scan of {} on {}",
            describe_columns(&self.schema.0),
            self.device
        ))
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> Raises<Option<RecordBatch>> {
        let next = |batches: &mut cuarrow::Result<cuarrow::io::Scan>| {
            let batch = batches.as_mut().map_err(|error| error.clone())?.next().transpose();
            batch.inspect_err(|error| *batches = Err(error.clone()))
        };
        Ok(self.batches.with(py, next)?.map(RecordBatch))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Any<'_, '_>) {
        self.close(py);
    }
}

#[derive(FromPyObject)]
pub enum Target {
    Path(PathBuf),
    Object(Py<PyAny>),
}

/// `next_batch` gives `None` after the last.
#[pyfunction]
pub fn write_file(
    target: Target,
    schema: Any<'_, '_>,
    next_batch: Py<PyAny>,
    format: Option<String>,
    compression: Option<String>,
    ctx: &ExecContext,
) -> Raises<usize> {
    let options = format
        .map(|name| name.parse())
        .transpose()?
        .into_iter()
        .fold(WriteOptions::new().stop_if(is_interrupted), WriteOptions::format);
    let options = compression
        .map(|name| name.parse())
        .transpose()?
        .into_iter()
        .fold(options, WriteOptions::compression);
    let next = |py: Python<'_>| {
        let batch: Option<Bound<'_, RecordBatch>> = call(next_batch.bind(py), ())?.extract()?;
        Ok(batch.map(|batch| batch.get().0.clone()))
    };
    let failed = |cause| Error::new(ErrorKind::Aborted, "the batches ended early").with_source(cause);
    let (py, schema) = (schema.py(), schema_from(schema)?);
    detached(py, || {
        let batches = std::iter::from_fn(|| attached(next).map_err(failed).transpose());
        match target {
            Target::Path(path) => options.write(path, schema, batches, &ctx.0),
            Target::Object(file) => options.write_to(FileObject(file), schema, batches, &ctx.0),
        }
    })
}

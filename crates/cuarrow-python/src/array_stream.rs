//! Reading another library's stream of arrays.

use std::sync::Arc;
use std::{iter, mem};

use cuarrow::arrow::array::ArrayRef;
use cuarrow::arrow::datatypes::FieldRef;
use cuarrow::column::DeviceArray;
use cuarrow::column::ffi::{
    AnyStream, ArrowArrayStream, ArrowDeviceArray, ArrowDeviceArrayStream, CpuArrayUploader, upload_all,
};
use cuarrow::column::transfer::split_into_groups;
use cuarrow::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::array::Array;
use crate::capsules::{capsule_pointer, import_onto};
use crate::closable::Closable;
use crate::device::ExecContext;
use crate::error::{Raises, invalid};
use crate::interpreter::parking_at_exit;
use crate::place::{context, context_and_output};
use crate::resources::Resource;
use crate::types::DataType;
use crate::waiting::{detached, wait_for_stream};

/// A stream that makes its arrays as it is read has about this many bytes of them on the host at a time.
const WINDOW: usize = 256 << 20;

/// What has been taken from the stream.
enum Chunk {
    /// Arrays that go up as one.
    Host(Vec<ArrayRef>),
    Device(DeviceArray),
}

struct Reader {
    stream: Box<dyn AnyStream>,
    field: FieldRef,
    uploader: CpuArrayUploader,
    /// A chunk that could not be copied, perhaps for lack of memory. It comes next.
    unread: Option<Chunk>,
    /// Only a timeout can be tried again. After any other error of the stream's, a clean end would hide what is missing.
    failure: Option<Error>,
}

impl Reader {
    fn next(&mut self, ctx: Option<&ExecContext>) -> Result<Option<Chunk>> {
        match (self.unread.take(), self.failure.clone()) {
            (None, None) => self
                .next_array()
                .and_then(|array| array.map(|array| self.import(array, ctx)).transpose())
                .inspect_err(|error: &Error| {
                    self.failure = Some(error.clone()).filter(|error| error.kind() != ErrorKind::TimedOut);
                }),
            (None, Some(failure)) => Err(failure),
            (unread, _) => Ok(unread),
        }
    }

    fn next_array(&mut self) -> Result<Option<ArrowDeviceArray>> {
        parking_at_exit(|| self.stream.next_array())
    }

    /// Takes one of this stream's arrays.
    fn import(&mut self, array: ArrowDeviceArray, ctx: Option<&ExecContext>) -> Result<Chunk> {
        // SAFETY: it has its stream's type, and Arrow's arrays are immutable.
        Ok(unsafe {
            match array.device()?.cuda_ordinal() {
                None => Chunk::Host(vec![self.uploader.read(array, self.field.data_type())?]),
                Some(_) => Chunk::Device(import_onto(array, self.field.clone(), ctx, None)?.array),
            }
        })
    }

    /// Uploads `first`, which is in CPU memory, and all the arrays after it, as one.
    fn upload_all(
        &mut self,
        first: ArrowDeviceArray,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Result<Array> {
        let arrays = iter::once(Ok(first))
            .chain(iter::from_fn(|| self.next_array().transpose()))
            .collect::<Result<_>>()?;
        let (ctx, out) = context_and_output(None, ctx, out)?;
        wait_for_stream(ctx.stream())?;
        // SAFETY: they have their stream's type, and Arrow's arrays are immutable.
        Ok(Array::new(unsafe { upload_all(&self.field, arrays, &ctx, &out) }?, &self.field))
    }

    /// CPU memory is uploaded. Device memory stays where it is, unless there is an `out`.
    fn move_to_out(
        &mut self,
        chunk: Chunk,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Result<Array> {
        let landed = match &chunk {
            Chunk::Host(arrays) => context_and_output(None, ctx, out).and_then(|(ctx, out)| {
                wait_for_stream(ctx.stream())
                    .and_then(|()| self.uploader.upload(&self.field, arrays, &ctx, &out))
            }),
            Chunk::Device(array) if out.is_none() => Ok(array.clone()),
            Chunk::Device(array) => context_and_output(array.device(), ctx, out)
                .and_then(|(ctx, out)| array.ensure_on(&ctx, &out)),
        };
        landed.map(|array| Array::new(array, &self.field)).inspect_err(|_| self.unread = Some(chunk))
    }
}

/// The arrays of another library's stream.
#[pyclass(module = "cuarrow._native", frozen)]
pub struct ArrayStream(Closable<Reader>);

#[pymethods]
impl ArrayStream {
    #[new]
    fn new(capsule: &Bound<'_, PyAny>) -> Raises<Self> {
        // SAFETY: a capsule of either name holds that struct, for its consumer to move out.
        let mut stream: Box<dyn AnyStream> = unsafe {
            match (
                capsule_pointer(capsule, c"arrow_device_array_stream"),
                capsule_pointer(capsule, c"arrow_array_stream"),
            ) {
                (Some(raw), _) => Box::new(ArrowDeviceArrayStream::from_raw(raw)),
                (_, Some(raw)) => Box::new(ArrowArrayStream::from_raw(raw)),
                _ => return Err(invalid("it gave no capsule of a stream").into()),
            }
        };
        let field = Arc::new(detached(capsule.py(), || stream.field())?);
        let reader =
            Reader { stream, field, uploader: CpuArrayUploader::default(), unread: None, failure: None };
        Ok(Self(Closable::new(reader, "stream")))
    }

    /// The type of its arrays.
    fn data_type(&self, py: Python<'_>) -> Raises<DataType> {
        self.0.with(py, |reader| Ok(DataType(reader.field.clone())))
    }

    /// Each call must have the same `out`.
    fn read(
        &self,
        py: Python<'_>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Option<Array>> {
        self.0.with(py, |reader| match reader.next(ctx)? {
            Some(chunk) => reader.move_to_out(chunk, ctx, out).map(Some),
            None => {
                reader.uploader = CpuArrayUploader::default();
                Ok(None)
            }
        })
    }

    /// The parts of a stream that is in CPU memory: arrays of `rows` rows, or its own chunks. There is at least one. This
    /// closes the stream.
    fn split(
        &self,
        py: Python<'_>,
        rows: Option<usize>,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<ArrayParts> {
        let (ctx, out) = (ctx.cloned(), out.cloned());
        let reader = Arc::new(Mutex::new(self.0.take(py, None)?));
        let source = reader.clone();
        let next = move || match source.lock().next(None)? {
            Some(Chunk::Device(_)) => Err(invalid("a stream of CPU arrays gave one on a GPU")),
            Some(Chunk::Host(mut arrays)) => Ok(arrays.pop()),
            None => Ok(None),
        };
        let chunks = iter::from_fn(move || next().transpose());
        let mut groups: Box<dyn Iterator<Item = Result<Vec<ArrayRef>>> + Send> = match rows {
            Some(rows) => Box::new(split_into_groups(
                chunks,
                rows,
                |array| array.len(),
                |array, start, len| array.slice(start, len),
            )),
            None => Box::new(chunks.map(|chunk| chunk.map(|chunk| vec![chunk]))),
        };
        let mut if_empty = Some(Vec::new());
        let upload = move || {
            let group = groups.next().transpose()?.or(if_empty.take());
            group
                .map(|group| reader.lock().move_to_out(Chunk::Host(group), ctx.as_ref(), out.as_ref()))
                .transpose()
        };
        Ok(ArrayParts(Closable::new(Box::new(upload), "stream")))
    }

    /// One array on `out`, or several to be concatenated, of which those that are uploaded are temporaries. This closes the
    /// stream. If it `is_in_memory`, holding all its arrays costs nothing, and they go up as one.
    fn read_all(
        &self,
        py: Python<'_>,
        is_in_memory: bool,
        ctx: Option<&ExecContext>,
        out: Option<&Resource>,
    ) -> Raises<Vec<Array>> {
        let mut reader = self.0.take(py, None)?;
        detached(py, move || {
            let temp = || context(None, ctx, out).map(|ctx| Resource(ctx.temp().clone()));
            let (mut arrays, mut window, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(array) = reader.next_array()? {
                if is_in_memory && arrays.is_empty() && array.device()?.cuda_ordinal().is_none() {
                    return Ok(vec![reader.upload_all(array, ctx, out)?]);
                }
                let chunk = reader.import(array, ctx)?;
                if !window.is_empty() && (bytes >= WINDOW || matches!(chunk, Chunk::Device(_))) {
                    arrays.push(reader.move_to_out(
                        Chunk::Host(mem::take(&mut window)),
                        ctx,
                        Some(&temp()?),
                    )?);
                    bytes = 0;
                }
                match chunk {
                    Chunk::Host(more) => {
                        bytes += more.iter().map(|array| array.get_buffer_memory_size()).sum::<usize>();
                        window.extend(more);
                    }
                    Chunk::Device(array) => arrays.push(Array::new(array, &reader.field)),
                }
            }
            match &arrays[..] {
                [] => return Ok(vec![reader.move_to_out(Chunk::Host(window), ctx, out)?]),
                [only] if window.is_empty() => {
                    return Ok(vec![reader.move_to_out(Chunk::Device(only.array.clone()), ctx, out)?]);
                }
                _ if window.is_empty() => {}
                _ => arrays.push(reader.move_to_out(Chunk::Host(window), ctx, Some(&temp()?))?),
            }
            Ok(arrays)
        })
    }
}

/// Uploads the next part each time that it is asked.
#[pyclass(module = "cuarrow._native", frozen)]
pub struct ArrayParts(Closable<Box<dyn FnMut() -> Result<Option<Array>> + Send>>);

#[pymethods]
impl ArrayParts {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> Raises<Option<Array>> {
        self.0.with(py, |upload| upload())
    }
}

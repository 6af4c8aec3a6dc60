//! The C structs `ArrowDeviceArrayStream` and `ArrowArrayStream`: producing them, and reading them.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::{io, mem, ptr};

use arrow_data::ffi::FFI_ArrowArray;
use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{Field, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result, Stream};

use super::array::{ArrowDeviceArray, device_code};
use super::schema::{export_field, field_of, import_field, schema_of};
use crate::batch::DeviceRecordBatch;
use crate::matching::with_schema;

/// The members that both kinds of stream have. Each callback takes a pointer to the whole stream first.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Callbacks {
    get_schema: Option<unsafe extern "C" fn(*mut c_void, *mut FFI_ArrowSchema) -> c_int>,
    /// A stream of CPU arrays fills in only the `ArrowArray` at the start of the result. The callback may unwind, which
    /// Python makes a daemon thread do when the interpreter exits.
    get_next: Option<unsafe extern "C-unwind" fn(*mut c_void, *mut ArrowDeviceArray) -> c_int>,
    get_last_error: Option<unsafe extern "C" fn(*mut c_void) -> *const c_char>,
    release: Option<unsafe extern "C" fn(*mut c_void)>,
    private_data: *mut c_void,
}

// SAFETY: the interface lets any thread use a stream, one at a time.
unsafe impl Send for Callbacks {}

const RELEASED: Callbacks = Callbacks {
    get_schema: None,
    get_next: None,
    get_last_error: None,
    release: None,
    private_data: ptr::null_mut(),
};

/// C's `struct ArrowDeviceArrayStream`, with the same layout. Dropping it releases it.
///
/// As an iterator, it yields arrays, which [`ArrowDeviceArray::into_batch`] imports. Any error other than a timeout
/// releases the stream.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArrayStream {
    device_type: i32,
    callbacks: Callbacks,
}

/// C's `struct ArrowArrayStream`, with the same layout: a stream of arrays in CPU memory. Dropping it releases it.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowArrayStream(Callbacks);

impl ArrowDeviceArrayStream {
    /// A released stream, for a producer to fill in.
    pub fn empty() -> Self {
        Self { device_type: 0, callbacks: RELEASED }
    }

    /// Moves a stream out of `raw`, which is left released.
    ///
    /// # Safety
    ///
    /// `raw` points to an `ArrowDeviceArrayStream` that follows the specification, or is released.
    pub unsafe fn from_raw(raw: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { raw.replace(Self::empty()) }
    }

    /// Exports each batch when the consumer asks for it, as [`ArrowDeviceArray::from_batch`] does. Columns are
    /// matched to `schema` by name.
    pub fn from_batches(
        schema: SchemaRef,
        batches: impl IntoIterator<Item: Into<Result<DeviceRecordBatch>>, IntoIter: Send + 'static>,
        consumer: Option<&Stream>,
        ctx: &ExecContext,
    ) -> Self {
        let (field, device_type) = (field_of(&schema), device_code(ctx.device()).0);
        let (mut batches, consumer, ctx) = (batches.into_iter(), consumer.cloned(), ctx.clone());
        let export_next = move || {
            let Some(batch) = batches.next().map(Into::into).transpose()? else {
                return Ok(ArrowDeviceArray::empty());
            };
            // The consumer will read the batch by the stream's schema, so the batch must match it.
            ArrowDeviceArray::from_batch(&with_schema(&batch, &schema)?, consumer.as_ref(), &ctx)
        };
        Self { device_type, callbacks: Producer::new(field, export_next).into_callbacks::<true>() }
    }

    /// The schema of its batches.
    pub fn schema(&mut self) -> Result<SchemaRef> {
        schema_of(&self.field()?)
    }
}

impl Iterator for ArrowDeviceArrayStream {
    type Item = Result<ArrowDeviceArray>;

    fn next(&mut self) -> Option<Self::Item> {
        self.callbacks.release?;
        let next = self.next_array();
        if next.as_ref().is_err_and(|error| error.kind() != ErrorKind::TimedOut) {
            *self = Self::empty();
        }
        next.transpose()
    }
}

impl ArrowArrayStream {
    /// A stream that gives one array, and owns the array until then. `field` must be the array's type, since a consumer
    /// relies on it.
    pub fn once(field: Field, array: FFI_ArrowArray) -> Self {
        let mut array = Some(array);
        Self::from_fn(field, move || Ok(array.take()))
    }

    /// A stream of the arrays that `next` gives, until it gives `None`. `field` must be their type, since a consumer
    /// relies on it. `next` runs on the consumer's thread.
    pub fn from_fn(
        field: Field,
        mut next: impl FnMut() -> Result<Option<FFI_ArrowArray>> + Send + 'static,
    ) -> Self {
        let next = move || Ok(next()?.map_or_else(ArrowDeviceArray::empty, Into::into));
        Self(Producer::new(field, next).into_callbacks::<false>())
    }

    /// As [`ArrowDeviceArrayStream::from_raw`].
    ///
    /// # Safety
    ///
    /// `raw` points to an `ArrowArrayStream` that follows the specification, or is released.
    pub unsafe fn from_raw(raw: *mut Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe { raw.replace(Self(RELEASED)) }
    }
}

/// Reads either an [`ArrowDeviceArrayStream`] or an [`ArrowArrayStream`].
///
/// # Safety
///
/// `parts` returns a pointer to a stream that follows the specification, and the callbacks of that same stream.
pub unsafe trait AnyStream: Send {
    /// A pointer to the stream, and the stream's callbacks.
    fn parts(&mut self) -> (*mut c_void, Callbacks);

    /// The type of the stream's arrays. Fails if the stream has been released, or if its producer fails.
    fn field(&mut self) -> Result<Field> {
        let ((stream, callbacks), mut schema) = (self.parts(), FFI_ArrowSchema::empty());
        // SAFETY: the stream is live, and the schema is there to be filled in.
        unsafe { callbacks.check(stream, callbacks.if_live(callbacks.get_schema)?(stream, &mut schema)) }?;
        import_field(&schema)
    }

    /// The next array, which the caller owns, or `None` at the end. Fails if the stream has been released, or if its
    /// producer fails.
    fn next_array(&mut self) -> Result<Option<ArrowDeviceArray>> {
        let ((stream, callbacks), mut array) = (self.parts(), ArrowDeviceArray::empty());
        // SAFETY: the stream is live, and the array is there to be filled in.
        unsafe { callbacks.check(stream, callbacks.if_live(callbacks.get_next)?(stream, &mut array)) }?;
        Ok(array.array.release.is_some().then_some(array))
    }
}

macro_rules! any_stream {
    ($name:ident.$callbacks:tt) => {
        // SAFETY: `parts` returns the stream itself, and its own callbacks.
        unsafe impl AnyStream for $name {
            fn parts(&mut self) -> (*mut c_void, Callbacks) {
                let callbacks = self.$callbacks;
                (ptr::from_mut(self).cast(), callbacks)
            }
        }

        impl Drop for $name {
            fn drop(&mut self) {
                if let (stream, Callbacks { release: Some(release), .. }) = self.parts() {
                    // SAFETY: a stream that still has its release callback is live, and this struct owns it.
                    unsafe { release(stream) }
                }
            }
        }
    };
}

any_stream!(ArrowDeviceArrayStream.callbacks);
any_stream!(ArrowArrayStream.0);

/// The `errno` value by which the interface reports each kind of error. Any other kind is `EIO`.
const ERROR_CODES: [(c_int, ErrorKind); 9] = [
    (libc::EINVAL, ErrorKind::InvalidData),
    (libc::EINVAL, ErrorKind::InvalidArgument),
    (libc::ENOMEM, ErrorKind::OutOfMemory),
    (libc::ENOSYS, ErrorKind::Unsupported),
    (libc::ETIMEDOUT, ErrorKind::TimedOut),
    (libc::ECANCELED, ErrorKind::Aborted),
    (libc::EPROTO, ErrorKind::Protocol),
    (libc::ENODEV, ErrorKind::DeviceLost),
    (libc::EPIPE, ErrorKind::Disconnected),
];

impl Callbacks {
    fn if_live<F>(&self, callback: Option<F>) -> Result<F> {
        self.release
            .and(callback)
            .ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the stream has been released"))
    }

    /// Turns a callback's return code into a result, with the producer's message.
    ///
    /// # Safety
    ///
    /// `code` is what the last call on `stream`, which is live, returned.
    unsafe fn check(&self, stream: *mut c_void, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise. The text is null, or valid until the next call.
        let text = unsafe {
            let text = self.get_last_error.map(|get| get(stream)).filter(|text| !text.is_null());
            text.map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let kind =
            ERROR_CODES.iter().find(|(known, _)| *known == code).map_or(ErrorKind::Io, |(_, kind)| *kind);
        Err(Error::new(kind, text.unwrap_or_else(|| io::Error::from_raw_os_error(code).to_string()))
            .context("the stream failed"))
    }
}

/// The private data of a stream that this library exported.
struct Producer {
    field: Field,
    next: Box<dyn FnMut() -> Result<ArrowDeviceArray> + Send>,
    error: Option<CString>,
}

/// The callbacks of an [`ArrowDeviceArrayStream`] or, if not `ON_DEVICE`, of an [`ArrowArrayStream`].
fn callbacks_of<const ON_DEVICE: bool>(stream: *mut c_void) -> *mut Callbacks {
    stream
        .wrapping_byte_add(if ON_DEVICE { mem::offset_of!(ArrowDeviceArrayStream, callbacks) } else { 0 })
        .cast()
}

impl Producer {
    fn new(field: Field, mut next: impl FnMut() -> Result<ArrowDeviceArray> + Send + 'static) -> Self {
        // Only a timeout can be tried again. Any other error is repeated, since a clean end would hide that batches are
        // missing.
        let mut failure = None;
        let next = Box::new(move || {
            failure.clone().map_or_else(&mut next, Err).inspect_err(|error: &Error| {
                failure = (error.kind() != ErrorKind::TimedOut).then(|| error.clone());
            })
        });
        Self { field, next, error: None }
    }

    fn into_callbacks<const ON_DEVICE: bool>(self) -> Callbacks {
        Callbacks {
            get_schema: Some(get_schema::<ON_DEVICE>),
            get_next: Some(get_next::<ON_DEVICE>),
            get_last_error: Some(get_last_error::<ON_DEVICE>),
            release: Some(release::<ON_DEVICE>),
            private_data: Box::into_raw(Box::new(self)).cast(),
        }
    }

    /// # Safety
    ///
    /// `stream` is live, its callbacks are from `into_callbacks`, and no other thread is using it.
    unsafe fn of<'a, const ON_DEVICE: bool>(stream: *mut c_void) -> &'a mut Self {
        // SAFETY: the caller's promise.
        unsafe { &mut *(*callbacks_of::<ON_DEVICE>(stream)).private_data.cast() }
    }

    /// Runs a callback's `work`, and returns its code. A result is written to `out`, and an error's message is kept for
    /// `get_last_error`.
    ///
    /// # Safety
    ///
    /// `out` can be written.
    unsafe fn run_callback<T>(&mut self, out: *mut T, work: impl FnOnce(&mut Self) -> Result<T>) -> c_int {
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(self)));
        match outcome.unwrap_or_else(|_| Err(Error::new(ErrorKind::Aborted, "its producer panicked"))) {
            Ok(value) => {
                // SAFETY: the caller's promise.
                unsafe { out.write(value) };
                0
            }
            Err(error) => {
                self.error = CString::new(error.to_string().replace('\0', "\\0")).ok();
                ERROR_CODES
                    .iter()
                    .find(|(_, kind)| *kind == error.kind())
                    .map_or(libc::EIO, |(code, _)| *code)
            }
        }
    }
}

unsafe extern "C" fn get_schema<const ON_DEVICE: bool>(
    stream: *mut c_void,
    out: *mut FFI_ArrowSchema,
) -> c_int {
    // SAFETY: the consumer passes the stream that has this callback, and a place for the result.
    unsafe { Producer::of::<ON_DEVICE>(stream).run_callback(out, |producer| export_field(&producer.field)) }
}

unsafe extern "C-unwind" fn get_next<const ON_DEVICE: bool>(
    stream: *mut c_void,
    out: *mut ArrowDeviceArray,
) -> c_int {
    // SAFETY: the consumer passes the stream that has this callback, and a place for that kind of stream's array.
    unsafe {
        let producer = Producer::of::<ON_DEVICE>(stream);
        match ON_DEVICE {
            true => producer.run_callback(out, |producer| (producer.next)()),
            false => producer.run_callback(out.cast(), |producer| (producer.next)().map(|next| next.array)),
        }
    }
}

unsafe extern "C" fn get_last_error<const ON_DEVICE: bool>(stream: *mut c_void) -> *const c_char {
    // SAFETY: the consumer passes the stream that has this callback.
    unsafe { Producer::of::<ON_DEVICE>(stream) }.error.as_deref().map_or(ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn release<const ON_DEVICE: bool>(stream: *mut c_void) {
    // SAFETY: the consumer calls this once, on the stream that has this callback, whose private data is a box.
    let producer = unsafe {
        let callbacks = callbacks_of::<ON_DEVICE>(stream).replace(RELEASED);
        Box::from_raw(callbacks.private_data.cast::<Producer>())
    };
    _ = panic::catch_unwind(AssertUnwindSafe(|| drop(producer)));
}

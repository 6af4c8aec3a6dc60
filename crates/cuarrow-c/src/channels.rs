//! Both ends of a channel.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::compute::export::export_stream;
use cuarrow::memory::check_same_device;
use cuarrow::prelude::*;
use cuarrow::{ErrorKind, Result};

use crate::arguments::{self, batch_schema, bytes, given, take, text, timeout, write};
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, attempt, free};

/// A Unix socket on which receivers ask for streams.
pub struct CuarrowListener(Listener);

/// A receiver that is waiting for its answer.
pub struct CuarrowRequest(Request);

/// Sends batches to one receiver.
pub struct CuarrowSender(Sender, SchemaRef, ExecContext);

/// Listens at `path`, replacing the socket of a listener that has died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_listener_bind(
    path: *const c_char,
    result: Option<&mut MaybeUninit<Box<CuarrowListener>>>,
) -> CuarrowStatus {
    attempt(|| {
        write(result, || {
            // SAFETY: the caller passes a string.
            Ok(CuarrowListener(Listener::bind(unsafe { arguments::path(path, "path") }?)?).into())
        })
    })
}

/// Waits for a receiver's request.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_listener_accept(
    listener: Option<&mut CuarrowListener>,
    timeout_ms: i64,
    result: Option<&mut MaybeUninit<Box<CuarrowRequest>>>,
) -> CuarrowStatus {
    attempt(|| {
        let CuarrowListener(listener) = given(listener, "listener")?;
        listener.set_timeout(timeout(timeout_ms));
        write(result, || Ok(CuarrowRequest(listener.accept()?).into()))
    })
}

/// Stops listening, and removes the socket.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_listener_free(listener: Option<Box<CuarrowListener>>) {
    free(listener);
}

/// What the receiver asked for, valid until the request is answered. Its size goes to `size`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_request_body(
    request: Option<&CuarrowRequest>,
    size: Option<&mut MaybeUninit<usize>>,
) -> *const u8 {
    let body = request.map_or(&[][..], |request| request.0.body());
    size.map(|size| size.write(body.len()));
    body.as_ptr()
}

/// Starts a stream of batches, and frees `request`. Buffers that are not on a pool will be copied to `out`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_request_reply(
    request: Option<Box<CuarrowRequest>>,
    schema: Option<&FFI_ArrowSchema>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowSender>>>,
) -> CuarrowStatus {
    attempt(|| {
        let (request, schema) = (given(request, "request")?.0, batch_schema(schema)?);
        let (ctx, out) = (&given(ctx, "ctx")?.0, given(out, "out")?.resource());
        write(result, || {
            Ok(CuarrowSender(request.reply(schema.clone(), ctx, out)?, schema, ctx.clone()).into())
        })
    })
}

/// Refuses a request, and frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_request_reject(
    request: Option<Box<CuarrowRequest>>,
    reason: *const c_char,
) -> CuarrowStatus {
    attempt(|| {
        // SAFETY: the caller passes a string.
        given(request, "request")?.0.reject(unsafe { text(reason, "reason") }?);
        Ok(())
    })
}

/// Queues a batch, which goes out once it has been written. This waits while 16 are undelivered, and for the device
/// only if it has to copy the batch, or to read the sizes of strings that another library made.
/// Moves `batch`, except after a timeout. `bytes_copied` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sender_send(
    sender: Option<&mut CuarrowSender>,
    batch: Option<&mut ArrowDeviceArray>,
    timeout_ms: i64,
    bytes_copied: Option<&mut MaybeUninit<usize>>,
) -> CuarrowStatus {
    attempt(|| {
        let place = given(batch, "batch")?;
        let (batch, CuarrowSender(sender, schema, ctx)) = (take(Some(place)), given(sender, "sender")?);
        // SAFETY: the caller passes a batch of the stream's schema.
        let batch = unsafe { batch.into_batch(schema.clone(), ctx) }?;
        sender.set_timeout(timeout(timeout_ms));
        let sent = sender.send(&batch);
        if sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            *place = ArrowDeviceArray::from_batch(&batch, Some(ctx.stream()), ctx)?;
        }
        sent.map(|report| _ = bytes_copied.map(|bytes| bytes.write(report.bytes_copied)))
    })
}

/// Ends the stream cleanly, waits until every batch has gone out, and frees `sender`. The process may then exit.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_sender_finish(
    sender: Option<Box<CuarrowSender>>,
    timeout_ms: i64,
) -> CuarrowStatus {
    attempt(|| ending(sender, timeout_ms)?.finish())
}

/// As `cuarrow_sender_finish`, but after the last batch the receiver gets an error with `reason`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sender_abort(
    sender: Option<Box<CuarrowSender>>,
    reason: *const c_char,
    timeout_ms: i64,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    attempt(|| ending(sender, timeout_ms)?.abort(unsafe { text(reason, "reason") }?))
}

fn ending(sender: Option<Box<CuarrowSender>>, timeout_ms: i64) -> Result<Sender> {
    let mut sender = given(sender, "sender")?.0;
    sender.set_timeout(timeout(timeout_ms));
    Ok(sender)
}

/// Asks the listener at `path` for a stream. Its batches lie in the sender's memory, which cannot be written, and
/// releasing a column hands that back. `label`, which may be null, tells the sender who is asking.
///
/// The timeout also limits each `get_next`, which returns `ETIMEDOUT` and can be called again. `ctx` may be null: the
/// batches are then ready for any stream, on whichever device the sender has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_connect(
    path: *const c_char,
    request: *const u8,
    request_size: usize,
    label: *const c_char,
    timeout_ms: i64,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    attempt(|| {
        // SAFETY: the caller passes strings, and so many bytes.
        let (path, request, label) = unsafe {
            (
                arguments::path(path, "path")?,
                bytes(request, request_size, "request")?,
                arguments::label(label)?,
            )
        };
        let options = timeout(timeout_ms)
            .into_iter()
            .fold(Receiver::builder().request(request).label(label), |options, limit| options.timeout(limit));
        write(result, || stream_of(options.connect(path)?, ctx))
    })
}

pub fn stream_of(receiver: Receiver, ctx: Option<&CuarrowContext>) -> Result<ArrowDeviceArrayStream> {
    let consumer = ctx.map(|ctx| ctx.0.stream());
    let ctx = ctx.map_or_else(|| ExecContext::for_thread(receiver.device()), |ctx| Ok(ctx.0.clone()))?;
    check_same_device("context", ctx.device(), "sender", receiver.device())?;
    Ok(export_stream(receiver.schema(), receiver, consumer, &ctx))
}

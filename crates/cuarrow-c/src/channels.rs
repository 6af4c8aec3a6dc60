//! Both ends of a channel.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use cuarrow::arrow::datatypes::SchemaRef;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::prelude::*;
use cuarrow::{ErrorKind, Result};

use crate::arguments::{
    self, batch_schema, list, move_in, optional_text, receiver_options, required, text, timeout,
    write_optional, write_result,
};
use crate::contexts::CuarrowContext;
use crate::export::export_receiver;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A Unix socket on which receivers ask for streams.
pub struct CuarrowListener(Listener);

/// A receiver's request, which is waiting for its answer.
pub struct CuarrowRequest(Request);

/// The end of a stream that sends batches to one receiver.
pub struct CuarrowSender {
    sender: Sender,
    schema: SchemaRef,
    ctx: ExecContext,
}

/// Listens at `path`, replacing the socket of a listener that has died. You own the result: free it with
/// `cuarrow_listener_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_listener_bind(
    path: *const c_char,
    result: Option<&mut MaybeUninit<Box<CuarrowListener>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        write_result(result, || {
            // SAFETY: the caller passes a string.
            Ok(CuarrowListener(Listener::bind(unsafe { arguments::path(path, "path") }?)?).into())
        })
    })
}

/// Waits for a receiver's request. You own the result: pass it to `cuarrow_request_reply` or to `cuarrow_request_reject`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_listener_accept(
    listener: Option<&mut CuarrowListener>,
    timeout_ms: i64,
    result: Option<&mut MaybeUninit<Box<CuarrowRequest>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let CuarrowListener(listener) = required(listener, "listener")?;
        listener.set_timeout(timeout(timeout_ms));
        write_result(result, || Ok(CuarrowRequest(listener.accept()?).into()))
    })
}

/// Frees a listener, and removes its socket. Its requests and senders stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_listener_free(listener: Option<Box<CuarrowListener>>) {
    free(listener);
}

/// Returns the bytes that the receiver sent with its request, and writes their number to `size`. The request owns the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_request_body(
    request: Option<&CuarrowRequest>,
    size: Option<&mut MaybeUninit<usize>>,
) -> *const u8 {
    let body = request.map_or(&[][..], |request| request.0.body());
    write_optional(size, body.len());
    body.as_ptr()
}

/// Starts a stream of batches. Buffers that are not on a pool will be copied to `out`.
///
/// The call frees `request`. You own the result: pass it to `cuarrow_sender_finish` or to `cuarrow_sender_abort`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_request_reply(
    request: Option<Box<CuarrowRequest>>,
    schema: Option<&FFI_ArrowSchema>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowSender>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (request, schema) = (required(request, "request")?.0, batch_schema(schema)?);
        let (ctx, out) = (&required(ctx, "ctx")?.inner, required(out, "out")?);
        write_result(result, || {
            let sender = request.reply(schema.clone(), ctx, out)?;
            Ok(Box::new(CuarrowSender { sender, schema, ctx: ctx.clone() }))
        })
    })
}

/// Refuses a request, and tells the receiver the reason. The call frees `request`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_request_reject(
    request: Option<Box<CuarrowRequest>>,
    reason: *const c_char,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes a string.
        required(request, "request")?.0.reject(unsafe { text(reason, "reason") }?);
        Ok(())
    })
}

/// Queues a batch, which goes out once its writes have finished. The call waits while 16 batches are undelivered. It waits for
/// the device only if it has to copy the batch, or to read the sizes of strings that another library made. It writes the size
/// of any copy to `bytes_copied`, which may be null.
///
/// The call moves `batch`, except after a timeout: then you still own it, and may send it again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sender_send(
    sender: Option<&mut CuarrowSender>,
    batch: Option<&mut ArrowDeviceArray>,
    timeout_ms: i64,
    bytes_copied: Option<&mut MaybeUninit<usize>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let place = required(batch, "batch")?;
        let (batch, CuarrowSender { sender, schema, ctx }) = (move_in(place), required(sender, "sender")?);
        // SAFETY: the caller passes a batch of the stream's schema.
        let batch = unsafe { batch.into_batch(schema.clone(), ctx) }?;
        sender.set_timeout(timeout(timeout_ms));
        let sent = sender.send(&batch);
        if sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            *place = ArrowDeviceArray::from_batch(&batch, Some(ctx.stream()), ctx)?;
        }
        sent.map(|report| write_optional(bytes_copied, report.bytes_copied))
    })
}

/// Ends the stream, and waits until every batch has gone out. The process may then exit. The call frees `sender`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_sender_finish(
    sender: Option<Box<CuarrowSender>>,
    timeout_ms: i64,
) -> CuarrowStatus {
    catch_errors(|| with_timeout(sender, timeout_ms)?.finish())
}

/// Ends the stream as `cuarrow_sender_finish` does, but after the last batch the receiver gets an error with `reason`. The call
/// frees `sender`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sender_abort(
    sender: Option<Box<CuarrowSender>>,
    reason: *const c_char,
    timeout_ms: i64,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    catch_errors(|| with_timeout(sender, timeout_ms)?.abort(unsafe { text(reason, "reason") }?))
}

fn with_timeout(sender: Option<Box<CuarrowSender>>, timeout_ms: i64) -> Result<Sender> {
    let mut sender = required(sender, "sender")?.sender;
    sender.set_timeout(timeout(timeout_ms));
    Ok(sender)
}

/// Asks the listener at `path` for a stream. `request` is any bytes that tell the sender what you want, and `label` tells it
/// who is asking. Both may be null. The timeout also limits each `get_next`. `ctx` may be null: the batches are then ready for
/// any stream, on whichever device the sender has.
///
/// You own the stream, and each schema and batch that it gives: call their `release`, in any order. The batches lie in the
/// sender's memory, which you must not write. Releasing a column gives its memory back to the sender.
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
    catch_errors(|| {
        // SAFETY: the caller passes strings, and `request_size` bytes.
        let (path, request, label) = unsafe {
            (
                arguments::path(path, "path")?,
                list(request, request_size, "request")?,
                optional_text(label, "label")?,
            )
        };
        let options = receiver_options(label.unwrap_or_default(), timeout_ms).request(request);
        write_result(result, || export_receiver(options.connect(path)?, ctx))
    })
}

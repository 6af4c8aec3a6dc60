//! Errors as codes and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use cuarrow::{ErrorKind, Result};

/// What a call came to. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum CuarrowStatus {
    /// It succeeded.
    Ok = 0,
    /// A fault in cuarrow, or an error that has no code here.
    Internal = 1,
    /// An argument is null, out of range, or does not fit the others.
    InvalidArgument = 2,
    /// Arrow data is malformed.
    InvalidData = 3,
    /// A resource could not supply the memory.
    OutOfMemory = 4,
    /// The device, the system or cuarrow cannot do this.
    Unsupported = 5,
    /// There is no driver or no such card, or the driver is too old.
    DeviceUnavailable = 6,
    /// Things from different devices were used together.
    DeviceMismatch = 7,
    /// The device has failed, and cannot be used again by this process.
    DeviceLost = 8,
    /// The object was inherited across `fork`.
    Forked = 9,
    /// A driver call failed.
    Driver = 10,
    /// A system call failed.
    Io = 11,
    /// A wait reached its deadline.
    TimedOut = 12,
    /// The peer has gone, or has stopped receiving.
    Disconnected = 13,
    /// There is no such table.
    NotFound = 14,
    /// The sender refused the request.
    Rejected = 15,
    /// The sender gave up on the stream.
    Aborted = 16,
    /// The peer broke the protocol.
    Protocol = 17,
    /// The call needs a stream that is being captured into a CUDA graph.
    Capturing = 18,
    /// The server is at one of its limits, or is stopping. The same request may succeed later.
    Busy = 19,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// The message of this thread's last failure, valid until its next. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The body of every function that can fail or panic.
pub fn attempt(work: impl FnOnce() -> Result<()>) -> CuarrowStatus {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return CuarrowStatus::Ok,
        Ok(Err(error)) => (code(error.kind()), error.to_string()),
        Err(cause) => {
            let text =
                cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref::<&str>().copied());
            (CuarrowStatus::Internal, format!("cuarrow panicked: {}", text.unwrap_or_default()))
        }
    };
    _ = LAST_ERROR
        .try_with(|last| last.replace(CString::new(message.replace('\0', "\\0")).unwrap_or_default()));
    status
}

/// The body of every function that frees.
pub fn free<T>(value: T) {
    _ = panic::catch_unwind(AssertUnwindSafe(|| drop(value)));
}

fn code(kind: ErrorKind) -> CuarrowStatus {
    macro_rules! same {
        ($($name:ident)+) => {
            match kind {
                $(ErrorKind::$name => CuarrowStatus::$name,)+
                _ => CuarrowStatus::Internal,
            }
        };
    }
    same!(InvalidArgument InvalidData OutOfMemory Unsupported DeviceUnavailable DeviceMismatch DeviceLost Forked Driver Io
        TimedOut Disconnected NotFound Rejected Aborted Protocol Capturing Busy)
}

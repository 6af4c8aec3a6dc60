//! Errors as codes and a message.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use cuarrow::{Error, ErrorKind, Result};

use crate::arguments::c_string;

/// The outcome of a call. Later versions may add codes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub enum CuarrowStatus {
    /// The call succeeded.
    Ok = 0,
    /// cuarrow has a bug, or the error has no code here.
    Internal = 1,
    /// An argument is null, out of range, or does not fit the others.
    InvalidArgument = 2,
    /// Arrow data is malformed.
    InvalidData = 3,
    /// A resource could not supply the memory.
    OutOfMemory = 4,
    /// The device, the system or cuarrow cannot do this.
    Unsupported = 5,
    /// There is no driver or no such GPU, or the driver is too old.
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

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    /// How many calls have failed on this thread.
    static FAILURES: Cell<u64> = const { Cell::new(0) };
}

/// Returns the message of the last call that failed on this thread. It is never null. The library owns the message, which is
/// valid until another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Frees a string that this library gave you to own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_string_free(string: *mut c_char) {
    // SAFETY: the string came from `CString::into_raw`.
    free((!string.is_null()).then(|| unsafe { CString::from_raw(string) }));
}

/// Turns an error or a panic into a status and this thread's last message. Every function that can fail runs inside this.
pub fn catch_errors(work: impl FnOnce() -> Result<()>) -> CuarrowStatus {
    let (status, message) = match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return CuarrowStatus::Ok,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(cause) => {
            let text =
                cause.downcast_ref::<String>().map(String::as_str).or(cause.downcast_ref::<&str>().copied());
            (CuarrowStatus::Internal, format!("cuarrow panicked: {}", text.unwrap_or_default()))
        }
    };
    FAILURES.set(FAILURES.get() + 1);
    _ = LAST_ERROR.try_with(|last| last.replace(c_string(&message)));
    status
}

/// Drops a value, and lets no panic reach C.
pub fn free<T>(value: T) {
    _ = panic::catch_unwind(AssertUnwindSafe(|| drop(value)));
}

/// Calls a C function that returns a status. An error has the message of the last call that failed inside it, if any did.
pub fn check_callback(call: impl FnOnce() -> c_int) -> Result<()> {
    let (failures_before, code) = (FAILURES.get(), call());
    if code == CuarrowStatus::Ok as c_int {
        return Ok(());
    }
    let message = if FAILURES.get() == failures_before {
        format!("it returned status {code}")
    } else {
        LAST_ERROR.with_borrow(|message| message.to_string_lossy().into_owned())
    };
    let known = CODES.iter().find(|(_, status)| *status as c_int == code);
    Err(Error::new(known.map_or(ErrorKind::Aborted, |(kind, _)| *kind), message))
}

fn status_of(kind: ErrorKind) -> CuarrowStatus {
    CODES.iter().find(|(known, _)| *known == kind).map_or(CuarrowStatus::Internal, |(_, status)| *status)
}

macro_rules! same_names {
    ($($name:ident)+) => { &[$((ErrorKind::$name, CuarrowStatus::$name)),+] };
}

const CODES: &[(ErrorKind, CuarrowStatus)] = same_names!(
    InvalidArgument InvalidData OutOfMemory Unsupported DeviceUnavailable DeviceMismatch DeviceLost Forked Driver Io
    TimedOut Disconnected NotFound Rejected Aborted Protocol Capturing Busy
);

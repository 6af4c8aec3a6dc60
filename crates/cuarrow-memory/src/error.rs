//! The one error type of every cuarrow crate.

use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use crate::report::OutOfMemory;

/// The result of a cuarrow call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is out of range or does not fit the others.
    InvalidArgument,
    /// Arrow data is malformed.
    InvalidData,
    /// A checked calculation overflowed, or divided by zero.
    Arithmetic,
    /// A resource could not supply the memory. See [`Error::out_of_memory`].
    OutOfMemory,
    /// The device, the system or cuarrow cannot do this.
    Unsupported,
    /// There is no driver or no such GPU, or the driver is too old.
    DeviceUnavailable,
    /// Things from different devices were used together.
    DeviceMismatch,
    /// The device has failed, and cannot be used again by this process.
    DeviceLost,
    /// The handle was inherited across `fork`.
    Forked,
    /// A driver call failed.
    Driver,
    /// A system call failed.
    Io,
    /// A wait reached its deadline. The call can be repeated.
    TimedOut,
    /// The peer has gone, or has stopped receiving.
    Disconnected,
    /// There is no table of this name, or the one that a ticket names has gone.
    NotFound,
    /// The sender refused the request.
    Rejected,
    /// The sender gave up on the stream.
    Aborted,
    /// The peer broke the protocol.
    Protocol,
    /// The call needs a stream that is being captured into a CUDA graph. It can be repeated after the
    /// capture.
    Capturing,
    /// The server is at one of its limits, or is stopping. The same request may succeed later.
    Busy,
}

/// An error from any part of cuarrow. Cheap to clone.
///
/// Its message is one line that includes the cause, so there is no need to print the source too.
///
/// ```
/// use cuarrow_memory::{Device, ErrorKind};
///
/// let error = "tpu".parse::<Device>().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::InvalidArgument);
/// ```
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Details>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
struct Details {
    kind: ErrorKind,
    message: String,
    out_of_memory: Option<OutOfMemory>,
    #[source]
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Error {
    /// Makes an error, for instance in a memory resource or an operation of your own.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), out_of_memory: None, source: None }))
    }

    /// Records the underlying error, and appends its text to the message.
    #[must_use]
    pub fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{}: {source}", details.message);
        details.source = Some(Arc::new(source));
        self
    }

    /// Puts the place where the error arose in front of the message.
    #[must_use]
    pub fn context(mut self, place: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{place}: {}", details.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The request's size and the resource's state, if this is an [`ErrorKind::OutOfMemory`] from one of
    /// cuarrow's resources.
    pub fn out_of_memory(&self) -> Option<&OutOfMemory> {
        self.0.out_of_memory.as_ref()
    }

    /// The `errno` of the system call that caused this error, if one did.
    pub fn os_error(&self) -> Option<i32> {
        self.0.source.as_deref()?.downcast_ref::<io::Error>()?.raw_os_error()
    }

    pub(crate) fn with_out_of_memory(message: String, details: OutOfMemory) -> Self {
        Self(Arc::new(Details {
            kind: ErrorKind::OutOfMemory,
            message,
            out_of_memory: Some(details),
            source: None,
        }))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// Fails with [`ErrorKind::Forked`] if the calling process is a child that was forked after `made_in` was
/// read.
#[inline]
pub fn check_not_forked(made_in: cuarrow_base::ForkGeneration) -> Result<()> {
    if made_in.is_current() {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Forked,
        "this handle was inherited across fork: make a new one in the child, or in Python start the child with the \
         method \"spawn\" or \"forkserver\"",
    ))
}

/// Turns a failed system call into an [`Error`].
pub trait IoContext<T> {
    /// Converts the error to an [`ErrorKind::Io`] whose message starts with `attempt`, such as "cannot open
    /// x".
    fn io_context(self, attempt: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn io_context(self, attempt: impl fmt::Display) -> Result<T> {
        self.map_err(|source| Error::new(ErrorKind::Io, attempt.to_string()).with_source(source.into()))
    }
}

/// Logs the error, if there is one. Destructors use this, since they can neither return an error nor panic.
pub(crate) fn log_on_error<T>(result: Result<T>) {
    if let Err(error) = result {
        tracing::debug!(%error, "clean-up failed");
    }
}

/// Turns an [`ErrorKind::Capturing`] error into `Ok(None)`, for callers that can skip a stream that is being
/// captured.
pub(crate) fn unless_capturing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Capturing => Ok(None),
        result => result.map(Some),
    }
}

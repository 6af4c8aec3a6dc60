//! Waits on pipes that a signal can end. The standard library would start them again.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// Opening a named pipe waits for its other end.
pub(crate) fn open(path: &Path, access: OFlags, is_stopped: fn() -> bool) -> io::Result<File> {
    loop {
        match rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::INTR) => check(is_stopped)?,
            opened => return Ok(opened?.into()),
        }
    }
}

fn check(is_stopped: fn() -> bool) -> io::Result<()> {
    if is_stopped() { Err(io::Error::other("it was stopped")) } else { Ok(()) }
}

/// A reader or a writer, and the function that says whether to stop.
pub(crate) struct Interruptible<T>(pub(crate) T, pub(crate) fn() -> bool);

impl<T: Read> Read for Interruptible<T> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        match self.0.read(bytes) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => check(self.1).and(Err(error)),
            outcome => outcome,
        }
    }
}

impl<T: Write> Write for Interruptible<T> {
    /// A signal may only shorten a write, so this asks before each. Once it has stopped, it writes nothing more: a buffer that
    /// is dropped would wait for the pipe again.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check(self.1).inspect_err(|_| self.1 = || true)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

//! Opening, reading and writing pipes so that a signal can stop the wait. The standard library would restart it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// Opens a path. Opening a named pipe waits for its other end, so `is_stopped` is called whenever a signal interrupts
/// the wait.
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
    /// A signal may shorten a write instead of failing it, so this method asks whether to stop before each write. Once
    /// stopped, it writes nothing more: otherwise a `BufWriter` that is being dropped would wait for the pipe again.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        check(self.1).inspect_err(|_| self.1 = || true)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

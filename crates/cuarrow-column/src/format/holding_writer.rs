//! A writer that lets cuarrow change some of the bytes that another library writes.

use std::io::{self, Write};

/// A writer that can hold bytes back, so that they can be changed before they are written. Bytes that are still held
/// when it is dropped are lost.
#[derive(Debug)]
pub struct HoldingWriter<W> {
    writer: W,
    held: Option<Vec<u8>>,
}

impl<W: Write> HoldingWriter<W> {
    /// Wraps a writer. Nothing is held back until [`hold`](Self::hold) is called.
    pub fn new(writer: W) -> Self {
        Self { writer, held: None }
    }

    /// Holds back everything that is written from now on. Any bytes that were held already are discarded.
    pub fn hold(&mut self) {
        self.held = Some(Vec::new());
    }

    /// Calls `change` on the held bytes, writes and flushes them, and stops holding. Fails if the writer does.
    pub fn release(&mut self, change: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let mut held = self.held.take().unwrap_or_default();
        change(&mut held);
        self.writer.write_all(&held).and_then(|()| self.writer.flush())
    }

    /// Returns the wrapped writer. Bytes that are still held are lost.
    pub fn into_inner(self) -> W {
        self.writer
    }
}

impl<W: Write> Write for HoldingWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.held {
            Some(held) => held.write(bytes),
            None => self.writer.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

//! Changing some of what another library writes.

use std::io::{self, Write};

/// A writer that can hold bytes back, so that they can be changed before they go on.
#[derive(Debug)]
pub struct HoldingWriter<W> {
    writer: W,
    held: Option<Vec<u8>>,
}

impl<W: Write> HoldingWriter<W> {
    /// Starts by passing everything on.
    pub fn new(writer: W) -> Self {
        Self { writer, held: None }
    }

    /// Keeps what is written from now on.
    pub fn hold(&mut self) {
        self.held = Some(Vec::new());
    }

    /// Passes on what was kept, once `change` has seen it, and keeps no more.
    pub fn release(&mut self, change: impl FnOnce(&mut Vec<u8>)) -> io::Result<()> {
        let mut held = self.held.take().unwrap_or_default();
        change(&mut held);
        self.writer.write_all(&held).and_then(|()| self.writer.flush())
    }

    /// The writer.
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

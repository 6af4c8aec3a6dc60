//! Reading bytes from any source of an IPC reader: a stream, a seekable file, host memory or device memory.

use std::io::{Read, Seek, SeekFrom};

use bytes::Bytes;
use cuarrow_base::Count;
use cuarrow_memory::{Buffer, ExecContext, IoContext, Result};

use crate::error::invalid_data;

pub(super) trait ReadAndSeek: Read + Seek + Send {}
impl<T: Read + Seek + Send> ReadAndSeek for T {}

pub(super) enum Source<'a> {
    Stream(Box<dyn Read + Send + 'a>),
    /// A reader that can seek, and the position at which its IPC bytes start.
    Seekable(Box<dyn ReadAndSeek + 'a>, u64),
    Host(Bytes),
    Device(Buffer),
}

/// A message's body.
pub(super) enum Body<'a> {
    Host(&'a [u8]),
    Device(Buffer),
}

pub(super) struct Input<'a> {
    source: Source<'a>,
    pub(super) position: usize,
    /// The number of bytes, which is unknown for a stream.
    pub(super) len: Option<usize>,
    /// The bytes that were read last. The vector is reused, so the host holds one message however long the input is.
    scratch: Vec<u8>,
}

impl<'a> Input<'a> {
    pub(super) fn new(mut source: Source<'a>) -> Result<Self> {
        let len = match &mut source {
            Source::Stream(_) => None,
            Source::Seekable(reader, start) => {
                *start = reader.stream_position().io_context("cannot seek")?;
                let end = reader.seek(SeekFrom::End(0)).io_context("cannot seek")?;
                reader.seek(SeekFrom::Start(*start)).io_context("cannot seek")?;
                Some(end.saturating_sub(*start) as usize)
            }
            Source::Host(bytes) => Some(bytes.len()),
            Source::Device(buffer) => Some(buffer.len()),
        };
        Ok(Self { source, position: 0, len, scratch: Vec::new() })
    }

    /// Goes to a position. The input must have a known length, and the position must be within it.
    pub(super) fn seek(&mut self, position: usize) -> Result<()> {
        if let Source::Seekable(reader, start) = &mut self.source
            && position != self.position
        {
            reader.seek(SeekFrom::Start(*start + position as u64)).io_context("cannot seek")?;
        }
        self.position = position;
        Ok(())
    }

    /// The next `max_len` bytes, or as many as there are. Memory grows with the bytes that exist, not with `max_len`.
    pub(super) fn read_up_to(&mut self, max_len: usize, ctx: &ExecContext) -> Result<&[u8]> {
        let (start, max_len) =
            (self.position, self.len.map_or(max_len, |len| max_len.min(len - self.position)));
        self.scratch.clear();
        let reader: &mut dyn Read = match &mut self.source {
            Source::Stream(reader) => reader,
            Source::Seekable(reader, _) => {
                // If the reservation fails, the read below fails too, and reports it.
                _ = self.scratch.try_reserve_exact(max_len);
                reader
            }
            Source::Host(bytes) => {
                self.position += max_len;
                return Ok(&bytes[start..start + max_len]);
            }
            Source::Device(buffer) => {
                (self.scratch, self.position) =
                    (buffer.slice(start, max_len)?.to_host(ctx)?, start + max_len);
                return Ok(&self.scratch);
            }
        };
        self.position +=
            reader.take(max_len as u64).read_to_end(&mut self.scratch).io_context("cannot read")?;
        Ok(&self.scratch)
    }

    /// The next `len` bytes. If there are fewer, the error calls them `what`.
    pub(super) fn read_exactly(&mut self, len: usize, what: &str, ctx: &ExecContext) -> Result<&[u8]> {
        self.check_left(len, what)?;
        let bytes = self.read_up_to(len, ctx)?;
        check_enough(len, bytes.len(), what).map(|()| bytes)
    }

    /// As [`Self::read_exactly`], but bytes on a device stay there.
    pub(super) fn body(&mut self, len: usize, ctx: &ExecContext) -> Result<Body<'_>> {
        self.check_left(len, "its body")?;
        if let Source::Device(buffer) = &self.source {
            self.position += len;
            return buffer.slice(self.position - len, len).map(Body::Device);
        }
        self.read_exactly(len, "its body", ctx).map(Body::Host)
    }

    fn check_left(&self, len: usize, what: &str) -> Result<()> {
        self.len.map_or(Ok(()), |all| check_enough(len, all - self.position, what))
    }
}

pub(super) fn check_enough(needed: usize, left: usize, what: &str) -> Result<()> {
    if needed <= left {
        return Ok(());
    }
    Err(invalid_data(format!(
        "it is cut short: {what} should have {} bytes, and {} are left",
        Count(needed),
        Count(left)
    )))
}

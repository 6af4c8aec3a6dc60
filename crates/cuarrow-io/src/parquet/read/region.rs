//! Reading a file's bytes from many threads.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use cuarrow_memory::{IoContext, Result};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};

use crate::error::invalid_data;
use crate::source::Reader;

/// A range of a file's bytes, in the file or in memory. It is addressed by positions in the file.
#[derive(Clone)]
pub(super) struct Region {
    storage: Storage,
    pub(super) end: u64,
}

#[derive(Clone)]
enum Storage {
    File(Arc<File>),
    /// Bytes that have been read, and the position in the file of the first byte.
    Memory(Bytes, u64),
}

impl Region {
    pub(super) fn of(file: File) -> Result<Self> {
        Ok(Self {
            end: file.metadata().io_context("it has no size")?.len(),
            storage: Storage::File(Arc::new(file)),
        })
    }

    /// Copies all the bytes of a pipe: to memory if they are few, or else to a temporary file.
    pub(super) fn copy_of(mut reader: Reader) -> Result<Self> {
        const MAX_BYTES_IN_MEMORY: u64 = 16 << 20;
        let mut start = Vec::new();
        let end = reader
            .by_ref()
            .take(MAX_BYTES_IN_MEMORY)
            .read_to_end(&mut start)
            .io_context("it cannot be read")? as u64;
        if end < MAX_BYTES_IN_MEMORY {
            return Ok(Self { end, storage: Storage::Memory(start.into(), 0) });
        }
        let mut copy = tempfile::tempfile().io_context("cannot make a temporary file for it")?;
        io::copy(&mut BufReader::with_capacity(1 << 20, start.chain(reader)), &mut copy)
            .io_context("cannot copy it to a temporary file")?;
        Self::of(copy)
    }

    /// Reads a range into memory. The result has only those bytes, and never reads the file again.
    pub(super) fn load(&self, range: Range<u64>) -> Result<Self> {
        Ok(Self { end: range.end, storage: Storage::Memory(self.read(range.clone())?, range.start) })
    }

    pub(super) fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.start > range.end || range.end > self.end {
            return Err(invalid_data("it ends early"));
        }
        match &self.storage {
            Storage::Memory(bytes, first) => {
                Ok(bytes.slice((range.start - first) as usize..(range.end - first) as usize))
            }
            Storage::File(file) => {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut bytes, range.start).io_context("it cannot be read")?;
                Ok(bytes.into())
            }
        }
    }
}

impl Length for Region {
    fn len(&self) -> u64 {
        self.end
    }
}

/// The `parquet` crate's own reader of files seeks, so threads could not share it.
impl ChunkReader for Region {
    type T = HeaderReader;

    fn get_read(&self, start: u64) -> Result<HeaderReader, ParquetError> {
        Ok(HeaderReader { region: self.clone(), position: start, buffered: Bytes::new() })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.read(start..start + length as u64).map_err(|error| ParquetError::External(error.into()))
    }
}

/// Most page headers fit in this many bytes.
pub(super) const TYPICAL_HEADER_BYTES: u64 = 512;

pub(super) struct HeaderReader {
    region: Region,
    position: u64,
    buffered: Bytes,
}

impl Read for HeaderReader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.buffered.is_empty() {
            let end = self.region.end.min(self.position + TYPICAL_HEADER_BYTES.max(target.len() as u64));
            self.buffered = self.region.read(self.position..end).map_err(io::Error::other)?;
            self.position = end;
        }
        let len = target.len().min(self.buffered.len());
        target[..len].copy_from_slice(&self.buffered.split_to(len));
        Ok(len)
    }
}

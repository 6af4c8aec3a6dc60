//! Finding the messages of a stream or a file.

use std::collections::HashMap;
use std::vec;

use arrow_ipc as fb;
use cuarrow_base::Size;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::input::{Input, check_enough};
use super::pairs::{Table, escape_pairs};
use super::schema::{metadata_of, verify_footer};
use crate::error::invalid_data;

/// The most bytes of metadata in a message or a footer. That is room for some three million columns, or ten million
/// batches in a file.
const MAX_METADATA_BYTES: usize = 256 << 20;
const MAGIC: &[u8] = b"ARROW1";
/// The bytes that end a file: the footer's length, and the magic.
pub(super) const TAIL_BYTES: usize = 10;
/// Writers pad the first magic to their alignment, which is at most this many bytes.
const MAX_PADDING_BYTES: usize = 4096;
/// The marker that has come before a message's length since Arrow 0.15.
const CONTINUATION: i32 = -1;

/// How the next message is found.
enum Order {
    Stream,
    /// A file that cannot seek is read as the stream inside it. The number counts its messages so far.
    FileAsStream(usize),
    /// A file that is read by its footer. It has the offsets of the dictionaries and then the batches, and the number
    /// of the file's bytes that no message has used yet. Without that count, messages that overlap would let a small
    /// file take any amount of time and memory.
    Blocks(vec::IntoIter<usize>, usize),
}

/// Reads the messages of a stream or a file, in order.
pub(super) struct Messages<'a> {
    pub(super) input: Input<'a>,
    order: Order,
    /// Four bytes that have been read already, and that belong to the next message.
    peeked: Option<i32>,
    /// The offset at which the last message starts.
    pub(super) start: usize,
    pub(super) file_metadata: HashMap<String, String>,
}

impl<'a> Messages<'a> {
    /// Finds out whether the input is a file or a stream. Also returns a file's footer, if the input can seek to it.
    pub(super) fn open(input: Input<'a>, ctx: &ExecContext) -> Result<(Self, Option<Vec<u8>>)> {
        let mut messages =
            Self { input, order: Order::Stream, peeked: None, start: 0, file_metadata: HashMap::new() };
        let first = messages.word(ctx)?;
        let refuse = |message: &str| Err(Error::new(ErrorKind::Unsupported, message));
        match first.map(i32::to_le_bytes).as_ref() {
            Some(b"FEA1") => {
                return refuse(
                    "it is Feather V1: write it again as Feather V2, which is Arrow's file format",
                );
            }
            Some(b"PAR1") => return refuse("it is Parquet, not Arrow IPC"),
            Some(b"ARRO") if messages.input.read_exactly(4, "its magic", ctx)?.starts_with(b"W1") => {}
            Some(b"ARRO") => return Err(invalid_data("it is not Arrow IPC")),
            _ => return Ok((Self { peeked: first, ..messages }, None)),
        }
        if let Some(len) = messages.input.len {
            let footer = messages.read_footer(len, ctx).map_err(|error| error.context("the footer"))?;
            return Ok((messages, Some(footer)));
        }
        messages.order = Order::FileAsStream(0);
        let mut word = messages.word(ctx)?;
        while word == Some(0) && messages.input.position < MAX_PADDING_BYTES {
            word = messages.word(ctx)?;
        }
        Ok((Self { peeked: word, ..messages }, None))
    }

    pub(super) fn is_file(&self) -> bool {
        !matches!(self.order, Order::Stream)
    }

    /// The next message's metadata. Its body is next in the input.
    pub(super) fn next(&mut self, ctx: &ExecContext) -> Result<Option<Vec<u8>>> {
        if let Order::Blocks(blocks, left) = &mut self.order {
            *left = left
                .checked_sub(self.input.position - self.start)
                .ok_or_else(|| invalid_data("it overlaps another"))?;
            let Some(block) = blocks.next() else { return Ok(None) };
            self.input.seek(block)?;
        }
        self.start = self.input.position - self.peeked.map_or(0, |_| 4);
        let len = match self.word(ctx)? {
            Some(CONTINUATION) => {
                self.word(ctx)?.ok_or_else(|| invalid_data("it is cut short before its length"))?
            }
            // A stream may end without an end marker.
            word => word.unwrap_or(0),
        };
        match (&mut self.order, len) {
            (Order::Stream, 0) => return Ok(None),
            (&mut Order::FileAsStream(count), 0) => {
                return self
                    .check_footer(count, ctx)
                    .map(|()| None)
                    .map_err(|error| error.context("the footer"));
            }
            (Order::FileAsStream(count), _) => *count += 1,
            _ => {}
        }
        let mut metadata = self.input.read_exactly(metadata_len(len)?, "its metadata", ctx)?.to_vec();
        escape_pairs(&mut metadata, Table::Message);
        Ok(Some(metadata))
    }

    fn word(&mut self, ctx: &ExecContext) -> Result<Option<i32>> {
        if self.peeked.is_some() {
            return Ok(self.peeked.take());
        }
        match self.input.read_up_to(4, ctx)? {
            [] => Ok(None),
            bytes => check_enough(4, bytes.len(), "a length")
                .map(|()| bytes.first_chunk().map(|word| i32::from_le_bytes(*word))),
        }
    }

    fn read_footer(&mut self, len: usize, ctx: &ExecContext) -> Result<Vec<u8>> {
        self.input.seek(len.saturating_sub(TAIL_BYTES))?;
        let footer_len = footer_len(self.input.read_up_to(TAIL_BYTES, ctx)?)?;
        check_enough(footer_len, len - TAIL_BYTES, "it")?;
        let start = len - TAIL_BYTES - footer_len;
        self.input.seek(start)?;
        let mut bytes = self.input.read_exactly(footer_len, "it", ctx)?.to_vec();
        escape_pairs(&mut bytes, Table::Footer);
        let footer = verify_footer(&bytes)?;
        let place = |block: &fb::Block| {
            let place = usize::try_from(block.offset()).ok().filter(|&place| place < start);
            place.ok_or_else(|| {
                invalid_data(format!("it lists a message at byte {}, outside the file", block.offset()))
            })
        };
        let places = blocks(footer).map(place).collect::<Result<Vec<_>>>()?;
        (self.order, self.file_metadata) =
            (Order::Blocks(places.into_iter(), len), metadata_of(footer.custom_metadata()));
        self.start = start;
        Ok(bytes)
    }

    /// Checks that the rest of the input is a footer, and that it lists all `count` messages apart from the schema.
    fn check_footer(&mut self, count: usize, ctx: &ExecContext) -> Result<()> {
        let rest = self.input.read_up_to(MAX_METADATA_BYTES + MAX_PADDING_BYTES, ctx)?;
        let (rest, tail) = rest.split_at(rest.len().saturating_sub(TAIL_BYTES));
        let len = footer_len(tail)?;
        check_enough(len, rest.len(), "it")?;
        let mut bytes = rest[rest.len() - len..].to_vec();
        escape_pairs(&mut bytes, Table::Footer);
        let footer = verify_footer(&bytes)?;
        if blocks(footer).count() + 1 != count {
            return Err(invalid_data(
                "it lists other messages than the file has, so the file must be read with seeking",
            ));
        }
        self.file_metadata = metadata_of(footer.custom_metadata());
        Ok(())
    }
}

fn blocks(footer: fb::Footer<'_>) -> impl Iterator<Item = &fb::Block> {
    footer.dictionaries().into_iter().chain(footer.recordBatches()).flatten()
}

pub(super) fn footer_len(tail: &[u8]) -> Result<usize> {
    match tail.split_first_chunk() {
        Some((len, MAGIC)) => metadata_len(i32::from_le_bytes(*len)),
        _ => Err(invalid_data("it is missing: the file is cut short")),
    }
}

fn metadata_len(len: i32) -> Result<usize> {
    let valid = usize::try_from(len).ok().filter(|len| (1..=MAX_METADATA_BYTES).contains(len));
    valid.ok_or_else(|| {
        invalid_data(format!(
            "its metadata claims {len} bytes, and may have up to {}",
            Size(MAX_METADATA_BYTES)
        ))
    })
}

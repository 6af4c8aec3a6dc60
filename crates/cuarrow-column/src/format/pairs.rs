//! Escaping and restoring the custom metadata inside Arrow's FlatBuffers. The `flatbuffers` crate reads and writes
//! strings only if they are UTF-8, but Arrow C++ puts any bytes in them.

use std::ops::Range;

use crate::layout::MAX_DEPTH;
use crate::metadata::{escaped, restored};

/// The FlatBuffers tables that may hold pairs of metadata, or that lead to such tables.
#[derive(Clone, Copy)]
pub(super) enum Table {
    Message,
    Footer,
    Schema,
    Field,
}

/// The type of a message's header, when that is a schema.
const SCHEMA_HEADER: u8 = 1;

/// Replaces each pair that is not UTF-8 with its [`escaped`] form. Malformed bytes are left for the verifier to report.
pub(super) fn escape_pairs(bytes: &mut Vec<u8>, root: Table) {
    // Pairs may share a string, so a small buffer could otherwise stand for any amount of text.
    let mut budget = max_apparent_size(bytes.len());
    for slots in find_pairs(bytes, root) {
        let [Some(key), Some(value)] = slots.map(|slot| string(bytes, slot)) else { continue };
        let Some(left) = budget.checked_sub(2 * (key.len() + value.len())) else { return };
        budget = left;
        let Some((key, value)) = escaped(&bytes[key], &bytes[value]) else { continue };
        // An offset points forwards, so the new strings can go at the end.
        for (slot, text) in slots.into_iter().zip([key, value]) {
            let start = bytes.len().next_multiple_of(4);
            bytes.resize(start, 0);
            bytes[slot..slot + 4].copy_from_slice(&((start - slot) as u32).to_le_bytes());
            bytes.extend((text.len() as u32).to_le_bytes().into_iter().chain(text).chain([0]));
        }
    }
}

/// Undoes [`escape_pairs`] in a FlatBuffer that arrow-rs has encoded, and that therefore shares no string. Each string
/// gets shorter, so it stays in its place.
pub(super) fn restore_pairs(bytes: &mut [u8], root: Table) {
    for slots in find_pairs(bytes, root) {
        let [Some(key), Some(value)] = slots.map(|slot| string(bytes, slot)) else { continue };
        let Some(raw) = restored(&bytes[key.clone()], &bytes[value.clone()]) else { continue };
        for (place, raw) in [(key, raw.0), (value, raw.1)] {
            bytes[place.clone()].fill(0);
            bytes[place.start..][..raw.len()].copy_from_slice(&raw);
            bytes[place.start - 4..place.start].copy_from_slice(&(raw.len() as u32).to_le_bytes());
        }
    }
}

/// For each pair of metadata, the positions of the offsets to its key and to its value.
fn find_pairs(bytes: &[u8], root: Table) -> Vec<[usize; 2]> {
    let mut search = Search { bytes, tables_left: bytes.len() / 4, found: Vec::new() };
    follow(bytes, 0).into_iter().for_each(|table| search.visit(table, root, 0));
    search.found
}

struct Search<'a> {
    bytes: &'a [u8],
    /// How many more tables may be visited. One table can be referred to many times, so the work needs this bound.
    tables_left: usize,
    found: Vec<[usize; 2]>,
}

impl Search<'_> {
    /// Finds the pairs in a table and below it. The numbers are the positions of fields in Arrow's `Message.fbs`,
    /// `File.fbs` and `Schema.fbs`.
    fn visit(&mut self, table: usize, kind: Table, depth: usize) {
        let bytes = self.bytes;
        let child = |field| follow(bytes, slot(bytes, table, field)?);
        let has_schema = || slot(bytes, table, 1).and_then(|at| bytes.get(at)) == Some(&SCHEMA_HEADER);
        let (pairs, schema, fields) = match kind {
            Table::Message => (child(4), child(2).filter(|_| has_schema()), None),
            Table::Footer => (child(4), child(1), None),
            Table::Schema => (child(2), None, child(1)),
            Table::Field => (child(6), None, child(5).filter(|_| depth <= MAX_DEPTH + 2)),
        };
        for pair in self.tables(pairs) {
            self.found.extend(slot(bytes, pair, 0).zip(slot(bytes, pair, 1)).map(<[_; 2]>::from));
        }
        schema.into_iter().for_each(|schema| self.visit(schema, Table::Schema, depth + 1));
        self.tables(fields).into_iter().for_each(|field| self.visit(field, Table::Field, depth + 1));
    }

    fn tables(&mut self, vector: Option<usize>) -> Vec<usize> {
        let Some((start, len)) = vector.and_then(|at| Some((at + 4, word(self.bytes, at)?))) else {
            return vec![];
        };
        let len = len.min(self.tables_left);
        self.tables_left -= len;
        (0..len).map_while(|index| follow(self.bytes, start + 4 * index)).collect()
    }
}

fn word(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// The position that the offset at `at` points to.
fn follow(bytes: &[u8], at: usize) -> Option<usize> {
    Some(at + word(bytes, at)?)
}

/// The position at which a table keeps a field, if it has that field.
fn slot(bytes: &[u8], table: usize, field: usize) -> Option<usize> {
    let vtable = table.checked_add_signed(-(word(bytes, table)? as i32 as isize))?;
    let entry = |index: usize| {
        Some(usize::from(u16::from_le_bytes(*bytes.get(vtable + 2 * index..)?.first_chunk()?)))
    };
    let is_listed = 2 * (field + 2) < entry(0)?;
    entry(field + 2).filter(|&offset| is_listed && offset > 0).map(|offset| table + offset)
}

fn string(bytes: &[u8], slot: usize) -> Option<Range<usize>> {
    let at = follow(bytes, slot)?;
    Some(at + 4..at + 4 + word(bytes, at)?).filter(|text| text.end <= bytes.len())
}

/// The most bytes that a FlatBuffer of this length may expand to, if shared strings and tables count each time that
/// they are used. Polars writes an Enum's categories once, for all the columns that have them.
pub(super) fn max_apparent_size(len: usize) -> usize {
    (16 * len).max((8192 * len).min(256 << 20))
}

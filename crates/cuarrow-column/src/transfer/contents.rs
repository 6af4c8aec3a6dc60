//! A quick check, on all cores, of the contents of one level of an array that has come to the host.
//!
//! It only says that they are valid. If they may not be, [`host_array`](super::host_array) finds what is wrong.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_schema::DataType;
use simdutf8::basic::from_utf8;

use super::views::long_view;
use crate::cores::map_blocks;
use crate::dictionary::key_capacity;
use crate::layout::Layout;

/// The buffers are large enough for `len` rows, and may have any alignment. `items` is the length of the first child.
pub(super) fn are_surely_valid(
    data_type: &DataType,
    len: usize,
    validity: Option<&Buffer>,
    buffers: &[Buffer],
    items: usize,
) -> bool {
    let is_text = matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
    let all = |check: &(dyn Fn(Range<usize>) -> bool + Sync)| {
        !map_blocks(len, buffers.iter().map(Buffer::len).sum(), check).contains(&false)
    };
    let text = buffers.get(1).filter(|_| is_text).map(Buffer::as_slice);
    let offsets = |width, limit| match width {
        4 => all(&|rows| {
            are_offsets_valid(&buffers[0], rows, limit, text, |raw| i32::from_le_bytes(raw).into())
        }),
        _ => all(&|rows| are_offsets_valid(&buffers[0], rows, limit, text, i64::from_le_bytes)),
    };
    match (Layout::of(data_type), data_type) {
        (Ok(Layout::Bytes(width)), _) => len > 0 && offsets(width, buffers[1].len()),
        (Ok(Layout::List(width)), _) => len > 0 && offsets(width, items),
        (Ok(Layout::Views), _) => all(&|rows| are_views_valid(&buffers[0], rows, &buffers[1..], is_text)),
        (Ok(Layout::Dictionary(width)), DataType::Dictionary(key_type, _)) => {
            // Read as unsigned, a negative key is above every other.
            let limit = (items as u128).min(key_capacity(key_type)) as u64;
            let validity = validity.map(|bits| BooleanBuffer::new(bits.clone(), 0, len));
            let (keys, validity) = (&buffers[0], validity.as_ref());
            all(&|rows| match width {
                1 => are_keys_valid(keys, rows, validity, limit, u8::from_le_bytes),
                2 => are_keys_valid(keys, rows, validity, limit, u16::from_le_bytes),
                4 => are_keys_valid(keys, rows, validity, limit, u32::from_le_bytes),
                _ => are_keys_valid(keys, rows, validity, limit, u64::from_le_bytes),
            })
        }
        (layout, _) => layout.is_ok_and(|layout| !layout.needs_validation()),
    }
}

fn are_offsets_valid<const WIDTH: usize>(
    offsets: &[u8],
    rows: Range<usize>,
    limit: usize,
    text: Option<&[u8]>,
    read: impl Fn([u8; WIDTH]) -> i64,
) -> bool {
    let offsets = &offsets.as_chunks().0[rows.start..=rows.end];
    let (first, last) = (read(offsets[0]), read(offsets[rows.len()]));
    // With no early exit, the compiler uses vector instructions.
    let rise = offsets.iter().zip(&offsets[1..]).fold(true, |rise, (&a, &b)| rise & (read(a) <= read(b)));
    if !rise || first < 0 || last as usize > limit {
        return false;
    }
    let Some(bytes) = text.map(|text| &text[first as usize..last as usize]) else { return true };
    let is_whole =
        |text: &str| offsets.iter().all(|&offset| text.is_char_boundary((read(offset) - first) as usize));
    bytes.is_ascii() || from_utf8(bytes).is_ok_and(is_whole)
}

fn are_keys_valid<const WIDTH: usize, K: Ord + Into<u64>>(
    keys: &[u8],
    rows: Range<usize>,
    validity: Option<&BooleanBuffer>,
    limit: u64,
    read: impl Fn([u8; WIDTH]) -> K,
) -> bool {
    let keys = keys.as_chunks().0[rows.clone()].iter().map(|&key| read(key));
    let is_null = |row| validity.is_some_and(|bits| !bits.value(row));
    keys.clone().max().is_none_or(|key| key.into() < limit)
        || keys.zip(rows).all(|(key, row)| key.into() < limit || is_null(row))
}

/// arrow-rs reads the views of nulls too, so these count like any other.
fn are_views_valid(views: &[u8], rows: Range<usize>, data: &[Buffer], is_text: bool) -> bool {
    /// The top bit of each of the twelve bytes that a view can hold.
    const NOT_ASCII: u128 = 0x8080_8080_8080_8080_8080_8080 << 32;
    views.as_chunks::<16>().0[rows].iter().all(|raw| {
        let view = u128::from_le_bytes(*raw);
        let Some(long) = long_view(view) else {
            let len = view as u32 as usize;
            let is_padded = view >> 32 >> (8 * len) == 0;
            return is_padded && (!is_text || view & NOT_ASCII == 0 || from_utf8(&raw[4..4 + len]).is_ok());
        };
        let range = long.offset as usize..long.offset as usize + long.length as usize;
        data.get(long.buffer_index as usize).and_then(|buffer| buffer.get(range)).is_some_and(|bytes| {
            bytes[..4] == raw[4..8] && (!is_text || bytes.is_ascii() || from_utf8(bytes).is_ok())
        })
    })
}

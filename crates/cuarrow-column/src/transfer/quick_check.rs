//! A quick check, on all cores, of the contents of one level of a downloaded array.
//!
//! The check can only confirm that the contents are valid. If it does not, [`host_array`](super::host_array) validates
//! them again, and finds what is wrong.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::{ByteView, MAX_INLINE_VIEW_LEN};
use arrow_schema::DataType;
use cuarrow_base::map_row_ranges;
use simdutf8::basic::from_utf8;

use super::views::{prefetch, read_view, visit_long};
use crate::layout::Layout;
use crate::merge::key_capacity;

/// True if the contents are certainly valid. The buffers must be large enough for `len` rows, and may have any
/// alignment. `items` is the length of the first child.
pub(super) fn passes_quick_check(
    data_type: &DataType,
    len: usize,
    validity: Option<&Buffer>,
    buffers: &[Buffer],
    items: usize,
) -> bool {
    let is_text = matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View);
    let all = |check: &(dyn Fn(Range<usize>) -> bool + Sync)| {
        !map_row_ranges(len, buffers.iter().map(Buffer::len).sum(), check).contains(&false)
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
    // This loop has no early exit, so that the compiler can use vector instructions.
    let rise = offsets.iter().zip(&offsets[1..]).fold(true, |rise, (&a, &b)| rise & (read(a) <= read(b)));
    if !rise || first < 0 || last as usize > limit {
        return false;
    }
    let Some(bytes) = text.map(|text| &text[first as usize..last as usize]) else { return true };
    let splits_at_chars =
        |text: &str| offsets.iter().all(|&offset| text.is_char_boundary((read(offset) - first) as usize));
    bytes.is_ascii() || from_utf8(bytes).is_ok_and(splits_at_chars)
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

/// arrow-rs reads the views of nulls too, so they must be as valid as any other view.
fn are_views_valid(views: &[u8], rows: Range<usize>, data: &[Buffer], is_text: bool) -> bool {
    /// The top bit of each of the twelve bytes that a view can hold.
    const NOT_ASCII: u128 = 0x8080_8080_8080_8080_8080_8080 << 32;
    let views = &views.as_chunks::<16>().0[rows];
    let padding = |len: usize| u128::MAX << 32 << (8 * len);
    let bytes_of = |view: ByteView| {
        data.get(view.buffer_index as usize)?.get(view.offset as usize..)?.get(..view.length as usize)
    };
    let (mut forbidden_bits, mut is_valid, mut is_ascii) = (0, true, true);
    // Long values mostly lie end to end. Each such run of bytes is tested for ASCII in one call.
    let (mut index, mut buffer, mut run) = (0, data.first().map_or(&[][..], Buffer::as_slice), 0..0);
    // For each length of an inline view, the bits that must be clear if it holds ASCII padded with zeros. The last item
    // is for long views.
    let mut forbidden: [u128; 14] =
        std::array::from_fn(
            |len| if len > 12 { 0 } else { padding(len) | (NOT_ASCII * u128::from(is_text)) },
        );
    if data.iter().all(Buffer::is_empty) {
        forbidden[13] = u128::MAX;
        let forbidden_in = |view: u128| view & forbidden[(view as u32).min(13) as usize];
        if views.iter().map(read_view).fold(0, |all, view| all | forbidden_in(view)) == 0 {
            return true;
        }
    }
    visit_long(
        views,
        |view| forbidden_bits |= view & forbidden[(view as u32).min(13) as usize],
        |_, view| {
            let start = view.offset as usize;
            if view.buffer_index != index || start != run.end {
                is_ascii &= !is_text || buffer.get(run.clone()).is_some_and(<[u8]>::is_ascii);
                is_valid &= run.end <= buffer.len();
                (index, run.start) = (view.buffer_index, start);
                buffer = data.get(index as usize).map_or(&[], Buffer::as_slice);
            }
            prefetch(buffer.as_ptr().wrapping_add(start));
            run.end = start + view.length as usize;
            is_valid &= buffer.get(start..start + 4) == Some(&view.prefix.to_le_bytes());
        },
    );
    is_valid &= run.end <= buffer.len();
    if is_valid && forbidden_bits == 0 && is_ascii && (!is_text || buffer[run].is_ascii()) {
        return true;
    }
    let is_utf8 = |raw: &[u8; 16]| match u128::from_le_bytes(*raw) {
        view if view as u32 > MAX_INLINE_VIEW_LEN => {
            bytes_of(view.into()).is_some_and(|bytes| from_utf8(bytes).is_ok())
        }
        view => view & padding(view as u32 as usize) == 0 && from_utf8(&raw[4..]).is_ok(),
    };
    is_valid && is_text && views.iter().all(is_utf8)
}

//! Checking pages of delta-encoded strings. The `parquet` crate allocates memory for as many lengths as such a page
//! claims.

use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::schema::types::ColumnDescriptor;

use crate::parquet::thrift::Thrift;

/// False if the page claims more lengths than it has values, or is too damaged to tell.
pub(super) fn are_counts_valid(page: &Page, leaf: &ColumnDescriptor) -> bool {
    // The second encoding has a run of prefix lengths too.
    let runs = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => return true,
    };
    let Some(values) = levels_len(page, leaf).and_then(|len| page.buffer().get(len..)) else { return false };
    let mut bytes = Thrift::new(values);
    values.is_empty() || (0..runs).all(|_| skip_lengths(&mut bytes, page.num_values().into()).is_some())
}

/// The number of bytes of repetition and definition levels that come before a page's values.
fn levels_len(page: &Page, leaf: &ColumnDescriptor) -> Option<usize> {
    match *page {
        Page::DataPageV2 { def_levels_byte_len, rep_levels_byte_len, .. } => {
            Some(def_levels_byte_len as usize + rep_levels_byte_len as usize)
        }
        Page::DataPage { rep_level_encoding, def_level_encoding, num_values, .. } => {
            let kinds =
                [(leaf.max_rep_level(), rep_level_encoding), (leaf.max_def_level(), def_level_encoding)];
            kinds.into_iter().filter(|&(max_level, _)| max_level > 0).try_fold(
                0,
                |at, (max_level, encoding)| match encoding {
                    Encoding::RLE => {
                        Some(at + 4 + u32::from_le_bytes(*page.buffer().get(at..)?.first_chunk()?) as usize)
                    }
                    _ => Some(at + (num_values as usize * (max_level.ilog2() as usize + 1)).div_ceil(8)),
                },
            )
        }
        Page::DictionaryPage { .. } => None,
    }
}

/// Skips a run of `DELTA_BINARY_PACKED` integers. Gives `None` if it has more than `max_count`.
fn skip_lengths(bytes: &mut Thrift<'_>, max_count: u64) -> Option<()> {
    let (block, parts, count) =
        (bytes.unsigned()?, bytes.unsigned()?, bytes.unsigned().filter(|&count| count <= max_count)?);
    let in_part = block.checked_div(parts).filter(|&in_part| in_part > 0)?;
    // The first integer is in the header.
    bytes.unsigned()?;
    let mut left = count.saturating_sub(1);
    while left > 0 {
        bytes.unsigned()?;
        for &width in bytes.take(parts as usize)? {
            if left > 0 {
                bytes.take((in_part.checked_mul(width.into())? / 8) as usize)?;
                left = left.saturating_sub(in_part);
            }
        }
    }
    Some(())
}

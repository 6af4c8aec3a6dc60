//! Writing a dictionary of text or binary unchanged: in its order, and with the values that no row uses. This module
//! calls such a dictionary's values its categories.
//!
//! The `parquet` crate writes only dictionaries that it has built itself, in the order in which rows use the values. So
//! the crate is given only the keys, as plain integers. This module then puts a dictionary page in front of the crate's
//! pages, and marks their values as keys into it.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{AnyDictionaryArray, Array, ArrayRef, Int32Array, make_array};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};
use bytes::Bytes;
use cuarrow_column::dictionary::merge;
use cuarrow_memory::Result;
use parquet::basic::{Compression as Codec, Encoding, PageType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::{ColumnChunkMetaData, PageEncodingStats};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use crate::error::unsupported;
use crate::parquet::OrInvalid;
use crate::parquet::arrays::{bytes_at, dictionaries_in};
use crate::parquet::schema::{is_byte_array, leaves};
use crate::parquet::thrift::push_unsigned;

/// A least or greatest value with more bytes than this is left out of the statistics.
const MAX_BOUND_BYTES: usize = 256;
const CANNOT_ENCODE: &str = "its dictionary cannot be encoded";

/// The one dictionary that a leaf has in a row group.
pub(super) struct Categories {
    /// The dictionary's page: each value after its length. No value repeats, and none is null.
    plain: Vec<u8>,
    /// Where each value is in the page.
    values: Vec<Range<usize>>,
    /// For each chunk that is still to come, in reverse order: the new key of each of its values.
    new_keys: Vec<Arc<[Option<i32>]>>,
}

impl Categories {
    /// For each leaf of a column, its categories, if it has any.
    pub(super) fn of(field: &Field, chunks: &[ArrayRef]) -> Result<Vec<Option<Self>>> {
        let chunks: Vec<_> = chunks.iter().map(|chunk| chunk.to_data()).collect();
        let mut dictionaries: Vec<_> =
            chunks.iter().map(|chunk| dictionaries_in(field, chunk).into_iter()).collect();
        let of_leaf = |leaf: &Field| {
            let DataType::Dictionary(..) = leaf.data_type() else { return Ok(None) };
            let leaf_dictionaries: Vec<_> =
                dictionaries.iter_mut().filter_map(|all| Some(all.next()?.1)).collect();
            has_categories(leaf)
                .then(|| Self::merge(&leaf_dictionaries, leaf.dict_is_ordered() == Some(true)))
                .transpose()
        };
        leaves(field).into_iter().map(of_leaf).collect()
    }

    /// Merges the dictionaries of one leaf, given the dictionary of each chunk.
    fn merge(dictionaries: &[&ArrayData], is_ordered: bool) -> Result<Self> {
        let runs: Vec<_> = dictionaries.chunk_by(|a, b| a.ptr_eq(b) || a == b).collect();
        let distinct: Vec<_> = runs.iter().map(|run| make_array(run[0].clone())).collect();
        let all = arrow_select::concat::concat(&distinct.iter().map(AsRef::as_ref).collect::<Vec<_>>())
            .or_invalid(CANNOT_ENCODE)?;
        let merged =
            merge(&all, &distinct.iter().map(|values| values.len()).collect::<Vec<_>>(), is_ordered)?;

        let (mut plain, mut values, mut keys) = (Vec::new(), Vec::new(), Vec::new());
        for row in 0..merged.values.len() {
            keys.push(merged.values.is_valid(row).then_some(values.len() as i32));
            if merged.values.is_valid(row) {
                let value = bytes_at(&merged.values, row);
                plain.extend_from_slice(&(value.len() as u32).to_le_bytes());
                values.push(plain.len()..plain.len() + value.len());
                plain.extend_from_slice(value);
            }
        }
        let (mut positions, mut new_keys) = (merged.positions.iter(), Vec::new());
        for run in runs {
            let run_keys: Arc<[_]> =
                positions.by_ref().take(run[0].len()).map(|&position| keys[position]).collect();
            new_keys.extend(run.iter().map(|_| run_keys.clone()));
        }
        new_keys.reverse();
        Ok(Self { plain, values, new_keys })
    }

    /// The keys of the next chunk, into this dictionary.
    pub(super) fn next_keys(&mut self, chunk: &dyn AnyDictionaryArray) -> Int32Array {
        match self.new_keys.pop().filter(|keys| !keys.is_empty()) {
            Some(keys) => chunk
                .normalized_keys()
                .into_iter()
                .enumerate()
                .map(|(row, key)| keys[key].filter(|_| chunk.is_valid(row)))
                .collect(),
            None => Int32Array::new_null(chunk.len()),
        }
    }

    /// Takes the pages that the `parquet` crate wrote for the keys, which are plain and not compressed. Returns the
    /// leaf's final pages, and their metadata.
    pub(super) fn encode(
        &self,
        file: &Bytes,
        keys: &ColumnChunkMetaData,
        leaf: ColumnDescPtr,
        codec: Codec,
    ) -> Result<(Bytes, ColumnChunkMetaData)> {
        let (mut output, mut size) = (TrackedWrite::new(Vec::new()), 0);
        let mut writer = SerializedPageWriter::new(&mut output);
        let mut write = |bytes: &[u8], page: &dyn Fn(Bytes) -> Page| {
            if bytes.len() > i32::MAX as usize / 2 {
                return Err(unsupported("Parquet cannot hold a dictionary of over 1 GiB"));
            }
            let page = CompressedPage::new(
                page(compressed(bytes, codec).or_invalid(CANNOT_ENCODE)?.into()),
                bytes.len(),
            );
            let written = writer.write_page(page).or_invalid(CANNOT_ENCODE)?;
            size += written.uncompressed_size as i64;
            Ok(written.bytes_written as i64)
        };
        let num_values = self.values.len() as u32;
        let first_page = write(&self.plain, &|buf| Page::DictionaryPage {
            buf,
            num_values,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        })?;

        let (mut is_used, mut pages) = (vec![false; self.values.len()], 0);
        for page in
            SerializedPageReader::new(Arc::new(file.clone()), keys, 0, None).or_invalid(CANNOT_ENCODE)?
        {
            let page = page.or_invalid(CANNOT_ENCODE)?;
            // A page starts with the repetition and definition levels that the leaf has, each after its length.
            let levels =
                [leaf.max_rep_level(), leaf.max_def_level()].into_iter().filter(|&max_level| max_level > 0);
            let len_at = |at: usize| {
                page.buffer()[at..].first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize)
            };
            let (levels, keys) = page.buffer().split_at(levels.fold(0, |at, _| at + 4 + len_at(at)));
            let keys: Vec<_> = keys.as_chunks().0.iter().map(|key| u32::from_le_bytes(*key)).collect();
            keys.iter().for_each(|&key| is_used[key as usize] = true);
            write(&[levels, &bit_packed(&keys, self.values.len())].concat(), &|buf| Page::DataPage {
                buf,
                num_values: page.num_values(),
                encoding: Encoding::RLE_DICTIONARY,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            })?;
            pages += 1;
        }

        let used = || {
            self.values
                .iter()
                .zip(&is_used)
                .filter(|(_, is_used)| **is_used)
                .map(|(value, _)| &self.plain[value.clone()])
        };
        let bounds =
            used().min().zip(used().max()).filter(|(min, max)| min.len().max(max.len()) <= MAX_BOUND_BYTES);
        let (min, max) = bounds.map(|(min, max)| (min.to_vec().into(), max.to_vec().into())).unzip();
        let nulls = keys.statistics().and_then(Statistics::null_count_opt);
        let bytes = output.into_inner().or_invalid(CANNOT_ENCODE)?;
        let metadata = ColumnChunkMetaData::builder(leaf)
            .set_compression(codec)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
            .set_page_encoding_stats(vec![
                PageEncodingStats {
                    page_type: PageType::DICTIONARY_PAGE,
                    encoding: Encoding::PLAIN,
                    count: 1,
                },
                PageEncodingStats {
                    page_type: PageType::DATA_PAGE,
                    encoding: Encoding::RLE_DICTIONARY,
                    count: pages,
                },
            ])
            .set_num_values(keys.num_values())
            .set_dictionary_page_offset(Some(0))
            .set_data_page_offset(first_page)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(size)
            .set_statistics(Statistics::byte_array(min, max, None, nulls, false));
        Ok((bytes.into(), metadata.build().or_invalid(CANNOT_ENCODE)?))
    }
}

/// Encodes keys below `count` as a data page holds them: the number of bits in a key, and then one bit-packed run in
/// groups of eight.
fn bit_packed(keys: &[u32], count: usize) -> Vec<u8> {
    let (width, groups) = (count.saturating_sub(1).max(1).ilog2() as usize + 1, keys.len().div_ceil(8));
    let mut bytes = vec![width as u8];
    if groups > 0 {
        push_unsigned(&mut bytes, groups << 1 | 1);
    }
    let (mut pending, mut pending_bits) = (0_u64, 0);
    for &key in keys.iter().chain(&[0; 8]).take(8 * groups) {
        (pending, pending_bits) = (pending | u64::from(key) << pending_bits, pending_bits + width);
        while pending_bits >= 8 {
            bytes.push(pending as u8);
            (pending, pending_bits) = (pending >> 8, pending_bits - 8);
        }
    }
    bytes
}

/// Compresses a page. The `parquet` crate's codecs are private.
fn compressed(bytes: &[u8], codec: Codec) -> io::Result<Vec<u8>> {
    match codec {
        Codec::SNAPPY => Ok(snap::raw::Encoder::new().compress_vec(bytes)?),
        Codec::LZ4_RAW => Ok(lz4_flex::block::compress(bytes)),
        Codec::ZSTD(level) => zstd::bulk::compress(bytes, level.compression_level()),
        Codec::GZIP(level) => {
            let mut encoder = flate2::write::GzEncoder::new(
                Vec::new(),
                flate2::Compression::new(level.compression_level()),
            );
            encoder.write_all(bytes).and_then(|()| encoder.finish())
        }
        Codec::BROTLI(level) => {
            let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, level.compression_level(), 22);
            encoder.write_all(bytes).map(|()| encoder.into_inner())
        }
        _ => Ok(bytes.into()),
    }
}

/// Whether a leaf is a dictionary that the file keeps unchanged.
pub(super) fn has_categories(leaf: &Field) -> bool {
    matches!(leaf.data_type(), DataType::Dictionary(_, values) if is_byte_array(values))
}

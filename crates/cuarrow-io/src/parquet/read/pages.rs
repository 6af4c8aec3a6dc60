//! The pages of one leaf column in one row group. Their headers say where threads can divide the work, and how many
//! bytes it yields.

use std::ops::Range;
use std::sync::Arc;

use cuarrow_base::{Count, Size};
use cuarrow_memory::Result;
use parquet::basic::{Compression, Type as PhysicalType};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::delta::are_counts_valid;
use super::region::{Region, TYPICAL_HEADER_BYTES};
use crate::error::invalid_data;
use crate::parquet::OrInvalid;
use crate::parquet::thrift::{Thrift, ThriftType};

/// Early versions of parquet-mr left the dictionary's header out of a column chunk's size. That header has at most this
/// many bytes.
const MAX_UNCOUNTED_BYTES: u64 = 100;

/// The pages of one leaf column in one row group.
pub(super) struct ColumnChunk {
    region: Region,
    descriptor: ColumnDescPtr,
    codec: Compression,
    /// The dictionary page, decompressed.
    dictionary: Option<Page>,
    pub(super) pages: Vec<PageEntry>,
}

pub(super) struct PageEntry {
    /// The page's bytes in the file, including its header.
    bytes: Range<u64>,
    /// The number of values, including nulls.
    pub(super) values: usize,
    /// The page's size once it is decompressed.
    pub(super) size: usize,
}

/// The parts of a `PageHeader` that this module needs. The numbers below are the ids of fields in `parquet.thrift`.
#[derive(Default)]
struct Header {
    len: usize,
    kind: i64,
    size: i64,
    compressed_size: i64,
    values: i64,
}

impl Header {
    const DICTIONARY: i64 = 2;
    const INDEX: i64 = 1;

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (mut thrift, mut header) = (Thrift::new(bytes), Self::default());
        thrift.fields(|thrift, id, kind| match (id, kind) {
            (1, ThriftType::I32) => thrift.integer().map(|number| header.kind = number),
            (2, ThriftType::I32) => thrift.integer().map(|number| header.size = number),
            (3, ThriftType::I32) => thrift.integer().map(|number| header.compressed_size = number),
            (5 | 7 | 8, ThriftType::STRUCT) => thrift.fields(|thrift, id, kind| match (id, kind) {
                (1, ThriftType::I32) => thrift.integer().map(|number| header.values = number),
                (1, _) => None,
                _ => thrift.skip(kind),
            }),
            (1..=3 | 5 | 7 | 8, _) => None,
            _ => thrift.skip(kind),
        })?;
        let is_valid = [header.size, header.compressed_size, header.values]
            .iter()
            .all(|number| (0..=i32::MAX.into()).contains(number));
        is_valid.then_some(Self { len: thrift.position, ..header })
    }

    fn read(region: &Region, start: u64, end: u64) -> Result<Self> {
        /// Arrow C++ has the same limit. Only statistics can make a header long.
        const MAX_HEADER_BYTES: u64 = 16 << 20;
        let mut lens = std::iter::successors(Some(TYPICAL_HEADER_BYTES), |len| {
            (*len < MAX_HEADER_BYTES && start + len < end).then_some(8 * len)
        });
        let header = lens.find_map(|len| {
            region.read(start..end.min(start + len)).map(|bytes| Self::parse(&bytes)).transpose()
        });
        header.unwrap_or_else(|| Err(invalid_data("its header is damaged, or ends early")))
    }

    /// Checks that the page could really decompress to the size that it claims. The decoder allocates that much before
    /// it looks at the page.
    fn check_claims(&self, chunk: &ColumnChunkMetaData) -> Result<()> {
        let max_ratio = match chunk.compression() {
            Compression::UNCOMPRESSED => return Ok(()),
            Compression::SNAPPY => 32,
            Compression::LZ4 | Compression::LZ4_RAW => 256,
            Compression::GZIP(_) => 1100,
            _ => i32::MAX.into(),
        };
        // A small claim does no harm, and some writers get a chunk's size wrong.
        if self.size > (1 << 24).max(chunk.uncompressed_size().min(max_ratio * self.compressed_size)) {
            return Err(invalid_data(format!(
                "it claims to hold {}, which it cannot",
                Size(self.size as usize)
            )));
        }
        Ok(())
    }
}

impl ColumnChunk {
    /// Reads the pages' headers and the dictionary. A chunk of up to `max_loaded_bytes` is read at once, and kept in
    /// memory.
    pub(super) fn open(
        file: &Region,
        chunk: &ColumnChunkMetaData,
        descriptor: ColumnDescPtr,
        max_loaded_bytes: usize,
    ) -> Result<Self> {
        if chunk.file_path().is_some_and(|path| !path.is_empty()) {
            return Err(crate::error::unsupported("its values are in another file"));
        }
        // Some writers give an offset of zero for a dictionary that does not exist.
        let first =
            chunk.dictionary_page_offset().filter(|&offset| offset > 0 && offset < chunk.data_page_offset());
        let place = u64::try_from(first.unwrap_or(chunk.data_page_offset()))
            .ok()
            .zip(u64::try_from(chunk.compressed_size()).ok());
        let place = place.filter(|(start, len)| start + len <= file.end);
        let (mut start, len) =
            place.ok_or_else(|| invalid_data("the footer puts its pages outside the file"))?;
        let end = file.end.min(start + len + MAX_UNCOUNTED_BYTES);
        let region = if len <= max_loaded_bytes as u64 { file.load(start..end)? } else { file.clone() };

        let mut this =
            Self { region, descriptor, codec: chunk.compression(), dictionary: None, pages: Vec::new() };
        let mut values = 0;
        while values < chunk.num_values() {
            let header = this
                .add_page(start, end, chunk)
                .map_err(|error| error.context(format!("the page at byte {}", Count(start as usize))))?;
            start += header.len as u64 + header.compressed_size as u64;
            values += if header.kind == Header::DICTIONARY { 0 } else { header.values };
        }
        Ok(this)
    }

    fn add_page(&mut self, start: u64, end: u64, chunk: &ColumnChunkMetaData) -> Result<Header> {
        let header = Header::read(&self.region, start, end)?;
        let bytes = start..start + header.len as u64 + header.compressed_size as u64;
        if bytes.end > end {
            return Err(invalid_data("it ends early"));
        }
        header.check_claims(chunk)?;
        match header.kind {
            Header::INDEX => {}
            Header::DICTIONARY if self.dictionary.is_some() || !self.pages.is_empty() => {
                return Err(invalid_data("it is a dictionary, and is not the first page"));
            }
            Header::DICTIONARY => {
                self.dictionary = self.reader(bytes)?.get_next_page().or_invalid("it cannot be decoded")?;
                if self
                    .dictionary
                    .as_ref()
                    .is_some_and(|page| page.num_values() as usize > 8 * page.buffer().len() + 1)
                {
                    return Err(invalid_data("it claims more values than it has room for"));
                }
            }
            _ => self.pages.push(PageEntry {
                bytes,
                values: header.values as usize,
                size: header.size as usize,
            }),
        }
        Ok(header)
    }

    fn reader(&self, bytes: Range<u64>) -> Result<SerializedPageReader<Region>> {
        let place = ColumnChunkMetaData::builder(self.descriptor.clone())
            .set_compression(self.codec)
            .set_data_page_offset(bytes.start as i64)
            .set_total_compressed_size((bytes.end - bytes.start) as i64);
        let reader = place
            .build()
            .and_then(|place| SerializedPageReader::new(Arc::new(self.region.clone()), &place, 0, None));
        reader.or_invalid("it cannot be decoded")
    }

    /// A reader of the dictionary page, followed by this range of the data pages.
    pub(super) fn pages(&self, pages: Range<usize>) -> Result<Box<dyn PageReader>> {
        let pages = &self.pages[pages];
        let bytes =
            pages.first().zip(pages.last()).map_or(0..0, |(first, last)| first.bytes.start..last.bytes.end);
        Ok(Box::new(Pages {
            descriptor: self.descriptor.clone(),
            dictionary: self.dictionary.clone(),
            rest: self.reader(bytes)?,
        }))
    }

    pub(super) fn dictionary_size(&self) -> usize {
        self.dictionary.as_ref().map_or(0, |page| page.buffer().len())
    }

    /// The mean and the greatest length of the strings in the dictionary.
    pub(super) fn dictionary_lens(&self) -> (usize, usize) {
        let Some(page) =
            self.dictionary.as_ref().filter(|_| self.descriptor.physical_type() == PhysicalType::BYTE_ARRAY)
        else {
            return (0, 0);
        };
        let (mut rest, mut longest) = (&page.buffer()[..], 0);
        while let Some((len, after)) = rest.split_first_chunk() {
            let len = (u32::from_le_bytes(*len) as usize).min(after.len());
            (rest, longest) = (&after[len..], longest.max(len));
        }
        (page.buffer().len() / page.num_values().max(1) as usize, longest)
    }
}

struct Pages {
    descriptor: ColumnDescPtr,
    dictionary: Option<Page>,
    rest: SerializedPageReader<Region>,
}

impl Iterator for Pages {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        match self.dictionary.take().map_or_else(|| self.rest.get_next_page(), |page| Ok(Some(page)))? {
            Some(page) if !are_counts_valid(&page, &self.descriptor) => {
                Err(ParquetError::General("the lengths of a page's strings are damaged".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        match self.dictionary {
            Some(_) => Ok(Some(PageMetadata { num_rows: None, num_levels: None, is_dict: true })),
            None => self.rest.peek_next_page(),
        }
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.dictionary.take().map_or_else(|| self.rest.skip_next_page(), |_| Ok(()))
    }
}

//! One Parquet file: its footer, and access to its bytes.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use arrow_schema::{DataType, Field, Fields, Metadata, Schema};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cuarrow_column::format::decode_schema_message;
use cuarrow_column::metadata::escaped;
use cuarrow_memory::{IoContext, Result};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};

use super::region::Region;
use crate::error::{invalid_argument, invalid_data, unsupported};
use crate::parquet::footer::{Footer, TAIL_BYTES};
use crate::parquet::{ARROW_SCHEMA, OrInvalid, catching_panics};
use crate::source::{FileFormat, FileSource, Opened};

pub(super) struct ParquetFile {
    pub(super) name: String,
    handle: Handle,
    pub(super) footer: ParquetMetaData,
    /// The schema that an Arrow writer was given, if it has the file's columns.
    pub(super) stored: Option<Schema>,
    pub(super) metadata: Metadata,
    /// The columns, with their names only. A column's type is worked out only if the column is read.
    pub(super) names: Fields,
    /// The position of each column's first leaf. The last item is the number of leaves.
    pub(super) first_leaves: Vec<usize>,
}

enum Handle {
    Open(Region),
    /// A file that is opened again when it is needed. A folder can have more files than a process may keep open.
    Closed(PathBuf, Identity),
}

/// A file's inode, length and modification time, which differ once the file has been replaced or changed.
type Identity = (u64, u64, i64, i64);

fn identity(file: &File) -> Result<Identity> {
    let metadata = file.metadata().io_context("it cannot be opened")?;
    Ok((metadata.ino(), metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
}

impl ParquetFile {
    pub(super) fn open(name: &str, source: FileSource, is_stopped: fn() -> bool) -> Result<Self> {
        let path = if let FileSource::Path(path) = &source { Some(path.clone()) } else { None };
        let (bytes, closed) = match source.open(is_stopped)? {
            (_, FileFormat::Arrow) => {
                return Err(invalid_argument("it is Arrow, and the first file is Parquet"));
            }
            (Opened::File(file), _) => {
                let identity = identity(&file)?;
                (Region::of(file)?, path.map(|path| Handle::Closed(path, identity)))
            }
            (Opened::Stream(reader), _) => (Region::copy_of(reader)?, None),
        };
        let footer = catching_panics("its footer is damaged", || read_footer(&bytes))?;
        let handle = closed.unwrap_or(Handle::Open(bytes));

        let schema = footer.file_metadata().schema_descr();
        let columns = schema.root_schema().get_fields();
        let names: Fields =
            columns.iter().map(|column| Field::new(column.name(), DataType::Null, true)).collect();
        let roots: Vec<_> = (0..schema.num_columns()).map(|leaf| schema.get_column_root_idx(leaf)).collect();
        let first_leaves =
            (0..=columns.len()).map(|column| roots.partition_point(|&root| root < column)).collect();

        let (mut metadata, mut stored) = (Metadata::default(), None);
        for pair in footer.file_metadata().key_value_metadata().into_iter().flatten() {
            let value = pair.value.clone().unwrap_or_default();
            if pair.key == ARROW_SCHEMA {
                let message = BASE64_STANDARD.decode(value).or_invalid("its Arrow schema is damaged")?;
                stored =
                    Some(decode_schema_message(&message).map_err(|error| error.context("its Arrow schema"))?);
            } else {
                metadata.insert(pair.key.clone(), value);
            }
        }
        for (key, value) in stored.iter().flat_map(|stored| stored.metadata().iter()) {
            if !metadata.contains_key(key) {
                metadata.insert(key.clone(), value.clone());
            }
        }
        // A tool that changed the columns may have copied the old Arrow schema too.
        let stored = stored.filter(|stored| {
            stored.fields().iter().map(|field| field.name()).eq(names.iter().map(|field| field.name()))
        });
        Ok(Self { name: name.into(), handle, footer, stored, metadata, names, first_leaves })
    }

    pub(super) fn was_written_by(&self, writer: &str) -> bool {
        self.footer.file_metadata().created_by().is_some_and(|name| name.starts_with(writer))
    }

    pub(super) fn bytes(&self) -> Result<Region> {
        match &self.handle {
            Handle::Open(bytes) => Ok(bytes.clone()),
            Handle::Closed(path, expected) => {
                let file = File::open(path).io_context("it cannot be opened again")?;
                if identity(&file)? != *expected {
                    return Err(invalid_data("it changed while the table was being read"));
                }
                Region::of(file)
            }
        }
    }
}

fn read_footer(file: &Region) -> Result<ParquetMetaData> {
    let cut_short = || invalid_data("it has no footer: the file is cut short, or is still being written");
    let end = file.end.checked_sub(TAIL_BYTES as u64).ok_or_else(cut_short)?;
    let len = match file.read(end..file.end)?.split_first_chunk() {
        Some((len, b"PAR1")) => u32::from_le_bytes(*len),
        Some((_, b"PARE")) => return Err(unsupported("it is encrypted")),
        _ => return Err(cut_short()),
    };
    let bytes = file.read(
        end.checked_sub(len.into())
            .ok_or_else(|| invalid_data("its footer claims to be longer than the file"))?..end,
    )?;
    let footer = Footer::of(&bytes)?;
    footer.check_readable()?;
    let decoded = ParquetMetaDataReader::decode_schema(&footer.only_schema(&bytes)).and_then(|schema| {
        let options = ParquetMetaDataOptions::new().with_schema(schema);
        ParquetMetaDataReader::decode_metadata_with_options(
            &footer.rewritten(&bytes, escaped),
            Some(&options),
        )
    });
    decoded.or_invalid("its footer is damaged")
}

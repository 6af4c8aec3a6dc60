//! The formats and the kinds of compression that a file can be written in.

use std::str::FromStr;

use cuarrow_memory::{Error, Result};

use crate::error::invalid_argument;

/// A file format. It parses from its extension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `.parquet`.
    Parquet,
    /// `.arrow` or `.feather`.
    ArrowFile,
    /// `.arrows`.
    ArrowStream,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match &*name.to_ascii_lowercase() {
            "parquet" => Ok(Self::Parquet),
            "arrow" | "feather" => Ok(Self::ArrowFile),
            "arrows" => Ok(Self::ArrowStream),
            _ => Err(invalid_argument(format!(
                "the format must be parquet, arrow, feather or arrows, not {name:?}"
            ))),
        }
    }
}

/// A way to compress a file's values. It parses from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// The default for Arrow.
    None,
    /// Only for Parquet, where it is the default.
    Snappy,
    /// Only for Parquet.
    Gzip,
    /// Only for Parquet.
    Brotli,
    /// LZ4.
    Lz4,
    /// Zstandard.
    Zstd,
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match &*name.to_ascii_lowercase() {
            "none" | "uncompressed" => Ok(Self::None),
            "snappy" => Ok(Self::Snappy),
            "gzip" => Ok(Self::Gzip),
            "brotli" => Ok(Self::Brotli),
            "lz4" => Ok(Self::Lz4),
            "zstd" => Ok(Self::Zstd),
            _ => Err(invalid_argument(format!(
                "the compression must be none, snappy, gzip, brotli, lz4 or zstd, not {name:?}"
            ))),
        }
    }
}

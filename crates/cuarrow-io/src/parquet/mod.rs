//! Reading and writing Parquet. The `parquet` crate encodes and decodes the values, and this module makes sure that no
//! value changes.

mod arrays;
mod footer;
mod read;
mod schema;
mod thrift;
mod write;

use cuarrow_column::arrow_rs::catch_panic;
use cuarrow_memory::Result;

pub(crate) use self::read::ParquetFiles;
pub(crate) use self::write::write;
use crate::error::invalid_data;

/// The metadata key under which Arrow's writers keep the schema that they were given.
const ARROW_SCHEMA: &str = "ARROW:schema";

/// Turns an error of the `parquet` crate or of arrow-rs into an `InvalidData` error.
trait OrInvalid<T> {
    fn or_invalid(self, what: &str) -> Result<T>;
}

impl<T, E: std::error::Error + Send + Sync + 'static> OrInvalid<T> for Result<T, E> {
    fn or_invalid(self, what: &str) -> Result<T> {
        self.map_err(|cause| invalid_data(what).with_source(cause))
    }
}

/// Runs code that uses the `parquet` crate, which panics on some damaged files and on some types.
fn catching_panics<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(work)
        .unwrap_or_else(|message| Err(invalid_data(format!("{what}: {}", message.escape_debug()))))
}

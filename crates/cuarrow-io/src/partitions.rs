//! The columns that folders such as `year=2013` stand for, as Hive and Spark write them.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int32Array, Int64Array, StringArray, UInt32Array};
use arrow_schema::Field;
use cuarrow_memory::Result;
use percent_encoding::percent_decode;

use crate::error::invalid_data;

/// In place of a folder's value, this text stands for null.
const NULL_VALUE: &str = "__HIVE_DEFAULT_PARTITION__";

/// The column name and the value of each such folder above a file.
pub(crate) type Folders = Vec<(String, Option<String>)>;

pub(crate) fn folders_of(file: &Path) -> Result<Folders> {
    let text = |escaped: &[u8]| match percent_decode(escaped).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(invalid_data(format!("a folder above {file:?} has a name that is not UTF-8"))),
    };
    let mut folders = Folders::new();
    for name in file.parent().into_iter().flatten().map(OsStrExt::as_bytes) {
        let Some(equals) = name.iter().position(|&byte| byte == b'=') else { continue };
        let (key, value) = (text(&name[..equals])?, text(&name[equals + 1..])?);
        if folders.iter().any(|(other, _)| *other == key) {
            return Err(invalid_data(format!("two folders above {file:?} give the column {key:?}")));
        }
        folders.push((key, (value != NULL_VALUE).then_some(value)));
    }
    Ok(folders)
}

/// A column that has one value in each file.
#[derive(Clone)]
pub(crate) struct FolderColumn {
    pub(crate) field: Field,
    /// The column's value in each file.
    values: ArrayRef,
}

impl FolderColumn {
    /// The columns of all the folders above some files. A file that has no folder for a column has null in it.
    pub(crate) fn all(files: &[&Folders]) -> Vec<Self> {
        let mut seen = HashSet::new();
        let names = files.iter().copied().flatten().map(|(name, _)| name).filter(|&name| seen.insert(name));
        let column = |name: &String| {
            let texts =
                files.iter().map(|folders| folders.iter().find(|(column, _)| column == name)?.1.as_deref());
            let values = typed_values(texts.collect());
            Self { field: Field::new(name, values.data_type().clone(), true), values }
        };
        names.map(column).collect()
    }

    /// A file's value, `rows` times.
    pub(crate) fn repeated(&self, file: usize, rows: usize) -> Result<ArrayRef> {
        arrow_select::take::take(&self.values, &UInt32Array::from_value(file as u32, rows), None).map_err(
            |cause| invalid_data("a folder's value cannot be repeated for each row").with_source(cause),
        )
    }
}

/// The values as integers, if that loses nothing of their text, or else as text. `007` stays text.
fn typed_values(texts: Vec<Option<&str>>) -> ArrayRef {
    fn parse<T: std::str::FromStr + ToString>(texts: &[Option<&str>]) -> Option<Vec<Option<T>>> {
        let one = |text: &str| text.parse().ok().filter(|number: &T| number.to_string() == text);
        texts.iter().map(|text| text.map_or(Some(None), |text| one(text).map(Some))).collect()
    }
    match (parse::<i32>(&texts), parse::<i64>(&texts)) {
        (Some(numbers), _) => Arc::new(Int32Array::from(numbers)),
        (None, Some(numbers)) => Arc::new(Int64Array::from(numbers)),
        (None, None) => Arc::new(StringArray::from(texts)),
    }
}

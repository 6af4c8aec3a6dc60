//! Finding columns by name, and matching a batch's columns to another schema's.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields, Schema, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, Result};

use crate::batch::{DeviceRecordBatch, check_nullable, in_column};
use crate::layout::{child_fields, child_types};
use crate::metadata::VALUES_PREFIX;

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// A schema's columns by name, for looking up many of them.
#[derive(Debug)]
pub struct ColumnNames(HashMap<String, Found>);

/// The first column with some name, and how many have it.
#[derive(Clone, Copy, Debug, Default)]
struct Found {
    position: usize,
    count: usize,
}

impl Found {
    fn only(self, name: &str) -> Result<usize> {
        match self.count {
            1 => Ok(self.position),
            0 => Err(invalid(format!("there is no column {name:?}"))),
            several => Err(invalid(format!("the name {name:?} is ambiguous: {several} columns have it"))),
        }
    }
}

impl ColumnNames {
    /// Indexes a schema.
    pub fn of(schema: &Schema) -> Self {
        let mut names = HashMap::with_capacity(schema.fields().len());
        for (position, field) in schema.fields().iter().enumerate() {
            names.entry(field.name().clone()).or_insert(Found { position, count: 0 }).count += 1;
        }
        Self(names)
    }

    /// The position of the one column with this name.
    pub fn position(&self, name: &str) -> Result<usize> {
        self.0.get(name).copied().unwrap_or_default().only(name)
    }

    /// The position of the one column with each name. No name may be asked for twice.
    pub fn positions<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<usize>> {
        let mut taken = HashSet::new();
        let find = |name: &String| match self.position(name)? {
            position if taken.insert(position) => Ok(position),
            _ => Err(invalid(format!("the column {name:?} is asked for twice"))),
        };
        names.into_iter().map(find).collect()
    }
}

/// A schema with up to this many columns is always scanned.
const WIDEST_UNINDEXED: usize = 32;
/// A wider one gets an index once it has been scanned this many times.
const SCANS_BEFORE_INDEXING: usize = 32;
/// How many wide schemas each thread remembers.
const RECENT_SCHEMAS: usize = 4;

/// A wide schema whose columns this thread has looked up.
struct Recent {
    fields: Fields,
    lookups: usize,
    names: Option<ColumnNames>,
}

thread_local!(static RECENT: RefCell<VecDeque<Recent>> = const { RefCell::new(VecDeque::new()) });

/// The position of the one column with this name. A wide schema that is asked often gets an index.
pub(crate) fn position_of(name: &str, schema: &Schema) -> Result<usize> {
    let fields = schema.fields();
    let by_index = |recent: &RefCell<VecDeque<Recent>>| {
        let mut recent = recent.borrow_mut();
        let known = recent.iter().position(|known| known.fields.as_ptr() == fields.as_ptr());
        let entry = known.and_then(|known| recent.remove(known));
        recent.truncate(RECENT_SCHEMAS - 1);
        recent.push_front(entry.unwrap_or_else(|| Recent {
            fields: fields.clone(),
            lookups: 0,
            names: None,
        }));
        let Recent { lookups, names, .. } = &mut recent[0];
        *lookups += 1;
        (*lookups > SCANS_BEFORE_INDEXING)
            .then(|| names.get_or_insert_with(|| ColumnNames::of(schema)).position(name))
    };
    let indexed = (fields.len() > WIDEST_UNINDEXED).then(|| RECENT.try_with(by_index).ok()?).flatten();
    indexed.unwrap_or_else(|| {
        let mut matches = fields.iter().enumerate().filter(|(_, field)| field.name() == name);
        let found = matches.next().map(|(position, _)| Found { position, count: 1 + matches.count() });
        found.unwrap_or_default().only(name)
    })
}

/// For each column of `wanted`, its position in `own`, which has the same names and types in any order.
///
/// Names may repeat only if both have them in the same order.
pub fn matching_columns(own: &Schema, wanted: &Schema) -> Result<Vec<usize>> {
    let (count, wanted) = (own.fields().len(), wanted.fields());
    if count != wanted.len() {
        return Err(invalid(format!("it has {count} columns, where {} are expected", wanted.len())));
    }
    let names = || wanted.iter().map(|field| field.name());
    let positions = match own.fields().iter().map(|field| field.name()).eq(names()) {
        true => (0..count).collect(),
        false => ColumnNames::of(own).positions(names())?,
    };
    for (field, &position) in wanted.iter().zip(&positions) {
        check_same_type(field, own.field(position)).map_err(|error| in_column(field, error))?;
    }
    Ok(positions)
}

/// A batch's columns under another schema. See [`matching_columns`].
pub fn with_schema(batch: &DeviceRecordBatch, schema: &SchemaRef) -> Result<DeviceRecordBatch> {
    let own = batch.schema();
    let take = |(field, position): (&Arc<Field>, usize)| {
        let column = &batch.columns()[position];
        if own.field(position).is_nullable() {
            check_nullable(field, column).map_err(|error| in_column(field, error))?;
        }
        Ok(column.clone())
    };
    let columns = schema.fields().iter().zip(matching_columns(&own, schema)?).map(take);
    DeviceRecordBatch::from_parts(schema.clone(), columns.collect::<Result<_>>()?, batch.num_rows())
}

/// As [`with_schema`], for a caller that needs only the columns. A batch that has the schema's fields is not rebuilt.
pub fn in_order_of<'a>(
    batch: &'a DeviceRecordBatch,
    schema: &SchemaRef,
) -> Result<Cow<'a, DeviceRecordBatch>> {
    let own = batch.schema_ref();
    let mut pairs = own.fields().iter().zip(schema.fields());
    if Arc::ptr_eq(own, schema)
        || own.fields() == schema.fields() && pairs.all(|(a, b)| are_ordered_alike(a, b))
    {
        return Ok(Cow::Borrowed(batch));
    }
    with_schema(batch, schema).map(Cow::Owned)
}

/// Checks all that gives a column's values their meaning: its type, its extension type, and whether it is ordered.
pub fn check_same_type(expected: &Field, found: &Field) -> Result<()> {
    fn extension(field: &Field) -> Option<(&str, &str)> {
        Some((field.extension_type_name()?, field.extension_type_metadata().unwrap_or_default()))
    }
    let describe = |field: &Field| match extension(field) {
        Some((name, parameters)) => {
            format!("the extension type {name:?} {parameters:?} of {}", field.data_type())
        }
        None => field.data_type().to_string(),
    };
    if expected.data_type() != found.data_type() || extension(expected) != extension(found) {
        return Err(invalid(format!("it is {}, where {} is expected", describe(found), describe(expected))));
    }
    // These keys are part of the type: a Polars Enum's categories, and the extension type of a dictionary's values.
    let is_of_type = |key: &str| {
        key.starts_with("_PL_ENUM_VALUES")
            || key.strip_prefix(VALUES_PREFIX).is_some_and(|key| key.starts_with("ARROW:extension:"))
    };
    let differs =
        |key: &&String| is_of_type(key) && expected.metadata().get(key) != found.metadata().get(key);
    if let Some(key) = expected.metadata().keys().chain(found.metadata().keys()).find(differs) {
        return Err(invalid(format!(
            "its dictionary has another type than is expected: the metadata {key:?} differs"
        )));
    }
    if !are_ordered_alike(expected, found) {
        return Err(invalid("an ordered dictionary cannot be mixed with one that is not ordered".into()));
    }
    Ok(())
}

/// arrow-rs leaves this out when it compares fields. Their types are equal.
fn are_ordered_alike(a: &Field, b: &Field) -> bool {
    fn inside(a: &DataType, b: &DataType) -> bool {
        child_fields(a).iter().zip(child_fields(b)).all(|(a, b)| a.dict_is_ordered() == b.dict_is_ordered())
            && child_types(a).iter().zip(child_types(b)).all(|(a, b)| inside(a, b))
    }
    a.data_type().is_primitive()
        || a.dict_is_ordered() == b.dict_is_ordered() && inside(a.data_type(), b.data_type())
}

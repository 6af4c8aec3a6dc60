//! Comparing types by pyarrow's rules.
//!
//! Metadata does not count, unless it describes an extension type. Nor do the names of a list's item or of a map's parts.

use std::iter::zip;

use cuarrow::arrow::datatypes::{DataType, Field, Fields};
use cuarrow::column::metadata::VALUES_PREFIX;
use cuarrow::column::parts::child_fields;

/// Whether two fields have the same type. Their own names and nullability do not count.
pub fn same_type(a: &Field, b: &Field) -> bool {
    ["", VALUES_PREFIX].iter().all(|prefix| same_extension(a, b, prefix))
        && a.dict_is_ordered() == b.dict_is_ordered()
        && same_storage(a.data_type(), b.data_type())
}

/// Whether the columns of two schemas, or the members of two structs, are the same.
pub fn same_fields(a: &Fields, b: &Fields) -> bool {
    a.len() == b.len() && zip(a, b).all(|(a, b)| same_field(a, b))
}

fn same_field(a: &Field, b: &Field) -> bool {
    a.name() == b.name() && same_item(a, b)
}

fn same_item(a: &Field, b: &Field) -> bool {
    a.is_nullable() == b.is_nullable() && same_type(a, b)
}

/// The name and the parameters of the extension type whose metadata keys start with `prefix`.
fn extension<'a>(field: &'a Field, prefix: &str) -> Option<(&'a str, &'a str)> {
    let get = |key| field.metadata().get(&format!("{prefix}ARROW:extension:{key}")).map(String::as_str);
    Some((get("name")?, get("metadata").unwrap_or_default()))
}

/// The name of the extension type of a dictionary's values, if they have one.
pub fn extension_of_values(field: &Field) -> Option<&str> {
    extension(field, VALUES_PREFIX).map(|(name, _)| name)
}

fn same_extension(a: &Field, b: &Field, prefix: &str) -> bool {
    match (extension(a, prefix), extension(b, prefix)) {
        // Arrow's own extension types have JSON as their parameters, which each library lays out in its own way.
        (Some((a_name, a)), Some((b_name, b))) if a_name == b_name && a != b => {
            matches!([a, b].map(serde_json::from_str::<serde_json::Value>), [Ok(a), Ok(b)] if a == b)
        }
        (a, b) => a == b,
    }
}

fn same_storage(a: &DataType, b: &DataType) -> bool {
    use DataType::*;
    match (a, b) {
        (List(a), List(b))
        | (LargeList(a), LargeList(b))
        | (ListView(a), ListView(b))
        | (LargeListView(a), LargeListView(b)) => same_item(a, b),
        (FixedSizeList(a, a_size), FixedSizeList(b, b_size)) => a_size == b_size && same_item(a, b),
        (Map(a, a_sorted), Map(b, b_sorted)) => {
            a_sorted == b_sorted
                && zip(child_fields(a.data_type()), child_fields(b.data_type())).all(|(a, b)| same_item(a, b))
        }
        (Struct(a), Struct(b)) => same_fields(a, b),
        (Union(a, a_mode), Union(b, b_mode)) => {
            (a_mode, a.len()) == (b_mode, b.len())
                && zip(a.iter(), b.iter()).all(|((a_id, a), (b_id, b))| a_id == b_id && same_field(a, b))
        }
        (Dictionary(a_keys, a), Dictionary(b_keys, b)) => a_keys == b_keys && same_storage(a, b),
        (RunEndEncoded(a_ends, a), RunEndEncoded(b_ends, b)) => same_type(a_ends, b_ends) && same_type(a, b),
        _ => a == b,
    }
}

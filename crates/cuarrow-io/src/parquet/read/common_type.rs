//! Choosing one type for a column that several files have.

use arrow_schema::{DataType, Field};
use cuarrow_column::dictionary::key_capacity;
use cuarrow_column::parts::{check_same_type, child_fields, with_child_fields};
use cuarrow_memory::Result;

/// A field that can hold a column of two files. Writers vary in the names of list items, in which fields are nullable,
/// and in the width of offsets and keys. They also give the type Null to a column that has only nulls in one file.
pub(super) fn common_field(first: &Field, other: &Field) -> Result<Field> {
    match (first.data_type(), other.data_type()) {
        (DataType::Null, _) => return Ok(other.clone().with_name(first.name()).with_nullable(true)),
        (_, DataType::Null) => return Ok(first.clone().with_nullable(true)),
        _ => {}
    }
    let (a, b) = equally_wide(first.data_type(), other.data_type());
    let is_alike =
        with_child_fields(&a, blank_field) == with_child_fields(&b, blank_field) && has_same_names(&a, &b);
    let data_type = if a.is_nested() && is_alike && !matches!(a, DataType::Dictionary(..)) {
        let children = child_fields(&a).into_iter().zip(child_fields(&b)).map(|(a, b)| common_field(a, b));
        let mut children = children.collect::<Result<Vec<_>>>()?.into_iter();
        with_child_fields(&a, |child| children.next().unwrap_or_else(|| child.clone()))
    } else {
        check_same_type(&first.clone().with_data_type(a.clone()), &other.clone().with_data_type(b))
            .map(|()| a)?
    };
    Ok(first.clone().with_data_type(data_type).with_nullable(first.is_nullable() || other.is_nullable()))
}

/// The two types, with their offsets or keys widened if that makes them the same kind of type.
fn equally_wide(a: &DataType, b: &DataType) -> (DataType, DataType) {
    use DataType::*;
    if let (Dictionary(keys, values), Dictionary(other_keys, other_values)) = (a, b) {
        let keys = std::cmp::max_by_key(keys, other_keys, |keys| key_capacity(keys));
        let (a, b) = equally_wide(values, other_values);
        return (Dictionary(keys.clone(), a.into()), Dictionary(keys.clone(), b.into()));
    }
    let large = |data_type: &DataType| match data_type {
        Utf8 | Utf8View => LargeUtf8,
        Binary | BinaryView => LargeBinary,
        List(item) | ListView(item) | LargeListView(item) => LargeList(item.clone()),
        other => other.clone(),
    };
    let is_same_kind = |a: &DataType, b: &DataType| std::mem::discriminant(a) == std::mem::discriminant(b);
    if !is_same_kind(a, b) && is_same_kind(&large(a), &large(b)) {
        (large(a), large(b))
    } else {
        (a.clone(), b.clone())
    }
}

fn blank_field(_: &Field) -> Field {
    Field::new("", DataType::Null, true)
}

/// Whether two structs have the same field names. The names in any other type have no meaning.
fn has_same_names(a: &DataType, b: &DataType) -> bool {
    let (DataType::Struct(a), DataType::Struct(b)) = (a, b) else { return true };
    a.iter().map(|field| field.name()).eq(b.iter().map(|field| field.name()))
}

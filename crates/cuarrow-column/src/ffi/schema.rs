//! Converting types and schemas to and from the C struct `ArrowSchema`.

use std::sync::Arc;

use arrow_schema::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use cuarrow_memory::{Error, ErrorKind, Result};

use super::metadata::SchemaTree;
use crate::error::invalid_data;
use crate::layout::check_type;

/// Copies a C schema into a field, and checks that arrays of its type can exist. The caller still owns `schema`. Fails
/// if it has been released or is malformed.
pub fn import_field(schema: &FFI_ArrowSchema) -> Result<Field> {
    if schema.release().is_none() {
        return Err(Error::new(ErrorKind::InvalidArgument, "the schema has been released"));
    }
    let mut tree = SchemaTree::of(schema, 1)?;
    tree.escape();
    let schema = tree.into_schema()?;
    let field = Field::try_from(&schema)
        .map_err(|cause| invalid_data("the schema cannot be read").with_source(cause))?;
    check_type(field.data_type()).map(|()| field)
}

/// Makes the C schema of a field. The caller owns the result. Fails if the interface cannot describe the type.
pub fn export_field(field: &Field) -> Result<FFI_ArrowSchema> {
    let escaped = FFI_ArrowSchema::try_from(field).map_err(|cause| {
        Error::new(ErrorKind::Unsupported, "the type cannot be exported").with_source(cause)
    })?;
    // A batch adds a level to its columns' types.
    let mut tree = SchemaTree::of(&escaped, 0)?;
    tree.restore();
    tree.into_schema()
}

/// A schema as the struct field by which the interface passes it.
pub fn field_of(schema: &Schema) -> Field {
    Field::new("", DataType::Struct(schema.fields().clone()), false).with_metadata(schema.metadata().clone())
}

/// The schema that a struct field stands for. Fails for any other type.
pub fn schema_of(field: &Field) -> Result<SchemaRef> {
    match field.data_type() {
        DataType::Struct(fields) => {
            Ok(Arc::new(Schema::new_with_metadata(fields.clone(), field.metadata().clone())))
        }
        other => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("a batch is a struct of columns, not {other}"),
        )),
    }
}

//! Walking through Arrow's types and Parquet's by their leaves, which both formats list in the same order.

use std::sync::Arc;

use arrow_schema::{DataType, Field};
use cuarrow_column::parts::{child_fields, with_child_fields};
use cuarrow_memory::Result;
use parquet::basic::{EdgeInterpolationAlgorithm, LogicalType};
use parquet::errors::ParquetError;
use parquet::schema::types::{BasicTypeInfo, SchemaDescriptor, Type, TypePtr};

use super::OrInvalid;

/// The key in a field's metadata that records a Parquet type that Arrow lacks.
pub(super) const LOGICAL_TYPE: &str = "cuarrow:parquet_type";

/// The fields that have no children. A dictionary counts as a leaf.
pub(super) fn leaves(field: &Field) -> Vec<&Field> {
    match &child_fields(field.data_type())[..] {
        [] => vec![field],
        children => children.iter().flat_map(|&child| leaves(child)).collect(),
    }
}

/// The same field, with `change` made to each of its [`leaves`].
pub(super) fn with_leaves(field: &Field, change: &mut dyn FnMut(&Field) -> Field) -> Field {
    match child_fields(field.data_type()).is_empty() {
        true => change(field),
        false => field
            .clone()
            .with_data_type(with_child_fields(field.data_type(), |child| with_leaves(child, change))),
    }
}

/// The type of a dictionary's values, or else the type itself.
pub(super) fn value_type(data_type: &DataType) -> &DataType {
    if let DataType::Dictionary(_, values) = data_type { value_type(values) } else { data_type }
}

/// Whether Parquet keeps values of this type as byte arrays. Other readers restore a dictionary only if its values have
/// such a type.
pub(super) fn is_byte_array(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView)
}

/// The same Parquet type, with each leaf replaced by what `change` gives for it, if anything.
pub(super) fn with_parquet_leaves(
    node: &TypePtr,
    change: &mut dyn FnMut(&Type) -> Option<Result<Type, ParquetError>>,
) -> Result<TypePtr> {
    let Type::GroupType { basic_info, fields } = &**node else {
        return change(node)
            .map_or(Ok(node.clone()), |leaf| leaf.map(Arc::new).or_invalid("its type is impossible"));
    };
    let fields = fields.iter().map(|field| with_parquet_leaves(field, change)).collect::<Result<_>>()?;
    Ok(Arc::new(Type::GroupType { basic_info: basic_info.clone(), fields }))
}

/// Starts a leaf that has the name, the repetition and the id of another, and this physical type.
pub(super) fn leaf_like(
    info: &BasicTypeInfo,
    physical: parquet::basic::Type,
) -> parquet::schema::types::PrimitiveTypeBuilder<'_> {
    Type::primitive_type_builder(info.name(), physical)
        .with_repetition(info.repetition())
        .with_id(info.has_id().then(|| info.id()))
}

/// The schema of a file that has these columns.
pub(super) fn schema_of(columns: Vec<TypePtr>) -> Result<SchemaDescriptor> {
    let root = Type::group_type_builder("schema").with_fields(columns).build();
    Ok(SchemaDescriptor::new(Arc::new(root.or_invalid("its schema is impossible")?)))
}

/// The text to keep under [`LOGICAL_TYPE`], if Arrow lacks this Parquet type.
pub(super) fn logical_type_as_text(info: &BasicTypeInfo) -> Option<String> {
    Some(match info.logical_type_ref()? {
        LogicalType::Enum => "enum".into(),
        LogicalType::Bson => "bson".into(),
        LogicalType::Variant(_) => "variant".into(),
        LogicalType::Geometry(shape) => format!("geometry:{}", shape.crs.as_deref().unwrap_or_default()),
        LogicalType::Geography(shape) => {
            let edges = EDGES
                .iter()
                .find(|(_, edges)| Some(*edges) == shape.algorithm())
                .map_or("", |(name, _)| name);
            format!("geography:{edges}:{}", shape.crs.as_deref().unwrap_or_default())
        }
        _ => return None,
    })
}

/// Undoes [`logical_type_as_text`].
pub(super) fn logical_type_of(field: &Field) -> Option<LogicalType> {
    let crs = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let text = field.metadata().get(LOGICAL_TYPE)?;
    Some(match text.split_once(':').unwrap_or((text, "")) {
        ("enum", _) => LogicalType::Enum,
        ("bson", _) => LogicalType::Bson,
        ("variant", _) => LogicalType::variant(Some(1)),
        ("geometry", rest) => LogicalType::geometry(crs(rest)),
        ("geography", rest) => {
            let (name, rest) = rest.split_once(':')?;
            LogicalType::geography(
                crs(rest),
                EDGES.iter().find(|(known, _)| *known == name).map(|(_, edges)| *edges),
            )
        }
        _ => return None,
    })
}

const EDGES: [(&str, EdgeInterpolationAlgorithm); 5] = [
    ("spherical", EdgeInterpolationAlgorithm::SPHERICAL),
    ("vincenty", EdgeInterpolationAlgorithm::VINCENTY),
    ("thomas", EdgeInterpolationAlgorithm::THOMAS),
    ("andoyer", EdgeInterpolationAlgorithm::ANDOYER),
    ("karney", EdgeInterpolationAlgorithm::KARNEY),
];

//! Questions about Arrow types that reading and writing ask.

use arrow_schema::DataType;
use cuarrow_column::parts::child_types;

/// Whether the type is a dictionary, or has one inside it.
pub(crate) fn has_dictionary(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(..)) || child_types(data_type).into_iter().any(has_dictionary)
}

/// Whether rows of this type may point anywhere in buffers that operations share with their inputs.
pub(crate) fn has_views(data_type: &DataType) -> bool {
    use DataType::*;
    matches!(data_type, Utf8View | BinaryView | ListView(_) | LargeListView(_))
        || child_types(data_type).into_iter().any(has_views)
}

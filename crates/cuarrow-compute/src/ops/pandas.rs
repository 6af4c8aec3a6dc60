//! Keeping the metadata that pandas adds to a schema true when a column changes its type.

use arrow_schema::Metadata;
use serde_json::{Value, json};

const KEY: &str = "pandas";

/// Erases the dtype that pandas recorded for a column. pandas would otherwise convert the column's new values back to that dtype.
///
/// Metadata that is not pandas' JSON is left as it is.
pub(super) fn forget_dtype(metadata: &mut Metadata, name: &str) {
    let Some(text) = metadata.get(KEY) else { return };
    let Ok(mut pandas) = serde_json::from_str::<Value>(text) else { return };
    let Some(columns) = pandas.get_mut("columns").and_then(Value::as_array_mut) else { return };
    // The entry stays, since an index needs it for its name.
    let Some(column) = columns.iter_mut().find(|column| column["field_name"] == name) else { return };
    column["pandas_type"] = json!("object");
    column["numpy_type"] = json!("object");
    column["metadata"] = Value::Null;
    metadata.insert(KEY, pandas.to_string());
}

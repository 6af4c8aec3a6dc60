//! Keeping the metadata that pandas adds to a schema true when a column changes its type.

use std::collections::HashSet;

use arrow_schema::Metadata;
use serde_json::{Value, json};

const KEY: &str = "pandas";

/// Erases the dtypes that pandas recorded for the columns with these names. pandas would otherwise convert the columns' new values
/// back to those dtypes.
///
/// Metadata that is not pandas' JSON, or that has none of the names, is left as it is.
pub(super) fn forget_dtypes(metadata: &mut Metadata, mut names: HashSet<&str>) {
    let Some(text) = metadata.get(KEY).filter(|_| !names.is_empty()) else { return };
    let Ok(mut pandas) = serde_json::from_str::<Value>(text) else { return };
    let Some(columns) = pandas.get_mut("columns").and_then(Value::as_array_mut) else { return };
    let mut has_changed = false;
    for column in columns {
        // The entry stays, since an index needs it for its name.
        if column["field_name"].as_str().is_some_and(|name| names.remove(name)) {
            column["pandas_type"] = json!("object");
            column["numpy_type"] = json!("object");
            column["metadata"] = Value::Null;
            has_changed = true;
        }
    }
    if has_changed {
        metadata.insert(KEY, pandas.to_string());
    }
}

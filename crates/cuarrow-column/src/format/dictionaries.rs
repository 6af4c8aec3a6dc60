//! The dictionaries that a stream or a file has defined so far.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use arrow_schema::DataType;
use cuarrow_memory::{Buffer, ExecContext, Resource, Result};

use super::schema::TypeWithIds;
use crate::array::DeviceArray;
use crate::dictionary::concat_dictionaries;
use crate::error::invalid_data;
use crate::layout::{Layout, child_types};

/// By id, each dictionary in a schema: the type of its values, and whether a column that is being read uses it.
pub(super) type DeclaredDictionaries = HashMap<i64, (TypeWithIds, bool)>;

/// Adds the dictionaries in a column's type to `declared`.
pub(super) fn declare(
    column_type: &TypeWithIds,
    is_used: bool,
    declared: &mut DeclaredDictionaries,
) -> Result<()> {
    if let Some(id) = column_type.id {
        let (values, used) = declared.entry(id).or_insert_with(|| (column_type.children[0].clone(), false));
        if values.data_type != column_type.children[0].data_type {
            return Err(invalid_data(format!(
                "dictionary {id} is both {} and {}",
                values.data_type, column_type.children[0].data_type
            )));
        }
        *used |= is_used;
    }
    column_type.children.iter().try_for_each(|child| declare(child, is_used, declared))
}

pub(super) struct Dictionaries {
    /// By id, each dictionary's values, followed by the deltas that have not been appended yet.
    parts: HashMap<i64, Vec<DeviceArray>>,
    /// Empty arrays that stand in for dictionaries that have not been defined.
    empty: HashMap<i64, DeviceArray>,
    ctx: ExecContext,
    out: Resource,
}

impl Dictionaries {
    pub(super) fn new(ctx: &ExecContext, out: &Resource) -> Self {
        Self { parts: HashMap::new(), empty: HashMap::new(), ctx: ctx.clone(), out: out.clone() }
    }

    pub(super) fn has(&self, id: i64) -> bool {
        self.parts.contains_key(&id)
    }

    pub(super) fn define(
        &mut self,
        id: i64,
        values: DeviceArray,
        is_delta: bool,
        may_replace: bool,
    ) -> Result<()> {
        let parts = self.parts.entry(id).or_default();
        if !is_delta && !may_replace && !parts.is_empty() {
            return Err(invalid_data("it is defined twice, which only a stream may do"));
        }
        parts.truncate(if is_delta { usize::MAX } else { 0 });
        parts.push(values);
        Ok(())
    }

    /// A dictionary's values, with all its deltas appended. A column whose keys are all null may come before its
    /// dictionary, and then gets an empty one.
    pub(super) fn get(&mut self, id: i64, data_type: &DataType, is_all_null: bool) -> Result<DeviceArray> {
        match self.parts.get_mut(&id) {
            Some(parts) => {
                if parts.len() > 1 {
                    *parts = vec![
                        append(parts, &self.ctx, &self.out)
                            .map_err(|error| error.context(format!("dictionary {id}")))?,
                    ];
                }
                Ok(parts[0].clone())
            }
            None if is_all_null => Ok(match self.empty.entry(id) {
                Entry::Occupied(made) => made.get().clone(),
                Entry::Vacant(place) => place.insert(empty(data_type, &self.ctx)?).clone(),
            }),
            None => Err(invalid_data(format!("dictionary {id} has not been defined"))),
        }
    }
}

fn empty(data_type: &DataType, ctx: &ExecContext) -> Result<DeviceArray> {
    let buffers = Layout::of(data_type)?.extents().into_iter().map(|_| Buffer::empty(ctx.device()));
    let children =
        child_types(data_type).into_iter().map(|child| empty(child, ctx)).collect::<Result<Vec<_>>>()?;
    DeviceArray::try_new(data_type.clone(), 0, None, buffers, children)
}

/// Concatenates a dictionary and its deltas. Keys count through the deltas in turn, so every value must keep its
/// position. This crate launches no kernel, so the values go through the host.
fn append(parts: &[DeviceArray], ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    DeviceArray::from_host(&concat_dictionaries(parts, ctx)?, ctx, out)
}

//! How an Arrow type gives the shape of a tensor's rows.

use std::collections::HashMap;
use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::datatypes::{DataType, Field, FieldRef};
use serde_json::{Value, json};

use super::{ELEMENTS, Element};
use crate::error::{invalid, unsupported};
use crate::types::unnamed;

const EXTENSION: &str = "arrow.fixed_shape_tensor";
const NAME: &str = "ARROW:extension:name";
const METADATA: &str = "ARROW:extension:metadata";

/// How a dense column lies as a tensor.
pub struct Shape {
    pub element: &'static Element,
    pub sizes: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
}

impl Shape {
    /// DLPack and the CUDA array interface both want a null pointer for a tensor with no elements.
    pub fn exported_address(&self, address: usize) -> usize {
        if self.sizes.contains(&0) { 0 } else { address }
    }

    pub fn of(field: &Field, rows: usize) -> Result<Self> {
        let (mut sizes, mut innermost) = (vec![rows], field.data_type());
        while let DataType::FixedSizeList(item, size) = innermost {
            sizes.push(*size as usize);
            innermost = item.data_type();
        }
        let element = match ELEMENTS.iter().find(|element| element.data_type == *innermost) {
            Some(Element { kind: 'b', .. }) => {
                return Err(unsupported(
                    "Arrow packs booleans into bits: make a byte mask, by evaluating .cast(\"uint8\")",
                ));
            }
            Some(element) => element,
            None if innermost.is_temporal() => {
                return Err(unsupported(format!("a tensor cannot hold {innermost}: cast it to an integer")));
            }
            None => return Err(unsupported(format!("a tensor cannot hold {innermost}"))),
        };
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        if field.extension_type_name() == Some(EXTENSION) {
            let bad = || {
                invalid(format!(
                    "{:?} is not the shape of {}",
                    field.extension_type_metadata().unwrap_or_default(),
                    field.data_type()
                ))
            };
            let (shape, permutation) = read_extension(field, &sizes[1..]).ok_or_else(bad)?;
            sizes = [rows].into_iter().chain(shape).collect();
            order = [0].into_iter().chain(permutation.iter().map(|axis| axis + 1)).collect();
        }
        let strides = contiguous(&sizes);
        let permuted = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
        Ok(Self { element, sizes: permuted(&sizes), strides: permuted(&strides) })
    }
}

/// The shape in memory, and which of its axes each of the tensor's is.
fn read_extension(field: &Field, stored: &[usize]) -> Option<(Vec<usize>, Vec<usize>)> {
    let metadata: Value = serde_json::from_str(field.extension_type_metadata()?).ok()?;
    let list = |name: &str| {
        serde_json::from_value::<Option<Vec<usize>>>(metadata.get(name).cloned().unwrap_or_default()).ok()
    };
    let shape = list("shape")??;
    let permutation = list("permutation")?.unwrap_or_else(|| (0..shape.len()).collect());
    let mut axes = permutation.clone();
    axes.sort_unstable();
    (stored == [count(&shape)?] && axes.into_iter().eq(0..shape.len())).then_some((shape, permutation))
}

pub fn count(sizes: &[usize]) -> Option<usize> {
    sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))
}

/// The strides of a row-major tensor.
pub fn contiguous(sizes: &[usize]) -> Vec<usize> {
    let mut strides = vec![1_usize; sizes.len()];
    for axis in (1..sizes.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(sizes[axis]);
    }
    strides
}

/// The type of a column whose rows are values, lists, or tensors of this shape.
pub fn field_for(values: &FieldRef, row: &[usize]) -> Result<FieldRef> {
    if row.is_empty() {
        return Ok(values.clone());
    }
    let size = count(row)
        .and_then(|size| i32::try_from(size).ok())
        .ok_or_else(|| invalid("a row may have up to 2^31 values"))?;
    let list = unnamed(&DataType::new_fixed_size_list(values.data_type().clone(), size, true));
    let extension = HashMap::from([
        (NAME.to_owned(), EXTENSION.to_owned()),
        (METADATA.into(), json!({ "shape": row }).to_string()),
    ]);
    Ok(if row.len() == 1 { list } else { Arc::new((*list).clone().with_metadata(extension)) })
}

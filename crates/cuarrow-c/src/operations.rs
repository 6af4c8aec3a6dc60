//! The built-in operations. Each borrows its inputs, and treats an array as a batch of one column.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Arc;

use cuarrow::Result;
use cuarrow::arrow::compute::SortOptions;
use cuarrow::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, as_batch, as_struct, schema_of};
use cuarrow::prelude::*;

use crate::arguments::{field, invalid, list, optional_names, optional_text, required, write_result};
use crate::borrowed::Inputs;
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors};

/// One key of a sort. With both options zero, nulls come first, and then the smallest value.
#[repr(C)]
pub struct CuarrowSortKey {
    /// The name of a column of the batch. It is null if the input is an array.
    pub column: *const c_char,
    /// If this is not zero, the greatest value comes first.
    pub descending: c_int,
    /// If this is not zero, nulls come after all values.
    pub nulls_last: c_int,
}

/// Keeps the rows of an array or a batch at which `mask` is true. The mask is a boolean array with the input's length, and
/// a null in it counts as false.
///
/// The call borrows `input` and `mask`. You own the result, which has the input's schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_filter(
    schema: Option<&FFI_ArrowSchema>,
    input: Option<&ArrowDeviceArray>,
    mask_schema: Option<&FFI_ArrowSchema>,
    mask: Option<&ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs) = (Shape::of(schema)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends arrays of these types for the call, and only `run_one` uses them.
        let (input, mask) = unsafe {
            (
                shape.borrow(&mut inputs, input, "input")?,
                inputs.borrow(&field(mask_schema, "mask_schema")?, mask, "mask")?,
            )
        };
        let filter = |out: &_| shape.restore(&compute::filter(&input, &mask, inputs.ctx(), out)?);
        write_result(result, || inputs.run_one(required(out, "out")?, filter))
    })
}

/// Gives the rows of an array or a batch at `indices`, which are integers of any type. An index that is out of bounds is an
/// error. A null index gives a null, so it is an error unless every column's schema has `ARROW_FLAG_NULLABLE`. If a struct's
/// own schema has that flag, the struct is taken as an array, and gets a null row.
///
/// The call borrows `input` and `indices`. You own the result, which has the input's schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_take(
    schema: Option<&FFI_ArrowSchema>,
    input: Option<&ArrowDeviceArray>,
    indices_schema: Option<&FFI_ArrowSchema>,
    indices: Option<&ArrowDeviceArray>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs) = (Shape::of(schema)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends arrays of these types for the call, and only `run_one` uses them.
        let (input, indices) = unsafe {
            (
                shape.borrow(&mut inputs, input, "input")?,
                inputs.borrow(&field(indices_schema, "indices_schema")?, indices, "indices")?,
            )
        };
        let take = |out: &_| shape.restore(&compute::take(&input, &indices, inputs.ctx(), out)?);
        write_result(result, || inputs.run_one(required(out, "out")?, take))
    })
}

/// Joins `count` arrays or batches of one schema end to end, and merges their dictionaries. If `count` is 0, the result has
/// no rows.
///
/// The call borrows `parts`, so they may be plain copies of your structs. You own the result, which has the same schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_concat(
    schema: Option<&FFI_ArrowSchema>,
    parts: *const ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs, mut batches) = (Shape::of(schema)?, Inputs::new(ctx)?, Vec::new());
        // SAFETY: the caller lends `count` arrays of this type for the call, and only `run_one` uses them.
        unsafe {
            for (index, part) in list(parts, count, "parts")?.iter().enumerate() {
                batches.push(shape.borrow(&mut inputs, Some(part), &format!("parts[{index}]"))?);
            }
        }
        let concat = |out: &_| {
            shape.restore(&match count {
                0 => DeviceRecordBatch::from_host_chunks(shape.columns.clone(), &[], inputs.ctx(), out)?,
                _ => compute::concat(&batches, inputs.ctx(), out)?,
            })
        };
        write_result(result, || inputs.run_one(required(out, "out")?, concat))
    })
}

/// Sorts a batch by `key_count` keys, the first key first, or an array by its own values. Equal rows keep their order. A key
/// may have any type that is not nested. NaN comes after every number, in both directions.
///
/// The call borrows `input` and `keys`. You own the result, which has the input's schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sort(
    schema: Option<&FFI_ArrowSchema>,
    input: Option<&ArrowDeviceArray>,
    keys: *const CuarrowSortKey,
    key_count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs) = (Shape::with_keys(schema)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends an array of this type and `key_count` keys for the call, and only `run_one` uses them.
        let (input, keys) =
            unsafe { (shape.borrow(&mut inputs, input, "input")?, shape.sort_keys(keys, key_count)?) };
        let sort = |out: &_| shape.restore(&compute::sort(&input, &keys, inputs.ctx(), out)?);
        write_result(result, || inputs.run_one(required(out, "out")?, sort))
    })
}

/// Gives the row numbers that put the input in the order of `cuarrow_sort`, for use with `cuarrow_take`.
///
/// The call borrows `input` and `keys`. You own the result, which is an array of `uint32_t` (format "I").
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_sort_indices(
    schema: Option<&FFI_ArrowSchema>,
    input: Option<&ArrowDeviceArray>,
    keys: *const CuarrowSortKey,
    key_count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs) = (Shape::with_keys(schema)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends an array of this type and `key_count` keys for the call, and only `run_one` uses them.
        let (input, keys) =
            unsafe { (shape.borrow(&mut inputs, input, "input")?, shape.sort_keys(keys, key_count)?) };
        let (names, options): (Vec<_>, Vec<_>) = keys.into_iter().unzip();
        let sort =
            |out: &_| compute::sort_indices(&columns_named(&input, &names)?, &options, inputs.ctx(), out);
        write_result(result, || inputs.run_one(required(out, "out")?, sort))
    })
}

/// Splits the rows of an array or a batch into `count` parts, from 1 to 2^20, by a hash of their keys. Rows with equal keys go
/// to the same part, on any device and in any process, and keep their order.
///
/// `keys` is a list of column names that ends in a null pointer. If `keys` itself is null, every column of a batch is a key,
/// and an array is its own key.
///
/// The call borrows `input` and `keys`. `results` has room for `count` arrays, and you own each. They have the input's
/// schema, and may share memory, which is freed when the last of them is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_hash_partition(
    schema: Option<&FFI_ArrowSchema>,
    input: Option<&ArrowDeviceArray>,
    keys: *const *const c_char,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    results: *mut ArrowDeviceArray,
) -> CuarrowStatus {
    catch_errors(|| {
        let results = required((!results.is_null()).then_some(results), "results")?;
        let (shape, mut inputs) = (Shape::with_keys(schema)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends an array of this type and a list of names for the call, and only `run` uses them.
        let (input, names) =
            unsafe { (shape.borrow(&mut inputs, input, "input")?, optional_names(keys, "keys")?) };
        let keys = match names {
            Some(_) if !shape.is_batch => {
                return Err(invalid("an array is its own key, so `keys` must be null"));
            }
            Some(names) => columns_named(&input, &names)?,
            None => input.clone(),
        };
        let parts = inputs.run(required(out, "out")?, |out| {
            let parts = compute::hash_partition(&input, &keys, count, inputs.ctx(), out)?;
            parts.iter().map(|part| shape.restore(part)).collect()
        })?;
        for (index, part) in parts.into_iter().enumerate() {
            // SAFETY: there are `count` parts, and the caller has room for them.
            unsafe { results.add(index).write(part) };
        }
        Ok(())
    })
}

/// Gives the column of a batch at `index`, whose schema is `schema->children[index]`. It shares the batch's memory, unless
/// the batch is from another library: then it is copied to `out`.
///
/// The call borrows `batch`. You own the result, and may release the two in either order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_batch_column(
    schema: Option<&FFI_ArrowSchema>,
    batch: Option<&ArrowDeviceArray>,
    index: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArray>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (shape, mut inputs) = (Shape::batch(field(schema, "schema")?)?, Inputs::new(ctx)?);
        // SAFETY: the caller lends a batch of this schema for the call, and only `run_one` uses it.
        let batch = unsafe { shape.borrow(&mut inputs, batch, "batch") }?;
        let column = batch.columns().get(index).ok_or_else(|| {
            invalid(format!("the batch has {} columns, so none has index {index}", batch.num_columns()))
        })?;
        write_result(result, || inputs.run_one(required(out, "out")?, |_| Ok(column.clone())))
    })
}

fn columns_named(batch: &DeviceRecordBatch, names: &[&str]) -> Result<DeviceRecordBatch> {
    batch.project(&names.iter().map(|name| batch.index_of(name)).collect::<Result<Vec<_>>>()?)
}

/// What errors call an input that is an array.
const ARRAY_NAME: &str = "input";

/// Whether an input is an array or a batch, and the columns that an operation sees in it.
struct Shape {
    field: Field,
    columns: SchemaRef,
    is_batch: bool,
}

impl Shape {
    /// A batch cannot have null rows, so a struct that may have them is an array.
    fn of(schema: Option<&FFI_ArrowSchema>) -> Result<Self> {
        match field(schema, "schema")? {
            field if is_struct(&field) && !field.is_nullable() => Self::batch(field),
            field => Ok(Self::array(field)),
        }
    }

    /// A struct cannot be a key, so here every struct is a batch.
    fn with_keys(schema: Option<&FFI_ArrowSchema>) -> Result<Self> {
        match field(schema, "schema")? {
            field if is_struct(&field) => Self::batch(field),
            field => Ok(Self::array(field)),
        }
    }

    fn batch(field: Field) -> Result<Self> {
        Ok(Self { columns: schema_of(&field)?, field, is_batch: true })
    }

    fn array(field: Field) -> Self {
        let columns = Arc::new(Schema::new(vec![field.clone().with_name(ARRAY_NAME)]));
        Self { field, columns, is_batch: false }
    }

    /// # Safety
    ///
    /// As [`Inputs::borrow`].
    unsafe fn borrow(
        &self,
        inputs: &mut Inputs<'_>,
        array: Option<&ArrowDeviceArray>,
        name: &str,
    ) -> Result<DeviceRecordBatch> {
        // SAFETY: the caller's promise.
        let array = unsafe { inputs.borrow(&self.field, array, name) }?;
        let (columns, rows) = (self.columns.clone(), array.len());
        if self.is_batch {
            as_batch(&array, columns, inputs.ctx())
        } else {
            DeviceRecordBatch::from_parts(columns, vec![array], rows)
        }
    }

    /// Gives a result the shape that the input came in.
    fn restore(&self, result: &DeviceRecordBatch) -> Result<DeviceArray> {
        if self.is_batch { as_struct(result) } else { Ok(result.columns()[0].clone()) }
    }

    /// # Safety
    ///
    /// `keys` is null, or points to `count` keys whose names last for `'a`.
    unsafe fn sort_keys<'a>(
        &self,
        keys: *const CuarrowSortKey,
        count: usize,
    ) -> Result<Vec<(&'a str, SortOptions)>> {
        let read = |key: &CuarrowSortKey| {
            // SAFETY: the caller's promise.
            let name = match unsafe { optional_text(key.column, "column") }? {
                name if self.is_batch => required(name, "column")?,
                Some(_) => return Err(invalid("an array is its own key, so `column` must be null")),
                None => ARRAY_NAME,
            };
            Ok((name, SortOptions { descending: key.descending != 0, nulls_first: key.nulls_last == 0 }))
        };
        // SAFETY: the caller's promise.
        unsafe { list(keys, count, "keys") }?.iter().map(read).collect()
    }
}

fn is_struct(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Struct(_))
}

//! [`Columns`], which lets one function take either an array or a batch.

use std::borrow::Cow;
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef, Schema, SchemaRef};
use cuarrow_column::parts::check_same_type;
use cuarrow_column::parts::{Layout, in_column, with_column_order};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::check_same_device;
use cuarrow_memory::{Error, ExecContext, Result};

use self::sealed::Token;
use crate::errors::invalid;
use crate::kernel::column::may_have_nulls;
use crate::ops::physical_null_count;

/// The input of an operation: a [`DeviceArray`] or a [`DeviceRecordBatch`].
pub trait Columns: sealed::Columns {}

impl Columns for DeviceArray {}
impl Columns for DeviceRecordBatch {}

mod sealed {
    use super::*;

    /// No other crate can make a token, so no other crate can call the methods that take one.
    #[derive(Debug)]
    pub struct Token;

    /// The schema in these methods is `None` for an array.
    pub trait Columns: Clone {
        fn match_to(&self, other: &Self, _: Token) -> Result<Cow<'_, Self>>;
        fn parts(&self, _: Token) -> (&[DeviceArray], usize, Option<SchemaRef>);
        fn from_parts(
            arrays: Vec<DeviceArray>,
            rows: usize,
            schema: Option<SchemaRef>,
            _: Token,
        ) -> Result<Self>;
    }

    impl Columns for DeviceArray {
        fn match_to(&self, other: &Self, _: Token) -> Result<Cow<'_, Self>> {
            check_same_type(&field_for("", other), &field_for("", self)).map(|()| Cow::Borrowed(self))
        }

        fn parts(&self, _: Token) -> (&[DeviceArray], usize, Option<SchemaRef>) {
            (slice::from_ref(self), self.len(), None)
        }

        fn from_parts(
            mut arrays: Vec<DeviceArray>,
            _: usize,
            _: Option<SchemaRef>,
            _: Token,
        ) -> Result<Self> {
            Ok(arrays.swap_remove(0))
        }
    }

    impl Columns for DeviceRecordBatch {
        fn match_to(&self, other: &Self, _: Token) -> Result<Cow<'_, Self>> {
            with_column_order(self, &other.schema())
        }

        fn parts(&self, _: Token) -> (&[DeviceArray], usize, Option<SchemaRef>) {
            (self.columns(), self.num_rows(), Some(self.schema()))
        }

        fn from_parts(
            arrays: Vec<DeviceArray>,
            rows: usize,
            schema: Option<SchemaRef>,
            _: Token,
        ) -> Result<Self> {
            DeviceRecordBatch::from_parts(schema.unwrap_or_else(|| Schema::empty().into()), arrays, rows)
        }
    }
}

/// The methods that operations use on their input. An array counts as one column, with no field.
pub(crate) trait ColumnsExt: Columns {
    fn arrays(&self) -> &[DeviceArray] {
        self.parts(Token).0
    }

    fn rows(&self) -> usize {
        self.parts(Token).1
    }

    fn field(&self, index: usize) -> Option<FieldRef> {
        self.parts(Token).2.map(|schema| schema.fields()[index].clone())
    }

    /// The same columns, reordered to match `other`. Fails unless they have the same names and types as its columns.
    fn matched_to(&self, other: &Self) -> Result<Cow<'_, Self>> {
        self.match_to(other, Token)
    }

    /// A value with the same schema as this one, made of `arrays`, which have `rows` rows.
    fn with_arrays(&self, arrays: Vec<DeviceArray>, rows: usize) -> Result<Self> {
        Self::from_parts(with_ordered_flags(arrays, self.arrays()), rows, self.parts(Token).2, Token)
    }

    /// A value made of `arrays`, which have one row and this one's types. Every field becomes nullable.
    fn with_one_row(&self, arrays: Vec<DeviceArray>) -> Result<Self> {
        let schema = self.parts(Token).2.map(|schema| {
            let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
            Arc::new(Schema::new(fields.collect::<Vec<_>>()))
        });
        Self::from_parts(with_ordered_flags(arrays, self.arrays()), 1, schema, Token)
    }

    /// A value made of `arrays`, which have one row that summarises each column. The fields keep their names, take
    /// the types of `arrays`, and become nullable.
    fn with_summary_row(&self, arrays: Vec<DeviceArray>) -> Result<Self> {
        let schema = self.parts(Token).2.map(|schema| {
            let fields = schema.fields().iter().zip(&arrays);
            let fields = fields.map(|(field, array)| field_for(field.name(), array));
            Arc::new(Schema::new(fields.collect::<Vec<_>>()))
        });
        Self::from_parts(arrays, 1, schema, Token)
    }
}

impl<T: Columns> ColumnsExt for T {}

fn field_for(name: &str, array: &DeviceArray) -> Field {
    Field::new(name, array.data_type().clone(), true).with_dict_is_ordered(array.is_ordered())
}

/// Marks each result as an ordered dictionary if its input is one.
fn with_ordered_flags(results: Vec<DeviceArray>, inputs: &[DeviceArray]) -> Vec<DeviceArray> {
    results.into_iter().zip(inputs).map(|(result, input)| result.with_ordered(input.is_ordered())).collect()
}

/// Adds the name of the column at `index` to an error. A lone array has no name, so its errors stay as they are.
pub(crate) fn with_column_name(input: &impl Columns, index: usize, error: Error) -> Error {
    match input.field(index) {
        Some(field) => in_column(&field, error),
        None => error,
    }
}

/// Runs `work` on each column. An error gets the name of the column that caused it.
pub(crate) fn map_columns<T>(
    input: &impl Columns,
    mut work: impl FnMut(&DeviceArray) -> Result<T>,
) -> Result<Vec<T>> {
    let arrays = input.arrays().iter().enumerate();
    arrays.map(|(index, array)| work(array).map_err(|error| with_column_name(input, index, error))).collect()
}

/// Fails if `source` has nulls and one of these `columns` of `input` is not nullable, since it would receive them.
pub(crate) fn check_nullable(
    input: &impl Columns,
    mut columns: Range<usize>,
    source: &DeviceArray,
    ctx: &ExecContext,
) -> Result<()> {
    let forbids = |field: FieldRef| {
        !field.is_nullable() && Layout::of(field.data_type()).is_ok_and(Layout::has_validity)
    };
    if may_have_nulls(source)
        && let Some(index) = columns.find(|&index| input.field(index).is_some_and(forbids))
        && physical_null_count(source, ctx)? > 0
    {
        return Err(with_column_name(input, index, invalid("it would get nulls, and is not nullable")));
    }
    Ok(())
}

/// Fails unless the input is on the context's device.
pub(crate) fn check_device(input: &impl Columns, ctx: &ExecContext) -> Result<()> {
    let device = input.arrays().iter().find_map(DeviceArray::device);
    device.map_or(Ok(()), |device| check_same_device("data", device, "context", ctx.device()))
}

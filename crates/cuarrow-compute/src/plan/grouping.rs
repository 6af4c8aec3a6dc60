//! The plan for one pass over a batch that puts its rows in groups. The filter, the keys and the operands of the
//! aggregates are all outputs of one program.

use std::ops::Range;

use arrow_schema::{DataType, Field, FieldRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::aggregate::{Aggregate, Function};
use super::expr::{CastMode, Expr};
use super::order::Order;
use super::program::{Program, Subexpressions, with_output_name};
use super::ranks::sort_key_of;
use super::totals::{check_summable, sum_type};
use super::types::{can_be_output, nulls_are_in_validity, require};
use crate::errors::invalid;
use crate::ops::validate_for_kernels;

/// Floats with a magnitude above this are scaled down by [`HUGE_SCALE`] and summed separately, so that a mean cannot
/// overflow.
pub(crate) const HUGE_FLOAT: f64 = 1e270;
pub(crate) const HUGE_SCALE: f64 = (1_u128 << 64) as f64;

pub(crate) type NamedAggregate<'a> = (&'a str, &'a Aggregate);

/// What is calculated for each group.
#[derive(Clone, Copy, Default)]
pub(crate) struct Query<'a> {
    pub(crate) aggregates: &'a [NamedAggregate<'a>],
    pub(crate) predicate: Option<&'a Expr>,
    /// Whether the query will also run on other batches, which may have nulls in other columns than this batch.
    pub(crate) is_multi_batch: bool,
}

/// A query that has been checked against a batch. The program's inputs are validated. The inputs that are columns
/// have `rows` rows, and `rows` fits a `u32`.
pub(crate) struct Grouping {
    /// The program's outputs are the predicate if there is one, then the keys, and then the operands of the measures.
    pub(crate) program: Program,
    pub(crate) rows: usize,
    /// The outputs that are keys.
    pub(crate) keys: Range<usize>,
    pub(crate) measures: Vec<Measure>,
}

/// An aggregate whose types have been checked.
pub(crate) struct Measure {
    pub(crate) function: Function,
    /// Positions among the program's outputs. For a [`Function::Moment`], the operands are `Float64`, apart from a
    /// count.
    pub(crate) operands: Vec<usize>,
    /// The type of the first operand, or `Null` for a count of rows.
    pub(crate) value_type: DataType,
    pub(crate) field: FieldRef,
    /// For a minimum or a maximum of a type that a program cannot output, such as text: the column to take it from.
    /// The device then gives the `UInt32` number of the row that has the value.
    pub(crate) source: Option<DeviceArray>,
}

/// The result of running a [`Grouping`] on a device.
pub(crate) struct Groups {
    pub(crate) len: usize,
    pub(crate) keys: GroupKeys,
    /// One array for each measure. An array of row numbers is on `ctx.temp()`, and any other is on `out`.
    pub(crate) results: Vec<DeviceArray>,
}

/// The keys of the groups, in the form that the device gives them.
pub(crate) enum GroupKeys {
    /// The values of the only key, or `None` if there are no keys.
    Values(Option<DeviceArray>),
    /// The number of one row of each group, as `UInt32` on `ctx.temp()`. If equal keys can differ in their bits, as
    /// floats can, it is the group's first row.
    Rows(DeviceArray),
}

impl Grouping {
    /// The limit on the rows of a grouping that has measures. A GPU adds 32-bit digits into 64-bit words, and this
    /// many digits cannot overflow a word.
    pub(crate) const MAX_ROWS: usize = i32::MAX as usize;
    /// A kernel with more keys or measures than these limits is slow to compile.
    pub(crate) const MAX_KEYS: usize = 16;
    pub(crate) const MAX_MEASURES: usize = 24;

    /// `keys` must have as many rows as `batch`, and no nested column.
    pub(crate) fn new(
        batch: &DeviceRecordBatch,
        keys: &DeviceRecordBatch,
        Query { aggregates, predicate, is_multi_batch }: Query,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let max_rows = if aggregates.is_empty() { u32::MAX as usize } else { Self::MAX_ROWS };
        if batch.num_rows() > max_rows || keys.num_rows() != batch.num_rows() {
            return Err(invalid("the rows to group are too many, or are not those of their keys"));
        }
        let program = Program { expects_nulls: is_multi_batch, ..Program::default() };
        let mut planner = Planner { program, seen: Subexpressions::default(), operands: vec![], batch, ctx };
        if let Some(predicate) = predicate {
            planner.add_predicate(predicate).map_err(|error| error.context("the filter"))?;
        }
        let first_key = planner.program.outputs.len();
        for (array, field) in keys.columns().iter().zip(keys.schema_ref().fields()) {
            Order::of(array.data_type())?;
            let node = planner.program.add_substitute(array.clone(), field);
            planner.program.output(node, None);
        }
        let keys = first_key..planner.program.outputs.len();
        let measures = aggregates.iter().map(|&(name, aggregate)| {
            planner.add_measure(name, aggregate).map_err(|error| with_output_name(Some(name), error))
        });
        let measures = measures.collect::<Result<_>>()?;
        for input in &planner.program.inputs {
            validate_for_kernels(&input.array, ctx).map_err(|error| input.with_column_name(error))?;
        }
        Ok(Self { program: planner.program, rows: batch.num_rows(), keys, measures })
    }

    /// Groups every row by all of its columns, with no filter and no measures.
    pub(crate) fn of_keys(keys: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Self> {
        Self::new(keys, keys, Query::default(), ctx)
    }

    /// If there is a predicate, it is output 0.
    pub(crate) fn has_predicate(&self) -> bool {
        self.keys.start > 0
    }

    pub(crate) fn type_of(&self, output: usize) -> &DataType {
        self.program.type_of(self.program.outputs[output].node)
    }
}

impl Measure {
    /// The type of the array that the device gives for this measure.
    pub(crate) fn stored_type(&self) -> &DataType {
        if self.source.is_some() { &DataType::UInt32 } else { self.field.data_type() }
    }

    /// The error for a sum that does not fit its type.
    pub(crate) fn overflow(&self) -> Error {
        let message = format!("overflow: the sum does not fit {}", self.field.data_type());
        with_output_name(Some(self.field.name()), Error::new(ErrorKind::Arithmetic, message))
    }
}

/// How an operand is converted before an aggregate function reads it.
#[derive(Clone, Copy, PartialEq)]
enum Conversion {
    None,
    Float,
    /// An ordered dictionary is replaced by the rank of each value in its order.
    Rank,
}

/// Builds the program of a [`Grouping`].
struct Planner<'a> {
    program: Program,
    seen: Subexpressions<'a>,
    /// Each operand so far, with its position among the outputs. Measures with the same operand get the same output,
    /// which lets them share an accumulator.
    operands: Vec<(&'a Expr, Conversion, usize)>,
    batch: &'a DeviceRecordBatch,
    ctx: &'a ExecContext,
}

impl<'a> Planner<'a> {
    fn add_predicate(&mut self, predicate: &'a Expr) -> Result<()> {
        let node = self.program.add(predicate, &mut self.seen, self.batch, self.ctx)?;
        self.program.coerce(node, &DataType::Boolean);
        match self.program.type_of(node) {
            DataType::Boolean => _ = self.program.output(node, None),
            other => return Err(invalid(format!("it must be Boolean, not {other}"))),
        }
        Ok(())
    }

    fn add_measure(&mut self, name: &str, aggregate: &'a Aggregate) -> Result<Measure> {
        use Function::*;
        let function = aggregate.function.clone();
        let column = aggregate.operands.first().and_then(|value| value.as_column(self.batch));
        let column = column.map(|index| (&self.batch.columns()[index], self.batch.schema_ref().field(index)));
        if let (Sum(_) | Mean | Moment(_), Some((_, field))) = (&function, column) {
            check_summable(field)?;
        }
        let mut first = match function {
            Moment(_) => Some(Conversion::Float),
            Min | Max if column.is_some_and(|(array, _)| array.is_ordered()) => Some(Conversion::Rank),
            _ => None,
        };
        let operands = aggregate.operands.iter();
        let operands =
            operands.map(|expr| self.add_operand(name, expr, first.take().unwrap_or(Conversion::None)));
        let operands = operands.collect::<Result<Vec<_>>>()?;

        let of_value = |&output: &usize| self.program.type_of(self.program.outputs[output].node);
        let value_type = operands.first().map_or(&DataType::Null, of_value);
        let (mut source, computed) = (None, |data_type| Field::new(name, data_type, true));
        let field = match &function {
            Count => {
                let is_allowed = |value_type: &DataType| {
                    nulls_are_in_validity(value_type) && (column.is_some() || Order::of(value_type).is_ok())
                };
                require(is_allowed, value_type, "be counted")
                    .map(|()| Field::new(name, DataType::Int64, false))?
            }
            Sum(to) => {
                let is_allowed = |value_type: &DataType| {
                    has_mean(value_type) || matches!(value_type, DataType::Duration(_))
                };
                require(is_allowed, value_type, "be summed")
                    .map(|()| computed(to.clone().unwrap_or_else(|| sum_type(value_type))))?
            }
            Mean | Moment(_) => {
                require(has_mean, value_type, "have a mean").map(|()| computed(DataType::Float64))?
            }
            Any | All => {
                require(|value_type| value_type == &DataType::Boolean, value_type, "be used as a condition")
                    .map(|()| computed(DataType::Boolean))?
            }
            Min | Max => match column {
                Some((array, field)) => {
                    let is_allowed = |value_type: &DataType| {
                        Order::of(value_type).is_ok() && !matches!(value_type, DataType::Interval(_))
                    };
                    require(is_allowed, value_type, "have a minimum or a maximum in each group")?;
                    source = (!can_be_output(array.data_type())).then(|| array.clone());
                    field.clone().with_name(name).with_nullable(true)
                }
                None => require(can_be_output, value_type, "be the result of an expression")
                    .map(|()| computed(value_type.clone()))?,
            },
        };
        Ok(Measure { function, operands, value_type: value_type.clone(), field: field.into(), source })
    }

    /// Adds an operand unless it is there already, and returns its position among the program's outputs.
    fn add_operand(&mut self, name: &str, expr: &'a Expr, conversion: Conversion) -> Result<usize> {
        let same = self.operands.iter().find(|(other, other_conversion, _)| {
            *other_conversion == conversion && other.steps == expr.steps
        });
        if let Some(&(.., output)) = same {
            return Ok(output);
        }
        let mut node = match (conversion, expr.as_column(self.batch)) {
            (Conversion::Rank, Some(index)) => {
                let ranks = sort_key_of(&self.batch.columns()[index], self.ctx)?;
                self.program.add_substitute(ranks, &self.batch.schema_ref().fields()[index])
            }
            _ => self.program.add(expr, &mut self.seen, self.batch, self.ctx)?,
        };
        if conversion == Conversion::Float {
            require(has_mean, self.program.type_of(node), "have a variance")?;
            node = self.program.cast(node, &DataType::Float64, CastMode::Round)?;
        }
        let output = self.program.output(node, Some(name));
        self.operands.push((expr, conversion, output));
        Ok(output)
    }
}

fn has_mean(data_type: &DataType) -> bool {
    data_type.is_numeric() || data_type == &DataType::Boolean
}

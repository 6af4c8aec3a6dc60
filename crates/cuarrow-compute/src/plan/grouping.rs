//! One pass over a batch that puts its rows in groups: the filter, the keys and the aggregates, as one program.

use std::ops::Range;

use arrow_schema::{DataType, Field, FieldRef};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::aggregate::{Aggregate, Function};
use super::expr::{Expr, CastMode};
use super::order::Order;
use super::program::{Program, Subexpressions, require, nulls_are_in_validity, with_output_name, can_be_output};
use super::ranks::sort_key_of;
use super::totals::sum_type;
use crate::errors::invalid;
use crate::ops::{check_summable, validate_for_kernels};

/// A mean adds floats beyond this apart from the others, scaled down by [`HUGE_SCALE`], so that it cannot overflow.
pub(crate) const HUGE_FLOAT: f64 = 1e270;
pub(crate) const HUGE_SCALE: f64 = (1_u128 << 64) as f64;

pub(crate) type NamedAggregate<'a> = (&'a str, &'a Aggregate);

/// What is calculated for each group.
#[derive(Clone, Copy, Default)]
pub(crate) struct Query<'a> {
    pub(crate) aggregates: &'a [NamedAggregate<'a>],
    pub(crate) predicate: Option<&'a Expr>,
    /// Whether it will run on other batches too, whose nulls may be in other columns.
    pub(crate) is_multi_batch: bool,
}

/// Its inputs are validated, and those that are columns have `rows` rows, which fit a `u32`.
pub(crate) struct Grouping {
    /// Its outputs are the predicate if there is one, then the keys, and then the operands of the measures.
    pub(crate) program: Program,
    pub(crate) rows: usize,
    /// The outputs that are keys.
    pub(crate) keys: Range<usize>,
    pub(crate) measures: Vec<Measure>,
}

/// An aggregate whose types have been checked.
pub(crate) struct Measure {
    pub(crate) function: Function,
    /// Outputs of the program. Those of a moment are `Float64`, apart from a count.
    pub(crate) operands: Vec<usize>,
    pub(crate) field: FieldRef,
    /// The column of a minimum or a maximum that a program cannot store, such as text. A device then gives the `UInt32`
    /// number of the row that has it.
    pub(crate) source: Option<DeviceArray>,
}

/// What a device makes of a [`Grouping`].
pub(crate) struct Groups {
    pub(crate) len: usize,
    pub(crate) keys: GroupKeys,
    /// One for each measure. Numbers of rows are on `ctx.temp()`.
    pub(crate) results: Vec<DeviceArray>,
}

pub(crate) enum GroupKeys {
    /// The values of the only key, or of none.
    Values(Option<DeviceArray>),
    /// A row of each group, as `UInt32` on `ctx.temp()`. It is the first if equal keys can differ in their bits.
    Rows(DeviceArray),
}

impl Grouping {
    /// The most rows of a grouping with measures. A GPU adds 32-bit digits in 64 bits, which then cannot overflow.
    pub(crate) const MAX_ROWS: usize = i32::MAX as usize;
    /// A kernel with more keys or measures than these is slow to compile.
    pub(crate) const MAX_KEYS: usize = 16;
    pub(crate) const MAX_MEASURES: usize = 24;

    /// `keys` must have the batch's rows, and no nested column.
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

    /// Every row, by all of its columns.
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
    /// The type of the array that a device gives.
    pub(crate) fn stored_type(&self) -> &DataType {
        if self.source.is_some() { &DataType::UInt32 } else { self.field.data_type() }
    }

    pub(crate) fn overflow(&self) -> Error {
        let message = format!("overflow: the sum does not fit {}", self.field.data_type());
        with_output_name(Some(self.field.name()), Error::new(ErrorKind::Arithmetic, message))
    }
}

/// What is done to an expression before a function takes it.
#[derive(Clone, Copy, PartialEq)]
enum Conversion {
    None,
    Float,
    /// An ordered dictionary's place in its order.
    Rank,
}

struct Planner<'a> {
    program: Program,
    seen: Subexpressions<'a>,
    /// The output of each operand so far. Measures with the same operand can then share what they add up.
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
                let is_allowed = |value_type: &DataType| nulls_are_in_validity(value_type) && (column.is_some() || Order::of(value_type).is_ok());
                require(is_allowed, value_type, "be counted").map(|()| Field::new(name, DataType::Int64, false))?
            }
            Sum(to) => {
                let is_allowed = |value_type: &DataType| has_mean(value_type) || matches!(value_type, DataType::Duration(_));
                require(is_allowed, value_type, "be summed").map(|()| computed(to.clone().unwrap_or_else(|| sum_type(value_type))))?
            }
            Mean | Moment(_) => require(has_mean, value_type, "have a mean").map(|()| computed(DataType::Float64))?,
            Any | All => require(|value_type| value_type == &DataType::Boolean, value_type, "be used as a condition")
                .map(|()| computed(DataType::Boolean))?,
            Min | Max => match column {
                Some((array, field)) => {
                    let is_allowed =
                        |value_type: &DataType| Order::of(value_type).is_ok() && !matches!(value_type, DataType::Interval(_));
                    require(is_allowed, value_type, "have a minimum or a maximum in each group")?;
                    source = (!can_be_output(array.data_type())).then(|| array.clone());
                    field.clone().with_name(name).with_nullable(true)
                }
                None => {
                    require(can_be_output, value_type, "be the result of an expression").map(|()| computed(value_type.clone()))?
                }
            },
        };
        Ok(Measure { function, operands, field: field.into(), source })
    }

    /// Returns the operand's output.
    fn add_operand(&mut self, name: &str, expr: &'a Expr, conversion: Conversion) -> Result<usize> {
        let same =
            self.operands.iter().find(|(other, other_conversion, _)| *other_conversion == conversion && other.steps == expr.steps);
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

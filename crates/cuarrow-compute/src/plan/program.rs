//! Expressions as one typed graph.

use std::collections::HashMap;

use arrow_schema::{DataType, FieldRef};
use cuarrow_base::Count;
use cuarrow_column::parts::in_column;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::expr::{Expr, MAX_STEPS, CastMode, Operator, Step};
use super::literal::{Literal, temporal_storage};
use super::order::{Order, value_type};
use super::set::Set;
use crate::errors::{invalid, unsupported};
use crate::kernel::column::may_have_logical_nulls;

#[derive(Default)]
pub(crate) struct Program {
    pub(crate) inputs: Vec<Input>,
    /// Operands come first. An input or a literal has one user, which may change it.
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Output>,
    /// Whether a nullable column counts as having nulls even if it has none, so that one kernel serves many batches.
    pub(crate) expects_nulls: bool,
}

/// An array that a program reads.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) array: DeviceArray,
    /// The position and the field of the column that it is, or stands for. A scalar has none.
    pub(crate) column: Option<(usize, FieldRef)>,
}

impl Input {
    pub(crate) fn is_scalar(&self) -> bool {
        self.column.is_none()
    }

    pub(crate) fn with_column_name(&self, error: Error) -> Error {
        match &self.column {
            Some((_, field)) => in_column(field, error),
            None => error,
        }
    }
}

pub(crate) struct Output {
    pub(crate) node: usize,
    name: Option<String>,
}

pub(crate) struct Node {
    pub(crate) action: Action,
    pub(crate) operands: Vec<usize>,
    /// For a dictionary, the type of its values.
    pub(crate) data_type: DataType,
}

pub(crate) enum Action {
    /// A position in [`Program::inputs`].
    Input(usize),
    Literal(Literal),
    /// Between numbers and booleans, or from a decimal's digits to a `Float64`.
    Cast(CastMode),
    /// Between a temporal type and its integer, or to the same type.
    Reinterpret,
    /// From an integer or a decimal to a decimal of 128 or 256 bits, times ten to this power.
    Rescale(u32),
    /// Of a float.
    Negate,
    /// Of a float.
    Abs,
    /// Of a float.
    Truncate,
    IsIn(Set),
    /// Arithmetic is on integers, floats and the digits of decimals, and is checked only if it can fail. Operands
    /// have one type, except that `Int64`, `UInt64` and `Float64` are compared with each other.
    Apply(Operator),
}

/// What lets the expressions of a program share their common parts.
#[derive(Default)]
pub(super) struct Subexpressions<'a> {
    /// A number for each distinct step with distinct operands.
    ids: HashMap<(&'a Step, Vec<usize>), usize>,
    nodes: HashMap<usize, usize>,
}

/// Part of an expression, which waits for its operator.
struct Operand {
    id: usize,
    node: usize,
    /// How many nodes there were before its first.
    start: usize,
}

/// Where a row's calculation failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub(crate) node: usize,
    pub(crate) is_zero_divisor: bool,
}

impl Program {
    pub(crate) const MAX_OUTPUTS: usize = 16;
    /// Expressions share a program up to this many steps. A larger kernel is slow to compile.
    pub(crate) const MAX_SHARED_STEPS: usize = 256;

    /// Programs whose outputs are these expressions, in order. A name is for errors.
    ///
    /// An ordered dictionary that is compared is read from the device, and its ranks are put on `ctx.temp()`.
    pub(crate) fn for_exprs<'a>(
        exprs: impl IntoIterator<Item = (Option<&'a str>, &'a Expr)>,
        batch: &DeviceRecordBatch,
        ctx: &ExecContext,
    ) -> Result<Vec<Self>> {
        let (mut programs, mut program, mut seen, mut steps) =
            (Vec::new(), Self::default(), Subexpressions::default(), 0);
        for (name, expr) in exprs {
            let is_full = program.outputs.len() == Self::MAX_OUTPUTS
                || expr.count.saturating_add(steps) > Self::MAX_SHARED_STEPS;
            if is_full && steps > 0 {
                programs.push(std::mem::take(&mut program));
                (seen, steps) = (Subexpressions::default(), 0);
            }
            let added = program.add(expr, &mut seen, batch, ctx).and_then(|node| {
                require(can_be_output, program.type_of(node), "be the result of an expression").map(|()| node)
            });
            program.output(added.map_err(|error| with_output_name(name, error))?, name);
            steps += expr.count;
        }
        programs.extend((steps > 0).then_some(program));
        Ok(programs)
    }

    /// Returns the node of the expression's result.
    pub(super) fn add<'a>(
        &mut self,
        expr: &'a Expr,
        seen: &mut Subexpressions<'a>,
        batch: &DeviceRecordBatch,
        ctx: &ExecContext,
    ) -> Result<usize> {
        if expr.count > MAX_STEPS {
            let (limit, found) = (Count(MAX_STEPS), Count(expr.count));
            return Err(unsupported(format!(
                "an expression may have {limit} operands and operators, not {found}"
            )));
        }
        let mut stack: Vec<Operand> = Vec::new();
        for step in &expr.steps {
            let operands = stack.split_off(stack.len() - step.arity());
            let (start, next) =
                (operands.first().map_or(self.nodes.len(), |first| first.start), seen.ids.len());
            let id =
                *seen.ids.entry((step, operands.iter().map(|operand| operand.id).collect())).or_insert(next);
            let node = if let Some(&node) = seen.nodes.get(&id) {
                // All that its operands added is copies of inputs and literals.
                self.nodes.truncate(start);
                node
            } else {
                self.lower(step, operands.iter().map(|operand| operand.node).collect(), batch, ctx)?
            };
            if !self.nodes[node].operands.is_empty() {
                seen.nodes.insert(id, node);
            }
            stack.push(Operand { id, node, start });
        }
        Ok(stack[0].node)
    }

    /// Makes a node the next output, and returns its position. A name is for errors.
    pub(super) fn output(&mut self, node: usize, name: Option<&str>) -> usize {
        self.outputs.push(Output { node, name: name.map(String::from) });
        self.outputs.len() - 1
    }

    pub(crate) fn may_be_null(&self, input: &Input) -> bool {
        let is_nullable = input.column.as_ref().is_some_and(|(_, field)| field.is_nullable());
        self.expects_nulls && is_nullable || may_have_logical_nulls(&input.array)
    }

    pub(crate) fn type_of(&self, node: usize) -> &DataType {
        &self.nodes[node].data_type
    }

    pub(crate) fn error_for(&self, output: &Output, failure: Failure, row: usize) -> Error {
        let (Node { action, operands, data_type }, row) = (&self.nodes[failure.node], Count(row));
        let message = match action {
            Action::Cast(_) => {
                format!("the {} in row {row} does not fit {data_type}", self.type_of(operands[0]))
            }
            _ if failure.is_zero_divisor => format!("division by zero in row {row}"),
            _ => format!("overflow in row {row}"),
        };
        with_output_name(output.name.as_deref(), Error::new(ErrorKind::Arithmetic, message))
    }

    pub(super) fn push(&mut self, action: Action, operands: Vec<usize>, data_type: DataType) -> usize {
        self.nodes.push(Node { action, operands, data_type });
        self.nodes.len() - 1
    }

    pub(super) fn column(&mut self, index: usize, batch: &DeviceRecordBatch) -> usize {
        let column = &batch.columns()[index];
        // An array of ranks always comes after the column that it stands for.
        let is_same = |input: &Input| input.column.as_ref().is_some_and(|(seen, _)| *seen == index);
        let position = self.inputs.iter().position(is_same).unwrap_or_else(|| {
            self.inputs.push(Input {
                array: column.clone(),
                column: Some((index, batch.schema().fields()[index].clone())),
            });
            self.inputs.len() - 1
        });
        self.push(Action::Input(position), vec![], value_type(column.data_type()).clone())
    }

    /// An array with the batch's rows that stands for the column with this field, and is never taken for that column.
    pub(super) fn add_substitute(&mut self, array: DeviceArray, field: &FieldRef) -> usize {
        let data_type = value_type(array.data_type()).clone();
        self.inputs.push(Input { array, column: Some((usize::MAX, field.clone())) });
        self.push(Action::Input(self.inputs.len() - 1), vec![], data_type)
    }

    pub(super) fn scalar(&mut self, array: &DeviceArray) -> Result<usize> {
        if array.len() != 1 {
            return Err(invalid(format!(
                "an array in an expression must have one row, not {}",
                Count(array.len())
            )));
        }
        self.inputs.push(Input { array: array.clone(), column: None });
        Ok(self.push(Action::Input(self.inputs.len() - 1), vec![], value_type(array.data_type()).clone()))
    }

    pub(super) fn literal(&mut self, value: Literal) -> usize {
        let data_type = value.0.data_type().clone();
        self.push(Action::Literal(value), vec![], data_type)
    }

    pub(super) fn as_literal(&self, node: usize) -> Option<&Literal> {
        if let Action::Literal(value) = &self.nodes[node].action { Some(value) } else { None }
    }

    /// Puts a literal in place of a node, and says whether there was one.
    pub(super) fn replace(&mut self, node: usize, value: Option<Literal>) -> bool {
        let as_node = |value: Literal| Node {
            data_type: value.0.data_type().clone(),
            action: Action::Literal(value),
            operands: vec![],
        };
        value.map(|value| self.nodes[node] = as_node(value)).is_some()
    }

    /// Gives a node another type, if it is a literal that fits it exactly.
    pub(super) fn coerce(&mut self, node: usize, to: &DataType) -> bool {
        self.replace(node, self.as_literal(node).and_then(|value| value.as_type(to)))
    }
}

pub(super) fn with_output_name(name: Option<&str>, error: Error) -> Error {
    match name {
        Some(name) => error.context(format!("column {name:?}")),
        None => error,
    }
}

pub(super) fn require(is_allowed: impl Fn(&DataType) -> bool, data_type: &DataType, action: &str) -> Result<()> {
    if is_allowed(data_type) { Ok(()) } else { Err(unsupported(format!("{data_type} cannot {action}"))) }
}

pub(super) fn is_number(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_floating()
}

pub(super) fn is_number_bool_or_time(data_type: &DataType) -> bool {
    is_number(data_type) || data_type == &DataType::Boolean || temporal_storage(data_type).is_some()
}

pub(super) fn can_be_output(data_type: &DataType) -> bool {
    is_number_bool_or_time(data_type) || data_type.is_decimal()
}

/// Whether its validity alone says which rows are null.
pub(super) fn nulls_are_in_validity(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Union(..) | DataType::RunEndEncoded(..) | DataType::Dictionary(..))
}

pub(super) fn is_bytes(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Dictionary(..))
        && Order::of(data_type).is_ok_and(|order| order == Order::Bytes)
}

pub(crate) fn is_comparable(data_type: &DataType) -> bool {
    is_number_bool_or_time(data_type) || data_type.is_numeric() || is_bytes(data_type)
}

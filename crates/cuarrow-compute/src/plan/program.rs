//! [`Program`]: one or more expressions as a typed graph.

use std::collections::HashMap;

use arrow_schema::{DataType, FieldRef};
use cuarrow_base::Count;
use cuarrow_column::parts::in_column;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::expr::{CastMode, Expr, MAX_STEPS, Operator, Step};
use super::literal::Literal;
use super::order::value_type;
use super::set::Set;
use super::types::{can_be_output, require};
use crate::errors::{invalid, unsupported};
use crate::kernel::column::may_have_logical_nulls;

/// A graph of typed nodes that a device calculates for each row. Nodes are referred to by their positions.
#[derive(Default)]
pub(crate) struct Program {
    pub(crate) inputs: Vec<Input>,
    /// Each node comes after its operands. An input or a literal node has only one user, which may therefore change
    /// it.
    pub(crate) nodes: Vec<Node>,
    pub(crate) outputs: Vec<Output>,
    /// Whether a nullable column is treated as having nulls even if it has none, so that one kernel serves many
    /// batches.
    pub(crate) expects_nulls: bool,
}

/// An array that a program reads.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) array: DeviceArray,
    /// The position and the field of the column that the array is, or replaces. It is `None` for a scalar.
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

/// A node whose values are a result of the program. The name is for errors.
pub(crate) struct Output {
    pub(crate) node: usize,
    name: Option<String>,
}

pub(crate) struct Node {
    pub(crate) action: Action,
    pub(crate) operands: Vec<usize>,
    /// The type of the node's value. For a dictionary input, it is the type of the dictionary's values.
    pub(crate) data_type: DataType,
}

/// What a node calculates.
pub(crate) enum Action {
    /// Reads the array at this position in [`Program::inputs`].
    Input(usize),
    Literal(Literal),
    /// Casts between numbers and booleans, or from a decimal's digits to a `Float64`.
    Cast(CastMode),
    /// Keeps the bits and changes the type: between a temporal type and its integer, or to the same type.
    Reinterpret,
    /// Converts an integer or a decimal to a decimal of 128 or 256 bits, and multiplies it by ten to this power.
    Rescale(u32),
    /// Negates a float.
    Negate,
    /// Clears the sign of a float.
    Abs,
    /// Drops the fraction of a float.
    Truncate,
    IsIn(Set),
    /// Applies an operator. Arithmetic is on integers, floats and the digits of decimals, and is marked as checked
    /// only if it can fail. The operands have the same type, except that `Int64`, `UInt64` and `Float64` can be
    /// compared with each other.
    Apply(Operator),
}

/// The subexpressions that a program has already, so that each is calculated only once.
#[derive(Default)]
pub(super) struct Subexpressions<'a> {
    /// An id for each distinct subexpression, which is a step and the ids of its operands.
    ids: HashMap<(&'a Step, Vec<usize>), usize>,
    /// The node that calculates each id. Inputs and literals are left out, since they are never shared.
    nodes: HashMap<usize, usize>,
}

/// A subexpression on the stack, which an operator has yet to take.
struct Operand {
    id: usize,
    node: usize,
    /// The number of nodes that the program had before this subexpression was added.
    start: usize,
}

/// The node at which a row's calculation failed, and whether the cause was a division by zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub(crate) node: usize,
    pub(crate) is_zero_divisor: bool,
}

impl Program {
    pub(crate) const MAX_OUTPUTS: usize = 16;
    /// Expressions share a program until it has this many steps. A larger kernel is slow to compile.
    pub(crate) const MAX_SHARED_STEPS: usize = 256;

    /// Programs whose outputs are these expressions, in order. Each expression may have a name, for errors.
    ///
    /// If an expression compares an ordered dictionary, this downloads the dictionary's values, and puts their ranks
    /// on `ctx.temp()`.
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

    /// Adds the nodes of an expression, and returns the node of its result.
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
                // The operands were seen before too, so they added only copies of inputs and literals, which can go.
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

    /// Makes a node the next output, and returns its position among the outputs. The name is for errors.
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

    /// The error to give when an output has failed in `row`.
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

    /// Adds a node that reads the column at `index`. Nodes that read the same column share an input.
    pub(super) fn column(&mut self, index: usize, batch: &DeviceRecordBatch) -> usize {
        let column = &batch.columns()[index];
        // An array of ranks has the same index as its column, but always comes after it, so the column is found
        // first.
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

    /// Adds a node that reads `array` in place of the column with this field. The array has the batch's rows. It is
    /// given an index that no column has, so that [`Self::column`] never finds it.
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

    /// Replaces a node with a literal, if `value` has one. Returns whether it did.
    pub(super) fn replace(&mut self, node: usize, value: Option<Literal>) -> bool {
        let as_node = |value: Literal| Node {
            data_type: value.0.data_type().clone(),
            action: Action::Literal(value),
            operands: vec![],
        };
        value.map(|value| self.nodes[node] = as_node(value)).is_some()
    }

    /// Gives a node the type `to`, if it is a literal that fits that type exactly. Returns whether it did.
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

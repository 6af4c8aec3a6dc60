//! Checking an expression's types, and lowering it to the few operations that both devices have.

use arrow_schema::{DataType, TimeUnit};
use cuarrow_column::__private::{check_same_type, check_type, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::Count;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Result};

use super::expr::{Arithmetic, Comparison, Expr, MOST_STEPS, Misfit, Operator, Step};
use super::literal::{Literal, storage};
use super::promotion::{Use, may_not_fit};
use crate::columns::{invalid, unsupported};
use crate::order::key::{Order, value_type};
use crate::order::ranks::Ranks;

pub(super) struct Program {
    /// The arrays that it reads, each with the position in the batch of the column that it is, or stands for.
    pub(super) columns: Vec<(usize, DeviceArray)>,
    /// Operands come first, and each is used once. The last is the result.
    pub(super) nodes: Vec<Node>,
}

pub(super) struct Node {
    pub(super) action: Action,
    pub(super) operands: Vec<usize>,
    /// For a dictionary, the type of its values.
    pub(super) data_type: DataType,
}

pub(super) enum Action {
    /// A position in [`Program::columns`].
    Column(usize),
    Literal(Literal),
    /// Between numbers and booleans.
    Cast(Misfit),
    /// Between a temporal type and its integer, or to the same type.
    Relabel,
    /// From an integer or a decimal to a `Decimal256`, times ten to this power.
    Rescale(u32),
    /// Of a float.
    Negate,
    /// Of a float.
    Truncate,
    /// Arithmetic is on integers and floats alone, and is checked only if it can fail. Operands have one type, except that
    /// `Int64`, `UInt64` and `Float64` are compared with each other.
    Apply(Operator),
}

/// Where a row's calculation failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Failure {
    pub(super) node: usize,
    pub(super) is_zero_divisor: bool,
}

impl Program {
    /// An ordered dictionary that is compared is read from the device, and its ranks are put on `ctx.temp()`.
    pub(super) fn of(expr: &Expr, batch: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Self> {
        if expr.count > MOST_STEPS {
            let (most, found) = (Count(MOST_STEPS), Count(expr.count));
            return Err(unsupported(format!(
                "an expression may have {most} operands and operators, not {found}"
            )));
        }
        let (mut program, mut stack) = (Self { columns: vec![], nodes: vec![] }, Vec::new());
        for step in &expr.steps {
            let arity = match step {
                Step::Column(_) | Step::Literal(_) => 0,
                Step::Apply(Operator::IfElse) => 3,
                Step::Apply(Operator::Not | Operator::IsNull) => 1,
                Step::Apply(_) | Step::TrueDivide => 2,
                Step::Cast(..) | Step::Negate { .. } | Step::Truncate => 1,
            };
            let operands = stack.split_off(stack.len() - arity);
            if arity >= 2 {
                program.check_extensions(&operands[arity - 2..], batch)?;
            }
            stack.push(match step {
                Step::Column(name) => program.column(batch.index_of(name)?, batch),
                Step::Literal(value) => program.literal(value.clone()),
                Step::Cast(to, misfit) => {
                    program.cast(operands[0], to, *misfit).map(|node| program.with_fixed_type(node))?
                }
                Step::Negate { checked } => program.negate(operands[0], *checked)?,
                Step::Truncate => program.truncate(operands[0])?,
                Step::TrueDivide => program.true_divide(operands[0], operands[1])?,
                Step::Apply(operator) => program.apply(*operator, operands, ctx)?,
            });
        }
        if program.unchanged_column(expr).is_none() {
            check(is_plain, program.result(), "be the result of an expression")?;
        }
        Ok(program)
    }

    /// The column that is the whole result, if there is one.
    pub(super) fn unchanged_column(&self, expr: &Expr) -> Option<&DeviceArray> {
        let [Node { action: Action::Column(place), data_type, .. }] = &self.nodes[..] else { return None };
        Some(&self.columns[*place].1).filter(|column| expr.count == 1 || column.data_type() == data_type)
    }

    pub(super) fn result(&self) -> &DataType {
        self.type_of(self.nodes.len() - 1)
    }

    pub(super) fn type_of(&self, node: usize) -> &DataType {
        &self.nodes[node].data_type
    }

    pub(super) fn explain(&self, failure: Failure, row: usize) -> Error {
        let (Node { action, operands, data_type }, row) = (&self.nodes[failure.node], Count(row));
        let message = match action {
            Action::Cast(_) => {
                format!("the {} in row {row} does not fit {data_type}", self.type_of(operands[0]))
            }
            _ if failure.is_zero_divisor => format!("division by zero in row {row}"),
            _ => format!("overflow in row {row}"),
        };
        Error::new(ErrorKind::Arithmetic, message)
    }

    pub(super) fn push(&mut self, action: Action, operands: Vec<usize>, data_type: DataType) -> usize {
        self.nodes.push(Node { action, operands, data_type });
        self.nodes.len() - 1
    }

    fn column(&mut self, index: usize, batch: &DeviceRecordBatch) -> usize {
        let column = &batch.columns()[index];
        // An array of ranks always comes after the column that it stands for.
        let place = self.columns.iter().position(|(seen, _)| *seen == index).unwrap_or_else(|| {
            self.columns.push((index, column.clone()));
            self.columns.len() - 1
        });
        self.push(Action::Column(place), vec![], value_type(column.data_type()).clone())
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

    pub(super) fn cast(&mut self, node: usize, to: &DataType, misfit: Misfit) -> Result<usize> {
        check_type(to)?;
        if self.type_of(node) == &DataType::Null {
            self.coerce(node, to);
        }
        let from = self.type_of(node);
        let is_number = |data_type: &DataType| is_number(data_type) || data_type == &DataType::Boolean;
        let action = match () {
            () if from == to => return Ok(node),
            () if is_number(from) && is_number(to) => {
                Action::Cast(if may_not_fit(from, to) { misfit } else { Misfit::Round })
            }
            () if storage(from).as_ref() == Some(to) || storage(to).as_ref() == Some(from) => Action::Relabel,
            () => return Err(unsupported(format!("{from} cannot be cast to {to}"))),
        };
        Ok(self.push(action, vec![node], to.clone()))
    }

    /// A literal that has been cast no longer takes the other operand's type.
    fn with_fixed_type(&mut self, node: usize) -> usize {
        let data_type = self.type_of(node).clone();
        match self.as_literal(node) {
            Some(_) if is_plain(&data_type) => self.push(Action::Relabel, vec![node], data_type),
            _ => node,
        }
    }

    /// The storage of two extension types, such as periods of days and of months, need not mean the same.
    fn check_extensions(&self, operands: &[usize], batch: &DeviceRecordBatch) -> Result<()> {
        let field = |node: usize| match self.nodes[node].action {
            Action::Column(place) => Some(batch.schema().fields()[self.columns[place].0].clone()),
            _ => None,
        };
        match (field(operands[0]), field(operands[1])) {
            (Some(a), Some(b)) if a.extension_type_name().and(b.extension_type_name()).is_some() => {
                check_same_type(&a, &b).map_err(|error| in_column(&b, error))
            }
            _ => Ok(()),
        }
    }

    fn truncate(&mut self, node: usize) -> Result<usize> {
        let data_type = self.type_of(node).clone();
        check(is_number, &data_type, "be truncated")?;
        Ok(if data_type.is_floating() { self.push(Action::Truncate, vec![node], data_type) } else { node })
    }

    fn negate(&mut self, node: usize, checked: bool) -> Result<usize> {
        let data_type = self.type_of(node).clone();
        if data_type.is_floating() {
            return Ok(self.push(Action::Negate, vec![node], data_type));
        }
        let zero = self.literal(Literal::from(0_i64));
        let zero = match data_type {
            DataType::Duration(_) => self.cast(zero, &data_type, Misfit::Fail)?,
            _ if data_type.is_signed_integer() || data_type.is_integer() && !checked => zero,
            _ => return Err(unsupported(format!("{data_type} cannot be negated"))),
        };
        self.coerce(zero, &data_type);
        self.arithmetic(Arithmetic::Subtract, checked, zero, node)
    }

    fn true_divide(&mut self, a: usize, b: usize) -> Result<usize> {
        let is_whole = |node: usize| self.type_of(node).is_integer() || self.type_of(node).is_null();
        let (mut operands, are_whole) = ([a, b], is_whole(a) && is_whole(b));
        if !are_whole {
            operands = self.unify(a, b, Use::Arithmetic)?;
        }
        if are_whole || self.type_of(operands[0]).is_integer() {
            let [a, b] = operands.map(|node| self.cast(node, &DataType::Float64, Misfit::Round));
            operands = [a?, b?];
        }
        self.arithmetic(Arithmetic::Divide, false, operands[0], operands[1])
    }

    fn apply(&mut self, operator: Operator, mut operands: Vec<usize>, ctx: &ExecContext) -> Result<usize> {
        let data_type = match (operator, &operands[..]) {
            (Operator::Arithmetic { operation, checked }, &[a, b]) => {
                if !checked {
                    self.check_wrapping_literal(a, b)?;
                    self.check_wrapping_literal(b, a)?;
                }
                return self.arithmetic(operation, checked, a, b);
            }
            (Operator::Compare(comparison), &[a, b]) => {
                if !matches!(comparison, Comparison::Equal | Comparison::NotEqual) {
                    self.rank_if_ordered([a, b], ctx)?;
                }
                operands = self.unify(a, b, Use::Comparison)?.into();
                DataType::Boolean
            }
            (Operator::IsNull, &[a]) => {
                let has_nulls = |data_type: &DataType| match data_type {
                    DataType::Union(..) | DataType::RunEndEncoded(..) | DataType::Dictionary(..) => false,
                    other => self.as_literal(a).is_none() || Order::of(other).is_ok(),
                };
                check(has_nulls, self.type_of(a), "be tested for nulls")?;
                DataType::Boolean
            }
            (Operator::FillNull, &[a, b]) => {
                operands = self.unify(a, b, Use::Filling)?.into();
                self.type_of(operands[0]).clone()
            }
            (Operator::IfElse, &[condition, a, b]) => {
                self.boolean(condition)?;
                let [a, b] = self.unify(a, b, Use::Branch)?;
                operands = vec![condition, a, b];
                self.type_of(a).clone()
            }
            _ => {
                operands.iter().try_for_each(|&operand| self.boolean(operand)).map(|()| DataType::Boolean)?
            }
        };
        Ok(self.push(Action::Apply(operator), operands, data_type))
    }

    /// In wrapping arithmetic, an integer literal must fit the other operand's type: a wider result would wrap elsewhere.
    fn check_wrapping_literal(&self, literal: usize, other: usize) -> Result<()> {
        let (Some(value), None) = (self.as_literal(literal), self.as_literal(other)) else { return Ok(()) };
        let to = self.type_of(other);
        if self.type_of(literal).is_integer() && to.is_integer() && value.as_type(to).is_none() {
            return Err(invalid(format!("the literal {value} does not fit {to}, in which the result wraps")));
        }
        Ok(())
    }

    /// If an operand is an ordered dictionary, replaces both by their places in its order.
    fn rank_if_ordered(&mut self, operands: [usize; 2], ctx: &ExecContext) -> Result<()> {
        let ordered = operands.into_iter().filter_map(|node| match self.nodes[node].action {
            Action::Column(place) if self.columns[place].1.is_ordered() => {
                Some((node, self.columns[place].clone()))
            }
            _ => None,
        });
        let (nodes, columns): (Vec<_>, Vec<_>) = ordered.unzip();
        let Some(&first) = nodes.first() else { return Ok(()) };
        let value_type = self.type_of(first).clone();
        check(is_comparable, &value_type, "be compared")?;
        let ranks = Ranks::of(&columns.iter().map(|(_, column)| column.clone()).collect::<Vec<_>>(), ctx)?;
        if let Some(other) = operands.into_iter().find(|node| !nodes.contains(node)) {
            let value = self.as_literal(other).ok_or_else(|| {
                invalid("an ordered dictionary can be put in order only with a literal or with another ordered dictionary")
            })?;
            if value.0.logical_null_count() == 0 {
                let rank =
                    value.as_type(&value_type).map(|value| ranks.find(&value.0)).transpose()?.flatten();
                let unknown =
                    || invalid(format!("the literal {value} is not one of the ordered dictionary's values"));
                self.replace(other, Some(rank.ok_or_else(unknown)?.into()));
            }
        }
        for ((node, (index, _)), ranked) in nodes.into_iter().zip(columns).zip(ranks.arrays) {
            self.nodes[node] = Node {
                action: Action::Column(self.columns.len()),
                operands: vec![],
                data_type: DataType::Int64,
            };
            self.columns.push((index, ranked));
        }
        Ok(())
    }

    pub(super) fn arithmetic(
        &mut self,
        operation: Arithmetic,
        checked: bool,
        a: usize,
        b: usize,
    ) -> Result<usize> {
        let is_temporal = |node: usize| storage(self.type_of(node)).is_some();
        if is_temporal(a) || is_temporal(b) {
            return self.temporal_arithmetic(operation, a, b);
        }
        let operands = self.unify(a, b, Use::Arithmetic)?;
        let data_type = self.type_of(operands[0]).clone();
        let checked = checked && data_type.is_integer();
        Ok(self.push(Action::Apply(Operator::Arithmetic { operation, checked }), operands.into(), data_type))
    }

    fn temporal_arithmetic(&mut self, operation: Arithmetic, a: usize, b: usize) -> Result<usize> {
        use Arithmetic::*;
        use DataType::*;
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        match (&left, &right) {
            (Timestamp(unit, _), Duration(_)) => _ = self.coerce(b, &Duration(*unit)),
            (Duration(_), Timestamp(unit, _)) => _ = self.coerce(a, &Duration(*unit)),
            _ => _ = self.coerce(b, &left) || self.coerce(a, &right),
        }
        let [a, b] = self.in_one_unit(a, b)?;
        let result = match (self.type_of(a), operation, self.type_of(b)) {
            (Date32, Subtract, Date32) => Duration(TimeUnit::Second),
            (Date64, Subtract, Date64) => Duration(TimeUnit::Millisecond),
            (Timestamp(unit, _), Subtract, Timestamp(..)) => Duration(*unit),
            (result @ (Timestamp(..) | Duration(_)), Add | Subtract, Duration(_))
            | (Duration(_), Add, result @ Timestamp(..)) => result.clone(),
            _ => {
                return Err(unsupported(format!(
                    "there is no operation {operation:?} on {left} and {right}"
                )));
            }
        };
        // Differences in days cannot overflow, even as seconds.
        let are_days = self.type_of(a) == &Date32;
        let [a, b] = [a, b].map(|node| self.as_int64(node));
        let mut steps = self.arithmetic(operation, !are_days, a?, b?)?;
        if are_days {
            let day = self.literal(Literal::from(86_400_i64));
            steps = self.arithmetic(Multiply, false, steps, day)?;
        }
        self.cast(steps, &result, Misfit::Fail)
    }

    /// The integer that stores a date, time, timestamp or duration.
    pub(super) fn as_int64(&mut self, node: usize) -> Result<usize> {
        let stored =
            self.cast(node, &storage(self.type_of(node)).unwrap_or(DataType::Int64), Misfit::Fail)?;
        self.cast(stored, &DataType::Int64, Misfit::Fail)
    }

    fn boolean(&mut self, node: usize) -> Result<()> {
        self.coerce(node, &DataType::Boolean);
        check(|data_type| data_type == &DataType::Boolean, self.type_of(node), "be used as a condition")
    }
}

pub(super) fn check(can: impl Fn(&DataType) -> bool, data_type: &DataType, asked: &str) -> Result<()> {
    if can(data_type) { Ok(()) } else { Err(unsupported(format!("{data_type} cannot {asked}"))) }
}

pub(super) fn is_number(data_type: &DataType) -> bool {
    data_type.is_integer() || data_type.is_floating()
}

pub(super) fn is_plain(data_type: &DataType) -> bool {
    is_number(data_type) || data_type == &DataType::Boolean || storage(data_type).is_some()
}

pub(super) fn is_bytes(data_type: &DataType) -> bool {
    !matches!(data_type, DataType::Dictionary(..))
        && Order::of(data_type).is_ok_and(|order| order == Order::Bytes)
}

pub(super) fn is_comparable(data_type: &DataType) -> bool {
    is_plain(data_type) || data_type.is_numeric() || is_bytes(data_type)
}

//! Checking the types of each step of an expression, and lowering the step to the few actions that both devices
//! implement.

use arrow_schema::{DataType, TimeUnit};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::{check_same_type, check_type, in_column};
use cuarrow_memory::{ExecContext, Result};

use super::expr::{Arithmetic, CastMode, Comparison, Operator, Step};
use super::literal::{Literal, temporal_storage};
use super::order::Order;
use super::program::{Action, Input, Node, Program};
use super::promotion::{OperandUse, may_not_fit};
use super::ranks::Ranks;
use super::types::{is_comparable, is_number, is_number_bool_or_time, nulls_are_in_validity, require};
use crate::errors::{invalid, unsupported};

impl Program {
    /// Adds the nodes that calculate one step, and returns the node of its result.
    pub(super) fn lower(
        &mut self,
        step: &Step,
        operands: Vec<usize>,
        batch: &DeviceRecordBatch,
        ctx: &ExecContext,
    ) -> Result<usize> {
        if let [.., a, b] = operands[..] {
            self.check_extensions(a, b)?;
        }
        match step {
            Step::Column(name) => Ok(self.column(batch.index_of(name)?, batch)),
            Step::Literal(value) => Ok(self.literal(Literal::clone(value))),
            Step::Scalar(array) => self.scalar(array),
            Step::Cast(to, mode) => self.cast(operands[0], to, *mode).map(|node| self.with_fixed_type(node)),
            Step::Negate { checked } => self.negate(operands[0], *checked),
            Step::Truncate => self.truncate(operands[0]),
            Step::Abs => self.abs(operands[0]),
            Step::IsNan => self.is_nan(operands[0]),
            Step::IsIn(values) => self.is_in(operands[0], values),
            Step::TrueDivide => self.true_divide(operands[0], operands[1]),
            Step::Apply(operator) => self.apply(*operator, operands, ctx),
        }
    }

    /// Returns a node with the value of `node` as the type `to`. Fails if there is no such cast.
    pub(super) fn cast(&mut self, node: usize, to: &DataType, mode: CastMode) -> Result<usize> {
        check_type(to)?;
        if self.type_of(node) == &DataType::Null {
            self.coerce(node, to);
        }
        let from = self.type_of(node);
        let is_number = |data_type: &DataType| is_number(data_type) || data_type == &DataType::Boolean;
        let action = match () {
            () if from == to => return Ok(node),
            () if is_number(from) && is_number(to) => {
                Action::Cast(if may_not_fit(from, to) { mode } else { CastMode::Round })
            }
            () if from.is_decimal() && to.is_floating() => {
                let wide = self.decimal_as_float(node);
                return self.cast(wide, to, mode);
            }
            () if temporal_storage(from).as_ref() == Some(to)
                || temporal_storage(to).as_ref() == Some(from) =>
            {
                Action::Reinterpret
            }
            () => return Err(unsupported(format!("{from} cannot be cast to {to}"))),
        };
        Ok(self.push(action, vec![node], to.clone()))
    }

    /// Wraps a literal in a node that is not a literal. A literal that has been cast must no longer adapt to the type
    /// of the other operand.
    fn with_fixed_type(&mut self, node: usize) -> usize {
        let data_type = self.type_of(node).clone();
        match self.as_literal(node) {
            Some(_) if is_number_bool_or_time(&data_type) => {
                self.push(Action::Reinterpret, vec![node], data_type)
            }
            _ => node,
        }
    }

    /// Fails if the nodes are columns of two different extension types. The same stored value may mean different
    /// things in them, as it does in periods of days and periods of months.
    fn check_extensions(&self, a: usize, b: usize) -> Result<()> {
        let field = |node: usize| match self.nodes[node].action {
            Action::Input(position) => self.inputs[position].column.as_ref().map(|(_, field)| field),
            _ => None,
        };
        match (field(a), field(b)) {
            (Some(a), Some(b)) if a.extension_type_name().and(b.extension_type_name()).is_some() => {
                check_same_type(a, b).map_err(|error| in_column(b, error))
            }
            _ => Ok(()),
        }
    }

    fn true_divide(&mut self, a: usize, b: usize) -> Result<usize> {
        let [a, b] = [a, b].map(|node| self.decimal_as_float(node));
        let is_integer_or_null =
            |node: usize| self.type_of(node).is_integer() || self.type_of(node).is_null();
        let (mut operands, are_integers) = ([a, b], is_integer_or_null(a) && is_integer_or_null(b));
        if !are_integers {
            operands = self.unify(a, b, OperandUse::Arithmetic)?;
        }
        if are_integers || self.type_of(operands[0]).is_integer() {
            let [a, b] = operands.map(|node| self.cast(node, &DataType::Float64, CastMode::Round));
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
                operands = self.unify(a, b, OperandUse::Comparison)?.into();
                DataType::Boolean
            }
            (Operator::Search(_), &[a, b]) => self.check_search(a, b).map(|()| DataType::Boolean)?,
            (Operator::IsNull, &[a]) => {
                let has_nulls = |data_type: &DataType| {
                    nulls_are_in_validity(data_type)
                        && (self.as_literal(a).is_none() || Order::of(data_type).is_ok())
                };
                require(has_nulls, self.type_of(a), "be tested for nulls")?;
                DataType::Boolean
            }
            (Operator::FillNull, &[a, b]) => {
                operands = self.unify(a, b, OperandUse::Filling)?.into();
                self.type_of(operands[0]).clone()
            }
            (Operator::IfElse, &[condition, a, b]) => {
                self.boolean(condition)?;
                let [a, b] = self.unify(a, b, OperandUse::Branch)?;
                operands = vec![condition, a, b];
                self.type_of(a).clone()
            }
            _ => {
                operands.iter().try_for_each(|&operand| self.boolean(operand)).map(|()| DataType::Boolean)?
            }
        };
        Ok(self.push(Action::Apply(operator), operands, data_type))
    }

    /// In wrapping arithmetic, an integer literal must fit the other operand's type. Promoting to a wider type would
    /// change the value at which the result wraps.
    fn check_wrapping_literal(&self, literal: usize, other: usize) -> Result<()> {
        let (Some(value), None) = (self.as_literal(literal), self.as_literal(other)) else { return Ok(()) };
        let to = self.type_of(other);
        if self.type_of(literal).is_integer() && to.is_integer() && value.as_type(to).is_none() {
            return Err(invalid(format!("the literal {value} does not fit {to}, in which the result wraps")));
        }
        Ok(())
    }

    /// If an operand is an ordered dictionary, replaces both operands by their ranks in the dictionary's order.
    fn rank_if_ordered(&mut self, operands: [usize; 2], ctx: &ExecContext) -> Result<()> {
        let ordered = operands.into_iter().filter_map(|node| match self.nodes[node].action {
            Action::Input(position) if self.inputs[position].array.is_ordered() => {
                Some((node, self.inputs[position].clone()))
            }
            _ => None,
        });
        let (nodes, inputs): (Vec<_>, Vec<_>) = ordered.unzip();
        let Some(&first) = nodes.first() else { return Ok(()) };
        let value_type = self.type_of(first).clone();
        require(is_comparable, &value_type, "be compared")?;
        let ranks = Ranks::of(&inputs.iter().map(|input| input.array.clone()).collect::<Vec<_>>(), ctx)?;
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
        for ((node, input), array) in nodes.into_iter().zip(inputs).zip(ranks.arrays) {
            self.nodes[node] = Node {
                action: Action::Input(self.inputs.len()),
                operands: vec![],
                data_type: DataType::Int64,
            };
            self.inputs.push(Input { array, ..input });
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
        let is_temporal = |node: usize| temporal_storage(self.type_of(node)).is_some();
        if is_temporal(a) || is_temporal(b) {
            return self.temporal_arithmetic(operation, a, b);
        }
        if self.type_of(a).is_decimal() || self.type_of(b).is_decimal() {
            return self.decimal_arithmetic(operation, a, b);
        }
        let operands = self.unify(a, b, OperandUse::Arithmetic)?;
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
        let [a, b] = self.with_common_unit(a, b)?;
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
        // A difference of two `Date32`s cannot overflow, even after it is converted to seconds.
        let are_days = self.type_of(a) == &Date32;
        let [a, b] = [a, b].map(|node| self.as_int64(node));
        let mut steps = self.arithmetic(operation, !are_days, a?, b?)?;
        if are_days {
            let day = self.literal(Literal::from(86_400_i64));
            steps = self.arithmetic(Multiply, false, steps, day)?;
        }
        self.cast(steps, &result, CastMode::Fail)
    }

    /// The integer that stores a date, time, timestamp or duration.
    pub(super) fn as_int64(&mut self, node: usize) -> Result<usize> {
        let stored = self.cast(
            node,
            &temporal_storage(self.type_of(node)).unwrap_or(DataType::Int64),
            CastMode::Fail,
        )?;
        self.cast(stored, &DataType::Int64, CastMode::Fail)
    }

    fn boolean(&mut self, node: usize) -> Result<()> {
        self.coerce(node, &DataType::Boolean);
        require(|data_type| data_type == &DataType::Boolean, self.type_of(node), "be used as a condition")
    }
}

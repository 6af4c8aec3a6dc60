//! Type promotion: converting two operands of different types so that an operator can take them.

use std::mem::discriminant;

use arrow_schema::{DataType, TimeUnit};
use cuarrow_memory::Result;

use super::expr::{Arithmetic, CastMode};
use super::literal::{Family, Literal, family, has_zone, temporal_storage};
use super::program::{Action, Program};
use super::types::{can_be_output, is_bytes, is_comparable, is_number, require};
use crate::errors::{invalid, unsupported};

/// What two operands are used for, which decides how they are promoted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OperandUse {
    Arithmetic,
    Comparison,
    /// The branches of `if_else`.
    Branch,
    /// The operands of `fill_null`.
    Filling,
}

impl Program {
    /// Converts the operands to one type or, for a comparison, to two types that can be compared exactly.
    pub(super) fn unify(&mut self, a: usize, b: usize, usage: OperandUse) -> Result<[usize; 2]> {
        self.adapt_literal(a, b, usage);
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        let (is_allowed, action): (fn(&DataType) -> bool, _) = match usage {
            OperandUse::Arithmetic => (is_number, "be used in arithmetic"),
            OperandUse::Comparison => (is_comparable, "be compared"),
            OperandUse::Branch => (can_be_output, "be a branch of if_else"),
            OperandUse::Filling => (can_be_output, "be filled in"),
        };
        require(is_allowed, &left, action)?;
        require(is_allowed, &right, action)?;
        let are_same_family = family(&left).map(|family| discriminant(&family))
            == family(&right).map(|family| discriminant(&family));
        match () {
            () if left == right || is_bytes(&left) && is_bytes(&right) => Ok([a, b]),
            () if is_number(&left) && is_number(&right) && usage == OperandUse::Comparison => {
                self.comparable_numbers(a, b)
            }
            () if is_number(&left) && is_number(&right) => self.promoted(a, b, usage),
            () if left.is_numeric() && right.is_numeric() && usage == OperandUse::Comparison => {
                self.with_common_scale(a, b)
            }
            () if left.is_numeric() && right.is_numeric() => self.common_decimals(a, b),
            () if are_same_family && temporal_storage(&left).is_some() && usage == OperandUse::Comparison => {
                self.comparable_times(a, b)
            }
            () if are_same_family && temporal_storage(&left).is_some() => {
                let [a, b] = self.with_common_unit(a, b)?;
                Ok([a, self.convert_time(b, &self.type_of(a).clone())?])
            }
            () => Err(invalid(match (self.as_literal(a), self.as_literal(b)) {
                (_, Some(value)) => format!("the literal {value} does not fit {left}"),
                (Some(value), _) => format!("the literal {value} does not fit {right}"),
                _ => format!("the operands are {left} and {right}: cast one of them"),
            })),
        }
    }

    /// If one operand is a literal that fits the other operand's type, gives it that type.
    fn adapt_literal(&mut self, a: usize, b: usize, usage: OperandUse) {
        // If both are literals, their types alone decide which one adapts, so that the result's type does not depend
        // on their values.
        let rank = |node: usize| {
            let data_type = self.type_of(node);
            let is_column = self.as_literal(node).is_none();
            (
                is_column,
                data_type.is_decimal(),
                data_type.is_floating(),
                data_type.primitive_width(),
                !data_type.is_null(),
            )
        };
        let (literal, to) = if rank(a) >= rank(b) { (b, self.type_of(a)) } else { (a, self.type_of(b)) };
        let adapted = self.as_literal(literal).and_then(|value| match self.type_of(literal).is_floating() {
            true if to.is_integer() && usage != OperandUse::Filling => None,
            _ => value.as_type_or_rounded(to),
        });
        self.replace(literal, adapted);
    }

    /// Promotes two numbers as pyarrow does. If one is a literal that could not take the other's type, a floating
    /// result is `Float64`.
    fn promoted(&mut self, a: usize, b: usize, usage: OperandUse) -> Result<[usize; 2]> {
        let (left, right) = (self.type_of(a), self.type_of(b));
        let has_literal = self.as_literal(a).or(self.as_literal(b)).is_some();
        let to = match (left.is_floating() || right.is_floating(), common_integer(left, right)) {
            (false, common) => common.unwrap_or(DataType::Int64),
            _ if has_literal || [left, right].contains(&&DataType::Float64) => DataType::Float64,
            _ => DataType::Float32,
        };
        // An integer may round to Float64, since the result of floating arithmetic is rounded anyway. It may not
        // round to Float32, which would lose far more.
        let mode = if usage == OperandUse::Arithmetic && to == DataType::Float64 {
            CastMode::Round
        } else {
            CastMode::Fail
        };
        let [a, b] = [a, b].map(|node| match self.as_literal(node).cloned() {
            None => self.cast(node, &to, mode),
            Some(_) if self.coerce(node, &to) => Ok(node),
            Some(value) => Err(invalid(format!("the literal {value} does not fit {to} exactly"))),
        });
        Ok([a?, b?])
    }

    /// Converts two numbers to one type that holds both exactly. If there is no such type, each becomes the widest
    /// type of its kind: `Int64`, `UInt64` or `Float64`.
    fn comparable_numbers(&mut self, a: usize, b: usize) -> Result<[usize; 2]> {
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        let has_float = left.is_floating() || right.is_floating();
        let widest = |data_type: &DataType| match common_integer(&left, &right) {
            Some(common) => common,
            None if data_type.is_floating() || has_float && !may_not_fit(data_type, &DataType::Float64) => {
                DataType::Float64
            }
            None if data_type.is_signed_integer() => DataType::Int64,
            None => DataType::UInt64,
        };
        Ok([self.cast(a, &widest(&left), CastMode::Round)?, self.cast(b, &widest(&right), CastMode::Round)?])
    }

    /// Converts two decimals or integers to `Decimal256` with the same scale, so that they can be compared.
    fn with_common_scale(&mut self, a: usize, b: usize) -> Result<[usize; 2]> {
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        let refusal = || unsupported(format!("{left} and {right} cannot be compared exactly"));
        // Gives a node's number of digits before the point, and its scale.
        let mut digits = |node: usize| {
            if self.type_of(node).is_floating() {
                self.replace(node, self.as_literal(node).and_then(Literal::as_exact_decimal));
            }
            match *self.type_of(node) {
                DataType::Decimal32(precision, scale)
                | DataType::Decimal64(precision, scale)
                | DataType::Decimal128(precision, scale)
                | DataType::Decimal256(precision, scale) => {
                    Ok((i32::from(precision) - i32::from(scale), scale))
                }
                ref integer if integer.is_integer() => Ok((20, 0)),
                _ => Err(refusal()),
            }
        };
        let (of_a, of_b) = (digits(a)?, digits(b)?);
        let scale = of_a.1.max(of_b.1);
        if of_a.0.max(of_b.0) + i32::from(scale) > 76 {
            return Err(refusal());
        }
        Ok([(a, of_a.1), (b, of_b.1)].map(|(node, node_scale)| {
            self.push(
                Action::Rescale(scale.abs_diff(node_scale).into()),
                vec![node],
                DataType::Decimal256(76, scale),
            )
        }))
    }

    /// Converts two times of the same family to counts of the finer unit, in a type that no value overflows.
    fn comparable_times(&mut self, a: usize, b: usize) -> Result<[usize; 2]> {
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        check_zones(&left, &right)?;
        let finer = unit_of(&left).max(unit_of(&right));
        let [a, b] = [(a, &left), (b, &right)].map(|(node, data_type)| {
            let unit = unit_of(data_type).unwrap_or(TimeUnit::Second);
            // Only a date has to be multiplied for this, and it cannot overflow.
            let steps =
                self.convert_time(node, &with_unit(data_type, unit)).and_then(|node| self.as_int64(node))?;
            let power = 3 * (finer.unwrap_or(unit) as u32 - unit as u32);
            Result::Ok(match unit_of(&left) == unit_of(&right) {
                true => steps,
                false => self.push(Action::Rescale(power), vec![steps], DataType::Decimal256(76, 0)),
            })
        });
        Ok([a?, b?])
    }

    /// Converts two dates, times, timestamps or durations to the finer of their units. A date becomes a timestamp,
    /// unless both have the same type.
    pub(super) fn with_common_unit(&mut self, a: usize, b: usize) -> Result<[usize; 2]> {
        let (left, right) = (self.type_of(a).clone(), self.type_of(b).clone());
        check_zones(&left, &right)?;
        let Some(unit) = unit_of(&left).zip(unit_of(&right)).filter(|_| left != right).map(|(a, b)| a.max(b))
        else {
            return Ok([a, b]);
        };
        Ok([self.convert_time(a, &with_unit(&left, unit))?, self.convert_time(b, &with_unit(&right, unit))?])
    }

    /// Converts a time to another type of the same family, whose unit is the same or finer.
    fn convert_time(&mut self, node: usize, to: &DataType) -> Result<usize> {
        let step = |data_type: &DataType| match family(data_type) {
            Some(Family::Instant(step) | Family::TimeOfDay(step) | Family::Duration(step)) => step as i64,
            _ => 1,
        };
        if self.type_of(node) == to || self.coerce(node, to) {
            return Ok(node);
        }
        let factor = step(self.type_of(node)) / step(to);
        let (steps, factor) = (self.as_int64(node)?, self.literal(factor.into()));
        let steps = self.arithmetic(Arithmetic::Multiply, true, steps, factor)?;
        let stored = self.cast(steps, &temporal_storage(to).unwrap_or(DataType::Int64), CastMode::Fail)?;
        self.cast(stored, to, CastMode::Fail)
    }
}

fn check_zones(left: &DataType, right: &DataType) -> Result<()> {
    let is_instant = |data_type| matches!(family(data_type), Some(Family::Instant(_)));
    if is_instant(left) && is_instant(right) && has_zone(left) != has_zone(right) {
        return Err(invalid(format!(
            "a timestamp with a time zone cannot be mixed with one without: {left} and {right}"
        )));
    }
    Ok(())
}

fn unit_of(data_type: &DataType) -> Option<TimeUnit> {
    use DataType::*;
    match data_type {
        Date32 => Some(TimeUnit::Second),
        Date64 => Some(TimeUnit::Millisecond),
        Timestamp(unit, _) | Duration(unit) | Time32(unit) | Time64(unit) => Some(*unit),
        _ => None,
    }
}

fn with_unit(data_type: &DataType, unit: TimeUnit) -> DataType {
    use DataType::*;
    match data_type {
        Timestamp(_, zone) => Timestamp(unit, zone.clone()),
        Duration(_) => Duration(unit),
        Time32(_) | Time64(_) if unit <= TimeUnit::Millisecond => Time32(unit),
        Time32(_) | Time64(_) => Time64(unit),
        _ => Timestamp(unit, None),
    }
}

/// The narrowest integer that holds every value of two integer types.
fn common_integer(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    let holds = |wide: &DataType, data_type: &DataType| {
        data_type == wide || data_type.is_integer() && !may_not_fit(data_type, wide)
    };
    [Int8, UInt8, Int16, UInt16, Int32, UInt32, Int64, UInt64]
        .into_iter()
        .filter(|wide| wide.is_signed_integer() == (a.is_signed_integer() || b.is_signed_integer()))
        .find(|wide| holds(wide, a) && holds(wide, b))
}

/// Whether some value of the number or boolean type `from` does not fit the type `to`.
pub(super) fn may_not_fit(from: &DataType, to: &DataType) -> bool {
    match (from.primitive_width(), to.primitive_width()) {
        (None, _) | (_, None) => false,
        _ if to.is_integer() && from.is_floating()
            || to.is_unsigned_integer() && from.is_signed_integer() =>
        {
            true
        }
        // A float holds every integer of half its width exactly, so any wider type is enough.
        (Some(from), Some(to)) => from >= to,
    }
}

//! Checking and lowering the functions of one value, such as `abs` and `is_in`, and the text searches.

use arrow_schema::DataType;
use cuarrow_memory::Result;

use super::expr::{Arithmetic, CastMode, Comparison, Operator};
use super::literal::Literal;
use super::program::{Action, Program};
use super::set::Set;
use super::types::{is_bytes, is_comparable, is_number, require};

impl Program {
    pub(super) fn truncate(&mut self, node: usize) -> Result<usize> {
        let data_type = self.type_of(node).clone();
        require(is_number, &data_type, "be truncated")?;
        Ok(if data_type.is_floating() { self.push(Action::Truncate, vec![node], data_type) } else { node })
    }

    pub(super) fn negate(&mut self, node: usize, checked: bool) -> Result<usize> {
        let data_type = self.type_of(node).clone();
        if data_type.is_floating() {
            return Ok(self.push(Action::Negate, vec![node], data_type));
        }
        require(
            |data_type| has_sign(data_type) || data_type.is_integer() && !checked,
            &data_type,
            "be negated",
        )?;
        let zero = self.zero(&data_type)?;
        if data_type.is_decimal() {
            let subtract = Operator::Arithmetic { operation: Arithmetic::Subtract, checked: false };
            return Ok(self.push(Action::Apply(subtract), vec![zero, node], data_type));
        }
        self.arithmetic(Arithmetic::Subtract, checked, zero, node)
    }

    pub(super) fn abs(&mut self, node: usize) -> Result<usize> {
        let data_type = self.type_of(node).clone();
        if data_type.is_floating() {
            return Ok(self.push(Action::Abs, vec![node], data_type));
        } else if data_type.is_unsigned_integer() {
            return Ok(node);
        }
        require(has_sign, &data_type, "have an absolute value")?;
        let (zero, negated) = (self.zero(&data_type)?, self.negate(node, true)?);
        let is_negative = self.push(
            Action::Apply(Operator::Compare(Comparison::Less)),
            vec![node, zero],
            DataType::Boolean,
        );
        Ok(self.push(Action::Apply(Operator::IfElse), vec![is_negative, negated, node], data_type))
    }

    pub(super) fn is_nan(&mut self, node: usize) -> Result<usize> {
        require(DataType::is_numeric, self.type_of(node), "be tested for NaN")?;
        Ok(self.push(
            Action::Apply(Operator::Compare(Comparison::NotEqual)),
            vec![node, node],
            DataType::Boolean,
        ))
    }

    pub(super) fn is_in(&mut self, node: usize, values: &[Literal]) -> Result<usize> {
        require(is_comparable, self.type_of(node), "be looked up")?;
        Ok(self.push(Action::IsIn(Set::of(values, self.type_of(node))?), vec![node], DataType::Boolean))
    }

    /// Fails unless both operands of a search are text or binary. A null literal becomes binary.
    pub(super) fn check_search(&mut self, text: usize, part: usize) -> Result<()> {
        for node in [text, part] {
            if self.type_of(node).is_null() {
                self.coerce(node, &DataType::Binary);
            }
            require(is_bytes, self.type_of(node), "be used in a search of text")?;
        }
        Ok(())
    }

    fn zero(&mut self, data_type: &DataType) -> Result<usize> {
        let zero = self.literal(Literal::from(0_i64));
        self.coerce(zero, data_type);
        self.cast(zero, data_type, CastMode::Fail)
    }
}

fn has_sign(data_type: &DataType) -> bool {
    data_type.is_signed_integer() || data_type.is_decimal() || matches!(data_type, DataType::Duration(_))
}

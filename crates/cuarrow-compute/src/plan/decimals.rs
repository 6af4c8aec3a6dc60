//! Arithmetic on decimals. The result's precision and scale grow as in pyarrow, up to the limit of 128 or 256 bits.

use arrow_array::{Decimal128Array, Decimal256Array, Scalar};
use arrow_buffer::i256;
use arrow_schema::DataType;
use cuarrow_memory::Result;

use super::expr::{Arithmetic, CastMode, Operator};
use super::literal::Literal;
use super::program::{Action, Program};
use crate::errors::unsupported;

/// The precision and scale of a decimal, in integers wide enough to calculate with.
#[derive(Clone, Copy)]
struct DecimalSize {
    precision: i32,
    scale: i32,
}

impl DecimalSize {
    /// An integer type counts as a decimal with enough digits for all of its values.
    fn of(data_type: &DataType) -> Result<Self> {
        use DataType::*;
        let (precision, scale) = match *data_type {
            Decimal32(digits, scale)
            | Decimal64(digits, scale)
            | Decimal128(digits, scale)
            | Decimal256(digits, scale) => (digits, scale),
            Int8 | UInt8 => (3, 0),
            Int16 | UInt16 => (5, 0),
            Int32 | UInt32 => (10, 0),
            Int64 => (19, 0),
            UInt64 => (20, 0),
            _ => return Err(unsupported(format!("{data_type} cannot be used in arithmetic"))),
        };
        Ok(Self { precision: precision.into(), scale: scale.into() })
    }

    /// The smallest size that holds the values of both sizes.
    fn common(self, other: Self) -> Self {
        let scale = self.scale.max(other.scale);
        Self { precision: (self.precision - self.scale).max(other.precision - other.scale) + scale, scale }
    }

    /// The decimal type of this size, with its precision capped at `max_precision`, which is 38 or 76.
    fn data_type(self, max_precision: i32) -> Result<DataType> {
        let scale = i8::try_from(self.scale).ok().filter(|_| self.scale.abs() <= max_precision);
        let scale = scale.ok_or_else(|| {
            unsupported(format!(
                "the result would have a scale of {}, and {max_precision} is the most",
                self.scale
            ))
        })?;
        let precision = self.precision.min(max_precision) as u8;
        Ok(if max_precision == 38 {
            DataType::Decimal128(precision, scale)
        } else {
            DataType::Decimal256(precision, scale)
        })
    }
}

impl Program {
    /// Arithmetic in which at least one operand is a decimal. If the other is a float, the result is a `Float64`.
    pub(super) fn decimal_arithmetic(&mut self, operation: Arithmetic, a: usize, b: usize) -> Result<usize> {
        for (null, other) in [(a, b), (b, a)] {
            if self.type_of(null).is_null() {
                self.coerce(null, &self.type_of(other).clone());
            }
        }
        if let Some([a, b]) = self.as_floats(a, b)? {
            return self.arithmetic(operation, false, a, b);
        }
        let (of_a, of_b, max_precision) =
            (DecimalSize::of(self.type_of(a))?, DecimalSize::of(self.type_of(b))?, self.max_digits(a, b));
        let (digits, scales) = match operation {
            Arithmetic::Add | Arithmetic::Subtract => {
                let common = of_a.common(of_b);
                (DecimalSize { precision: common.precision + 1, ..common }, [common.scale; 2])
            }
            Arithmetic::Multiply => {
                let digits = DecimalSize {
                    precision: of_a.precision + of_b.precision + 1,
                    scale: of_a.scale + of_b.scale,
                };
                (digits, [of_a.scale, of_b.scale])
            }
            _ => return Err(unsupported("decimals cannot be divided exactly: cast them to Float64")),
        };
        let to = digits.data_type(max_precision)?;
        let operands = vec![self.with_scale(a, scales[0], &to)?, self.with_scale(b, scales[1], &to)?];
        Ok(self.push(
            Action::Apply(Operator::Arithmetic { operation, checked: digits.precision > max_precision }),
            operands,
            to,
        ))
    }

    /// Converts two numbers, of which at least one is a decimal, to one type.
    pub(super) fn common_decimals(&mut self, a: usize, b: usize) -> Result<[usize; 2]> {
        if let Some(floats) = self.as_floats(a, b)? {
            return Ok(floats);
        }
        let common = DecimalSize::of(self.type_of(a))?.common(DecimalSize::of(self.type_of(b))?);
        let to = common.data_type(self.max_digits(a, b))?;
        Ok([self.with_scale(a, common.scale, &to)?, self.with_scale(b, common.scale, &to)?])
    }

    /// Converts a decimal to `Float64`. A node of any other type is returned as it is.
    pub(super) fn decimal_as_float(&mut self, node: usize) -> usize {
        let Some(size) = DecimalSize::of(self.type_of(node)).ok().filter(|_| self.type_of(node).is_decimal())
        else {
            return node;
        };
        let digits = self.push(Action::Cast(CastMode::Round), vec![node], DataType::Float64);
        let power = self.literal(Literal::from(10_f64.powi(size.scale.abs())));
        let operation = if size.scale < 0 { Arithmetic::Multiply } else { Arithmetic::Divide };
        self.push(
            Action::Apply(Operator::Arithmetic { operation, checked: false }),
            vec![digits, power],
            DataType::Float64,
        )
    }

    /// Converts both nodes to `Float64`, if either is a float.
    fn as_floats(&mut self, a: usize, b: usize) -> Result<Option<[usize; 2]>> {
        if !self.type_of(a).is_floating() && !self.type_of(b).is_floating() {
            return Ok(None);
        }
        let [a, b] = [a, b].map(|node| self.cast(node, &DataType::Float64, CastMode::Round));
        Ok(Some([a?, b?]))
    }

    fn max_digits(&self, a: usize, b: usize) -> i32 {
        if [a, b].iter().any(|&node| matches!(self.type_of(node), DataType::Decimal256(..))) {
            76
        } else {
            38
        }
    }

    /// Converts a node to the type `to`, with its digits multiplied up to `scale`, which is no smaller than its own
    /// scale.
    fn with_scale(&mut self, node: usize, scale: i32, to: &DataType) -> Result<usize> {
        let (size, max_precision) =
            (DecimalSize::of(self.type_of(node))?, if let DataType::Decimal256(..) = to { 76 } else { 38 });
        let power = scale - size.scale;
        if size.precision + power <= max_precision {
            return Ok(self.push(Action::Rescale(power as u32), vec![node], to.clone()));
        } else if power > max_precision {
            return Err(unsupported(format!("{} cannot be held at a scale of {scale}", self.type_of(node))));
        }
        let (digits, factor) = (
            self.push(Action::Rescale(0), vec![node], to.clone()),
            i256::from(10).wrapping_pow(power as u32),
        );
        let factor = self.literal(match max_precision {
            76 => Scalar::new(Decimal256Array::from(vec![factor])).into(),
            _ => Scalar::new(Decimal128Array::from(vec![factor.as_i128()])).into(),
        });
        let multiply = Operator::Arithmetic { operation: Arithmetic::Multiply, checked: true };
        Ok(self.push(Action::Apply(multiply), vec![digits, factor], to.clone()))
    }
}

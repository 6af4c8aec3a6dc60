//! The values that `is_in` looks for.

use std::borrow::Cow;
use std::mem::discriminant;

use arrow_schema::DataType;
use cuarrow_memory::Result;

use super::literal::{Family, Literal, family, has_zone};
use super::types::is_bytes;
use crate::cpu::value::{Reader, Value};
use crate::errors::invalid;

/// A value in a canonical form, so that equal values have equal bytes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Member<'a> {
    /// A number of up to eight bytes. An integer keeps its sign, and a float becomes an `f64`.
    Word(u64),
    Bytes(Cow<'a, [u8]>),
}

pub(crate) struct Set {
    /// The members are sorted, and are all words or all bytes.
    pub(crate) members: Vec<Member<'static>>,
    /// Whether one of the values is null.
    pub(crate) has_null: bool,
    /// The width in bytes of the type that is looked up, if it has a fixed width.
    width: usize,
}

impl Set {
    /// The set of those `values` that the type `to` can hold. A value of another family, such as text for a numeric
    /// type, is an error.
    pub(super) fn of(values: &[Literal], to: &DataType) -> Result<Self> {
        let mut set = Self { members: Vec::new(), has_null: false, width: to.primitive_width().unwrap_or(1) };
        let kind = |data_type| family(data_type).as_ref().map(discriminant::<Family>);
        for value in values {
            let from = value.0.data_type();
            let fitted = if is_bytes(from) && is_bytes(to) {
                Some(value.clone())
            } else {
                value.as_type_or_rounded(to)
            };
            match fitted {
                Some(fitted) => match set.member(Reader::of(&fitted.0).get(0)) {
                    Some(Member::Word(word)) => set.members.push(Member::Word(word)),
                    Some(Member::Bytes(bytes)) => set.members.push(Member::Bytes(bytes.into_owned().into())),
                    None => set.has_null = true,
                },
                None if kind(from).is_some() && kind(from) == kind(to) && has_zone(from) == has_zone(to) => {}
                None => return Err(invalid(format!("the literal {value} cannot be compared with {to}"))),
            }
        }
        set.members.sort_unstable();
        set.members.dedup();
        Ok(set)
    }

    pub(crate) fn contains(&self, value: Value) -> bool {
        self.member(value)
            .map_or(self.has_null, |member| self.members.binary_search_by(|own| own.cmp(&member)).is_ok())
    }

    fn member<'a>(&self, value: Value<'a>) -> Option<Member<'a>> {
        Some(match value {
            Value::Null => return None,
            Value::Integer(integer) => Member::Word(integer as u64),
            Value::Float(float) if float.is_nan() => Member::Word(u64::MAX),
            // Adding zero makes 0.0 of -0.0.
            Value::Float(float) => Member::Word((float + 0.0).to_bits()),
            Value::Decimal(decimal) if self.width <= 8 => Member::Word(decimal.as_i128() as u64),
            Value::Decimal(decimal) => Member::Bytes(decimal.to_le_bytes()[..self.width].to_vec().into()),
            Value::Bytes(bytes) => Member::Bytes(bytes.into()),
        })
    }
}

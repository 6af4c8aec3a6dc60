//! Using the minimum and maximum of each part of a table to find the parts in which no row can pass a filter.

use std::cmp::Ordering;

use arrow_array::ArrayRef;

use super::expr::{Comparison, Expr, Operator, Step};
use super::literal::Literal;
use crate::cpu::value::{Reader, Value};

/// The statistics of one column, for [`may_match`]. Each field has an entry for each part of the table, such as each
/// row group of a Parquet file.
///
/// The statistics are trusted: bounds that are too tight make `may_match` rule out parts that have matching rows.
#[derive(Debug)]
pub struct Bounds {
    /// For each part, a value that no row is below, apart from NaN. A null means that the bound is unknown.
    pub min: ArrayRef,
    /// For each part, a value that no row is above, apart from NaN, or a null. It has the same type as `min`.
    pub max: ArrayRef,
    /// Whether the part may have a null.
    pub may_be_null: Vec<bool>,
    /// Whether the part may have a row that is not null.
    pub may_be_valid: Vec<bool>,
}

impl Bounds {
    /// Whether these are usable statistics of a table with this many parts.
    fn describes(&self, parts: usize) -> bool {
        let lens = [self.min.len(), self.max.len(), self.may_be_null.len(), self.may_be_valid.len()];
        lens == [parts; 4] && self.min.data_type() == self.max.data_type()
    }
}

/// For each part, whether some row may be true, and whether some row may be false.
type Outcomes = Vec<(bool, bool)>;

/// What is known about the value of a subexpression.
enum Operand<'a> {
    Column(Bounds),
    Literal(&'a Literal),
    Condition(Outcomes),
    Unknown,
}

/// The names of the columns that an expression reads, in order. A name appears once for each use.
pub fn referenced_columns(expr: &Expr) -> impl Iterator<Item = &str> {
    expr.steps.iter().filter_map(|step| if let Step::Column(name) = step { Some(&**name) } else { None })
}

/// For each of a table's `parts`, whether `filter` may be true in some row. A part that gets `false` need not be
/// read.
///
/// `bounds` gives the statistics of the column with a name, or `None` if there are none. Statistics are ignored
/// unless each field has `parts` entries, and `min` and `max` have one type. Give none for an ordered dictionary,
/// which a filter compares by its own order.
///
/// Only these are understood: comparisons of a column with a literal, `is_in`, `is_null`, boolean columns, and their
/// combinations by `and`, `or` and `!`. Anything else may be true in every part. This runs on the CPU, and does not
/// check the filter's types.
pub fn may_match(filter: &Expr, parts: usize, bounds: &dyn Fn(&str) -> Option<Bounds>) -> Vec<bool> {
    use Operand::*;
    let outcomes = |operand: Operand<'_>| match operand {
        Condition(outcomes) => Some(outcomes),
        Column(flags) => compare(&flags, Comparison::Equal, &true.into()),
        Literal(_) | Unknown => None,
    };
    let or_any = |operand| outcomes(operand).unwrap_or_else(|| vec![(true, true); parts]);
    let mut stack = Vec::new();
    for step in &filter.steps {
        let mut operands = stack.split_off(stack.len() - step.arity()).into_iter();
        let known = match (step, operands.next(), operands.next()) {
            (Step::Column(name), ..) => bounds(name).filter(|bounds| bounds.describes(parts)).map(Column),
            (Step::Literal(value), ..) => Some(Literal(value)),
            (&Step::Apply(Operator::Compare(how)), Some(Column(column)), Some(Literal(value))) => {
                compare(&column, how, value).map(Condition)
            }
            (&Step::Apply(Operator::Compare(how)), Some(Literal(value)), Some(Column(column))) => {
                compare(&column, mirrored(how), value).map(Condition)
            }
            (Step::IsIn(values), Some(Column(column)), _) => is_in(&column, values).map(Condition),
            (Step::Apply(Operator::IsNull), Some(Column(column)), _) => {
                Some(Condition(column.may_be_null.into_iter().zip(column.may_be_valid).collect()))
            }
            (Step::Apply(Operator::Not), Some(operand), _) => {
                Some(Condition(or_any(operand).into_iter().map(|(yes, no)| (no, yes)).collect()))
            }
            (&Step::Apply(operator @ (Operator::And | Operator::Or)), Some(a), Some(b)) => {
                let join = |(a, b): ((bool, bool), (bool, bool))| match operator {
                    Operator::And => (a.0 && b.0, a.1 || b.1),
                    _ => (a.0 || b.0, a.1 && b.1),
                };
                Some(Condition(or_any(a).into_iter().zip(or_any(b)).map(join).collect()))
            }
            _ => None,
        };
        stack.push(known.unwrap_or(Unknown));
    }
    or_any(stack.pop().unwrap_or(Unknown)).into_iter().map(|(may_be_true, _)| may_be_true).collect()
}

/// The comparison that gives the same answer when its operands change places.
fn mirrored(how: Comparison) -> Comparison {
    match how {
        Comparison::Less => Comparison::Greater,
        Comparison::LessOrEqual => Comparison::GreaterOrEqual,
        Comparison::Greater => Comparison::Less,
        Comparison::GreaterOrEqual => Comparison::LessOrEqual,
        Comparison::Equal | Comparison::NotEqual => how,
    }
}

/// The outcomes of comparing a column with a literal. They are unknown, and so `None`, if the literal is null or NaN,
/// or if the column's type cannot hold it exactly.
fn compare(column: &Bounds, how: Comparison, literal: &Literal) -> Option<Outcomes> {
    let (data_type, is_float) = (column.min.data_type(), column.min.data_type().is_floating());
    // An integer or a decimal column may be rounded when it is compared with a float literal, so its bounds prove
    // nothing.
    let literal = literal.as_type(data_type).filter(|_| is_float || !literal.0.data_type().is_floating())?;
    let (min, max, literal) = (Reader::of(&column.min), Reader::of(&column.max), Reader::of(&literal.0));
    let value = literal.get(0);
    if matches!(value, Value::Null) || value.compare(value).is_none() {
        return None;
    }
    let outcome = |(part, &may_be_valid): (usize, &bool)| {
        let least = min.get(part).compare(value).unwrap_or(Ordering::Less);
        let greatest = max.get(part).compare(value).unwrap_or(Ordering::Greater);
        let orderings = [Ordering::Less, Ordering::Equal, Ordering::Greater].into_iter();
        let orderings = orderings.filter(|ordering| (least..=greatest).contains(ordering)).map(Some);
        // The bounds do not cover NaN, so a float column may also have a value with no ordering.
        let mut answers = orderings.chain(is_float.then_some(None)).map(|ordering| how.holds(ordering));
        (may_be_valid && answers.clone().any(|holds| holds), may_be_valid && answers.any(|holds| !holds))
    };
    Some(column.may_be_valid.iter().enumerate().map(outcome).collect())
}

fn is_in(column: &Bounds, values: &[Literal]) -> Option<Outcomes> {
    /// Testing more values than this would take longer than reading most parts.
    const MAX_VALUES: usize = 1024;
    let mut any = vec![(false, true); column.may_be_valid.len()];
    for value in (values.len() <= MAX_VALUES).then_some(values)? {
        any.iter_mut().zip(compare(column, Comparison::Equal, value)?).for_each(|(any, one)| any.0 |= one.0);
    }
    Some(any)
}

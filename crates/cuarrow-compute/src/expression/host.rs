//! Running a program on the host device, a few rows at a time.

use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_buffer::i256;
use cuarrow_memory::Result;

use super::expr::{Misfit, Operator};
use super::program::{Action, Failure, Node, Program};
use super::value::{Outcome, Reader, Value, calculate_float, calculate_integer, round_to, wrap_to};
use crate::host::collect;

/// A node is calculated for this many rows before the next node is. That is faster than going row by row.
const BLOCK: usize = 64;

/// `columns` are the program's, and each has `rows` rows.
pub(super) fn run(program: &Program, columns: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
    let readers = program.nodes.iter().map(|node| match &node.action {
        Action::Column(place) => Some(Reader::of(&columns[*place])),
        Action::Literal(value) => Some(Reader::of(&value.0)),
        _ => None,
    });
    let readers: Vec<_> = readers.collect();
    let mut outcomes = vec![[Ok(Value::Null); BLOCK]; program.nodes.len()];
    let calculate_row = |row: usize| {
        if row.is_multiple_of(BLOCK) {
            calculate_block(&program.nodes, &readers, row..rows.min(row + BLOCK), &mut outcomes);
        }
        outcomes[outcomes.len() - 1][row % BLOCK].map_err(|failure| program.explain(failure, row))
    };
    collect(program.result(), (0..rows).map(calculate_row))
}

/// Fills `outcomes` with those of each node in one block of rows. Columns and literals have a reader.
fn calculate_block<'a>(
    nodes: &[Node],
    readers: &'a [Option<Reader<'a>>],
    rows: Range<usize>,
    outcomes: &mut [[Outcome<'a>; BLOCK]],
) {
    for (index, (node, reader)) in nodes.iter().zip(readers).enumerate() {
        let (before, own) = outcomes.split_at_mut(index);
        let own = own[0].iter_mut().zip(rows.clone());
        match (&node.action, reader) {
            // A literal's outcomes are still there from the first block.
            (Action::Literal(_), _) if rows.start > 0 => {}
            (Action::Literal(_), Some(reader)) => own.for_each(|(outcome, _)| *outcome = Ok(reader.get(0))),
            (_, Some(reader)) => own.for_each(|(outcome, row)| *outcome = Ok(reader.get(row))),
            (_, None) => own.for_each(|(outcome, row)| {
                let operand = |at: usize| {
                    node.operands.get(at).map_or(Ok(Value::Null), |&operand| before[operand][row % BLOCK])
                };
                *outcome = calculate(node, index, operand);
            }),
        }
    }
}

/// The outcome in one row of the node at `index`, from those of its operands.
#[inline(always)]
fn calculate<'a>(node: &Node, index: usize, operand: impl Fn(usize) -> Outcome<'a>) -> Outcome<'a> {
    let failure = |is_zero_divisor| Failure { node: index, is_zero_divisor };
    let a = operand(0)?;
    let operator = match (&node.action, a) {
        (Action::Apply(Operator::IfElse), _) => return operand(if a.flag() == Some(true) { 1 } else { 2 }),
        (Action::Apply(Operator::FillNull), Value::Null) => return operand(1),
        (Action::Apply(Operator::FillNull), _) => return Ok(a),
        (Action::Apply(operator), _) => *operator,
        (Action::Cast(misfit), _) => {
            return match (a.cast(&node.data_type), misfit) {
                ((_, false), Misfit::Fail) => Err(failure(false)),
                ((_, false), Misfit::Null) => Ok(Value::Null),
                ((value, _), _) => Ok(value),
            };
        }
        (Action::Rescale(power), Value::Integer(integer)) => {
            return Ok(rescale(i256::from_i128(integer), *power));
        }
        (Action::Rescale(power), Value::Decimal(decimal)) => return Ok(rescale(decimal, *power)),
        (Action::Negate, Value::Float(float)) => return Ok(Value::Float(-float)),
        (Action::Truncate, Value::Float(float)) => return Ok(Value::Float(float.trunc())),
        _ => return Ok(a),
    };
    Ok(match (operator, a, operand(1)?) {
        (Operator::IsNull, ..) => Value::of_flag(Some(matches!(a, Value::Null))),
        (Operator::Not, ..) => Value::of_flag(a.flag().map(|flag| !flag)),
        (Operator::And | Operator::Or, _, b) => {
            let decisive = Some(operator == Operator::Or);
            Value::of_flag(if [a.flag(), b.flag()].contains(&decisive) {
                decisive
            } else {
                a.flag().and(b.flag())
            })
        }
        (Operator::Arithmetic { operation, checked }, Value::Integer(a), Value::Integer(b)) => {
            let exact = calculate_integer(operation, a, b).ok_or_else(|| failure(true))?;
            match wrap_to(exact, &node.data_type) {
                wrapped if checked && wrapped != exact => return Err(failure(false)),
                wrapped => Value::Integer(wrapped),
            }
        }
        (Operator::Arithmetic { operation, .. }, Value::Float(a), Value::Float(b)) => {
            Value::Float(round_to(calculate_float(operation, a, b), &node.data_type))
        }
        (_, Value::Null, _) | (_, _, Value::Null) => Value::Null,
        (Operator::Compare(comparison), _, b) => Value::of_flag(Some(comparison.holds(a.compare(b)))),
        _ => Value::Null,
    })
}

fn rescale<'a>(value: i256, power: u32) -> Value<'a> {
    Value::Decimal(value.wrapping_mul(i256::from(10).wrapping_pow(power)))
}

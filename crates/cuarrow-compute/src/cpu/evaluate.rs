//! Running a program on the host device, a few rows at a time.

use std::mem;

use arrow_array::ArrayRef;
use arrow_buffer::i256;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use super::rows::ValueBuilder;
use super::value::{
    Outcome, Reader, Value, calculate_decimal, calculate_float, calculate_integer, round_to, wrap_to,
};
use crate::plan::{Action, CastMode, Failure, Node, Operator, Program, Search};

/// A node is calculated for this many rows before the next node is. That is faster than going row by row.
const BLOCK_ROWS: usize = 64;

pub(crate) fn evaluate(
    programs: &[Program],
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    run(programs, 0..rows, rows, ctx, out)
}

/// Runs the programs on the given `rows` of their inputs, and returns their outputs. `count` is the number of those
/// rows.
pub(super) fn run(
    programs: &[Program],
    rows: impl Iterator<Item = usize> + Clone,
    count: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let mut results = Vec::new();
    for program in programs {
        let inputs = download_inputs(program, ctx)?;
        for result in calculate_outputs(program, &inputs, rows.clone(), count)? {
            results.push(DeviceArray::from_host(&result, ctx, out)?);
        }
    }
    Ok(results)
}

pub(super) fn download_inputs(program: &Program, ctx: &ExecContext) -> Result<Vec<ArrayRef>> {
    program
        .inputs
        .iter()
        .map(|input| input.array.to_host(ctx).map_err(|error| input.with_column_name(error)))
        .collect()
}

/// A reader for each node that is an input or a literal.
pub(super) fn node_readers<'a>(program: &'a Program, inputs: &'a [ArrayRef]) -> Vec<Option<Reader<'a>>> {
    let reader = |node: &'a Node| match &node.action {
        Action::Input(place) => Some(Reader::of(&inputs[*place])),
        Action::Literal(value) => Some(Reader::of(&value.0)),
        _ => None,
    };
    program.nodes.iter().map(reader).collect()
}

/// Calculates the rows a block at a time. `visit` gets the row numbers of each block, and each node's outcomes in
/// those rows. It returns false to stop.
pub(super) fn for_each_block<'a>(
    program: &Program,
    readers: &'a [Option<Reader<'a>>],
    mut rows: impl Iterator<Item = usize>,
    mut visit: impl FnMut(&[usize], &[[Outcome<'a>; BLOCK_ROWS]]) -> bool,
) {
    let mut outcomes = vec![[Ok(Value::Null); BLOCK_ROWS]; program.nodes.len()];
    let (mut block, mut is_first) = (Vec::with_capacity(BLOCK_ROWS), true);
    loop {
        block.clear();
        block.extend(rows.by_ref().take(BLOCK_ROWS));
        if block.is_empty() {
            return;
        }
        calculate_block(program, readers, &block, mem::take(&mut is_first), &mut outcomes);
        if !visit(&block, &outcomes) {
            return;
        }
    }
}

fn calculate_outputs(
    program: &Program,
    inputs: &[ArrayRef],
    rows: impl Iterator<Item = usize>,
    count: usize,
) -> Result<Vec<ArrayRef>> {
    // The builders come first: a result that is too large for memory must fail before a reader makes a bitmap for
    // that many null rows.
    let builders =
        program.outputs.iter().map(|output| ValueBuilder::new(program.type_of(output.node), count));
    // Each output keeps its first error. The error of the first output that has one is returned, as on a GPU.
    let mut builders: Vec<_> = builders.collect::<Result<Vec<_>>>()?.into_iter().map(Ok).collect();
    for_each_block(program, &node_readers(program, inputs), rows, |block, outcomes| {
        for (output, builder) in program.outputs.iter().zip(&mut builders) {
            for (&row, &outcome) in block.iter().zip(&outcomes[output.node]) {
                match (&mut *builder, outcome) {
                    (Ok(builder), Ok(value)) => builder.push(value),
                    (Ok(_), Err(failure)) => *builder = Err(program.error_for(output, failure, row)),
                    (Err(_), _) => break,
                }
            }
        }
        builders[0].is_ok()
    });
    builders.into_iter().collect::<Result<Vec<_>>>()?.into_iter().map(ValueBuilder::finish).collect()
}

/// Calculates the outcomes of each node in one block of rows. The nodes that are inputs or literals have a reader.
fn calculate_block<'a>(
    program: &Program,
    readers: &'a [Option<Reader<'a>>],
    rows: &[usize],
    is_first: bool,
    outcomes: &mut [[Outcome<'a>; BLOCK_ROWS]],
) {
    for (index, (node, reader)) in program.nodes.iter().zip(readers).enumerate() {
        let (before, node_outcomes) = outcomes.split_at_mut(index);
        let node_outcomes = &mut node_outcomes[0][..rows.len()];
        let is_column = matches!(node.action, Action::Input(place) if !program.inputs[place].is_scalar());
        match reader {
            Some(reader) if is_column => {
                node_outcomes.iter_mut().zip(rows).for_each(|(outcome, &row)| *outcome = Ok(reader.get(row)))
            }
            Some(reader) if is_first => node_outcomes.fill(Ok(reader.get(0))),
            // A constant's outcomes are still there from the first block.
            Some(_) => {}
            None => node_outcomes.iter_mut().enumerate().for_each(|(place, outcome)| {
                let operand = |at: usize| {
                    node.operands.get(at).map_or(Ok(Value::Null), |&operand| before[operand][place])
                };
                *outcome = calculate(node, index, operand);
            }),
        }
    }
}

/// The outcome of the node at `index` in one row, given the outcomes of its operands.
#[inline(always)]
fn calculate<'a>(node: &Node, index: usize, operand: impl Fn(usize) -> Outcome<'a>) -> Outcome<'a> {
    let failure = |is_zero_divisor| Failure { node: index, is_zero_divisor };
    let a = operand(0)?;
    let operator = match (&node.action, a) {
        (Action::Apply(Operator::IfElse), _) => {
            return operand(if a.as_bool() == Some(true) { 1 } else { 2 });
        }
        (Action::Apply(Operator::FillNull), Value::Null) => return operand(1),
        (Action::Apply(Operator::FillNull), _) => return Ok(a),
        (Action::Apply(operator), _) => *operator,
        (Action::Cast(mode), _) => {
            return match (a.cast(&node.data_type), mode) {
                ((_, false), CastMode::Fail) => Err(failure(false)),
                ((_, false), CastMode::Null) => Ok(Value::Null),
                ((value, _), _) => Ok(value),
            };
        }
        (Action::Rescale(power), Value::Integer(integer)) => {
            return Ok(rescale(i256::from_i128(integer), *power));
        }
        (Action::Rescale(power), Value::Decimal(decimal)) => return Ok(rescale(decimal, *power)),
        (Action::Negate, Value::Float(float)) => return Ok(Value::Float(-float)),
        (Action::Abs, Value::Float(float)) => return Ok(Value::Float(float.abs())),
        (Action::IsIn(set), _) => return Ok(Value::from_bool(Some(set.contains(a)))),
        (Action::Truncate, Value::Float(float)) => return Ok(Value::Float(float.trunc())),
        _ => return Ok(a),
    };
    Ok(match (operator, a, operand(1)?) {
        (Operator::IsNull, ..) => Value::from_bool(Some(matches!(a, Value::Null))),
        (Operator::Not, ..) => Value::from_bool(a.as_bool().map(|flag| !flag)),
        (Operator::And | Operator::Or, _, b) => {
            let decisive = Some(operator == Operator::Or);
            Value::from_bool(if [a.as_bool(), b.as_bool()].contains(&decisive) {
                decisive
            } else {
                a.as_bool().and(b.as_bool())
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
        (Operator::Arithmetic { operation, checked }, Value::Decimal(a), Value::Decimal(b)) => {
            match calculate_decimal(operation, a, b, &node.data_type) {
                (_, false) if checked => return Err(failure(false)),
                (digits, _) => Value::Decimal(digits),
            }
        }
        (Operator::Search(search), Value::Bytes(text), Value::Bytes(part)) => {
            Value::from_bool(Some(match search {
                Search::StartsWith => text.starts_with(part),
                Search::EndsWith => text.ends_with(part),
                Search::Contains => memchr::memmem::find(text, part).is_some(),
            }))
        }
        (_, Value::Null, _) | (_, _, Value::Null) => Value::Null,
        (Operator::Compare(comparison), _, b) => Value::from_bool(Some(comparison.holds(a.compare(b)))),
        _ => Value::Null,
    })
}

fn rescale<'a>(value: i256, power: u32) -> Value<'a> {
    Value::Decimal(value.wrapping_mul(i256::from(10).wrapping_pow(power)))
}

//! Aggregates on the host device.

use std::cmp::Ordering;

use arrow_array::UInt32Array;
use arrow_buffer::i256;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use super::evaluate::{download_inputs, for_each_block, node_readers};
use super::keys::{KeyNumbers, encode};
use super::rows::ValueBuilder;
use super::total::ExactTotal;
use super::value::Value;
use crate::plan::totals::scale_of;
use crate::plan::{Function, GroupKeys, Grouping, Groups, HUGE_FLOAT, HUGE_SCALE, Measure, Moment};

pub(crate) fn aggregate(
    grouping: &Grouping,
    _keys: &DeviceRecordBatch,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Groups> {
    let (program, measures) = (&grouping.program, &grouping.measures);
    let inputs = download_inputs(program, ctx)?;
    let readers = node_readers(program, &inputs);
    let (mut numbers, mut key, mut first_rows) = (KeyNumbers::default(), Vec::new(), Vec::new());
    // Each group has a state for each measure. With no keys there is one group, even if there are no rows.
    let new_states = || measures.iter().map(State::new);
    let mut states: Vec<_> = new_states().filter(|_| grouping.keys.is_empty()).collect();
    // The error that is returned is that of the first output that fails, at its first failing row, as on a GPU.
    let (mut failures, mut values) = (vec![None; program.outputs.len()], Vec::new());

    for_each_block(program, &readers, 0..grouping.rows, |rows, outcomes| {
        for (place, &row) in rows.iter().enumerate() {
            let mut value_of = |output: usize| {
                let outcome = outcomes[program.outputs[output].node][place];
                outcome
                    .inspect_err(|&failure| _ = failures[output].get_or_insert((failure, row)))
                    .unwrap_or(Value::Null)
            };
            if grouping.has_predicate() && value_of(0).as_bool() != Some(true) {
                continue;
            }
            values.clear();
            values.extend((0..program.outputs.len()).map(value_of));
            let mut group = 0;
            if !grouping.keys.is_empty() {
                encode(values[grouping.keys.clone()].iter().copied(), &mut key);
                let is_new;
                (group, is_new) = numbers.add(&key);
                if is_new {
                    first_rows.push(row as u32);
                    states.extend(new_states());
                }
            }
            for (measure, state) in measures.iter().zip(&mut states[group as usize * measures.len()..]) {
                state.add(measure, |at| measure.operands.get(at).map(|&output| values[output]), row);
            }
        }
        true
    });
    if let Some((output, (failure, row))) =
        program.outputs.iter().zip(failures).find_map(|(a, b)| Some((a, b?)))
    {
        return Err(program.error_for(output, failure, row));
    }

    let len = if grouping.keys.is_empty() { 1 } else { first_rows.len() };
    let result = |(index, measure): (usize, &Measure)| {
        let mut builder = ValueBuilder::new(measure.stored_type(), len)?;
        for state in states.iter().skip(index).step_by(measures.len()) {
            builder.push(state.finish(measure)?);
        }
        DeviceArray::from_host(
            &builder.finish()?,
            ctx,
            if measure.source.is_some() { ctx.temp() } else { out },
        )
    };
    let keys = match grouping.keys.is_empty() {
        true => GroupKeys::Values(None),
        false => GroupKeys::Rows(DeviceArray::from_host(&UInt32Array::from(first_rows), ctx, ctx.temp())?),
    };
    Ok(Groups { len, keys, results: measures.iter().enumerate().map(result).collect::<Result<_>>()? })
}

/// The running state of one measure in one group.
struct State<'a> {
    count: u64,
    accumulator: Accumulator<'a>,
}

enum Accumulator<'a> {
    Nothing,
    Exact(ExactTotal),
    /// Values beyond [`HUGE_FLOAT`] are scaled down, and added to `huge` instead of `total`.
    Floats {
        total: f64,
        huge: f64,
    },
    /// The least or greatest value so far, and its row.
    Best {
        value: Value<'a>,
        row: usize,
    },
    /// The mean is `first + offset`. `squares` is the sum of the squared deviations from the mean.
    Moments {
        first: f64,
        offset: f64,
        squares: f64,
    },
}

impl<'a> State<'a> {
    fn new(measure: &Measure) -> Self {
        let accumulator = match measure.function {
            Function::Count => Accumulator::Nothing,
            Function::Sum(_) | Function::Mean if measure.value_type.is_floating() => {
                Accumulator::Floats { total: 0.0, huge: 0.0 }
            }
            Function::Sum(_) | Function::Mean => Accumulator::Exact(ExactTotal::default()),
            Function::Moment(_) => Accumulator::Moments { first: 0.0, offset: 0.0, squares: 0.0 },
            _ => Accumulator::Best { value: Value::Null, row: 0 },
        };
        Self { count: 0, accumulator }
    }

    fn add(&mut self, measure: &Measure, operand: impl Fn(usize) -> Option<Value<'a>>, row: usize) {
        let value = operand(0).unwrap_or(Value::Integer(0));
        if let Value::Null = value {
            return;
        }
        let weight = if let Some(Value::Integer(count)) = operand(1) { count as u64 } else { 1 };
        let is_first = self.count == 0;
        self.count += weight;
        match (&mut self.accumulator, value) {
            (Accumulator::Exact(total), Value::Decimal(decimal)) => total.add(decimal),
            (Accumulator::Exact(total), Value::Integer(integer)) => total.add(i256::from_i128(integer)),
            (Accumulator::Floats { huge, .. }, Value::Float(float)) if float.abs() > HUGE_FLOAT => {
                *huge += float / HUGE_SCALE * weight as f64;
            }
            (Accumulator::Floats { total, .. }, Value::Float(float)) => *total += float * weight as f64,
            // Welford's method, on the differences from the first value.
            (Accumulator::Moments { first, offset, squares }, Value::Float(float)) => {
                *first = if is_first { float } else { *first };
                let [variance, rest] =
                    [2, 3].map(|at| if let Some(Value::Float(float)) = operand(at) { float } else { 0.0 });
                let deviation = if float.is_finite() { float - *first + rest - *offset } else { f64::NAN };
                let (weight, count) = (weight as f64, self.count as f64);
                *offset += deviation * (weight / count);
                *squares += (deviation * deviation * ((count - weight) / count) + variance) * weight;
            }
            (Accumulator::Best { value: best, row: best_row }, value) => {
                let is_max = matches!(measure.function, Function::Max | Function::Any);
                if is_first || is_better(value, *best, is_max) {
                    (*best, *best_row) = (value, row);
                }
            }
            _ => {}
        }
    }

    fn finish(&self, measure: &Measure) -> Result<Value<'a>> {
        let count = self.count as f64;
        Ok(match (&self.accumulator, &measure.function) {
            (Accumulator::Nothing, _) => Value::Integer(self.count.into()),
            _ if self.count == 0 => Value::Null,
            (Accumulator::Exact(total), Function::Mean) => {
                let digits = total.as_float();
                let scale = i32::from(scale_of(&measure.value_type));
                let power = 10_f64.powi(scale.abs());
                Value::Float(if scale < 0 { digits * power } else { digits / power } / count)
            }
            (Accumulator::Exact(total), _) => {
                Value::Decimal(total.as_type(measure.field.data_type()).ok_or_else(|| measure.overflow())?)
            }
            (Accumulator::Floats { total, huge }, Function::Mean) => {
                Value::Float(total / count + huge / count * HUGE_SCALE)
            }
            (Accumulator::Floats { total, huge }, _) => Value::Float(total + huge * HUGE_SCALE),
            (&Accumulator::Best { row, .. }, _) if measure.source.is_some() => Value::Integer(row as i128),
            (&Accumulator::Best { value, .. }, _) => value,
            (&Accumulator::Moments { first, offset, squares }, function) => {
                let variance = |ddof: u32| (count > ddof.into()).then(|| squares / (count - f64::from(ddof)));
                let mean = first + offset;
                let result = match *function {
                    Function::Moment(Moment::Variance { ddof }) => variance(ddof),
                    Function::Moment(Moment::StandardDeviation { ddof }) => variance(ddof).map(f64::sqrt),
                    Function::Moment(Moment::MeanResidual) => {
                        let from_offset = mean - first;
                        Some((first - (mean - from_offset)) + (offset - from_offset))
                    }
                    _ => Some(mean),
                };
                result.map_or(Value::Null, Value::Float)
            }
        })
    }
}

/// Whether `value` should replace `best` as the minimum or maximum. Any number replaces NaN, and -0.0 is less than
/// 0.0, so that the order of the rows does not matter.
fn is_better(value: Value, best: Value, is_max: bool) -> bool {
    let order = match (value, best) {
        (Value::Float(a), Value::Float(b)) if a.is_nan() || b.is_nan() => return !a.is_nan(),
        (Value::Float(a), Value::Float(b)) => Some(a.total_cmp(&b)),
        _ => value.compare(best),
    };
    order == Some(if is_max { Ordering::Greater } else { Ordering::Less })
}

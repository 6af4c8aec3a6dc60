//! Joins on the host device.

use arrow_array::BooleanArray;
use arrow_schema::DataType;
use cuarrow_base::Count;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Error, ExecContext, Result};

use super::keys::{KeyNumbers, map_keys};
use super::rows::ValueBuilder;
use super::value::Value;
use crate::ops::keys::check_row_limit;
use crate::plan::join::{KeepUnmatched, Pairs, Side};

/// The rows of the build side, by their keys.
pub(crate) struct JoinIndex {
    keys: KeyNumbers,
    /// The number of each build row's key. It is `None` if the key has a null.
    numbers: Vec<Option<u32>>,
    /// For each key number, the build rows that have that key.
    rows: Vec<Vec<u32>>,
}

impl JoinIndex {
    pub(crate) fn new(build: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Self> {
        let (mut keys, mut rows) = (KeyNumbers::default(), Vec::new());
        let numbers = map_keys(build, false, ctx, |key| Some(keys.add(key).0))?;
        for (row, number) in (0..).zip(&numbers).filter_map(|(row, &number)| Some((row, number? as usize))) {
            rows.resize(rows.len().max(number + 1), Vec::new());
            rows[number].push(row);
        }
        Ok(Self { keys, numbers, rows })
    }

    pub(crate) fn mask(
        &self,
        probe: &DeviceRecordBatch,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        let found = self.find(probe, ctx)?;
        let matches = match side {
            Side::Probe => found.iter().map(Option::is_some).collect(),
            Side::Build => self.matched(&found),
        };
        let mask: Vec<_> = matches.into_iter().map(|matches| matches == has_match).collect();
        DeviceArray::from_host(&BooleanArray::from(mask), ctx, ctx.temp())
    }

    pub(crate) fn pairs(
        &self,
        probe: &DeviceRecordBatch,
        keeps: KeepUnmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        let found = self.find(probe, ctx)?;
        let matched = if keeps.build { self.matched(&found) } else { vec![] };
        let unmatched: Vec<u32> =
            (0..).zip(matched).filter(|&(_, matches)| !matches).map(|(row, _)| row).collect();
        let count =
            |number: &Option<u32>| number.map_or(keeps.probe.into(), |key| self.rows[key as usize].len());
        let len = found.iter().map(count).sum::<usize>() + unmatched.len();
        check_row_limit("the join's result", len)?;

        let builder = || {
            let with_size = |error: Error| error.context(format!("a join of {} rows", Count(len)));
            ValueBuilder::new(&DataType::UInt32, len).map_err(with_size)
        };
        let mut sides = [builder()?, builder()?];
        let mut add = |pair: [Option<u32>; 2]| {
            for (side, row) in sides.iter_mut().zip(pair) {
                side.push(row.map_or(Value::Null, |row| Value::Integer(row.into())));
            }
        };
        for (row, number) in (0..).zip(&found) {
            match number {
                Some(key) => self.rows[*key as usize].iter().for_each(|&other| add([Some(row), Some(other)])),
                None if keeps.probe => add([Some(row), None]),
                None => {}
            }
        }
        unmatched.iter().for_each(|&row| add([None, Some(row)]));
        let [probe, build] = sides.map(|side| DeviceArray::from_host(&side.finish()?, ctx, ctx.temp()));
        let is_each_once = unmatched.is_empty() && found.iter().all(|number| count(number) == 1);
        Ok(Pairs {
            probe: Some(probe?).filter(|_| !is_each_once),
            build: build?,
            unmatched_build: unmatched.len(),
        })
    }

    /// The number of each probe row's key, if the build side has it.
    fn find(&self, probe: &DeviceRecordBatch, ctx: &ExecContext) -> Result<Vec<Option<u32>>> {
        map_keys(probe, false, ctx, |key| self.keys.get(key))
    }

    /// For each build row, whether a probe row has its key. `found` is from [`Self::find`].
    fn matched(&self, found: &[Option<u32>]) -> Vec<bool> {
        let mut is_found = vec![false; self.rows.len()];
        found.iter().flatten().for_each(|&key| is_found[key as usize] = true);
        self.numbers.iter().map(|number| number.is_some_and(|key| is_found[key as usize])).collect()
    }
}

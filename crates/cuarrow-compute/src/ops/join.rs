//! Joining the rows of two batches by their keys.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef};
use cuarrow_column::__private::check_same_type;
use cuarrow_column::parts::in_column;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::__private::{Count, Profiled, check_same_device};
use cuarrow_memory::{Device, ExecContext, Resource, Result};

use super::columns::{blame, check_device};
use super::keys::{batch_of, check_rows, columns_in, keys_at, positions, rows_at, with_arrays};
use super::{concat, evaluate, filter, prepare};
use crate::errors::invalid;
use crate::plan::join::{Intent, Pairs, Side, Unmatched, check_comparable};
use crate::plan::order::value_type;
use crate::{col, cpu, cuda};

/// Which rows a join gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JoinType {
    /// Each pair of a left row and a right row whose keys are equal.
    #[default]
    Inner,
    /// Those pairs, and each left row that is in none, with nulls for the right's columns.
    Left,
    /// Those pairs, and each right row that is in none, with nulls for the left's columns.
    Right,
    /// Those pairs, and the rows of both sides that are in none.
    Full,
    /// The left rows that have a match, once each and in their order, with only the left's columns.
    Semi,
    /// The left rows that have no match, in their order, with only the left's columns.
    Anti,
}

/// How to join. A [`JoinType`] converts to this, with the other options at their defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct JoinOptions {
    how: JoinType,
    left_on: Option<Vec<String>>,
    suffix: String,
}

impl JoinOptions {
    /// A join of this type, whose keys have the same names on both sides.
    pub fn new(how: JoinType) -> Self {
        Self { how, left_on: None, suffix: "_right".into() }
    }

    /// Names the left's keys, if they are not named as the right's are.
    pub fn left_on(self, names: &[&str]) -> Self {
        Self { left_on: Some(names.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// What is added to the name of a right column if a left column has it too. The default is `_right`.
    pub fn suffix(self, suffix: impl Into<String>) -> Self {
        Self { suffix: suffix.into(), ..self }
    }
}

impl From<JoinType> for JoinOptions {
    fn from(how: JoinType) -> Self {
        Self::new(how)
    }
}

/// The rows of two batches whose keys are equal, in no fixed order. `on` names the keys.
///
/// The result has the left's columns and then the right's, with each key once: the right's in a right join, and
/// otherwise the left's. In a full join, a right row with no match gives its own key.
///
/// Keys are compared as in [`aggregate`](crate::aggregate), except that a null matches nothing. Integers of different
/// types are compared by value, and so are the layouts of text, those of binary, and dictionaries. Other keys need the
/// same type on both sides, as all do in a full join. The other columns may have any type.
///
/// The hash table is built on the side with fewer rows, or on the right in a full join by floats. This waits for the size
/// of the result before it allocates it. If each row of one side appears once and in order, the result may share that side's
/// columns.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{JoinType, join};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let up = |batch| DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp());
/// let flights = up(record_batch!(("to", Utf8, ["IAH", "MIA"]), ("delay", Int64, [2, 75]))?)?;
/// let airports = up(record_batch!(("to", Utf8, ["MIA"]), ("city", Utf8, ["Miami"]))?)?;
/// let joined = join(&flights, &airports, &["to"], JoinType::Inner, &ctx, ctx.temp())?;
/// let expected = record_batch!(("to", Utf8, ["MIA"]), ("delay", Int64, [75]), ("city", Utf8, ["Miami"]))?;
/// assert_eq!(joined.to_host(&ctx)?, expected);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn join(
    left: &DeviceRecordBatch,
    right: &DeviceRecordBatch,
    on: &[&str],
    options: impl Into<JoinOptions>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceRecordBatch> {
    let _range = Profiled::new("join");
    let (options, right) = (options.into(), Input::new("the right side", right, on, ctx)?);
    let left = Input::left_of(&right, left, &options, ctx)?;
    // A full join takes a pair's keys from the side that probes, and equal floats may differ in their bits.
    let has_floats = left.keys.columns().iter().any(|key| value_type(key.data_type()).is_floating());
    let must_left_probe = options.how == JoinType::Full && has_floats;
    let is_left_built = left.batch.num_rows() < right.batch.num_rows() && !must_left_probe;
    let (probe, build) = if is_left_built { (&right, &left) } else { (&left, &right) };
    let intent = Intent {
        needs_pairs: !matches!(options.how, JoinType::Semi | JoinType::Anti),
        probe: &probe.keys_like(build, ctx)?,
        columns: &[left.batch.columns(), right.batch.columns()].concat(),
    };
    let index = &Index::new(&build.keys, intent, ctx, ctx.temp())?;
    Joining { left: &left, right: &right, index, is_left_built, options: &options, ctx, out }
        .run(intent.probe)
}

/// The right side of a join with its hash table, which is built once for any number of left sides.
///
/// It keeps the batch. Many threads can join with it at once, each with its own context.
///
/// ```
/// use arrow_array::record_batch;
/// use cuarrow_column::DeviceRecordBatch;
/// use cuarrow_compute::{JoinTable, JoinType};
/// use cuarrow_memory::{Device, ExecContext};
///
/// let ctx = ExecContext::new(&Device::detect())?;
/// let up = |batch| DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp());
/// let closed = JoinTable::new(&up(record_batch!(("to", Utf8, ["MIA"]))?)?, &["to"], &ctx, ctx.temp())?;
/// let flights = up(record_batch!(("to", Utf8, ["IAH", "MIA"]))?)?;
/// let flying = closed.join(&flights, JoinType::Anti, &ctx, ctx.temp())?;
/// assert_eq!(flying.to_host(&ctx)?, record_batch!(("to", Utf8, ["IAH"]))?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct JoinTable {
    right: Input,
    index: Index,
    device: Device,
}

impl JoinTable {
    /// Builds the hash table of the columns `on`. On a GPU it lies on `out`, and on the host device on the heap.
    pub fn new(right: &DeviceRecordBatch, on: &[&str], ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let _range = Profiled::new("join_table");
        let right = Input::new("the right side", right, on, ctx)?;
        prepare(&right.batch, ctx)?;
        let intent = Intent { needs_pairs: true, probe: &right.keys, columns: right.batch.columns() };
        let index = Index::new(&right.keys, intent, ctx, out)?;
        Ok(Self { right, index, device: ctx.device().clone() })
    }

    /// What [`join`] gives for `left` and this table's batch. Each call is a join of its own, so a right or a full join
    /// gives the right rows that this `left` does not match.
    pub fn join(
        &self,
        left: &DeviceRecordBatch,
        options: impl Into<JoinOptions>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<DeviceRecordBatch> {
        let _range = Profiled::new("join");
        check_same_device("table", &self.device, "context", ctx.device())?;
        let (right, index, options) = (&self.right, &self.index, &options.into());
        let left = &Input::left_of(right, left, options, ctx)?;
        Joining { left, right, index, is_left_built: false, options, ctx, out }
            .run(&left.keys_like(right, ctx)?)
    }

    /// The batch that it was built from.
    pub fn batch(&self) -> &DeviceRecordBatch {
        &self.right.batch
    }

    /// The device that it was built on.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for JoinTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinTable({} rows on {})", Count(self.right.batch.num_rows()), self.device)
    }
}

/// A hash table from keys to the rows that have them.
enum Index {
    Host(cpu::Index),
    Cuda(cuda::Index),
}

impl Index {
    fn new(keys: &DeviceRecordBatch, intent: Intent, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        match ctx.device().cuda_ordinal() {
            None => cpu::Index::new(keys, ctx).map(Self::Host),
            Some(_) => cuda::Index::new(keys, intent, ctx, out).map(Self::Cuda),
        }
    }

    /// # Safety
    ///
    /// The keys are validated, their values are stored as the index's are, and their rows fit a `u32`. The index was
    /// built for pairs.
    unsafe fn pairs(
        &self,
        keys: &DeviceRecordBatch,
        unmatched: Unmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        match self {
            Self::Host(index) => index.pairs(keys, unmatched, ctx),
            // SAFETY: the caller's promise.
            Self::Cuda(index) => unsafe { index.pairs(keys, unmatched, ctx) },
        }
    }

    /// A mask of the rows of one side that have a match, or of those that have none.
    ///
    /// # Safety
    ///
    /// The keys are validated, and their values are stored as the index's are.
    unsafe fn mask(
        &self,
        keys: &DeviceRecordBatch,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        match self {
            Self::Host(index) => index.mask(keys, side, has_match, ctx),
            // SAFETY: the caller's promise.
            Self::Cuda(index) => unsafe { index.mask(keys, side, has_match, ctx) },
        }
    }
}

/// One side of a join.
struct Input {
    batch: DeviceRecordBatch,
    /// The positions of the keys in the batch.
    on: Vec<usize>,
    keys: DeviceRecordBatch,
}

impl Input {
    fn new(side: &str, batch: &DeviceRecordBatch, on: &[impl AsRef<str>], ctx: &ExecContext) -> Result<Self> {
        if on.is_empty() {
            return Err(invalid("there must be at least one key"));
        }
        check_rows(side, batch.num_rows())?;
        let checked = || {
            check_device(batch, ctx)?;
            let on = positions(batch, on)?;
            Ok(Self { batch: batch.clone(), keys: keys_at(batch, &on, ctx)?, on })
        };
        checked().map_err(|error: cuarrow_memory::Error| error.context(side))
    }

    fn left_of(
        right: &Self,
        left: &DeviceRecordBatch,
        options: &JoinOptions,
        ctx: &ExecContext,
    ) -> Result<Self> {
        let right_fields = right.keys.schema_ref().fields();
        let same_names = || right_fields.iter().map(|field| field.name().clone()).collect();
        let on: Vec<_> = options.left_on.clone().unwrap_or_else(same_names);
        if on.len() != right.on.len() {
            let (left, right) = (on.len(), right.on.len());
            return Err(invalid(format!("the left side has {left} keys, and the right side {right}")));
        }
        let left = Self::new("the left side", left, &on, ctx)?;
        for (own, other) in left.keys.schema_ref().fields().iter().zip(right_fields) {
            check_comparable(own, other)?;
            if options.how == JoinType::Full {
                let why = "a full join puts the keys of both sides in one column, so give them one type before they are uploaded";
                check_same_type(own, other).map_err(|error| in_column(other, error).context(why))?;
            }
        }
        if options.how == JoinType::Full && left.on.iter().collect::<HashSet<_>>().len() < left.on.len() {
            return Err(invalid(
                "a full join puts each right key in the column of its left key, so those must all differ",
            ));
        }
        Ok(left)
    }

    /// The columns that are not keys.
    fn payload(&self) -> Result<DeviceRecordBatch> {
        let others = (0..self.batch.num_columns()).filter(|position| !self.on.contains(position));
        self.batch.project(&others.collect::<Vec<_>>())
    }

    /// The keys, with integers as the types of `other`'s. One that does not fit becomes null, and so matches nothing.
    fn keys_like(&self, other: &Self, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
        let convert = |(position, (own, other)): (usize, (&DeviceArray, &DeviceArray))| {
            let to = value_type(other.data_type());
            if !to.is_integer() || to == value_type(own.data_type()) {
                return Ok(own.clone());
            }
            let key = self.keys.project(&[position])?;
            evaluate(&col(key.schema_ref().field(0).name()).try_cast(to.clone()), &key, ctx, ctx.temp())
        };
        let arrays = self.keys.columns().iter().zip(other.keys.columns()).enumerate().map(convert);
        with_arrays(&self.keys, arrays.collect::<Result<_>>()?)
    }
}

/// A join whose hash table has been built from the keys of one side. The other side probes it.
struct Joining<'a> {
    left: &'a Input,
    right: &'a Input,
    index: &'a Index,
    is_left_built: bool,
    options: &'a JoinOptions,
    ctx: &'a ExecContext,
    out: &'a Resource,
}

impl Joining<'_> {
    /// `keys` are the probe side's, from [`Input::keys_like`].
    fn run(&self, keys: &DeviceRecordBatch) -> Result<DeviceRecordBatch> {
        use JoinType::*;
        let (how, ctx) = (self.options.how, self.ctx);
        if let Semi | Anti = how {
            let [side, _] = self.swapped([Side::Probe, Side::Build]);
            // SAFETY: the keys of both sides are validated and comparable, and integers have been given one type.
            let mask = unsafe { self.index.mask(keys, side, how == Semi, ctx) }?;
            return filter(&self.left.batch, &mask, ctx, self.out);
        }
        let (keeps_left, keeps_right) = (matches!(how, Left | Full), matches!(how, Right | Full));
        let left = if keeps_right { self.left.payload()? } else { self.left.batch.clone() };
        let right = if how == Right { self.right.batch.clone() } else { self.right.payload()? };
        let right = self.with_suffixes(&right, if how == Right { &left } else { &self.left.batch })?;

        let [probe, build] = self.swapped([keeps_left, keeps_right]);
        // SAFETY: as above. The rows of both sides have been counted, and only a semi or an anti join builds an index
        // that is not for pairs.
        let pairs = unsafe { self.index.pairs(keys, Unmatched { probe, build }, ctx) }?;
        let [left_rows, right_rows] = self.swapped([pairs.probe.as_ref(), Some(&pairs.build)]);
        let assemble = || {
            let mut left = self.pick(&left, left_rows, keeps_right)?;
            if how == Full {
                left = self.with_merged_keys(left, &pairs)?;
            }
            batch_of(left.into_iter().chain(self.pick(&right, right_rows, keeps_left)?), pairs.build.len())
        };
        assemble().map_err(|error| error.context(format!("a join of {} rows", Count(pairs.build.len()))))
    }

    /// From the order left, right to the order probe, build, or back.
    fn swapped<T>(&self, [a, b]: [T; 2]) -> [T; 2] {
        if self.is_left_built { [b, a] } else { [a, b] }
    }

    fn with_suffixes(
        &self,
        right: &DeviceRecordBatch,
        left: &DeviceRecordBatch,
    ) -> Result<DeviceRecordBatch> {
        let names_in = |batch: &DeviceRecordBatch| -> HashSet<String> {
            batch.schema_ref().fields().iter().map(|field| field.name().clone()).collect()
        };
        let (of_left, of_right) = (names_in(left), names_in(right));
        let rename = |(field, array): (FieldRef, DeviceArray)| {
            if !of_left.contains(field.name()) {
                return Ok((field, array));
            }
            let name = format!("{}{}", field.name(), self.options.suffix);
            if of_left.contains(&name) || of_right.contains(&name) {
                return Err(invalid(format!("two columns would be named {name:?}: choose another suffix")));
            }
            Ok((Arc::new(Field::clone(&field).with_name(name)), array))
        };
        batch_of(columns_in(right).map(rename).collect::<Result<Vec<_>>>()?, right.num_rows())
    }

    /// Some columns of one side, in the rows that [`Pairs`] gives for that side.
    fn pick(
        &self,
        columns: &DeviceRecordBatch,
        rows: Option<&DeviceArray>,
        may_get_nulls: bool,
    ) -> Result<Vec<(FieldRef, DeviceArray)>> {
        let picked = match rows {
            // SAFETY: the pairs have rows of this side, or nulls.
            Some(rows) => unsafe { rows_at(columns, rows, self.ctx, self.out) }?,
            None => prepare(columns, self.ctx).map(|()| columns.clone())?,
        };
        let loosen = |(field, array): (FieldRef, DeviceArray)| match may_get_nulls {
            true => (Arc::new(Field::clone(&field).with_nullable(true)), array),
            false => (field, array),
        };
        Ok(columns_in(&picked).map(loosen).collect())
    }

    /// Puts the keys of a full join in their places among the left's other columns.
    fn with_merged_keys(
        &self,
        mut columns: Vec<(FieldRef, DeviceArray)>,
        pairs: &Pairs,
    ) -> Result<Vec<(FieldRef, DeviceArray)>> {
        let ([probe, build], ctx) = (self.swapped([self.left, self.right]), self.ctx);
        let probed = pairs.build.len() - pairs.unmatched_build;
        let mut keys: Vec<_> = self.left.on.iter().copied().zip(0..).collect();
        keys.sort_unstable();
        for (position, key) in keys {
            let [of_probe, of_build] = [probe, build].map(|side| &side.keys.columns()[key]);
            // SAFETY: the pairs have rows of each side, or nulls.
            let parts = unsafe {
                let first = match &pairs.probe {
                    Some(rows) => rows_at(of_probe, &rows.slice(0, probed)?, ctx, ctx.temp())?,
                    None => of_probe.clone(),
                };
                [
                    first,
                    rows_at(of_build, &pairs.build.slice(probed, pairs.unmatched_build)?, ctx, ctx.temp())?,
                ]
            };
            let merged = concat(&parts, ctx, self.out).map_err(|error| blame(&self.left.keys, key, error))?;
            let field = self.left.keys.schema_ref().field(key).clone().with_nullable(true);
            columns.insert(position, (field.into(), merged));
        }
        Ok(columns)
    }
}

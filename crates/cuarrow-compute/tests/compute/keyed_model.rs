//! Groups, aggregates and joins, worked out from plain values, and the checks that compare the operations with them.

use std::collections::{HashMap, HashSet};

use arrow_buffer::i256;

use crate::inputs::Input;
use crate::support::*;

/// The canonical form of a cell, which is the same for all cells that are equal as keys.
fn as_key(cell: &Cell) -> Cell {
    match cell.float() {
        Some(float) if float.is_nan() => Cell::Float(f64::NAN.to_bits()),
        Some(0.0) => Cell::Float(0),
        _ => cell.clone(),
    }
}

fn key_at(keys: &[Vec<Cell>], row: usize) -> Vec<Cell> {
    keys.iter().map(|key| as_key(&key[row])).collect()
}

/// The rows that have each key, in order.
fn groups_of(keys: &[Vec<Cell>], rows: impl Iterator<Item = usize>) -> HashMap<Vec<Cell>, Vec<usize>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    rows.for_each(|row| groups.entry(key_at(keys, row)).or_default().push(row));
    groups
}

/// The first row of each key, in order.
pub fn first_rows(keys: &[Vec<Cell>]) -> Vec<usize> {
    let mut seen = HashSet::new();
    (0..keys[0].len()).filter(|&row| seen.insert(key_at(keys, row))).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Rows,
    Count,
    Distinct,
    Sum,
    Mean,
    Min,
    Max,
    Var(u32),
    Std(u32),
    Any,
    All,
}

/// What an aggregate should give.
#[derive(Debug)]
enum Answer {
    Exactly(Cell),
    /// A float, and how far rounding may take it.
    Near(f64, f64),
}

impl Answer {
    fn allows(&self, found: &Cell) -> bool {
        match *self {
            Self::Exactly(ref cell) => found == cell || found.is_nan() && cell.is_nan(),
            Self::Near(value, _) if !value.is_finite() => {
                Self::Exactly(Cell::Float(value.to_bits())).allows(found)
            }
            Self::Near(value, margin) => found.float().is_some_and(|found| (found - value).abs() <= margin),
        }
    }
}

fn integer(cell: &Cell) -> i256 {
    if let Cell::Integer(integer) = cell { *integer } else { panic!("{cell:?} is no integer") }
}

fn as_float(cell: &Cell, data_type: &DataType) -> f64 {
    use DataType::*;
    cell.float().unwrap_or_else(|| {
        let (low, high) = integer(cell).wrapping_abs().to_parts();
        let size = low as f64 + high as f64 * 2_f64.powi(128);
        let scale = match *data_type {
            Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => scale,
            _ => 0,
        };
        (if integer(cell).is_negative() { -size } else { size }) / 10_f64.powi(scale.into())
    })
}

impl Function {
    fn of(self, value: Expr) -> Aggregate {
        match self {
            Self::Rows => count_rows(),
            Self::Count => value.count(),
            Self::Distinct => value.count_distinct(),
            Self::Sum => value.sum(),
            Self::Mean => value.mean(),
            Self::Min => value.min(),
            Self::Max => value.max(),
            Self::Var(ddof) => value.var(ddof),
            Self::Std(ddof) => value.std(ddof),
            Self::Any => value.any(),
            Self::All => value.all(),
        }
    }

    fn result_type(self, own: &DataType) -> DataType {
        use DataType::*;
        match (self, own) {
            (Self::Rows | Self::Count | Self::Distinct, _) => Int64,
            (Self::Mean | Self::Var(_) | Self::Std(_), _) => Float64,
            (Self::Any | Self::All, _) => Boolean,
            (Self::Sum, Dictionary(_, values)) => self.result_type(values),
            (Self::Sum, Int8 | Int16 | Int32) => Int64,
            (Self::Sum, Boolean | UInt8 | UInt16 | UInt32) => UInt64,
            (Self::Sum, Float16 | Float32) => Float64,
            (Self::Sum, &Decimal32(_, scale)) => Decimal32(9, scale),
            (Self::Sum, &Decimal64(_, scale)) => Decimal64(18, scale),
            (Self::Sum, &Decimal128(_, scale)) => Decimal128(38, scale),
            (Self::Sum, &Decimal256(_, scale)) => Decimal256(76, scale),
            _ => own.clone(),
        }
    }

    fn answer(self, column: &[Cell], rows: &[usize], own: &DataType) -> Answer {
        let values: Vec<_> =
            rows.iter().map(|&row| &column[row]).filter(|cell| !matches!(cell, Cell::Null)).collect();
        let counted = |count: usize| Answer::Exactly(Cell::Integer((count as i64).into()));
        let (count, numbers) = (values.len() as f64, values.iter().map(|value| as_float(value, own)));
        let largest = || numbers.clone().map(f64::abs).fold(0.0, f64::max);
        match self {
            Self::Rows => counted(rows.len()),
            Self::Count => counted(values.len()),
            Self::Distinct => counted(values.iter().map(|value| as_key(value)).collect::<HashSet<_>>().len()),
            _ if values.is_empty() => Answer::Exactly(Cell::Null),
            Self::Sum if own.is_floating() => Answer::Near(numbers.clone().sum(), 1e-10 * largest() * count),
            Self::Sum => {
                let total = values.iter().map(|value| integer(value)).fold(i256::ZERO, i256::wrapping_add);
                Answer::Exactly(Cell::Integer(total))
            }
            Self::Mean => Answer::Near(numbers.clone().map(|number| number / count).sum(), 1e-10 * largest()),
            Self::Min | Self::All | Self::Max | Self::Any => {
                let order = |a: &&Cell, b: &&Cell| match (a.float(), b.float()) {
                    (Some(a), Some(b)) => a.total_cmp(&b),
                    _ => a.cmp(b),
                };
                let others = values.iter().copied().filter(|value| !value.is_nan());
                let is_least = matches!(self, Self::Min | Self::All);
                let best = if is_least { others.min_by(order) } else { others.max_by(order) };
                Answer::Exactly(best.unwrap_or(values[0]).clone())
            }
            Self::Var(ddof) | Self::Std(ddof) if count <= ddof.into() => Answer::Exactly(Cell::Null),
            Self::Var(ddof) | Self::Std(ddof) => {
                let first = as_float(values[0], own);
                let shifted = numbers.clone().map(|number| number - first);
                let mean = shifted.clone().sum::<f64>() / count;
                let variance =
                    shifted.map(|number| (number - mean).powi(2)).sum::<f64>() / (count - f64::from(ddof));
                // A value, or the mean of a batch, is known only to its last bit.
                let (deviation, last_bits) = (variance.sqrt(), 8.0 * f64::EPSILON * largest());
                let margin = 1e-9 * deviation + last_bits;
                match self {
                    Self::Var(_) => Answer::Near(variance, margin * (2.0 * deviation + margin)),
                    _ => Answer::Near(deviation, margin),
                }
            }
        }
    }
}

/// An aggregate over a batch whose first columns are its keys.
pub struct Query {
    keys: usize,
    /// Each function, with the position of its column.
    measures: Vec<(Function, usize)>,
    /// The position of a boolean column that selects the rows.
    filter: Option<usize>,
}

impl Query {
    pub fn new(keys: usize, measures: impl IntoIterator<Item = (Function, usize)>) -> Self {
        Self { keys, measures: measures.into_iter().collect(), filter: None }
    }

    pub fn filtered_by(self, column: usize) -> Self {
        Self { filter: Some(column), ..self }
    }

    fn aggregates(&self) -> Vec<(String, Aggregate)> {
        let named = |&(function, column): &(Function, usize)| {
            (format!("{function:?} of c{column}"), function.of(col(format!("c{column}"))))
        };
        self.measures.iter().map(named).collect()
    }

    fn predicate(&self) -> Option<Expr> {
        self.filter.map(|column| col(format!("c{column}")))
    }

    pub fn run(&self, input: &Input, ctx: &ExecContext, out: &Resource) -> Result<DeviceRecordBatch> {
        aggregate(
            &input.on_device,
            &self.aggregates(),
            &input.names(self.keys),
            self.predicate().as_ref(),
            ctx,
            out,
        )
    }

    pub fn aggregator(&self, like: &Input) -> Aggregator {
        Aggregator::new(&self.aggregates(), &like.names(self.keys), self.predicate().as_ref()).unwrap()
    }

    #[track_caller]
    pub fn check(&self, rig: &Rig, input: &Input) {
        self.assert_result(rig, self.run(input, &rig.ctx, &rig.out), &input.host);
    }

    #[track_caller]
    pub fn assert_result(&self, rig: &Rig, found: Result<DeviceRecordBatch>, input: &RecordBatch) {
        let (found, columns) = (found.unwrap().to_host(&rig.ctx).unwrap(), Table::of(input).columns);
        let type_of = |column: usize| input.column(column).data_type();
        let measures = self.measures.iter().zip(self.aggregates());
        let measures =
            measures.map(|(&(function, column), (name, _))| (name, function.result_type(type_of(column))));
        let expected: Vec<_> = fields_of(input).into_iter().take(self.keys).chain(measures).collect();
        assert_eq!(fields_of(&found), expected);

        let is_selected =
            |&row: &usize| self.filter.is_none_or(|at| columns[at][row] == Cell::Integer(i256::ONE));
        let mut groups = groups_of(&columns[..self.keys], (0..input.num_rows()).filter(is_selected));
        if self.keys == 0 {
            groups.entry(vec![]).or_default();
        }
        let about = format!("{} rows of {:?}", input.num_rows(), fields_of(input));
        assert_eq!(found.num_rows(), groups.len(), "the groups in {about}");
        let results = Table::of(&found).columns;
        for row in 0..found.num_rows() {
            let key = key_at(&results[..self.keys], row);
            let Some(rows) = groups.remove(&key) else { panic!("{key:?} is repeated, or is not in {about}") };
            for (&(function, column), result) in self.measures.iter().zip(&results[self.keys..]) {
                let (answer, found) =
                    (function.answer(&columns[column], &rows, type_of(column)), &result[row]);
                assert!(
                    answer.allows(found),
                    "{function:?} of c{column} for {key:?} is {found:?} ({:?}), not {answer:?}, in {about}",
                    found.float()
                );
            }
        }
    }
}

/// The name and the type of each column.
pub fn fields_of(batch: &RecordBatch) -> Vec<(String, DataType)> {
    batch
        .schema_ref()
        .fields()
        .iter()
        .map(|field| (field.name().clone(), field.data_type().clone()))
        .collect()
}

/// The rows, sorted.
pub fn rows_of(batch: &RecordBatch) -> Vec<Vec<Cell>> {
    let columns = Table::of(batch).columns;
    let mut rows: Vec<_> = (0..batch.num_rows()).map(|row| row_at(&columns, Some(row)).collect()).collect();
    rows.sort_unstable();
    rows
}

fn row_at(columns: &[Vec<Cell>], row: Option<usize>) -> impl Iterator<Item = Cell> {
    columns.iter().map(move |column| row.map_or(Cell::Null, |row| column[row].clone()))
}

pub const JOIN_TYPES: [JoinType; 6] =
    [JoinType::Inner, JoinType::Left, JoinType::Right, JoinType::Full, JoinType::Semi, JoinType::Anti];

/// Two batches whose first columns are their keys.
pub struct Sides<'a> {
    pub left: &'a Input,
    pub right: &'a Input,
    pub keys: usize,
}

impl Sides<'_> {
    #[track_caller]
    pub fn check(&self, rig: &Rig, types: &[JoinType]) {
        let on = self.left.names(self.keys);
        for &how in types {
            self.assert_result(
                join(&self.left.on_device, &self.right.on_device, &on, how, &rig.ctx, &rig.out),
                how,
                &rig.ctx,
            );
        }
    }

    #[track_caller]
    pub fn assert_result(&self, found: Result<DeviceRecordBatch>, how: JoinType, ctx: &ExecContext) {
        use JoinType::*;
        let (found, keys) = (found.unwrap().to_host(ctx).unwrap(), self.keys);
        let (left, right) = (Table::of(&self.left.host), Table::of(&self.right.host).columns);
        let mut groups = groups_of(&right[..keys], 0..self.right.rows());
        groups.retain(|key, _| !key.contains(&Cell::Null));
        let matches = |row| groups.get(&key_at(&left.columns[..keys], row)).map_or(&[][..], Vec::as_slice);
        if let Semi | Anti = how {
            let kept = (0..self.left.rows()).filter(|&row| matches(row).is_empty() == (how == Anti));
            return Table::of(&found).assert_is(&left.pick(kept.map(Some)));
        }

        let (mut pairs, mut is_matched) = (vec![], vec![false; self.right.rows()]);
        for row in 0..self.left.rows() {
            let others = matches(row);
            pairs.extend(others.iter().map(|&other| (Some(row), Some(other))));
            pairs.extend((others.is_empty() && matches!(how, Left | Full)).then_some((Some(row), None)));
            others.iter().for_each(|&other| is_matched[other] = true);
        }
        let unmatched = (0..self.right.rows()).filter(|&row| !is_matched[row] && matches!(how, Right | Full));
        pairs.extend(unmatched.map(|row| (None, Some(row))));
        let left = &left.columns;
        let cells_of = |(a, b): (Option<usize>, Option<usize>)| -> Vec<Cell> {
            let (own, other) = (row_at(&left[keys..], a), row_at(&right[keys..], b));
            match (how, a) {
                (Right, _) => own.chain(row_at(&right, b)).collect(),
                (_, Some(_)) => row_at(&left[..keys], a).chain(own).chain(other).collect(),
                (_, None) => row_at(&right[..keys], b).chain(own).chain(other).collect(),
            }
        };
        let mut expected: Vec<_> = pairs.into_iter().map(cells_of).collect();
        expected.sort_unstable();

        let (mut fields, others) = (fields_of(&self.left.host), fields_of(&self.right.host));
        let about = format!(
            "{how:?} join of {} and {} rows by {:?}",
            self.left.rows(),
            self.right.rows(),
            &fields[..keys]
        );
        fields.drain(..if how == Right { keys } else { 0 });
        for (name, data_type) in others.into_iter().skip(if how == Right { 0 } else { keys }) {
            let suffix = if fields.iter().any(|(taken, _)| *taken == name) { "_right" } else { "" };
            fields.push((name + suffix, data_type));
        }
        assert_eq!((fields_of(&found), found.num_rows()), (fields, expected.len()), "{about}");
        for (found, expected) in rows_of(&found).iter().zip(&expected) {
            assert_eq!(found, expected, "{about}");
        }
    }
}

/// The first columns are the keys.
#[track_caller]
pub fn check_distinct(rig: &Rig, input: &Input, keys: usize) {
    let table = Table::of(&input.host);
    let expected = table.pick(first_rows(&table.columns[..keys]).into_iter().map(Some));
    rig.assert_rows(distinct(&input.on_device, &input.names(keys), &rig.ctx, &rig.out), &expected);
}

/// Encodes the first column.
#[track_caller]
pub fn check_encode(rig: &Rig, input: &Input) {
    let (found, own) =
        (rig.download(encode(&input.on_device.columns()[0], &rig.ctx, &rig.out)), input.host.column(0));
    let (found, about) =
        (found.as_dictionary::<Int32Type>(), format!("{} rows of {}", own.len(), own.data_type()));
    let (mut numbers, mut values) = (HashMap::new(), vec![]);
    let number = |cell: Cell| {
        (cell != Cell::Null).then(|| {
            *numbers.entry(as_key(&cell)).or_insert_with(|| {
                values.push(cell);
                values.len() as i32 - 1
            })
        })
    };
    let keys: Int32Array = cells(own).into_iter().map(number).collect();
    assert_eq!(found.values().data_type(), own.data_type());
    assert!(*found.keys() == keys, "the keys of {about}");
    assert!(cells(found.values()) == values, "the values of {about}");
}

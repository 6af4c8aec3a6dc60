//! Rows as plain values, so that a test can pick, concatenate and sort them without arrow-rs's kernels. The host device calls
//! those kernels, so comparing it with them would prove nothing.

use std::cmp::Ordering;

use arrow_buffer::i256;

use crate::support::*;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cell {
    Null,
    Integer(i256),
    /// The bits of an `f64`.
    Float(u64),
    Bytes(Vec<u8>),
    Items(Vec<Cell>),
}

impl Cell {
    pub fn float(&self) -> Option<f64> {
        if let Self::Float(bits) = self { Some(f64::from_bits(*bits)) } else { None }
    }

    pub fn is_nan(&self) -> bool {
        self.float().is_some_and(f64::is_nan)
    }

    /// As IEEE 754 compares floats. Neither is null.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        self.float().map_or(Some(self.cmp(other)), |float| float.partial_cmp(&other.float()?))
    }

    /// The order of a sort.
    pub fn order(&self, other: &Self, options: SortOptions) -> Ordering {
        let group = |cell: &Self| match cell {
            Self::Null if options.nulls_first => 0,
            Self::Null => 3,
            _ => 1 + u8::from(cell.is_nan()),
        };
        let (first, second) = if options.descending { (other, self) } else { (self, other) };
        group(self).cmp(&group(other)).then_with(|| first.compare(second).unwrap_or(Ordering::Equal))
    }
}

pub fn cells(array: &dyn Array) -> Vec<Cell> {
    use DataType::*;
    let items = |items: Option<ArrayRef>| items.map_or(Cell::Null, |items| Cell::Items(cells(&items)));
    let bytes = |bytes: Option<&[u8]>| bytes.map_or(Cell::Null, |bytes| Cell::Bytes(bytes.to_vec()));
    let text = |text: Option<&str>| bytes(text.map(str::as_bytes));
    let each = |cell: &dyn Fn(usize) -> Cell| {
        (0..array.len()).map(|row| if array.is_null(row) { Cell::Null } else { cell(row) }).collect()
    };
    match array.data_type() {
        Null => vec![Cell::Null; array.len()],
        Boolean => each(&|row| Cell::Integer(i32::from(array.as_boolean().value(row)).into())),
        Utf8 => array.as_string::<i32>().iter().map(text).collect(),
        LargeUtf8 => array.as_string::<i64>().iter().map(text).collect(),
        Utf8View => array.as_string_view().iter().map(text).collect(),
        Binary => array.as_binary::<i32>().iter().map(bytes).collect(),
        LargeBinary => array.as_binary::<i64>().iter().map(bytes).collect(),
        BinaryView => array.as_binary_view().iter().map(bytes).collect(),
        FixedSizeBinary(_) => array.as_fixed_size_binary().iter().map(bytes).collect(),
        List(_) => array.as_list::<i32>().iter().map(items).collect(),
        LargeList(_) => array.as_list::<i64>().iter().map(items).collect(),
        ListView(_) => array.as_list_view::<i32>().iter().map(items).collect(),
        LargeListView(_) => array.as_list_view::<i64>().iter().map(items).collect(),
        FixedSizeList(..) => array.as_fixed_size_list().iter().map(items).collect(),
        Map(..) => each(&|row| Cell::Items(cells(&array.as_map().value(row)))),
        Struct(_) => {
            let fields: Vec<_> = array.as_struct().columns().iter().map(|field| cells(field)).collect();
            each(&|row| Cell::Items(fields.iter().map(|field| field[row].clone()).collect()))
        }
        Union(..) => each(&|row| match cells(&array.as_union().value(row)).remove(0) {
            Cell::Null => Cell::Null,
            value => Cell::Items(vec![Cell::Integer(i32::from(array.as_union().type_id(row)).into()), value]),
        }),
        Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            let (keys, values) = (cells(dictionary.keys()), cells(dictionary.values()));
            each(&|row| match keys[row] {
                Cell::Integer(key) => values[key.as_i128() as usize].clone(),
                _ => unreachable!(),
            })
        }
        RunEndEncoded(..) => downcast_run_array!(
            array => {
                let values = cells(array.values());
                each(&|row| values[array.get_physical_index(row)].clone())
            }
            _ => unreachable!()
        ),
        fixed => {
            let (data, width) = (array.to_data(), fixed.primitive_width().unwrap());
            each(&|row| number(fixed, &data.buffers()[0][(data.offset() + row) * width..][..width]))
        }
    }
}

fn number(data_type: &DataType, bytes: &[u8]) -> Cell {
    use arrow_schema::IntervalUnit::*;
    let parts =
        |parts: &[&[u8]]| Cell::Items(parts.iter().map(|part| number(&DataType::Int64, part)).collect());
    let float = |float: f64| Cell::Float(float.to_bits());
    match data_type {
        DataType::Float16 => float(half::f16::from_le_bytes(bytes.try_into().unwrap()).into()),
        DataType::Float32 => float(f32::from_le_bytes(bytes.try_into().unwrap()).into()),
        DataType::Float64 => float(f64::from_le_bytes(bytes.try_into().unwrap())),
        DataType::Interval(DayTime) => parts(&[&bytes[..4], &bytes[4..]]),
        DataType::Interval(MonthDayNano) => parts(&[&bytes[..4], &bytes[4..8], &bytes[8..]]),
        _ => {
            let is_negative = !data_type.is_unsigned_integer() && bytes[bytes.len() - 1] >= 0x80;
            let mut wide = [if is_negative { 0xff } else { 0 }; 32];
            wide[..bytes.len()].copy_from_slice(bytes);
            Cell::Integer(i256::from_le_bytes(wide))
        }
    }
}

/// What a batch holds.
#[derive(Clone)]
pub struct Table {
    schema: Arc<Schema>,
    rows: usize,
    pub columns: Vec<Vec<Cell>>,
}

impl Table {
    pub fn of(batch: &RecordBatch) -> Self {
        let columns = batch.columns().iter().map(|column| cells(column)).collect();
        Self { schema: batch.schema(), rows: batch.num_rows(), columns }
    }

    /// `None` picks a row of nulls.
    pub fn pick(&self, rows: impl IntoIterator<Item = Option<usize>>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let pick = |column: &Vec<Cell>| {
            rows.iter().map(|row| row.map_or(Cell::Null, |row| column[row].clone())).collect()
        };
        Self {
            schema: self.schema.clone(),
            rows: rows.len(),
            columns: self.columns.iter().map(pick).collect(),
        }
    }

    pub fn followed_by(mut self, other: Self) -> Self {
        self.rows += other.rows;
        self.columns.iter_mut().zip(other.columns).for_each(|(column, more)| column.extend(more));
        self
    }

    #[track_caller]
    pub fn assert_is(&self, expected: &Self) {
        assert_eq!((&self.schema, self.rows), (&expected.schema, expected.rows));
        for ((found, expected), field) in self.columns.iter().zip(&expected.columns).zip(self.schema.fields())
        {
            if let Some(row) = (0..self.rows).find(|&row| found[row] != expected[row]) {
                panic!("row {row} of {} in {field} is {:?}, not {:?}", self.rows, found[row], expected[row]);
            }
        }
    }
}

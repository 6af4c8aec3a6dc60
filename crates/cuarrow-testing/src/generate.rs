//! Random host arrays of every data type.

use std::sync::Arc;

use arrow_array::{ArrayRef, BinaryViewArray, RecordBatch, RecordBatchOptions, StringViewArray, make_array};
use arrow_buffer::{Buffer, MutableBuffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, IntervalUnit, SchemaRef, TimeUnit, UnionFields, UnionMode};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Every kind of Arrow type, alone and then inside each kind of container.
pub fn data_types() -> Vec<DataType> {
    use DataType::*;
    use TimeUnit::*;
    let flat = [
        vec![
            Null, Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32,
            Float64,
        ],
        vec![Date32, Date64, Time32(Second), Time32(Millisecond), Time64(Microsecond), Time64(Nanosecond)],
        vec![Timestamp(Second, None), Timestamp(Nanosecond, Some("+01:00".into())), Duration(Millisecond)],
        [IntervalUnit::YearMonth, IntervalUnit::DayTime, IntervalUnit::MonthDayNano].map(Interval).to_vec(),
        vec![Decimal32(9, 2), Decimal64(18, -3), Decimal128(38, 10), Decimal256(76, 0)],
        vec![
            Binary,
            LargeBinary,
            BinaryView,
            Utf8,
            LargeUtf8,
            Utf8View,
            FixedSizeBinary(3),
            FixedSizeBinary(0),
        ],
        [Int8, Int64, UInt8, UInt16, UInt32, UInt64].map(|key| Dictionary(key.into(), Utf8.into())).to_vec(),
        vec![
            Struct(Default::default()),
            FixedSizeList(field("item", &Int32), 0),
            run_end_encoded(Int16, &Utf8),
            run_end_encoded(Int64, &Utf8),
        ],
    ];
    let once: Vec<_> = [Null, Boolean, Int64, Utf8, Utf8View].iter().flat_map(nested_types_of).collect();
    let twice = nested_types_of(&Utf8).into_iter().flat_map(|inner| nested_types_of(&inner));
    flat.into_iter().flatten().chain(once).chain(twice).collect()
}

fn field(name: &str, data_type: &DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type.clone(), true))
}

fn run_end_encoded(ends: DataType, values: &DataType) -> DataType {
    DataType::RunEndEncoded(Arc::new(Field::new("run_ends", ends, false)), field("values", values))
}

fn nested_types_of(inner: &DataType) -> Vec<DataType> {
    use DataType::*;
    let item = field("item", inner);
    let pair = Struct(vec![Arc::new(Field::new("key", Utf8, false)), field("value", inner)].into());
    let either: UnionFields = [(7, field("flag", &Boolean)), (2, item.clone())].into_iter().collect();
    let mut containers = vec![
        List(item.clone()),
        LargeList(item.clone()),
        ListView(item.clone()),
        LargeListView(item.clone()),
        FixedSizeList(item.clone(), 3),
        Struct(vec![item, field("flag", &Boolean)].into()),
        Map(Arc::new(Field::new("entries", pair, false)), false),
        Union(either.clone(), UnionMode::Sparse),
        Union(either, UnionMode::Dense),
        run_end_encoded(Int32, inner),
    ];
    // Arrow's schemas cannot describe a dictionary directly inside another.
    if !matches!(inner, Dictionary(..)) {
        containers.push(Dictionary(Int16.into(), inner.clone().into()));
    }
    containers
}

/// Makes random arrays. With one release of cuarrow, the same seed always gives the same arrays.
///
/// Each array, and each child, is a slice of a longer one, so most have an offset and do not start on a byte
/// boundary.
///
/// ```
/// use cuarrow_testing::{Generator, data_types};
///
/// let mut generator = Generator::new(1).null_share(0.5);
/// for data_type in data_types() {
///     assert_eq!(generator.array(&data_type, 10).data_type(), &data_type);
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Generator {
    random: SmallRng,
    null_share: f64,
}

impl Generator {
    /// A generator that makes a fifth of the rows null.
    pub fn new(seed: u64) -> Self {
        Self { random: SmallRng::seed_from_u64(seed), null_share: 0.2 }
    }

    /// The share of rows to make null, wherever the type and field allow: 0 for none, 1 for all.
    #[must_use]
    pub fn null_share(mut self, share: f64) -> Self {
        self.null_share = share;
        self
    }

    /// An array of `len` rows.
    ///
    /// # Panics
    ///
    /// If arrow-rs cannot make such an array.
    pub fn array(&mut self, data_type: &DataType, len: usize) -> ArrayRef {
        self.sliced(data_type, len, true)
    }

    /// A batch of `rows` rows.
    ///
    /// # Panics
    ///
    /// If arrow-rs cannot make such a batch.
    pub fn batch(&mut self, schema: &SchemaRef, rows: usize) -> RecordBatch {
        let columns =
            schema.fields().iter().map(|field| self.sliced(field.data_type(), rows, field.is_nullable()));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options).expect("a valid batch")
    }

    fn sliced(&mut self, data_type: &DataType, len: usize, nullable: bool) -> ArrayRef {
        let (before, after) = (self.random.random_range(0..12), self.random.random_range(0..3));
        make_array(self.unsliced(data_type, before + len + after, nullable)).slice(before, len)
    }

    fn child(&mut self, field: &Field, len: usize) -> ArrayData {
        self.sliced(field.data_type(), len, field.is_nullable()).to_data()
    }

    fn unsliced(&mut self, data_type: &DataType, len: usize, nullable: bool) -> ArrayData {
        use DataType::*;
        let width = if matches!(data_type, LargeBinary | LargeUtf8 | LargeList(_) | LargeListView(_)) {
            8
        } else {
            4
        };
        let (buffers, children) = match data_type {
            Null => (vec![], vec![]),
            Boolean => (vec![self.bytes(len.div_ceil(8))], vec![]),
            FixedSizeBinary(width) => (vec![self.bytes(len * *width as usize)], vec![]),
            Binary | LargeBinary | Utf8 | LargeUtf8 => {
                let words = self.words(len);
                (
                    vec![offsets(words.iter().map(String::len), width), words.concat().into_bytes().into()],
                    vec![],
                )
            }
            Utf8View => (
                ArrayData::from(StringViewArray::from_iter_values(self.words(len))).buffers().to_vec(),
                vec![],
            ),
            BinaryView => (
                ArrayData::from(BinaryViewArray::from_iter_values(self.words(len))).buffers().to_vec(),
                vec![],
            ),
            List(item) | LargeList(item) | Map(item, _) => {
                let sizes = self.numbers(len, 4);
                (vec![offsets(sizes.iter().copied(), width)], vec![self.child(item, sizes.iter().sum())])
            }
            ListView(item) | LargeListView(item) => {
                let (starts, sizes) = (self.numbers(len, len + 1), self.numbers(len, 4));
                (vec![integers(starts, width), integers(sizes, width)], vec![self.child(item, len + 3)])
            }
            FixedSizeList(item, size) => (vec![], vec![self.child(item, len * *size as usize)]),
            Struct(fields) => (vec![], fields.iter().map(|field| self.child(field, len)).collect()),
            Union(fields, mode) => self.union(fields, *mode, len),
            Dictionary(key, values) => {
                let keys = integers(self.numbers(len, 9), key.primitive_width().expect("an integer key"));
                (vec![keys], vec![self.sliced(values, 9, nullable).to_data()])
            }
            RunEndEncoded(ends, values) => {
                let at: Vec<_> =
                    (1..=len).filter(|&row| row == len || self.random.random_bool(0.4)).collect();
                let (runs, width) = (at.len(), ends.data_type().primitive_width().expect("integer run ends"));
                let ends =
                    ArrayData::builder(ends.data_type().clone()).len(runs).add_buffer(integers(at, width));
                (vec![], vec![ends.build().expect("valid run ends"), self.child(values, runs)])
            }
            _ => (vec![self.bytes(len * data_type.primitive_width().expect("a fixed width"))], vec![]),
        };
        let nulls = (nullable && !matches!(data_type, Null | Union(..) | RunEndEncoded(..))).then(|| {
            (0..len).map(|_| self.random.random::<f64>() >= self.null_share).collect::<NullBuffer>()
        });
        let builder =
            ArrayData::builder(data_type.clone()).len(len).nulls(nulls).buffers(buffers).child_data(children);
        builder.build().expect("a valid array")
    }

    fn union(&mut self, fields: &UnionFields, mode: UnionMode, len: usize) -> (Vec<Buffer>, Vec<ArrayData>) {
        let (picks, ids) =
            (self.numbers(len, fields.len()), fields.iter().map(|(id, _)| id).collect::<Vec<_>>());
        let mut buffers = vec![picks.iter().map(|&pick| ids[pick]).collect()];
        let mut lens = vec![len; ids.len()];
        if mode == UnionMode::Dense {
            lens.fill(0);
            let next = |&pick: &usize| {
                lens[pick] += 1;
                lens[pick] - 1
            };
            buffers.push(integers(picks.iter().map(next), 4));
        }
        (buffers, fields.iter().zip(lens).map(|((_, field), len)| self.child(field, len)).collect())
    }

    fn bytes(&mut self, len: usize) -> Buffer {
        let mut bytes = MutableBuffer::from_len_zeroed(len);
        self.random.fill(bytes.as_slice_mut());
        bytes.into()
    }

    fn numbers(&mut self, count: usize, below: usize) -> Vec<usize> {
        (0..count).map(|_| self.random.random_range(0..below)).collect()
    }

    /// Random strings, some shorter and some longer than the twelve bytes that a view holds inline.
    fn words(&mut self, count: usize) -> Vec<String> {
        const LETTERS: [char; 8] = ['a', 'b', 'c', 'x', 'y', ' ', 'é', '語'];
        let lens = self.numbers(count, 20);
        lens.into_iter()
            .map(|len| self.numbers(len, LETTERS.len()).into_iter().map(|at| LETTERS[at]).collect())
            .collect()
    }
}

fn integers(values: impl IntoIterator<Item = usize>, width: usize) -> Buffer {
    let mut bytes = MutableBuffer::new(0);
    values.into_iter().for_each(|value| bytes.extend_from_slice(&value.to_le_bytes()[..width]));
    bytes.into()
}

fn offsets(sizes: impl Iterator<Item = usize>, width: usize) -> Buffer {
    let ends = sizes.scan(0, |end, size| {
        *end += size;
        Some(*end)
    });
    integers([0].into_iter().chain(ends), width)
}

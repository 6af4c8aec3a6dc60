//! Inputs for the operations that group, join and rank rows.

use arrow_buffer::{MutableBuffer, NullBuffer, i256};
use arrow_data::ArrayData;

use crate::support::*;

/// The same rows on the host and on the device.
#[derive(Clone)]
pub struct Input {
    pub host: RecordBatch,
    pub on_device: DeviceRecordBatch,
}

impl Input {
    /// The columns are named `c0`, `c1` and so on.
    pub fn new(rig: &Rig, columns: &[ArrayRef]) -> Self {
        Self::of(rig, batch_of(columns))
    }

    pub fn of(rig: &Rig, host: RecordBatch) -> Self {
        Self { on_device: rig.upload_batch(&host), host }
    }

    /// Leaves out the first three rows, so that the others are at an odd offset.
    pub fn sliced(rig: &Rig, columns: &[ArrayRef]) -> Self {
        Self::new(rig, columns).slice(3, columns[0].len() - 3)
    }

    pub fn slice(&self, first: usize, rows: usize) -> Self {
        Self { host: self.host.slice(first, rows), on_device: self.on_device.slice(first, rows).unwrap() }
    }

    pub fn rows(&self) -> usize {
        self.host.num_rows()
    }

    /// The names of the first columns.
    pub fn names(&self, count: usize) -> Vec<&str> {
        self.host.schema_ref().fields()[..count].iter().map(|field| field.name().as_str()).collect()
    }
}

/// A GPU chooses its method by the number of rows. The host device has one method, and is slow in a debug build.
pub fn rows_for_device(device: &Device, on_host: usize, on_gpu: usize) -> usize {
    if device.cuda_ordinal().is_some() { on_gpu } else { on_host }
}

/// An array of a type with a fixed width, which stores these integers. The bytes under its nulls differ.
pub fn stored(data_type: &DataType, values: impl IntoIterator<Item = Option<impl Into<i256>>>) -> ArrayRef {
    let (width, mut bytes, mut validity) =
        (data_type.primitive_width().unwrap(), MutableBuffer::new(0), vec![]);
    for value in values {
        validity.push(value.is_some());
        let value = value.map_or_else(|| i256::from(validity.len() as i64), Into::into);
        bytes.extend_from_slice(&value.to_le_bytes()[..width]);
    }
    let builder = ArrayData::builder(data_type.clone()).len(validity.len()).add_buffer(bytes.into());
    make_array(builder.nulls(Some(NullBuffer::from(validity))).build().unwrap())
}

pub fn int64s(values: impl IntoIterator<Item = impl Into<Option<i64>>>) -> ArrayRef {
    stored(&DataType::Int64, values.into_iter().map(Into::into))
}

pub fn floats(values: impl IntoIterator<Item = impl Into<Option<f64>>>) -> ArrayRef {
    Arc::new(values.into_iter().map(Into::into).collect::<Float64Array>())
}

pub fn texts(values: impl IntoIterator<Item = Option<impl AsRef<str>>>) -> ArrayRef {
    Arc::new(values.into_iter().collect::<StringArray>())
}

pub fn row_numbers(rows: usize) -> ArrayRef {
    int64s(0..rows as i64)
}

pub fn cast_to(array: &dyn Array, data_type: &DataType) -> ArrayRef {
    arrow_cast::cast(array, data_type).unwrap()
}

pub fn dictionary_of(key: DataType, values: DataType) -> DataType {
    DataType::Dictionary(key.into(), values.into())
}

pub fn picked(array: &dyn Array, rows: impl IntoIterator<Item = usize>) -> ArrayRef {
    let rows = UInt32Array::from_iter_values(rows.into_iter().map(|row| row as u32));
    match array.data_type() {
        // arrow-rs loses the length of arrays of this type.
        DataType::FixedSizeBinary(0) => {
            let nulls = rows.values().iter().map(|&row| array.is_valid(row as usize)).collect();
            let builder = ArrayData::builder(array.data_type().clone()).len(rows.len()).nulls(Some(nulls));
            make_array(builder.add_buffer(MutableBuffer::new(0).into()).build().unwrap())
        }
        _ => arrow_select::take::take(array, &rows, None).unwrap(),
    }
}

/// Makes columns of one length, the same ones every time.
pub struct ColumnMaker {
    rows: usize,
    random: SmallRng,
}

impl ColumnMaker {
    pub fn of(rows: usize) -> Self {
        Self { rows, random: SmallRng::seed_from_u64(rows as u64) }
    }

    /// A value for each row, of which this share is null.
    pub fn each<T>(
        &mut self,
        nulls: f64,
        mut value: impl FnMut(usize, &mut SmallRng) -> T,
    ) -> Vec<Option<T>> {
        let random = &mut self.random;
        (0..self.rows).map(|row| Some(value(row, random)).filter(|_| !random.random_bool(nulls))).collect()
    }

    /// Each row is one of the pool's.
    pub fn drawn_from(&mut self, pool: &dyn Array) -> ArrayRef {
        picked(pool, (0..self.rows).map(|_| self.random.random_range(0..pool.len())))
    }

    /// Each row is one of `count` generated values.
    pub fn repeating(&mut self, data_type: &DataType, count: usize, nulls: f64) -> ArrayRef {
        let pool = Generator::new(self.random.random()).null_share(nulls).array(data_type, count);
        self.drawn_from(&pool)
    }

    pub fn generated(&mut self, data_type: &DataType, nulls: f64) -> ArrayRef {
        Generator::new(self.random.random()).null_share(nulls).array(data_type, self.rows)
    }

    /// `Int64` values from zero up to `limit`.
    pub fn below(&mut self, limit: i64, nulls: f64) -> ArrayRef {
        int64s(self.each(nulls, |_, random| random.random_range(0..limit)))
    }

    /// Numbers of both signs, if the type has them, small enough that a sum of 65,536 of them fits.
    pub fn summable(&mut self, data_type: &DataType, nulls: f64) -> ArrayRef {
        use DataType::*;
        let bits: u8 = match data_type {
            Boolean => return self.generated(data_type, nulls),
            Dictionary(..) => return cast_to(&self.below(50, nulls), data_type),
            Float16 | Float32 | Float64 => {
                let values = self.each(nulls, |_, random| random.random_range(-100.0..1000.0));
                return cast_to(&floats(values), data_type);
            }
            Decimal32(..) => 13,
            Decimal64(..) => 43,
            Decimal128(..) => 110,
            Decimal256(..) => 230,
            _ => 46,
        };
        let values = self.each(nulls, |_, random| {
            let value = i256::from_parts(random.random(), random.random()) >> (255 - bits);
            if data_type.is_unsigned_integer() { value.wrapping_abs() } else { value }
        });
        stored(data_type, values)
    }
}

/// Spreads small numbers over all 64 bits. No two get the same result.
pub fn scattered(number: usize) -> i64 {
    (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) as i64
}

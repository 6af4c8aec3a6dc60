//! Column operations on 2^27 rows, timed as `peers/cub.cu` and `peers/arrays.py` are.
//!
//! Each figure is the median of 15 whole calls, each with its allocations and a wait for the stream. Its share is the
//! bytes of the inputs and the result over that time, as a part of a copy's rate. Words on the command line pick rows.

mod common;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;
use std::{env, iter};

use cuarrow::arrow::array::AsArray;
use cuarrow::arrow::compute::{SortOptions, concat_batches, filter_record_batch};
use cuarrow::arrow::datatypes::{DataType, Field, Schema};
use cuarrow::compute::{Elementwise, concat, evaluate, filter, sort_indices, sum, take};
use cuarrow::prelude::*;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use self::common::{device, report};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROWS: usize = 1 << 27;

fn median_us<T>(runs: usize, mut work: impl FnMut() -> Result<T>) -> Result<f64> {
    let mut time = || {
        let start = Instant::now();
        work().map(|_| start.elapsed().as_secs_f64() * 1e6)
    };
    time()?;
    let mut samples = iter::repeat_with(time).take(runs).collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[runs / 2])
}

fn bytes(arrays: &[DeviceArray]) -> usize {
    arrays.iter().flat_map(|array| array.buffers().iter().chain(array.validity())).map(Buffer::len).sum()
}

fn batch_of(columns: Vec<DeviceArray>) -> Result<DeviceRecordBatch> {
    let fields =
        columns.iter().zip('a'..).map(|(column, name)| Field::new(name, column.data_type().clone(), true));
    Ok(DeviceRecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns)?)
}

struct Bench {
    ctx: ExecContext,
    out: Pool,
    /// The numbers of the rows.
    rows: DeviceArray,
    /// The bytes that a copy reads and writes in a microsecond.
    copy_rate: f64,
    words: Vec<String>,
}

impl Bench {
    fn new(device: &Device) -> Result<Self> {
        let (ctx, out) = (ExecContext::new(device)?, Pool::new(device)?);
        let nothing = DeviceArray::try_new(DataType::Null, ROWS, None, [], [])?;
        let rows = sort_indices(&nothing, &[SortOptions::default()], &ctx, &out)?;
        let words = env::args().skip(1).filter(|word| word.starts_with(char::is_alphabetic)).collect();
        let mut bench = Self { ctx, out, rows, copy_rate: 0.0, words };
        let values = bench.random(0, "bits", DataType::Int64)?;
        let copy = || Ok(values.buffers()[0].copy(&bench.ctx, &bench.out).and(bench.ctx.synchronize())?);
        let us = median_us(15, copy)?;
        bench.copy_rate = (16 * ROWS) as f64 / us;
        report("copy", "a copy of 1 GiB on the GPU", "cuarrow", bench.copy_rate / 1e3, "GB/s");
        Ok(bench)
    }

    /// A column that is a function of 64 random `bits`, which are the peers' for the seed 0.
    fn random(&self, seed: u32, formula: &str, data_type: DataType) -> Result<DeviceArray> {
        let expression = format!(
            "[](u64 x) {{ x *= 0x9E3779B97F4A7C15ull; x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull; \
             x = (x ^ x >> 27) * 0x94D049BB133111EBull; u64 bits = x ^ x >> 31; return {formula}; }}\
             (row + 1 + ({seed}ull << 32))"
        );
        // SAFETY: it is unsigned arithmetic, and no formula divides by zero.
        let function = unsafe { Elementwise::new(&[("row", DataType::UInt32)], &expression, data_type) }?;
        Ok(function.apply(&[&self.rows], &self.ctx, &self.out)?)
    }

    fn wants(&self, name: &str) -> bool {
        self.words.is_empty() || self.words.iter().any(|word| name.contains(word))
    }

    /// `read` is the size of the inputs.
    fn time(
        &self,
        [benchmark, name, who]: [&str; 3],
        read: usize,
        work: impl Fn() -> cuarrow::Result<Vec<DeviceArray>>,
    ) -> Result<()> {
        if self.wants(name) {
            let moved = (read + bytes(&work()?)) as f64;
            let runs = if moved < 1e6 { 1001 } else { 15 };
            let us =
                median_us(runs, || Ok(work().and_then(|result| self.ctx.synchronize().map(|()| result))?))?;
            report(benchmark, name, who, us, "µs");
            report(benchmark, name, who, 100.0 * moved / us / self.copy_rate, "% of a copy");
        }
        Ok(())
    }

    fn columns(&self, has_nulls: bool) -> Result<()> {
        let (ctx, out, options) = (&self.ctx, &self.out, [SortOptions::default()]);
        let column = |seed, formula: &str, data_type: DataType| -> Result<DeviceArray> {
            let values = self.random(seed, formula, data_type.clone())?;
            let valid =
                has_nulls.then(|| self.random(seed + 100, "bits % 10 > 0", DataType::Boolean)).transpose()?;
            Ok(DeviceArray::try_new(
                data_type,
                ROWS,
                valid.map(|valid| valid.buffers()[0].clone()),
                values.buffers().to_vec(),
                [],
            )?)
        };
        let who = if has_nulls { "cuarrow, 10% nulls" } else { "cuarrow" };
        let time = |name: &str, inputs: &[&DeviceArray], work: &dyn Fn() -> cuarrow::Result<DeviceArray>| {
            let read = bytes(&inputs.iter().copied().cloned().collect::<Vec<_>>());
            self.time(["operations", name, who], read, || Ok(vec![work()?]))
        };
        let (values, small) =
            (column(0, "bits", DataType::Int64)?, column(0, "bits % 1000000", DataType::Int64)?);
        let mask = self.random(0, "bits % 2", DataType::Boolean)?;
        let indices = self.random(0, &format!("bits % {ROWS}"), DataType::UInt32)?;
        time("filter Int64, half kept", &[&values, &mask], &|| filter(&values, &mask, ctx, out))?;
        // The sum of full-range values overflows. These take the same bytes.
        time("sum", &[&small], &|| sum(&small, ctx, out))?;
        time("random take", &[&values, &indices], &|| take(&values, &indices, ctx, out))?;
        time("sort, full-range keys", &[&values], &|| sort_indices(&values, &options, ctx, out))?;
        time("sort, keys under 10^6", &[&small], &|| sort_indices(&small, &options, ctx, out))?;

        let floats = batch_of(
            (1..5).map(|seed| column(seed, "bits * 0x1p-64", DataType::Float64)).collect::<Result<_>>()?,
        )?;
        let expr = (col("a") * col("b") + col("c")).gt(col("d"));
        time("`a * b + c > d` on Float64", &floats.columns().iter().collect::<Vec<_>>(), &|| {
            evaluate(&expr, &floats, ctx, out)
        })?;

        let (few, mask) = (batch_of(vec![values.slice(0, 1000)?; 16])?, mask.slice(0, 1000)?);
        let name = format!("1,000 rows of 16 columns{}", if has_nulls { ", 10% nulls" } else { "" });
        self.time(["filters", &name, "cuarrow"], 16 * 8 * 1000, || {
            Ok(filter(&few, &mask, ctx, out)?.columns().to_vec())
        })
    }

    fn flights(&self, file: File) -> Result<()> {
        let (ctx, out) = (&self.ctx, &self.out);
        let batches = ParquetRecordBatchReaderBuilder::try_new(file)?
            .build()?
            .collect::<std::result::Result<Vec<_>, _>>()?;
        let once = concat_batches(&batches[0].schema(), &batches)?;
        let flights = concat([&DeviceRecordBatch::from_host(&once, ctx, out)?; 100], ctx, out)?;
        let on_host = concat_batches(&once.schema(), [&once; 100])?;
        let half = self.random(0, "bits % 2", DataType::Boolean)?.slice(0, flights.num_rows())?;
        let late = evaluate(&col("dep_delay").gt(lit(60)), &flights, ctx, out)?;
        for (name, mask) in
            [("the flights x 100, half kept", half), ("the flights x 100, those that left late", late)]
        {
            self.time(["filters", name, "cuarrow"], bytes(flights.columns()), || {
                Ok(filter(&flights, &mask, ctx, out)?.columns().to_vec())
            })?;
            let mask = mask.to_host(ctx)?;
            let us = median_us(1, || Ok(filter_record_batch(&on_host, mask.as_boolean())?))?;
            report("filters", name, "arrow-rs on one core", us, "µs");
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let device = device()?;
    if device.cuda_ordinal().is_none() {
        eprintln!("skipped: operations are timed only on a GPU");
        return Ok(());
    }
    let bench = Bench::new(&device)?;
    bench.columns(false)?;
    bench.columns(true)?;
    match File::open("flights.parquet") {
        Ok(file) if bench.wants("flights") => bench.flights(file)?,
        Ok(_) => {}
        Err(error) => eprintln!("flights skipped: flights.parquet: {error}"),
    }
    Ok(())
}

//! What channels carry: small batches, a new process's first batch, and pipelines in which kernels write and read.
//!
//! In a pipeline, each 64 MiB batch is written by a kernel a column, sent to every reader with a window of 16, and
//! summed there by a kernel a column. The clock stops when every reader has answered with its total, which is checked.

mod common;

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, iter};

use cuarrow::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use cuarrow::compute::{Kernel, Values};
use cuarrow::prelude::*;

use self::common::{device, report};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 64 << 20;
const KERNELS: &str = r#"#include "cuarrow.cuh"
using namespace cuarrow;
extern "C" __global__ void fill(i64* values, i64 rows, i64 value) {
  for (i64 row = first_row(); row < rows; row += row_step()) values[row] = value;
}
extern "C" __global__ void add_up(Values<i64> values, u64* total) {
  u64 sum = 0;
  for (i64 row = first_row(); row < values.len; row += row_step()) sum += values[row];
  for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}"#;

fn main() -> Result<()> {
    let device = device()?;
    let ctx = ExecContext::new(&device)?;
    if env::args().any(|argument| argument == "--reader") {
        return read(&ctx);
    }
    let (folder, pool) = (tempfile::tempdir()?, Pool::new(&device)?);
    let listener = Listener::bind(folder.path().join("channel"))?;
    let mut bench =
        Bench { listener, pool, ctx, fill: Kernel::from_source("fill", KERNELS), readers: Vec::new() };
    bench.first_batches()?;
    bench.small_batches()?;
    if device.cuda_ordinal().is_some() {
        bench.through_the_host()?;
        for (readers, columns) in [(1, 16), (1, 10), (1, 100), (1, 1000), (8, 16), (32, 16)] {
            bench.pipeline(readers, columns)?;
        }
    }
    bench.readers.into_iter().try_for_each(|mut reader| Ok(reader.child.wait().map(drop)?))
}

/// A process that takes orders on its input, and answers each with a number.
struct Reader {
    child: Child,
    answers: io::Lines<BufReader<ChildStdout>>,
}

impl Reader {
    fn order(&mut self, order: &str, path: &std::path::Path) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().ok_or("no input")?, "{order} {}", path.display())?)
    }

    fn answer(&mut self) -> Result<usize> {
        Ok(self.answers.next().ok_or("a reader has ended")??.parse()?)
    }
}

fn read(ctx: &ExecContext) -> Result<()> {
    let add_up = Kernel::from_source("add_up", KERNELS);
    let total_of = |batches: &mut dyn Iterator<Item = cuarrow::Result<DeviceRecordBatch>>| -> Result<usize> {
        let mut total = BufferMut::zeroed(8, ctx, ctx.temp())?;
        for batch in batches {
            for column in batch?.columns() {
                let launch = add_up.launch(ctx).arg(Values::<i64>::try_new(column)?).arg(&mut total);
                // SAFETY: the arguments match, and the kernel adds to one word.
                unsafe { launch.run_over(column.len() / 8) }?;
            }
        }
        Ok(usize::from_ne_bytes(total.freeze().to_host(ctx)?[..].try_into()?))
    };
    println!("0");
    for line in io::stdin().lines() {
        let (line, start) = (line?, Instant::now());
        let answer = match line.split_once(' ').ok_or("no order")? {
            ("first", path) => Receiver::connect(path)?
                .next()
                .map(|_batch| start.elapsed().as_micros() as usize)
                .ok_or("no batch")?,
            ("count", path) => Receiver::connect(path)?.map_while(|batch| batch.ok()).count(),
            ("host", path) => {
                total_of(&mut IpcReader::builder().read(UnixStream::connect(path)?, ctx, ctx.temp())?)?
            }
            (_, path) => total_of(&mut Receiver::connect(path)?)?,
        };
        println!("{answer}");
    }
    Ok(())
}

struct Bench {
    listener: Listener,
    pool: Pool,
    ctx: ExecContext,
    fill: Kernel,
    readers: Vec<Reader>,
}

fn schema_of(columns: usize) -> SchemaRef {
    Arc::new(Schema::new(
        (0..columns)
            .map(|column| Field::new(format!("c{column}"), DataType::Int64, false))
            .collect::<Vec<_>>(),
    ))
}

impl Bench {
    /// Makes sure that so many readers have started CUDA.
    fn start_readers(&mut self, count: usize) -> Result<()> {
        let first = self.readers.len();
        for _ in first..count {
            let mut child = Command::new(env::current_exe()?)
                .arg("--reader")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?;
            self.readers.push(Reader {
                answers: BufReader::new(child.stdout.take().ok_or("no output")?).lines(),
                child,
            });
        }
        self.readers[first..].iter_mut().try_for_each(|reader| reader.answer().map(drop))
    }

    fn open(&mut self, reader: usize, order: &str, schema: &SchemaRef) -> Result<Sender> {
        self.readers[reader].order(order, self.listener.path())?;
        Ok(self.listener.accept()?.reply(schema.clone(), &self.ctx, &self.pool)?)
    }

    /// Zeros, or on a GPU a batch of ones that kernels are writing.
    fn batch(&self, schema: &SchemaRef, rows: usize) -> Result<DeviceRecordBatch> {
        let column = |_| -> Result<DeviceArray> {
            let values = match self.ctx.device().cuda_ordinal() {
                None => BufferMut::zeroed(8 * rows, &self.ctx, &self.pool)?,
                // SAFETY: the arguments match, and the kernel writes every row.
                Some(_) => unsafe {
                    let mut values = BufferMut::uninit(8 * rows, &self.ctx, &self.pool)?;
                    self.fill
                        .launch(&self.ctx)
                        .arg(&mut values)
                        .arg(rows)
                        .arg(1_i64)
                        .run_over(rows.div_ceil(4))?;
                    values
                },
            };
            Ok(DeviceArray::try_new(DataType::Int64, rows, None, [values.freeze()], [])?)
        };
        Ok(DeviceRecordBatch::try_new(
            schema.clone(),
            schema.fields().iter().map(column).collect::<Result<_>>()?,
        )?)
    }

    fn first_batches(&mut self) -> Result<()> {
        let (schema, mut times) = (schema_of(16), Vec::new());
        let batch = self.batch(&schema, 8192)?;
        self.start_readers(7)?;
        self.ctx.synchronize()?;
        for reader in 0..7 {
            let mut sender = self.open(reader, "first", &schema)?;
            sender.send(&batch)?;
            times.push(self.readers[reader].answer()?);
        }
        times.sort();
        let case = "from connecting to a new process's first 1 MiB";
        report("small batches", case, "cuarrow", times[3] as f64, "µs");
        Ok(())
    }

    fn small_batches(&mut self) -> Result<()> {
        const COUNT: usize = 100_000;
        for (case, columns) in [("one column of 1 KiB", 1), ("16 columns of 1 KiB", 16)] {
            let schema = schema_of(columns);
            let (batch, mut sender) = (self.batch(&schema, 128)?, self.open(0, "count", &schema)?);
            let start = Instant::now();
            (0..COUNT).try_for_each(|_| sender.send(&batch).map(drop))?;
            sender.finish()?;
            assert_eq!(self.readers[0].answer()?, COUNT);
            report(
                "small batches",
                case,
                "cuarrow",
                COUNT as f64 / start.elapsed().as_secs_f64(),
                "batches/s",
            );
        }
        Ok(())
    }

    fn pipeline(&mut self, readers: usize, columns: usize) -> Result<()> {
        let (schema, rows) = (schema_of(columns), BATCH / 8 / columns);
        self.start_readers(readers)?;
        // The first round loads the kernels and grows the pool. Each maps its chunks anew.
        for seconds in [0.1, 1.0] {
            let mut senders =
                (0..readers).map(|reader| self.open(reader, "sum", &schema)).collect::<Result<Vec<_>>>()?;
            let (start, mut sent) = (Instant::now(), 0);
            while start.elapsed() < Duration::from_secs_f64(seconds) {
                let batch = self.batch(&schema, rows)?;
                senders.iter_mut().try_for_each(|sender| sender.send(&batch).map(drop))?;
                sent += 1;
            }
            senders.into_iter().try_for_each(Sender::finish)?;
            for reader in &mut self.readers[..readers] {
                assert_eq!(reader.answer()?, sent * rows * columns);
            }
            if seconds == 1.0 {
                report_pipeline("cuarrow", columns, readers, sent, start);
            }
        }
        Ok(())
    }

    /// The same work, with each batch downloaded, written to a socket as Arrow IPC, and uploaded.
    fn through_the_host(&mut self) -> Result<()> {
        let (schema, rows, path) =
            (schema_of(16), BATCH / 8 / 16, self.listener.path().with_file_name("bytes"));
        let listener = UnixListener::bind(&path)?;
        for count in [2, 16] {
            self.readers[0].order("host", &path)?;
            let mut writer =
                IpcWriter::stream(BufWriter::new(listener.accept()?.0), schema.clone(), Default::default())?;
            let start = Instant::now();
            for batch in iter::repeat_with(|| self.batch(&schema, rows)).take(count) {
                writer.write(&batch?, &self.ctx)?;
            }
            writer.finish()?;
            assert_eq!(self.readers[0].answer()?, count * rows * 16);
            if count == 16 {
                report_pipeline("ordinary host memory and a socket", 16, 1, count, start);
            }
        }
        Ok(())
    }
}

fn report_pipeline(who: &str, columns: usize, readers: usize, batches: usize, start: Instant) {
    let rate = batches as f64 / start.elapsed().as_secs_f64();
    let case = format!("{columns} columns, {readers} reader{}", if readers == 1 { "" } else { "s" });
    report("pipeline", &case, who, rate, "batches/s");
    report("pipeline", &case, who, rate * (readers * BATCH) as f64 / 1e9, "GB/s");
}

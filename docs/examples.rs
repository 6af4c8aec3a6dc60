//! Runs the manual's Rust code, with the names and the files that it takes for granted.

#![allow(unused, clippy::all)]

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, thread};

use cuarrow::arrow::array::{ArrayRef, Float64Array, Int64Array, ListArray, RecordBatch, StringArray};
use cuarrow::arrow::compute::SortOptions;
use cuarrow::arrow::datatypes::{DataType, Int64Type};
use cuarrow::compute::{Elementwise, Kernel, Strings, compact as my_operation};
use cuarrow::ipc::handle::{self, Handle};
use cuarrow::memory::{Defaults, Direct, Limit};
use cuarrow::prelude::*;
use cuarrow::testing::*;
use cuarrow_harness::{Peer, device_tests, eventually};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Given {
    device: Device,
    ctx: ExecContext,
    pool: Pool,
    out: Resource,
    batch: RecordBatch,
    flights: DeviceRecordBatch,
    input: DeviceArray,
    words: DeviceArray,
    x: DeviceArray,
    y: DeviceArray,
    file: File,
}

impl Given {
    /// It leaves the device's defaults unused, since an example sets them.
    fn new(device: &Device) -> Outcome<Self> {
        let pool = Pool::new(device)?;
        let ctx = ExecContext::builder(device).temp(&pool).build()?;
        let integers = || Arc::new(Int64Array::from_iter_values(0..200)) as ArrayRef;
        let floats = || Arc::new(Float64Array::from(vec![1.5; 200])) as ArrayRef;
        let words = Arc::new(StringArray::from(vec!["UA"; 200])) as ArrayRef;
        let names = ["flight", "carrier", "x", "y", "distance", "dep_delay"];
        let columns = [integers(), words, floats(), floats(), integers(), integers()];
        let batch = RecordBatch::try_from_iter(names.into_iter().zip(columns))?;
        let flights = DeviceRecordBatch::from_host(&batch, &ctx, &pool)?;

        let mut writer =
            IpcWriter::file(File::create("flights.arrow")?, flights.schema(), Default::default())?;
        writer.write(&flights, &ctx)?;
        writer.finish()?;
        let [input, words, x, y] = [0, 1, 2, 3].map(|index| flights.columns()[index].clone());
        let (out, file) = (Resource::clone(&pool), File::create("copy.arrows")?);
        Ok(Self { device: device.clone(), ctx, pool, out, batch, flights, input, words, x, y, file })
    }
}

fn my_resource(device: &Device) -> Resource {
    Direct::new(device).into()
}

/// Runs an example in a process and a folder of its own. On the host device, it sees no GPU.
macro_rules! example {
    ($device:ident, $given:pat, $main:block, { $($consumer:tt)* }) => {{
        let hidden: &[_] = if $device.cuda_ordinal().is_none() { &[("CUDA_VISIBLE_DEVICES", "")] } else { &[] };
        let process = Peer::spawn_with($device, hidden, |device, _| {
            let folder = tempfile::tempdir().unwrap();
            env::set_current_dir(&folder).unwrap();
            let consumer = thread::spawn(|| -> Outcome {
                if !stringify!($($consumer)*).is_empty() {
                    // Until its listener is ready, a socket's file refuses connections.
                    eventually("the producer listens", || std::os::unix::net::UnixStream::connect("flights.sock").is_ok());
                }
                $($consumer)*
                Ok(())
            });
            let main = || -> Outcome {
                let $given = Given::new(device)?;
                $main
                Ok(())
            };
            main().unwrap();
            consumer.join().unwrap().unwrap();
        });
        process.join();
    }};
}

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

fn main() -> ExitCode {
    cuarrow_harness::main([tests()])
}

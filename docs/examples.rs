//! Runs the Rust code of the README and the manual, and compares what it prints with what the page shows.
//!
//! A whole program sees nothing of this file. A fragment sees its imports, and the fields of [`Given`] as variables.

#![allow(unused, clippy::all)]

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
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
use cuarrow_harness::{device_tests, eventually};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A test's name, and the function that runs its block.
type Example = (&'static str, fn() -> ExitCode);

/// Names the example that this process runs. An example that starts its own executable passes it on.
const EXAMPLE_VARIABLE: &str = "CUARROW_TEST_EXAMPLE";

/// The variables that a fragment may use without making them.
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

/// Runs a fragment, with its consumer on another thread.
macro_rules! fragment {
    ($given:pat, $main:block, { $($consumer:tt)* }) => {{
        let consumer = thread::spawn(|| -> Outcome {
            if !stringify!($($consumer)*).is_empty() {
                // Until its listener is ready, a socket's file refuses connections.
                eventually("the producer listens", || std::os::unix::net::UnixStream::connect("flights.sock").is_ok());
            }
            $($consumer)*
            Ok(())
        });
        let main = || -> Outcome {
            let $given = Given::new(&Device::detect())?;
            $main
            Ok(())
        };
        main().unwrap();
        consumer.join().unwrap().unwrap();
        ExitCode::SUCCESS
    }};
}

/// Runs an example in a process and a folder of its own. For the host device, the process sees no GPU.
fn check(name: &str, device: &Device, shown: Option<&str>) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(EXAMPLE_VARIABLE, name).current_dir(&folder).stderr(Stdio::inherit());
    if device.cuda_ordinal().is_none() {
        command.env("CUDA_VISIBLE_DEVICES", "");
    }
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "the example ended with {}, and printed:\n{printed}", output.status);
    if let Some(shown) = shown {
        let shown = shown.replace("cuda:0", &device.to_string());
        assert!(
            matches(shown.trim(), printed.trim()),
            "the page shows:\n{shown}\nbut it printed:\n{printed}"
        );
    }
}

/// Whether the texts are the same, where `...` in `shown` stands for any text.
fn matches(shown: &str, printed: &str) -> bool {
    let Some((start, rest)) = shown.split_once("...") else { return shown == printed };
    printed.strip_prefix(start).is_some_and(|printed| {
        (0..=printed.len()).filter_map(|skipped| printed.get(skipped..)).any(|end| matches(rest, end))
    })
}

include!(concat!(env!("OUT_DIR"), "/examples.rs"));

fn main() -> ExitCode {
    let Ok(wanted) = env::var(EXAMPLE_VARIABLE) else { return cuarrow_harness::main([tests()]) };
    let (_, run) = EXAMPLES.iter().find(|(name, _)| *name == wanted).expect("an example of that name");
    run()
}

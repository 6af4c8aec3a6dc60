//! The manual's Rust code, compiled with the names that it takes for granted.

#![allow(unused, clippy::all)]

use std::fs::File;
use std::io::BufWriter;

use cuarrow::arrow::array::RecordBatch;
use cuarrow::arrow::compute::SortOptions;
use cuarrow::arrow::datatypes::DataType;
use cuarrow::compute::{Elementwise, Kernel, Strings};
use cuarrow::ipc::handle::{self, Handle};
use cuarrow::memory::{Defaults, Direct, Limit};
use cuarrow::prelude::*;
use cuarrow::testing::*;

type Outcome = Result<(), Box<dyn std::error::Error>>;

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
    text: String,
}

use cuarrow::compute::compact as my_operation;

fn my_resource(device: &Device) -> Resource {
    Direct::new(device).into()
}

include!(concat!(env!("OUT_DIR"), "/snippets.rs"));

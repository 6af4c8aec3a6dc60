//! An operation with a kernel of its own, and a test of where its memory goes. It runs with or without a GPU:
//! `cargo run -p cuarrow --features testing --example own_kernel`

use std::sync::LazyLock;

use cuarrow::Result;
use cuarrow::arrow::array::{Int32Array, StringArray};
use cuarrow::arrow::datatypes::DataType;
use cuarrow::compute::{Kernel, Strings};
use cuarrow::prelude::*;
use cuarrow::testing::assert_resource_contract;

const SOURCE: &str = r#"#include "cuarrow.cuh"
using namespace cuarrow;

extern "C" __global__ void count_byte(Strings<i32> words, u8 wanted, i32* counts) {
  for (i64 row = first_row(); row < words.len; row += row_step())
    if (words.is_valid(row))
      for (i64 at = 0; at < words[row].len; at++) counts[row] += words[row].data[at] == wanted;
}"#;
static COUNT_BYTE: LazyLock<Kernel> = LazyLock::new(|| Kernel::from_source("count_byte", SOURCE));

/// Counts a byte in each string. The count for a null is 0.
fn count_byte(words: &DeviceArray, wanted: u8, ctx: &ExecContext, out: &Resource) -> Result<DeviceArray> {
    let mut counts = BufferMut::zeroed(4 * words.len(), ctx, out)?;
    let launch = COUNT_BYTE.launch(ctx).arg(Strings::<i32>::try_new(words)?).arg(wanted).arg(&mut counts);
    // SAFETY: the arguments match, and the kernel writes one value a row.
    unsafe { launch.run_over(words.len()) }?;
    DeviceArray::try_new(DataType::Int32, words.len(), None, [counts.freeze()], [])
}

fn main() -> Result<()> {
    let device = Device::detect();
    let ctx = ExecContext::new(&device)?;
    let words = DeviceArray::from_host(
        &StringArray::from(vec![Some("banana"), None, Some("fig")]),
        &ctx,
        ctx.temp(),
    )?;
    assert_eq!(*count_byte(&words, b'a', &ctx, ctx.temp())?.to_host(&ctx)?, Int32Array::from(vec![3, 0, 0]));
    println!("{}", assert_resource_contract(&device, |ctx, out| count_byte(&words, b'a', ctx, out)));
    Ok(())
}

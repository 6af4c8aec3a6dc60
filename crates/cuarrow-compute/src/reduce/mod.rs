//! Reducing each column to one row.

mod extreme;
mod sum;

use arrow_buffer::i256;
use cuarrow_memory::{BufferMut, ExecContext, Result};

pub use self::extreme::{max, min};
pub use self::sum::{check_summable, sum, sum_checked};
use crate::cuda::scratch::{Words, values};
use crate::kernel::Kernel;
use crate::launch::THREADS;
use crate::order::key::Key;

/// The largest of reduce.cu's states.
const STATE_BYTES: usize = 48;
const ROWS_A_BLOCK: usize = 8 * THREADS as usize;
/// It is the same on every card, and so is the order in which floats are added.
const MOST_BLOCKS: usize = 4096;

/// Where a reduction writes its result. `Job` in reduce.cu describes the fields.
#[derive(Default)]
struct Outputs<'a> {
    value: Option<&'a mut BufferMut>,
    validity: Option<&'a mut BufferMut>,
    overflowed: Option<&'a mut BufferMut>,
    range: [i256; 2],
}

/// # Safety
///
/// The key is validated and has `rows` rows. The kernel suits its type, and has the outputs that it writes.
unsafe fn reduce(
    kernel: &Kernel,
    key: &Key,
    rows: usize,
    mut outputs: Outputs<'_>,
    ctx: &ExecContext,
) -> Result<()> {
    let blocks = rows.div_ceil(ROWS_A_BLOCK).clamp(1, MOST_BLOCKS);
    let width = outputs.value.as_ref().map_or(0, |value| value.len());
    let range = outputs.range.map(|bound| {
        let (low, high) = bound.to_parts();
        [low as usize, (low >> 64) as usize, high as usize, (high >> 64) as usize, (high >> 127) as usize]
    });
    // SAFETY: each block of the first launch writes the state that the second reads.
    let mut partials = unsafe { values(blocks, STATE_BYTES, ctx, ctx.temp()) }?;
    for (blocks, partial_count) in [(blocks, 0), (1, blocks)] {
        let launch = kernel.launch(ctx).arg(key).and(rows).and(partial_count).and(&mut partials);
        let launch = launch.and(outputs.value.as_deref_mut()).and(outputs.validity.as_deref_mut());
        let launch =
            launch.and(outputs.overflowed.as_deref_mut()).and(width).and(Words(range.into_iter().flatten()));
        // SAFETY: the arguments match, and the caller vouches for the rest.
        unsafe { launch.run_blocks(blocks, THREADS) }?;
    }
    Ok(())
}

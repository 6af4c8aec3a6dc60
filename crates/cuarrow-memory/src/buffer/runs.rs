//! Copying many buffers into a few, with one copy for each run of neighbours.

use std::ptr;

use cuarrow_base::RecycledArc;

use super::{Buffer, BufferMut, check_range};
use crate::allocation::ALIGNMENT;
use crate::context::ExecContext;
use crate::error::Result;

/// Copies each source to its offset in its target, on the context's stream, and waits for them all. Each
/// entry of `targets` is a target with its list of offsets and sources.
///
/// Consecutive sources form a *run* if they are neighbours in memory, and are the same distance apart in the
/// target. A run takes one copy. That copy also overwrites the target's bytes between the sources with
/// whatever lay between them.
///
/// Fails if a source does not fit in its target, or is on another device. Earlier targets may have been
/// written by then.
///
/// # Safety
///
/// The bytes of a target that lie between its sources may be left uninitialised, or hold another owner's data. The caller
/// overwrites them before anything reads them, even after an error.
pub unsafe fn copy_in_runs(
    targets: &mut [(&mut BufferMut, Vec<(usize, Buffer)>)],
    ctx: &ExecContext,
) -> Result<()> {
    let stream = ctx.stream();
    let queued = targets.iter_mut().try_for_each(|(target, sources)| {
        for (offset, source) in sources.iter() {
            source.device().check_same("buffer", stream.device(), "stream")?;
            check_range(*offset, source.len(), target.len())?;
            source.wait_for_write()?;
        }
        let to = target.ptr_mut(stream)?;
        for run in sources.chunk_by(can_share_copy) {
            let (offset, first) = &run[0];
            let len = run.iter().map(|(start, source)| start - offset + source.len()).max().unwrap_or(0);
            if len > 0 {
                // SAFETY: the sources have been written, and are borrowed until the stream has finished. What
                // lies between them is padding or part of their own allocations. The run fits the target,
                // which aliases none.
                unsafe { stream.queue()?.copy(to.address() + offset, first.address(), len) }?;
            }
        }
        Ok(())
    });
    // The sources do not record this stream as a reader, which saves a driver call when each is freed. The
    // stream must therefore finish before this returns, even after an error. The wait fails only if the
    // device is lost.
    queued.and(ctx.synchronize())
}

/// Whether one copy can move both sources. They must be too close for another allocation to lie between them,
/// and in what the driver sees as one range of memory.
fn can_share_copy((offset, source): &(usize, Buffer), (next_offset, next): &(usize, Buffer)) -> bool {
    let Some(step) = next.address().checked_sub(source.address()) else { return false };
    let regions = source.frozen.block.region().zip(next.frozen.block.region());
    next_offset.checked_sub(*offset) == Some(step)
        && !source.is_empty()
        && !next.is_empty()
        && step < source.len() + ALIGNMENT
        && (RecycledArc::ptr_eq(&source.frozen, &next.frozen) || regions.is_some_and(|(a, b)| ptr::eq(a, b)))
}

//! Copying many buffers into a few, with one copy for each run of neighbours.

use std::ptr;

use triomphe::Arc;

use super::{Buffer, BufferMut, check_range};
use crate::allocation::ALIGNMENT;
use crate::context::ExecContext;
use crate::error::Result;

/// Copies each source to its offset in its target, and waits for them all.
///
/// Consecutive sources that are neighbours in memory, and are as far apart in the target, take one copy. That copy also
/// overwrites the bytes between them, with whatever the memory held: clear those afterwards.
pub fn copy_in_runs(targets: &mut [(&mut BufferMut, Vec<(usize, Buffer)>)], ctx: &ExecContext) -> Result<()> {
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
                // SAFETY: the sources have been written, and are borrowed until the stream has finished. What lies
                // between them is padding or part of their own allocations. The run fits the target, which aliases none.
                unsafe { stream.queue()?.copy(to.address() + offset, first.address(), len) }?;
            }
        }
        Ok(())
    });
    // The sources do not know of this stream, which saves a driver call when each is freed. So it must finish even after
    // an error. A wait fails only when the device has.
    queued.and(ctx.synchronize())
}

/// Whether one copy can take both. No other allocation fits between them, and the driver sees one range of memory.
fn can_share_copy((offset, source): &(usize, Buffer), (next_offset, next): &(usize, Buffer)) -> bool {
    let Some(step) = next.address().checked_sub(source.address()) else { return false };
    let regions = source.frozen.block.region().zip(next.frozen.block.region());
    next_offset.checked_sub(*offset) == Some(step)
        && !source.is_empty()
        && !next.is_empty()
        && step < source.len() + ALIGNMENT
        && (Arc::ptr_eq(&source.frozen, &next.frozen) || regions.is_some_and(|(a, b)| ptr::eq(a, b)))
}

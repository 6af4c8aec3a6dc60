//! Copying rows from one place on a device to another place on the same device.

use std::ops::Range;

use cuarrow_memory::{Buffer, ExecContext, Resource, Result, transfer};

use super::destination::Destination;
use super::failure::TransferError;
use super::plan::{Plan, PlanOptions, PlannedBuffer, Purpose};
use crate::array::{DeviceArray, mark_checked, whole_if_unchecked};
use crate::structure::Parts;

/// Rebuilds arrays from just the bytes that their rows need.
///
/// An array for which `may_stay` is true is left as it is. For the others, `place` gets each range of a buffer that is
/// needed, and returns the buffer to use for it. Bytes that have to be rewritten go through the host to `out`, and
/// `place` then gets their new buffer with the flag `true`.
///
/// Dictionaries that are in `dictionaries` are not copied again. Afterwards, `dictionaries` holds those of these
/// arrays.
pub(crate) fn copy(
    arrays: &[DeviceArray],
    purpose: Purpose,
    dictionaries: &mut Vec<(DeviceArray, DeviceArray)>,
    may_stay: &dyn Fn(&DeviceArray) -> bool,
    place: &mut dyn FnMut(&Buffer, bool) -> Result<Buffer>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, TransferError> {
    let may_stay =
        |array: &DeviceArray, rows: &Range<usize>| array.slice(rows.start, rows.len()).ok().filter(may_stay);
    let options = PlanOptions {
        purpose,
        destination: Destination::Pageable(ctx),
        known: dictionaries,
        may_stay: &may_stay,
    };
    let plan = Plan::of(arrays, options)?;
    let rewritten = plan.buffers.iter().filter_map(|piece| match piece {
        PlannedBuffer::Original(_) => None,
        PlannedBuffer::Rewritten(bytes) => Some(bytes.as_slice()),
    });
    // An upload waits for the stream even if it has no bytes, so an empty one is skipped.
    let rewritten: Vec<_> = rewritten.collect();
    let mut uploaded =
        if rewritten.is_empty() { vec![] } else { transfer::upload(&rewritten, ctx, out)? }.into_iter();
    let buffers = plan.buffers.iter().filter_map(|piece| match piece {
        PlannedBuffer::Original(buffer) => Some(place(buffer, false)),
        PlannedBuffer::Rewritten(_) => uploaded.next().map(|buffer| place(&buffer, true)),
    });
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let (copies, copied) = plan.assemble(|_, node, children| {
        Parts {
            data_type: node.data_type.clone(),
            offset: 0,
            len: node.len,
            null_count: node.null_count,
            validity: node.validity.map(|bits| buffers[bits].clone()),
            buffers: buffers[node.buffers.clone()].into(),
            children,
        }
        .build()
    })?;
    *dictionaries = copied;
    let finish = |(copy, array): (DeviceArray, &DeviceArray)| {
        if whole_if_unchecked(array).is_none() {
            // SAFETY: the copy has the same values, and each of its offsets has moved with what it points at.
            #[allow(unsafe_code)]
            unsafe {
                mark_checked(&copy)
            };
        }
        copy.with_ordered(array.is_ordered())
    };
    Ok(copies.into_iter().zip(arrays).map(finish).collect())
}

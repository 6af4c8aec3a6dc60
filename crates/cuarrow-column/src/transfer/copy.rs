//! Copying rows from one place on a device to another.

use std::ops::Range;

use cuarrow_memory::{Buffer, ExecContext, Resource, Result, transfer};

use super::failure::Failure;
use super::landing::Landing;
use super::plan::{Piece, Plan, Purpose, Terms};
use crate::array::{DeviceArray, mark_checked, unchecked};
use crate::structure::Parts;

/// Rebuilds arrays from just the bytes that their rows need.
///
/// An array that `stays` is left as it is. `place` says what becomes of each other range of a buffer. What has to be
/// rewritten goes through the host to `out`, and `place` then gets it with `true`. `dictionaries` are not copied again, and
/// are replaced by those that these arrays have.
pub(crate) fn copy(
    arrays: &[DeviceArray],
    purpose: Purpose,
    dictionaries: &mut Vec<(DeviceArray, DeviceArray)>,
    stays: &dyn Fn(&DeviceArray) -> bool,
    place: &mut dyn FnMut(&Buffer, bool) -> Result<Buffer>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, Failure> {
    let stays =
        |array: &DeviceArray, rows: &Range<usize>| array.slice(rows.start, rows.len()).ok().filter(stays);
    let terms = Terms { purpose, landing: Landing::Ordinary(ctx), known: dictionaries, stays: &stays };
    let plan = Plan::of(arrays, terms)?;
    let rewritten = plan.pieces.iter().filter_map(|piece| match piece {
        Piece::Original(_) => None,
        Piece::Rewritten(bytes) => Some(bytes.as_slice()),
    });
    // An upload waits for the stream, even if it is of nothing.
    let rewritten: Vec<_> = rewritten.collect();
    let mut uploaded =
        if rewritten.is_empty() { vec![] } else { transfer::upload(&rewritten, ctx, out)? }.into_iter();
    let buffers = plan.pieces.iter().filter_map(|piece| match piece {
        Piece::Original(buffer) => Some(place(buffer, false)),
        Piece::Rewritten(_) => uploaded.next().map(|buffer| place(&buffer, true)),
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
        if unchecked(array).is_none() {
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

//! Copies from the device to the host.

use std::mem::MaybeUninit;
use std::{fmt, ptr, slice};

use cuarrow_base::NvtxRange;
use rustix::mm::{Advice, madvise};

use super::staging::{Extent, LARGE_EXTENT, ROUND_LEN, Rounds};
use super::{Buffer, BufferMut};
use crate::context::ExecContext;
use crate::error::{Error, ErrorKind, Result};
use crate::resource::{MemoryKind, Resource};

/// Two slices of one buffer that are at most this far apart are fetched in one copy, together with the bytes
/// between them.
const MAX_GAP: usize = 256;

type Words = Vec<MaybeUninit<u128>>;

/// Downloaded bytes, aligned for any of Arrow's types. This value owns their host memory, and `as_ref` reads
/// them.
pub struct HostBytes {
    address: usize,
    len: usize,
    _memory: Memory,
}

#[expect(dead_code, reason = "it is held, and read by address")]
enum Memory {
    Pageable(Words),
    Pinned(Buffer),
}

impl AsRef<[u8]> for HostBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `_memory` keeps these bytes alive. They have been written, and are never written again.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }
}

impl fmt::Debug for HostBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBytes({} bytes)", self.len)
    }
}

/// Downloads each buffer on the context's stream, and waits for them all. The results are in the order of
/// `buffers`.
///
/// With a `pinned` resource, the device copies straight into memory from that resource. Otherwise the bytes
/// pass through the context's staging memory into ordinary memory.
///
/// Fails if a buffer is on another device, if `pinned` is not pinned memory, or if memory runs out.
pub fn download(buffers: &[&Buffer], ctx: &ExecContext, pinned: Option<&Resource>) -> Result<Vec<HostBytes>> {
    if let Some(pinned) = pinned {
        return download_to_pinned(buffers, ctx, pinned);
    }
    let mut allocations =
        buffers.iter().map(|buffer| allocate_pageable(buffer.len())).collect::<Result<Vec<_>>>()?;
    let targets = buffers.iter().zip(&mut allocations).map(|(&buffer, (words, start))| {
        // SAFETY: `words` has capacity for the buffer's length from `start`, and the slice need not be
        // initialised.
        (buffer, unsafe {
            slice::from_raw_parts_mut(words.as_mut_ptr().byte_add(*start).cast(), buffer.len())
        })
    });
    through_staging(&mut targets.collect::<Vec<_>>(), ctx)?;
    let bytes = |(buffer, (words, start)): (&&Buffer, (Words, usize))| HostBytes {
        address: words.as_ptr().expose_provenance() + start,
        len: buffer.len(),
        _memory: Memory::Pageable(words),
    };
    Ok(buffers.iter().zip(allocations).map(bytes).collect())
}

/// Allocates ordinary memory for `len` bytes, and returns it with the offset at which they start.
///
/// The memory is left untouched, so that its page faults are spread over the threads that fill it. A large
/// download starts on a huge page, so that each round has a huge page of its own.
fn allocate_pageable(len: usize) -> Result<(Words, usize)> {
    let slack = if len >= LARGE_EXTENT { ROUND_LEN } else { 0 };
    let mut words: Words = try_with_capacity(len.div_ceil(16) + slack / 16)?;
    if slack == 0 {
        return Ok((words, 0));
    }
    let start = words.as_ptr().addr().wrapping_neg() % ROUND_LEN;
    // SAFETY: the pages lie within the allocation, and this advice changes no contents. It may be refused.
    _ = unsafe {
        madvise(words.as_mut_ptr().byte_add(start).cast(), len - len % ROUND_LEN, Advice::LinuxHugepage)
    };
    Ok((words, start))
}

/// As [`Vec::with_capacity`], but running out of memory is an error.
pub(super) fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity).map_err(|cause| {
        Error::new(ErrorKind::OutOfMemory, "cannot hold a download on the host").with_source(cause)
    })?;
    Ok(vector)
}

fn download_to_pinned(buffers: &[&Buffer], ctx: &ExecContext, pinned: &Resource) -> Result<Vec<HostBytes>> {
    let _range = NvtxRange::new("download");
    if pinned.kind() != MemoryKind::Pinned.on(ctx.device()) {
        return Err(Error::invalid(format!(
            "a download needs pinned memory, and {pinned:?} has {:?} memory",
            pinned.kind()
        )));
    }
    let copy = |buffer: &&Buffer| {
        // SAFETY: the copy writes every byte.
        let mut target = unsafe { BufferMut::uninit(buffer.len(), ctx, pinned) }?;
        target.copy_from(0, buffer, ctx).map(|()| target.freeze())
    };
    let copies = buffers.iter().map(copy).collect::<Result<Vec<_>>>()?;
    ctx.synchronize()?;
    let bytes =
        |copy: Buffer| HostBytes { address: copy.address(), len: copy.len(), _memory: Memory::Pinned(copy) };
    Ok(copies.into_iter().map(bytes).collect())
}

/// Fills each slice from the buffer beside it, which has its length, and waits for them all.
pub(super) fn through_staging(
    pairs: &mut [(&Buffer, &mut [MaybeUninit<u8>])],
    ctx: &ExecContext,
) -> Result<()> {
    let _range = NvtxRange::new("download");
    let stream = ctx.stream();
    let (mut extents, mut last) = (Vec::with_capacity(pairs.len()), None::<(&Buffer, usize)>);
    for (source, target) in pairs {
        let (device, len) = (source.ptr(stream)?.address(), source.len().min(target.len()));
        if len == 0 {
            continue;
        }
        let gap = last.replace((source, device + len)).and_then(|(before, end)| {
            device.checked_sub(end).filter(|&gap| {
                gap <= MAX_GAP && cuarrow_base::RecycledArc::ptr_eq(&before.frozen, &source.frozen)
            })
        });
        // The bytes of a gap are fetched into the staging buffer, but are not copied out of it.
        let over = |gap| Extent {
            host: None,
            host_offset: 0,
            device: device - gap,
            len: gap,
            follows_previous: true,
        };
        extents.extend(gap.map(over));
        let host = Some(target.as_mut_ptr().expose_provenance());
        extents.push(Extent { host, host_offset: 0, device, len, follows_previous: gap.is_some() });
    }
    let rounds = Rounds::of(extents);
    rounds.run_on_threads(ctx, |staging_buffers| {
        // Each turn starts one round's copy on the device, and then copies the previous round out of its
        // staging buffer.
        let mut started = None;
        for turn in 0.. {
            let next = rounds.take();
            if let Some(round) = next {
                let staging = &mut staging_buffers[turn % 2];
                for (device, place) in round.device_copies() {
                    // SAFETY: the staging buffer is large enough, and the CPU has finished with it. The
                    // source is borrowed and ordered for the stream. Both are kept until the stream has
                    // finished with them.
                    unsafe { stream.queue()?.copy(staging.address + place.start, device, place.len()) }?;
                }
                staging.device_done = stream.record()?;
            }
            if let Some(round) = std::mem::replace(&mut started, next) {
                let staging = &staging_buffers[(turn - 1) % 2];
                staging.device_done.synchronize()?;
                for (extent, place) in round.host_copies() {
                    let Some(host) = extent.host else { continue };
                    let staged = ptr::with_exposed_provenance::<u8>(staging.address + place);
                    let target = ptr::with_exposed_provenance_mut(host + extent.host_offset);
                    // SAFETY: the device has written this part of the staging buffer, and no other round
                    // has this target.
                    unsafe { staged.copy_to_nonoverlapping(target, extent.len) };
                }
            }
            if started.is_none() {
                break;
            }
        }
        Ok(())
    })
}

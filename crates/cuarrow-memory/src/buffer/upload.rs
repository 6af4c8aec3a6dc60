//! Copies from the host to the device.

use std::mem::MaybeUninit;
use std::{fmt, ptr, slice};

use cuarrow_base::{MIB, NvtxRange};

use super::staging::{Extent, Rounds};
use super::{Buffer, BufferMut, check_range};
use crate::context::ExecContext;
use crate::error::{Result, log_on_error};
use crate::resource::Resource;

/// Sources up to this size may be *packed*: they then share an allocation and a copy. Starting a copy takes
/// about as long as moving this many bytes.
const MAX_PACKED_SOURCE: usize = 64 << 10;
/// Small sources are packed only if there are more than this many. A source with its own allocation can be
/// freed by itself.
const MAX_UNPACKED_SOURCES: usize = 16;
/// The largest allocation that packed sources share, and so the most memory that one of them can keep alive.
const MAX_PACK_LEN: usize = MIB;
/// The alignment of each source in a shared allocation, as Arrow recommends.
const PACKED_ALIGNMENT: usize = 64;
/// From this size on, it is worth asking the driver whether a source is pinned, and so needs no staging.
const MIN_LEN_TO_CHECK_PINNED: usize = MIB;

/// Bytes that are computed during an upload. The upload's threads write them straight into staging memory, so
/// they never exist as a whole on the host.
///
/// # Safety
///
/// `size` never changes, and `write` writes all of `target`.
pub unsafe trait Generated: fmt::Debug + Sync {
    /// The number of bytes.
    fn size(&self) -> usize;

    /// Fills `target` with the bytes from offset `start` on. The range starts at a multiple of 16, and ends
    /// at one or at the end of the bytes. Several threads may call this at once, for different ranges.
    fn write(&self, start: usize, target: &mut [MaybeUninit<u8>]);
}

/// A piece of the bytes to upload. A buffer's parts are laid end to end.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    /// Bytes that are copied as they are.
    Bytes(&'a [u8]),
    /// Bytes that are computed during the upload.
    Generated(&'a dyn Generated),
    /// This many zeros.
    Zeros(usize),
}

impl Part<'_> {
    /// The number of bytes.
    pub fn size(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Generated(bytes) => bytes.size(),
            Self::Zeros(len) => len,
        }
    }
}

/// Uploads each source into a buffer on `out`, and returns the buffers in the order of `sources`.
///
/// The copies may still be running on the context's stream when this returns, but they no longer read the
/// sources. If there are many small sources, they share allocations and copies. Fails if `out` or the
/// context's staging resource runs out of memory.
pub fn upload(sources: &[&[u8]], ctx: &ExecContext, out: &Resource) -> Result<Vec<Buffer>> {
    let parts: Vec<_> = sources.iter().map(|source| Part::Bytes(source)).collect();
    upload_parts(&parts.chunks(1).collect::<Vec<_>>(), ctx, out)
}

/// As [`upload`], but each source is a list of parts, which are laid end to end in its buffer.
pub fn upload_parts(sources: &[&[Part<'_>]], ctx: &ExecContext, out: &Resource) -> Result<Vec<Buffer>> {
    let is_small = |source: &[Part<'_>]| (1..=MAX_PACKED_SOURCE).contains(&total_size(source));
    let packs = sources.iter().filter(|source| is_small(source)).count() > MAX_UNPACKED_SOURCES;
    let (mut plan, mut pack) =
        (UploadPlan { sizes: Vec::new(), places: Vec::with_capacity(sources.len()) }, None);
    for &source in sources {
        if !(packs && is_small(source)) {
            plan.add(source, None);
            continue;
        }
        let has_room = |&pack: &usize| {
            plan.sizes[pack].next_multiple_of(PACKED_ALIGNMENT) + total_size(source) <= MAX_PACK_LEN
        };
        pack = Some(plan.add(source, pack.filter(has_room)));
    }
    plan.upload(ctx, out)
}

/// As [`upload`], but all the sources share one allocation. Each buffer is a slice of it, aligned to 64
/// bytes, and the padding between them is zeroed.
pub fn upload_joined(sources: &[&[u8]], ctx: &ExecContext, out: &Resource) -> Result<Vec<Buffer>> {
    let parts: Vec<_> = sources.iter().map(|source| Part::Bytes(source)).collect();
    let mut plan = UploadPlan::default();
    parts.chunks(1).fold(None, |whole, source| Some(plan.add(source, whole)));
    plan.upload(ctx, out)
}

/// Uploads parts into existing buffers. Each item is a target, the offset at which its first part goes, and
/// its parts. The target's other bytes are left as they are.
///
/// As with [`upload`], the parts are no longer read once this returns. Fails before it copies anything if the
/// parts do not fit in a target, or a target is on another device.
pub fn upload_into<'a>(
    targets: impl IntoIterator<Item = (&'a mut BufferMut, usize, &'a [Part<'a>])>,
    ctx: &'a ExecContext,
) -> Result<()> {
    let (mut copies, mut pointers) = (Copies::default(), Vec::new());
    for (target, offset, parts) in targets {
        check_range(offset, total_size(parts), target.len())?;
        let pointer = target.ptr_mut(ctx.stream())?;
        copies.add(parts, pointer.address() + offset, false, ctx);
        pointers.push(pointer);
    }
    // SAFETY: the parts fit their targets, whose pointers are held.
    unsafe { copies.run(ctx) }
}

/// The total size of the parts. A sum that overflows becomes `usize::MAX`, which no resource can supply.
fn total_size(parts: &[Part<'_>]) -> usize {
    parts.iter().map(|part| part.size()).fold(0, usize::saturating_add)
}

/// The allocations that an upload needs, and where each source goes in them.
#[derive(Default)]
struct UploadPlan<'a> {
    /// The size of each allocation.
    sizes: Vec<usize>,
    /// For each source: its parts, the index of its allocation, and the offset at which the previous source
    /// there ends.
    places: Vec<(&'a [Part<'a>], usize, usize)>,
}

impl<'a> UploadPlan<'a> {
    /// Puts a source at the end of `allocation`, or in a new allocation if that is `None`. Returns the
    /// allocation's index.
    fn add(&mut self, source: &'a [Part<'a>], allocation: Option<usize>) -> usize {
        let allocation = allocation.unwrap_or_else(|| {
            self.sizes.push(0);
            self.sizes.len() - 1
        });
        let size = &mut self.sizes[allocation];
        self.places.push((source, allocation, *size));
        *size = size.next_multiple_of(PACKED_ALIGNMENT) + total_size(source);
        allocation
    }

    fn upload(self, ctx: &ExecContext, out: &Resource) -> Result<Vec<Buffer>> {
        // SAFETY: the copies cover every byte, and the buffers are dropped unread if one fails.
        let targets = self.sizes.iter().map(|&size| unsafe { BufferMut::uninit(size, ctx, out) });
        let mut targets = targets.collect::<Result<Vec<_>>>()?;
        let pointers =
            targets.iter_mut().map(|target| target.ptr_mut(ctx.stream())).collect::<Result<Vec<_>>>()?;

        let mut in_order: Vec<_> = self.places.iter().collect();
        in_order.sort_by_key(|(_, allocation, _)| allocation);
        let mut copies = Copies { staged: Vec::with_capacity(in_order.len()), pinned: Vec::new() };
        for &(source, allocation, after) in in_order {
            let (base, start) = (pointers[allocation].address(), after.next_multiple_of(PACKED_ALIGNMENT));
            copies.add(&[Part::Zeros(start - after)], base + after, after > 0, ctx);
            copies.add(source, base + start, after > 0, ctx);
        }
        // SAFETY: the parts fit their targets, whose pointers are held.
        unsafe { copies.run(ctx) }?;

        drop(pointers);
        let targets: Vec<_> = targets.into_iter().map(BufferMut::freeze).collect();
        let slice = |&(source, allocation, after): &(_, usize, usize)| {
            targets[allocation].slice(after.next_multiple_of(PACKED_ALIGNMENT), total_size(source))
        };
        self.places.iter().map(slice).collect()
    }
}

/// The parts of an upload, each with its address on the device.
#[derive(Default)]
struct Copies<'a> {
    /// Parts that pass through staging memory.
    staged: Vec<Extent<Part<'a>>>,
    /// Parts that are already pinned, and are copied directly.
    pinned: Vec<(&'a [u8], usize)>,
}

impl<'a> Copies<'a> {
    /// Lays parts end to end from the address `device`. `has_neighbour` says whether the part that was added
    /// last is in the same allocation.
    fn add(&mut self, parts: &[Part<'a>], mut device: usize, mut has_neighbour: bool, ctx: &ExecContext) {
        for &part in parts.iter().filter(|part| part.size() > 0) {
            match part {
                Part::Bytes(bytes)
                    if bytes.len() >= MIN_LEN_TO_CHECK_PINNED && ctx.device().backend().is_pinned(bytes) =>
                {
                    self.pinned.push((bytes, device));
                }
                _ => {
                    let touches = self.staged.last().is_some_and(|last| last.device + last.len == device);
                    let follows_previous = has_neighbour && touches;
                    self.staged.push(Extent {
                        host: part,
                        host_offset: 0,
                        device,
                        len: part.size(),
                        follows_previous,
                    });
                    has_neighbour = true;
                }
            }
            device += part.size();
        }
    }

    /// # Safety
    ///
    /// Each part's range on the device is valid for writes in the order of the context's stream.
    unsafe fn run(self, ctx: &ExecContext) -> Result<()> {
        let _range = NvtxRange::new("upload");
        // SAFETY: the caller's promise.
        unsafe { through_staging(self.staged, ctx).and_then(|()| upload_from_pinned(&self.pinned, ctx)) }
    }
}

/// # Safety
///
/// As [`Copies::run`].
unsafe fn through_staging(extents: Vec<Extent<Part<'_>>>, ctx: &ExecContext) -> Result<()> {
    let (rounds, stream) = (Rounds::of(extents), ctx.stream());
    rounds.run_on_threads(ctx, |staging_buffers| {
        for (turn, round) in (0..).map_while(|turn| Some((turn, rounds.take()?))) {
            let staging = &mut staging_buffers[turn % 2];
            staging.device_done.synchronize()?;
            for (extent, place) in round.host_copies() {
                let staged = ptr::with_exposed_provenance_mut::<u8>(staging.address + place);
                // SAFETY: the staging buffer is this thread's, has no work pending, and fits the round.
                unsafe {
                    match extent.host {
                        Part::Bytes(bytes) => {
                            staged.copy_from_nonoverlapping(bytes[extent.host_offset..].as_ptr(), extent.len)
                        }
                        Part::Generated(bytes) => bytes
                            .write(extent.host_offset, slice::from_raw_parts_mut(staged.cast(), extent.len)),
                        Part::Zeros(_) => staged.write_bytes(0, extent.len),
                    }
                }
            }
            for (device, place) in round.device_copies() {
                // SAFETY: the staging resource keeps the memory until the stream has finished with it.
                unsafe { stream.queue()?.copy(device, staging.address + place.start, place.len()) }?;
            }
            if rounds.reuses_staging_buffers() {
                staging.device_done = stream.record()?;
            }
        }
        Ok(())
    })
}

/// Copies from pinned memory, and waits for the copies, since that memory is only borrowed.
///
/// # Safety
///
/// As [`Copies::run`].
unsafe fn upload_from_pinned(sources: &[(&[u8], usize)], ctx: &ExecContext) -> Result<()> {
    if sources.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise. Every queued copy is waited for below, and the wait fails only if the
    // device is lost.
    let queued = sources.iter().try_for_each(|&(bytes, device)| unsafe {
        ctx.stream().queue()?.copy(device, bytes.as_ptr().expose_provenance(), bytes.len())
    });
    queued.inspect_err(|_| log_on_error(ctx.synchronize())).and_then(|()| ctx.synchronize())
}

//! What uploads and downloads share. A transfer is cut into *rounds* of up to 2 MiB. Each round passes
//! through a pinned staging buffer, and several threads take rounds in turn.
//!
//! The device only ever touches staging memory, which its resource keeps until the stream has finished with
//! it. So the caller's memory is no longer in use once a call returns, with an error or without.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, panic, thread};

use cuarrow_base::{MIB, core_count};

use super::BufferMut;
use crate::context::ExecContext;
use crate::error::Result;
use crate::stream::Event;

/// The most bytes in a round. Each thread has two staging buffers of this size, so that the CPU's copy
/// overlaps the device's. It is also the size of a huge page.
pub(super) const ROUND_LEN: usize = 2 * MIB;
/// An extent of at least this size starts a new round, so that no two threads fault on the same huge page and
/// both clear it.
pub(super) const LARGE_EXTENT: usize = 4 * ROUND_LEN;
/// Starting a thread takes about as long as a round does, so each thread must have several rounds to do.
const MIN_ROUNDS_PER_THREAD: usize = 4;
/// This many threads are enough to saturate the bus.
const MAX_THREADS: usize = 12;

/// An extent is cut only at a multiple of this, so that no cut divides an Arrow offset or view.
const CUT_ALIGNMENT: usize = 16;

/// A range of bytes to move between the host and the device. `H` says where the bytes are on the host.
#[derive(Clone, Copy)]
pub(super) struct Extent<H> {
    pub(super) host: H,
    /// The offset in `host` at which the extent starts.
    pub(super) host_offset: usize,
    /// The address on the device.
    pub(super) device: usize,
    pub(super) len: usize,
    /// Whether the extent lies right after the previous one, in the same allocation on the device.
    pub(super) follows_previous: bool,
}

/// The extents, or parts of extents, that lie end to end in one staging buffer.
pub(super) struct Round<H> {
    extents: Vec<Extent<H>>,
    len: usize,
}

impl<H> Default for Round<H> {
    fn default() -> Self {
        Self { extents: Vec::new(), len: 0 }
    }
}

impl<H> Round<H> {
    /// The copies that the CPU makes: each extent, and its offset in the staging buffer.
    pub(super) fn host_copies(&self) -> impl Iterator<Item = (&Extent<H>, usize)> {
        self.extents.iter().scan(0, |end, extent| Some((extent, mem::replace(end, *end + extent.len))))
    }

    /// The copies that the device makes: each one's address on the device, and its range in the staging
    /// buffer. Neighbouring extents share one copy.
    pub(super) fn device_copies(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.extents.chunk_by(|_, next| next.follows_previous).scan(0, |end, extents| {
            let start = *end;
            *end += extents.iter().map(|extent| extent.len).sum::<usize>();
            Some((extents[0].device, start..*end))
        })
    }
}

/// Staging memory for one round.
pub(super) struct StagingBuffer {
    _memory: BufferMut,
    pub(super) address: usize,
    /// Completes when the device has finished with the memory. The CPU must wait for this before it touches
    /// the memory.
    pub(super) device_done: Event,
}

/// The rounds of a transfer, which its threads take in turn.
pub(super) struct Rounds<H> {
    rounds: Vec<Round<H>>,
    next: AtomicUsize,
}

impl<H: Copy + Sync> Rounds<H> {
    pub(super) fn of(extents: impl IntoIterator<Item = Extent<H>>) -> Self {
        let (mut rounds, mut round) = (Vec::new(), Round::default());
        for extent in extents {
            let mut done = 0;
            while done < extent.len {
                if ROUND_LEN - round.len < CUT_ALIGNMENT
                    || round.len > 0 && done == 0 && extent.len >= LARGE_EXTENT
                {
                    rounds.push(mem::take(&mut round));
                }
                let len = (extent.len - done).min((ROUND_LEN - round.len) / CUT_ALIGNMENT * CUT_ALIGNMENT);
                round.extents.push(Extent {
                    host_offset: extent.host_offset + done,
                    device: extent.device + done,
                    len,
                    ..extent
                });
                (round.len, done) = (round.len + len, done + len);
            }
        }
        rounds.extend((round.len > 0).then_some(round));
        Self { rounds, next: AtomicUsize::new(0) }
    }

    /// The next round that no thread has taken.
    pub(super) fn take(&self) -> Option<&Round<H>> {
        self.rounds.get(self.next.fetch_add(1, Ordering::Relaxed))
    }

    /// Whether any staging buffer may be used twice.
    pub(super) fn reuses_staging_buffers(&self) -> bool {
        self.rounds.len() > 2
    }

    /// Runs `work` on this thread, and on more threads if there are many rounds. Each thread gets two staging
    /// buffers, or one if the transfer has only one round.
    pub(super) fn run_on_threads(
        &self,
        ctx: &ExecContext,
        work: impl Fn(&mut [StagingBuffer]) -> Result<()> + Sync,
    ) -> Result<()> {
        let Some(max_len) = self.rounds.iter().map(|round| round.len).max() else { return Ok(()) };
        let staging = |_| {
            // SAFETY: each round writes the bytes that it then reads.
            let mut memory = unsafe { BufferMut::uninit(max_len, ctx, ctx.staging()) }?;
            let address = memory.ptr_mut(ctx.stream())?.address();
            Ok(StagingBuffer { _memory: memory, address, device_done: ctx.stream().record_lazily() })
        };
        let mut own = (0..self.rounds.len().min(2)).map(staging).collect::<Result<Vec<_>>>()?;
        let threads = self.rounds.len() / MIN_ROUNDS_PER_THREAD;
        if threads < 2 {
            return work(&mut own);
        }
        // If staging memory or threads run out, the transfer goes ahead with fewer threads.
        let wanted = 2 * (threads.min(MAX_THREADS).min(core_count()) - 1);
        let mut others: Vec<_> = (0..wanted).map_while(|index| staging(index).ok()).collect();
        let work = |staging_buffers: &mut [StagingBuffer]| {
            work(staging_buffers).inspect_err(|_| self.next.store(self.rounds.len(), Ordering::Relaxed))
        };
        thread::scope(|scope| {
            let start = |staging_buffers| {
                thread::Builder::new()
                    .name("cuarrow-copy".into())
                    .spawn_scoped(scope, || work(staging_buffers))
                    .ok()
            };
            let workers: Vec<_> = others.chunks_exact_mut(2).map_while(start).collect();
            let outcome = work(&mut own);
            let outcomes = workers
                .into_iter()
                .map(|worker| worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            outcomes.fold(outcome, Result::and)
        })
    }
}

//! What uploads and downloads share: rounds, the staging memory that they pass through, and the threads that run them.
//!
//! The device only ever touches staging memory, which a resource keeps until the stream is done with it. So the
//! caller's memory is free again as soon as a call returns, with an error or without.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{mem, panic, thread};

use cuarrow_base::MIB;

use super::BufferMut;
use crate::context::ExecContext;
use crate::error::Result;
use crate::stream::Event;

/// A thread stages this much at a time, twice over, so that its copy overlaps the device's.
/// It is also the size of a huge page.
pub(super) const ROUND_LEN: usize = 2 * MIB;
/// A span of this size starts a round, so that no two threads fault on one of its huge pages and both clear it.
pub(super) const LARGE_EXTENT: usize = 4 * ROUND_LEN;
/// Starting a thread takes about as long as a round does, so each needs several.
const MIN_ROUNDS_PER_THREAD: usize = 4;
/// Enough to fill the bus.
const MAX_THREADS: usize = 12;

/// A span is cut only at a multiple of this, so that no cut divides an offset or a view.
const CUT_ALIGNMENT: usize = 16;

/// Some bytes that go between the host and the device. `H` says where they are on the host.
#[derive(Clone, Copy)]
pub(super) struct Extent<H> {
    pub(super) host: H,
    /// How many of the host's bytes come before the span.
    pub(super) host_offset: usize,
    pub(super) device: usize,
    pub(super) len: usize,
    /// Whether it lies right after the one before, in the same allocation on the device.
    pub(super) follows_previous: bool,
}

/// Spans, or parts of them, that fill a stage from its start.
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
    /// Each span, and its offset in the stage.
    pub(super) fn host_copies(&self) -> impl Iterator<Item = (&Extent<H>, usize)> {
        self.extents.iter().scan(0, |end, extent| Some((extent, mem::replace(end, *end + extent.len))))
    }

    /// The address of each copy on the device, and its place in the stage. Neighbouring spans are one copy.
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
    /// Stream order does not order the CPU, which must wait for this before it touches the memory.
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

    pub(super) fn take(&self) -> Option<&Round<H>> {
        self.rounds.get(self.next.fetch_add(1, Ordering::Relaxed))
    }

    /// Whether any stage may be used twice.
    pub(super) fn reuses_staging_buffers(&self) -> bool {
        self.rounds.len() > 2
    }

    /// Runs `work` on this thread, and on others if there is much to do. Each gets two stages, or one if that is
    /// all that the transfer needs.
    pub(super) fn run_on_threads(
        &self,
        ctx: &ExecContext,
        work: impl Fn(&mut [StagingBuffer]) -> Result<()> + Sync,
    ) -> Result<()> {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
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
        // With too little staging memory, or no more threads to be had, it is only slower.
        let wanted = 2 * (threads.min(MAX_THREADS).min(*CORES) - 1);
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

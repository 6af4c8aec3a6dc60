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
pub(super) const ROUND: usize = 2 * MIB;
/// A span of this size starts a round, so that no two threads fault on one of its huge pages and both clear it.
pub(super) const LARGE: usize = 4 * ROUND;
/// Starting a thread takes about as long as a round does, so each needs several.
const ROUNDS_A_THREAD: usize = 4;
/// Enough to fill the bus.
const MOST_THREADS: usize = 12;

/// A span is cut only at a multiple of this, so that no cut divides an offset or a view.
const GRAIN: usize = 16;

/// Some bytes that go between the host and the device. `H` says where they are on the host.
#[derive(Clone, Copy)]
pub(super) struct Span<H> {
    pub(super) host: H,
    /// How many of the host's bytes come before the span.
    pub(super) skipped: usize,
    pub(super) device: usize,
    pub(super) len: usize,
    /// Whether it lies right after the one before, in the same allocation on the device.
    pub(super) continues: bool,
}

/// Spans, or parts of them, that fill a stage from its start.
pub(super) struct Round<H> {
    spans: Vec<Span<H>>,
    len: usize,
}

impl<H> Default for Round<H> {
    fn default() -> Self {
        Self { spans: Vec::new(), len: 0 }
    }
}

impl<H> Round<H> {
    /// Each span, and its offset in the stage.
    pub(super) fn on_host(&self) -> impl Iterator<Item = (&Span<H>, usize)> {
        self.spans.iter().scan(0, |end, span| Some((span, mem::replace(end, *end + span.len))))
    }

    /// The address of each copy on the device, and its place in the stage. Neighbouring spans are one copy.
    pub(super) fn on_device(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.spans.chunk_by(|_, next| next.continues).scan(0, |end, spans| {
            let start = *end;
            *end += spans.iter().map(|span| span.len).sum::<usize>();
            Some((spans[0].device, start..*end))
        })
    }
}

/// Staging memory for one round.
pub(super) struct Stage {
    _memory: BufferMut,
    pub(super) address: usize,
    /// Stream order does not order the CPU, which must wait for this before it touches the memory.
    pub(super) idle: Event,
}

/// The rounds of a transfer, which its threads take in turn.
pub(super) struct Rounds<H> {
    rounds: Vec<Round<H>>,
    next: AtomicUsize,
}

impl<H: Copy + Sync> Rounds<H> {
    pub(super) fn of(spans: impl IntoIterator<Item = Span<H>>) -> Self {
        let (mut rounds, mut round) = (Vec::new(), Round::default());
        for span in spans {
            let mut done = 0;
            while done < span.len {
                if ROUND - round.len < GRAIN || round.len > 0 && done == 0 && span.len >= LARGE {
                    rounds.push(mem::take(&mut round));
                }
                let len = (span.len - done).min((ROUND - round.len) / GRAIN * GRAIN);
                round.spans.push(Span {
                    skipped: span.skipped + done,
                    device: span.device + done,
                    len,
                    ..span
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
    pub(super) fn reuses_stages(&self) -> bool {
        self.rounds.len() > 2
    }

    /// Runs `work` on this thread, and on others if there is much to do. Each gets two stages, or one if that is
    /// all that the transfer needs.
    pub(super) fn share(
        &self,
        ctx: &ExecContext,
        work: impl Fn(&mut [Stage]) -> Result<()> + Sync,
    ) -> Result<()> {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
        let Some(longest) = self.rounds.iter().map(|round| round.len).max() else { return Ok(()) };
        let stage = |_| {
            // SAFETY: each round writes the bytes that it then reads.
            let mut memory = unsafe { BufferMut::uninit(longest, ctx, ctx.staging()) }?;
            let address = memory.ptr_mut(ctx.stream())?.address();
            Ok(Stage { _memory: memory, address, idle: ctx.stream().record_lazily() })
        };
        let mut own = (0..self.rounds.len().min(2)).map(stage).collect::<Result<Vec<_>>>()?;
        let threads = self.rounds.len() / ROUNDS_A_THREAD;
        if threads < 2 {
            return work(&mut own);
        }
        // With too little staging memory, or no more threads to be had, it is only slower.
        let wanted = 2 * (threads.min(MOST_THREADS).min(*CORES) - 1);
        let mut others: Vec<_> = (0..wanted).map_while(|index| stage(index).ok()).collect();
        let work = |stages: &mut [Stage]| {
            work(stages).inspect_err(|_| self.next.store(self.rounds.len(), Ordering::Relaxed))
        };
        thread::scope(|scope| {
            let start = |stages| {
                thread::Builder::new().name("cuarrow-copy".into()).spawn_scoped(scope, || work(stages)).ok()
            };
            let helpers: Vec<_> = others.chunks_exact_mut(2).map_while(start).collect();
            let outcome = work(&mut own);
            let outcomes = helpers
                .into_iter()
                .map(|helper| helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause)));
            outcomes.fold(outcome, Result::and)
        })
    }
}

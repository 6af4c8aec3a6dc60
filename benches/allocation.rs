//! The cost of a free and an allocation, and the memory that a pool holds.
//!
//! The workloads are those of `peers/rmm.cu`, timed in the same way: the mean over a fixed plan, from the first
//! allocation on. Each figure here is the median of five such runs.

mod common;

use std::alloc::Layout;
use std::hint::black_box;
use std::thread;
use std::time::Instant;

use cuarrow::Result;
use cuarrow::memory::{Allocation, Arena};
use cuarrow::prelude::*;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use self::common::{device, report};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// A way to hold a block.
trait Handle: Sized {
    fn allocate(size: usize, ctx: &ExecContext, out: &Resource) -> Result<Self>;
    fn free(self, ctx: &ExecContext, out: &Resource);
}

impl Handle for Allocation {
    fn allocate(size: usize, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        out.allocate(Layout::from_size_align(size, 256).expect("a small size"), ctx.stream())
    }

    fn free(self, ctx: &ExecContext, out: &Resource) {
        // SAFETY: it came from this resource on this stream, and was never used.
        unsafe { out.deallocate(self, ctx.stream()) }
    }
}

impl Handle for BufferMut {
    fn allocate(size: usize, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        // SAFETY: it is never read.
        unsafe { Self::uninit(size, ctx, out) }
    }

    fn free(self, _: &ExecContext, _: &Resource) {}
}

/// Keeps `live` blocks of log-uniform size, from 256 bytes to `largest`, replacing a random one each step.
struct Workload {
    live: usize,
    steps: Vec<(usize, usize)>,
}

impl Workload {
    fn new(steps: usize, live: usize, largest: usize, seed: u64) -> Self {
        let mut random = SmallRng::seed_from_u64(seed);
        let step = |_| {
            (random.random_range(0..live), random.random_range(8.0..(largest as f64).log2()).exp2() as usize)
        };
        Self { live, steps: (0..steps).map(step).collect() }
    }

    fn peak(&self) -> usize {
        let (mut sizes, mut bytes) = (vec![0; self.live], 0);
        let live_after = |&(slot, size): &(usize, usize)| {
            bytes = bytes + size - std::mem::replace(&mut sizes[slot], size);
            bytes
        };
        self.steps.iter().map(live_after).max().unwrap_or(0)
    }

    /// Nanoseconds a step, on a new stream.
    fn run<H: Handle>(&self, out: &Resource) -> Result<f64> {
        self.run_on::<H>(ExecContext::new(out.device())?, out)
    }

    fn run_on<H: Handle>(&self, ctx: ExecContext, out: &Resource) -> Result<f64> {
        let mut blocks: Vec<Option<H>> = (0..self.live).map(|_| None).collect();
        let start = Instant::now();
        for &(slot, size) in &self.steps {
            blocks[slot].take().into_iter().for_each(|block| block.free(&ctx, out));
            blocks[slot] = Some(H::allocate(size, &ctx, out)?);
        }
        let each = start.elapsed().as_secs_f64() * 1e9 / self.steps.len() as f64;
        black_box(blocks).into_iter().flatten().for_each(|block| block.free(&ctx, out));
        ctx.synchronize().map(|()| each)
    }

    /// Spreads the blocks over new streams. One thread takes all the steps, so the peak is the same.
    fn run_on_streams(&self, streams: usize, out: &Resource) -> Result<()> {
        let contexts = (0..streams).map(|_| ExecContext::new(out.device())).collect::<Result<Vec<_>>>()?;
        let mut blocks: Vec<Option<BufferMut>> = (0..self.live).map(|_| None).collect();
        for &(slot, size) in &self.steps {
            blocks[slot] = None;
            blocks[slot] = Some(Handle::allocate(size, &contexts[slot % streams], out)?);
        }
        Ok(())
    }
}

fn median(samples: impl Iterator<Item = Result<f64>>) -> Result<f64> {
    let mut samples = samples.collect::<Result<Vec<_>>>()?;
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}

fn of_five(run: impl Fn() -> Result<f64>) -> Result<f64> {
    median((0..5).map(|_| run()))
}

/// The median thread's nanoseconds a step, with each of `workloads` on a thread and a stream of its own.
fn in_parallel<H: Handle>(workloads: &[Workload], out: &Resource) -> Result<f64> {
    // Unlike RMM's, these threads would finish one after another if they did not start together.
    let start = &std::sync::Barrier::new(workloads.len());
    thread::scope(|scope| {
        let spawn = |workload| {
            scope.spawn(move || {
                let ctx = ExecContext::new(out.device());
                start.wait();
                Workload::run_on::<H>(workload, ctx?, out)
            })
        };
        let threads: Vec<_> = workloads.iter().map(spawn).collect();
        median(threads.into_iter().map(|thread| thread.join().expect("no panic")))
    })
}

fn churn<H: Handle>(who: &str, out: &Resource) -> Result<()> {
    Workload::new(50_000, 1000, 4 * MIB, 0).run::<H>(out)?;
    let cases = [("1 live block", 1), ("1,000 live blocks", 1000), ("20,000 live blocks", 20_000)];
    for (seed, (case, live)) in (1..).zip(cases) {
        let workload = Workload::new(200_000, live, 4 * MIB, seed);
        report("allocation", case, who, of_five(|| workload.run::<H>(out))?, "ns");
    }
    let workloads: Vec<_> = (0..8).map(|seed| Workload::new(30_000, 1000, 4 * MIB, seed)).collect();
    let each = of_five(|| in_parallel::<H>(&workloads, out))?;
    report("allocation", "8 threads with 1,000 each", who, each, "ns");
    Ok(())
}

fn overheads(pool: &Pool) -> Result<()> {
    let row = |case, nanoseconds| report("other allocations", case, "cuarrow", nanoseconds, "ns");
    let (workload, counted) = (Workload::new(200_000, 1, 4 * MIB, 1), Statistics::new(pool));
    let added =
        (0..21).map(|_| Ok(workload.run::<Allocation>(&counted)? - workload.run::<Allocation>(pool)?));
    row("what `Statistics` adds", median(added)?);

    let one_size = |size| Workload { live: 1, steps: vec![(0, size); 200_000] };
    let threads = |count| {
        let workloads: Vec<_> = (0..count).map(|_| one_size(64 << 10)).collect();
        of_five(|| in_parallel::<Allocation>(&workloads, pool))
    };
    row("64 KiB on one thread", threads(1)?);
    row("64 KiB on each of 8 threads", threads(8)?);

    for (case, holes) in [("2 KiB among 1,000 holes", 1000), ("2 KiB among 50,000 holes", 50_000)] {
        let (ctx, pool) = (ExecContext::new(pool.device())?, Pool::new(pool.device())?);
        let blocks = (0..2 * holes)
            .map(|_| <BufferMut as Handle>::allocate(1024, &ctx, &pool))
            .collect::<Result<Vec<_>>>()?;
        let _between: Vec<_> = blocks.into_iter().step_by(2).collect();
        let workload = one_size(2048);
        row(case, of_five(|| workload.run_on::<Allocation>(ctx.clone(), &pool))?);
    }
    Ok(())
}

fn large_blocks(device: &Device) -> Result<()> {
    for (who, streams) in [("`Pool`, on one stream", 1), ("`Pool`, on eight streams", 8)] {
        for (case, seed) in [("first seed", 4), ("second seed", 5), ("third seed", 6)] {
            let workload = Workload::new(100_000, 500, 256 * MIB, seed);
            let peak = workload.peak();
            let held =
                |pool: Pool| workload.run_on_streams(streams, &pool).map(|()| pool.report().reserved_bytes);
            report(
                "memory held",
                case,
                who,
                held(Pool::new(device)?)? as f64 / peak as f64,
                "times the peak",
            );
            // The benchmark fails unless the same steps also fit under this limit.
            held(Pool::builder(device).limit(peak / 100 * 115).build()?)?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let device = device()?;
    // As RMM's are, except where the device is smaller. The host's memory is never touched.
    let size = (24 * GIB).min(device.total_memory() / 4 * 3);
    let pool = Pool::builder(&device).initial_size(size).build()?;
    churn::<Allocation>("`Pool`, through `Resource`", &pool)?;
    churn::<BufferMut>("`Pool`, through `BufferMut`", &pool)?;
    overheads(&pool)?;
    churn::<Allocation>("`Arena`, through `Resource`", &*Arena::new(&pool, size)?)?;
    drop(pool);
    large_blocks(&device)
}

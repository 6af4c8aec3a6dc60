//! The promises that every memory resource makes, as tests.

use std::alloc::Layout;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::thread;
use std::time::{Duration, Instant};

use cuarrow_base::Size;
use cuarrow_memory::{
    ALIGNMENT, Allocation, Buffer, BufferMut, ErrorKind, ExecContext, Pool, Resource, Stream,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::Stall;

const MAX_BLOCK: usize = 64 << 10;
/// How long a stream is stalled. The stall ends by a timer and not when the check's work returns, because a
/// resource is allowed to block until the stream has finished.
const STALL_TIME: Duration = Duration::from_millis(40);

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;
type Check = fn(Resource) -> Outcome;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}

/// Checks that a resource keeps the promises of [`MemoryResource`](cuarrow_memory::MemoryResource):
/// alignment, no overlap, stream order, threads, failing cleanly, reusing freed memory, and outliving its
/// last handle.
///
/// `make` is called for each check. Its resource must serve blocks of up to 64 KiB, and 32 MiB of them at
/// once. It must hand out a freed address again before it has served 2 GiB more than the `reserved_bytes` of
/// its report. A resource that gives memory back to the driver too early can fault the device, so try the
/// host first.
///
/// # Panics
///
/// If a promise is broken, naming it.
///
/// ```
/// use cuarrow_memory::{Device, Limit, Pool};
/// use cuarrow_testing::assert_resource_conforms;
///
/// let pool = Pool::new(&Device::detect())?;
/// assert_resource_conforms(|| Limit::new(&pool, 32 << 20).into());
/// # Ok::<(), cuarrow_memory::Error>(())
/// ```
#[track_caller]
pub fn assert_resource_conforms(mut make: impl FnMut() -> Resource) {
    if let Ok(Some(fault)) = find_broken_promise(|| Ok::<_, Infallible>(make())) {
        panic!("{fault}");
    }
}

/// As [`assert_resource_conforms`], but it does not panic. It returns a description of the first broken
/// promise, or `None` if the resource conforms. If `make` fails, its error is returned.
pub fn find_broken_promise<E>(mut make: impl FnMut() -> Result<Resource, E>) -> Result<Option<String>, E> {
    let checks: [(_, Check); 9] = [
        ("an allocation has the layout that was asked for", check_layouts),
        ("live allocations do not overlap", check_overlap),
        ("threads may share a resource", check_threads),
        ("an impossible request fails cleanly", check_impossible_requests),
        ("freed memory is used again", check_frees),
        ("another stream's reuse follows the last write", check_reuse_after_write),
        ("a reader follows the writer of reused memory", check_read_after_reuse),
        ("memory is not reused under a reader", check_reuse_under_reader),
        ("pending work survives the resource", check_early_drop),
    ];
    for (promise, check) in checks {
        let resource = make()?;
        let name = format!("{resource:?}");
        if let Err(fault) = check(resource) {
            return Ok(Some(format!("{name} does not conform: {promise}: {fault}")));
        }
    }
    Ok(None)
}

/// Contexts that do not use the device's defaults. Each has already allocated and downloaded once, since
/// getting new memory from the driver may wait for a stalled stream.
fn contexts<const N: usize>(resource: &Resource) -> cuarrow_memory::Result<[ExecContext; N]> {
    let pool = Pool::new(resource.device())?;
    let contexts = (0..N).map(|_| {
        let ctx = ExecContext::builder(resource.device()).temp(&pool).build()?;
        filled(0, MAX_BLOCK, &ctx, &pool)?.to_host(&ctx).map(|_| ctx)
    });
    let contexts = contexts.collect::<cuarrow_memory::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| contexts[index].clone()))
}

fn filled(byte: u8, len: usize, ctx: &ExecContext, out: &Resource) -> cuarrow_memory::Result<Buffer> {
    // SAFETY: every byte is written on the next line.
    let mut buffer = unsafe { BufferMut::uninit(len, ctx, out) }?;
    buffer.fill(byte, ctx)?;
    Ok(buffer.freeze())
}

fn check_filled_with(buffer: &Buffer, byte: u8, ctx: &ExecContext) -> Outcome {
    let bytes = buffer.to_host(ctx)?;
    ensure!(bytes == vec![byte; bytes.len()], "{buffer:?} was filled with {byte}, and then changed");
    Ok(())
}

/// Runs `work` while `stream` is stalled for [`STALL_TIME`].
fn stalled<T>(
    stream: &Stream,
    work: impl FnOnce() -> cuarrow_memory::Result<T>,
) -> cuarrow_memory::Result<T> {
    let stall = Stall::new(stream)?;
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(STALL_TIME);
            drop(stall);
        });
        work()
    })
}

fn check_layouts(resource: Resource) -> Outcome {
    let (stream, before) =
        (Stream::new(resource.device())?, resource.report().map(|report| report.live_bytes));
    let mut live = Vec::new();
    for (size, align) in
        [(1, 1), (100, 8192), (255, 8), (257, 512), (100, 8192), (MAX_BLOCK, 256), (1, 1 << 16)]
    {
        match resource.allocate(Layout::from_size_align(size, align)?, &stream) {
            Ok(allocation) => live.push((allocation, size, align.max(ALIGNMENT))),
            Err(_) if align > ALIGNMENT => {}
            Err(error) => return Err(error.into()),
        }
    }
    for (allocation, size, align) in live {
        let (address, layout) = (allocation.address(), allocation.layout());
        // SAFETY: it came from this resource on this stream, and was never used.
        unsafe { resource.deallocate(allocation, &stream) };
        ensure!(address != 0 && address.is_multiple_of(align), "{address:#x} is not aligned to {align}");
        ensure!(
            (layout.size(), layout.align()) == (size, align),
            "asked for {size} bytes aligned to {align}, got {layout:?}"
        );
    }
    let after = resource.report().map(|report| report.live_bytes);
    ensure!(after <= before, "live bytes went from {before:?} to {after:?}");
    Ok(())
}

/// Replaces random blocks with new ones. Each block is filled with its own byte, which is checked before the
/// block is freed.
fn replace_random_blocks(seed: u8, steps: u8, ctx: &ExecContext, out: &Resource) -> Outcome {
    let (mut random, mut blocks) = (SmallRng::seed_from_u64(seed.into()), [const { None }; 24]);
    for step in 0..steps {
        let (slot, byte) = (random.random_range(0..blocks.len()), step.wrapping_add(seed.wrapping_mul(64)));
        blocks[slot].take().map_or(Ok(()), |(old, byte)| check_filled_with(&old, byte, ctx))?;
        let len = 2_f64.powf(random.random_range(0.0..16.0)) as usize;
        blocks[slot] = Some((filled(byte, len, ctx, out)?, byte));
    }
    blocks.iter().flatten().try_for_each(|(block, byte)| check_filled_with(block, *byte, ctx))
}

fn check_overlap(resource: Resource) -> Outcome {
    let [ctx] = contexts(&resource)?;
    replace_random_blocks(0, 200, &ctx, &resource)
}

fn check_threads(resource: Resource) -> Outcome {
    let (contexts, shared) = (contexts::<4>(&resource)?, &resource);
    thread::scope(|scope| {
        let threads: Vec<_> = contexts
            .iter()
            .zip(0..)
            .map(|(ctx, seed)| scope.spawn(move || replace_random_blocks(seed, 64, ctx, shared)))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
    })
}

fn check_impossible_requests(resource: Resource) -> Outcome {
    let [ctx] = contexts(&resource)?;
    let kept = filled(1, 1000, &ctx, &resource)?;
    for size in [1 << 60, isize::MAX as usize - 255] {
        let kind =
            resource.allocate(Layout::from_size_align(size, 1)?, ctx.stream()).map_err(|error| error.kind());
        ensure!(
            matches!(kind, Err(ErrorKind::OutOfMemory | ErrorKind::InvalidArgument)),
            "a request for {size} bytes gave {kind:?}"
        );
    }
    check_filled_with(&filled(2, 1000, &ctx, &resource)?, 2, &ctx)?;
    check_filled_with(&kept, 1, &ctx)
}

/// Allocates and frees the same amount over and over. A resource that never frees either runs out, or never
/// gives an address twice. The blocks are not touched, so most of a leak on the host costs only addresses.
fn check_frees(resource: Resource) -> Outcome {
    const BLOCKS_AT_ONCE: usize = 16;
    /// Four times what a resource must hold, so that a small resource that frees only some of its blocks runs
    /// out too.
    const MIN_SERVED: usize = 128 << 20;
    /// A resource may go through all of its memory before it returns to a freed block.
    const MAX_UNREPORTED: usize = 2 << 30;
    let max_served =
        resource.report().map_or(0, |report| report.reserved_bytes).saturating_add(MAX_UNREPORTED);
    let (stream, layout) = (Stream::new(resource.device())?, Layout::from_size_align(MAX_BLOCK, ALIGNMENT)?);
    let (mut freed, mut has_reused, mut served) = (BTreeSet::new(), false, 0);
    while served < MIN_SERVED || !has_reused {
        ensure!(served <= max_served, "it served {}, and gave no freed address again", Size(served));
        let mut blocks = Vec::new();
        let outcome = (0..BLOCKS_AT_ONCE).try_for_each(|_| {
            allocate_with_retries(&resource, layout, &stream).map(|block| blocks.push(block))
        });
        for block in blocks {
            let address = block.address();
            has_reused |=
                freed.range(address.saturating_sub(MAX_BLOCK - 1)..address + MAX_BLOCK).next().is_some();
            freed.insert(address);
            served += MAX_BLOCK;
            // SAFETY: it came from this resource on this stream, and was never used.
            unsafe { resource.deallocate(block, &stream) };
        }
        let live = Size(BLOCKS_AT_ONCE * MAX_BLOCK);
        outcome.map_err(|error| {
            format!("it failed after serving {}, with under {live} live: {error}", Size(served))
        })?;
        stream.synchronize()?;
    }
    Ok(())
}

/// Retries for up to a second, so that a resource that frees on another thread has time to do so.
fn allocate_with_retries(
    resource: &Resource,
    layout: Layout,
    stream: &Stream,
) -> cuarrow_memory::Result<Allocation> {
    let deadline = Instant::now() + Duration::from_secs(1);
    loop {
        match resource.allocate(layout, stream) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// Allocates enough blocks that one of them is likely to reuse the block that was just freed.
fn filled_blocks(byte: u8, ctx: &ExecContext, out: &Resource) -> cuarrow_memory::Result<Vec<Buffer>> {
    (0..32).map(|_| filled(byte, MAX_BLOCK, ctx, out)).collect()
}

fn check_reuse_after_write(resource: Resource) -> Outcome {
    let [a, b] = contexts(&resource)?;
    let mut block = BufferMut::zeroed(MAX_BLOCK, &a, &resource)?;
    let twos = stalled(a.stream(), || {
        block.fill(1, &a)?;
        drop(block);
        filled_blocks(2, &b, &resource)
    })?;
    a.synchronize()?;
    twos.iter().try_for_each(|twos| check_filled_with(twos, 2, &b))
}

fn check_read_after_reuse(resource: Resource) -> Outcome {
    let [a, b] = contexts(&resource)?;
    let mut block = BufferMut::zeroed(MAX_BLOCK, &a, &resource)?;
    let copy = stalled(a.stream(), || {
        block.fill(1, &a)?;
        drop(block);
        filled(2, MAX_BLOCK, &a, &resource)?.copy(&b, b.temp())
    })?;
    check_filled_with(&copy, 2, &b)
}

fn check_reuse_under_reader(resource: Resource) -> Outcome {
    let [a, b, c] = contexts(&resource)?;
    let sevens = filled(7, MAX_BLOCK, &a, &resource)?;
    let (copy, _nines) = stalled(b.stream(), || {
        let copy = sevens.copy(&b, b.temp())?;
        drop(sevens);
        Ok((copy, [filled_blocks(9, &c, &resource)?, filled_blocks(9, &a, &resource)?]))
    })?;
    check_filled_with(&copy, 7, &b)
}

fn check_early_drop(resource: Resource) -> Outcome {
    let [ctx] = contexts(&resource)?;
    let fives = filled(5, MAX_BLOCK, &ctx, &resource)?;
    drop(resource);
    check_filled_with(&fives, 5, &ctx)?;
    let copy = stalled(ctx.stream(), || {
        let copy = fives.copy(&ctx, ctx.temp());
        drop(fives);
        copy
    })?;
    check_filled_with(&copy, 5, &ctx)
}

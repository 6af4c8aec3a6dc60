//! The conformance suite passes correct resources, and catches each kind of faulty one.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use cuarrow_harness::device_tests;
use cuarrow_memory::*;
use cuarrow_testing::*;

device_tests![
    a_resource_of_ones_own_joins_in_a_few_lines,
    each_kind_of_fault_is_caught,
    a_resource_that_never_frees_fails,
    a_placement_that_does_not_free_fails,
    a_resource_that_is_slow_to_reuse_memory_passes
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    IgnoresAlignment,
    Overlaps,
    IgnoresStreams,
    WrongError,
}

/// Cuts blocks of one size from a slab that is never freed, so that its faults do no harm.
#[derive(Debug)]
struct Slab {
    device: Device,
    whole: Allocation,
    /// Each free block's offset, with the point at which it was freed.
    free: Mutex<Vec<(usize, Option<Event>)>>,
    fault: Fault,
}

const BLOCK: usize = 128 << 10;

impl Slab {
    fn over(pool: &Pool, fault: Fault) -> Resource {
        let stream = Stream::new(pool.device()).unwrap();
        let whole = pool.allocate(Layout::from_size_align(129 * BLOCK, BLOCK).unwrap(), &stream).unwrap();
        let (start, step) = match fault {
            Fault::IgnoresAlignment => (256, BLOCK),
            Fault::Overlaps => (0, 0),
            _ => (0, BLOCK),
        };
        let free = Mutex::new((0..128).map(|index| (start + index * step, None)).collect());
        Resource::new(Self { device: pool.device().clone(), whole, free, fault })
    }
}

// SAFETY: with no fault, blocks are disjoint parts of the slab and wait for their last free. With one, the
// promises are broken on purpose, over plain bytes that stay mapped.
unsafe impl MemoryResource for Slab {
    fn device(&self) -> &Device {
        &self.device
    }

    fn kind(&self) -> MemoryKind {
        if self.device.cuda_ordinal().is_some() { MemoryKind::Device } else { MemoryKind::Host }
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let kind = if self.fault == Fault::WrongError { ErrorKind::Driver } else { ErrorKind::OutOfMemory };
        let block = (layout.size() <= BLOCK / 2).then(|| self.free.lock().unwrap().pop()).flatten();
        let (offset, freed) = block.ok_or_else(|| Error::new(kind, "no block"))?;
        freed.filter(|_| self.fault != Fault::IgnoresStreams).map_or(Ok(()), |freed| stream.wait(&freed))?;
        // SAFETY: see above.
        unsafe {
            match self.fault {
                Fault::IgnoresAlignment => {
                    Ok(Allocation::from_raw(self.whole.address() + offset, layout, offset))
                }
                _ => self.whole.carve(offset, layout, offset),
            }
        }
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        self.free.lock().unwrap().push((allocation.token(), stream.record().ok()));
    }
}

fn a_resource_of_ones_own_joins_in_a_few_lines(device: &Device) {
    let pool = Pool::new(device).unwrap();
    assert_resource_conforms(|| Slab::over(&pool, Fault::None));
}

#[track_caller]
fn assert_does_not_conform(device: &Device, words: &str, make: impl FnMut() -> Resource) {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| ()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| assert_resource_conforms(make)));
    panic::set_hook(hook);
    ExecContext::synchronize_all(device).unwrap();
    let message = *outcome.expect_err(words).downcast::<String>().unwrap();
    assert!(message.contains(words), "{words}: {}", &message[message.find("does not conform").unwrap()..]);
}

fn each_kind_of_fault_is_caught(device: &Device) {
    let pool = Pool::new(device).unwrap();
    for (fault, words) in [
        (Fault::IgnoresAlignment, "is not aligned to 8192"),
        (Fault::Overlaps, "live allocations do not overlap"),
        (Fault::WrongError, "an impossible request fails cleanly"),
        (Fault::IgnoresStreams, "another stream's reuse follows the last write"),
    ] {
        assert_does_not_conform(device, words, || Slab::over(&pool, fault));
    }
}

/// Holds back the latest frees from its upstream, and has no report.
#[derive(Debug)]
struct Quarantine {
    upstream: Resource,
    capacity: usize,
    held: Mutex<VecDeque<(Allocation, Event)>>,
}

impl Quarantine {
    fn over(upstream: &Resource, capacity: usize) -> Resource {
        Resource::new(Self { upstream: upstream.clone(), capacity, held: Mutex::default() })
    }
}

// SAFETY: allocations pass through unchanged, and each goes back on a stream that has waited for its free.
unsafe impl MemoryResource for Quarantine {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        self.upstream.allocate(layout, stream)
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        let mut held = self.held.lock().unwrap();
        held.push_back((allocation, stream.record().unwrap()));
        if held.len() > self.capacity {
            let (oldest, freed) = held.pop_front().unwrap();
            stream.wait(&freed).unwrap();
            // SAFETY: it came from the upstream, and the stream now follows its uses.
            unsafe { self.upstream.deallocate(oldest, stream) };
        }
    }
}

fn a_resource_that_never_frees_fails(device: &Device) {
    let unlimited = Pool::new(device).unwrap();
    let words = "freed memory is used again: it served 2.0 GiB, and gave no freed address again";
    assert_does_not_conform(device, words, || Quarantine::over(&unlimited, usize::MAX));
    drop(unlimited);
    let limited = Pool::builder(device).limit(64 << 20).build().unwrap();
    let words = "freed memory is used again: it failed after serving";
    assert_does_not_conform(device, words, || Quarantine::over(&limited, usize::MAX));
}

/// Best fit, except that it frees only the blocks whose turn satisfies `frees`.
#[derive(Debug)]
struct Forgetful {
    inner: BestFit,
    turn: usize,
    frees: fn(usize) -> bool,
}

// SAFETY: `BestFit` chooses every place. A block that is not freed only leaks.
unsafe impl Placement for Forgetful {
    fn start(&mut self, range: Range<usize>) {
        self.inner.start(range);
    }

    fn place(&mut self, layout: Layout) -> Option<(usize, usize)> {
        self.inner.place(layout)
    }

    fn free(&mut self, address: usize, layout: Layout, token: usize) {
        self.turn += 1;
        if (self.frees)(self.turn) {
            self.inner.free(address, layout, token);
        }
    }

    fn largest_free(&self) -> usize {
        self.inner.largest_free()
    }
}

fn a_placement_that_does_not_free_fails(device: &Device) {
    let pool = Pool::new(device).unwrap();
    let arena = |len, frees| {
        Arena::with_placement(&pool, len, Forgetful { inner: BestFit::default(), turn: 0, frees })
            .unwrap()
            .into()
    };
    let words = "freed memory is used again: it failed after serving";
    assert_does_not_conform(device, words, || arena(32 << 20, |_| false));
    assert_does_not_conform(device, words, || arena(256 << 20, |_| false));
    assert_does_not_conform(device, words, || arena(32 << 20, |turn| turn.is_multiple_of(2)));
    assert_resource_conforms(|| arena(32 << 20, |_| true));
}

fn a_resource_that_is_slow_to_reuse_memory_passes(device: &Device) {
    let pool = Pool::new(device).unwrap();
    // This many of the suite's largest blocks are 256 MiB.
    assert_resource_conforms(|| Quarantine::over(&pool, 4096));
}

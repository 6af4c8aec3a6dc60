//! The policies that decide where in an arena each allocation goes.

use std::alloc::Layout;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Debug};
use std::ops::Range;

use crate::heap::{BlockId, Heap, Owner, READY, Request};

/// Decides where in an [`Arena`](crate::Arena) each allocation goes.
///
/// A policy only does arithmetic on addresses. The arena does the locking and the ordering of streams. It
/// passes only sizes and alignments that are multiples of 256, and no empty request.
///
/// # Safety
///
/// After [`start`](Self::start), each block that [`place`](Self::place) returns is aligned as asked, lies
/// within the range, and overlaps no other that has yet to be passed to [`free`](Self::free).
pub unsafe trait Placement: Debug + Send + 'static {
    /// Forgets any earlier blocks, and starts to manage `range`. Both of its ends are multiples of 256.
    fn start(&mut self, range: Range<usize>);

    /// Finds a place for a block, and returns its address and a token for the policy's own use. Returns
    /// `None` if nothing fits.
    fn place(&mut self, layout: Layout) -> Option<(usize, usize)>;

    /// Frees a block. It is passed the layout and the token from [`place`](Self::place).
    fn free(&mut self, address: usize, layout: Layout, token: usize);

    /// The size of the largest free block, for reports.
    fn largest_free(&self) -> usize;
}

/// The default policy: a two-level segregated fit, which takes constant time and keeps blocks under 1 MiB
/// apart from larger ones. It searches every free block before it fails.
pub struct Segregated(Heap);

impl Default for Segregated {
    fn default() -> Self {
        Self(Heap::new(true))
    }
}

// SAFETY: the heap hands out disjoint, aligned blocks of the one span that it is given.
unsafe impl Placement for Segregated {
    fn start(&mut self, range: Range<usize>) {
        *self = Self::default();
        if !range.is_empty() {
            self.0.add_span(range, None, Owner::NOBODY);
        }
    }

    fn place(&mut self, layout: Layout) -> Option<(usize, usize)> {
        let (heap, request) = (&mut self.0, Request::of(layout));
        let search = |heap: &mut Heap| {
            heap.search(READY, request, usize::MAX).map(|(id, _)| heap.allocate_from(id, request))
        };
        let block = heap.allocate(Owner::NOBODY, request).or_else(|| search(heap)).or_else(|| {
            heap.merge_free_blocks(READY, Owner::NOBODY);
            search(heap)
        })?;
        Some((block.address, block.id as usize))
    }

    fn free(&mut self, _: usize, _: Layout, token: usize) {
        self.0.free(token as BlockId, Owner::NOBODY);
    }

    fn largest_free(&self) -> usize {
        self.0.largest_free()
    }
}

impl Debug for Segregated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Segregated")
    }
}

/// Chooses the smallest free block that fits, and the lowest address among equals. It takes logarithmic time.
#[derive(Default)]
pub struct BestFit {
    /// Each free block's end, by its start.
    by_address: BTreeMap<usize, usize>,
    /// Each free block's length and start.
    by_size: BTreeSet<(usize, usize)>,
}

impl BestFit {
    fn insert(&mut self, block: Range<usize>) {
        if !block.is_empty() {
            self.by_address.insert(block.start, block.end);
            self.by_size.insert((block.len(), block.start));
        }
    }

    /// Removes the free block at `start`, and returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        self.by_address.remove(&start).inspect(|end| _ = self.by_size.remove(&(end - start, start)))
    }
}

// SAFETY: free blocks are disjoint parts of the range, and a block is cut from one that holds it aligned.
unsafe impl Placement for BestFit {
    fn start(&mut self, range: Range<usize>) {
        *self = Self::default();
        self.insert(range);
    }

    fn place(&mut self, layout: Layout) -> Option<(usize, usize)> {
        let mut blocks = self.by_size.range((layout.size(), 0)..);
        let (start, placed) =
            blocks.find_map(|&(len, start)| Some((start, first_fit(start..start + len, layout)?)))?;
        let end = self.remove(start)?;
        self.insert(start..placed.start);
        self.insert(placed.end..end);
        Some((placed.start, 0))
    }

    fn free(&mut self, address: usize, layout: Layout, _: usize) {
        let before = self.by_address.range(..address).next_back().filter(|(_, end)| **end == address);
        let (start, end) = (before.map_or(address, |(&start, _)| start), address + layout.size());
        self.remove(start);
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }

    fn largest_free(&self) -> usize {
        self.by_size.last().map_or(0, |&(len, _)| len)
    }
}

impl Debug for BestFit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BestFit")
    }
}

/// Places each block after the previous one. Space can be reused only when the highest block is freed, or
/// when all blocks are.
#[derive(Default)]
pub struct Bump {
    range: Range<usize>,
    next: usize,
    live: usize,
}

// SAFETY: every live block lies below `next`, and new ones are cut from above it.
unsafe impl Placement for Bump {
    fn start(&mut self, range: Range<usize>) {
        *self = Self { next: range.start, range, live: 0 };
    }

    fn place(&mut self, layout: Layout) -> Option<(usize, usize)> {
        let (before, placed) = (self.next, first_fit(self.next..self.range.end, layout)?);
        (self.next, self.live) = (placed.end, self.live + 1);
        Some((placed.start, before))
    }

    fn free(&mut self, address: usize, layout: Layout, before: usize) {
        self.live -= 1;
        if self.live == 0 {
            self.next = self.range.start;
        } else if address + layout.size() == self.next {
            self.next = before;
        }
    }

    fn largest_free(&self) -> usize {
        self.range.end - self.next
    }
}

impl Debug for Bump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Bump")
    }
}

/// The lowest place in `space` for `layout`.
fn first_fit(space: Range<usize>, layout: Layout) -> Option<Range<usize>> {
    let start = space.start.checked_next_multiple_of(layout.align())?;
    Some(start..start.checked_add(layout.size()).filter(|&end| end <= space.end)?)
}

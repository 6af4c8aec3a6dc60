//! The bookkeeping of a sub-allocator: which addresses are free, and whose work may still touch them.
//!
//! This is arithmetic only. It never touches the memory, a stream or the driver.
//!
//! Free blocks are filed by *lane*. A block in a stream's lane may be reused at once by that stream
//! alone; one in the [`CLEAN`] lane by any. Each lane has two zones, so that small blocks gather in
//! slabs of their own instead of splitting the space that large ones need.

mod bins;
mod loans;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::{iter, mem};

use cuarrow_base::MIB;

use self::bins::{Bins, class_above, class_of};
pub(crate) use self::loans::Piece;
pub(crate) use self::spans::Unit;
use crate::allocation::{ALIGNMENT, RegionRef};

pub(crate) type BlockId = u32;
pub(crate) type Lane = u32;

/// The lane of free blocks on which no work is pending.
pub(crate) const CLEAN: Lane = 0;
/// In place of a lane: the block is allocated.
const USED: Lane = Lane::MAX;
/// In place of a lane: the addresses have no memory behind them.
const GAP: Lane = Lane::MAX - 1;
const NONE: BlockId = BlockId::MAX;

/// Requests under this size are small, in a heap that keeps small blocks apart.
pub(crate) const SMALL: usize = MIB;
/// How much is moved to the small zone at a time.
pub(crate) const SLAB: usize = 2 * MIB;
/// A freed block absorbs a clean neighbour up to this size. Absorbing any would let one small free
/// withhold most of the heap from the other streams.
const REACH: usize = 32 * MIB;

/// Who may reuse a free block: the stream of `lane` at once, and others when it has finished `tick`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub(crate) lane: Lane,
    pub(crate) tick: u64,
    /// The block merges with no block of the lane that was freed before this tick.
    pub(crate) merges_from: u64,
}

impl Owner {
    pub(crate) const NOBODY: Self = Self::new(CLEAN, 0);

    #[inline]
    pub(crate) const fn new(lane: Lane, tick: u64) -> Self {
        Self { lane, tick, merges_from: 0 }
    }
}

/// A size and an alignment, both multiples of 256. The size is not zero, and the sum does not overflow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) len: usize,
    pub(crate) align: usize,
}

impl Request {
    #[inline]
    pub(crate) fn of(layout: std::alloc::Layout) -> Self {
        Self { len: layout.size().max(1).next_multiple_of(ALIGNMENT), align: layout.align().max(ALIGNMENT) }
    }

    /// The length of a block that fits the request wherever it starts.
    #[inline]
    pub(crate) fn padded(self) -> usize {
        self.len + (self.align - ALIGNMENT)
    }

    #[inline]
    fn padding_at(self, start: usize) -> usize {
        start.wrapping_neg() & (self.align - 1)
    }
}

/// An allocated block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    pub(crate) id: BlockId,
    pub(crate) address: usize,
    /// The tick at which the memory was last freed, or zero if it was clean.
    pub(crate) tick: u64,
    pub(crate) region: Option<RegionRef>,
}

/// One cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Node {
    start: usize,
    len: usize,
    tick: u64,
    region: Option<RegionRef>,
    /// Neighbours by address, within one span.
    left: BlockId,
    right: BlockId,
    /// Neighbours in a free list.
    previous: BlockId,
    next: BlockId,
    lane: Lane,
    /// The size class that it is listed in.
    class: u16,
    small: bool,
}

impl Node {
    fn end(&self) -> usize {
        self.start + self.len
    }

    #[inline]
    fn fits(&self, request: Request) -> bool {
        request.padding_at(self.start) + request.len <= self.len
    }
}

pub(crate) struct Heap {
    nodes: Vec<Node>,
    spare: Vec<BlockId>,
    /// By lane, then large and small.
    bins: Vec<[Bins; 2]>,
    gaps: BTreeMap<usize, BlockId>,
    /// The blocks that are lent to other heaps, by address.
    lent: BTreeMap<usize, BlockId>,
    small_below: usize,
}

impl Heap {
    pub(crate) fn new(small_apart: bool) -> Self {
        Self {
            nodes: Vec::new(),
            spare: Vec::new(),
            bins: vec![Default::default()],
            gaps: BTreeMap::new(),
            lent: BTreeMap::new(),
            small_below: if small_apart { SMALL } else { 0 },
        }
    }

    pub(crate) fn add_lane(&mut self) -> Lane {
        self.bins.push(Default::default());
        (self.bins.len() - 1) as Lane
    }

    pub(crate) fn is_lane_empty(&self, lane: Lane) -> bool {
        self.bins[lane as usize].iter().all(Bins::is_empty)
    }

    /// Allocates from the owner's lane or the clean one, in constant time. May miss a tight fit.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, owner: Owner, request: Request) -> Option<Block> {
        let small = request.padded() < self.small_below;
        let id = match self
            .good_fit(owner.lane, small, request)
            .or_else(|| self.good_fit(CLEAN, small, request))
        {
            Some(id) => id,
            None if small => self.add_slab(owner)?,
            None => return None,
        };
        Some(self.take(id, request))
    }

    /// Finds the smaller of the blocks that fit in the large zones of `lane` and of the clean lane, with its length.
    pub(crate) fn closest_fit(&self, lane: Lane, request: Request) -> Option<(BlockId, usize)> {
        let fitting = [lane, CLEAN].into_iter().filter_map(|lane| self.good_fit(lane, false, request));
        fitting.map(|id| (id, self.node(id).len)).min_by_key(|(_, len)| *len)
    }

    /// Finds a free block of `lane` in either zone, with its length. Tries up to
    /// `effort` blocks of each class that may or may not fit.
    pub(crate) fn search(&self, lane: Lane, request: Request, effort: usize) -> Option<(BlockId, usize)> {
        let bins = self.bins[lane as usize].iter().rev();
        let mut candidates = bins.flat_map(|bins| self.blocks_from(bins, class_of(request.len), effort));
        candidates.find(|&id| self.node(id).fits(request)).map(|id| (id, self.node(id).len))
    }

    /// Allocates from a free block that fits.
    #[inline(always)]
    pub(crate) fn take(&mut self, mut id: BlockId, request: Request) -> Block {
        self.unlink(id);
        let padding = request.padding_at(self.node(id).start);
        if padding > 0 {
            let aligned = self.split(id, padding);
            self.link(id);
            id = aligned;
        }
        if self.node(id).len > request.len {
            let rest = self.split(id, request.len);
            self.link(rest);
        }
        let node = self.node_mut(id);
        node.lane = USED;
        Block { id, address: node.start, tick: node.tick, region: node.region }
    }

    /// Frees an allocated block and returns its length.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: BlockId, owner: Owner) -> usize {
        let Node { len, small, .. } = *self.node(id);
        self.file(id, owner, small, REACH);
        len
    }

    /// Cleans the blocks of `lane` that were freed at or before the tick `finished`.
    pub(crate) fn clean(&mut self, lane: Lane, finished: u64) {
        for id in self.blocks(lane).filter(|&id| self.node(id).tick <= finished).collect::<Vec<_>>() {
            self.unlink(id);
            self.file(id, Owner::NOBODY, self.node(id).small, REACH);
        }
    }

    /// Returns the empty slabs of `lane` to the large zone.
    pub(crate) fn dissolve_slabs(&mut self, lane: Lane) {
        while let Some(id) = self.good_fit(lane, true, Request { len: SLAB, align: ALIGNMENT }) {
            self.unlink(id);
            self.file(id, Owner::new(lane, self.node(id).tick), false, REACH);
        }
    }

    /// Gives every free block of `lane` to `owner`, merged as far as possible whatever its zone.
    pub(crate) fn gather(&mut self, lane: Lane, owner: Owner) {
        // All are taken out first, so that filing one cannot absorb another that is still to come.
        let blocks = self.take_all(lane);
        self.free_all(blocks, owner);
    }

    /// Allocates every free block of `lane`.
    pub(crate) fn take_all(&mut self, lane: Lane) -> Vec<BlockId> {
        let blocks: Vec<_> = self.blocks(lane).collect();
        for &id in &blocks {
            self.unlink(id);
            self.node_mut(id).lane = USED;
        }
        blocks
    }

    /// Frees allocated blocks into the large zone, merged as far as possible.
    pub(crate) fn free_all(&mut self, blocks: Vec<BlockId>, owner: Owner) {
        for id in blocks {
            self.file(id, owner, false, usize::MAX);
        }
    }

    /// Sets the tick of every free block of `lane` to zero.
    pub(crate) fn forget_ticks(&mut self, lane: Lane) {
        for id in self.blocks(lane).collect::<Vec<_>>() {
            self.node_mut(id).tick = 0;
        }
    }

    /// The tick of the latest free in `lane`.
    pub(crate) fn latest_tick(&self, lane: Lane) -> Option<u64> {
        self.blocks(lane).map(|id| self.node(id).tick).max()
    }

    /// Exact unless the largest class, whose blocks are within 3% of each other, has very many.
    pub(crate) fn largest_free(&self) -> usize {
        let tops =
            self.bins.iter().flatten().flat_map(|bins| self.blocks_from(bins, bins.last().unwrap_or(0), 64));
        tops.map(|id| self.node(id).len).max().unwrap_or(0)
    }

    #[inline(always)]
    fn good_fit(&self, lane: Lane, small: bool, request: Request) -> Option<BlockId> {
        let bins = &self.bins[lane as usize][usize::from(small)];
        let newest = self.nodes.get(bins.newest as usize).filter(|node| node.fits(request));
        // The head of the request's own class may fit, and is worth one look.
        let listed = match bins.first_from(class_of(request.len)) {
            Some(class) if self.node(bins.head(class)).fits(request) => Some(class),
            Some(_) => bins.first_from(class_above(request.padded())),
            None => None,
        };
        match (newest, listed) {
            (Some(newest), Some(class)) if class < class_of(newest.len) => Some(bins.head(class)),
            (Some(_), _) => Some(bins.newest),
            (None, listed) => listed.map(|class| bins.head(class)),
        }
    }

    /// Moves a slab to the owner's small zone, and returns the free block that holds it.
    #[cold]
    fn add_slab(&mut self, owner: Owner) -> Option<BlockId> {
        let slab = Request { len: SLAB, align: ALIGNMENT };
        let id = self.good_fit(owner.lane, false, slab).or_else(|| self.good_fit(CLEAN, false, slab))?;
        let Block { id, tick, .. } = self.take(id, slab);
        // Memory that stays in the clean lane is no more in use than it was.
        let owner = if owner.lane == CLEAN { Owner::new(CLEAN, tick) } else { owner };
        Some(self.file(id, owner, true, REACH))
    }

    /// Makes an unlisted block free, merging it with the owner's own neighbours and with clean ones
    /// of up to `reach` bytes. Returns the merged block.
    #[inline(always)]
    fn file(&mut self, mut id: BlockId, owner: Owner, small: bool, reach: usize) -> BlockId {
        let joins = |heap: &Self, id: BlockId| {
            heap.nodes.get(id as usize).is_some_and(|node| {
                let is_own = node.lane == owner.lane && node.tick >= owner.merges_from;
                node.small == small && (is_own || node.lane == CLEAN && node.len <= reach)
            })
        };
        let mut tick = owner.tick;
        while joins(self, self.node(id).left) {
            id = self.node(id).left;
            tick = tick.max(self.node(id).tick);
            self.unlink(id);
            self.absorb_right(id);
        }
        while joins(self, self.node(id).right) {
            let right = self.node(id).right;
            tick = tick.max(self.node(right).tick);
            self.unlink(right);
            self.absorb_right(id);
        }
        let node = self.node_mut(id);
        (node.lane, node.tick, node.small) = (owner.lane, tick, small);
        self.link(id);
        id
    }

    /// Cuts an unlisted block after `len` bytes, and returns the second part.
    #[inline(always)]
    fn split(&mut self, id: BlockId, len: usize) -> BlockId {
        let whole = *self.node(id);
        let rest = self.insert(Node { start: whole.start + len, len: whole.len - len, left: id, ..whole });
        if let Some(right) = self.nodes.get_mut(whole.right as usize) {
            right.left = rest;
        }
        let node = self.node_mut(id);
        (node.len, node.right) = (len, rest);
        rest
    }

    #[inline(always)]
    fn absorb_right(&mut self, id: BlockId) {
        let absorbed = self.node(id).right;
        let Node { len, right, .. } = *self.node(absorbed);
        if let Some(right) = self.nodes.get_mut(right as usize) {
            right.left = id;
        }
        let node = self.node_mut(id);
        (node.len, node.right) = (node.len + len, right);
        self.spare.push(absorbed);
    }

    #[inline(always)]
    fn insert(&mut self, node: Node) -> BlockId {
        if let Some(id) = self.spare.pop() {
            *self.node_mut(id) = node;
            return id;
        }
        // Running out of ids would take a terabyte of 256-byte blocks, and 256 GiB of nodes before that.
        self.nodes.push(node);
        (self.nodes.len() - 1) as BlockId
    }

    #[inline(always)]
    fn link(&mut self, id: BlockId) {
        let Node { lane, small, .. } = *self.node(id);
        let bins = &mut self.bins[lane as usize][usize::from(small)];
        let id = mem::replace(&mut bins.newest, id);
        let Some(node) = self.nodes.get_mut(id as usize) else { return };
        let class = class_of(node.len);
        let next = bins.head(class);
        (node.previous, node.next, node.class) = (NONE, next, class as u16);
        bins.set_head(class, id);
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.previous = id;
        }
    }

    #[inline(always)]
    fn unlink(&mut self, id: BlockId) {
        let Node { previous, next, lane, small, class, .. } = *self.node(id);
        let bins = &mut self.bins[lane as usize][usize::from(small)];
        if bins.newest == id {
            bins.newest = NONE;
            return;
        }
        match self.nodes.get_mut(previous as usize) {
            Some(previous) => previous.next = next,
            None => bins.set_head(class.into(), next),
        }
        if let Some(next) = self.nodes.get_mut(next as usize) {
            next.previous = previous;
        }
    }

    fn blocks_of_all_lanes(&self) -> impl Iterator<Item = BlockId> {
        (0..self.bins.len() as Lane).flat_map(|lane| self.blocks(lane))
    }

    fn blocks(&self, lane: Lane) -> impl Iterator<Item = BlockId> {
        self.bins[lane as usize].iter().flat_map(|bins| self.blocks_from(bins, 0, usize::MAX))
    }

    /// Up to `each` blocks of every class from `first` up, and then the newest block.
    fn blocks_from(&self, bins: &Bins, first: usize, each: usize) -> impl Iterator<Item = BlockId> {
        let present = |id| (id != NONE).then_some(id);
        let list =
            move |class| iter::successors(present(bins.head(class)), move |&id| present(self.node(id).next));
        let classes = iter::successors(bins.first_from(first), |class| bins.first_from(class + 1));
        classes.flat_map(move |class| list(class).take(each)).chain(present(bins.newest))
    }

    #[inline]
    fn node(&self, id: BlockId) -> &Node {
        &self.nodes[id as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: BlockId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}

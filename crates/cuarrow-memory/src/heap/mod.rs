//! The bookkeeping of a sub-allocator: which addresses are free, and whose work may still touch them.
//!
//! This module only does arithmetic. It never touches the memory, a stream or the driver.
//!
//! Each stream has its own *free list*. Only that stream may reuse a block in its list without waiting. A
//! block on which no work is pending is *ready*: it is in the list [`READY`], and any stream may reuse it.
//!
//! Each list has a *small zone* and a *large zone*. Memory moves to the small zone in *slabs* of 2 MiB, so
//! that small blocks stay together and do not fragment the space that large blocks need.

mod bins;
mod lending;
mod spans;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::{iter, mem};

use cuarrow_base::MIB;

use self::bins::{Bins, class_of, first_class_that_fits};
pub(crate) use self::lending::FreeRange;
pub(crate) use self::spans::ReleaseUnit;
use crate::allocation::{ALIGNMENT, RegionRef};

pub(crate) type BlockId = u32;
pub(crate) type FreeListId = u32;

/// The list of free blocks on which no work is pending.
pub(crate) const READY: FreeListId = 0;
/// Stands in a node's `list` when the block is allocated.
const USED: FreeListId = FreeListId::MAX;
/// Stands in a node's `list` when the addresses have no memory behind them.
const GAP: FreeListId = FreeListId::MAX - 1;
const NONE: BlockId = BlockId::MAX;

/// Requests under this size use the small zone, in a heap that separates small blocks.
pub(crate) const SMALL_BLOCK_LIMIT: usize = MIB;
/// How much is moved to the small zone at a time.
pub(crate) const SLAB_SIZE: usize = 2 * MIB;
/// A freed block merges with a ready neighbour of up to this size. The merged block belongs to the freeing
/// stream, so without this limit one small free could withhold most of the heap from the other streams.
const MAX_READY_MERGE: usize = 32 * MIB;

/// Who may reuse a free block: the stream of `list` at once, and other streams once that stream has finished
/// `tick`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    pub(crate) list: FreeListId,
    pub(crate) tick: u64,
    /// The block does not merge with blocks of the same list that were freed before this tick.
    pub(crate) merges_from: u64,
}

impl Owner {
    pub(crate) const NOBODY: Self = Self::new(READY, 0);

    #[inline]
    pub(crate) const fn new(list: FreeListId, tick: u64) -> Self {
        Self { list, tick, merges_from: 0 }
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

    /// The length that a block needs so that the request fits in it, whatever the block's alignment.
    #[inline]
    pub(crate) fn padded_len(self) -> usize {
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
    /// The tick at which the memory was last freed, or zero if it was ready.
    pub(crate) tick: u64,
    pub(crate) region: Option<RegionRef>,
}

/// A block that is free, allocated or a gap. It fills one cache line.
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
    /// Neighbours in the bin.
    previous: BlockId,
    next: BlockId,
    list: FreeListId,
    /// The size class of its bin.
    class: u16,
    /// Whether it is in the small zone.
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
    /// Positions in `nodes` that can be reused.
    unused_ids: Vec<BlockId>,
    /// The bins of each free list: first its large zone, then its small zone.
    bins: Vec<[Bins; 2]>,
    /// The blocks that have no memory behind them, by address.
    gaps: BTreeMap<usize, BlockId>,
    /// The blocks that are lent to other heaps, by address.
    lent: BTreeMap<usize, BlockId>,
    small_below: usize,
}

impl Heap {
    pub(crate) fn new(separates_small_blocks: bool) -> Self {
        Self {
            nodes: Vec::new(),
            unused_ids: Vec::new(),
            bins: vec![Default::default()],
            gaps: BTreeMap::new(),
            lent: BTreeMap::new(),
            small_below: if separates_small_blocks { SMALL_BLOCK_LIMIT } else { 0 },
        }
    }

    pub(crate) fn add_free_list(&mut self) -> FreeListId {
        self.bins.push(Default::default());
        (self.bins.len() - 1) as FreeListId
    }

    pub(crate) fn is_list_empty(&self, list: FreeListId) -> bool {
        self.bins[list as usize].iter().all(Bins::is_empty)
    }

    /// Allocates from the owner's list or the ready list, in constant time. It may miss a block that only
    /// just fits.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, owner: Owner, request: Request) -> Option<Block> {
        let small = request.padded_len() < self.small_below;
        let id = match self
            .good_fit(owner.list, small, request)
            .or_else(|| self.good_fit(READY, small, request))
        {
            Some(id) => id,
            None if small => self.add_slab(owner)?,
            None => return None,
        };
        Some(self.allocate_from(id, request))
    }

    /// Finds a fitting block in the large zones of `list` and of the ready list. Returns the smaller of the
    /// two, with its length.
    pub(crate) fn closest_fit(&self, list: FreeListId, request: Request) -> Option<(BlockId, usize)> {
        let fitting = [list, READY].into_iter().filter_map(|list| self.good_fit(list, false, request));
        fitting.map(|id| (id, self.node(id).len)).min_by_key(|(_, len)| *len)
    }

    /// Finds a free block of `list` in either zone, and returns it with its length. It tries up to
    /// `max_tries` blocks in each size class, since a class may hold both blocks that fit and blocks that do
    /// not.
    pub(crate) fn search(
        &self,
        list: FreeListId,
        request: Request,
        max_tries: usize,
    ) -> Option<(BlockId, usize)> {
        let bins = self.bins[list as usize].iter().rev();
        let mut candidates = bins.flat_map(|bins| self.blocks_from(bins, class_of(request.len), max_tries));
        candidates.find(|&id| self.node(id).fits(request)).map(|id| (id, self.node(id).len))
    }

    /// Allocates from the free block `id`, in which the request must fit.
    #[inline(always)]
    pub(crate) fn allocate_from(&mut self, mut id: BlockId, request: Request) -> Block {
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
        node.list = USED;
        Block { id, address: node.start, tick: node.tick, region: node.region }
    }

    /// Frees an allocated block and returns its length.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: BlockId, owner: Owner) -> usize {
        let Node { len, small, .. } = *self.node(id);
        self.insert_free(id, owner, small, MAX_READY_MERGE);
        len
    }

    /// Moves the blocks of `list` that were freed at or before the tick `finished` to the ready list.
    pub(crate) fn mark_ready(&mut self, list: FreeListId, finished: u64) {
        for id in self.blocks(list).filter(|&id| self.node(id).tick <= finished).collect::<Vec<_>>() {
            self.unlink(id);
            self.insert_free(id, Owner::NOBODY, self.node(id).small, MAX_READY_MERGE);
        }
    }

    /// Returns the empty slabs of `list` to the large zone.
    pub(crate) fn move_empty_slabs_to_large_zone(&mut self, list: FreeListId) {
        while let Some(id) = self.good_fit(list, true, Request { len: SLAB_SIZE, align: ALIGNMENT }) {
            self.unlink(id);
            self.insert_free(id, Owner::new(list, self.node(id).tick), false, MAX_READY_MERGE);
        }
    }

    /// Gives every free block of `list` to `owner`. The blocks go to the large zone, and merge as far as
    /// possible.
    pub(crate) fn merge_free_blocks(&mut self, list: FreeListId, owner: Owner) {
        // All the blocks are taken out first, so that freeing one cannot absorb another that the loop has yet
        // to reach.
        let blocks = self.allocate_all(list);
        self.free_all(blocks, owner);
    }

    /// Allocates every free block of `list`.
    pub(crate) fn allocate_all(&mut self, list: FreeListId) -> Vec<BlockId> {
        let blocks: Vec<_> = self.blocks(list).collect();
        for &id in &blocks {
            self.unlink(id);
            self.node_mut(id).list = USED;
        }
        blocks
    }

    /// Frees allocated blocks into the large zone, merged as far as possible.
    pub(crate) fn free_all(&mut self, blocks: Vec<BlockId>, owner: Owner) {
        for id in blocks {
            self.insert_free(id, owner, false, usize::MAX);
        }
    }

    /// Sets the tick of every free block of `list` to zero.
    pub(crate) fn reset_ticks(&mut self, list: FreeListId) {
        for id in self.blocks(list).collect::<Vec<_>>() {
            self.node_mut(id).tick = 0;
        }
    }

    /// The tick of the latest free in `list`.
    pub(crate) fn latest_tick(&self, list: FreeListId) -> Option<u64> {
        self.blocks(list).map(|id| self.node(id).tick).max()
    }

    /// The size of the largest free block. It examines 64 blocks of the highest class in each zone, so with
    /// more such blocks the result may be up to 3% too low.
    pub(crate) fn largest_free(&self) -> usize {
        let tops =
            self.bins.iter().flatten().flat_map(|bins| self.blocks_from(bins, bins.last().unwrap_or(0), 64));
        tops.map(|id| self.node(id).len).max().unwrap_or(0)
    }

    /// Finds a block that fits in one zone of `list`, in constant time.
    #[inline(always)]
    fn good_fit(&self, list: FreeListId, small: bool, request: Request) -> Option<BlockId> {
        let bins = &self.bins[list as usize][usize::from(small)];
        let newest = self.nodes.get(bins.newest as usize).filter(|node| node.fits(request));
        // Not every block in the request's own class fits, but the first one is worth checking.
        let listed = match bins.first_from(class_of(request.len)) {
            Some(class) if self.node(bins.head(class)).fits(request) => Some(class),
            Some(_) => bins.first_from(first_class_that_fits(request.padded_len())),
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
        let slab = Request { len: SLAB_SIZE, align: ALIGNMENT };
        let id = self.good_fit(owner.list, false, slab).or_else(|| self.good_fit(READY, false, slab))?;
        let Block { id, tick, .. } = self.allocate_from(id, slab);
        // A slab that stays in the ready list keeps its old tick, since moving it queues no work on it.
        let owner = if owner.list == READY { Owner::new(READY, tick) } else { owner };
        Some(self.insert_free(id, owner, true, MAX_READY_MERGE))
    }

    /// Puts a block that is in no list into the owner's list. It merges with neighbours in that list, and
    /// with ready neighbours of up to `max_ready_merge` bytes. Returns the merged block.
    #[inline(always)]
    fn insert_free(&mut self, mut id: BlockId, owner: Owner, small: bool, max_ready_merge: usize) -> BlockId {
        let can_merge = |heap: &Self, id: BlockId| {
            heap.nodes.get(id as usize).is_some_and(|node| {
                let is_own = node.list == owner.list && node.tick >= owner.merges_from;
                node.small == small && (is_own || node.list == READY && node.len <= max_ready_merge)
            })
        };
        let mut tick = owner.tick;
        while can_merge(self, self.node(id).left) {
            id = self.node(id).left;
            tick = tick.max(self.node(id).tick);
            self.unlink(id);
            self.absorb_right(id);
        }
        while can_merge(self, self.node(id).right) {
            let right = self.node(id).right;
            tick = tick.max(self.node(right).tick);
            self.unlink(right);
            self.absorb_right(id);
        }
        let node = self.node_mut(id);
        (node.list, node.tick, node.small) = (owner.list, tick, small);
        self.link(id);
        id
    }

    /// Cuts a block that is in no list after `len` bytes, and returns the second part.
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
        self.unused_ids.push(absorbed);
    }

    #[inline(always)]
    fn insert(&mut self, node: Node) -> BlockId {
        if let Some(id) = self.unused_ids.pop() {
            *self.node_mut(id) = node;
            return id;
        }
        // Running out of ids would take a terabyte of 256-byte blocks, and 256 GiB of nodes before that.
        self.nodes.push(node);
        (self.nodes.len() - 1) as BlockId
    }

    /// Makes a block the newest of its list, and moves the previous newest block into its bin.
    #[inline(always)]
    fn link(&mut self, id: BlockId) {
        let Node { list, small, .. } = *self.node(id);
        let bins = &mut self.bins[list as usize][usize::from(small)];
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

    /// Takes a block out of its list.
    #[inline(always)]
    fn unlink(&mut self, id: BlockId) {
        let Node { previous, next, list, small, class, .. } = *self.node(id);
        let bins = &mut self.bins[list as usize][usize::from(small)];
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

    fn blocks_of_all_lists(&self) -> impl Iterator<Item = BlockId> {
        (0..self.bins.len() as FreeListId).flat_map(|list| self.blocks(list))
    }

    fn blocks(&self, list: FreeListId) -> impl Iterator<Item = BlockId> {
        self.bins[list as usize].iter().flat_map(|bins| self.blocks_from(bins, 0, usize::MAX))
    }

    /// Up to `max_per_class` blocks of every class from `first` upwards, and then the newest block.
    fn blocks_from(&self, bins: &Bins, first: usize, max_per_class: usize) -> impl Iterator<Item = BlockId> {
        let present = |id| (id != NONE).then_some(id);
        let bin =
            move |class| iter::successors(present(bins.head(class)), move |&id| present(self.node(id).next));
        let classes = iter::successors(bins.first_from(first), |class| bins.first_from(class + 1));
        classes.flat_map(move |class| bin(class).take(max_per_class)).chain(present(bins.newest))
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

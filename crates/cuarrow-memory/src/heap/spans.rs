//! Adding memory to a heap and taking it away.
//!
//! A *span* is a range of addresses within which blocks can merge. A span either has memory behind all of it,
//! or starts as one *gap*: reserved addresses with no memory. Gaps are filled, and made again, in chunks that
//! are aligned to their size.

use std::iter;
use std::ops::Range;

use super::{Block, BlockId, FreeListId, GAP, Heap, NONE, Node, Owner, READY, Request, USED};
use crate::allocation::RegionRef;

/// The unit in which a heap can release memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ReleaseUnit {
    /// Whole spans.
    Span,
    /// Chunks of this size, which leave gaps.
    Chunk(usize),
}

impl Heap {
    /// Adds a span that has memory behind all of it.
    pub(crate) fn add_span(&mut self, range: Range<usize>, region: Option<RegionRef>, owner: Owner) {
        let id = self.insert_span(range, region);
        self.insert_free(id, owner, false, 0);
    }

    /// As [`Self::add_span`], for small blocks only.
    pub(crate) fn add_small_span(&mut self, range: Range<usize>, region: Option<RegionRef>, owner: Owner) {
        let id = self.insert_span(range, region);
        self.insert_free(id, owner, true, 0);
    }

    /// Adds a span with no memory behind it.
    pub(crate) fn add_gap(&mut self, range: Range<usize>, region: Option<RegionRef>) {
        let id = self.insert_span(range, region);
        self.mark_gap(id);
    }

    /// The smallest range of chunks to fill so that `request` fits. Free blocks beside the gap count towards
    /// the request if they are in `list` or are ready. Ties go to the lowest address.
    pub(crate) fn best_gap(&self, list: FreeListId, request: Request, chunk: usize) -> Option<Range<usize>> {
        let usable = |id: BlockId| match self.nodes.get(id as usize) {
            Some(node) if !node.small && (node.list == list || node.list == READY) => node.len,
            _ => 0,
        };
        let chunks_for = |beside: usize| request.padded_len().saturating_sub(beside).div_ceil(chunk).max(1);
        let plans = self.gaps.values().flat_map(|&id| {
            let gap = self.node(id);
            let (left, right, whole) = (usable(gap.left), usable(gap.right), gap.len / chunk);
            let (from_left, from_right) = (chunks_for(left), chunks_for(right));
            [
                (from_left <= whole).then(|| gap.start..gap.start + from_left * chunk),
                (from_right <= whole).then(|| gap.end() - from_right * chunk..gap.end()),
                (chunks_for(left + right) <= whole).then(|| gap.start..gap.end()),
            ]
        });
        plans.flatten().min_by_key(Range::len)
    }

    /// Records that `range`, which lies in one gap, now has memory.
    pub(crate) fn fill_gap(&mut self, range: Range<usize>, owner: Owner) {
        let Some((&start, &gap)) = self.gaps.range(..=range.start).next_back() else { return };
        self.gaps.remove(&start);
        let id = self.split_out(gap, range, |heap, rest| {
            heap.gaps.insert(heap.node(rest).start, rest);
        });
        self.insert_free(id, owner, false, usize::MAX);
    }

    /// As [`Self::allocate_from`], but from whichever end of the block leaves more chunks empty, since only
    /// empty chunks can be released.
    pub(crate) fn allocate_keeping_chunks_empty(
        &mut self,
        mut id: BlockId,
        request: Request,
        chunk: usize,
    ) -> Block {
        let (start, end) = (self.node(id).start, self.node(id).end());
        let chunks_in = |start: usize, end: usize| (end / chunk).saturating_sub(start.div_ceil(chunk));
        let top = end - request.len;
        if top.is_multiple_of(request.align) && chunks_in(start, top) > chunks_in(start + request.len, end) {
            self.unlink(id);
            let (below, above) = (id, self.split(id, top - start));
            [below, above].into_iter().for_each(|part| self.link(part));
            id = above;
        }
        self.allocate_from(id, request)
    }

    /// How many units lie within a free block of `list`.
    pub(crate) fn count_empty(&self, list: FreeListId, unit: ReleaseUnit) -> usize {
        self.blocks(list).map(|id| self.units_in(id, id, unit).count()).sum()
    }

    /// The units in which nothing is allocated, whatever the lists and zones of their free blocks.
    pub(crate) fn empty_units(&self, unit: ReleaseUnit) -> Vec<Range<usize>> {
        let is_free = |id: &BlockId| *id != NONE && ![USED, GAP].contains(&self.node(*id).list);
        let last_of_run =
            |first| iter::successors(Some(first), |&id| Some(self.node(id).right).filter(is_free)).last();
        let firsts = self.blocks_of_all_lists().filter(|&id| !is_free(&self.node(id).left));
        firsts.flat_map(|first| self.units_in(first, last_of_run(first).unwrap_or(first), unit)).collect()
    }

    /// Removes the units that lie within a ready block and that `choose` accepts, and returns their
    /// addresses.
    pub(crate) fn remove_empty_units(
        &mut self,
        unit: ReleaseUnit,
        mut choose: impl FnMut(&Range<usize>) -> bool,
    ) -> Vec<Range<usize>> {
        let mut removed = Vec::new();
        for id in self.blocks(READY).collect::<Vec<_>>() {
            // Units are removed from the highest address down, so that `id` still names the part of the block
            // that has the remaining units.
            for range in self.units_in(id, id, unit).rev().filter(&mut choose) {
                self.unlink(id);
                let id = self.split_out(id, range.clone(), Self::link);
                match unit {
                    ReleaseUnit::Span => _ = self.remove(id),
                    ReleaseUnit::Chunk(_) => self.mark_gap(id),
                }
                removed.push(range);
            }
        }
        removed
    }

    /// The whole units within the neighbouring blocks from `first` to `last`.
    pub(super) fn units_in(
        &self,
        first: BlockId,
        last: BlockId,
        unit: ReleaseUnit,
    ) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
        let (first, last) = (self.node(first), self.node(last));
        let (start, len, count) = match unit {
            ReleaseUnit::Span => {
                (first.start, last.end() - first.start, usize::from(first.left == NONE && last.right == NONE))
            }
            ReleaseUnit::Chunk(len) => {
                let start = first.start.next_multiple_of(len);
                (start, len, last.end().saturating_sub(start) / len)
            }
        };
        (0..count).map(move |index| start + index * len..start + (index + 1) * len)
    }

    pub(super) fn is_whole_span(&self, id: BlockId) -> bool {
        self.node(id).left == NONE && self.node(id).right == NONE
    }

    fn insert_span(&mut self, range: Range<usize>, region: Option<RegionRef>) -> BlockId {
        let (start, len) = (range.start, range.len());
        let [left, right, previous, next] = [NONE; 4];
        self.insert(Node {
            start,
            len,
            tick: 0,
            region,
            left,
            right,
            previous,
            next,
            list: GAP,
            class: 0,
            small: false,
        })
    }

    /// Splits a block that is in no list so that `range` becomes a block of its own, and returns that block.
    /// It passes each leftover part to `keep`.
    pub(super) fn split_out(
        &mut self,
        mut id: BlockId,
        range: Range<usize>,
        keep: impl Fn(&mut Self, BlockId),
    ) -> BlockId {
        let before = range.start - self.node(id).start;
        if before > 0 {
            let middle = self.split(id, before);
            keep(self, id);
            id = middle;
        }
        if self.node(id).len > range.len() {
            let after = self.split(id, range.len());
            keep(self, after);
        }
        id
    }

    fn mark_gap(&mut self, mut id: BlockId) {
        let Node { left, right, .. } = *self.node(id);
        let is_gap = |heap: &Self, id: BlockId| id != NONE && heap.node(id).list == GAP;
        self.node_mut(id).list = GAP;
        if is_gap(self, right) {
            self.gaps.remove(&self.nodes[right as usize].start);
            self.absorb_right(id);
        }
        if is_gap(self, left) {
            self.absorb_right(left);
            id = left;
        }
        self.gaps.insert(self.node(id).start, id);
    }
}

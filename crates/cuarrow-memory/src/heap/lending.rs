//! Lending memory from one heap to another, and giving it back in pieces.
//!
//! The lender allocates a block and marks it as lent. The borrower adds that block as a span. It may later
//! remove any block of the span, even while its neighbours are in use, and the lender then frees just those
//! addresses.

use std::ops::Range;

use super::{BlockId, FreeListId, Heap, MAX_READY_MERGE, NONE, Node, Owner, ReleaseUnit};

/// Free addresses that a borrowing heap is returning to the lender.
#[derive(Debug)]
pub(crate) struct FreeRange {
    pub(crate) range: Range<usize>,
    /// The tick at which they were freed, or zero if no work on them is pending.
    pub(crate) tick: u64,
}

impl Heap {
    /// Marks an allocated block as lent.
    pub(crate) fn lend(&mut self, id: BlockId) {
        self.lent.insert(self.node(id).start, id);
    }

    /// Frees `range`, which lies in one lent block. The rest of that block stays lent.
    ///
    /// The range merges with ready neighbours only if `owner` is likely to allocate again, since merging
    /// withholds those neighbours from other streams.
    pub(crate) fn take_back(&mut self, range: Range<usize>, owner: Owner, will_allocate: bool) {
        let Some((&start, &id)) = self.lent.range(..=range.start).next_back() else { return };
        self.lent.remove(&start);
        let id = self.split_out(id, range, Self::lend);
        self.insert_free(id, owner, self.node(id).small, if will_allocate { MAX_READY_MERGE } else { 0 });
    }

    /// Removes an allocated block from the heap, and returns its addresses. The block's span is cut in two.
    pub(crate) fn remove(&mut self, id: BlockId) -> Range<usize> {
        let Node { start, len, left, right, .. } = *self.node(id);
        if let Some(left) = self.nodes.get_mut(left as usize) {
            left.right = NONE;
        }
        if let Some(right) = self.nodes.get_mut(right as usize) {
            right.left = NONE;
        }
        self.unused_ids.push(id);
        start..start + len
    }

    /// Removes the free blocks of `list`.
    pub(crate) fn remove_free_blocks(&mut self, list: FreeListId) -> Vec<FreeRange> {
        self.remove_each(self.blocks(list).collect())
    }

    /// Removes the spans that are entirely one free block of `list`.
    pub(crate) fn remove_free_spans(&mut self, list: FreeListId) -> Vec<FreeRange> {
        self.remove_each(self.blocks(list).filter(|&id| self.is_whole_span(id)).collect())
    }

    /// Removes the free blocks of `list` that are at the end of a span.
    pub(crate) fn remove_free_ends(&mut self, list: FreeListId) -> Vec<FreeRange> {
        self.remove_each(self.blocks(list).filter(|&id| self.node(id).right == NONE).collect())
    }

    /// Removes up to `max_count` of the chunks that lie within a free block of `list`.
    pub(crate) fn remove_empty_chunks(
        &mut self,
        list: FreeListId,
        chunk: usize,
        max_count: usize,
    ) -> Vec<FreeRange> {
        // Chunks are removed from the highest address down, so that `id` still names the part of the block
        // that has the remaining chunks.
        let chunks_in =
            |id| self.units_in(id, id, ReleaseUnit::Chunk(chunk)).rev().map(move |range| (id, range));
        let chunks: Vec<_> = self.blocks(list).flat_map(chunks_in).take(max_count).collect();
        let remove = |(id, range)| {
            self.unlink(id);
            let id = self.split_out(id, range, Self::link);
            FreeRange { tick: self.node(id).tick, range: self.remove(id) }
        };
        chunks.into_iter().map(remove).collect()
    }

    fn remove_each(&mut self, free_blocks: Vec<BlockId>) -> Vec<FreeRange> {
        let remove = |id| {
            self.unlink(id);
            FreeRange { tick: self.node(id).tick, range: self.remove(id) }
        };
        free_blocks.into_iter().map(remove).collect()
    }
}

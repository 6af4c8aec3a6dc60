//! The bookkeeping of one reservation.
//!
//! A reservation borrows its bytes from the pool in one piece and divides them itself, so that no other request can take them
//! or break them up. Bytes that it has a right to but does not hold are its *credit*: they count against the pool's limit, and
//! pay for blocks from the pool's central heap. It has credit when the pool had no piece that large, and when it has given back
//! empty chunks, to get them back side by side.

use super::search::MaxWait;
use super::{AbstractStream, AllocFailure, AllocatedBlock, Backing, Suballocator};
use crate::allocation::ALIGNMENT;
use crate::heap::{BlockId, FreeListId, FreeRange, Heap, READY, ReleaseUnit, Request, SMALL_BLOCK_LIMIT};
use crate::report::MemoryReport;
use crate::sync::SpinLock;

/// Marks the token of a block that came from the pool's central heap.
const FROM_CENTRAL_HEAP: usize = 1 << 63;
/// Marks the token of a small block that is an ordinary allocation of the pool.
const FROM_POOL: usize = 1 << 62;
/// Such blocks take no more unreserved room than one part in this many of the reservation.
const POOLED_SHARE_DIVISOR: usize = 8;

pub(super) struct NoGrowth;

impl<S: AbstractStream> Backing<S> for NoGrowth {}

pub(crate) struct ReservationHeap<S: AbstractStream> {
    size: usize,
    own: Suballocator<S, NoGrowth>,
    account: SpinLock<Account>,
}

/// The pool counts the held bytes, the outside bytes and the credit as claimed.
#[derive(Clone, Copy, Default)]
struct Account {
    is_open: bool,
    /// What is left of the borrowed piece, live or free.
    held_bytes: usize,
    central_bytes: usize,
    central_count: usize,
    credit: usize,
    /// The small blocks that are ordinary allocations of the pool, which counts them itself.
    pooled_bytes: usize,
    pooled_count: usize,
    /// Whether the pool has refused one. It is then not asked again.
    pool_has_refused: bool,
}

impl<S: AbstractStream> ReservationHeap<S> {
    /// Sets `size` bytes aside, a multiple of the alignment. `stream` waits for their earlier users, and later users for it.
    pub(crate) fn in_one_piece(
        pool: &Suballocator<S, impl Backing<S>>,
        size: usize,
        stream: &S,
    ) -> Result<Self, AllocFailure> {
        if size == 0 {
            return Self::as_credit(pool, size);
        }
        // This only checks that the bytes fit. Claiming them during a search that keeps failing would refuse other requests.
        pool.claim(size)?;
        pool.central.lock().claimed_bytes -= size;
        let piece = pool.find_centrally(Request { len: size, align: ALIGNMENT }, stream, MaxWait::Brief)?;
        let reserved = Self::as_credit(pool, size)
            .inspect_err(|_| _ = pool.central.lock().free(piece.id, stream.timeline()))?;
        pool.central.lock().heap.lend(piece.id);
        let mut central = reserved.own.central.lock();
        let owner = central.owner(stream.timeline());
        central.heap.add_span(piece.address..piece.address + size, piece.region, owner);
        drop(central);
        *reserved.account.lock() = Account { is_open: true, held_bytes: size, ..Account::default() };
        Ok(reserved)
    }

    /// Counts `size` bytes against the pool's limit, and holds no memory for them.
    pub(crate) fn as_credit(
        pool: &Suballocator<S, impl Backing<S>>,
        size: usize,
    ) -> Result<Self, AllocFailure> {
        pool.claim(size)?;
        let account = SpinLock::new(Account { is_open: true, credit: size, ..Account::default() });
        Ok(Self { size, own: Suballocator::new(Heap::new(false), size, NoGrowth), account })
    }

    pub(crate) fn allocate(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        request: Request,
        stream: &S,
    ) -> Result<AllocatedBlock, AllocFailure> {
        if let Some(found) = self.allocate_small_from_pool(pool, request, stream) {
            return Ok(found);
        }
        if self.account.lock().is_open {
            let quickly = self.own.allocate_quickly(request, stream);
            match quickly.map_or_else(|| self.own.allocate_slowly(request, stream), Ok) {
                Err(failure) if failure.is_out_of_memory() => {}
                outcome => return outcome,
            }
        }
        match self.allocate_from_central_heap(pool, request, stream) {
            Err(failure)
                if failure.is_out_of_memory() && self.turn_empty_chunks_into_credit(pool, request) =>
            {
                self.allocate_from_central_heap(pool, request, stream)
            }
            outcome => outcome,
        }
    }

    pub(crate) fn free(&self, pool: &Suballocator<S, impl Backing<S>>, token: usize, len: usize, stream: &S) {
        if token & FROM_POOL != 0 {
            pool.free(token & !FROM_POOL, stream);
            let account = &mut *self.account.lock();
            (account.pooled_bytes, account.pooled_count) =
                (account.pooled_bytes - len, account.pooled_count - 1);
            return;
        }
        if token & FROM_CENTRAL_HEAP != 0 {
            pool.with_central(|central| central.free(token as BlockId, stream.timeline()));
            return self.add_credit(pool, len, |account| account.remove_central_block(len));
        }
        self.own.free(token, stream);
        if !self.account.lock().is_open {
            self.give_back_free_blocks(pool);
        }
    }

    /// Gives the pool all that is not live. Each live block follows when it is freed.
    pub(crate) fn close(&self, pool: &Suballocator<S, impl Backing<S>>) {
        self.account.lock().is_open = false;
        self.give_back_free_blocks(pool);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.account.read(|account| account.is_open)
    }

    /// The bytes and the count of the live blocks that [`Self::current_report`] leaves to the pool to count.
    pub(crate) fn pooled_blocks(&self) -> (usize, usize) {
        self.account.read(|account| (account.pooled_bytes, account.pooled_count))
    }

    /// Its `reserved_bytes` are all that the pool counts for the reservation.
    pub(crate) fn current_report(&self) -> MemoryReport {
        let (own, account) = (self.own.current_report(), self.account.read(|account| *account));
        MemoryReport {
            reserved_bytes: account.held_bytes + account.central_bytes + account.credit,
            set_aside_bytes: account.held_bytes.saturating_sub(own.live_bytes) + account.credit,
            live_bytes: own.live_bytes + account.central_bytes,
            live_count: own.live_count + account.central_count,
            ..own
        }
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.own.is_locked() || self.account.is_locked()
    }

    /// Puts a small block among the pool's other small blocks, if there is unreserved room. Small results often outlive their
    /// reservation, and in its piece each would keep a whole chunk.
    fn allocate_small_from_pool(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        request: Request,
        stream: &S,
    ) -> Option<AllocatedBlock> {
        let account = *self.account.lock();
        let is_allowed = account.pooled_bytes + request.len <= self.size / POOLED_SHARE_DIVISOR;
        if request.padded_len() >= SMALL_BLOCK_LIMIT || !is_allowed || account.pool_has_refused {
            return None;
        }
        let found = pool
            .allocate_from_own_heap(request, stream)
            .or_else(|| pool.allocate_without_waiting(request, stream));
        let account = &mut *self.account.lock();
        account.pool_has_refused |= found.is_none();
        let found = found?;
        (account.pooled_bytes, account.pooled_count) =
            (account.pooled_bytes + request.len, account.pooled_count + 1);
        Some(AllocatedBlock { token: FROM_POOL | found.token, ..found })
    }

    fn allocate_from_central_heap(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        request: Request,
        stream: &S,
    ) -> Result<AllocatedBlock, AllocFailure> {
        let mut account = self.account.lock();
        let mut paid = account.credit.min(request.len);
        account.credit -= paid;
        drop(account);
        let found = pool.claim(request.len - paid).and_then(|()| {
            paid = request.len;
            pool.find_centrally(request, stream, MaxWait::Unlimited)
        });
        let block = found.inspect_err(|_| self.add_credit(pool, paid, |_| ()))?;
        self.add_credit(pool, 0, |account| {
            account.central_bytes += request.len;
            account.central_count += 1;
        });
        Ok(AllocatedBlock {
            token: FROM_CENTRAL_HEAP | block.id as usize,
            ..AllocatedBlock::new(block, None)
        })
    }

    fn give_back_free_blocks(&self, pool: &Suballocator<S, impl Backing<S>>) {
        self.give_back(pool, |heap, lists| lists.iter().map(|&list| heap.remove_free_blocks(list)).collect());
    }

    /// For when the free bytes would do, but are in pieces. If there are enough empty chunks among them, this turns those into
    /// credit, and the pool can move them together. Otherwise it keeps them all, since credit is less sure than memory.
    fn turn_empty_chunks_into_credit(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        request: Request,
    ) -> bool {
        let Some(ReleaseUnit::Chunk(chunk)) = pool.backing.unit() else { return false };
        let mut needed = request.padded_len().saturating_sub(self.account.lock().credit).div_ceil(chunk);
        let bytes = self.give_back(pool, |heap, lists| {
            if lists.iter().map(|&list| heap.count_empty(list, ReleaseUnit::Chunk(chunk))).sum::<usize>()
                < needed
            {
                return Vec::new();
            }
            let remove = |&list| {
                let pieces = heap.remove_empty_chunks(list, chunk, needed);
                needed -= pieces.len();
                pieces
            };
            lists.iter().map(remove).collect()
        });
        bytes > 0
    }

    /// Gives the pool what `remove` takes out of each of these lanes, and returns its size.
    fn give_back(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        remove: impl FnOnce(&mut Heap, &[FreeListId]) -> Vec<Vec<FreeRange>>,
    ) -> usize {
        // It is held until the bytes are credit, so that no other request finds them missing.
        let _moving = self.own.moving_blocks.lock();
        let mut own = self.own.central.lock();
        let streams = own.streams_with_blocks().map(|(list, timeline)| (list, Some(timeline.clone())));
        let (lists, timelines): (Vec<_>, Vec<_>) = streams.chain([(READY, None)]).unzip();
        let pieces = remove(&mut own.heap, &lists);
        drop(own);
        let mut bytes = 0;
        pool.with_central(|central| {
            for (pieces, timeline) in pieces.into_iter().zip(&timelines) {
                bytes += pieces
                    .into_iter()
                    .map(|piece| central.take_back(piece, timeline.as_ref()))
                    .sum::<usize>();
            }
        });
        self.add_credit(pool, bytes, |account| account.held_bytes -= bytes);
        bytes
    }

    /// Updates the account, and keeps `bytes` more as credit. Credit beyond the reservation's size goes back to the pool.
    fn add_credit(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        bytes: usize,
        update: impl FnOnce(&mut Account),
    ) {
        let mut account = self.account.lock();
        update(&mut account);
        let owed = if account.is_open { self.size } else { 0 };
        let needed = owed.saturating_sub(account.held_bytes + account.central_bytes);
        let excess = (account.credit + bytes).saturating_sub(needed);
        account.credit = account.credit + bytes - excess;
        drop(account);
        if excess > 0 {
            pool.central.lock().claimed_bytes -= excess;
        }
    }
}

impl Account {
    fn remove_central_block(&mut self, len: usize) {
        self.central_bytes -= len;
        self.central_count -= 1;
    }
}

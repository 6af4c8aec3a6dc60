//! The bookkeeping of one reservation.
//!
//! A reservation borrows its bytes from the pool in one piece and divides them itself, so that no other
//! request can take or fragment them.
//!
//! Bytes that a reservation is entitled to, but holds no memory for, are its *credit*. Credit counts against
//! the pool's limit, and pays for blocks from the pool's central heap. A reservation has credit if the pool
//! had no piece that was large enough, or if it has returned empty chunks so that the pool can map them again
//! side by side.

use cuarrow_base::SpinLock;

use super::search::MaxWait;
use super::{AbstractStream, AllocFailure, AllocatedBlock, Backing, Suballocator};
use crate::allocation::ALIGNMENT;
use crate::heap::{BlockId, FreeListId, FreeRange, Heap, READY, ReleaseUnit, Request, SMALL_BLOCK_LIMIT};
use crate::report::MemoryReport;

/// Marks the token of a block that came from the pool's central heap.
const FROM_CENTRAL_HEAP: usize = 1 << 63;
/// Marks the token of a small block that is an ordinary allocation of the pool.
const FROM_POOL: usize = 1 << 62;
/// Such small blocks may add up to the reservation's size divided by this. They use memory that nobody has
/// reserved.
const POOLED_SHARE_DIVISOR: usize = 8;

/// The backing of a heap that has all its memory from the start.
pub(super) struct NoGrowth;

impl<S: AbstractStream> Backing<S> for NoGrowth {}

pub(crate) struct ReservationHeap<S: AbstractStream> {
    size: usize,
    /// Divides the borrowed piece.
    own: Suballocator<S, NoGrowth>,
    account: SpinLock<Account>,
}

/// A reservation's totals. The pool counts `held_bytes`, `central_bytes` and `credit` as claimed.
#[derive(Clone, Copy, Default)]
struct Account {
    is_open: bool,
    /// What is left of the borrowed piece, live or free.
    held_bytes: usize,
    /// The bytes of live blocks from the pool's central heap.
    central_bytes: usize,
    central_count: usize,
    credit: usize,
    /// The bytes of the small blocks that are ordinary allocations of the pool. The pool counts those itself.
    pooled_bytes: usize,
    pooled_count: usize,
    /// Whether the pool has refused such a small block. It is then not asked again.
    pool_has_refused: bool,
}

impl<S: AbstractStream> ReservationHeap<S> {
    /// Sets `size` bytes aside as one block. `size` is a multiple of the alignment. `stream` waits for the
    /// block's earlier users, and its later users wait for `stream`.
    pub(crate) fn in_one_piece(
        pool: &Suballocator<S, impl Backing<S>>,
        size: usize,
        stream: &S,
    ) -> Result<Self, AllocFailure> {
        if size == 0 {
            return Self::as_credit(pool, size);
        }
        // This only checks that the bytes fit. Claiming them during a search that keeps failing would refuse
        // other requests.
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

    /// Returns all the unused bytes to the pool. Each live block is returned later, when it is freed.
    pub(crate) fn close(&self, pool: &Suballocator<S, impl Backing<S>>) {
        self.account.lock().is_open = false;
        self.give_back_free_blocks(pool);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.account.read(|account| account.is_open)
    }

    /// The bytes and the count of the live blocks that are ordinary allocations of the pool.
    /// [`Self::current_report`] leaves them out, because the pool counts them.
    pub(crate) fn pooled_blocks(&self) -> (usize, usize) {
        self.account.read(|account| (account.pooled_bytes, account.pooled_count))
    }

    /// The reservation's usage. The report's `reserved_bytes` are all the bytes that the pool has claimed for
    /// it.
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

    /// Puts a small block among the pool's other small blocks, if the pool has unreserved memory. Small
    /// results often outlive their reservation. Inside the reservation's piece, each would then keep a whole
    /// chunk from being released.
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

    /// Allocates from the pool's central heap. Credit pays for as much of the block as it can, and the rest
    /// is claimed from the pool's unreserved bytes.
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

    /// Returns enough empty chunks to the pool for `request` to be paid from credit, so that the pool can map
    /// them again side by side. This helps when the reservation has enough free bytes, but they are
    /// fragmented.
    ///
    /// If there are too few empty chunks, it keeps them all and returns false: memory that is held is
    /// certain, but an allocation from credit can fail.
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

    /// Returns free ranges to the pool, and gives their total size. `remove` is passed the free lists, and
    /// takes the ranges out of each.
    fn give_back(
        &self,
        pool: &Suballocator<S, impl Backing<S>>,
        remove: impl FnOnce(&mut Heap, &[FreeListId]) -> Vec<Vec<FreeRange>>,
    ) -> usize {
        // The lock is held until the bytes have become credit, so that no other request sees them as neither
        // held nor credit.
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

    /// Updates the account, and keeps `bytes` more as credit. Credit beyond the reservation's size goes back
    /// to the pool.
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

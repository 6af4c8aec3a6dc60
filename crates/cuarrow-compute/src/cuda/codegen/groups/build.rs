//! Putting rows in a hash table of the right size.
//!
//! A small table is tried first, since most aggregates have few groups. If it gets too full, or if the table is for a
//! join, a pass over all keys estimates the number of groups. A table for that many is tried next, and then larger
//! tables if the estimate was too low.

use std::iter;
use std::sync::Arc;

use cuarrow_base::Count;
use cuarrow_memory::cuda::GpuProperties;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result};

use super::GroupKernels;
use crate::cuda::codegen::source::Operands;
use crate::cuda::codegen::{check_faults, fault_slots_for};
use crate::cuda::primitives::faults::FaultReporter;
use crate::cuda::primitives::hash_table::{Addressing, Encoding, KeyFormat};
use crate::kernel::THREADS;
use crate::kernel::buffers::download_words;
use crate::{Kernel, Out, kernel_params};

kernel_params! {
    pub(super) struct Build<'a> {
        table: Addressing,
        /// The slots, then the cold words of each slot, and then the counters. All start as zero.
        memory: Out<'a, u64>,
        /// The word of `memory` at which the counters start.
        counts_at: usize,
        /// With more groups than this, the table is too full.
        max_groups: u64,
        rows: u32,
        /// The rows of each block.
        rows_per_block: u32,
        /// How many rounds of sampling fill a block's cache. If it is zero, blocks have no cache.
        sample_rounds: u32,
        faults: FaultReporter<'a>,
    }
    const BLOCK_THREADS: usize = 512;
    /// This constant and the next two are the positions of the counters.
    const GROUP_COUNT: usize = 0;
    const KEPT_ROW_COUNT: usize = 1;
    const USES_COLD: usize = 2;
    const COUNTER_WORDS: usize = 3;
}

kernel_params! {
    pub(super) struct Estimate<'a> {
        rows: usize,
        seed: u64,
        /// The HyperLogLog registers, then the greatest bits of any key, and then the complement of the least. All
        /// start as zero.
        found: Out<'a, u64>,
    }
    /// The estimate's relative standard error is 1.04 divided by the square root of this.
    const REGISTERS: usize = 1024;
}

/// The size of the table that is tried first. If a table of twice this size has room for every row, that is used
/// instead.
const FIRST_TABLE_BYTES: usize = 4 << 20;
/// With no more rows than this, a block's cache costs more than it saves.
const MAX_UNCACHED_ROWS: usize = 16 << 10;

/// A hash table with the groups of some rows.
pub(crate) struct GroupTable {
    pub(crate) addressing: Addressing,
    pub(crate) slots: Buffer,
    pub(crate) slot_words: usize,
    /// Whether any state has a cold word that is not zero. The cold words follow the slots.
    pub(super) uses_cold: bool,
    pub(crate) encoding: Arc<Encoding>,
    pub(crate) groups: usize,
    /// How many rows are in the groups.
    pub(crate) kept_rows: usize,
}

impl GroupKernels<'_> {
    /// The kernels that [`Self::build`] may need.
    pub(crate) fn build_kernels(&self) -> impl Iterator<Item = &Kernel> {
        iter::once(&self.build).chain(self.may_estimate().then_some(&self.estimate))
    }

    /// Whether there are so many rows that the number of groups may have to be estimated.
    fn may_estimate(&self) -> bool {
        !self.grouping.keys.is_empty() && self.grouping.rows > self.first_capacity()
    }

    fn first_capacity(&self) -> usize {
        FIRST_TABLE_BYTES / 8 / (self.slot_words + self.accumulators.cold_words())
    }

    /// Builds the table on `ctx.temp()`, and waits for it.
    pub(crate) fn build(&self, ctx: &ExecContext) -> Result<GroupTable> {
        self.build_from(&Operands::of(&self.grouping.program, ctx)?, ctx)
    }

    /// As [`Self::build`]. `operands` are those of the grouping's program.
    pub(super) fn build_from(&self, operands: &Operands, ctx: &ExecContext) -> Result<GroupTable> {
        let gpu = GpuProperties::of(ctx.device())?;
        // A table with twice as many slots as there are rows is never too full.
        let largest = Addressing::hashed(
            (2 * self.grouping.rows).max(4 * self.grouping.rows.min(1 << 12)).max(1),
            u32::MAX,
        );
        let attempt = |addressing: Addressing| {
            let is_too_large = !addressing.is_direct && addressing.capacity >= largest.capacity;
            self.try_build(operands, if is_too_large { largest } else { addressing }, &gpu, ctx)
        };
        let first = match () {
            () if self.grouping.keys.is_empty() => attempt(Addressing::hashed(1, 1))?,
            () if !self.may_estimate() => attempt(largest)?,
            () if self.expects_many_groups => None,
            () => attempt(Addressing::hashed(self.first_capacity(), 32))?,
        };
        if let Some(table) = first {
            return Ok(table);
        }
        let mut addressing =
            self.estimate(operands, Addressing::hashed(self.first_capacity(), 1024), &gpu, ctx)?;
        loop {
            if let Some(table) = attempt(addressing)? {
                return Ok(table);
            }
            addressing = Addressing::hashed(2 * addressing.capacity, 1024);
        }
    }

    /// Builds a table with this addressing. Returns `None` if it gets too full.
    fn try_build(
        &self,
        operands: &Operands,
        table: Addressing,
        gpu: &GpuProperties,
        ctx: &ExecContext,
    ) -> Result<Option<GroupTable>> {
        let counts_at = (self.slot_words + self.accumulators.cold_words()) * table.slots();
        let mut memory = BufferMut::zeroed(8 * (counts_at + COUNTER_WORDS), ctx, ctx.temp())
            .map_err(|error| error.context(format!("a hash table of {} slots", Count(table.slots()))))?;
        let mut faults = fault_slots_for(&self.grouping.program, ctx)?;
        let rows = self.grouping.rows;
        // A small input is spread over many blocks, since each row may have a very long key.
        let rows_per_block = rows.div_ceil(4 * gpu.multiprocessors as usize).next_multiple_of(32);
        let (rows_per_block, sample_rounds) = match rows {
            ..=MAX_UNCACHED_ROWS => (rows_per_block.max(32), 0),
            _ => {
                (rows_per_block.max(BLOCK_THREADS), (rows_per_block / (4 * BLOCK_THREADS)).clamp(1, 8) as u32)
            }
        };
        // Searches get long in a hashed table that is much more than half full.
        let max_groups = if table.is_direct { table.slots() } else { table.slots() * 2 / 3 };
        let params = Build {
            table,
            memory: (&mut memory).into(),
            counts_at,
            max_groups: max_groups as u64,
            rows: rows as u32,
            rows_per_block: rows_per_block as u32,
            sample_rounds,
            faults: faults.reporter(0),
        };
        // SAFETY: the kernel was made for these operands, whose inputs are validated and have the rows, which fit a `u32`.
        // Each slot has the words that the kernel was made for, and a search stays among the slots. The only rows that slots
        // hold are the input's. A fault is reported only for a node that can fail.
        unsafe {
            self.build
                .launch(ctx)
                .arg(operands)
                .arg(&params)
                .run_blocks(rows.div_ceil(rows_per_block), BLOCK_THREADS as u32)
        }?;
        let memory = memory.freeze();
        let counts = download_words(&memory.slice(8 * counts_at, 8 * COUNTER_WORDS)?, ctx)?;
        if counts[GROUP_COUNT] > max_groups {
            return Ok(None);
        }
        check_faults(&self.grouping.program, faults, ctx)?;
        Ok(Some(GroupTable {
            addressing: table,
            slots: memory,
            slot_words: self.slot_words,
            uses_cold: counts[USES_COLD] != 0,
            encoding: self.encoding.clone(),
            groups: counts[GROUP_COUNT],
            kept_rows: counts[KEPT_ROW_COUNT],
        }))
    }

    /// Estimates the number of groups, and chooses a table for them. Dense keys get a direct table. Other keys get a
    /// table like `smallest`, with at least its capacity.
    fn estimate(
        &self,
        operands: &Operands,
        smallest: Addressing,
        gpu: &GpuProperties,
        ctx: &ExecContext,
    ) -> Result<Addressing> {
        let mut found = BufferMut::zeroed(8 * (REGISTERS + 2), ctx, ctx.temp())?;
        let params = Estimate { rows: self.grouping.rows, seed: smallest.seed, found: (&mut found).into() };
        let blocks = self.grouping.rows.div_ceil(4 * THREADS as usize).min(8 * gpu.multiprocessors as usize);
        // SAFETY: the kernel was made for these operands, whose inputs are validated and have the rows. It writes `found`.
        unsafe { self.estimate.launch(ctx).arg(operands).arg(&params).run_blocks(blocks, THREADS) }?;
        let found = download_words(&found.freeze(), ctx)?;

        let harmonic: f64 = found[..REGISTERS].iter().map(|&zeros| 0.5_f64.powi(zeros as i32)).sum();
        let groups = (0.7213 * (REGISTERS * REGISTERS) as f64 / harmonic) as usize;
        let (greatest, least) = (found[REGISTERS] as u64, !found[REGISTERS + 1] as u64);
        let is_dense = greatest.checked_sub(least).is_some_and(|range| range / 9 < groups as u64 / 2);
        Ok(match self.encoding.format {
            KeyFormat::Bits32 | KeyFormat::Bits64 if is_dense => Addressing::direct(least, greatest),
            _ => Addressing { capacity: smallest.capacity.max(2 * groups), ..smallest },
        })
    }
}

//! The hash table of a join, on either device.

use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::plan::join::{IndexUsage, KeepUnmatched, Pairs, Side};
use crate::{cpu, cuda};

/// A hash table from keys to the rows that have them.
pub(super) enum JoinIndex {
    Host(cpu::JoinIndex),
    Cuda(cuda::JoinIndex),
}

impl JoinIndex {
    pub(super) fn new(
        keys: &DeviceRecordBatch,
        usage: IndexUsage,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        match ctx.device().cuda_ordinal() {
            None => cpu::JoinIndex::new(keys, ctx).map(Self::Host),
            Some(_) => cuda::JoinIndex::new(keys, usage, ctx, out).map(Self::Cuda),
        }
    }

    /// The row numbers of each pair that the join gives when `keys` probe the index.
    ///
    /// # Safety
    ///
    /// The keys are validated, their values are stored in the same way as the index's keys, and their row numbers fit
    /// a `u32`. The index was built with `needs_pairs`.
    pub(super) unsafe fn pairs(
        &self,
        keys: &DeviceRecordBatch,
        unmatched: KeepUnmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        match self {
            Self::Host(index) => index.pairs(keys, unmatched, ctx),
            // SAFETY: the caller's promise.
            Self::Cuda(index) => unsafe { index.pairs(keys, unmatched, ctx) },
        }
    }

    /// A mask over the rows of `side`. It keeps the rows that have a match if `has_match` is true, and otherwise the
    /// rows that have none.
    ///
    /// # Safety
    ///
    /// The keys are validated, and their values are stored in the same way as the index's keys.
    pub(super) unsafe fn mask(
        &self,
        keys: &DeviceRecordBatch,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        match self {
            Self::Host(index) => index.mask(keys, side, has_match, ctx),
            // SAFETY: the caller's promise.
            Self::Cuda(index) => unsafe { index.mask(keys, side, has_match, ctx) },
        }
    }
}

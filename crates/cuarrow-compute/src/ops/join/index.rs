//! The hash table of a join, on either device.

use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::plan::join::{Intent, Pairs, Side, Unmatched};
use crate::{cpu, cuda};

/// A hash table from keys to the rows that have them.
pub(super) enum Index {
    Host(cpu::Index),
    Cuda(cuda::Index),
}

impl Index {
    pub(super) fn new(
        keys: &DeviceRecordBatch,
        intent: Intent,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        match ctx.device().cuda_ordinal() {
            None => cpu::Index::new(keys, ctx).map(Self::Host),
            Some(_) => cuda::Index::new(keys, intent, ctx, out).map(Self::Cuda),
        }
    }

    /// # Safety
    ///
    /// The keys are validated, their values are stored as the index's are, and their rows fit a `u32`. The index was
    /// built for pairs.
    pub(super) unsafe fn pairs(
        &self,
        keys: &DeviceRecordBatch,
        unmatched: Unmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        match self {
            Self::Host(index) => index.pairs(keys, unmatched, ctx),
            // SAFETY: the caller's promise.
            Self::Cuda(index) => unsafe { index.pairs(keys, unmatched, ctx) },
        }
    }

    /// A mask of the rows of one side that have a match, or of those that have none.
    ///
    /// # Safety
    ///
    /// The keys are validated, and their values are stored as the index's are.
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

//! How kernels report bad rows.

use cuarrow_memory::{BufferMut, ExecContext, Result};

use crate::kernel::buffers::download_words;
use crate::{Out, kernel_params};

kernel_params! {
    /// The kernel argument through which one launch reports faults. It has a slot for each check, starting at
    /// `first`.
    pub(crate) struct FaultReporter<'a> {
        slots: Out<'a, u64>,
        first: usize,
    }
    with "faults.cuh";
    const CAUSE_BITS: usize = 20;
}

/// The lowest row that a kernel reported, and why.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    pub(crate) row: usize,
    pub(crate) cause: u32,
}

/// Device memory with a slot for each check that kernels can fail.
pub(crate) struct Faults(BufferMut);

impl Faults {
    pub(crate) fn new(slots: usize, ctx: &ExecContext) -> Result<Self> {
        BufferMut::zeroed(8 * slots, ctx, ctx.temp()).map(Self)
    }

    pub(crate) fn reporter(&mut self, first: usize) -> FaultReporter<'_> {
        FaultReporter { slots: (&mut self.0).into(), first }
    }

    /// The first slot that has a fault, and that fault. This waits for the kernels, unless there are no slots.
    pub(crate) fn first(self, ctx: &ExecContext) -> Result<Option<(usize, Fault)>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let first =
            download_words(&self.0.freeze(), ctx)?.into_iter().enumerate().find(|&(_, record)| record != 0);
        let fault =
            |record: usize| Fault { row: record >> CAUSE_BITS, cause: (record % (1 << CAUSE_BITS)) as u32 };
        Ok(first.map(|(slot, record)| (slot, fault(!record))))
    }
}

//! Looking up rows in a hash table.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use super::{GroupKernels, GroupTable, declare};
use crate::cuda::codegen::cached_kernel;
use crate::cuda::codegen::source::{Operands, rows_source};
use crate::cuda::primitives::builtin::source;
use crate::cuda::primitives::hash_table::{self, Addressing, Encoding, KeyFormat};
use crate::cuda::primitives::selection::row_array;
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::plan::Grouping;
use crate::{In, Kernel, Out, kernel_params};

kernel_params! {
    struct LookUp<'a> {
        table: Addressing,
        slots: In<'a, u64>,
        rows: usize,
        found: Out<'a, u32>,
        validity: Out<'a, u32>,
    }
}

/// For each row that was looked up, the first of the table's rows with the same keys.
pub(crate) struct Matches {
    /// The `u32` row numbers. A row with no match has zero.
    pub(crate) rows: BufferMut,
    pub(crate) validity: BufferMut,
}

impl Matches {
    /// As `UInt32`, with a null for a row with no match.
    pub(crate) fn into_array(self) -> Result<DeviceArray> {
        row_array(self.rows.len() / 4, self.rows.freeze(), Some(self.validity.freeze()))
    }
}

fn rows_per_thread(encoding: &Encoding) -> usize {
    if encoding.format == KeyFormat::Hashed { 1 } else { 4 }
}

impl GroupKernels<'_> {
    /// The kernel that looks up the rows of `probe` in a table that these kernels build.
    pub(crate) fn look_up(&self, probe: &Grouping) -> Result<Kernel> {
        look_up_kernel(probe, self.grouping, &self.encoding)
    }
}

fn look_up_kernel(probe: &Grouping, built: &Grouping, encoding: &Encoding) -> Result<Kernel> {
    let head = format!(
        "{}namespace built {{\n{}}}\n{}constexpr int PER_THREAD = {};\n",
        rows_source(&probe.program, false)?,
        rows_source(&built.program, false)?,
        encoding.constants(),
        rows_per_thread(encoding)
    );
    let tail = encoding.functions(0);
    let parts = [&head, hash_table::SOURCE, &tail, source!("../fetch.cuh", "look_up.cu")];
    Ok(cached_kernel("cuarrow_look_up", &[&head, &tail], declare::<LookUp>, &parts))
}

impl GroupTable {
    /// Looks up each row of `probe`, and puts the matches on `out`.
    ///
    /// # Safety
    ///
    /// The table is an index that was built from `built`. Both groupings have only keys, which have the same types in
    /// C++. If nulls match in this table, `probe` and `built` are the same keys.
    pub(crate) unsafe fn look_up(
        &self,
        probe: &Grouping,
        built: &Grouping,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Matches> {
        let (kernel, rows) = (look_up_kernel(probe, built, &self.encoding)?, probe.rows);
        let (operands, build_keys) = (Operands::of(&probe.program, ctx)?, Operands::of(&built.program, ctx)?);
        // SAFETY: the kernel was made for these operands, whose inputs are validated, and the table holds only rows of
        // `built`. It writes every row and every word of the bitmap.
        unsafe {
            let mut found =
                Matches { rows: uninit_values(rows, 4, ctx, out)?, validity: uninit_bitmap(rows, ctx, out)? };
            let params = LookUp {
                table: self.addressing,
                slots: (&self.slots).into(),
                rows,
                found: (&mut found.rows).into(),
                validity: (&mut found.validity).into(),
            };
            let launch = kernel.launch(ctx).arg(&operands).arg(&build_keys).arg(&params);
            launch.run_over(rows.div_ceil(rows_per_thread(&self.encoding)))?;
            Ok(found)
        }
    }
}

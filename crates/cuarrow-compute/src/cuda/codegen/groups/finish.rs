//! Turning the groups in a hash table into the arrays of the result.

use arrow_schema::DataType;
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use super::GroupKernels;
use crate::cuda::codegen::source::Operands;
use crate::cuda::codegen::{OutputArray, Targets};
use crate::cuda::primitives::faults::Faults;
use crate::cuda::primitives::hash_table::Addressing;
use crate::kernel::THREADS;
use crate::plan::{GroupKeys, Groups};
use crate::{In, Out, kernel_params};

kernel_params! {
    pub(super) struct Finish<'a> {
        table: Addressing,
        slots: In<'a, u64>,
        uses_cold: bool,
        groups: usize,
        /// A counter of the output rows that blocks have reserved. It starts as zero.
        written: Out<'a, u64>,
    }
    const SLOT_TILE: usize = 2048;
}

impl GroupKernels<'_> {
    /// Builds the table and returns its groups. This waits for the table, and waits again if a sum may not fit its
    /// type.
    pub(crate) fn aggregate(&self, ctx: &ExecContext, out: &Resource) -> Result<Groups> {
        let (grouping, operands) = (self.grouping, Operands::of(&self.grouping.program, ctx)?);
        let table = self.build_from(&operands, ctx)?;
        let (measures, len) = (&grouping.measures, if grouping.keys.is_empty() { 1 } else { table.groups });
        let results = measures.iter().zip(&self.accumulators.may_be_null).map(|(measure, &may_be_null)| {
            (measure.stored_type(), may_be_null, if measure.source.is_some() { ctx.temp() } else { out })
        });
        let key = (!grouping.keys.is_empty()).then(|| match self.gives_key {
            true => (grouping.type_of(grouping.keys.start), self.key_may_be_null, out),
            false => (&DataType::UInt32, false, ctx.temp()),
        });
        // SAFETY: the kernel writes every value, and every word of a bitmap.
        let allocate = |(data_type, may_be_null, out)| unsafe {
            OutputArray::new(data_type, len, may_be_null, ctx, out)
        };
        let mut outputs = results.chain(key).map(allocate).collect::<Result<Vec<_>>>()?;

        let may_overflow = self.accumulators.has_narrow_sum || table.uses_cold;
        let mut faults = Faults::new(if may_overflow { measures.len() } else { 0 }, ctx)?;
        let mut written = BufferMut::zeroed(8, ctx, ctx.temp())?;
        let params = Finish {
            table: table.addressing,
            slots: (&table.slots).into(),
            uses_cold: table.uses_cold,
            groups: len,
            written: (&mut written).into(),
        };
        let targets = Targets::of(&mut outputs, &mut faults);
        let (launch, tiles) = (self.finish.launch(ctx), table.addressing.slots().div_ceil(SLOT_TILE));
        // SAFETY: the kernel was made for these operands, this table and these targets, which have a row for each
        // slot that is in use. Tiles share only the words at their edges, which they write atomically. Only a sum
        // that does not fit reports a fault. With no cold word in use, a sum is of up to 2^31 first digits, which
        // fits every type but a narrow one, so `may_overflow` gives slots whenever a fault is possible.
        unsafe { launch.arg(&operands).arg(&params).arg(&targets).run_blocks(tiles, THREADS) }?;
        drop(targets);
        if let Some((index, _)) = faults.first(ctx)? {
            return Err(measures[index].overflow());
        }

        let mut results = outputs.into_iter().map(OutputArray::finish).collect::<Result<Vec<_>>>()?;
        let keys = match results.split_off(measures.len()).pop() {
            Some(rows) if !self.gives_key => GroupKeys::Rows(rows),
            values => GroupKeys::Values(values),
        };
        Ok(Groups { len, keys, results })
    }
}

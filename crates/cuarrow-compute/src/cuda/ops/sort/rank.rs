//! Ranking strings by a merge sort, whose cost does not grow with the longest of them.

use cuarrow_memory::{Buffer, ExecContext, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::errors::unsupported;
use crate::kernel::buffers::uninit_values;
use crate::kernel::column::Column;
use crate::{In, Out, kernel_params};

kernel_params! {
    struct OrderedStrings<'a> {
        column: &'a Column,
        rows: usize,
        /// The number of bytes at the start of each string that need not be compared.
        skipped: usize,
        /// The row numbers in their order so far. If this is null, they count up from zero.
        order: In<'a, u32>,
    }

    struct MergeRuns<'a> {
        strings: OrderedStrings<'a>,
        /// The length of the runs that are sorted already.
        run: usize,
        /// The number of rows that a thread writes. It divides `2 * run`.
        per_thread: usize,
        merged: Out<'a, u32>,
    }

    struct RankStrings<'a> {
        strings: OrderedStrings<'a>,
        ranks: Out<'a, u32>,
    }
}

builtins! {
    in "rank.cu";
    MERGE_RUNS: MergeRuns = "merge_runs";
    RANK_STRINGS: RankStrings = "rank_strings";
}

/// For each string, the number of strings that are less than it, as `u32`. The first `skipped` bytes of each string
/// are ignored.
///
/// # Safety
///
/// The column is validated, and has `rows` rows.
pub(super) unsafe fn rank(column: &Column, rows: usize, skipped: usize, ctx: &ExecContext) -> Result<Buffer> {
    u32::try_from(rows)
        .map_err(|_| unsupported("a sort key's dictionary must have fewer than 2^32 values"))?;
    let mut sorted: Option<Buffer> = None;
    // SAFETY: the caller vouches for the reads. Each kernel writes a word for every row: a merge of sorted runs is
    // a permutation.
    unsafe {
        for run in (0..32).map(|power| 1_usize << power).take_while(|&run| run < rows) {
            let (per_thread, mut merged) = ((2 * run).min(8), uninit_values(rows, 4, ctx, ctx.temp())?);
            let strings = OrderedStrings { column, rows, skipped, order: sorted.as_ref().into() };
            let params = MergeRuns { strings, run, per_thread, merged: (&mut merged).into() };
            MERGE_RUNS.launch(ctx, &params).run_over(rows.div_ceil(per_thread))?;
            sorted = Some(merged.freeze());
        }
        let mut ranks = uninit_values(rows, 4, ctx, ctx.temp())?;
        let strings = OrderedStrings { column, rows, skipped, order: sorted.as_ref().into() };
        RANK_STRINGS.launch(ctx, &RankStrings { strings, ranks: (&mut ranks).into() }).run_over(rows)?;
        Ok(ranks.freeze())
    }
}

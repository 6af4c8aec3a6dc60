//! The first rows in an order, without sorting the others.
//!
//! The rows are cut into chunks, and the best row of each chunk, its *winner*, is found. At least `k` rows are as
//! good as the `k`th best winner, and they all lie in `k` chunks. Those rows are the candidates of the next round,
//! until few are left.

use std::iter;

use arrow_schema::SortOptions;
use cuarrow_column::DeviceArray;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result};

use super::sort::sort_indices;
use crate::columns::{Columns, ColumnsExt};
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{SelectionKind, Sharing, gather, kernels_for};
use crate::cuda::primitives::key::Key;
use crate::cuda::primitives::selection::{Indices, Selection, row_array};
use crate::kernel::buffers::{download_words, uninit_values, upload_params};
use crate::kernel::{THREADS, load_in_parallel};
use crate::plan::order::Order;
use crate::{In, Out, kernel_params};

kernel_params! {
    struct SortKey {
        key: Key,
        descending: bool,
    }
}

kernel_params! {
    /// The rows that may still be among the first `k`, and the keys that order them.
    #[derive(Clone)]
    struct Candidates<'a> {
        first_key: &'a SortKey,
        /// A C++ array of the `SortKey` of every key.
        keys: &'a Buffer,
        key_count: usize,
        /// Whether two values with the same first limb are equal in all keys.
        is_one_limb: bool,
        /// The `u32` row numbers. If this is `None`, they count up from zero.
        rows: Option<Buffer>,
        len: usize,
    }
    with "candidates.cuh";
}

kernel_params! {
    struct FindWinners<'a> {
        candidates: &'a Candidates<'a>,
        chunk: usize,
        winners: Out<'a, u32>,
    }

    struct Collect<'a> {
        candidates: &'a Candidates<'a>,
        chunk: usize,
        winners: In<'a, u32>,
        /// The best `k` winners in order. The last of them is the worst row to collect.
        best: In<'a, u32>,
        k: usize,
        /// The number of rows collected, which starts as zero.
        count: Out<'a, u64>,
        collected: Out<'a, u32>,
    }

    struct RankFew<'a> {
        candidates: &'a Candidates<'a>,
        k: usize,
        best: Out<'a, u32>,
    }
}

builtins! {
    in "top_k.cu";
    FIND_WINNERS_8: FindWinners = "find_winners<KeyType<8>>" with "THREADS, 4";
    FIND_WINNERS_4: FindWinners = "find_winners<KeyType<4>>" with "THREADS, 4";
    FIND_WINNERS_F64: FindWinners = "find_winners<KeyType<8, true>>" with "THREADS, 4";
    FIND_WINNERS_F32: FindWinners = "find_winners<KeyType<4, true>>" with "THREADS, 4";
    FIND_WINNERS_ANY: FindWinners = "find_winners<KeyType<0>>" with "THREADS, 4";
    COLLECT_8: Collect = "collect<KeyType<8>>";
    COLLECT_4: Collect = "collect<KeyType<4>>";
    COLLECT_F64: Collect = "collect<KeyType<8, true>>";
    COLLECT_F32: Collect = "collect<KeyType<4, true>>";
    COLLECT_ANY: Collect = "collect<KeyType<0>>";
    RANK_FEW: RankFew = "rank_few";
}

/// This many chunks keep a GPU busy.
const MIN_CHUNKS: usize = 2048;
/// Up to this many rows are put in order by comparing each with every other.
const MAX_FOR_RANK_FEW: usize = 2 * MIN_CHUNKS;

/// The numbers of the first `k` rows, in order, as `UInt32` on `ctx.temp()`. `keys` has the array to sort by for each
/// key.
///
/// # Safety
///
/// As [`sort_indices`]. Nulls come last, and `k` is from 1 to the number of rows.
pub(crate) unsafe fn top_rows(
    input: &impl Columns,
    keys: &[DeviceArray],
    options: &[SortOptions],
    k: usize,
    ctx: &ExecContext,
) -> Result<DeviceArray> {
    let to_sort_key = |(key, &SortOptions { descending, .. }): (&DeviceArray, &SortOptions)| {
        Ok(SortKey { key: Key::of(key, ctx)?.with_nan_last(descending), descending })
    };
    let sort_keys = keys.iter().zip(options).map(to_sort_key).collect::<Result<Vec<_>>>()?;
    let first = &sort_keys[0].key;
    let (find_winners, collect) = match (first.number_width(), first.order) {
        (8, Order::Float) => (&FIND_WINNERS_F64, &COLLECT_F64),
        (4, Order::Float) => (&FIND_WINNERS_F32, &COLLECT_F32),
        (8, _) => (&FIND_WINNERS_8, &COLLECT_8),
        (4, _) => (&FIND_WINNERS_4, &COLLECT_4),
        _ => (&FIND_WINNERS_ANY, &COLLECT_ANY),
    };
    let kernels = [find_winners.kernel(), collect.kernel(), RANK_FEW.kernel()];
    load_in_parallel(kernels_for(input.arrays(), SelectionKind::Indices).chain(kernels), ctx);

    let mut candidates = Candidates {
        first_key: &sort_keys[0],
        keys: &upload_params(sort_keys.iter(), ctx)?,
        key_count: keys.len(),
        is_one_limb: keys.len() == 1 && first.order != Order::Bytes && first.values.width <= 8,
        rows: None,
        len: input.rows(),
    };
    let max_chunks = MIN_CHUNKS.max(4 * k);
    // SAFETY: the caller vouches for the keys, and the candidates are always distinct rows of those keys. There are
    // at least `k` chunks, and each has a winner. No two rows are equal in the order, so exactly `k` chunks have rows
    // to collect.
    unsafe {
        // A round with many small chunks is slower than sorting the candidates.
        while candidates.len > if max_chunks == MIN_CHUNKS { MAX_FOR_RANK_FEW } else { 32 * max_chunks } {
            let chunk = candidates.len.div_ceil(max_chunks);
            let (chunks, threads) =
                (candidates.len.div_ceil(chunk), chunk.next_multiple_of(32).min(THREADS as usize));
            let mut winners = uninit_values(chunks, 4, ctx, ctx.temp())?;
            let params = FindWinners { candidates: &candidates, chunk, winners: (&mut winners).into() };
            find_winners.launch(ctx, &params).run_blocks(chunks, threads as u32)?;
            let winners = Candidates { rows: Some(winners.freeze()), len: chunks, ..candidates.clone() };
            let best = best_in_order(&winners, keys, options, k, ctx)?;

            let (mut count, mut collected) =
                (BufferMut::zeroed(8, ctx, ctx.temp())?, uninit_values(k * chunk, 4, ctx, ctx.temp())?);
            let params = Collect {
                candidates: &candidates,
                chunk,
                winners: winners.rows.as_ref().into(),
                best: (&best).into(),
                k,
                count: (&mut count).into(),
                collected: (&mut collected).into(),
            };
            collect.launch(ctx, &params).run_blocks(chunks, threads as u32)?;
            (candidates.len, candidates.rows) =
                (download_words(&count.freeze(), ctx)?[0], Some(collected.freeze()));
        }
        row_array(k, best_in_order(&candidates, keys, options, k, ctx)?, None)
    }
}

/// A buffer that starts with the first `k` candidates, in order.
///
/// # Safety
///
/// As [`top_rows`], and there are at least `k` candidates.
unsafe fn best_in_order(
    candidates: &Candidates,
    keys: &[DeviceArray],
    options: &[SortOptions],
    k: usize,
    ctx: &ExecContext,
) -> Result<Buffer> {
    let (len, temp) = (candidates.len, ctx.temp());
    // SAFETY: the caller's promise. The candidates have distinct ranks, so the kernel writes each of the first `k`.
    unsafe {
        if len <= MAX_FOR_RANK_FEW {
            let mut best = uninit_values(k, 4, ctx, temp)?;
            RANK_FEW.launch(ctx, &RankFew { candidates, k, best: (&mut best).into() }).run_over(32 * len)?;
            return Ok(best.freeze());
        }
        let Some(rows) = &candidates.rows else {
            return Ok(sort_indices(&keys[0], keys, options, ctx, temp)?.buffers()[0].clone());
        };
        // The rows' own numbers break ties, since the candidates are in no order.
        let rows = [row_array(len, rows.clone(), None)?];
        let mut keys =
            gather(keys, &Selection::Indices(Indices::of(&rows[0], ctx)?), Sharing::ShareAll, ctx, temp)?;
        keys.extend(rows.clone());
        let options: Vec<_> = options.iter().copied().chain(iter::once(SortOptions::default())).collect();
        let order = sort_indices(&rows[0], &keys, &options, ctx, temp)?.slice(0, k)?;
        let best =
            gather(&rows, &Selection::Indices(Indices::of(&order, ctx)?), Sharing::ShareAll, ctx, temp)?;
        Ok(best[0].buffers()[0].clone())
    }
}

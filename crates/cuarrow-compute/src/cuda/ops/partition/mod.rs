//! Splitting rows by a hash of their keys.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::columns::{Columns, ColumnsExt, map_columns};
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{self, SelectionKind, Sharing, gather, kernels_for};
use crate::cuda::primitives::key::{Key, select_by_width};
use crate::cuda::primitives::prefix_sums::scan_kernel;
use crate::cuda::primitives::radix::{self, DIGITS, DigitCounter, DigitCounts};
use crate::cuda::primitives::selection::{Indices, Partitions, Selection};
use crate::kernel::buffers::{download_words, uninit_values};
use crate::kernel::{BoundedVec, THREADS, load_in_parallel};
use crate::{In, Out, TypedKernel, kernel_params};

kernel_params! {
    struct Hashes<'a> {
        keys: BoundedVec<&'a Key, MAX_KEYS>,
        /// The hash of the keys that earlier launches handled. It is null if there were none.
        before: In<'a, u64>,
        rows: usize,
        partitions: usize,
    }
    const PARTITION_TILE: usize = gather::PARTITION_TILE;
}

kernel_params! {
    /// The kernel writes the hashes to `after` or, if that is null, the partitions to `partition_ids`.
    struct HashRows<'a> {
        hashes: Hashes<'a>,
        after: Out<'a, u64>,
        partition_ids: Out<'a, u32>,
    }

    struct CountPartitions<'a> {
        hashes: Hashes<'a>,
        partition_ids: Out<'a, u8>,
        counter: DigitCounter<'a>,
    }

    struct FindEnds<'a> {
        partition_ids: In<'a, u32>,
        rows: usize,
        partitions: usize,
        ends: Out<'a, u64>,
    }
}

builtins! {
    in "partition.cu";
    HASH_ROWS: HashRows = "hash_rows";
    COUNT_PARTITIONS_8: CountPartitions = "count_partitions<8>";
    COUNT_PARTITIONS_4: CountPartitions = "count_partitions<4>";
    COUNT_HASHED: CountPartitions = "count_partitions<0>";
    FIND_ENDS: FindEnds = "find_ends";
}

const MAX_KEYS: usize = 8;

/// The input's rows in order of their partitions, and where each partition ends.
///
/// # Safety
///
/// Both are validated and have the same rows, which fit a `u32`. There are keys, and they can be ordered.
pub(crate) unsafe fn partition(
    input: &impl Columns,
    keys: &impl Columns,
    partitions: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<(Vec<DeviceArray>, Vec<usize>)> {
    let (rows, keys) = (input.rows(), map_columns(keys, |key| Key::of(key, ctx))?);
    let uses_counting_sort = partitions <= DIGITS;
    let number_width = if let [key] = &keys[..] { key.number_width() } else { 0 };
    let counter = select_by_width(number_width, [&COUNT_PARTITIONS_8, &COUNT_PARTITIONS_4, &COUNT_HASHED]);
    // The counting kernel has few threads, so it hashes a key itself only if the key is quick to hash.
    let hashed_first = match uses_counting_sort {
        true if !matches!(number_width, 4 | 8) => keys.len(),
        _ => (keys.len() - 1) / MAX_KEYS * MAX_KEYS,
    };
    let (earlier, last) = keys.split_at(hashed_first);
    let (kind, kernels) = match uses_counting_sort {
        true => (SelectionKind::Partitions, vec![counter.kernel(), scan_kernel()]),
        false => (SelectionKind::Indices, [&radix::kernels_for(rows)[..], &[FIND_ENDS.kernel()]].concat()),
    };
    let hasher = (hashed_first > 0 || !uses_counting_sort).then(|| HASH_ROWS.kernel());
    load_in_parallel(kernels_for(input.arrays(), kind).chain(kernels).chain(hasher), ctx);

    let mut before = None;
    // SAFETY: the caller vouches for the reads, and each launch writes every hash. The selection has every row once.
    unsafe {
        for group in earlier.chunks(MAX_KEYS) {
            let mut after = uninit_values(rows, 8, ctx, ctx.temp())?;
            let hashes =
                Hashes { keys: group.iter().collect(), before: before.as_ref().into(), rows, partitions };
            HASH_ROWS
                .launch(ctx, &HashRows { hashes, after: (&mut after).into(), partition_ids: None.into() })
                .run_over(rows)?;
            before = Some(after.freeze());
        }
        let hashes = Hashes { keys: last.iter().collect(), before: before.as_ref().into(), rows, partitions };
        let (selection, ends) = if uses_counting_sort {
            count_partitions(counter, hashes, ctx)
        } else {
            sort_by_partition(hashes, ctx)
        }?;
        Ok((gather(input.arrays(), &selection, Sharing::ShareAll, ctx, out)?, ends))
    }
}

/// Partitions by a counting sort. With few partitions, their counts are enough to move each column straight to its
/// place.
///
/// # Safety
///
/// The keys are validated and have the rows, and the kernel suits them. There are [`DIGITS`] partitions at most.
unsafe fn count_partitions(
    kernel: &TypedKernel<CountPartitions>,
    hashes: Hashes,
    ctx: &ExecContext,
) -> Result<(Selection, Vec<usize>)> {
    let (rows, partitions) = (hashes.rows, hashes.partitions);
    // SAFETY: the caller vouches for the reads, and the kernel writes every part and every count.
    let (partition_ids, mut counts) = unsafe {
        let (mut partition_ids, mut counts) =
            (uninit_values(rows, 1, ctx, ctx.temp())?, DigitCounts::new(rows.div_ceil(PARTITION_TILE), ctx)?);
        let groups = counts.groups;
        let params =
            CountPartitions { hashes, partition_ids: (&mut partition_ids).into(), counter: counts.counter() };
        kernel.launch(ctx, &params).run_blocks(groups, THREADS)?;
        (partition_ids.freeze(), counts)
    };
    let mut ends = counts.totals.scan_for_totals(ctx)?;
    ends.truncate(partitions);
    (1..partitions).for_each(|partition| ends[partition] += ends[partition - 1]);
    Ok((Selection::Partitions(Partitions { partition_ids, counts }), ends))
}

/// Partitions by a radix sort of the rows' partitions, for when there are too many to count.
///
/// # Safety
///
/// The keys are validated and have the rows. There are at least two partitions.
unsafe fn sort_by_partition(hashes: Hashes, ctx: &ExecContext) -> Result<(Selection, Vec<usize>)> {
    let (rows, partitions) = (hashes.rows, hashes.partitions);
    // SAFETY: the caller vouches for the reads. The kernels write every row's partition and every end. Each partition
    // is below `partitions`, so `bits` covers it.
    unsafe {
        let (mut partition_ids, mut ends) =
            (uninit_values(rows, 4, ctx, ctx.temp())?, uninit_values(partitions, 8, ctx, ctx.temp())?);
        HASH_ROWS
            .launch(ctx, &HashRows { hashes, after: None.into(), partition_ids: (&mut partition_ids).into() })
            .run_over(rows)?;
        let bits = partitions.next_power_of_two().ilog2();
        let sorted = radix::sort(vec![partition_ids.freeze()], bits, None, true, ctx, ctx.temp())?;
        let params = FindEnds {
            partition_ids: sorted.keys.as_ref().into(),
            rows,
            partitions,
            ends: (&mut ends).into(),
        };
        FIND_ENDS.launch(ctx, &params).run_over(partitions)?;
        let order = Indices::plain(Some(sorted.order.freeze()), 4, rows);
        Ok((Selection::Indices(order), download_words(&ends.freeze(), ctx)?))
    }
}

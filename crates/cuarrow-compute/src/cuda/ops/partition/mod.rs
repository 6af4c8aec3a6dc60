//! Splitting rows by a hash of their keys.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{self, Ownership, Way, gather, kernels_for};
use crate::cuda::primitives::key::{Key, pick};
use crate::cuda::primitives::radix::{self, Counter, Counts, DIGITS};
use crate::cuda::primitives::selection::{Indices, Parts, Selection};
use crate::cuda::primitives::series::scan_kernel;
use crate::kernel::buffers::{fetch_words, values};
use crate::kernel::{THREADS, Table, load_together};
use crate::ops::columns::{Columns, Shape, each};
use crate::{In, Out, TypedKernel, kernel_params};

kernel_params! {
    struct Hashes<'a> {
        keys: Table<&'a Key, KEYS>,
        /// The hashes of the keys that earlier launches took, if any did.
        before: In<'a, u64>,
        rows: usize,
        partitions: usize,
    }
    const PART_TILE: usize = gather::PART_TILE;
}

kernel_params! {
    /// It writes either the hashes or the parts.
    struct HashRows<'a> {
        hashes: Hashes<'a>,
        after: Out<'a, u64>,
        parts: Out<'a, u32>,
    }

    struct CountParts<'a> {
        hashes: Hashes<'a>,
        parts: Out<'a, u8>,
        counter: Counter<'a>,
    }

    struct FindEnds<'a> {
        parts: In<'a, u32>,
        rows: usize,
        partitions: usize,
        ends: Out<'a, u64>,
    }
}

builtins! {
    in "partition.cu";
    HASH_ROWS: HashRows = "hash_rows";
    COUNT_PARTS_8: CountParts = "count_parts<8>";
    COUNT_PARTS_4: CountParts = "count_parts<4>";
    COUNT_HASHED: CountParts = "count_parts<0>";
    FIND_ENDS: FindEnds = "find_ends";
}

const KEYS: usize = 8;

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
    let (rows, keys) = (input.rows(), each(keys, |key| Key::of(key, ctx))?);
    let is_counted = partitions <= DIGITS;
    let plain_width = if let [key] = &keys[..] { key.plain_width() } else { 0 };
    let counter = pick(plain_width, [&COUNT_PARTS_8, &COUNT_PARTS_4, &COUNT_HASHED]);
    // Counting has few threads, so it hashes only a key that is quick to hash.
    let hashed_first = match is_counted {
        true if !matches!(plain_width, 4 | 8) => keys.len(),
        _ => (keys.len() - 1) / KEYS * KEYS,
    };
    let (earlier, last) = keys.split_at(hashed_first);
    let (way, own) = match is_counted {
        true => (Way::Parts, vec![counter.kernel(), scan_kernel()]),
        false => (Way::Indices, [&radix::kernels_for(rows)[..], &[FIND_ENDS.kernel()]].concat()),
    };
    let hasher = (hashed_first > 0 || !is_counted).then(|| HASH_ROWS.kernel());
    load_together(kernels_for(input.arrays(), way).chain(own).chain(hasher), ctx);

    let mut before = None;
    // SAFETY: the caller vouches for the reads, and each launch writes every hash. The selection has every row once.
    unsafe {
        for group in earlier.chunks(KEYS) {
            let mut after = values(rows, 8, ctx, ctx.temp())?;
            let hashes =
                Hashes { keys: group.iter().collect(), before: before.as_ref().into(), rows, partitions };
            HASH_ROWS
                .launch(ctx, &HashRows { hashes, after: (&mut after).into(), parts: None.into() })
                .run_over(rows)?;
            before = Some(after.freeze());
        }
        let hashes = Hashes { keys: last.iter().collect(), before: before.as_ref().into(), rows, partitions };
        let (selection, ends) =
            if is_counted { count_parts(counter, hashes, ctx) } else { sort_parts(hashes, ctx) }?;
        Ok((gather(input.arrays(), &selection, Ownership::Shared, ctx, out)?, ends))
    }
}

/// With few parts, counting them is enough to move each column straight to its place.
///
/// # Safety
///
/// The keys are validated and have the rows, and the kernel suits them. There are [`DIGITS`] partitions at most.
unsafe fn count_parts(
    kernel: &TypedKernel<CountParts>,
    hashes: Hashes,
    ctx: &ExecContext,
) -> Result<(Selection, Vec<usize>)> {
    let (rows, partitions) = (hashes.rows, hashes.partitions);
    // SAFETY: the caller vouches for the reads, and the kernel writes every part and every count.
    let (parts, mut counts) = unsafe {
        let (mut parts, mut counts) =
            (values(rows, 1, ctx, ctx.temp())?, Counts::new(rows.div_ceil(PART_TILE), ctx)?);
        let groups = counts.groups;
        let params = CountParts { hashes, parts: (&mut parts).into(), counter: counts.counter() };
        kernel.launch(ctx, &params).run_blocks(groups, THREADS)?;
        (parts.freeze(), counts)
    };
    let mut ends = counts.totals.scan_for_totals(ctx)?;
    ends.truncate(partitions);
    (1..partitions).for_each(|part| ends[part] += ends[part - 1]);
    Ok((Selection::Parts(Parts { parts, counts }), ends))
}

/// # Safety
///
/// The keys are validated and have the rows. There are at least two partitions.
unsafe fn sort_parts(hashes: Hashes, ctx: &ExecContext) -> Result<(Selection, Vec<usize>)> {
    let (rows, partitions) = (hashes.rows, hashes.partitions);
    // SAFETY: the caller vouches for the reads. The kernels write every part and every end. The parts are below
    // `partitions`, so the bits cover them.
    unsafe {
        let (mut parts, mut ends) =
            (values(rows, 4, ctx, ctx.temp())?, values(partitions, 8, ctx, ctx.temp())?);
        HASH_ROWS
            .launch(ctx, &HashRows { hashes, after: None.into(), parts: (&mut parts).into() })
            .run_over(rows)?;
        let bits = partitions.next_power_of_two().ilog2();
        let sorted = radix::sort(vec![parts.freeze()], bits, None, true, ctx, ctx.temp())?;
        let params =
            FindEnds { parts: sorted.keys.as_ref().into(), rows, partitions, ends: (&mut ends).into() };
        FIND_ENDS.launch(ctx, &params).run_over(partitions)?;
        let order = Indices::plain(Some(sorted.order.freeze()), 4, rows);
        Ok((Selection::Indices(order), fetch_words(&ends.freeze(), ctx)?))
    }
}

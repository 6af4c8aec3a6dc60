//! Joins on a GPU. The hash table gives each probe row its *first match*: the first build row with the same keys.
//! That row identifies the key, and everything else is derived from it.

use arrow_schema::DataType;
use cuarrow_base::Count;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, BufferMut, Error, ExecContext, Resource, Result};

use super::distinct::KeyIndex;
use super::scan;
use crate::cuda::codegen::groups::Purpose;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{SelectionKind, Sharing, gather_one, kernels_for, row_numbers};
use crate::cuda::primitives::selection::{Mask, Selection, row_array};
use crate::errors::invalid;
use crate::kernel::THREADS;
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::kernel::column::Bits;
use crate::ops::keys::check_row_limit;
use crate::plan::join::{IndexUsage, KeepUnmatched, Pairs, Side};
use crate::{In, Out, kernel_params};

kernel_params! {
    /// For each of `len` rows, the first build row with its keys. If `rows` is `None`, each row is its own first
    /// match.
    struct FirstMatches {
        rows: Option<Buffer>,
        validity: Bits,
        len: usize,
    }
    with "first_matches.cuh";
}

kernel_params! {
    /// The build rows that have each key. If the keys are unique, both buffers are `None`.
    #[derive(Default)]
    struct RowsByKey {
        /// `i64` offsets into `rows`, one for each build row and one more. The range of a key's first row has all of
        /// that key's rows, and the range of any other row is empty.
        starts: Option<Buffer>,
        rows: Option<Buffer>,
    }
    with "rows_by_key.cuh";
    /// The number of pairs that a block writes.
    const PAIR_TILE: usize = 2048;
}

kernel_params! {
    struct CountRowsByKey<'a> {
        first_matches: &'a FirstMatches,
        /// For each first row, the number of rows with its keys. All start as zero.
        counts: Out<'a, u32>,
        /// The position of each row among the rows with its keys.
        places: Out<'a, u32>,
    }

    struct PlaceRowsByKey<'a> {
        first_matches: &'a FirstMatches,
        starts: In<'a, i64>,
        places: In<'a, u32>,
        rows_by_key: Out<'a, u32>,
    }

    struct FlagMatchedKeys<'a> {
        first_matches: &'a FirstMatches,
        /// A bit for each build row. All start as zero.
        flags: Out<'a, u32>,
    }

    struct MarkMatches<'a> {
        first_matches: &'a FirstMatches,
        /// If this is not null, a row matches only if the flag of its first match is set.
        flags: In<'a, u8>,
        has_match: bool,
        marks: Out<'a, u32>,
    }

    struct CountPairs<'a> {
        first_matches: &'a FirstMatches,
        rows_by_key: &'a RowsByKey,
        keeps_unmatched: bool,
        counts: Out<'a, u32>,
    }

    struct PairedRows<'a> {
        rows: Out<'a, u32>,
        /// It is null if this side has a row in every pair.
        validity: Out<'a, u32>,
    }

    struct ListPairs<'a> {
        first_matches: &'a FirstMatches,
        rows_by_key: &'a RowsByKey,
        /// The position of each probe row's first pair, and then the total of those pairs.
        offsets: In<'a, i64>,
        /// The unmatched build rows, which follow those pairs.
        unmatched: In<'a, u32>,
        len: usize,
        probe: PairedRows<'a>,
        build: PairedRows<'a>,
    }
}

builtins! {
    in "join.cu";
    COUNT_ROWS_BY_KEY: CountRowsByKey = "count_rows_by_key";
    PLACE_ROWS_BY_KEY: PlaceRowsByKey = "place_rows_by_key";
    FLAG_MATCHED_KEYS: FlagMatchedKeys = "flag_matched_keys";
    MARK_MATCHES: MarkMatches = "mark_matches";
    COUNT_PAIRS: CountPairs = "count_pairs";
    LIST_PAIRS: ListPairs = "list_pairs";
}

impl FirstMatches {
    /// `array` must be `UInt32`, and must not be a slice.
    fn of(array: &DeviceArray) -> Self {
        Self { rows: Some(array.buffers()[0].clone()), validity: Bits::validity(array), len: array.len() }
    }
}

/// The rows of the build side, by their keys.
pub(crate) struct JoinIndex {
    lookup: KeyIndex,
    rows_by_key: RowsByKey,
}

impl JoinIndex {
    /// Builds the index on `out`.
    pub(crate) fn new(
        keys: &DeviceRecordBatch,
        usage: IndexUsage,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let gathers =
            [SelectionKind::Mask, SelectionKind::Indices].map(|kind| kernels_for(usage.columns, kind));
        let next_kernels = gathers
            .into_iter()
            .flatten()
            .chain(Mask::kernels())
            .chain(kernels())
            .chain(scan::offset_kernels());
        let lookup = KeyIndex::new(keys, Purpose::Join, Some(usage.probe), next_kernels.collect(), ctx, out)?;
        let mut index = Self { lookup, rows_by_key: RowsByKey::default() };
        if usage.needs_pairs && !index.is_unique() {
            index.rows_by_key = index.list_rows_by_key(ctx, out)?;
        }
        Ok(index)
    }

    fn is_unique(&self) -> bool {
        self.lookup.table.groups == self.lookup.table.kept_rows
    }

    /// The first match of each build row.
    fn build_first_matches(&self, ctx: &ExecContext) -> Result<FirstMatches> {
        Ok(match self.is_unique() {
            true => FirstMatches { rows: None, validity: Bits::default(), len: self.lookup.rows() },
            false => FirstMatches::of(&self.lookup.find_build_rows(ctx, ctx.temp())?.into_array()?),
        })
    }

    fn list_rows_by_key(&self, ctx: &ExecContext, out: &Resource) -> Result<RowsByKey> {
        let (first_matches, rows) = (&self.build_first_matches(ctx)?, self.lookup.rows());
        let mut counts = BufferMut::zeroed(4 * rows, ctx, ctx.temp())?;
        // SAFETY: each first match is a build row. The first kernel gives each row that has a match its own position
        // among the rows of its key, and the second kernel reads only those positions.
        unsafe {
            let mut places = uninit_values(rows, 4, ctx, ctx.temp())?;
            let params =
                CountRowsByKey { first_matches, counts: (&mut counts).into(), places: (&mut places).into() };
            COUNT_ROWS_BY_KEY.launch(ctx, &params).run_over(rows)?;
            let ((starts, kept), places) = (offsets_of(counts, ctx, out)?, (&places).into());
            let mut rows_by_key = uninit_values(kept, 4, ctx, out)?;
            let params = PlaceRowsByKey {
                first_matches,
                starts: (&starts).into(),
                places,
                rows_by_key: (&mut rows_by_key).into(),
            };
            PLACE_ROWS_BY_KEY.launch(ctx, &params).run_over(rows)?;
            Ok(RowsByKey { starts: Some(starts), rows: Some(rows_by_key.freeze()) })
        }
    }

    /// A mask over the rows of `side`. It keeps the rows that have a match if `has_match` is true, and otherwise the
    /// rows that have none.
    ///
    /// # Safety
    ///
    /// The keys are validated, and their values are stored in the same way as the index's keys.
    pub(crate) unsafe fn mask(
        &self,
        probe: &DeviceRecordBatch,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        // SAFETY: the caller's promise.
        self.mark(&FirstMatches::of(&unsafe { self.lookup.find(probe, ctx) }?), side, has_match, ctx)
    }

    /// As [`Self::mask`], given `found`, the first match of each probe row.
    fn mark(
        &self,
        found: &FirstMatches,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        let (mut flags, mut of_build) = (None, None);
        if side == Side::Build {
            let flags =
                flags.insert(BufferMut::zeroed(4 * self.lookup.rows().div_ceil(32), ctx, ctx.temp())?);
            // SAFETY: there is a flag for each build row.
            unsafe {
                FLAG_MATCHED_KEYS
                    .launch(ctx, &FlagMatchedKeys { first_matches: found, flags: flags.into() })
                    .run_over(found.len)
            }?;
            of_build = Some(self.build_first_matches(ctx)?);
        }
        let (first_matches, flags) = (of_build.as_ref().unwrap_or(found), flags.map(BufferMut::freeze));
        // SAFETY: there is a flag for each build row, and the kernel writes every word of the marks.
        unsafe {
            let mut marks = uninit_bitmap(first_matches.len, ctx, ctx.temp())?;
            let params = MarkMatches {
                first_matches,
                flags: flags.as_ref().into(),
                has_match,
                marks: (&mut marks).into(),
            };
            MARK_MATCHES.launch(ctx, &params).run_over(first_matches.len)?;
            DeviceArray::try_new(DataType::Boolean, first_matches.len, None, [marks.freeze()], [])
        }
    }

    /// The row numbers of each pair that the join gives.
    ///
    /// # Safety
    ///
    /// As [`Self::mask`], and the probe side's row numbers fit a `u32`. The index was built with `needs_pairs`.
    pub(crate) unsafe fn pairs(
        &self,
        probe: &DeviceRecordBatch,
        keeps: KeepUnmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.lookup.find(probe, ctx) }?;
        if !self.is_unique() || keeps.build {
            return self.list_pairs(&FirstMatches::of(&found), keeps, ctx);
        }
        let Some(validity) = found.validity().filter(|_| !keeps.probe) else {
            return Ok(Pairs { probe: None, build: found, unmatched_build: 0 });
        };
        let mask = Mask::of(
            &DeviceArray::try_new(DataType::Boolean, found.len(), None, [validity.clone()], [])?,
            ctx,
        )?;
        let build = row_array(found.len(), found.buffers()[0].clone(), None)?;
        if mask.count == found.len() {
            return Ok(Pairs { probe: None, build, unmatched_build: 0 });
        }
        let matched = Selection::Mask(mask);
        let probe = row_array(matched.len(), row_numbers(&matched, 4, ctx, ctx.temp())?, None)?;
        // SAFETY: the mask has the array's rows.
        let build = unsafe { gather_one(&build, &matched, Sharing::ShareAll, ctx, ctx.temp()) }?;
        Ok(Pairs { probe: Some(probe), build, unmatched_build: 0 })
    }

    /// Counts the pairs of each probe row, and then lists them.
    fn list_pairs(
        &self,
        first_matches: &FirstMatches,
        keeps: KeepUnmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        let rows_by_key = &self.rows_by_key;
        // SAFETY: each first match is a build row, and the kernel writes every count.
        let (offsets, paired) = unsafe {
            let mut counts = uninit_values(first_matches.len, 4, ctx, ctx.temp())?;
            let params = CountPairs {
                first_matches,
                rows_by_key,
                keeps_unmatched: keeps.probe,
                counts: (&mut counts).into(),
            };
            COUNT_PAIRS.launch(ctx, &params).run_over(first_matches.len)?;
            offsets_of(counts, ctx, ctx.temp())?
        };
        let list_unmatched = || {
            let unmatched = Mask::of(&self.mark(first_matches, Side::Build, false, ctx)?, ctx)?;
            row_numbers(&Selection::Mask(unmatched), 4, ctx, ctx.temp())
        };
        let unmatched = keeps.build.then(list_unmatched).transpose()?;
        let unmatched_build = unmatched.as_ref().map_or(0, |rows| rows.len() / 4);
        let len = paired + unmatched_build;
        check_row_limit("the join's result", len)?;

        // SAFETY: the kernel writes every row, and every word of a bitmap.
        let allocate = |may_be_null: bool| unsafe {
            let with_size = |error: Error| error.context(format!("a join of {} rows", Count(len)));
            let validity =
                may_be_null.then(|| uninit_bitmap(len, ctx, ctx.temp())).transpose().map_err(with_size)?;
            uninit_values(len, 4, ctx, ctx.temp()).map_err(with_size).map(|rows| (rows, validity))
        };
        let mut sides = [allocate(unmatched_build > 0)?, allocate(keeps.probe)?];
        let [probe, build] = sides
            .each_mut()
            .map(|(rows, validity)| PairedRows { rows: rows.into(), validity: validity.as_mut().into() });
        let (offsets, unmatched) = ((&offsets).into(), unmatched.as_ref().into());
        let params = ListPairs { first_matches, rows_by_key, offsets, unmatched, len, probe, build };
        // SAFETY: the offsets were counted from these matches and `rows_by_key`, so each pair's build row is within
        // its key's rows.
        unsafe { LIST_PAIRS.launch(ctx, &params).run_blocks(len.div_ceil(PAIR_TILE), THREADS) }?;
        drop(params);
        let [probe, build] =
            sides.map(|(rows, validity)| row_array(len, rows.freeze(), validity.map(BufferMut::freeze)));
        // If no probe row has more than one pair, or none has fewer, then having as many pairs as rows means that
        // each row has exactly one.
        let is_each_once =
            len == first_matches.len && unmatched_build == 0 && (keeps.probe || self.is_unique());
        Ok(Pairs { probe: Some(probe?).filter(|_| !is_each_once), build: build?, unmatched_build })
    }
}

/// The `i64` offsets of some `u32` counts, and their total. This waits for the total.
fn offsets_of(counts: BufferMut, ctx: &ExecContext, out: &Resource) -> Result<(Buffer, usize)> {
    let counts = DeviceArray::try_new(DataType::UInt32, counts.len() / 4, None, [counts.freeze()], [])?;
    // SAFETY: the counts are integers.
    let scanned = unsafe { scan::offsets(&counts, &DataType::Int64, ctx, out) }?;
    let (offsets, total) = scanned.map_err(|_| invalid("the join's result would have 2^63 rows or more"))?;
    Ok((offsets.buffers()[0].clone(), total))
}

//! Joins. The hash table gives each probe row the first build row with its keys, and the rest follows from those.

use std::slice;

use arrow_schema::DataType;
use cuarrow_base::Count;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};
use cuarrow_memory::{Buffer, BufferMut, Error, ExecContext, Resource, Result};

use super::distinct::Lookup;
use super::scan;
use crate::cuda::codegen::groups::Purpose;
use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::gather::{Ownership, Way, gather, kernels_for, row_numbers};
use crate::cuda::primitives::selection::{Mask, Selection};
use crate::errors::invalid;
use crate::kernel::THREADS;
use crate::kernel::buffers::{bitmap, values};
use crate::kernel::column::Bits;
use crate::ops::keys::check_rows;
use crate::plan::join::{Intent, Pairs, Side, Unmatched};
use crate::{In, Out, kernel_params};

kernel_params! {
    /// For each of `len` rows, the first build row with its keys. With no buffer, that is the row itself.
    struct Firsts {
        rows: Option<Buffer>,
        validity: Bits,
        len: usize,
    }
    with "firsts.cuh";
}

kernel_params! {
    /// The build rows of each key, which are found by the first of them. If keys are unique, there are no buffers.
    #[derive(Default)]
    struct Members {
        /// For each build row, and one more: the `i64` place of the rows that it is the first of.
        starts: Option<Buffer>,
        rows: Option<Buffer>,
    }
    with "members.cuh";
    /// The pairs that a block lists.
    const PAIR_TILE: usize = 2048;
}

kernel_params! {
    struct CountMembers<'a> {
        firsts: &'a Firsts,
        /// They start as zero.
        counts: Out<'a, u32>,
        /// The place of each row among those with its keys.
        places: Out<'a, u32>,
    }

    struct PlaceMembers<'a> {
        firsts: &'a Firsts,
        starts: In<'a, i64>,
        places: In<'a, u32>,
        members: Out<'a, u32>,
    }

    struct FlagFirsts<'a> {
        firsts: &'a Firsts,
        /// A bit for each build row. They start as zero.
        flags: Out<'a, u32>,
    }

    struct MarkMatches<'a> {
        firsts: &'a Firsts,
        /// If there are any, a row matches only if its first row has its flag.
        flags: In<'a, u8>,
        has_match: bool,
        marks: Out<'a, u32>,
    }

    struct CountPairs<'a> {
        firsts: &'a Firsts,
        members: &'a Members,
        keeps_unmatched: bool,
        counts: Out<'a, u32>,
    }

    struct PairedRows<'a> {
        rows: Out<'a, u32>,
        /// There is none if this side always has a row.
        validity: Out<'a, u32>,
    }

    struct ListPairs<'a> {
        firsts: &'a Firsts,
        members: &'a Members,
        /// The first pair of each probe row, and then the number of such pairs.
        offsets: In<'a, i64>,
        /// The build rows that follow those pairs.
        unmatched: In<'a, u32>,
        len: usize,
        probe: PairedRows<'a>,
        build: PairedRows<'a>,
    }
}

builtins! {
    in "join.cu";
    COUNT_MEMBERS: CountMembers = "count_members";
    PLACE_MEMBERS: PlaceMembers = "place_members";
    FLAG_FIRSTS: FlagFirsts = "flag_firsts";
    MARK_MATCHES: MarkMatches = "mark_matches";
    COUNT_PAIRS: CountPairs = "count_pairs";
    LIST_PAIRS: ListPairs = "list_pairs";
}

impl Firsts {
    /// The array is `UInt32`, and is not a slice.
    fn of(array: &DeviceArray) -> Self {
        Self { rows: Some(array.buffers()[0].clone()), validity: Bits::validity(array), len: array.len() }
    }
}

/// The rows of the build side, by their keys.
pub(crate) struct Index {
    lookup: Lookup,
    members: Members,
}

impl Index {
    /// Builds it on `out`.
    pub(crate) fn new(
        keys: &DeviceRecordBatch,
        intent: Intent,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Self> {
        let gathers = [Way::Mask, Way::Indices].map(|way| kernels_for(intent.columns, way));
        let needs = gathers
            .into_iter()
            .flatten()
            .chain(Mask::kernels())
            .chain(kernels())
            .chain(scan::offset_kernels());
        let lookup = Lookup::new(keys, Purpose::Join, Some(intent.probe), needs.collect(), ctx, out)?;
        let mut index = Self { lookup, members: Members::default() };
        if intent.needs_pairs && !index.is_unique() {
            index.members = index.list_members(ctx, out)?;
        }
        Ok(index)
    }

    fn is_unique(&self) -> bool {
        self.lookup.table.groups == self.lookup.table.kept_rows
    }

    fn own_firsts(&self, ctx: &ExecContext) -> Result<Firsts> {
        Ok(match self.is_unique() {
            true => Firsts { rows: None, validity: Bits::default(), len: self.lookup.rows() },
            false => Firsts::of(&self.lookup.find_own(ctx, ctx.temp())?.into_array()?),
        })
    }

    fn list_members(&self, ctx: &ExecContext, out: &Resource) -> Result<Members> {
        let (firsts, rows) = (&self.own_firsts(ctx)?, self.lookup.rows());
        let mut counts = BufferMut::zeroed(4 * rows, ctx, ctx.temp())?;
        // SAFETY: each first row is one of the rows. The first kernel gives each row that has one a place of its own
        // among the rows that are kept, and the second reads no other place.
        unsafe {
            let mut places = values(rows, 4, ctx, ctx.temp())?;
            let params = CountMembers { firsts, counts: (&mut counts).into(), places: (&mut places).into() };
            COUNT_MEMBERS.launch(ctx, &params).run_over(rows)?;
            let ((starts, kept), places) = (offsets_of(counts, ctx, out)?, (&places).into());
            let mut members = values(kept, 4, ctx, out)?;
            let params =
                PlaceMembers { firsts, starts: (&starts).into(), places, members: (&mut members).into() };
            PLACE_MEMBERS.launch(ctx, &params).run_over(rows)?;
            Ok(Members { starts: Some(starts), rows: Some(members.freeze()) })
        }
    }

    /// A mask of the rows of one side that have a match, or of those that have none.
    ///
    /// # Safety
    ///
    /// The keys are validated, and their values are stored as the index's are.
    pub(crate) unsafe fn mask(
        &self,
        probe: &DeviceRecordBatch,
        side: Side,
        has_match: bool,
        ctx: &ExecContext,
    ) -> Result<DeviceArray> {
        // SAFETY: the caller's promise.
        self.mark(&Firsts::of(&unsafe { self.lookup.find(probe, ctx) }?), side, has_match, ctx)
    }

    /// `found` is what the lookup gave.
    fn mark(&self, found: &Firsts, side: Side, has_match: bool, ctx: &ExecContext) -> Result<DeviceArray> {
        let (mut flags, mut own) = (None, None);
        if side == Side::Build {
            let flags =
                flags.insert(BufferMut::zeroed(4 * self.lookup.rows().div_ceil(32), ctx, ctx.temp())?);
            // SAFETY: there is a flag for each build row.
            unsafe {
                FLAG_FIRSTS
                    .launch(ctx, &FlagFirsts { firsts: found, flags: flags.into() })
                    .run_over(found.len)
            }?;
            own = Some(self.own_firsts(ctx)?);
        }
        let (firsts, flags) = (own.as_ref().unwrap_or(found), flags.map(BufferMut::freeze));
        // SAFETY: there is a flag for each build row, and the kernel writes every word of the marks.
        unsafe {
            let mut marks = bitmap(firsts.len, ctx, ctx.temp())?;
            let params =
                MarkMatches { firsts, flags: flags.as_ref().into(), has_match, marks: (&mut marks).into() };
            MARK_MATCHES.launch(ctx, &params).run_over(firsts.len)?;
            DeviceArray::try_new(DataType::Boolean, firsts.len, None, [marks.freeze()], [])
        }
    }

    /// # Safety
    ///
    /// As [`Self::mask`], and the rows fit a `u32`. The index was built for pairs.
    pub(crate) unsafe fn pairs(
        &self,
        probe: &DeviceRecordBatch,
        keeps: Unmatched,
        ctx: &ExecContext,
    ) -> Result<Pairs> {
        // SAFETY: the caller's promise.
        let found = unsafe { self.lookup.find(probe, ctx) }?;
        if !self.is_unique() || keeps.build {
            return self.list_pairs(&Firsts::of(&found), keeps, ctx);
        }
        let Some(validity) = found.validity().filter(|_| !keeps.probe) else {
            return Ok(Pairs { probe: None, build: found, unmatched_build: 0 });
        };
        let mask = Mask::of(
            &DeviceArray::try_new(DataType::Boolean, found.len(), None, [validity.clone()], [])?,
            ctx,
        )?;
        let build = row_array(found.buffers()[0].clone(), None)?;
        if mask.count == found.len() {
            return Ok(Pairs { probe: None, build, unmatched_build: 0 });
        }
        let matched = Selection::Mask(mask);
        let probe = row_array(row_numbers(&matched, 4, ctx, ctx.temp())?, None)?;
        // SAFETY: the mask has the array's rows.
        let mut build =
            unsafe { gather(slice::from_ref(&build), &matched, Ownership::Shared, ctx, ctx.temp()) }?;
        Ok(Pairs { probe: Some(probe), build: build.swap_remove(0), unmatched_build: 0 })
    }

    /// Counts the pairs of each probe row, and then lists them.
    fn list_pairs(&self, firsts: &Firsts, keeps: Unmatched, ctx: &ExecContext) -> Result<Pairs> {
        let members = &self.members;
        // SAFETY: each first row is a build row, and the kernel writes every count.
        let (offsets, paired) = unsafe {
            let mut counts = values(firsts.len, 4, ctx, ctx.temp())?;
            let params =
                CountPairs { firsts, members, keeps_unmatched: keeps.probe, counts: (&mut counts).into() };
            COUNT_PAIRS.launch(ctx, &params).run_over(firsts.len)?;
            offsets_of(counts, ctx, ctx.temp())?
        };
        let list_unmatched = || {
            let unmatched = Mask::of(&self.mark(firsts, Side::Build, false, ctx)?, ctx)?;
            row_numbers(&Selection::Mask(unmatched), 4, ctx, ctx.temp())
        };
        let unmatched = keeps.build.then(list_unmatched).transpose()?;
        let unmatched_build = unmatched.as_ref().map_or(0, |rows| rows.len() / 4);
        let len = paired + unmatched_build;
        check_rows("the join's result", len)?;

        // SAFETY: the kernel writes every row, and every word of a bitmap.
        let allocate = |may_be_null: bool| unsafe {
            let with_size = |error: Error| error.context(format!("a join of {} rows", Count(len)));
            let validity =
                may_be_null.then(|| bitmap(len, ctx, ctx.temp())).transpose().map_err(with_size)?;
            values(len, 4, ctx, ctx.temp()).map_err(with_size).map(|rows| (rows, validity))
        };
        let mut sides = [allocate(unmatched_build > 0)?, allocate(keeps.probe)?];
        let [probe, build] = sides
            .each_mut()
            .map(|(rows, validity)| PairedRows { rows: rows.into(), validity: validity.as_mut().into() });
        let (offsets, unmatched) = ((&offsets).into(), unmatched.as_ref().into());
        let params = ListPairs { firsts, members, offsets, unmatched, len, probe, build };
        // SAFETY: the offsets were counted from these rows and members, so each pair is one of a key's members.
        unsafe { LIST_PAIRS.launch(ctx, &params).run_blocks(len.div_ceil(PAIR_TILE), THREADS) }?;
        drop(params);
        let [probe, build] =
            sides.map(|(rows, validity)| row_array(rows.freeze(), validity.map(BufferMut::freeze)));
        // If no row has more than one pair, or none has fewer, then as many pairs as rows means one each.
        let is_each_once = len == firsts.len && unmatched_build == 0 && (keeps.probe || self.is_unique());
        Ok(Pairs { probe: Some(probe?).filter(|_| !is_each_once), build: build?, unmatched_build })
    }
}

fn row_array(rows: Buffer, validity: Option<Buffer>) -> Result<DeviceArray> {
    DeviceArray::try_new(DataType::UInt32, rows.len() / 4, validity, [rows], [])
}

/// The `i64` offsets of some `u32` counts, and their total. This waits for it.
fn offsets_of(counts: BufferMut, ctx: &ExecContext, out: &Resource) -> Result<(Buffer, usize)> {
    // SAFETY: the counts are integers.
    let scanned = unsafe { scan::offsets(&row_array(counts.freeze(), None)?, &DataType::Int64, ctx, out) }?;
    let (offsets, total) = scanned.map_err(|_| invalid("the join's result would have 2^63 rows or more"))?;
    Ok((offsets.buffers()[0].clone(), total))
}

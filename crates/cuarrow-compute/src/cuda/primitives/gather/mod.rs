//! Gathering: copying the selected rows of arrays of any layout.
//!
//! All columns share launches, and so do the children that have a row for each row of their parent. Any other child
//! is gathered by a recursive call.

mod encoded;
mod moves;
mod ranges;

use std::collections::HashSet;
use std::{iter, mem, slice};

use arrow_schema::{DataType, UnionFields};
use cuarrow_column::DeviceArray;
use cuarrow_column::parts::{Keep, Layout, Relocation};
use cuarrow_memory::{ExecContext, Resource, Result};
use smallvec::{SmallVec, smallvec};

use self::moves::Move;
pub(crate) use self::moves::{PARTITION_TILE, row_numbers};
use self::ranges::{GatheredRanges, MeasuredRanges, Ranges};
use super::draft::{Draft, DraftBuffer};
use super::selection::{Indices, Selection};
use crate::Kernel;
use crate::kernel::column::{Bits, child_slice, may_have_nulls};

pub(in crate::cuda) fn kernels() -> Vec<&'static Kernel> {
    [encoded::kernels(), moves::kernels(), ranges::kernels()].concat()
}

/// A kind of [`Selection`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SelectionKind {
    Mask,
    Indices,
    Partitions,
}

/// The kernels that a gather of these arrays is likely to need.
pub(crate) fn kernels_for(
    arrays: &[DeviceArray],
    kind: SelectionKind,
) -> impl Iterator<Item = &'static Kernel> + use<> {
    let is_flat = |data_type: &DataType| {
        data_type.is_primitive() || matches!(data_type, DataType::Boolean | DataType::Dictionary(..))
    };
    let ranges = (!arrays.iter().all(|array| is_flat(array.data_type()))).then(ranges::usual_kernels);
    let bits = (kind == SelectionKind::Partitions).then(|| moves::kernel_for(SelectionKind::Indices));
    iter::once(moves::kernel_for(kind)).chain(bits).chain(ranges.into_iter().flatten())
}

/// Whether the result shares or copies the values of dictionaries, and the data that views and list views point at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sharing {
    ShareAll,
    CopyAll,
    /// Dictionaries are shared, and the data of views and list views is copied.
    ShareDictionaries,
}

/// The selected rows of each array.
///
/// # Safety
///
/// The arrays are validated, and have every selected row.
pub(crate) unsafe fn gather(
    arrays: &[DeviceArray],
    rows: &Selection,
    sharing: Sharing,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let mut plan = Plan { rows, indices: None, sharing, moves: vec![], strings: vec![], ctx, out };
    let drafts = arrays.iter().map(|array| plan.draft(array)).collect::<Result<Vec<_>>>()?;
    // SAFETY: the caller's promise.
    let moved = unsafe { moves::run(&plan.moves, rows, &mut plan.indices, ctx, out) }?;
    let (mut waiting, mut strings) = (mem::take(&mut plan.strings).into_iter(), Vec::<GatheredRanges>::new());
    while waiting.len() > 0 {
        let indices = plan.indices()?;
        // SAFETY: the caller's promise.
        let measured = unsafe {
            MeasuredRanges::new(waiting.by_ref().take(ranges::MAX_COLUMNS).collect(), &indices, ctx)
        }?;
        strings.extend(measured.gather(ctx, out, out)?);
    }
    let resolve = |id| match id {
        BufferId::Moved(index) => moved[index].clone(),
        BufferId::Offsets(index) => strings[index].offsets.clone(),
        BufferId::Bytes(index) => strings[index].items.clone(),
    };
    // SAFETY: each row is a valid one of the input's, or is null and empty.
    drafts.into_iter().map(|draft| unsafe { draft.finish(&resolve) }).collect()
}

/// The selected rows of one array.
///
/// # Safety
///
/// As [`gather`].
pub(crate) unsafe fn gather_one(
    array: &DeviceArray,
    rows: &Selection,
    sharing: Sharing,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    // SAFETY: the caller's promise.
    Ok(unsafe { gather(slice::from_ref(array), rows, sharing, ctx, out) }?.swap_remove(0))
}

/// Identifies a buffer of the result before it is written. It holds a position in `Plan::moves` or `Plan::strings`.
enum BufferId {
    Moved(usize),
    Offsets(usize),
    Bytes(usize),
}

/// An array's buffers and children.
type Contents = (SmallVec<[DraftBuffer<BufferId>; 2]>, Vec<Draft<BufferId>>);

/// The work of one [`gather`], collected so that columns can share launches.
///
/// Its methods rely on the safety contract of `gather`. They are given only that call's arrays, and slices of their
/// children that have the same rows.
struct Plan<'a> {
    rows: &'a Selection,
    indices: Option<Indices>,
    sharing: Sharing,
    moves: Vec<Move>,
    strings: Vec<Ranges>,
    ctx: &'a ExecContext,
    out: &'a Resource,
}

impl Plan<'_> {
    fn draft(&mut self, array: &DeviceArray) -> Result<Draft<BufferId>> {
        let layout = Layout::of(array.data_type())?;
        let copied = match layout {
            Layout::Views | Layout::ListView(_) if self.sharing != Sharing::ShareAll => {
                match self.with_copied_items(array, layout)? {
                    None => return self.with_overlapping_items(array),
                    copied => copied,
                }
            }
            _ => None,
        };
        let has_nulls = layout.has_validity() && (may_have_nulls(array) || self.rows.may_give_nulls());
        let validity = has_nulls.then(|| self.add(Move::bits(Bits::validity(array))));
        let (buffers, children) = copied.map_or_else(|| self.contents(array, layout), Ok)?;
        Ok(Draft::Pending {
            data_type: array.data_type().clone(),
            len: self.rows.len(),
            validity,
            buffers,
            children,
        })
    }

    fn contents(&mut self, array: &DeviceArray, layout: Layout) -> Result<Contents> {
        use DraftBuffer::{Pending, Ready};
        let (children, ctx, out) = (array.children(), self.ctx, self.out);
        Ok(match (layout, array.data_type()) {
            (Layout::Bits, _) => (smallvec![Pending(self.add(Move::bits(Bits::values(array))))], vec![]),
            (Layout::Fixed(element), _) => (smallvec![self.values(array, 0, element.width)?], vec![]),
            (Layout::Dictionary(width), _) => {
                let values = self.share_or_copy(&children[0], self.sharing == Sharing::CopyAll)?;
                (smallvec![self.values(array, 0, width)?], vec![values])
            }

            (Layout::Bytes(_), _) => {
                let index = self.strings.len();
                self.strings.push(Ranges::of(array, ctx)?);
                (smallvec![Pending(BufferId::Offsets(index)), Pending(BufferId::Bytes(index))], vec![])
            }
            (Layout::Views, _) => {
                let data = array.buffers()[1..].iter().cloned().map(Ready);
                (iter::once(self.values(array, 0, 16)?).chain(data).collect(), vec![])
            }
            (Layout::List(_), _) => {
                let indices = self.indices()?;
                let lists = self.measure(array, &indices)?.gather(ctx, out, out)?.swap_remove(0);
                (smallvec![Ready(lists.offsets.clone())], vec![self.items(&children[0], lists)?])
            }
            (Layout::ListView(width), _) => (
                smallvec![self.values(array, 0, width)?, self.values(array, 1, width)?],
                vec![Draft::Ready(children[0].clone())],
            ),
            (Layout::StructOrFixedList(1), _) => {
                let children = children.iter().map(|child| self.draft(&child_slice(array, child, 1)?));
                (smallvec![], children.collect::<Result<_>>()?)
            }
            (Layout::StructOrFixedList(list_size), _) => (
                smallvec![],
                vec![self.fixed_size_list_items(&child_slice(array, &children[0], list_size)?, list_size)?],
            ),
            (_, DataType::Union(fields, _)) => self.union(array, fields, layout)?,
            (_, DataType::RunEndEncoded(_, values)) => {
                self.check_nulls(array, values.is_nullable())?;
                // SAFETY: see `Plan`.
                let (ends, child_rows) =
                    unsafe { encoded::runs(array, self.rows, &self.indices()?, ctx, out) }?;
                (smallvec![], vec![Draft::Ready(ends), self.child(&children[1], &child_rows)?])
            }
            _ => (smallvec![], vec![]),
        })
    }

    /// The items of a fixed-size list, which has `list_size` in each row. Fixed-width items with no nulls are moved
    /// as one wide value for each row.
    fn fixed_size_list_items(&mut self, items: &DeviceArray, list_size: usize) -> Result<Draft<BufferId>> {
        let len =
            self.rows.len().checked_mul(list_size).filter(|_| !items.is_empty() && !may_have_nulls(items));
        let (len, (buffers, children)) = match (len, Layout::of(items.data_type())?, items.data_type()) {
            (Some(len), Layout::Fixed(element), _) => {
                let values = Move::items(items, element.width, list_size)?;
                (len, (smallvec![DraftBuffer::Pending(self.add(values))], vec![]))
            }
            (Some(len), Layout::StructOrFixedList(inner), DataType::FixedSizeList(..)) => {
                let child = child_slice(items, &items.children()[0], inner)?;
                (len, (smallvec![], vec![self.fixed_size_list_items(&child, list_size * inner)?]))
            }
            _ => {
                let rows = Selection::Indices(self.indices()?.items(list_size)?);
                return self.child(items, &rows);
            }
        };
        Ok(Draft::Pending { data_type: items.data_type().clone(), len, validity: None, buffers, children })
    }

    /// Gathers views or list views with a copy of each row's items. Returns `None` if the copies would be larger than
    /// the data that the views point at, or larger than 2 GiB.
    fn with_copied_items(&mut self, array: &DeviceArray, layout: Layout) -> Result<Option<Contents>> {
        let (indices, ctx, out) = (self.indices()?, self.ctx, self.out);
        let measured = self.measure(array, &indices)?;
        // Concatenated slices list a shared buffer once for each slice, so count each buffer only once.
        let data: HashSet<_> =
            array.buffers()[1..].iter().map(|buffer| (buffer.address(), buffer.len())).collect();
        let shared =
            array.children().first().map_or_else(|| data.iter().map(|(_, len)| len).sum(), DeviceArray::len);
        if measured.total() > shared.min(i32::MAX as usize) {
            return Ok(None);
        } else if layout == Layout::Views {
            return Ok(Some((measured.gather_views(ctx, out)?.map(DraftBuffer::Ready).into(), vec![])));
        }
        let (lists, sizes) = measured.gather_list_views(ctx, out)?;
        let buffers = smallvec![DraftBuffer::Ready(lists.offsets.clone()), DraftBuffer::Ready(sizes)];
        Ok(Some((buffers, vec![self.items(&array.children()[0], lists)?])))
    }

    /// Gathers views or list views whose rows overlap, with one copy of each item that any row uses. The CPU finds
    /// those items.
    fn with_overlapping_items(&self, array: &DeviceArray) -> Result<Draft<BufferId>> {
        // SAFETY: see `Plan`.
        let rows = unsafe { gather_one(array, self.rows, Sharing::ShareAll, self.ctx, self.ctx.temp()) }?;
        Relocation::new(Keep::Nothing, self.ctx, self.out).array(&rows).map(Draft::Ready)
    }

    fn union(&mut self, array: &DeviceArray, fields: &UnionFields, layout: Layout) -> Result<Contents> {
        let null_id = encoded::null_id(fields);
        self.check_nulls(array, null_id.is_some())?;
        let ids = DraftBuffer::Pending(self.add(Move::type_ids(array, null_id.unwrap_or(0))?));
        if layout == Layout::DenseUnion {
            let indices = self.indices()?;
            // SAFETY: see `Plan`, and the check above.
            let (offsets, child_rows) =
                unsafe { encoded::dense_union(array, fields, self.rows, &indices, self.ctx, self.out) }?;
            let children = array
                .children()
                .iter()
                .zip(&child_rows)
                .map(|(child, child_rows)| self.child(child, child_rows));
            return Ok((smallvec![ids, DraftBuffer::Ready(offsets)], children.collect::<Result<_>>()?));
        }
        let children = fields.iter().zip(array.children()).map(|((id, _), child)| {
            let child = child_slice(array, child, 1)?;
            // Only one child holds the null for a null index. The others may be unable to hold a null, so they repeat
            // their first row.
            if self.rows.may_give_nulls() && Some(id) != null_id && !child.is_empty() {
                let rows = Selection::Indices(self.indices()?.without_nulls());
                return self.child(&child, &rows);
            }
            self.draft(&child)
        });
        Ok((smallvec![ids], children.collect::<Result<_>>()?))
    }

    fn check_nulls(&self, array: &DeviceArray, can_hold_one: bool) -> Result<()> {
        match self.rows.may_give_nulls() && !can_hold_one {
            true => encoded::refuse_nulls(array.data_type(), self.rows, self.ctx),
            false => Ok(()),
        }
    }

    fn add(&mut self, spec: Move) -> BufferId {
        self.moves.push(spec);
        BufferId::Moved(self.moves.len() - 1)
    }

    fn values(&mut self, array: &DeviceArray, index: usize, width: usize) -> Result<DraftBuffer<BufferId>> {
        Ok(DraftBuffer::Pending(self.add(Move::values(array, index, width)?)))
    }

    /// The selection as indices. They are made on the first call, so only if some column needs them.
    fn indices(&mut self) -> Result<Indices> {
        let indices = self.indices.take().map_or_else(|| self.rows.to_indices(self.ctx), Ok)?;
        Ok(self.indices.insert(indices).clone())
    }

    fn measure<'i>(&self, array: &DeviceArray, indices: &'i Indices) -> Result<MeasuredRanges<'i>> {
        // SAFETY: see `Plan`.
        unsafe { MeasuredRanges::new(vec![Ranges::of(array, self.ctx)?], indices, self.ctx) }
    }

    /// A whole child that the gathered rows still point into, such as a dictionary's values.
    fn share_or_copy(&self, child: &DeviceArray, is_copied: bool) -> Result<Draft<BufferId>> {
        if is_copied {
            self.child(child, &Selection::all(child.len()))
        } else {
            Ok(Draft::Ready(child.clone()))
        }
    }

    fn items(&self, child: &DeviceArray, lists: GatheredRanges) -> Result<Draft<BufferId>> {
        self.child(child, &Selection::Indices(Indices::signed(lists.items, lists.total, false)))
    }

    fn child(&self, child: &DeviceArray, rows: &Selection) -> Result<Draft<BufferId>> {
        // SAFETY: the child was validated with its parent, and the parent's rows point only at rows that it has.
        unsafe { gather_one(child, rows, self.sharing, self.ctx, self.out) }.map(Draft::Ready)
    }
}

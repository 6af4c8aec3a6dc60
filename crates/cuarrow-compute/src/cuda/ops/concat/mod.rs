//! Concatenating arrays of any layout, by planning the pieces of their buffers to copy.

mod pieces;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::{iter, mem};

use arrow_schema::{DataType, UnionFields};
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::check_fits;
use cuarrow_column::dictionary::SharedDictionary;
use cuarrow_column::parts::{Layout, Location};
use cuarrow_memory::{ExecContext, Resource, Result};
use smallvec::{SmallVec, smallvec};

pub(in crate::cuda) use self::pieces::kernels;
use self::pieces::{Pieces, Transform};
use crate::columns::{Columns, ColumnsExt, with_column_name};
use crate::cuda::primitives::draft::{Draft, DraftBuffer};
use crate::cuda::primitives::gather::{Sharing, gather_one};
use crate::cuda::primitives::selection::{Indices, Selection};
use crate::kernel::buffers::{as_word, upload_words};
use crate::kernel::column::{Bits, buffer_from_offset, child_slice, may_have_nulls};
use crate::plan::totals::total_rows;

/// # Safety
///
/// There are inputs, which are validated and have the same types.
pub(crate) unsafe fn concat<T: Columns>(
    inputs: &[&T],
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let mut plan = Plan { pieces: Pieces::default(), ctx, out };
    let columns: Vec<_> = inputs.iter().map(|input| input.arrays()).collect();
    let drafts = (0..columns[0].len()).map(|index| {
        let parts: Vec<_> = columns.iter().map(|arrays| arrays[index].clone()).collect();
        plan.draft(&parts).map_err(|error| with_column_name(inputs[0], index, error))
    });
    let drafts = drafts.collect::<Result<Vec<_>>>()?;
    // SAFETY: the plan lays the parts' own rows end to end in targets of their total size.
    let buffers = unsafe { plan.pieces.run(ctx) }?;
    // SAFETY: each valid offset, key or view has been shifted by as much as the data that it points at.
    drafts
        .into_iter()
        .map(|draft| unsafe { draft.finish(&|target: usize| buffers[target].clone()) })
        .collect()
}

/// An array's buffers and children.
type Contents = (SmallVec<[DraftBuffer<usize>; 2]>, Vec<Draft<usize>>);

/// The work of one [`concat()`], collected so that columns can share launches.
///
/// Its methods rely on the safety contract of that function. They are given only its arrays, and their children.
struct Plan<'a> {
    pieces: Pieces,
    ctx: &'a ExecContext,
    out: &'a Resource,
}

impl Plan<'_> {
    fn draft(&mut self, parts: &[DeviceArray]) -> Result<Draft<usize>> {
        let (data_type, len) = (parts[0].data_type().clone(), total_len(parts)?);
        let layout = Layout::of(&data_type)?;
        if let (Layout::Dictionary(width), Some(shared)) = (layout, SharedDictionary::of(parts, self.ctx)?) {
            return self.with_merged_dictionary(parts, &shared, width);
        }
        let has_nulls = layout.has_validity() && parts.iter().any(may_have_nulls);
        let validity = has_nulls.then(|| self.bits(parts, Bits::validity)).transpose()?;
        let (buffers, children) = self.contents(parts, layout)?;
        Ok(Draft::Pending { data_type, len, validity, buffers, children })
    }

    /// Concatenates dictionary arrays, and maps their keys to those of one merged dictionary.
    fn with_merged_dictionary(
        &mut self,
        parts: &[DeviceArray],
        shared: &SharedDictionary,
        width: usize,
    ) -> Result<Draft<usize>> {
        let (ctx, mut uploaded) = (self.ctx, HashMap::new());
        let rekey = |part: &DeviceArray| {
            let new_keys = match uploaded.entry(Location::of(&part.children()[0])) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(place) => {
                    place.insert(DeviceArray::from_host(shared.new_keys(part), ctx, ctx.temp())?)
                }
            };
            let old_keys = Selection::Indices(Indices::of(part, ctx)?);
            // SAFETY: see `Plan`. Each key that is not null is within the dictionary, and so within its new keys.
            unsafe { gather_one(new_keys, &old_keys, Sharing::ShareAll, ctx, ctx.temp()) }
        };
        let keys = parts.iter().map(rekey).collect::<Result<Vec<_>>>()?;
        Ok(Draft::Pending {
            data_type: parts[0].data_type().clone(),
            len: total_len(parts)?,
            validity: parts
                .iter()
                .any(may_have_nulls)
                .then(|| self.bits(parts, Bits::validity))
                .transpose()?,
            buffers: smallvec![self.copy(&keys, 0, width)?],
            children: vec![Draft::Ready(DeviceArray::from_host(shared.values(), ctx, self.out)?)],
        })
    }

    fn contents(&mut self, parts: &[DeviceArray], layout: Layout) -> Result<Contents> {
        Ok(match (layout, parts[0].data_type()) {
            (Layout::Bits, _) => (smallvec![DraftBuffer::Pending(self.bits(parts, Bits::values)?)], vec![]),
            (Layout::Fixed(element), _) => (smallvec![self.copy(parts, 0, element.width)?], vec![]),
            (Layout::Bytes(width) | Layout::List(width), _) => self.ranges(parts, width)?,
            (Layout::Views, _) => {
                let firsts = consecutive_ranges(parts.iter().map(|part| part.buffers().len() - 1));
                let views = self
                    .concat_transformed(parts, 0, 16, |index| Transform::AddToViews(firsts[index].start))?;
                let data =
                    parts.iter().flat_map(|part| &part.buffers()[1..]).cloned().map(DraftBuffer::Ready);
                (iter::once(views).chain(data).collect(), vec![])
            }
            (Layout::Dictionary(width), _) => {
                (smallvec![self.copy(parts, 0, width)?], vec![Draft::Ready(parts[0].children()[0].clone())])
            }
            (Layout::ListView(width), _) => {
                let (children, firsts) = distinct_children(parts)?;
                check_fits(if children.len() > 1 { total_len(&children)? } else { 0 }, width)?;
                let offsets =
                    self.concat_transformed(parts, 0, width, |index| Transform::Add(width, firsts[index]))?;
                let buffers = smallvec![offsets, self.copy(parts, 1, width)?];
                match &children[..] {
                    [shared] => (buffers, vec![Draft::Ready(shared.clone())]),
                    _ => (buffers, vec![self.draft(&children)?]),
                }
            }
            (Layout::StructOrFixedList(list_size), _) => {
                (smallvec![], self.children(parts, |part, child| child_slice(part, child, list_size))?)
            }
            (Layout::SparseUnion, _) => (
                smallvec![self.copy(parts, 0, 1)?],
                self.children(parts, |part, child| child_slice(part, child, 1))?,
            ),
            (_, DataType::Union(fields, _)) => self.dense_unions(&self.trimmed(parts)?, fields)?,
            (Layout::RunEnds(width), _) => self.runs(&self.trimmed(parts)?, width)?,
            _ => (smallvec![], vec![]),
        })
    }

    /// Concatenates strings or lists.
    fn ranges(&mut self, parts: &[DeviceArray], width: usize) -> Result<Contents> {
        let used = self.used_ranges(parts, width)?;
        let items = total_rows(used.iter().map(Range::len))?;
        check_fits(items, width)?;
        let places = consecutive_ranges(used.iter().map(Range::len));
        let offsets = self.pieces.target(total_len(parts)? + 1, Some(width), self.ctx, self.out)?;
        // The first offset is zero, and each row adds the offset of its end.
        self.pieces.add(upload_words(&[0], self.ctx, self.ctx.temp())?, Transform::Copy, offsets, 0..width);
        for (index, rows) in consecutive_ranges(parts.iter().map(DeviceArray::len)).into_iter().enumerate() {
            if !rows.is_empty() {
                let ends = buffer_from_offset(&parts[index], 0, width)?.slice(width, rows.len() * width)?;
                let transform = Transform::Add(width, places[index].start.wrapping_sub(used[index].start));
                self.pieces.add(ends, transform, offsets, rows.start + 1..rows.end + 1);
            }
        }
        if parts[0].children().is_empty() {
            let bytes = self.pieces.target(items, Some(1), self.ctx, self.out)?;
            for ((part, used), place) in parts.iter().zip(used).zip(places) {
                self.pieces.add(
                    part.buffers()[1].slice(used.start, used.len())?,
                    Transform::Copy,
                    bytes,
                    place,
                );
            }
            return Ok((smallvec![DraftBuffer::Pending(offsets), DraftBuffer::Pending(bytes)], vec![]));
        }
        let children =
            parts.iter().zip(used).map(|(part, used)| part.children()[0].slice(used.start, used.len()));
        Ok((
            smallvec![DraftBuffer::Pending(offsets)],
            vec![self.draft(&children.collect::<Result<Vec<_>>>()?)?],
        ))
    }

    /// The range of bytes or items that each part uses. This waits for each part's first and last offsets.
    fn used_ranges(&self, parts: &[DeviceArray], width: usize) -> Result<Vec<Range<usize>>> {
        let (mut pieces, filled) = (Pieces::default(), parts.iter().filter(|part| !part.is_empty()));
        let target = pieces.target(2 * filled.clone().count(), Some(width), self.ctx, self.ctx.temp())?;
        for (place, (part, row)) in filled.flat_map(|part| [(part, 0), (part, part.len())]).enumerate() {
            let offset = buffer_from_offset(part, 0, width)?.slice(row * width, width)?;
            pieces.add(offset, Transform::Add(width, 0), target, place..place + 1);
        }
        // SAFETY: each place has a piece, which is one offset.
        let bytes = unsafe { pieces.run(self.ctx) }?[target].to_host(self.ctx)?;
        let mut offsets = bytes.chunks(width).map(|bytes| as_word(bytes) as usize);
        let mut next = || offsets.next().unwrap_or(0);
        Ok(parts.iter().map(|part| if part.is_empty() { 0..0 } else { next()..next() }).collect())
    }

    fn dense_unions(&mut self, parts: &[DeviceArray], fields: &UnionFields) -> Result<Contents> {
        let offsets = self.pieces.target(total_len(parts)?, Some(4), self.ctx, self.out)?;
        for (child, (id, _)) in fields.iter().enumerate() {
            let mut amount = 0;
            for (part, rows) in parts.iter().zip(consecutive_ranges(parts.iter().map(DeviceArray::len))) {
                let transform = Transform::AddToChild { ids: buffer_from_offset(part, 0, 1)?, id, amount };
                self.pieces.add(buffer_from_offset(part, 1, 4)?, transform, offsets, rows);
                amount += part.children()[child].len();
            }
            check_fits(amount, 4)?;
        }
        let buffers = smallvec![self.copy(parts, 0, 1)?, DraftBuffer::Pending(offsets)];
        Ok((buffers, self.children(parts, |_, child| Ok(child.clone()))?))
    }

    fn runs(&mut self, parts: &[DeviceArray], width: usize) -> Result<Contents> {
        check_fits(total_len(parts)?, width)?;
        let [ends, values] =
            [0, 1].map(|child| parts.iter().map(|part| part.children()[child].clone()).collect::<Vec<_>>());
        let places = consecutive_ranges(parts.iter().map(DeviceArray::len));
        let ends = Draft::Pending {
            data_type: ends[0].data_type().clone(),
            len: total_len(&ends)?,
            validity: None,
            buffers: smallvec![
                self.concat_transformed(&ends, 0, width, |index| Transform::Add(width, places[index].start))?
            ],
            children: vec![],
        };
        Ok((smallvec![], vec![ends, self.draft(&values)?]))
    }

    /// Copies of the parts whose children hold only what the rows use. Any buffer that the concatenation would share
    /// with a copy, the copy shares with its part. So no temporary buffer reaches the result.
    fn trimmed(&self, parts: &[DeviceArray]) -> Result<Vec<DeviceArray>> {
        let trim = |part: &DeviceArray| {
            let (rows, ctx) = (Selection::all(part.len()), self.ctx);
            // SAFETY: see `Plan`. These are the part's own rows.
            unsafe { gather_one(part, &rows, Sharing::ShareAll, ctx, ctx.temp()) }
        };
        parts.iter().map(trim).collect()
    }

    /// Concatenates each child. `cut` gives the rows of a child that its parent uses.
    fn children(
        &mut self,
        parts: &[DeviceArray],
        cut: impl Fn(&DeviceArray, &DeviceArray) -> Result<DeviceArray>,
    ) -> Result<Vec<Draft<usize>>> {
        let cut = |child: usize| {
            parts.iter().map(|part| cut(part, &part.children()[child])).collect::<Result<Vec<_>>>()
        };
        (0..parts[0].children().len()).map(|child| self.draft(&cut(child)?)).collect()
    }

    fn bits(&mut self, parts: &[DeviceArray], bits: fn(&DeviceArray) -> Bits) -> Result<usize> {
        let target = self.pieces.target(total_len(parts)?, None, self.ctx, self.out)?;
        let places = consecutive_ranges(parts.iter().map(DeviceArray::len));
        parts.iter().zip(places).for_each(|(part, rows)| self.pieces.add_bits(bits(part), target, rows));
        Ok(target)
    }

    fn copy(&mut self, parts: &[DeviceArray], buffer: usize, width: usize) -> Result<DraftBuffer<usize>> {
        self.concat_transformed(parts, buffer, width, |_| Transform::Copy)
    }

    /// Concatenates one buffer of each part, whose rows have this width. `transform` gives the change for the part at
    /// an index.
    fn concat_transformed(
        &mut self,
        parts: &[DeviceArray],
        buffer: usize,
        width: usize,
        transform: impl Fn(usize) -> Transform,
    ) -> Result<DraftBuffer<usize>> {
        let target = self.pieces.target(total_len(parts)?, Some(width), self.ctx, self.out)?;
        for (index, rows) in consecutive_ranges(parts.iter().map(DeviceArray::len)).into_iter().enumerate() {
            let transform = transform(index);
            let rows =
                if let Transform::Copy = transform { rows.start * width..rows.end * width } else { rows };
            self.pieces.add(buffer_from_offset(&parts[index], buffer, width)?, transform, target, rows);
        }
        Ok(DraftBuffer::Pending(target))
    }
}

fn total_len(parts: &[DeviceArray]) -> Result<usize> {
    total_rows(parts.iter().map(DeviceArray::len))
}

/// The ranges that these lengths cover when they are laid end to end. The caller has checked that their total fits.
fn consecutive_ranges(lens: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let place = |end: &mut usize, len| Some(mem::replace(end, *end + len)..*end);
    lens.scan(0, place).collect()
}

/// The parts' distinct children and, for each part, the row at which its child starts when those are concatenated.
fn distinct_children(parts: &[DeviceArray]) -> Result<(Vec<DeviceArray>, Vec<usize>)> {
    let (mut seen, mut children, mut len) = (HashMap::new(), Vec::new(), 0_usize);
    let firsts = parts.iter().map(|part| &part.children()[0]).map(|child| {
        *seen.entry(Location::of(child)).or_insert_with(|| {
            children.push(child.clone());
            let end = len.saturating_add(child.len());
            mem::replace(&mut len, end)
        })
    });
    let firsts = firsts.collect();
    total_len(&children).map(|_| (children, firsts))
}

//! Planning where the rows of each chunk go in one array.

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, Buffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};
use cuarrow_base::map_on_cores;
use cuarrow_memory::{Error, Result};
use smallvec::SmallVec;

use super::bits::JoinedBits;
use super::dictionaries::ChunkDictionaries;
use super::piece::Piece;
use super::target::TargetBuffer;
use crate::arrow_rs::check_fits;
use crate::error::in_column;
use crate::layout::{Layout, child_fields};
use crate::transfer::ranges::Ranges;
use crate::transfer::rebase;
use crate::transfer::views::Views;

/// The largest size of a views' data buffer. Arrow's offsets into one are signed 32-bit integers.
const MAX_DATA_BUFFER_BYTES: usize = i32::MAX as usize;

/// A valid array, and the rows of it that are wanted.
pub(super) type Chunk<'a> = (&'a ArrayData, Ranges);

/// The plan of one level of the array that the chunks will make. Each child is a level of its own.
#[derive(Debug)]
pub(super) struct LevelPlan {
    pub(super) data_type: DataType,
    pub(super) layout: Layout,
    pub(super) len: usize,
    /// The length that the level will have once its parent has passed on the rows of all the chunks so far.
    planned_len: usize,
    pub(super) null_count: usize,
    pub(super) validity: JoinedBits,
    pub(super) targets: SmallVec<[TargetBuffer; 1]>,
    pub(super) children: Vec<LevelPlan>,
    /// The values of a Boolean level, which has no target buffer.
    pub(super) booleans: JoinedBits,
    /// The values of a dictionary level, which are not among its `children`.
    pub(super) dictionaries: Option<Box<ChunkDictionaries>>,
    /// The size so far of the last target buffer, if that buffer holds the bytes of strings.
    pub(super) data_size: usize,
}

impl LevelPlan {
    /// Starts a plan with no rows. The type must have been checked.
    pub(super) fn new(data_type: &DataType, is_ordered: bool) -> Result<Self> {
        let layout = Layout::of(data_type)?;
        let count = if layout == Layout::Bits { 0 } else { layout.extents().len() };
        let mut targets: SmallVec<[TargetBuffer; 1]> = (0..count).map(|_| TargetBuffer::default()).collect();
        if let Layout::Bytes(width) | Layout::List(width) = layout {
            targets[0].pieces.push(Piece::integers(Buffer::from_slice_ref(&[0_u8; 8][..width]), width, 0));
        }
        Ok(Self {
            data_type: data_type.clone(),
            layout,
            len: 0,
            planned_len: 0,
            null_count: 0,
            validity: JoinedBits::default(),
            targets,
            children: child_fields(data_type)
                .into_iter()
                .map(|field| Self::of(field))
                .collect::<Result<_>>()?,
            booleans: JoinedBits::default(),
            dictionaries: matches!(layout, Layout::Dictionary(_))
                .then(|| Box::new(ChunkDictionaries::new(is_ordered))),
            data_size: 0,
        })
    }

    pub(super) fn of(field: &Field) -> Result<Self> {
        Self::new(field.data_type(), field.dict_is_ordered() == Some(true))
    }

    /// Records how many rows there will be, which gives the final size of some buffers.
    pub(super) fn expect_rows(&mut self, rows: usize) {
        match self.layout {
            Layout::Fixed(element) => self.targets[0].final_size = Some(rows.saturating_mul(element.width)),
            Layout::Views => self.targets[0].final_size = Some(rows.saturating_mul(16)),
            Layout::StructOrFixedList(each) => {
                self.children.iter_mut().for_each(|child| child.expect_rows(rows.saturating_mul(each)))
            }
            _ => {}
        }
    }

    /// Adds chunks of this level's type.
    pub(super) fn append(&mut self, chunks: &[Chunk<'_>]) -> Result<()> {
        if self.layout == Layout::Views {
            self.append_views(chunks)?;
        }
        let mut items = vec![Vec::new(); self.children.len()];
        for (array, rows) in chunks {
            let len = self.len.saturating_add(rows.total());
            check_fits(len, 8)?;
            self.append_rows(array, rows, &mut items)?;
            match validity_of(array, rows) {
                Some((bits, nulls)) => {
                    self.null_count += nulls;
                    self.validity.push(bits);
                }
                None => self.validity.push_set(rows.total()),
            }
            self.len = len;
        }
        for (index, (child, items)) in self.children.iter_mut().zip(&items).enumerate() {
            child.append(items).map_err(|error| in_child(&self.data_type, index, error))?;
        }
        Ok(())
    }

    /// Adds one chunk's own buffers. For each child, adds to `items` the rows that the child gets from this chunk.
    fn append_rows<'a>(
        &mut self,
        array: &'a ArrayData,
        rows: &Ranges,
        items: &mut [Vec<Chunk<'a>>],
    ) -> Result<()> {
        let (buffers, children, buffer_rows) =
            (array.buffers(), array.child_data(), rows.shifted(array.offset()));
        let read = |index: usize, width| buffer_rows.scaled(width).bytes_of(&buffers[index]);
        // A later chunk's first offset repeats the last offset so far, and is left out. The first chunk's replaces the
        // initial zero.
        let skipped_offsets = usize::from(self.len > 0);
        if self.len == 0 && matches!(self.layout, Layout::Bytes(_) | Layout::List(_)) {
            self.targets[0].pieces.clear();
        }
        let mut push = |index: usize, piece| self.targets[index].pieces.push(piece);
        // Gives rows to a child, and returns the row of the child at which they will start.
        let mut add_child_rows = |child: usize, rows: Ranges| {
            let start = self.children[child].planned_len;
            self.children[child].planned_len = start.saturating_add(rows.total());
            items[child].push((&children[child], rows));
            start as i64
        };
        match self.layout {
            Layout::Null | Layout::Views => {}
            Layout::Bits => buffer_rows.iter().for_each(|rows| {
                self.booleans.push(BooleanBuffer::new(buffers[0].clone(), rows.start, rows.len()));
            }),
            Layout::Fixed(element) => push(0, Piece::Bytes(read(0, element.width))),
            Layout::Bytes(width) => {
                let (offsets, first, used) = offsets_of(&buffers[0], &buffer_rows, width);
                push(
                    0,
                    Piece::integers(
                        offsets.slice(skipped_offsets * width),
                        width,
                        self.data_size as i64 - first,
                    ),
                );
                push(1, Piece::Bytes(used.bytes_of(&buffers[1])));
                self.data_size += used.total();
            }
            Layout::List(width) => {
                let (offsets, first, used) = offsets_of(&buffers[0], &buffer_rows, width);
                push(
                    0,
                    Piece::integers(
                        offsets.slice(skipped_offsets * width),
                        width,
                        add_child_rows(0, used).wrapping_sub(first),
                    ),
                );
            }
            Layout::ListView(width) => {
                let (lists, validity) =
                    ([read(0, width), read(1, width)], validity_of(array, rows).map(|(bits, _)| bits));
                let ([offsets, sizes], used) =
                    rebase::list_views(&lists, validity, width, children[0].len(), false)?;
                push(0, Piece::integers(offsets, width, add_child_rows(0, used)));
                push(1, Piece::integers(sizes, width, 0));
            }
            Layout::StructOrFixedList(each) => {
                (0..children.len()).for_each(|child| _ = add_child_rows(child, buffer_rows.scaled(each)))
            }
            Layout::SparseUnion => {
                push(0, Piece::Bytes(read(0, 1)));
                (0..children.len()).for_each(|child| _ = add_child_rows(child, buffer_rows.clone()));
            }
            Layout::DenseUnion => {
                let (ids, lens) = (read(0, 1), children.iter().map(ArrayData::len).collect::<Vec<_>>());
                let mut starts = [0; 256];
                let (offsets, used) =
                    rebase::dense_union(array.data_type(), &ids, &read(1, 4), &lens, false)?;
                let DataType::Union(fields, _) = array.data_type() else { return Ok(()) };
                for ((child, used), (id, _)) in used.into_iter().enumerate().zip(fields.iter()) {
                    starts[id as usize] = add_child_rows(child, used) as i32;
                }
                let offsets = ids.iter().zip(offsets.typed_data::<i32>());
                push(
                    1,
                    Piece::Bytes(
                        offsets.map(|(&id, offset)| offset.wrapping_add(starts[usize::from(id)])).collect(),
                    ),
                );
                push(0, Piece::Bytes(ids));
            }
            Layout::Dictionary(width) => {
                push(0, Piece::integers(read(0, width), width, 0));
                self.dictionaries
                    .iter_mut()
                    .for_each(|all| all.add(&children[0], validity_of(array, rows).map(|(bits, _)| bits)));
            }
            Layout::RunEnds(width) => {
                let all = Ranges::from(0..children[0].len()).shifted(children[0].offset()).scaled(width);
                let (ends, runs) =
                    rebase::run_ends(&all.bytes_of(&children[0].buffers()[0]), width, &buffer_rows, true)?;
                let count = runs.total();
                add_child_rows(1, runs);
                self.children[0].len += count;
                self.children[0].targets[0].pieces.push(Piece::integers(ends, width, self.len as i64));
            }
        }
        Ok(())
    }

    /// Adds the chunks' views. Their data buffers are joined into as few buffers as will hold them.
    fn append_views(&mut self, chunks: &[Chunk<'_>]) -> Result<()> {
        let find_used_bytes = |(array, rows): &Chunk<'_>| {
            let (bytes, data) = (
                rows.shifted(array.offset()).scaled(16).bytes_of(&array.buffers()[0]),
                &array.buffers()[1..],
            );
            let views = Views { bytes, validity: validity_of(array, rows).map(|(bits, _)| bits) };
            let used = views.bytes_to_upload(&data.iter().map(Buffer::len).collect::<Vec<_>>())?;
            let data: Vec<_> = used.ranges().map(|(index, bytes)| bytes.bytes_of(&data[index])).collect();
            Result::Ok((views, used, data))
        };
        for found in
            map_on_cores(chunks, chunks.iter().map(|(_, rows)| 16 * rows.total()).sum(), find_used_bytes)
        {
            let (views, used, data) = found?;
            let moves = used.moved_to(data.into_iter().map(|bytes| self.append_data(bytes)));
            self.targets[0].pieces.push(Piece::Views(Box::new((views, moves))));
        }
        Ok(())
    }

    /// Adds bytes for views to point to. Returns the data buffer that they go to, and their offset in it.
    fn append_data(&mut self, bytes: Buffer) -> (usize, usize) {
        let is_open = self.targets.len() > 1 && self.targets.last().is_some_and(|last| !last.has_started());
        if !is_open || self.data_size + bytes.len() > MAX_DATA_BUFFER_BYTES {
            self.targets.push(TargetBuffer::default());
            self.data_size = 0;
        }
        let (last, offset) = (self.targets.len() - 1, self.data_size);
        self.data_size += bytes.len();
        self.targets[last].final_size = Some(self.data_size);
        self.targets[last].pieces.push(Piece::Bytes(bytes));
        (last - 1, offset)
    }

    /// Adds to `found` the target buffers, of this level and its children, for which `wanted` is true.
    pub(super) fn find_targets<'a>(
        &'a mut self,
        wanted: fn(&TargetBuffer) -> bool,
        found: &mut Vec<&'a mut TargetBuffer>,
    ) {
        found.extend(self.targets.iter_mut().filter(|target| wanted(target)));
        self.children.iter_mut().for_each(|child| child.find_targets(wanted, found));
    }
}

/// Adds to an error the name of the child in which it arose, if the parent is a struct.
pub(super) fn in_child(data_type: &DataType, index: usize, error: Error) -> Error {
    match data_type {
        DataType::Struct(fields) => in_column(&fields[index], error),
        _ => error,
    }
}

/// The validity bits of some rows, and their number of nulls. Gives `None` if they have no nulls.
fn validity_of(array: &ArrayData, rows: &Ranges) -> Option<(BooleanBuffer, usize)> {
    let nulls = array.nulls().filter(|nulls| nulls.null_count() > 0)?;
    let bits = match rows.single() {
        Some(rows) if rows.len() == nulls.len() => return Some((nulls.inner().clone(), nulls.null_count())),
        Some(rows) => nulls.inner().slice(rows.start, rows.len()),
        None => {
            let mut joined = BooleanBufferBuilder::new(rows.total());
            rows.iter().for_each(|rows| joined.append_buffer(&nulls.inner().slice(rows.start, rows.len())));
            joined.finish()
        }
    };
    let count = bits.len() - bits.count_set_bits();
    (count > 0).then_some((bits, count))
}

/// The offsets of some rows, the first of those offsets, and the items that the rows use.
fn offsets_of(offsets: &Buffer, rows: &Ranges, width: usize) -> (Buffer, i64, Ranges) {
    let selected = rows.offset_bytes(width).bytes_of(offsets);
    if rows.iter().len() != 1 {
        let (rebased, used) = rebase::offsets(selected, rows, width);
        return (rebased, 0, used);
    }
    let [first, last] = [0, rows.total()].map(|index| rebase::integer_at(&selected, width, index));
    (selected, first, (first as usize..last as usize).into())
}

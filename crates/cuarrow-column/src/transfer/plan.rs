//! Planning a download or a copy: which bytes some rows on a device need, and which arrays those bytes will make.

use std::collections::HashMap;
use std::ops::Range;

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, Buffer as HostBuffer};
use arrow_schema::DataType;
use cuarrow_memory::{Buffer, Result};
use smallvec::{SmallVec, smallvec};

use super::destination::Destination;
use super::failure::TransferError;
use super::ranges::Ranges;
use super::views::Views;
use super::{hidden, rebase};
use crate::array::DeviceArray;
use crate::layout::Layout;
use crate::location::Location;

/// A new dictionary is compared with at most this many others that have its fingerprint.
pub(super) const MAX_COMPARISONS: usize = 16;
/// Offsets that point into no more than this many bytes or items for each row are copied with all of those. Trimming
/// would mean waiting for the device.
const MAX_UNTRIMMED_PER_ROW: usize = 256;

/// From this many bytes, downloading all the offsets is slower than waiting for only the first and the last.
const MIN_LARGE_OFFSETS_BYTES: usize = 64 << 10;

/// Why the bytes are copied, which decides how much of other rows may come with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Reading another library's CPU memory in place. The result may include bytes that no row uses.
    Import,
    /// A download. The result may go to a file, so it holds no value of any other row.
    Download,
    /// A copy on the device, for which as little as possible passes through the host.
    Copy,
    /// A copy on the device that another user may see. It holds no value and no bit of any other row, and nothing from
    /// under a null.
    IsolatedCopy,
}

/// Dictionaries, each with the array that was made from it.
type CopiedDictionaries<Output> = Vec<(DeviceArray, Output)>;

/// The options of a [`Plan`]. `Output` is the kind of array that the plan's nodes will become.
pub(crate) struct PlanOptions<'a, Output> {
    pub(crate) purpose: Purpose,
    pub(crate) destination: Destination<'a>,
    /// Dictionaries that need not be copied, each with the copy that exists already.
    pub(crate) known: &'a [(DeviceArray, Output)],
    /// Returns these rows of an array as an output, if they need not be copied.
    pub(crate) may_stay: &'a dyn Fn(&DeviceArray, &Range<usize>) -> Option<Output>,
}

/// The plan of arrays that hold only the wanted rows, and that each start at offset zero.
pub(crate) struct Plan<'a, Output> {
    /// Children come before their parents.
    pub(crate) nodes: Vec<Node<'a, Output>>,
    pub(crate) buffers: Vec<PlannedBuffer>,
    /// The node of each array that was asked for, in rising order.
    roots: Vec<usize>,
    /// The dictionaries in this plan, each with its node, by fingerprint.
    dictionaries: HashMap<u64, Vec<(&'a DeviceArray, usize)>>,
    /// [`PlanOptions::known`], by fingerprint.
    known: HashMap<u64, Vec<&'a (DeviceArray, Output)>>,
    options: PlanOptions<'a, Output>,
}

/// One level of an array. Its buffers are positions in [`Plan::buffers`], and its children are positions in
/// [`Plan::nodes`].
pub(crate) struct Node<'a, Output> {
    pub(crate) data_type: &'a DataType,
    pub(crate) len: usize,
    /// The null count, if the source array knows it for these rows.
    pub(crate) null_count: Option<usize>,
    pub(crate) validity: Option<usize>,
    pub(crate) buffers: Range<usize>,
    pub(crate) children: Vec<usize>,
    /// The output, if it exists already. The node then has no buffers.
    pub(crate) existing: Option<Output>,
}

/// The bytes that will make one buffer of the result.
pub(crate) enum PlannedBuffer {
    /// A slice of one of the source's buffers, which has not been copied yet.
    Original(Buffer),
    /// Bytes on the host, which had to be read, shifted or joined.
    Rewritten(HostBuffer),
}

/// An array's buffers, and the nodes of its children.
type BuffersAndChildren = (SmallVec<[PlannedBuffer; 2]>, Vec<usize>);

impl<'a, Output: Clone> Plan<'a, Output> {
    pub(crate) fn of(
        arrays: &'a [DeviceArray],
        options: PlanOptions<'a, Output>,
    ) -> Result<Self, TransferError> {
        let mut known = HashMap::<_, Vec<_>>::new();
        options.known.iter().for_each(|pair| known.entry(fingerprint(&pair.0)).or_default().push(pair));
        let mut plan = Self {
            nodes: Vec::with_capacity(arrays.len()),
            buffers: Vec::with_capacity(2 * arrays.len()),
            roots: Vec::with_capacity(arrays.len()),
            dictionaries: HashMap::new(),
            known,
            options,
        };
        for (index, array) in arrays.iter().enumerate() {
            let root =
                plan.add(array, &(0..array.len()).into(), None).map_err(TransferError::in_array(index))?;
            plan.roots.push(root);
        }
        Ok(plan)
    }

    /// Calls `make` for each node, with the node's position, the node, and the outputs of its children. Returns the
    /// outputs of the arrays that were asked for, and each dictionary with its output.
    pub(crate) fn assemble(
        &self,
        mut make: impl FnMut(usize, &Node<'a, Output>, Vec<Output>) -> Result<Output>,
    ) -> Result<(Vec<Output>, CopiedDictionaries<Output>), TransferError> {
        let mut outputs: Vec<Output> = Vec::with_capacity(self.nodes.len());
        for (index, node) in self.nodes.iter().enumerate() {
            let children = node.children.iter().map(|&child| outputs[child].clone()).collect();
            let name_array =
                |error| TransferError::in_array(self.roots.partition_point(|&root| root < index))(error);
            outputs.push(
                node.existing.clone().map_or_else(|| make(index, node, children), Ok).map_err(name_array)?,
            );
        }
        let dictionaries = self.dictionaries.values().flatten();
        let dictionaries =
            dictionaries.map(|&(values, node)| (values.clone(), outputs[node].clone())).collect();
        let mut roots = self.roots.iter().peekable();
        let roots = outputs
            .into_iter()
            .enumerate()
            .filter_map(|(index, node)| roots.next_if_eq(&&index).map(|_| node));
        Ok((roots.collect(), dictionaries))
    }

    /// Adds rows of `array`, which must be within its length, and returns their node. In an isolated copy, `visible`
    /// says which rows have no null parent. `None` means all of them.
    fn add(
        &mut self,
        array: &'a DeviceArray,
        rows: &Ranges,
        mut visible: Option<BooleanBuffer>,
    ) -> Result<usize> {
        if let Some(existing) = rows.single().and_then(|rows| (self.options.may_stay)(array, &rows)) {
            return Ok(self.push_existing(array, existing));
        }
        // Kernels ignore the validity bits of an array whose null count is zero. The plan must too, or validation would
        // skip rows that kernels read.
        let validity = array.validity().filter(|_| array.known_null_count() != Some(0));
        let validity = validity.map(|bits| self.bits(bits, &rows.shifted(array.offset()))).transpose()?;
        if let (Purpose::IsolatedCopy, Some(bits)) = (self.options.purpose, &validity) {
            let valid = BooleanBuffer::new(bits.read(self.options.destination)?, 0, rows.total());
            visible = Some(visible.map_or(valid.clone(), |visible| &visible & &valid));
        }
        let visible = visible.filter(|visible| visible.count_set_bits() < visible.len());
        let contents =
            self.contents(array, &rows.shifted(array.offset()), validity.as_ref(), visible.as_ref())?;
        let node = self.push(array.data_type(), rows.total(), validity, contents);
        self.nodes[node].null_count =
            array.known_null_count().filter(|_| rows.single() == Some(0..array.len()));
        Ok(node)
    }

    fn push(
        &mut self,
        data_type: &'a DataType,
        len: usize,
        validity: Option<PlannedBuffer>,
        (buffers, children): BuffersAndChildren,
    ) -> usize {
        let validity = validity.map(|bits| {
            self.buffers.push(bits);
            self.buffers.len() - 1
        });
        let first = self.buffers.len();
        self.buffers.extend(buffers);
        let buffers = first..self.buffers.len();
        self.nodes.push(Node {
            data_type,
            len,
            null_count: None,
            validity,
            buffers,
            children,
            existing: None,
        });
        self.nodes.len() - 1
    }

    fn push_existing(&mut self, array: &'a DeviceArray, existing: Output) -> usize {
        let node = self.push(array.data_type(), array.len(), None, (smallvec![], vec![]));
        self.nodes[node].existing = Some(existing);
        node
    }

    /// Plans the buffers and children for some rows of an array. `rows` include the array's offset, and `validity` has
    /// their bits. Rows that are not `visible` become zero or empty.
    fn contents(
        &mut self,
        array: &'a DeviceArray,
        rows: &Ranges,
        validity: Option<&PlannedBuffer>,
        visible: Option<&BooleanBuffer>,
    ) -> Result<BuffersAndChildren> {
        use PlannedBuffer::{Original, Rewritten};
        let (buffers, children, destination) = (array.buffers(), array.children(), self.options.destination);
        let drops_gaps = self.options.purpose != Purpose::Copy;
        // An import leaves offsets and views unchanged. They are validated afterwards.
        let in_place = self.options.purpose == Purpose::Import && rows.iter().len() == 1;
        let hides_nulls = self.options.purpose == Purpose::IsolatedCopy;
        let read = |index: usize, width| destination.read(&buffers[index], &rows.scaled(width));
        let values = |width| match visible {
            Some(visible) => Ok(Rewritten(hidden::zeroed(&read(0, width)?, width, visible))),
            None => select_bytes(&buffers[0], &rows.scaled(width), destination),
        };
        let as_bits =
            |bits: &PlannedBuffer| Result::Ok(BooleanBuffer::new(bits.read(destination)?, 0, rows.total()));
        let valid = || visible.cloned().map(Ok).or_else(|| validity.map(as_bits)).transpose();
        let offsets = |plan: &Self, width, limit, target| match visible {
            Some(visible) => {
                let (offsets, used) =
                    plan.offsets(&buffers[0], &hidden::visible_rows(rows, visible), width, limit, target)?;
                Ok((Rewritten(hidden::with_empty_rows(&offsets.read(destination)?, width, visible)), used))
            }
            None => plan.offsets(&buffers[0], rows, width, limit, target),
        };
        let id_of = |child: usize| match array.data_type() {
            DataType::Union(fields, _) => fields.iter().nth(child).map_or(0, |(id, _)| id),
            _ => 0,
        };
        Ok(match Layout::of(array.data_type())? {
            Layout::Null => (smallvec![], vec![]),
            Layout::Bits => {
                let mut bits = self.bits(&buffers[0], rows)?;
                if let Some(visible) = visible {
                    bits = Rewritten(hidden::zeroed_bits(&as_bits(&bits)?, visible));
                }
                (smallvec![bits], vec![])
            }
            Layout::Fixed(element) => (smallvec![values(element.width)?], vec![]),
            Layout::Bytes(width) if in_place => {
                let offsets = slice_range(&buffers[0], rows.offset_bytes(width).span())?;
                (smallvec![Original(offsets), Original(buffers[1].clone())], vec![])
            }
            Layout::Bytes(width) => {
                let (offsets, bytes) = offsets(self, width, buffers[1].len(), "byte data buffer")?;
                (smallvec![offsets, select_bytes(&buffers[1], &bytes, destination)?], vec![])
            }
            Layout::Views if in_place => {
                let data = buffers[1..].iter().cloned().map(Original);
                ([values(16)?].into_iter().chain(data).collect(), vec![])
            }
            Layout::Views => {
                let (views, sizes) =
                    (Views { bytes: read(0, 16)?, validity: valid()? }, buffers[1..].iter().map(Buffer::len));
                let used = views.used_bytes(&sizes.collect::<Vec<_>>(), drops_gaps)?;
                let views = views.rewritten(Some(&used.moved_to((0..).map(|buffer| (buffer, 0)))));
                let data = used
                    .ranges()
                    .map(|(index, bytes)| select_bytes(&buffers[1 + index], &bytes, destination));
                ([Ok(Rewritten(views))].into_iter().chain(data).collect::<Result<_>>()?, vec![])
            }
            Layout::List(width) => {
                let (offsets, items) = offsets(self, width, children[0].len(), "row child")?;
                (smallvec![offsets], vec![self.add(&children[0], &items, None)?])
            }
            Layout::ListView(width) => {
                let lists = [read(0, width)?, read(1, width)?];
                let (lists, items) =
                    rebase::list_views(&lists, valid()?, width, children[0].len(), drops_gaps)?;
                (lists.map(Rewritten).into(), vec![self.add(&children[0], &items, None)?])
            }
            Layout::StructOrFixedList(each) => {
                // Items that take no memory have nothing to hide, and there may be too many of them for a mask.
                let items = |child| {
                    visible
                        .filter(|_| each == 1 || can_afford_row_mask(&children[child]))
                        .map(|visible| hidden::visible_items(visible, each))
                };
                (smallvec![], self.add_each(children, |child| (rows.scaled(each), items(child)))?)
            }
            Layout::SparseUnion => {
                let ids = hides_nulls.then(|| read(0, 1)).transpose()?;
                let members = |child| {
                    Some(hidden::visible_members(
                        (ids.as_ref()?, None),
                        (id_of(child), rows.total()),
                        visible,
                    ))
                };
                let children = self.add_each(children, |child| (rows.clone(), members(child)))?;
                (smallvec![select_bytes(&buffers[0], rows, destination)?], children)
            }
            Layout::DenseUnion => {
                let (ids, lens) = (read(0, 1)?, children.iter().map(DeviceArray::len).collect::<Vec<_>>());
                let (offsets, used) =
                    rebase::dense_union(array.data_type(), &ids, &read(1, 4)?, &lens, drops_gaps)?;
                let members = |child: usize| {
                    visible.map(|visible| {
                        hidden::visible_members(
                            (&ids, Some(&offsets)),
                            (id_of(child), used[child].total()),
                            Some(visible),
                        )
                    })
                };
                let children = self.add_each(children, |child| (used[child].clone(), members(child)))?;
                (smallvec![Rewritten(ids), Rewritten(offsets)], children)
            }
            Layout::Dictionary(width) => (smallvec![values(width)?], vec![self.dictionary(&children[0])?]),
            Layout::RunEnds(width) => {
                let ends = &children[0];
                let all = Ranges::from(0..ends.len()).shifted(ends.offset()).scaled(width);
                let all = destination.read(&ends.buffers()[0], &all)?;
                let (rebased, runs) = rebase::run_ends(&all, width, rows, false)?;
                let visible = visible.map(|visible| hidden::visible_runs(&rebased, width, visible));
                let ends =
                    self.push(ends.data_type(), runs.total(), None, (smallvec![Rewritten(rebased)], vec![]));
                (smallvec![], vec![ends, self.add(&children[1], &runs, visible)?])
            }
        })
    }

    /// Adds each child. Given a child's position, `rows` returns the rows to add and which of them are visible.
    fn add_each(
        &mut self,
        children: &'a [DeviceArray],
        rows: impl Fn(usize) -> (Ranges, Option<BooleanBuffer>),
    ) -> Result<Vec<usize>> {
        let add = |(index, child)| {
            let (rows, visible) = rows(index);
            self.add(child, &rows, visible)
        };
        children.iter().enumerate().map(add).collect()
    }

    /// Adds a dictionary's values, unless the plan has them already, and returns their node.
    fn dictionary(&mut self, values: &'a DeviceArray) -> Result<usize> {
        let key = fingerprint(values);
        let is_same = |seen| Location::of(seen) == Location::of(values);
        let mut seen = self.dictionaries.get(&key).into_iter().flatten().rev().take(MAX_COMPARISONS);
        if let Some(&(_, node)) = seen.find(|(seen, _)| is_same(seen)) {
            return Ok(node);
        }
        let mut known = self.known.get(&key).into_iter().flatten().take(MAX_COMPARISONS);
        let node = match known.find(|(seen, _)| is_same(seen)) {
            Some((_, copy)) => self.push_existing(values, copy.clone()),
            None => self.add(values, &(0..values.len()).into(), None)?,
        };
        self.dictionaries.entry(key).or_default().push((values, node));
        Ok(node)
    }

    /// The offsets of some rows, and the ranges of items that they point to. There are `limit` items, which errors call
    /// `target`.
    fn offsets(
        &self,
        buffer: &Buffer,
        rows: &Ranges,
        width: usize,
        limit: usize,
        target: &str,
    ) -> Result<(PlannedBuffer, Ranges)> {
        let PlanOptions { purpose, destination, .. } = self.options;
        let offset_bytes = rows.offset_bytes(width);
        // Offsets that start at zero are copied unchanged, so at most the first and the last have to be read now.
        if rows.iter().len() == 1
            && (purpose != Purpose::Download || offset_bytes.total() >= MIN_LARGE_OFFSETS_BYTES)
        {
            let sliced = slice_range(buffer, offset_bytes.span())?;
            if purpose == Purpose::Copy
                && sliced.len() == buffer.len()
                && limit / rows.total() <= MAX_UNTRIMMED_PER_ROW
            {
                return Ok((PlannedBuffer::Original(sliced), (0..limit).into()));
            }
            let ends = destination
                .read(&sliced, &[0..width, sliced.len() - width..sliced.len()].into_iter().collect())?;
            let [first, last] = [0, 1].map(|end| rebase::integer_at(&ends, width, end));
            if first == 0 && last > 0 && last as usize <= limit {
                return Ok((PlannedBuffer::Original(sliced), (0..last as usize).into()));
            }
        }
        let offsets = destination.read(buffer, &offset_bytes)?;
        rebase::check_offsets(&offsets, width, limit, target)?;
        let (offsets, used) = rebase::offsets(offsets, rows, width);
        Ok((PlannedBuffer::Rewritten(offsets), used))
    }

    /// Ranges of bits from a bitmap. They are rewritten on the host unless they are one range that starts at a whole
    /// byte.
    fn bits(&self, buffer: &Buffer, bits: &Ranges) -> Result<PlannedBuffer> {
        let bytes = |bits: &Range<usize>| bits.start / 8..bits.end.div_ceil(8);
        if let Some(bits) = bits.single()
            && bits.start % 8 == 0
            && (bits.end % 8 == 0 || self.options.purpose != Purpose::IsolatedCopy)
        {
            return slice_range(buffer, bytes(&bits)).map(PlannedBuffer::Original);
        }
        let read = self.options.destination.read(buffer, &bits.iter().map(bytes).collect())?;
        let (mut joined, mut first_byte) = (BooleanBufferBuilder::new(bits.total()), 0);
        for bits in bits.iter() {
            let first = 8 * first_byte + bits.start % 8;
            joined.append_packed_range(first..first + bits.len(), &read);
            first_byte += bytes(bits).len();
        }
        Ok(PlannedBuffer::Rewritten(joined.finish().into_inner()))
    }
}

impl PlannedBuffer {
    fn read(&self, destination: Destination<'_>) -> Result<HostBuffer> {
        match self {
            Self::Original(bytes) => destination.read(bytes, &(0..bytes.len()).into()),
            Self::Rewritten(bytes) => Ok(bytes.clone()),
        }
    }
}

/// A number that is equal for arrays with the same [`Location`], and seldom for others.
fn fingerprint(array: &DeviceArray) -> u64 {
    let address = array.buffers().first().map(|buffer| buffer.address() as u64);
    address.or_else(|| array.children().first().map(fingerprint)).unwrap_or(array.len() as u64)
}

fn slice_range(buffer: &Buffer, bytes: Range<usize>) -> Result<Buffer> {
    buffer.slice(bytes.start, bytes.len())
}

/// Ranges of a buffer. One range becomes a slice of the buffer. Several are downloaded and joined.
fn select_bytes(buffer: &Buffer, bytes: &Ranges, destination: Destination<'_>) -> Result<PlannedBuffer> {
    match bytes.single() {
        Some(bytes) => slice_range(buffer, bytes).map(PlannedBuffer::Original),
        None => destination.read(buffer, bytes).map(PlannedBuffer::Rewritten),
    }
}

/// Whether a mask with a bit for each row is small, or at least no larger than the array's own buffers.
fn can_afford_row_mask(array: &DeviceArray) -> bool {
    array.len() / 8 <= array.size_of_buffers().max(1 << 24)
}

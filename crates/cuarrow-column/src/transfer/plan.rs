//! Working out which bytes some rows need, and the arrays that those bytes will make.

use std::collections::HashMap;
use std::ops::Range;

use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder, Buffer as HostBuffer};
use arrow_schema::DataType;
use cuarrow_memory::Result;
use smallvec::{SmallVec, smallvec};

use super::ranges::Ranges;
use super::source::{Bytes, Source};
use super::{Failure, Landing, rebase};
use crate::layout::Layout;

/// How many dictionaries with one fingerprint a new one is compared with.
const MOST_COMPARISONS: usize = 16;
/// Offsets that point into no more than this many bytes or items a row are not worth a wait to trim.
const FEW_ITEMS_A_ROW: usize = 256;

/// What the bytes are moved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Upload,
    /// The result may go to a file, so it has no value of any other row.
    Download,
    /// A copy on the device, for which as little as possible passes through the host.
    Copy,
    /// As `Copy`, with no value and no bit of any other row.
    ExactCopy,
}

/// Dictionaries, each with what it became.
type Moved<S, Made> = Vec<(S, Made)>;

/// What a plan is made for. `Made` is the kind of array that its nodes will become.
pub(super) struct Terms<'a, S, Made> {
    pub(super) purpose: Purpose,
    pub(super) landing: Landing<'a>,
    /// Dictionaries that need not be moved, each with the copy that exists already.
    pub(super) known: &'a [(S, Made)],
    /// Gives the rows of an array that can stay where it is.
    pub(super) stays: &'a dyn Fn(&S, &Range<usize>) -> Option<Made>,
}

/// Arrays cut down to their rows, each starting at offset zero.
pub(super) struct Plan<'a, S: Source, Made> {
    /// Children come before their parents.
    pub(super) nodes: Vec<Node<'a, Made>>,
    pub(super) pieces: Vec<Piece<S::Bytes>>,
    /// The node of each array that was asked for, in rising order.
    roots: Vec<usize>,
    /// Both are by fingerprint.
    dictionaries: HashMap<u64, Vec<(&'a S, usize)>>,
    known: HashMap<u64, Vec<&'a (S, Made)>>,
    terms: Terms<'a, S, Made>,
}

/// One array. Its buffers are positions in the plan's pieces, and its children positions in its nodes.
pub(super) struct Node<'a, Made> {
    pub(super) data_type: &'a DataType,
    pub(super) len: usize,
    /// If the source knows it for these rows.
    pub(super) null_count: Option<usize>,
    pub(super) validity: Option<usize>,
    pub(super) buffers: Range<usize>,
    children: Vec<usize>,
    /// The array, if it exists already. It then has no pieces.
    ready: Option<Made>,
}

pub(super) enum Piece<B> {
    /// Part of one of the source's buffers, where it lies.
    Original(B),
    /// Bytes on the host, which had to be read, shifted or joined.
    Rewritten(HostBuffer),
}

/// An array's buffers, and the nodes of its children.
type Contents<B> = (SmallVec<[Piece<B>; 2]>, Vec<usize>);

impl<'a, S: Source, Made: Clone> Plan<'a, S, Made> {
    pub(super) fn of(arrays: &'a [S], terms: Terms<'a, S, Made>) -> Result<Self, Failure> {
        let mut known = HashMap::<_, Vec<_>>::new();
        terms.known.iter().for_each(|pair| known.entry(pair.0.fingerprint()).or_default().push(pair));
        let mut plan = Self {
            nodes: Vec::with_capacity(arrays.len()),
            pieces: Vec::with_capacity(2 * arrays.len()),
            roots: Vec::with_capacity(arrays.len()),
            dictionaries: HashMap::new(),
            known,
            terms,
        };
        for (index, array) in arrays.iter().enumerate() {
            let root = plan.add(array, &(0..array.len()).into()).map_err(Failure::in_array(index))?;
            plan.roots.push(root);
        }
        Ok(plan)
    }

    /// Makes every node from its position, itself and its children. Returns the arrays that were asked for, and each
    /// dictionary with what it became.
    pub(super) fn assemble(
        &self,
        mut make: impl FnMut(usize, &Node<'a, Made>, Vec<Made>) -> Result<Made>,
    ) -> Result<(Vec<Made>, Moved<S, Made>), Failure> {
        let mut made: Vec<Made> = Vec::with_capacity(self.nodes.len());
        for (index, node) in self.nodes.iter().enumerate() {
            let children = node.children.iter().map(|&child| made[child].clone()).collect();
            let blame = |error| Failure::in_array(self.roots.partition_point(|&root| root < index))(error);
            made.push(node.ready.clone().map_or_else(|| make(index, node, children), Ok).map_err(blame)?);
        }
        let dictionaries = self.dictionaries.values().flatten();
        let dictionaries = dictionaries.map(|&(values, node)| (values.clone(), made[node].clone())).collect();
        let mut roots = self.roots.iter().peekable();
        let roots =
            made.into_iter().enumerate().filter_map(|(index, node)| roots.next_if_eq(&&index).map(|_| node));
        Ok((roots.collect(), dictionaries))
    }

    /// Adds rows of `array`, which are within its length.
    fn add(&mut self, array: &'a S, rows: &Ranges) -> Result<usize> {
        if let Some(ready) = rows.single().and_then(|rows| (self.terms.stays)(array, &rows)) {
            return Ok(self.push_ready(array, ready));
        }
        let validity =
            array.validity().map(|(bits, first)| self.bits(bits, &rows.shifted(first))).transpose()?;
        let contents = self.contents(array, &rows.shifted(array.offset()), validity.as_ref())?;
        let node = self.push(array.data_type(), rows.total(), validity, contents);
        self.nodes[node].null_count = array.null_count().filter(|_| rows.single() == Some(0..array.len()));
        Ok(node)
    }

    fn push(
        &mut self,
        data_type: &'a DataType,
        len: usize,
        validity: Option<Piece<S::Bytes>>,
        (buffers, children): Contents<S::Bytes>,
    ) -> usize {
        let validity = validity.map(|bits| {
            self.pieces.push(bits);
            self.pieces.len() - 1
        });
        let first = self.pieces.len();
        self.pieces.extend(buffers);
        let buffers = first..self.pieces.len();
        self.nodes.push(Node { data_type, len, null_count: None, validity, buffers, children, ready: None });
        self.nodes.len() - 1
    }

    fn push_ready(&mut self, array: &'a S, ready: Made) -> usize {
        let node = self.push(array.data_type(), 0, None, (smallvec![], vec![]));
        self.nodes[node].ready = Some(ready);
        node
    }

    /// `rows` include the array's offset. `validity` is theirs.
    fn contents(
        &mut self,
        array: &'a S,
        rows: &Ranges,
        validity: Option<&Piece<S::Bytes>>,
    ) -> Result<Contents<S::Bytes>> {
        use Piece::Rewritten;
        let (buffers, children, landing) = (array.buffers(), array.children(), self.terms.landing);
        let is_exact = matches!(self.terms.purpose, Purpose::Download | Purpose::ExactCopy);
        let elements = |index: usize, width| pick(&buffers[index], &rows.scaled(width), landing);
        let read = |index: usize, width| buffers[index].read_ranges(&rows.scaled(width), landing);
        let valid = || {
            let bits = validity.map(|bits| bits.read(landing)).transpose()?;
            Result::Ok(bits.map(|bits| BooleanBuffer::new(bits, 0, rows.total())))
        };
        Ok(match Layout::of(array.data_type())? {
            Layout::Null => (smallvec![], vec![]),
            Layout::Bits => (smallvec![self.bits(&buffers[0], rows)?], vec![]),
            Layout::Fixed(element) => (smallvec![elements(0, element.width)?], vec![]),
            Layout::Bytes(width) => {
                let (offsets, bytes) =
                    self.offsets(&buffers[0], rows, width, buffers[1].size(), "byte data buffer")?;
                (smallvec![offsets, pick(&buffers[1], &bytes, landing)?], vec![])
            }
            Layout::Views => {
                let sizes: Vec<_> = buffers[1..].iter().map(Bytes::size).collect();
                let (views, used) = rebase::views(read(0, 16)?, valid()?, &sizes, is_exact)?;
                let data = used.iter().map(|(index, bytes)| pick(&buffers[1 + index], bytes, landing));
                ([Ok(Rewritten(views))].into_iter().chain(data).collect::<Result<_>>()?, vec![])
            }
            Layout::List(width) => {
                let (offsets, items) =
                    self.offsets(&buffers[0], rows, width, children[0].len(), "row child")?;
                (smallvec![offsets], vec![self.add(&children[0], &items)?])
            }
            Layout::ListView(width) => {
                let lists = [read(0, width)?, read(1, width)?];
                let (lists, items) =
                    rebase::list_views(&lists, valid()?, width, children[0].len(), is_exact)?;
                (lists.map(Rewritten).into(), vec![self.add(&children[0], &items)?])
            }
            Layout::Grouped(each) => (smallvec![], self.add_each(children, |_| rows.scaled(each))?),
            Layout::SparseUnion => (smallvec![elements(0, 1)?], self.add_each(children, |_| rows.clone())?),
            Layout::DenseUnion => {
                let (ids, lens) = (read(0, 1)?, children.iter().map(S::len).collect::<Vec<_>>());
                let (offsets, used) =
                    rebase::dense_union(array.data_type(), &ids, &read(1, 4)?, &lens, is_exact)?;
                (
                    smallvec![Rewritten(ids), Rewritten(offsets)],
                    self.add_each(children, |child| used[child].clone())?,
                )
            }
            Layout::Dictionary(width) => {
                (smallvec![elements(0, width)?], vec![self.dictionary(&children[0])?])
            }
            Layout::RunEnds(width) => {
                let ends = &children[0];
                let all = Ranges::from(0..ends.len()).shifted(ends.offset()).scaled(width);
                let all = ends.buffers()[0].read_ranges(&all, landing)?;
                let (rebased, runs) =
                    rebase::run_ends(&all, width, rows, self.terms.purpose == Purpose::Upload)?;
                let ends =
                    self.push(ends.data_type(), runs.total(), None, (smallvec![Rewritten(rebased)], vec![]));
                (smallvec![], vec![ends, self.add(&children[1], &runs)?])
            }
        })
    }

    fn add_each(&mut self, children: &'a [S], rows: impl Fn(usize) -> Ranges) -> Result<Vec<usize>> {
        children.iter().enumerate().map(|(index, child)| self.add(child, &rows(index))).collect()
    }

    fn dictionary(&mut self, values: &'a S) -> Result<usize> {
        let key = values.fingerprint();
        let mut seen = self.dictionaries.get(&key).into_iter().flatten().rev().take(MOST_COMPARISONS);
        if let Some(&(_, node)) = seen.find(|(seen, _)| seen.is_same(values)) {
            return Ok(node);
        }
        let mut known = self.known.get(&key).into_iter().flatten().take(MOST_COMPARISONS);
        let node = match known.find(|(seen, _)| seen.is_same(values)) {
            Some((_, copy)) => self.push_ready(values, copy.clone()),
            None => self.add(values, &(0..values.len()).into())?,
        };
        self.dictionaries.entry(key).or_default().push((values, node));
        Ok(node)
    }

    /// The offsets of some rows, and what they use of `limit` items. `target` names those, after their count.
    fn offsets(
        &self,
        buffer: &S::Bytes,
        rows: &Ranges,
        width: usize,
        limit: usize,
        target: &str,
    ) -> Result<(Piece<S::Bytes>, Ranges)> {
        let Terms { purpose, landing, .. } = self.terms;
        // A copy of offsets that start at zero needs to read at most the first and the last of them.
        if let (Purpose::Copy | Purpose::ExactCopy, Some(rows)) = (purpose, rows.single())
            && !rows.is_empty()
        {
            let own = buffer.cut(rows.start * width..(rows.end + 1) * width)?;
            if purpose == Purpose::Copy
                && own.size() == buffer.size()
                && limit / rows.len() <= FEW_ITEMS_A_ROW
            {
                return Ok((Piece::Original(own), (0..limit).into()));
            }
            let ends =
                own.read_ranges(&[0..width, own.size() - width..own.size()].into_iter().collect(), landing)?;
            if let Ok((_, used)) = rebase::offsets(ends, &(0..1).into(), width, limit, target)
                && used.single().is_some_and(|used| used.start == 0 && !used.is_empty())
            {
                return Ok((Piece::Original(own), used));
            }
        }
        let windows = rows.iter().map(|rows| rows.start * width..(rows.end + 1) * width).collect();
        let (offsets, used) =
            rebase::offsets(buffer.read_ranges(&windows, landing)?, rows, width, limit, target)?;
        Ok((Piece::Rewritten(offsets), used))
    }

    fn bits(&self, buffer: &S::Bytes, bits: &Ranges) -> Result<Piece<S::Bytes>> {
        let bytes = |bits: &Range<usize>| bits.start / 8..bits.end.div_ceil(8);
        if let Some(bits) = bits.single()
            && bits.start % 8 == 0
            && (bits.end % 8 == 0 || self.terms.purpose != Purpose::ExactCopy)
        {
            return buffer.cut(bytes(&bits)).map(Piece::Original);
        }
        let read = buffer.read_ranges(&bits.iter().map(bytes).collect(), self.terms.landing)?;
        let (mut joined, mut first_byte) = (BooleanBufferBuilder::new(bits.total()), 0);
        for bits in bits.iter() {
            let first = 8 * first_byte + bits.start % 8;
            joined.append_packed_range(first..first + bits.len(), &read);
            first_byte += bytes(bits).len();
        }
        Ok(Piece::Rewritten(joined.finish().into_inner()))
    }
}

impl<B: Bytes> Piece<B> {
    fn read(&self, landing: Landing<'_>) -> Result<HostBuffer> {
        match self {
            Self::Original(bytes) => bytes.read_ranges(&(0..bytes.size()).into(), landing),
            Self::Rewritten(bytes) => Ok(bytes.clone()),
        }
    }
}

/// One range of a buffer stays where it lies. Several are joined on the host.
fn pick<B: Bytes>(buffer: &B, bytes: &Ranges, landing: Landing<'_>) -> Result<Piece<B>> {
    match bytes.single() {
        Some(bytes) => buffer.cut(bytes).map(Piece::Original),
        None => buffer.read_ranges(bytes, landing).map(Piece::Rewritten),
    }
}

//! Copying pieces of buffers to their places, many to a launch.

use std::ops::Range;

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::kernel::buffers::{uninit_bitmap, upload_params, uninit_values};
use crate::kernel::column::Bits;
use crate::kernel::{THREADS, BoundedVec, kernel_enum};
use crate::{In, kernel_params};

kernel_enum! {
    enum Operation { CopyBits, Add, AddToViews, AddToChild }
}

kernel_params! {
    /// A piece as the kernel takes it. It has a run of blocks of its own.
    struct Job<'a> {
        first_block: usize,
        operation: Operation,
        from: In<'a, u8>,
        /// A union's type ids.
        ids: In<'a, i8>,
        /// The address of the target, which many pieces share.
        to: usize,
        /// Where the piece lies in the target, in bits or in integers.
        first: usize,
        end: usize,
        /// Bits: the offset of the first. Integers: their width. A union's offsets: the type id of the rows to write.
        detail: usize,
        /// What to add. Bits: how many the target has.
        amount: usize,
    }
    const PIECE_TILE: usize = 2048;
}

kernel_params! {
    struct CopyPieces<'a> {
        jobs: BoundedVec<Job<'a>, MAX_JOBS>,
        /// Many jobs are stored on the device, and the table is then empty.
        stored: In<'a, u8>,
        count: usize,
    }
}

builtins! {
    in "pieces.cu";
    COPY_PIECES: CopyPieces = "copy_pieces";
}

/// As many as fit in 4 KiB of arguments.
const MAX_JOBS: usize = 56;
/// Beyond this many, uploading the jobs is quicker than a launch for each table of them.
const MAX_JOBS_AS_ARGUMENTS: usize = 16 * MAX_JOBS;

/// From this size on, a plain copy is worth a driver call of its own.
const LARGE_COPY: usize = 1 << 20;

/// What happens to a piece on its way.
pub(super) enum Transform {
    /// Its rows are bits, from this one on.
    Bits(usize),
    /// None: its rows are bytes.
    Copy,
    /// Its rows are integers of this width, which grow by an amount. They may wrap.
    Add(usize, usize),
    /// Its rows are views, and the numbers of their data buffers grow by this.
    AddToViews(usize),
    /// Its rows are a union's offsets. Only those with one type id are written, and they grow by an amount.
    AddToChild { ids: Buffer, id: i8, amount: usize },
}

struct Piece {
    /// A bitmap may have none.
    from: Option<Buffer>,
    transform: Transform,
    target: usize,
    rows: Range<usize>,
}

impl Piece {
    /// The target is at the address `to`, and has `total` rows.
    fn job(&self, first_block: usize, to: usize, total: usize) -> Job<'_> {
        let (Range { start: mut first, mut end }, from) = (self.rows.clone(), self.from.as_ref());
        let (operation, ids, detail, amount) = match &self.transform {
            Transform::Bits(offset) => (Operation::CopyBits, None, *offset, total),
            Transform::Copy => {
                let width = 1 << (from.map_or(0, Buffer::address) | first | end | 8).trailing_zeros();
                (first, end) = (first / width, end / width);
                (Operation::Add, None, width, 0)
            }
            Transform::Add(width, amount) => (Operation::Add, None, *width, *amount),
            Transform::AddToViews(amount) => (Operation::AddToViews, None, 0, *amount),
            Transform::AddToChild { ids, id, amount } => (Operation::AddToChild, Some(ids), *id as usize, *amount),
        };
        Job { first_block, operation, from: from.into(), ids: ids.into(), to, first, end, detail, amount }
    }
}

/// Buffers, and the pieces that will fill them.
#[derive(Default)]
pub(super) struct Pieces {
    /// Each with its number of rows.
    targets: Vec<(BufferMut, usize)>,
    pieces: Vec<Piece>,
}

impl Pieces {
    /// Adds a buffer of `rows` rows of this width, or of bits, and returns its position.
    pub(super) fn target(
        &mut self,
        rows: usize,
        width: Option<usize>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<usize> {
        // SAFETY: nothing reads it before `run`, whose caller promises that the pieces cover it.
        let buffer =
            unsafe { width.map_or_else(|| uninit_bitmap(rows, ctx, out), |width| uninit_values(rows, width, ctx, out)) }?;
        self.targets.push((buffer, rows));
        Ok(self.targets.len() - 1)
    }

    /// Fills `rows` of a target from the start of `from`.
    pub(super) fn add(&mut self, from: Buffer, transform: Transform, target: usize, rows: Range<usize>) {
        self.pieces.push(Piece { from: Some(from), transform, target, rows });
    }

    pub(super) fn add_bits(&mut self, from: Bits, target: usize, rows: Range<usize>) {
        self.pieces.push(Piece { from: from.data, transform: Transform::Bits(from.offset), target, rows });
    }

    /// Returns the targets.
    ///
    /// # Safety
    ///
    /// Each source has its piece's rows, aligned for their width. The pieces cover each target exactly.
    pub(super) unsafe fn run(mut self, ctx: &ExecContext) -> Result<Vec<Buffer>> {
        let mut small = Vec::with_capacity(self.pieces.len());
        for piece in self.pieces.iter().filter(|piece| !piece.rows.is_empty()) {
            match (&piece.transform, &piece.from) {
                (Transform::Copy, Some(from)) if piece.rows.len() >= LARGE_COPY => {
                    let target = &mut self.targets[piece.target].0;
                    target.copy_from(piece.rows.start, &from.slice(0, piece.rows.len())?, ctx)?;
                }
                _ => small.push(piece),
            }
        }
        let targets =
            self.targets.iter_mut().map(|(buffer, rows)| Ok((buffer.ptr_mut(ctx.stream())?, *rows)));
        let targets = targets.collect::<Result<Vec<_>>>()?;
        let is_stored = small.len() > MAX_JOBS_AS_ARGUMENTS;
        for group in small.chunks(if is_stored { small.len() } else { MAX_JOBS }) {
            let mut blocks = 0;
            let jobs = group.iter().map(|piece| {
                let (to, total) = &targets[piece.target];
                let job = piece.job(blocks, to.address(), *total);
                let work = if job.operation == Operation::CopyBits {
                    job.end.div_ceil(32) - job.first / 32
                } else {
                    job.end - job.first
                };
                blocks += work.div_ceil(PIECE_TILE);
                job
            });
            let (jobs, stored) = if is_stored {
                (BoundedVec(vec![]), Some(upload_params(jobs, ctx)?))
            } else {
                (jobs.collect(), None)
            };
            let params = CopyPieces { jobs, stored: stored.as_ref().into(), count: group.len() };
            // SAFETY: the targets' pointers are held, and the caller vouches for the ranges. Pieces share only the
            // words at the edges of bitmaps, which they write atomically.
            unsafe { COPY_PIECES.launch(ctx, &params).run_blocks(blocks, THREADS) }?;
        }
        drop(targets);
        Ok(self.targets.into_iter().map(|(buffer, _)| buffer.freeze()).collect())
    }
}

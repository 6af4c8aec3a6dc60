//! Copying pieces of buffers into larger buffers. One launch handles many pieces.

use std::ops::Range;

use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::kernel::buffers::{uninit_bitmap, uninit_values, upload_params};
use crate::kernel::column::Bits;
use crate::kernel::{BoundedVec, THREADS, kernel_enum};
use crate::{In, kernel_params};

kernel_enum! {
    enum Operation { CopyBits, Add, AddToViews, AddToChild }
}

kernel_params! {
    /// The kernel argument for one piece. The piece is copied by consecutive blocks, starting at `first_block`.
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
        /// For bits, the offset of the first bit. For integers, their width. For a union's offsets, the type id of
        /// the rows to write.
        detail: usize,
        /// The amount to add to each integer. For bits, the number of bits in the whole target.
        amount: usize,
    }
    const PIECE_TILE: usize = 2048;
}

kernel_params! {
    struct CopyPieces<'a> {
        jobs: BoundedVec<Job<'a>, MAX_JOBS>,
        /// If there are many jobs, they are in this buffer on the device, and `jobs` is empty.
        stored: In<'a, u8>,
        count: usize,
    }
}

builtins! {
    in "pieces.cu";
    COPY_PIECES: CopyPieces = "copy_pieces";
}

/// The number of jobs that fit in 4 KiB of arguments.
const MAX_JOBS: usize = 56;
/// Above this many jobs, uploading them is quicker than a launch for every `MAX_JOBS`.
const MAX_JOBS_AS_ARGUMENTS: usize = 16 * MAX_JOBS;

/// From this size on, a plain copy is worth a driver call of its own.
const LARGE_COPY: usize = 1 << 20;

/// How a piece is changed as it is copied, and what its rows are.
pub(super) enum Transform {
    /// The rows are bits, starting at this offset.
    Bits(usize),
    /// The rows are bytes, and are copied unchanged.
    Copy,
    /// The rows are integers of the first value's width, and the second value is added to each. They may wrap.
    Add(usize, usize),
    /// The rows are views, and this is added to the index of each view's data buffer.
    AddToViews(usize),
    /// The rows are a dense union's offsets. Only the rows with the type id `id` are written, with `amount` added.
    AddToChild { ids: Buffer, id: i8, amount: usize },
}

struct Piece {
    /// `None` for a bitmap in which every bit is set.
    from: Option<Buffer>,
    transform: Transform,
    target: usize,
    rows: Range<usize>,
}

impl Piece {
    /// The job that copies this piece. Its target is at the address `to`, and has `total` rows.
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
            Transform::AddToChild { ids, id, amount } => {
                (Operation::AddToChild, Some(ids), *id as usize, *amount)
            }
        };
        Job { first_block, operation, from: from.into(), ids: ids.into(), to, first, end, detail, amount }
    }
}

/// Buffers, and the pieces that will fill them.
#[derive(Default)]
pub(super) struct Pieces {
    /// Each buffer, with its number of rows.
    targets: Vec<(BufferMut, usize)>,
    pieces: Vec<Piece>,
}

impl Pieces {
    /// Allocates a buffer of `rows` rows of this width, or of bits if there is no width. Returns its position among
    /// the targets.
    pub(super) fn target(
        &mut self,
        rows: usize,
        width: Option<usize>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<usize> {
        // SAFETY: nothing reads it before `run`, whose caller promises that the pieces cover it.
        let buffer = unsafe {
            width.map_or_else(|| uninit_bitmap(rows, ctx, out), |width| uninit_values(rows, width, ctx, out))
        }?;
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

    /// Copies every piece, and returns the targets.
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

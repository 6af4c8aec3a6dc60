//! One buffer of the result, while its pieces are gathered and sent.

use cuarrow_memory::__private::{Part, upload_into};
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};
use smallvec::SmallVec;

use super::piece::Piece;
use crate::structure::invalid;

#[derive(Debug, Default)]
pub(super) struct Target {
    /// Those that have not been sent.
    pub(super) pieces: SmallVec<[Piece; 1]>,
    /// The size of the whole buffer, if it is known before all of its pieces are.
    pub(super) final_size: Option<usize>,
    /// The final buffer, if its size is known. Otherwise, a temporary one for each time that pieces were sent.
    sent: Vec<BufferMut>,
    bytes_sent: usize,
}

impl Target {
    pub(super) fn has_started(&self) -> bool {
        !self.sent.is_empty()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.pieces.iter().map(Piece::as_part)
    }

    /// Sends the pieces that the targets have so far, and lets go of them.
    #[allow(unsafe_code)]
    pub(super) fn send(mut targets: Vec<&mut Self>, ctx: &ExecContext, out: &Resource) -> Result<()> {
        targets.retain(|target| !target.pieces.is_empty());
        let pieces: Vec<_> = targets.iter_mut().map(|target| std::mem::take(&mut target.pieces)).collect();
        let parts: Vec<Vec<_>> = pieces.iter().map(|own| own.iter().map(Piece::as_part).collect()).collect();
        let mut copies = Vec::new();
        for (target, parts) in targets.into_iter().zip(&parts) {
            let size: usize = parts.iter().map(|part| part.size()).sum();
            // SAFETY: the parts fill a temporary buffer, and `finish` gives up the final one only when it is full.
            match target.final_size {
                None => target.sent.push(unsafe { BufferMut::uninit(size, ctx, ctx.temp()) }?),
                Some(all) if target.sent.is_empty() => {
                    target.sent.push(unsafe { BufferMut::uninit(all, ctx, out) }?)
                }
                Some(_) => {}
            }
            let offset = target.final_size.map_or(0, |_| target.bytes_sent);
            target.bytes_sent += size;
            copies.extend(target.sent.last_mut().map(|buffer| (buffer, offset, &parts[..])));
        }
        upload_into(copies, ctx)
    }

    /// The buffer, on `out`, after all of its pieces have been sent without an error.
    #[allow(unsafe_code)]
    pub(super) fn finish(mut self, ctx: &ExecContext, out: &Resource) -> Result<Buffer> {
        match self.final_size {
            Some(size) if size == self.bytes_sent => return Ok(self.sent.swap_remove(0).freeze()),
            Some(_) => return Err(invalid("it has fewer rows than were expected")),
            None => {}
        }
        // SAFETY: the temporary buffers add up to this size.
        let (mut whole, mut offset) = (unsafe { BufferMut::uninit(self.bytes_sent, ctx, out) }?, 0);
        for part in self.sent.into_iter().map(BufferMut::freeze) {
            whole.copy_from(offset, &part, ctx)?;
            offset += part.len();
        }
        Ok(whole.freeze())
    }
}

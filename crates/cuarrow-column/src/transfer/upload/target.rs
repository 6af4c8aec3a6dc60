//! The buffers of an upload's result, while their pieces are collected and sent.

use std::mem;

use cuarrow_memory::transfer::{Part, upload_into};
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};
use smallvec::SmallVec;

use super::piece::Piece;
use crate::error::invalid_data;

type Pieces = SmallVec<[Piece; 1]>;

/// The plan of one buffer of the result.
#[derive(Debug, Default)]
pub(super) struct TargetBuffer {
    /// The pieces that have not been sent.
    pub(super) pieces: Pieces,
    /// The size of the whole buffer, if it is known before all of its pieces are.
    pub(super) final_size: Option<usize>,
    /// The buffer's position in [`PartialUploads`], once some of its pieces have been taken for sending.
    slot: Option<usize>,
}

impl TargetBuffer {
    pub(super) fn has_started(&self) -> bool {
        self.slot.is_some()
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        self.pieces.iter().map(Piece::as_part)
    }
}

/// The buffers that are uploaded a few pieces at a time. They are kept apart from their [`TargetBuffer`]s, so that
/// another thread can go on planning those.
#[derive(Debug, Default)]
pub(super) struct PartialUploads(Vec<PartialUpload>);

#[derive(Debug, Default)]
struct PartialUpload {
    final_size: Option<usize>,
    /// The final buffer, if its size is known. Otherwise, a temporary buffer for each time that pieces were sent.
    buffers: Vec<BufferMut>,
    bytes_sent: usize,
    /// The pieces to send next.
    pieces: Pieces,
}

impl PartialUploads {
    /// Takes the pieces that the targets have so far.
    pub(super) fn take_from(&mut self, targets: Vec<&mut TargetBuffer>) {
        for target in targets.into_iter().filter(|target| !target.pieces.is_empty()) {
            let slot = *target.slot.get_or_insert(self.0.len());
            if slot == self.0.len() {
                self.0.push(PartialUpload { final_size: target.final_size, ..PartialUpload::default() });
            }
            self.0[slot].pieces.append(&mut target.pieces);
        }
    }

    /// Sends the pieces that have been taken, and drops them. After an error, no method may be called again.
    #[allow(unsafe_code)]
    pub(super) fn send(&mut self, ctx: &ExecContext, out: &Resource) -> Result<()> {
        let pieces: Vec<_> = self.0.iter_mut().map(|slot| mem::take(&mut slot.pieces)).collect();
        let parts: Vec<Vec<_>> =
            pieces.iter().map(|pieces| pieces.iter().map(Piece::as_part).collect()).collect();
        let mut copies = Vec::new();
        for (slot, parts) in self.0.iter_mut().zip(&parts).filter(|(_, parts)| !parts.is_empty()) {
            let size: usize = parts.iter().map(|part| part.size()).sum();
            if slot.final_size.is_none() || slot.buffers.is_empty() {
                let (size, resource) = slot.final_size.map_or((size, ctx.temp()), |all| (all, out));
                // SAFETY: the parts fill a temporary buffer, and `finish` returns the final buffer only if it is full.
                slot.buffers.push(unsafe { BufferMut::uninit(size, ctx, resource) }?);
            }
            let offset = slot.final_size.map_or(0, |_| slot.bytes_sent);
            slot.bytes_sent += size;
            copies.extend(slot.buffers.last_mut().map(|buffer| (buffer, offset, &parts[..])));
        }
        upload_into(copies, ctx)
    }

    /// A target's complete buffer, on `out`. All its pieces must have been sent. Gives `None` if its upload never
    /// started.
    #[allow(unsafe_code)]
    pub(super) fn finish(
        &mut self,
        target: &TargetBuffer,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Option<Buffer>> {
        let Some(PartialUpload { final_size, mut buffers, bytes_sent, .. }) =
            target.slot.map(|slot| mem::take(&mut self.0[slot]))
        else {
            return Ok(None);
        };
        match final_size {
            Some(size) if size == bytes_sent => return Ok(buffers.pop().map(BufferMut::freeze)),
            Some(_) => return Err(invalid_data("it has fewer rows than were expected")),
            None => {}
        }
        // SAFETY: the loop below writes every byte, since the temporary buffers add up to this size.
        let (mut whole, mut offset) = (unsafe { BufferMut::uninit(bytes_sent, ctx, out) }?, 0);
        for part in buffers.into_iter().map(BufferMut::freeze) {
            whole.copy_from(offset, &part, ctx)?;
            offset += part.len();
        }
        Ok(Some(whole.freeze()))
    }
}

//! Copies the buffers that a receiver cannot map, or is not allowed to map.

use cuarrow_column::parts::{Keep, Relocation, in_column};
use cuarrow_column::{DeviceArray, DeviceRecordBatch, HoldsBuffers};
use cuarrow_memory::share::Lease;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

use crate::private_memory::PrivateMemory;
use crate::protocol::Outgoing;

/// Which buffers a sender copies before it sends them.
pub(crate) enum Copying {
    /// None. Sending a buffer that cannot be mapped is an error.
    Forbidden,
    /// The buffers that cannot be mapped. They are copied to this resource.
    Unshareable(ExecContext, Resource),
    /// Every buffer, because the receiver belongs to another user. A dictionary that consecutive batches share is
    /// copied once.
    Everything { copies: Box<Relocation>, _memory: PrivateMemory },
}

impl Copying {
    pub(crate) fn everything(ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let memory = PrivateMemory::in_place_of(out)?;
        Ok(Self::Everything {
            copies: Relocation::new(Keep::Nothing, ctx, &memory.resource()).into(),
            _memory: memory,
        })
    }

    /// Describes the batch where it is. Returns `None` if some of it must be copied.
    pub(crate) fn describe_without_copy(&self, batch: &DeviceRecordBatch) -> Option<Outgoing> {
        match self {
            Self::Everything { .. } => None,
            Self::Unshareable(..) => describe_in_place(batch),
            Self::Forbidden => Outgoing::of(batch),
        }
    }

    /// Copies the batch to memory that the receiver may map. Also returns the number of bytes copied.
    pub(crate) fn copy(&mut self, batch: &DeviceRecordBatch) -> Result<(DeviceRecordBatch, usize)> {
        let copies = match self {
            Self::Everything { copies, .. } => &mut **copies,
            Self::Unshareable(ctx, out) => &mut Relocation::new(Keep::Shareable, ctx, out),
            Self::Forbidden => {
                let is_shareable =
                    |column: &usize| batch.project(&[*column]).is_ok_and(|one| Outgoing::of(&one).is_some());
                let column = (0..batch.num_columns()).find(|column| !is_shareable(column)).unwrap_or(0);
                let error =
                    Error::new(ErrorKind::InvalidArgument, "it is not on a Pool, and copies are forbidden");
                return Err(in_column(batch.schema_ref().field(column), error));
            }
        };
        let before = copies.bytes_copied();
        let copy = copies.batch(batch);
        copies.release_last_batch();
        Ok((copy?, copies.bytes_copied() - before))
    }

    /// Describes the result of [`Self::copy`]. Fails if the copy is not in shareable memory either.
    pub(crate) fn describe(&self, copy: &DeviceRecordBatch) -> Result<Outgoing> {
        Outgoing::of(copy).ok_or_else(|| {
            let out =
                if let Self::Unshareable(_, out) = self { format!("{out:?}") } else { "its copy".into() };
            Error::new(
                ErrorKind::Unsupported,
                format!("neither the batch nor {out} has shareable memory: reply with a Pool"),
            )
        })
    }
}

/// Describes a batch without copying it. Returns `None` if a buffer cannot be mapped, or if a column is a slice of
/// views that uses little of its buffers, and so should be copied.
pub(crate) fn describe_in_place(batch: &DeviceRecordBatch) -> Option<Outgoing> {
    (!batch.columns().iter().any(DeviceArray::is_sparse_slice)).then(|| Outgoing::of(batch))?
}

/// Whether [`describe_in_place`] would succeed. This starts no leases, so it costs less.
pub(crate) fn can_send_in_place(batch: &DeviceRecordBatch) -> bool {
    let mut is_shareable = !batch.columns().iter().any(DeviceArray::is_sparse_slice);
    batch.for_each_buffer(&mut |buffer| is_shareable &= buffer.is_empty() || Lease::locate(buffer).is_some());
    is_shareable
}

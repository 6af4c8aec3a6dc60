//! [`Selection`]: the rows that a gather copies, given by a mask, by indices or by partition.

mod indices;
mod mask;

use cuarrow_memory::{Buffer, ExecContext, Result};

pub(crate) use self::indices::{Indices, row_array};
pub(in crate::cuda) use self::mask::kernels;
pub(crate) use self::mask::{KeptRows, Mask};
use super::gather::row_numbers;
use super::radix::DigitCounts;

pub(crate) enum Selection {
    Mask(Mask),
    Indices(Indices),
    Partitions(Partitions),
}

/// Every row, in order of its partition. There are at most 256 partitions.
pub(crate) struct Partitions {
    /// The partition of each row, as one byte.
    pub(crate) partition_ids: Buffer,
    /// The number of rows of each partition in each tile, already scanned.
    pub(crate) counts: DigitCounts,
}

impl Selection {
    pub(crate) fn all(rows: usize) -> Self {
        Self::Indices(Indices::plain(None, 8, rows))
    }

    /// How many rows the output has.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Mask(mask) => mask.count,
            Self::Indices(indices) => indices.len,
            Self::Partitions(partitions) => partitions.partition_ids.len(),
        }
    }

    pub(crate) fn may_give_nulls(&self) -> bool {
        matches!(self, Self::Indices(indices) if indices.may_give_nulls)
    }

    /// The same rows as indices, which may take temporary memory.
    pub(crate) fn to_indices(&self, ctx: &ExecContext) -> Result<Indices> {
        if let Self::Indices(indices) = self {
            return Ok(indices.clone());
        }
        let width = self.index_width();
        Ok(Indices::plain(Some(row_numbers(self, width, ctx, ctx.temp())?), width, self.len()))
    }

    /// The width in bytes of an integer that can hold the number of any selected row.
    pub(crate) fn index_width(&self) -> usize {
        match self {
            Self::Mask(mask) if u32::try_from(mask.rows()).is_ok() => 4,
            Self::Partitions(_) => 4,
            _ => 8,
        }
    }
}

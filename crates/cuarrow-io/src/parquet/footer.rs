//! What has to be done to a footer's bytes. The `parquet` crate overflows the stack on a deep schema, and has no place for
//! metadata that is not UTF-8.

use std::ops::Range;

use cuarrow_column::__private::{Pair, check_depth};
use cuarrow_memory::Result;

use super::thrift::{Kind, Thrift, push_unsigned};
use crate::{invalid_data, unsupported};

/// A file ends with the length of its footer, and the magic.
pub(super) const TAIL: usize = 8;

/// What a walk through a `FileMetaData` finds. The numbers below are the ids of fields in `parquet.thrift`.
#[derive(Default)]
pub(super) struct Footer {
    /// The deepest nesting of the schema's groups.
    depth: usize,
    /// For the key and the value of each pair: where its length starts, and where its bytes are.
    pairs: Vec<[(usize, Range<usize>); 2]>,
    is_encrypted: bool,
}

impl Footer {
    pub(super) fn of(bytes: &[u8]) -> Result<Self> {
        // For each group that is open, how many of its children have yet to come.
        let (mut footer, mut open) = (Self::default(), Vec::<i64>::new());
        let walked = Thrift::new(bytes).fields(|thrift, id, kind| match (id, kind) {
            (2, Kind::LIST) => thrift.items(|thrift, _| {
                let mut children = 0;
                thrift.fields(|thrift, id, kind| match id {
                    5 => thrift.integer().map(|count| children = count),
                    _ => thrift.skip(kind),
                })?;
                open.last_mut().into_iter().for_each(|left| *left -= 1);
                open.push(children);
                footer.depth = footer.depth.max(open.len());
                while open.pop_if(|left| *left <= 0).is_some() {}
                Some(())
            }),
            (5, Kind::LIST) => thrift.items(|thrift, _| {
                let mut pair = [None, None];
                thrift.fields(|thrift, id, kind| match (id, kind) {
                    (1 | 2, Kind::BINARY) => {
                        pair[id as usize - 1] = Some((thrift.position, thrift.binary()?));
                        Some(())
                    }
                    _ => thrift.skip(kind),
                })?;
                if let [Some(key), Some(value)] = pair
                    && key.0 < value.0
                {
                    footer.pairs.push([key, value]);
                }
                Some(())
            }),
            // The `parquet` crate would read these as lists, whatever type they claim.
            (2 | 5, _) => None,
            _ => {
                footer.is_encrypted |= id == 8;
                thrift.skip(kind)
            }
        });
        walked.map(|()| footer).ok_or_else(|| invalid_data("its footer is damaged"))
    }

    pub(super) fn check_readable(&self) -> Result<()> {
        if self.is_encrypted {
            return Err(unsupported("it is encrypted"));
        }
        // A list takes two levels here, and one in Arrow. Each column's own depth is checked later.
        check_depth(self.depth / 2)
    }

    /// The footer's `bytes`, with each pair of metadata replaced by what `change` gives for it, if anything.
    pub(super) fn with_pairs(&self, bytes: &[u8], change: fn(&[u8], &[u8]) -> Option<Pair>) -> Vec<u8> {
        let (mut changed, mut copied) = (Vec::with_capacity(bytes.len()), 0);
        for [key, value] in &self.pairs {
            let Some(new) = change(&bytes[key.1.clone()], &bytes[value.1.clone()]) else { continue };
            for ((start, old), new) in [(key, new.0), (value, new.1)] {
                changed.extend(&bytes[copied..*start]);
                push_unsigned(&mut changed, new.len());
                changed.extend(new);
                copied = old.end;
            }
        }
        changed.extend(&bytes[copied..]);
        changed
    }
}

//! Checking and rewriting the bytes of a footer. The `parquet` crate overflows the stack on a deep schema, and has no
//! place for metadata that is not UTF-8.

use std::ops::Range;

use cuarrow_column::metadata::Pair;
use cuarrow_column::parts::check_depth;
use cuarrow_memory::Result;

use super::thrift::{Thrift, ThriftType, push_unsigned};
use crate::error::{invalid_data, unsupported};

/// The bytes that end a file: the footer's length, and the magic.
pub(super) const TAIL_BYTES: usize = 8;

/// What a walk through a `FileMetaData` finds. The numbers below are the ids of fields in `parquet.thrift`.
#[derive(Default)]
pub(super) struct Footer {
    /// The bytes of the list of the schema's elements.
    schema: Range<usize>,
    /// The deepest nesting of the schema's groups.
    depth: usize,
    /// For the key and the value of each pair of metadata: where its length starts, and where its bytes are.
    pairs: Vec<[(usize, Range<usize>); 2]>,
    /// Fields that Dremio wrote with an id that Parquet later gave to an integer. The `parquet` crate would misread them.
    dremio_fields: Vec<Range<usize>>,
    is_encrypted: bool,
}

impl Footer {
    pub(super) fn of(bytes: &[u8]) -> Result<Self> {
        let mut footer = Self::default();
        let walked = Thrift::new(bytes).fields(|thrift, id, kind| match (id, kind) {
            (2, ThriftType::LIST) => footer.visit_schema(thrift),
            (5, ThriftType::LIST) => thrift.items(|thrift, _| {
                let mut pair = [None, None];
                thrift.fields(|thrift, id, kind| match (id, kind) {
                    (1 | 2, ThriftType::BINARY) => {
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
            (4, ThriftType::LIST) => thrift.items(|thrift, _| footer.visit_row_group(thrift)),
            _ => {
                footer.is_encrypted |= id == 8;
                thrift.skip(kind)
            }
        });
        walked.map(|()| footer).ok_or_else(|| invalid_data("its footer is damaged"))
    }

    fn visit_schema(&mut self, thrift: &mut Thrift<'_>) -> Option<()> {
        // For each group that is open, how many of its children have yet to come.
        let (start, mut open) = (thrift.position, Vec::<i32>::new());
        thrift.items(|thrift, _| {
            let mut children = 0;
            thrift.fields(|thrift, id, kind| match (id, kind) {
                (5, ThriftType::I32) => thrift.integer().map(|count| children = count as i32),
                _ => skip_in_element(thrift, &[id], kind),
            })?;
            open.last_mut().into_iter().for_each(|left| *left -= 1);
            open.push(children);
            self.depth = self.depth.max(open.len());
            while open.pop_if(|left| *left <= 0).is_some() {}
            Some(())
        })?;
        self.schema = start..thrift.position;
        Some(())
    }

    /// A footer with nothing but the schema that this walk measured, so that the `parquet` crate decodes no other
    /// schema.
    pub(super) fn only_schema(&self, bytes: &[u8]) -> Vec<u8> {
        [&[2 << 4 | ThriftType::LIST.0], &bytes[self.schema.clone()], &[0]].concat()
    }

    fn visit_row_group(&mut self, thrift: &mut Thrift<'_>) -> Option<()> {
        let mut visit_metadata = |thrift: &mut Thrift<'_>, id, kind| {
            let header = thrift.position - 1;
            thrift.skip(kind)?;
            self.dremio_fields
                .extend((id == 15 && kind == ThriftType::LIST).then_some(header..thrift.position));
            Some(())
        };
        thrift.fields(|thrift, id, kind| match (id, kind) {
            (1, ThriftType::LIST) => thrift.items(|thrift, _| {
                thrift.fields(|thrift, id, kind| match (id, kind) {
                    (3, ThriftType::STRUCT) => thrift.fields(&mut visit_metadata),
                    _ => thrift.skip(kind),
                })
            }),
            _ => thrift.skip(kind),
        })
    }

    pub(super) fn check_readable(&self) -> Result<()> {
        if self.is_encrypted {
            return Err(unsupported("it is encrypted"));
        }
        // A list takes two levels in Parquet, and one in Arrow. Each column's exact depth is checked later.
        check_depth(self.depth / 2)
    }

    /// The footer's `bytes`, with Dremio's fields neutralised. Each pair of metadata for which `change` gives another
    /// pair is replaced.
    pub(super) fn rewritten(&self, bytes: &[u8], change: fn(&[u8], &[u8]) -> Option<Pair>) -> Vec<u8> {
        // Each of Dremio's fields keeps its id, and becomes the integer zero.
        let zero =
            |field: &Range<usize>| (field.clone(), vec![bytes[field.start] & 0xf0 | ThriftType::I32.0, 0]);
        let mut edits: Vec<_> = self.dremio_fields.iter().map(zero).collect();
        for [key, value] in &self.pairs {
            let Some(new) = change(&bytes[key.1.clone()], &bytes[value.1.clone()]) else { continue };
            for ((start, old), new) in [(key, new.0), (value, new.1)] {
                let mut string = Vec::new();
                push_unsigned(&mut string, new.len());
                edits.push((*start..old.end, [string, new].concat()));
            }
        }
        edits.sort_by_key(|(old, _)| old.start);
        let (mut changed, mut copied) = (Vec::with_capacity(bytes.len()), 0);
        for (old, new) in edits {
            changed.extend(bytes[copied..old.start].iter().chain(&new));
            copied = old.end;
        }
        changed.extend(&bytes[copied..]);
        changed
    }
}

/// Skips a field of a `SchemaElement`. `ids` are the path to the field. The field must have the type that Parquet
/// specifies: the `parquet` crate goes by the id alone, and would otherwise find a different schema in the bytes than
/// this walk does.
fn skip_in_element(thrift: &mut Thrift<'_>, ids: &[i64], kind: ThriftType) -> Option<()> {
    let expected = match ids {
        [4] | [10, 17 | 18, 1] => ThriftType::BINARY,
        [1..=9] | [10, 5, 1 | 2] | [10, 18, 2] => ThriftType::I32,
        [10, 7 | 8, 1] | [10, 10, 2] => ThriftType::FLAG,
        [10, 10 | 16, 1] => ThriftType::BYTE,
        [10] | [10, _] | [10, 7 | 8, 2] | [10, 7 | 8, 2, _] => ThriftType::STRUCT,
        _ => return thrift.skip(kind),
    };
    match kind {
        _ if kind != expected => None,
        ThriftType::STRUCT => {
            thrift.fields(|thrift, id, kind| skip_in_element(thrift, &[ids, &[id]].concat(), kind))
        }
        _ => thrift.skip(kind),
    }
}

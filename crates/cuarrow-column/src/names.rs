//! Finding a schema's columns by name.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};

use arrow_schema::{Fields, Schema};
use cuarrow_memory::Result;

use crate::error::invalid_argument;

/// An index of a schema's columns by name, for looking up many names.
#[derive(Debug)]
pub struct ColumnNames(HashMap<String, NameMatches>);

/// The position of the first column with some name, and how many columns have that name.
#[derive(Clone, Copy, Debug, Default)]
struct NameMatches {
    position: usize,
    count: usize,
}

impl NameMatches {
    fn only(self, name: &str) -> Result<usize> {
        match self.count {
            1 => Ok(self.position),
            0 => Err(invalid_argument(format!("there is no column {name:?}"))),
            several => {
                Err(invalid_argument(format!("the name {name:?} is ambiguous: {several} columns have it")))
            }
        }
    }
}

impl ColumnNames {
    /// Indexes a schema.
    pub fn of(schema: &Schema) -> Self {
        let mut names = HashMap::with_capacity(schema.fields().len());
        for (position, field) in schema.fields().iter().enumerate() {
            names.entry(field.name().clone()).or_insert(NameMatches { position, count: 0 }).count += 1;
        }
        Self(names)
    }

    /// The position of the column with this name. Fails if there is no such column, or more than one.
    pub fn position(&self, name: &str) -> Result<usize> {
        self.0.get(name).copied().unwrap_or_default().only(name)
    }

    /// The [`position`](Self::position) of each name. Also fails if a name is asked for twice.
    pub fn positions<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<Vec<usize>> {
        let mut taken = HashSet::new();
        let find = |name: &String| match self.position(name)? {
            position if taken.insert(position) => Ok(position),
            _ => Err(invalid_argument(format!("the column {name:?} is asked for twice"))),
        };
        names.into_iter().map(find).collect()
    }
}

/// A schema with up to this many columns is always searched column by column.
const MAX_UNINDEXED_COLUMNS: usize = 32;
/// A wider schema gets an index once it has been searched this many times.
const SCANS_BEFORE_INDEXING: usize = 32;
/// How many wide schemas each thread remembers.
const RECENT_SCHEMAS: usize = 4;

/// A wide schema whose columns this thread has looked up.
struct RecentSchema {
    fields: Fields,
    lookups: usize,
    names: Option<ColumnNames>,
}

thread_local!(static RECENT: RefCell<VecDeque<RecentSchema>> = const { RefCell::new(VecDeque::new()) });

/// The position of the one column with this name. A wide schema that is searched often gets an index.
pub(crate) fn position_of(name: &str, schema: &Schema) -> Result<usize> {
    let fields = schema.fields();
    let by_index = |recent: &RefCell<VecDeque<RecentSchema>>| {
        let mut recent = recent.borrow_mut();
        let known = recent.iter().position(|known| known.fields.as_ptr() == fields.as_ptr());
        let entry = known.and_then(|known| recent.remove(known));
        recent.truncate(RECENT_SCHEMAS - 1);
        recent.push_front(entry.unwrap_or_else(|| RecentSchema {
            fields: fields.clone(),
            lookups: 0,
            names: None,
        }));
        let RecentSchema { lookups, names, .. } = &mut recent[0];
        *lookups += 1;
        (*lookups > SCANS_BEFORE_INDEXING)
            .then(|| names.get_or_insert_with(|| ColumnNames::of(schema)).position(name))
    };
    let indexed = (fields.len() > MAX_UNINDEXED_COLUMNS).then(|| RECENT.try_with(by_index).ok()?).flatten();
    indexed.unwrap_or_else(|| {
        let mut matches = fields.iter().enumerate().filter(|(_, field)| field.name() == name);
        let found = matches.next().map(|(position, _)| NameMatches { position, count: 1 + matches.count() });
        found.unwrap_or_default().only(name)
    })
}

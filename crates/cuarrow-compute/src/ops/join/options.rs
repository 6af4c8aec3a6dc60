//! The types of join, and their options.

/// Which rows a join gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JoinType {
    /// Each pair of a left row and a right row whose keys are equal.
    #[default]
    Inner,
    /// The inner join's pairs, and each left row that has no match, with nulls in the right side's columns.
    Left,
    /// The inner join's pairs, and each right row that has no match, with nulls in the left side's columns.
    Right,
    /// The inner join's pairs, and the rows of both sides that have no match.
    Full,
    /// The left rows that have a match, once each and in their order, with only the left side's columns.
    Semi,
    /// The left rows that have no match, in their order, with only the left side's columns.
    Anti,
}

/// How to join. A [`JoinType`] converts to this, with the other options at their defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct JoinOptions {
    pub(super) how: JoinType,
    pub(super) left_on: Option<Vec<String>>,
    pub(super) suffix: String,
}

impl JoinOptions {
    /// A join of this type, whose keys have the same names on both sides.
    pub fn new(how: JoinType) -> Self {
        Self { how, left_on: None, suffix: "_right".into() }
    }

    /// Names the keys of the left side, for when they have other names than the keys of the right side.
    pub fn left_on(self, names: &[&str]) -> Self {
        Self { left_on: Some(names.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// Sets the text that is appended to the name of a right column if a left column has the same name. The default
    /// is `_right`.
    pub fn suffix(self, suffix: impl Into<String>) -> Self {
        Self { suffix: suffix.into(), ..self }
    }
}

impl From<JoinType> for JoinOptions {
    fn from(how: JoinType) -> Self {
        Self::new(how)
    }
}

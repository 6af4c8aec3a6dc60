//! The types of join, and their options.

/// Which rows a join gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum JoinType {
    /// Each pair of a left row and a right row whose keys are equal.
    #[default]
    Inner,
    /// Those pairs, and each left row that is in none, with nulls for the right's columns.
    Left,
    /// Those pairs, and each right row that is in none, with nulls for the left's columns.
    Right,
    /// Those pairs, and the rows of both sides that are in none.
    Full,
    /// The left rows that have a match, once each and in their order, with only the left's columns.
    Semi,
    /// The left rows that have no match, in their order, with only the left's columns.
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

    /// Names the left's keys, if they are not named as the right's are.
    pub fn left_on(self, names: &[&str]) -> Self {
        Self { left_on: Some(names.iter().map(|&name| name.into()).collect()), ..self }
    }

    /// What is added to the name of a right column if a left column has it too. The default is `_right`.
    pub fn suffix(self, suffix: impl Into<String>) -> Self {
        Self { suffix: suffix.into(), ..self }
    }
}

impl From<JoinType> for JoinOptions {
    fn from(how: JoinType) -> Self {
        Self::new(how)
    }
}

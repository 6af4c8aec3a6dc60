//! Planning, which both devices share: the rules for types, and the typed form of expressions.
//!
//! One or more [`Expr`]s are checked against a batch to give a [`Program`], which either device then runs.

mod aggregate;
mod bounds;
mod decimals;
mod expr;
mod functions;
mod grouping;
pub(crate) mod join;
mod literal;
mod lowering;
pub(crate) mod order;
mod program;
mod promotion;
pub(crate) mod ranks;
mod set;
pub(crate) mod totals;
mod types;

pub use self::aggregate::{Aggregate, count_rows};
pub(crate) use self::aggregate::{Function, Moment};
pub use self::bounds::{Bounds, may_match, referenced_columns};
pub(crate) use self::expr::{Arithmetic, CastMode, Operator, Search};
pub use self::expr::{Expr, col, if_else, lit, scalar};
pub(crate) use self::grouping::{
    GroupKeys, Grouping, Groups, HUGE_FLOAT, HUGE_SCALE, Measure, NamedAggregate, Query,
};
pub use self::literal::Literal;
pub(crate) use self::literal::{Family, family};
pub(crate) use self::program::{Action, Failure, Node, Program};
pub(crate) use self::set::Member;
pub(crate) use self::types::is_comparable;

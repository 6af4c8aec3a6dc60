//! Building expressions.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::ops;
use std::sync::Arc;

use arrow_schema::DataType;

use super::literal::Literal;

/// A calculation on each row of a batch, for [`evaluate`](crate::evaluate). Start one with [`col`] and [`lit`].
///
/// `+`, `-`, `*`, `/`, `%` and unary `-` are Rust's, and are checked on integers: an overflow or a division by zero is an
/// error. They follow IEEE 754 on floats. Timestamps and durations add and subtract, and dates subtract. `!` negates a
/// boolean.
///
/// Numbers of different types are promoted, as in pyarrow. A literal takes the other operand's type if it fits exactly,
/// but a float literal makes integer arithmetic floating. A result is null if an operand is, unless its method says
/// otherwise.
#[derive(Clone, Debug)]
#[must_use]
pub struct Expr {
    /// Operands come before their operator, so nothing about an expression is recursive.
    pub(super) steps: VecDeque<Step>,
    /// How many steps it has. Beyond [`MOST_STEPS`] they are only counted, since it cannot be evaluated.
    pub(super) count: usize,
}

/// The most columns, literals and operators in an expression.
pub(super) const MOST_STEPS: usize = 4096;

#[derive(Clone, Debug)]
pub(super) enum Step {
    Column(Arc<str>),
    Literal(Literal),
    Cast(DataType, Misfit),
    Negate {
        checked: bool,
    },
    Truncate,
    /// A division whose result is a float.
    TrueDivide,
    Apply(Operator),
}

/// What a cast does with a value that its type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Misfit {
    Fail,
    Null,
    /// Every value fits, or is an integer that may round to a `Float64`.
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Arithmetic { operation: Arithmetic, checked: bool },
    Compare(Comparison),
    And,
    Or,
    Not,
    IsNull,
    FillNull,
    IfElse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    FloorDivide,
    /// With the divisor's sign.
    Modulo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    /// `ordering` is `None` if either operand is NaN.
    #[inline]
    pub(super) fn holds(self, ordering: Option<Ordering>) -> bool {
        match self {
            Self::Equal => ordering.is_some_and(Ordering::is_eq),
            Self::NotEqual => !ordering.is_some_and(Ordering::is_eq),
            Self::Less => ordering.is_some_and(Ordering::is_lt),
            Self::LessOrEqual => ordering.is_some_and(Ordering::is_le),
            Self::Greater => ordering.is_some_and(Ordering::is_gt),
            Self::GreaterOrEqual => ordering.is_some_and(Ordering::is_ge),
        }
    }
}

/// The column with this name. It is an error if a batch has several.
pub fn col(name: impl Into<String>) -> Expr {
    Expr { steps: [Step::Column(name.into().into())].into(), count: 1 }
}

/// The same value in every row.
pub fn lit(value: impl Into<Literal>) -> Expr {
    Expr { steps: [Step::Literal(value.into())].into(), count: 1 }
}

/// `then` where `condition` is true, and `otherwise` where it is false or null. An error in a branch counts only in the
/// rows that take that branch.
pub fn if_else(condition: Expr, then: Expr, otherwise: Expr) -> Expr {
    condition.followed_by(then).binary(otherwise, Operator::IfElse)
}

macro_rules! binary {
    ($($(#[$doc:meta])+ $name:ident => $operator:expr;)+) => {$(
        $(#[$doc])+
        pub fn $name(self, other: Self) -> Self {
            self.binary(other, $operator)
        }
    )+};
}

impl Expr {
    binary! {
        /// `==`. As in all comparisons, -0.0 equals 0.0, and NaN is neither less than, equal to nor greater than anything.
        eq => Operator::Compare(Comparison::Equal);
        /// `!=`.
        not_eq => Operator::Compare(Comparison::NotEqual);
        /// `<`. An ordered dictionary is compared by its order, here and in the three below.
        lt => Operator::Compare(Comparison::Less);
        /// `<=`.
        lt_eq => Operator::Compare(Comparison::LessOrEqual);
        /// `>`.
        gt => Operator::Compare(Comparison::Greater);
        /// `>=`.
        gt_eq => Operator::Compare(Comparison::GreaterOrEqual);
        /// False if either is false, even if the other is null.
        and => Operator::And;
        /// True if either is true, even if the other is null.
        or => Operator::Or;
        /// `+`, which wraps on integers. On timestamps and durations it is still checked.
        wrapping_add => Operator::Arithmetic { operation: Arithmetic::Add, checked: false };
        /// `-`, which wraps on integers.
        wrapping_sub => Operator::Arithmetic { operation: Arithmetic::Subtract, checked: false };
        /// `*`, which wraps on integers.
        wrapping_mul => Operator::Arithmetic { operation: Arithmetic::Multiply, checked: false };
        /// Python's `//`: the quotient, rounded down.
        floor_div => Operator::Arithmetic { operation: Arithmetic::FloorDivide, checked: true };
        /// Python's `%`: the remainder of [`floor_div`](Self::floor_div), which has the divisor's sign.
        floor_mod => Operator::Arithmetic { operation: Arithmetic::Modulo, checked: true };
        /// This where it is not null, and `other` where it is.
        fill_null => Operator::FillNull;
    }

    /// Python's `/`: a division whose result is a float, and is `Float64` for two integers.
    pub fn true_div(self, other: Self) -> Self {
        self.followed_by(other).then(Step::TrueDivide)
    }

    /// A number without its fraction, as the same type.
    pub fn trunc(self) -> Self {
        self.then(Step::Truncate)
    }

    /// Unary `-`, which wraps on integers.
    pub fn wrapping_neg(self) -> Self {
        self.then(Step::Negate { checked: false })
    }

    /// Whether this is null. The result never is.
    pub fn is_null(self) -> Self {
        self.then(Step::Apply(Operator::IsNull))
    }

    /// Whether this is not null. The result never is.
    pub fn is_not_null(self) -> Self {
        !self.is_null()
    }

    /// Converts between integers, floats and booleans, or between a date, time, timestamp or duration and the integer
    /// that stores it.
    ///
    /// A value that does not fit is an error: one that is out of range, a float with a fraction as an integer (see
    /// [`trunc`](Self::trunc)), or an integer that a float would round. A float rounds to a narrower float.
    pub fn cast(self, to: DataType) -> Self {
        self.then(Step::Cast(to, Misfit::Fail))
    }

    /// As [`cast`](Self::cast), but a value that does not fit becomes null.
    pub fn try_cast(self, to: DataType) -> Self {
        self.then(Step::Cast(to, Misfit::Null))
    }

    fn then(self, step: Step) -> Self {
        self.followed_by(Self { steps: [step].into(), count: 1 })
    }

    fn binary(self, other: Self, operator: Operator) -> Self {
        self.followed_by(other).then(Step::Apply(operator))
    }

    /// Moves the shorter, so that a long chain is built in linear time whichever way it leans.
    fn followed_by(mut self, mut other: Self) -> Self {
        let count = self.count.saturating_add(other.count);
        if count > MOST_STEPS {
            return Self { steps: VecDeque::new(), count };
        } else if self.count >= other.count {
            self.steps.append(&mut other.steps);
            return Self { count, ..self };
        }
        self.steps.into_iter().rev().for_each(|step| other.steps.push_front(step));
        Self { count, ..other }
    }
}

macro_rules! arithmetic {
    ($($trait:ident::$method:ident => $operation:ident),+) => {$(
        impl ops::$trait for Expr {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(other, Operator::Arithmetic { operation: Arithmetic::$operation, checked: true })
            }
        }
    )+};
}

arithmetic!(Add::add => Add, Sub::sub => Subtract, Mul::mul => Multiply, Div::div => Divide, Rem::rem => Remainder);

impl ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self.then(Step::Negate { checked: true })
    }
}

impl ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        self.then(Step::Apply(Operator::Not))
    }
}

//! [`Expr`], and the functions and operators that build one.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::ops::{self, Deref};
use std::sync::Arc;

use arrow_schema::DataType;
use cuarrow_column::{DeviceArray, DeviceRecordBatch};

use super::literal::Literal;

/// A calculation on each row of a batch, for [`evaluate`](crate::evaluate). Start one with [`col`] and [`lit`].
///
/// `+`, `-`, `*`, `/`, `%` and unary `-` are Rust's, and are checked on integers: an overflow or a division by zero is an
/// error. They follow IEEE 754 on floats. Timestamps and durations add and subtract, and dates subtract. Decimals
/// add, subtract and multiply exactly. `!` negates a boolean.
///
/// Numbers of different types are promoted, as in pyarrow. A literal takes the other operand's type if it fits exactly,
/// but a float literal makes integer arithmetic floating. A result is null if an operand is, unless its method says
/// otherwise.
#[derive(Clone, Debug)]
#[must_use]
pub struct Expr {
    /// The steps in postfix order: operands come before their operator. So no code has to recurse over an expression.
    pub(super) steps: VecDeque<Step>,
    /// The number of steps. An expression with more than [`MAX_STEPS`] cannot be evaluated, so it keeps only this
    /// count.
    pub(super) count: usize,
}

/// The limit on the number of columns, literals and operators in an expression.
pub(super) const MAX_STEPS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Column(Arc<str>),
    Literal(ByIdentity<Literal>),
    Scalar(ByIdentity<DeviceArray>),
    IsIn(ByIdentity<Vec<Literal>>),
    IsNan,
    Abs,
    Cast(DataType, CastMode),
    Negate {
        checked: bool,
    },
    Truncate,
    /// A division whose result is a float.
    TrueDivide,
    Apply(Operator),
}

impl Step {
    /// The number of operands that the step takes.
    pub(super) fn arity(&self) -> usize {
        match self {
            Self::Column(_) | Self::Literal(_) | Self::Scalar(_) => 0,
            Self::Apply(Operator::IfElse) => 3,
            Self::Apply(Operator::Not | Operator::IsNull) => 1,
            Self::Apply(_) | Self::TrueDivide => 2,
            Self::Cast(..)
            | Self::Negate { .. }
            | Self::Truncate
            | Self::IsIn(_)
            | Self::IsNan
            | Self::Abs => 1,
        }
    }
}

/// A value that equals only its own clones. Common subexpressions are found by equality, so comparing by identity
/// keeps the shape of a program, and its kernel, from depending on the values of literals.
#[derive(Clone, Debug)]
pub(super) struct ByIdentity<T>(Arc<T>);

impl<T> Deref for ByIdentity<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> PartialEq for ByIdentity<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Eq for ByIdentity<T> {}

impl<T> Hash for ByIdentity<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

/// What a cast does with a value that the target type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum CastMode {
    Fail,
    Null,
    /// Nothing is checked. Either every value fits, or the value is an integer that is allowed to round to a
    /// `Float64`.
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operator {
    Arithmetic { operation: Arithmetic, checked: bool },
    Compare(Comparison),
    Search(Search),
    And,
    Or,
    Not,
    IsNull,
    FillNull,
    IfElse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    FloorDivide,
    /// The remainder with the divisor's sign, as in Python.
    Modulo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Search {
    StartsWith,
    EndsWith,
    Contains,
}

impl Comparison {
    /// Whether the comparison is true of operands with this `ordering`, which is `None` if either is NaN.
    #[inline]
    pub(crate) fn holds(self, ordering: Option<Ordering>) -> bool {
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
    Expr { steps: [Step::Literal(ByIdentity(Arc::new(value.into())))].into(), count: 1 }
}

/// The value of a one-row array, such as a sum, in every row. The value stays on its device, so nothing waits for it.
pub fn scalar(array: &DeviceArray) -> Expr {
    Expr { steps: [Step::Scalar(ByIdentity(Arc::new(array.clone())))].into(), count: 1 }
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
        /// This value where it is not null, and `other` where it is null.
        fill_null => Operator::FillNull;
        /// Whether this text or binary value starts with the bytes of `other`.
        starts_with => Operator::Search(Search::StartsWith);
        /// Whether this text or binary value ends with the bytes of `other`.
        ends_with => Operator::Search(Search::EndsWith);
        /// Whether this text or binary value has the bytes of `other` anywhere in it.
        contains => Operator::Search(Search::Contains);
    }

    /// Whether this equals one of `values`. The result is never null: a null matches if `values` has a null, and NaN
    /// matches if `values` has NaN. A value that this expression's type cannot hold matches nothing.
    pub fn is_in(self, values: impl IntoIterator<Item = impl Into<Literal>>) -> Self {
        self.then(Step::IsIn(ByIdentity(Arc::new(values.into_iter().map(Into::into).collect()))))
    }

    /// Whether this number is NaN.
    pub fn is_nan(self) -> Self {
        self.then(Step::IsNan)
    }

    /// A number or a duration without its sign. The least signed integer overflows.
    pub fn abs(self) -> Self {
        self.then(Step::Abs)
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

    /// Whether this is null. The result is never null.
    pub fn is_null(self) -> Self {
        self.then(Step::Apply(Operator::IsNull))
    }

    /// Whether this is not null. The result is never null.
    pub fn is_not_null(self) -> Self {
        !self.is_null()
    }

    /// Converts between integers, floats and booleans, or between a date, time, timestamp or duration and the integer
    /// that stores it, or from a decimal to a float.
    ///
    /// A value that does not fit is an error: one that is out of range, a float with a fraction as an integer (see
    /// [`trunc`](Self::trunc)), or an integer that a float would round. A float rounds to a narrower float.
    pub fn cast(self, to: DataType) -> Self {
        self.then(Step::Cast(to, CastMode::Fail))
    }

    /// As [`cast`](Self::cast), but a value that does not fit becomes null.
    pub fn try_cast(self, to: DataType) -> Self {
        self.then(Step::Cast(to, CastMode::Null))
    }

    /// If this expression is just a column of `batch`, perhaps cast to its own type, the position of that column.
    pub(crate) fn as_column(&self, batch: &DeviceRecordBatch) -> Option<usize> {
        let Step::Column(name) = self.steps.front()? else { return None };
        let index = batch.index_of(name).ok()?;
        let keeps_it =
            |step: &Step| matches!(step, Step::Cast(to, _) if to == batch.columns()[index].data_type());
        self.steps.iter().skip(1).all(keeps_it).then_some(index)
    }

    fn then(self, step: Step) -> Self {
        self.followed_by(Self { steps: [step].into(), count: 1 })
    }

    fn binary(self, other: Self, operator: Operator) -> Self {
        self.followed_by(other).then(Step::Apply(operator))
    }

    /// Appends the steps of `other`. The shorter list is the one that is moved, so a long chain is built in linear
    /// time whether it nests to the left or to the right.
    fn followed_by(mut self, mut other: Self) -> Self {
        let count = self.count.saturating_add(other.count);
        if count > MAX_STEPS {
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

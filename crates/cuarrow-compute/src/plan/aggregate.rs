//! [`Aggregate`], and the methods of [`Expr`] that make one.

use arrow_schema::DataType;

use super::expr::Expr;

/// One value for each group of rows, for [`aggregate`](crate::aggregate). Make one with a method of [`Expr`], such as
/// [`sum`](Expr::sum), or with [`count_rows`].
///
/// Aggregates skip nulls. For a group with no values, a count is zero and every other aggregate is null.
#[derive(Clone, Debug)]
#[must_use]
pub struct Aggregate {
    pub(crate) function: Function,
    /// The first operand is the value to aggregate. Only a count of rows has none.
    ///
    /// When the results of several batches are merged, the value is a partial mean. It is followed by the number of
    /// values in that mean and, for a [`Moment`], by their variance and their [`Moment::MeanResidual`].
    pub(crate) operands: Vec<Expr>,
    /// Whether each distinct value counts once.
    pub(crate) is_distinct: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Function {
    Count,
    /// With no type, the total has the type that [`sum`](crate::sum) gives.
    Sum(Option<DataType>),
    Mean,
    Min,
    Max,
    Any,
    All,
    Moment(Moment),
}

/// A statistic that is calculated from the differences between a group's values and one of those values. Summing the
/// values and their squares instead would lose the variance of values that are far from zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moment {
    Mean,
    /// The exact mean minus the mean as rounded to a float.
    MeanResidual,
    Variance {
        ddof: u32,
    },
    StandardDeviation {
        ddof: u32,
    },
}

impl Aggregate {
    pub(crate) fn new(function: Function, operands: impl Into<Vec<Expr>>) -> Self {
        Self { function, operands: operands.into(), is_distinct: false }
    }

    /// The number of columns, literals and operators in its operands.
    pub(crate) fn size(&self) -> usize {
        self.operands.iter().map(|operand| operand.count).fold(0, usize::saturating_add)
    }
}

/// The number of rows in each group, as `Int64`.
pub fn count_rows() -> Aggregate {
    Aggregate::new(Function::Count, [])
}

impl Expr {
    /// The total, in the type that [`sum`](crate::sum) gives. A total that does not fit is an error, whatever the order
    /// of the rows.
    pub fn sum(self) -> Aggregate {
        Aggregate::new(Function::Sum(None), [self])
    }

    /// The mean of numbers or booleans, as `Float64`. It never overflows.
    pub fn mean(self) -> Aggregate {
        Aggregate::new(Function::Mean, [self])
    }

    /// The least value, in the order of [`sort_indices`](crate::sort_indices). It is NaN only if there is no number.
    pub fn min(self) -> Aggregate {
        Aggregate::new(Function::Min, [self])
    }

    /// The greatest value. It is NaN only if there is no number.
    pub fn max(self) -> Aggregate {
        Aggregate::new(Function::Max, [self])
    }

    /// The number of values that are not null, as `Int64`.
    pub fn count(self) -> Aggregate {
        Aggregate::new(Function::Count, [self])
    }

    /// The number of different values that are not null, as `Int64`. Values are compared as keys are.
    pub fn count_distinct(self) -> Aggregate {
        Aggregate { is_distinct: true, ..self.count() }
    }

    /// The variance, as `Float64`: the sum of the squared deviations, divided by the count less `ddof`. Pass 0 for a
    /// population, or 1 for a sample. It is null for a group with no more than `ddof` values.
    pub fn var(self, ddof: u32) -> Aggregate {
        Aggregate::new(Function::Moment(Moment::Variance { ddof }), [self])
    }

    /// The standard deviation: the square root of [`var`](Self::var).
    pub fn std(self, ddof: u32) -> Aggregate {
        Aggregate::new(Function::Moment(Moment::StandardDeviation { ddof }), [self])
    }

    /// Whether any of these booleans is true.
    pub fn any(self) -> Aggregate {
        Aggregate::new(Function::Any, [self])
    }

    /// Whether all of these booleans are true.
    pub fn all(self) -> Aggregate {
        Aggregate::new(Function::All, [self])
    }
}

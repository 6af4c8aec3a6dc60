//! Expressions, with Python's operators.

#![allow(unsafe_op_in_unsafe_fn, reason = "PyO3 generates such code for operators that come from a macro")]

use cuarrow::arrow::array::{BinaryArray, NullArray, Scalar};
use cuarrow::compute::{self as core, Literal};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyFloat, PyString};

use crate::aggregate::Aggregate;
use crate::array::Array;
use crate::capsules::read_host_array;
use crate::error::Raises;
use crate::interpreter::{Any, call_in};
use crate::recipe::{Recipe, Reduced};
use crate::types::field_from;

/// A calculation over a batch's columns, for `select`, `filter` and others. Start one with `col` or `lit`.
///
/// `+ - * / // %` are Python's, except that an integer overflow is an error and that floats divide by zero as in IEEE 754.
/// `& | ~` are three-valued logic. Numbers of different types are promoted to the type that pyarrow would give.
#[pyclass(module = "cuarrow.compute", frozen)]
#[derive(Clone)]
pub struct Expr {
    pub expr: core::Expr,
    recipe: Recipe,
}

impl Expr {
    /// The result of the method `name`, which takes no argument.
    fn unary(&self, name: &'static str, build: impl FnOnce(core::Expr) -> core::Expr) -> Self {
        Self { expr: build(self.expr.clone()), recipe: Recipe::call(name, &[&self.recipe]) }
    }

    /// The result of the method `name`, whose argument is an expression or a value.
    fn binary(
        &self,
        name: &'static str,
        other: Any<'_, '_>,
        build: impl FnOnce(core::Expr, core::Expr) -> core::Expr,
    ) -> Raises<Self> {
        let other = operand(other)?;
        Ok(self.with_argument(name, &other.recipe, build(self.expr.clone(), other.expr)))
    }

    /// `expr`, as the result of the method `name`.
    fn with_argument(&self, name: &'static str, argument: &Recipe, expr: core::Expr) -> Self {
        Self { expr, recipe: Recipe::call(name, &[&self.recipe, argument]) }
    }

    /// The result of the method `name`, which makes an aggregate.
    fn aggregated(&self, name: &'static str, build: impl FnOnce(core::Expr) -> core::Aggregate) -> Aggregate {
        Aggregate { aggregate: build(self.expr.clone()), recipe: Recipe::call(name, &[&self.recipe]) }
    }

    /// As [`Self::aggregated`], for `var` and `std`.
    fn spread(
        &self,
        py: Python<'_>,
        name: &'static str,
        ddof: u32,
        build: impl FnOnce(core::Expr, u32) -> core::Aggregate,
    ) -> PyResult<Aggregate> {
        let recipe = Recipe::call(name, &[&self.recipe, &Recipe::value(&ddof.into_bound_py_any(py)?)]);
        Ok(Aggregate { aggregate: build(self.expr.clone(), ddof), recipe })
    }
}

/// Makes an expression for the column with this name. It is an error if a batch has several.
#[pyfunction]
pub fn col(name: &Bound<'_, PyString>) -> PyResult<Expr> {
    Ok(Expr { expr: core::col(name.to_str()?), recipe: Recipe::call("col", &[&Recipe::value(name)]) })
}

/// Makes an expression that has the same value in every row. The value may be a `cuarrow.Array` of one row.
///
/// Dates, times, decimals and pyarrow's scalars need pyarrow.
#[pyfunction]
pub fn lit(value: Any<'_, '_>) -> Raises<Expr> {
    let Expr { expr, recipe } = operand(value)?;
    Ok(Expr { expr, recipe: Recipe::call("lit", &[&recipe]) })
}

/// Makes an expression that is `then` where `condition` is true, and `otherwise` where it is false or null.
///
/// An error in a branch counts only in the rows that take that branch.
#[pyfunction]
pub fn if_else(condition: Any<'_, '_>, then: Any<'_, '_>, otherwise: Any<'_, '_>) -> Raises<Expr> {
    let (condition, then, otherwise) = (operand(condition)?, operand(then)?, operand(otherwise)?);
    Ok(Expr {
        recipe: Recipe::call("if_else", &[&condition.recipe, &then.recipe, &otherwise.recipe]),
        expr: core::if_else(condition.expr, then.expr, otherwise.expr),
    })
}

/// An expression, an array of one row, or a literal.
fn operand(value: Any<'_, '_>) -> Raises<Expr> {
    if let Ok(given) = value.cast::<Expr>() {
        return Ok(given.get().clone());
    }
    let expr = match value.cast::<Array>() {
        Ok(array) => core::scalar(&array.get().array),
        Err(_) => core::lit(literal(value)?),
    };
    // The expression has the value as it is now, and so must its recipe.
    let recipe = match value.hasattr(intern!(value.py(), "__setitem__"))? {
        true => Recipe::value(&call_in(value.py(), ("cuarrow._literals", "snapshot_of"), (value,))?),
        false => Recipe::value(value),
    };
    Ok(Expr { expr, recipe })
}

pub fn literal(value: Any<'_, '_>) -> Raises<Literal> {
    Ok(if value.is_none() {
        Scalar::new(NullArray::new(1)).into()
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if let Ok(float) = value.cast::<PyFloat>() {
        float.value().into()
    } else if let Ok(text) = value.cast::<PyString>() {
        text.to_str()?.into()
    } else if let Ok(bytes) = value.cast::<PyBytes>() {
        BinaryArray::new_scalar(bytes.as_bytes()).into()
    } else if let Ok(integer) =
        value.extract::<i64>().map(Literal::from).or_else(|_| value.extract::<u64>().map(Literal::from))
    {
        integer
    } else {
        let (schema, array): (Bound<'_, PyAny>, Bound<'_, PyAny>) =
            call_in(value.py(), ("cuarrow._literals", "capsules_of_literal"), (value,))?.extract()?;
        Scalar::new(read_host_array(&schema, &array)?).into()
    })
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident $(or $reflected:ident)? => $build:path;)+) => {
        #[pymethods]
        impl Expr {
            $(
                $(#[$doc])*
                fn $name(&self, other: Any<'_, '_>) -> Raises<Self> {
                    self.binary(stringify!($name), other, $build)
                }

                $(fn $reflected(&self, other: Any<'_, '_>) -> Raises<Self> {
                    self.binary(stringify!($reflected), other, |right, left| $build(left, right))
                })?
            )+

            /// Keeps a NumPy scalar on the left from turning itself into a plain number.
            #[classattr]
            fn __array_ufunc__() {}

            fn __neg__(&self) -> Self {
                self.unary("__neg__", std::ops::Neg::neg)
            }

            fn __invert__(&self) -> Self {
                self.unary("__invert__", std::ops::Not::not)
            }

            /// Negates the value. An integer that overflows wraps around.
            fn wrapping_neg(&self) -> Self {
                self.unary("wrapping_neg", core::Expr::wrapping_neg)
            }

            /// Tests whether the value is null.
            fn is_null(&self) -> Self {
                self.unary("is_null", core::Expr::is_null)
            }

            /// Tests whether the value is not null.
            fn is_not_null(&self) -> Self {
                self.unary("is_not_null", core::Expr::is_not_null)
            }

            /// Converts to a type, named as in NumPy or given as an Arrow type. It is an error if a value does not fit: if it
            /// is out of range, has a fraction that an integer would lose, or is an integer that a float would round.
            fn cast(&self, r#type: Any<'_, '_>) -> Raises<Self> {
                let expr = self.expr.clone().cast(field_from(r#type)?.data_type().clone());
                Ok(self.with_argument("cast", &Recipe::value(r#type), expr))
            }

            /// Converts to a type as `cast` does, but a value that does not fit becomes null.
            fn try_cast(&self, r#type: Any<'_, '_>) -> Raises<Self> {
                let expr = self.expr.clone().try_cast(field_from(r#type)?.data_type().clone());
                Ok(self.with_argument("try_cast", &Recipe::value(r#type), expr))
            }

            /// Removes a number's fraction, and keeps its type.
            fn trunc(&self) -> Self {
                self.unary("trunc", core::Expr::trunc)
            }

            /// Gives the absolute value of a number or a duration.
            fn abs(&self) -> Self {
                self.unary("abs", core::Expr::abs)
            }

            fn __abs__(&self) -> Self {
                self.abs()
            }

            /// Tests whether the number is NaN.
            fn is_nan(&self) -> Self {
                self.unary("is_nan", core::Expr::is_nan)
            }

            /// Tests whether the value is among `values`.
            ///
            /// The result is never null. A null matches `None`, and NaN matches NaN.
            fn is_in(&self, values: Any<'_, '_>) -> Raises<Self> {
                let members = call_in(values.py(), ("cuarrow._literals", "members_of"), (values,))?;
                let literals = members.try_iter()?.map(|member| literal(&member?)).collect::<Raises<Vec<_>>>()?;
                Ok(self.with_argument("is_in", &Recipe::value(&members), self.expr.clone().is_in(literals)))
            }

            /// Gives the total of each group. Integers widen to 64 bits, and overflow is an error.
            fn sum(&self) -> Aggregate {
                self.aggregated("sum", core::Expr::sum)
            }

            /// Gives the mean of each group, as `float64`.
            fn mean(&self) -> Aggregate {
                self.aggregated("mean", core::Expr::mean)
            }

            /// Gives the least value of each group. It is NaN only if there is no number.
            fn min(&self) -> Aggregate {
                self.aggregated("min", core::Expr::min)
            }

            /// Gives the greatest value of each group. It is NaN only if there is no number.
            fn max(&self) -> Aggregate {
                self.aggregated("max", core::Expr::max)
            }

            /// Counts the values in each group that are not null.
            fn count(&self) -> Aggregate {
                self.aggregated("count", core::Expr::count)
            }

            /// Counts the different values in each group that are not null.
            fn count_distinct(&self) -> Aggregate {
                self.aggregated("count_distinct", core::Expr::count_distinct)
            }

            /// Tests whether any boolean of each group is true.
            fn any(&self) -> Aggregate {
                self.aggregated("any", core::Expr::any)
            }

            /// Tests whether all booleans of each group are true.
            fn all(&self) -> Aggregate {
                self.aggregated("all", core::Expr::all)
            }

            /// Gives the variance of each group. `ddof` is 0 for a population, as in pyarrow and NumPy, or 1 for a sample, as in
            /// pandas and SQL.
            #[pyo3(signature = (ddof=0))]
            fn var(&self, py: Python<'_>, ddof: u32) -> PyResult<Aggregate> {
                self.spread(py, "var", ddof, core::Expr::var)
            }

            /// Gives the standard deviation of each group, which is the square root of `var`.
            #[pyo3(signature = (ddof=0))]
            fn std(&self, py: Python<'_>, ddof: u32) -> PyResult<Aggregate> {
                self.spread(py, "std", ddof, core::Expr::std)
            }

            fn __reduce__<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
                self.recipe.reduce(py)
            }

            fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
                self.recipe.repr(py)
            }

            fn __bool__(&self) -> PyResult<bool> {
                Err(PyTypeError::new_err("an expression is neither true nor false: use &, | and ~, with parentheses"))
            }
        }
    };
}

methods! {
    __add__ or __radd__ => std::ops::Add::add;
    __sub__ or __rsub__ => std::ops::Sub::sub;
    __mul__ or __rmul__ => std::ops::Mul::mul;
    __truediv__ or __rtruediv__ => core::Expr::true_div;
    __floordiv__ or __rfloordiv__ => core::Expr::floor_div;
    __mod__ or __rmod__ => core::Expr::floor_mod;
    __and__ or __rand__ => core::Expr::and;
    __or__ or __ror__ => core::Expr::or;
    __eq__ => core::Expr::eq;
    __ne__ => core::Expr::not_eq;
    __lt__ => core::Expr::lt;
    __le__ => core::Expr::lt_eq;
    __gt__ => core::Expr::gt;
    __ge__ => core::Expr::gt_eq;
    /// Adds `other`. An integer that overflows wraps around.
    wrapping_add => core::Expr::wrapping_add;
    /// Subtracts `other`. An integer that overflows wraps around.
    wrapping_sub => core::Expr::wrapping_sub;
    /// Multiplies by `other`. An integer that overflows wraps around.
    wrapping_mul => core::Expr::wrapping_mul;
    /// Replaces each null with `other`.
    fill_null => core::Expr::fill_null;
    /// Tests whether the text or binary value starts with `other`.
    starts_with => core::Expr::starts_with;
    /// Tests whether the text or binary value ends with `other`.
    ends_with => core::Expr::ends_with;
    /// Tests whether the text or binary value has `other` anywhere in it.
    contains => core::Expr::contains;
}

//! The Python calls that built an expression. `cuarrow/_recipes.py` shows them for `repr`, and repeats them to unpickle it.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::error::{Raises, invalid};
use crate::interpreter::{Any, call_in};

/// No expression that can be evaluated has this many steps, so longer recipes are not kept.
const MAX_STEPS: usize = 4 * 4096;

#[derive(Clone)]
enum Step {
    /// An argument that is not an expression.
    Value(Arc<Py<PyAny>>),
    /// A function or a method, and how many arguments it takes, counting `self`.
    Call(&'static str, usize),
}

/// Steps in which arguments come before their call, so that nothing is recursive. `None` if there are too many.
#[derive(Clone)]
pub struct Recipe(Option<Vec<Step>>);

/// What `__reduce__` returns: a function that follows a recipe, and the recipe.
pub type Reduced<'py> = (Bound<'py, PyAny>, (Bound<'py, PyList>,));

impl Recipe {
    pub fn value(value: Any<'_, '_>) -> Self {
        Self(Some(vec![Step::Value(Arc::new(value.clone().unbind()))]))
    }

    pub fn call(name: &'static str, arguments: &[&Self]) -> Self {
        let parts: Option<Vec<_>> = arguments.iter().map(|argument| argument.0.as_deref()).collect();
        let call = [Step::Call(name, arguments.len())];
        let steps = parts.map(|mut parts| {
            parts.push(&call);
            parts.concat()
        });
        Self(steps.filter(|steps| steps.len() <= MAX_STEPS))
    }

    pub fn repr(&self, py: Python<'_>) -> PyResult<String> {
        match &self.0 {
            Some(steps) => call_in(py, ("cuarrow._recipes", "describe"), (to_list(py, steps)?,))?.extract(),
            None => Ok("<an expression that is too large to evaluate>".into()),
        }
    }

    pub fn reduce<'py>(&self, py: Python<'py>) -> Raises<Reduced<'py>> {
        let steps =
            self.0.as_ref().ok_or_else(|| invalid("the expression is too large to evaluate or to pickle"))?;
        Ok((py.import("cuarrow._recipes")?.getattr("rebuild")?, (to_list(py, steps)?,)))
    }
}

/// `(None, value)` for a value, and `(name, number of arguments)` for a call.
fn to_list<'py>(py: Python<'py>, steps: &[Step]) -> PyResult<Bound<'py, PyList>> {
    let list = PyList::empty(py);
    for step in steps {
        match step {
            Step::Value(value) => list.append((py.None(), value.bind(py)))?,
            Step::Call(name, count) => list.append((name, count))?,
        }
    }
    Ok(list)
}

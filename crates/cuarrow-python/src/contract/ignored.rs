//! Rule 6 of the contract: noticing calls that are given `out` and not `ctx`.
//!
//! Such a call takes its temporaries from the default resource. Rule 4 sees that only on a device where it needs some.

use std::cell::RefCell;

use cuarrow::memory::ExecContext;

use crate::lines;
use crate::plugin::metered_default;

/// A failure shows this many calls.
const SHOWN: usize = 3;

thread_local! {
    /// Set while this thread runs an operation for the check.
    static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) };
}

struct Watch {
    given: ExecContext,
    /// The line of each call that ignored the context, where there is one.
    calls: Vec<Option<String>>,
}

/// Runs an operation that is given `ctx`, and also returns the line of each call in it that ignored `ctx`.
pub fn watch<T>(ctx: &ExecContext, operation: impl FnOnce() -> T) -> (T, Vec<Option<String>>) {
    let outer = WATCH.replace(Some(Watch { given: ctx.clone(), calls: Vec::new() }));
    let _restore = scopeguard::guard(outer, |outer| WATCH.set(outer));
    let result = operation();
    (result, WATCH.take().map(|watch| watch.calls).unwrap_or_default())
}

/// Notes the context of a call that was given `out`. An operation may make contexts of its own over `ctx.temp`, so only one
/// with the default resource counts against it.
pub fn note_context(used: &ExecContext) {
    let is_another =
        |watch: &Watch| watch.given.device() == used.device() && watch.given.temp() != used.temp();
    if !WATCH.try_with(|watch| watch.borrow().as_ref().is_some_and(is_another)).unwrap_or(false) {
        return;
    }
    if ExecContext::for_thread(used.device())
        .is_ok_and(|default| metered_default(default.temp()) == *used.temp())
    {
        let line = lines::of_the_operation().into_iter().next();
        WATCH.with_borrow_mut(|watch| watch.as_mut().map(|watch| watch.calls.push(line)));
    }
}

/// The lines of a failure, for the calls at these distinct locations.
pub fn describe(locations: &[String]) -> Vec<String> {
    let describe = |location| {
        format!(
            "{location}: rule 6 (a call that is given `out` is given `ctx` too): this call ignored `ctx`, so pass ctx=ctx"
        )
    };
    let more = (locations.len() > SHOWN).then(|| format!("and {} more", locations.len() - SHOWN));
    locations.iter().take(SHOWN).map(describe).chain(more).collect()
}

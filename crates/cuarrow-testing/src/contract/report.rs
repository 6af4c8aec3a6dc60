//! What the contract check found.

use std::backtrace::Backtrace;
use std::fmt;
use std::sync::Arc;

use cuarrow_base::{Count, Size};
use cuarrow_memory::Usage;

/// A report shows this many violations in full, and this many callers of each.
const MAX_SHOWN: usize = 3;

/// The figures of one call of an operation, and the rules that it broke.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContractReport {
    /// The operation's usage of `out` at the moment when it returned.
    pub out: Usage,
    /// The operation's usage of `ctx.temp()`.
    pub temp: Usage,
    /// How many allocations the operation asked for, staging included. Each was failed in turn.
    pub allocations: usize,
    /// The broken rules. It is empty if the operation kept the contract.
    pub violations: Vec<Violation>,
}

/// One breach of the resource contract.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Violation {
    /// The rule, from 1 to 5, as [`assert_resource_contract`](crate::assert_resource_contract) lists them.
    pub rule: u8,
    /// The size of the allocation at fault.
    pub bytes: usize,
    /// What went wrong with the allocation.
    pub detail: String,
    /// The line of your code that made the allocation, as `file:line`. If the check did not see the
    /// allocation being made, or the program has no debug information, this is the line that called the
    /// check.
    pub location: String,
    /// The lines of your code that led to `location`, innermost first.
    pub callers: Vec<String>,
    /// The whole backtrace of the allocation, if that was seen.
    pub backtrace: Option<Arc<Backtrace>>,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rule = match self.rule {
            1 => "every temporary is deallocated",
            2 => "the result holds every allocation taken from `out`",
            3 => "the result lies on `out`, or existed before",
            4 => "no buffer is made on any other resource",
            _ => "running out of memory is reported, and leaks nothing",
        };
        write!(
            f,
            "{}: rule {} ({rule}): {} bytes {}",
            self.location,
            self.rule,
            Count(self.bytes),
            self.detail
        )?;
        match &self.callers[..self.callers.len().min(MAX_SHOWN)] {
            [] => Ok(()),
            callers => write!(f, "\n  called from {}", callers.join(", from ")),
        }
    }
}

impl fmt::Display for ContractReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (out, temp) = (Size(self.out.current_bytes), Size(self.temp.peak_bytes));
        let verdict = if self.violations.is_empty() { "kept" } else { "broken" };
        self.violations.iter().take(MAX_SHOWN).try_for_each(|violation| writeln!(f, "{violation}"))?;
        if self.violations.len() > MAX_SHOWN {
            writeln!(f, "and {} more", Count(self.violations.len() - MAX_SHOWN))?;
        }
        write!(f, "the resource contract was {verdict}: {out} of output, and at most {temp} of temporaries")
    }
}

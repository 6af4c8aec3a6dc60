//! The demo's filter, under the resource-contract check.

use std::fmt;

use cuarrow::compute::{concat, evaluate};
use cuarrow::prelude::*;
use cuarrow::testing::check_resource_contract;
use cuarrow::{ErrorKind, Result};
use cuarrow_base::{Count, Size, printable};

const COLUMN: &str = "dep_delay";
const MINUTES: u8 = 60;

/// `docs/cli.md` describes each field.
#[derive(serde::Serialize)]
pub struct FilterReport {
    rows: usize,
    out_bytes: usize,
    temp_peak_bytes: usize,
    allocations: usize,
    contract_kept: bool,
}

/// Filters the late flights, if there is a column of delays. The rest of the demo does not need the result, so if this table
/// or this machine cannot be filtered, it prints a warning and returns `None`.
pub fn late_flights(
    batches: &[DeviceRecordBatch],
    ctx: &ExecContext,
    pool: &Resource,
) -> Result<Option<FilterReport>> {
    let delays = batches.first().and_then(|batch| batch.column_by_name(COLUMN));
    if !delays.is_some_and(|delays| delays.data_type().is_numeric()) {
        return Ok(None);
    }
    match check(batches, ctx, pool) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Unsupported | ErrorKind::InvalidArgument | ErrorKind::OutOfMemory
            ) =>
        {
            eprintln!("cuarrow: the late flights were not filtered: {}", printable(&error.to_string()));
            Ok(None)
        }
        checked => checked.map(Some),
    }
}

fn check(batches: &[DeviceRecordBatch], ctx: &ExecContext, pool: &Resource) -> Result<FilterReport> {
    let (flights, mut rows) = (concat(batches, ctx, pool)?, 0);
    let report = check_resource_contract(ctx.device(), |ctx, out| {
        let mask = evaluate(&col(COLUMN).gt(lit(MINUTES)), &flights, ctx, ctx.temp())?;
        compute::filter(&flights, &mask, ctx, out).inspect(|late| rows = late.num_rows())
    })?;
    Ok(FilterReport {
        rows,
        out_bytes: report.out.current_bytes,
        temp_peak_bytes: report.temp.peak_bytes,
        allocations: report.allocations,
        contract_kept: report.violations.is_empty(),
    })
}

impl fmt::Display for FilterReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (out, temp) = (Size(self.out_bytes), Size(self.temp_peak_bytes));
        writeln!(f, "filtered    {} flights left over {MINUTES} minutes late", Count(self.rows))?;
        write!(
            f,
            "contract    {}: {out} on `out`, up to {temp} of temporaries, {} allocations each failed in turn",
            if self.contract_kept { "kept" } else { "BROKEN" },
            Count(self.allocations),
        )
    }
}

//! What `cuarrow demo` prints.

use std::fmt;
use std::time::Duration;

use cuarrow::prelude::*;
use cuarrow_base::{Count, Size};

use super::filter::FilterReport;
use crate::files::Table;

/// `docs/cli.md` describes each field.
#[derive(Default, serde::Serialize)]
pub struct Report {
    device: String,
    device_name: String,
    rows: usize,
    columns: usize,
    batches: usize,
    pub bytes_shared: usize,
    pub bytes_copied: usize,
    pub verified: bool,
    handover_us: f64,
    first_handover_us: f64,
    pub live_bytes_after: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub late: Option<FilterReport>,
}

impl Report {
    pub fn new(device: &Device, table: &Table) -> Self {
        Self {
            device: device.to_string(),
            device_name: device.name().into(),
            rows: table.batches.iter().fold(0, |rows, batch| batch.num_rows().saturating_add(rows)),
            columns: table.schema.fields().len(),
            batches: table.batches.len(),
            ..Self::default()
        }
    }

    /// Takes each batch's hand-over time, in order.
    pub fn set_times(&mut self, mut times: Vec<Duration>) {
        let micros = |time: Option<&Duration>| time.map_or(0.0, |time| time.as_nanos() as f64 / 1e3);
        self.first_handover_us = micros(times.first());
        times.sort();
        self.handover_us = micros(times.get(times.len().saturating_sub(1) / 2));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let batches = if self.batches == 1 { "batch" } else { "batches" };
        let (shared, copied) = (Size(self.bytes_shared), Size(self.bytes_copied));
        writeln!(f, "device      {} ({})", self.device, self.device_name)?;
        writeln!(
            f,
            "table       {} rows of {} columns, in {} {batches}",
            Count(self.rows),
            self.columns,
            Count(self.batches)
        )?;
        if let Some(late) = &self.late {
            writeln!(f, "{late}")?;
        }
        writeln!(f, "shared      {shared} with a second process, of which {copied} was copied")?;
        match (self.batches, self.handover_us, self.first_handover_us) {
            (0, ..) => {}
            (1, _, first) => writeln!(f, "hand-over   {first:.0} µs, including mapping the memory")?,
            (_, median, first) => writeln!(
                f,
                "hand-over   {median:.0} µs a batch; {first:.0} µs for the first, which maps the memory"
            )?,
        }
        writeln!(
            f,
            "verified    {}",
            if self.verified { "yes: every value equals the file's" } else { "NO" }
        )?;
        write!(f, "afterwards  {} live", Size(self.live_bytes_after))
    }
}

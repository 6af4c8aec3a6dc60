//! Planning an upload step by step, and sending one step while the next is planned.

use std::{panic, thread};

use arrow_array::ArrayRef;
use arrow_schema::Field;
use cuarrow_base::WORKER_STACK_SIZE;
use cuarrow_memory::{IoContext, Result};

use super::level::LevelPlan;
use super::target::{PartialUploads, TargetBuffer};
use crate::error::invalid_argument;
use crate::layout::check_type;

/// Plans each of `steps`. While another thread produces and plans a step, this thread sends the previous step's pieces
/// of the buffers for which `can_send_early` is true.
///
/// If `steps` can tell which step is its last, that step is left for [`finish`](super::finish::finish) to send. So a
/// small table needs no extra thread.
pub(super) fn plan_and_send<Step>(
    levels: &mut [LevelPlan],
    partial: &mut PartialUploads,
    can_send_early: fn(&TargetBuffer) -> bool,
    mut steps: impl Iterator<Item = Result<Step>> + Send,
    mut plan: impl FnMut(&mut [LevelPlan], Step) -> Result<()> + Send,
    mut send: impl FnMut(&mut PartialUploads) -> Result<()>,
) -> Result<()> {
    let mut plan_next = |levels: &mut [LevelPlan]| {
        let Some(step) = steps.next().transpose()? else { return Ok(false) };
        plan(levels, step).map(|()| steps.size_hint().1 != Some(0))
    };
    let mut has_more = plan_next(levels)?;
    while has_more {
        let mut targets = Vec::new();
        levels.iter_mut().for_each(|level| level.find_targets(can_send_early, &mut targets));
        partial.take_from(targets);
        has_more = thread::scope(|scope| {
            let planner = thread::Builder::new().name("cuarrow-plan".into()).stack_size(WORKER_STACK_SIZE);
            let planner =
                planner.spawn_scoped(scope, || plan_next(levels)).io_context("cannot start a thread")?;
            send(partial).and(planner.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
    }
    Ok(())
}

pub(super) fn new_level(field: &Field, rows: Option<usize>) -> Result<LevelPlan> {
    check_type(field.data_type())?;
    let mut level = LevelPlan::of(field)?;
    rows.into_iter().for_each(|rows| level.expect_rows(rows));
    Ok(level)
}

pub(super) fn append(level: &mut LevelPlan, chunks: &[ArrayRef]) -> Result<()> {
    let data: Vec<_> = chunks.iter().map(|chunk| chunk.to_data()).collect();
    if let Some(other) = data.iter().map(|chunk| chunk.data_type()).find(|&found| found != &level.data_type) {
        return Err(invalid_argument(format!("a chunk is {other}, where {} is expected", level.data_type)));
    }
    level.append(&data.iter().map(|chunk| (chunk, (0..chunk.len()).into())).collect::<Vec<_>>())
}

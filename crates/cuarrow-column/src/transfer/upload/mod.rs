//! Uploading arrays. The chunks of a column go straight to their places in its final buffers.
//!
//! A [`Level`] plans one array from its chunks, and copies nothing. The threads that fill the staging memory then shift
//! offsets, bitmaps, keys and views as they copy them.

mod bits;
mod dictionaries;
mod finish;
mod level;
mod piece;
mod table;
mod target;

use std::{panic, slice, thread};

use arrow_array::{Array, ArrayRef};
use arrow_schema::Field;
use cuarrow_base::STACK_SIZE;
use cuarrow_memory::IoContext;
use cuarrow_memory::{Error, ErrorKind, ExecContext, Resource, Result};

pub use self::dictionaries::Uploaded;
use self::finish::finish;
use self::level::Level;
pub use self::table::{Chunks, TableUpload};
use self::target::{Sent, Target};
use super::Failure;
use crate::array::DeviceArray;
use crate::layout::check_type;

/// Uploads each array by itself. `dictionaries` do not go up again, and are replaced by those that these arrays have.
pub(crate) fn upload(
    arrays: &[&dyn Array],
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>, Failure> {
    let mut levels = Vec::with_capacity(arrays.len());
    for (index, array) in arrays.iter().enumerate() {
        let (data, data_type) = (array.to_data(), array.data_type());
        let mut plan = || {
            check_type(data_type)?;
            levels.push(Level::new(data_type, false)?);
            levels[index].append(&[(&data, (0..data.len()).into())])
        };
        plan().map_err(Failure::in_array(index))?;
    }
    finish(levels, Sent::default(), false, dictionaries, ctx, out)
}

/// Uploads the chunks of a column as one array. See [`upload`] for `dictionaries`.
pub(crate) fn upload_chunks(
    field: &Field,
    chunks: &[ArrayRef],
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut level = level_of(field, None)?;
    append(&mut level, chunks)?;
    finish_column(field, level, Sent::default(), dictionaries, ctx, out)
}

/// As [`upload_chunks`], for chunks that take time to get, and have this many `rows` in all. What has a known size goes up
/// while the next step is got.
pub(crate) fn upload_in_steps(
    field: &Field,
    rows: usize,
    steps: impl Iterator<Item = Result<Vec<ArrayRef>>> + Send,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let (mut level, mut sent) = (level_of(field, Some(rows))?, Sent::default());
    let plan = |levels: &mut [Level], chunks: Vec<ArrayRef>| append(&mut levels[0], &chunks);
    let send = |sent: &mut Sent| sent.send(ctx, out);
    overlap(slice::from_mut(&mut level), &mut sent, |target| target.final_size.is_some(), steps, plan, send)?;
    finish_column(field, level, sent, &mut Uploaded::default(), ctx, out)
}

fn finish_column(
    field: &Field,
    level: Level,
    sent: Sent,
    dictionaries: &mut Uploaded,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let mut array =
        finish(vec![level], sent, false, dictionaries, ctx, out).map_err(Failure::into_error)?.swap_remove(0);
    array.take_order_from(field);
    Ok(array)
}

/// Plans each of `steps`. While another thread gets and plans one, this thread sends what `goes_early` picks of the one before.
///
/// If `steps` knows which is its last, that one is left for [`finish`]. So a small table needs no thread.
fn overlap<Step>(
    levels: &mut [Level],
    sent: &mut Sent,
    goes_early: fn(&Target) -> bool,
    mut steps: impl Iterator<Item = Result<Step>> + Send,
    mut plan: impl FnMut(&mut [Level], Step) -> Result<()> + Send,
    mut send: impl FnMut(&mut Sent) -> Result<()>,
) -> Result<()> {
    let mut plan_next = |levels: &mut [Level]| {
        let Some(step) = steps.next().transpose()? else { return Ok(false) };
        plan(levels, step).map(|()| steps.size_hint().1 != Some(0))
    };
    let mut has_more = plan_next(levels)?;
    while has_more {
        let mut targets = Vec::new();
        levels.iter_mut().for_each(|level| level.find_targets(goes_early, &mut targets));
        sent.take_from(targets);
        has_more = thread::scope(|scope| {
            let planner = thread::Builder::new().name("cuarrow-plan".into()).stack_size(STACK_SIZE);
            let planner = planner.spawn_scoped(scope, || plan_next(levels)).or_io("cannot start a thread")?;
            send(sent).and(planner.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
    }
    Ok(())
}

fn level_of(field: &Field, rows: Option<usize>) -> Result<Level> {
    check_type(field.data_type())?;
    let mut level = Level::of(field)?;
    rows.into_iter().for_each(|rows| level.expect_rows(rows));
    Ok(level)
}

fn append(level: &mut Level, chunks: &[ArrayRef]) -> Result<()> {
    let data: Vec<_> = chunks.iter().map(|chunk| chunk.to_data()).collect();
    if let Some(other) = data.iter().map(|chunk| chunk.data_type()).find(|&own| own != &level.data_type) {
        return Err(mismatch(format!("a chunk is {other}, where {} is expected", level.data_type)));
    }
    level.append(&data.iter().map(|chunk| (chunk, (0..chunk.len()).into())).collect::<Vec<_>>())
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

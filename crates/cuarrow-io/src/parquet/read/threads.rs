//! The threads that decode a table ahead of its reader.
//!
//! A thread always takes the task whose next row comes first. The window is the number of decoded bytes that may wait
//! for the reader. Threads pause while it is full, unless the reader is waiting for their task.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use cuarrow_base::{Condvar, ForkGeneration, Mutex, WORKER_STACK_SIZE, core_count};
use cuarrow_memory::{IoContext, Result, check_not_forked};

use super::groups::RowGroup;
use super::table::Table;
use super::task::{DecodedChunk, Task};

/// The range of a step's size. Smaller steps cost too much to hand out, and larger steps do not fit the CPU's cache.
const STEP_BYTES: std::ops::RangeInclusive<usize> = 16 << 10..=1 << 20;

pub(super) struct DecoderThreads {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    generation: ForkGeneration,
}

struct Shared {
    table: Arc<Table>,
    window: usize,
    step_bytes: usize,
    state: Mutex<State>,
    has_work: Condvar,
    has_rows: Condvar,
}

struct State {
    /// The row groups that have no tasks yet, in reverse order.
    groups: Vec<Arc<RowGroup>>,
    /// The tasks that no thread is running, by their next row and their column.
    tasks: BTreeMap<(usize, usize), Task>,
    /// The decoded chunks, by their first row and their column. An error takes the place of rows that could not be
    /// decoded.
    decoded: HashMap<(usize, usize), Result<DecodedChunk>>,
    /// The size of the decoded chunks, and of the steps that are running.
    bytes: usize,
    /// The row and the column that the reader is waiting for.
    awaited: Option<(usize, usize)>,
    idle_threads: usize,
    is_stopped: bool,
}

impl DecoderThreads {
    /// Starts the threads. `window_per_core` is how many bytes each thread may decode ahead of the reader.
    pub(super) fn start(
        table: Arc<Table>,
        groups: Vec<Arc<RowGroup>>,
        window_per_core: usize,
    ) -> Result<Self> {
        let (cores, columns) = (core_count(), table.columns.len());
        let steps = groups.iter().map(|group| columns.saturating_mul(1 + (group.wanted.len() >> 16)));
        let (count, window) = (cores.min(steps.fold(0, usize::saturating_add)), cores * window_per_core);
        let state = State {
            groups: groups.into_iter().rev().collect(),
            tasks: BTreeMap::new(),
            decoded: HashMap::new(),
            bytes: 0,
            awaited: None,
            idle_threads: 0,
            is_stopped: false,
        };
        let shared = Shared {
            table,
            window,
            step_bytes: (window / columns.max(1)).clamp(*STEP_BYTES.start(), *STEP_BYTES.end()),
            state: Mutex::new(state),
            has_work: Condvar::default(),
            has_rows: Condvar::default(),
        };
        let mut threads =
            Self { shared: Arc::new(shared), handles: Vec::new(), generation: ForkGeneration::current() };
        for _ in 0..count {
            let (shared, thread) =
                (threads.shared.clone(), thread::Builder::new().name("cuarrow-parquet".into()));
            threads.handles.push(
                thread
                    .stack_size(WORKER_STACK_SIZE)
                    .spawn(move || shared.work())
                    .io_context("cannot start a thread")?,
            );
        }
        Ok(threads)
    }

    /// Waits for a column's chunk that starts at `row`, which must be where the column's previous chunk ended.
    pub(super) fn take(&self, row: usize, column: usize) -> Result<DecodedChunk> {
        check_not_forked(self.generation)?;
        let mut state = self.shared.state.lock();
        loop {
            let found = state.decoded.remove(&(row, column));
            state.bytes -= found.iter().flatten().map(|decoded| decoded.bytes).sum::<usize>();
            state.awaited = found.is_none().then_some((row, column));
            if state.idle_threads > 0 && (found.is_none() || state.bytes < self.shared.window) {
                self.shared.has_work.notify_one();
            }
            match found {
                Some(found) => return found,
                None => state = self.shared.has_rows.wait(state, None),
            }
        }
    }
}

impl Drop for DecoderThreads {
    fn drop(&mut self) {
        if !self.generation.is_current() {
            // A forked child does not have these threads, and one of them may have held the lock at the fork.
            return std::mem::forget(std::mem::take(&mut self.handles));
        }
        self.shared.state.lock().is_stopped = true;
        self.shared.has_work.notify_all();
        self.handles.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let Some(task) = self.next_task(&mut state) else {
                state.idle_threads += 1;
                state = self.has_work.wait(state, None);
                state.idle_threads -= 1;
                continue;
            };
            state.bytes += self.step_bytes;
            // There may be work for another thread too.
            if state.idle_threads > 0 {
                self.has_work.notify_one();
            }
            drop(state);
            let (row, column) = (task.row(), task.column);
            let outcome = task.step(&self.table, self.step_bytes);

            state = self.state.lock();
            state.bytes -= self.step_bytes;
            match outcome {
                Ok((decoded, tasks)) => {
                    state.bytes += decoded.iter().map(|decoded| decoded.bytes).sum::<usize>();
                    state
                        .decoded
                        .extend(decoded.into_iter().map(|decoded| ((decoded.row, column), Ok(decoded))));
                    state.tasks.extend(tasks.into_iter().map(|task| ((task.row(), column), task)));
                }
                Err(error) => _ = state.decoded.insert((row, column), Err(error)),
            }
            if state.awaited.is_some_and(|awaited| state.decoded.contains_key(&awaited)) {
                self.has_rows.notify_all();
            }
        }
    }

    fn next_task(&self, state: &mut State) -> Option<Task> {
        let first_row = state.tasks.first_key_value().map_or(usize::MAX, |((row, _), _)| *row);
        if let Some(group) = state.groups.pop_if(|group| group.first_row <= first_row) {
            let task = |column| ((group.first_row, column), Task::new(group.clone(), column));
            state.tasks.extend((0..self.table.columns.len()).map(task));
        }
        let first = state.tasks.first_entry()?;
        let is_awaited = state.awaited.is_some_and(|(row, _)| first.key().0 <= row);
        (is_awaited || state.bytes < self.window).then(|| first.remove())
    }
}

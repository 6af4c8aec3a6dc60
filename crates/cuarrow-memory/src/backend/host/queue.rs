//! A stream on the host device. A job runs at once on the caller's thread, unless earlier work is unfinished.
//! It then joins a backlog that another thread runs, so waits and stalls behave as they do on a GPU.

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard};
use std::{ptr, thread};

use cuarrow_base::{Condvar, Mutex};

use crate::error::{IoContext, Result};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone, Default)]
pub(crate) struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    progress: Condvar,
}

/// While `finished < submitted`, exactly one thread is running the queue's work.
#[derive(Default)]
struct State {
    backlog: VecDeque<Job>,
    submitted: u64,
    finished: u64,
    waiters: usize,
}

#[derive(Clone)]
pub(crate) struct Fence {
    queue: Queue,
    /// The fence is reached when this many of the queue's jobs have finished.
    jobs: u64,
}

impl Queue {
    pub(crate) fn record(&self) -> Fence {
        Fence { queue: self.clone(), jobs: self.0.state.lock().submitted }
    }

    pub(crate) fn wait(&self, fence: &Fence) -> Result<()> {
        if fence.is_reached()? {
            return Ok(());
        }
        let fence = fence.clone();
        self.call_on_host(Box::new(move || fence.block()))
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.record().is_reached()
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.record().synchronize()
    }

    pub(crate) unsafe fn copy(&self, to: usize, from: usize, len: usize) -> Result<()> {
        self.run(move || {
            let (to, from) = (ptr::with_exposed_provenance_mut::<u8>(to), ptr::with_exposed_provenance(from));
            // SAFETY: the caller keeps both ranges valid, distinct and free of conflicting use until the job
            // has run.
            unsafe { ptr::copy_nonoverlapping(from, to, len) }
        });
        Ok(())
    }

    pub(crate) unsafe fn fill(&self, to: usize, byte: u8, len: usize) -> Result<()> {
        // SAFETY: the caller keeps the range valid and free of conflicting use until the job has run.
        self.run(move || unsafe { ptr::with_exposed_provenance_mut::<u8>(to).write_bytes(byte, len) });
        Ok(())
    }

    /// Queues a job that may block, and so must not run on the caller's thread.
    pub(crate) fn call_on_host(&self, job: Job) -> Result<()> {
        let mut state = self.0.state.lock();
        if state.finished == state.submitted {
            self.spawn_runner()?;
        }
        state.submitted += 1;
        state.backlog.push_back(job);
        Ok(())
    }

    /// Runs a job that does not block: at once if the queue is idle, and otherwise after the earlier jobs.
    fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state.lock();
        state.submitted += 1;
        if state.finished + 1 < state.submitted {
            state.backlog.push_back(Box::new(job));
            return;
        }
        drop(state);
        job();
        let more = !self.finish_one().backlog.is_empty();
        if more && self.spawn_runner().is_err() {
            self.run_backlog();
        }
    }

    fn spawn_runner(&self) -> Result<()> {
        let queue = self.clone();
        let runner = thread::Builder::new().name("cuarrow-stream".into()).spawn(move || queue.run_backlog());
        runner.map(drop).io_context("cannot start a thread for a host stream")
    }

    fn run_backlog(&self) {
        let mut next = self.0.state.lock().backlog.pop_front();
        while let Some(job) = next {
            job();
            next = self.finish_one().backlog.pop_front();
        }
    }

    fn finish_one(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        state.finished += 1;
        if state.waiters > 0 {
            self.0.progress.notify_all();
        }
        state
    }
}

impl Fence {
    pub(crate) fn is_reached(&self) -> Result<bool> {
        Ok(self.queue.0.state.lock().finished >= self.jobs)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.block();
        Ok(())
    }

    fn block(&self) {
        let mut state = self.queue.0.state.lock();
        state.waiters += 1;
        while state.finished < self.jobs {
            state = self.queue.0.progress.wait(state, None);
        }
        state.waiters -= 1;
    }
}

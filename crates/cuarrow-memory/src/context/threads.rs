//! Contexts for programs with many threads or many streams.

use std::cell::RefCell;
use std::ops::Deref;

use super::ExecContext;
use crate::defaults::{self, MAX_STREAMS};
use crate::device::Device;
use crate::error::{Error, Result, log_on_error};
use crate::stream::{self, Stream};

thread_local!(static CONTEXTS: RefCell<Vec<ExecContext>> = const { RefCell::new(Vec::new()) });

impl ExecContext {
    /// This thread's context: the default resources, and one of a bounded set of streams.
    ///
    /// A thread always gets the same stream, and takes no lock after its first call. Threads share streams if
    /// there are more of them than [`Defaults::thread_streams`](crate::Defaults::thread_streams). To wait for
    /// this thread's work, [`synchronize`](Self::synchronize) the context.
    pub fn for_thread(device: &Device) -> Result<Self> {
        device.check()?;
        let find = |contexts: &RefCell<Vec<Self>>| {
            contexts.borrow().iter().find(|ctx| ctx.device() == device).cloned()
        };
        if let Ok(Some(ctx)) = CONTEXTS.try_with(find) {
            return Ok(ctx);
        }
        let stream = defaults::installed(device)?.thread_streams.take(1, device)?.swap_remove(0);
        let ctx = Self::builder(device).stream(&stream).build()?;
        // Caching fails only while the thread is exiting. It then no longer matters which stream the thread
        // gets.
        let _ = CONTEXTS.try_with(|contexts| contexts.borrow_mut().push(ctx.clone()));
        Ok(ctx)
    }

    /// Waits for the work queued so far on every [`Stream`] of `device`, dropped and borrowed ones included.
    /// Other libraries' streams are not waited for.
    pub fn synchronize_all(device: &Device) -> Result<()> {
        device.check()?;
        stream::synchronize_all(device)
    }

    /// Creates up to 1,024 contexts on the device's shared side streams. Their work starts after the work
    /// that is already queued on this context.
    ///
    /// The new contexts have this context's resources. They share streams if `count` is above
    /// [`Defaults::side_streams`](crate::Defaults::side_streams). After this call, other defaults can no
    /// longer be installed.
    ///
    /// ```
    /// use cuarrow_memory::{BufferMut, Device, ExecContext};
    ///
    /// let ctx = ExecContext::new(&Device::detect())?;
    /// let sides = ctx.fork(3)?;
    /// let parts: Vec<_> = sides.iter().map(|side| BufferMut::zeroed(64, side, side.temp())).collect();
    /// sides.join()?;
    /// ctx.synchronize()?; // all three have finished
    /// # Ok::<(), cuarrow_memory::Error>(())
    /// ```
    pub fn fork(&self, count: usize) -> Result<Fork> {
        if count > MAX_STREAMS {
            return Err(Error::invalid(format!("a fork may have up to {MAX_STREAMS} sides, not {count}")));
        }
        let streams = defaults::installed(self.device())?.side_streams.take(count, self.device())?;
        let fork_point = self.stream.record_lazily();
        let side = |stream: Stream| stream.wait(&fork_point).map(|()| Self { stream, ..self.clone() });
        Ok(Fork { sides: streams.into_iter().map(side).collect::<Result<_>>()?, parent: self.stream.clone() })
    }
}

/// The contexts from [`ExecContext::fork`], as a slice. Dropping it joins them.
#[derive(Debug)]
pub struct Fork {
    sides: Vec<ExecContext>,
    parent: Stream,
}

impl Fork {
    /// Makes the original context's later work wait for all the work queued on these contexts. The CPU does
    /// not wait.
    pub fn join(mut self) -> Result<()> {
        self.join_sides()
    }

    fn join_sides(&mut self) -> Result<()> {
        self.sides.drain(..).try_for_each(|side| self.parent.wait(&side.stream.record_lazily()))
    }
}

impl Deref for Fork {
    type Target = [ExecContext];

    fn deref(&self) -> &[ExecContext] {
        &self.sides
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        log_on_error(self.join_sides());
    }
}

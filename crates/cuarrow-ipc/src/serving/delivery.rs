//! Turns a sequence of batches into a reply, copying them on the way if the reader needs that.

use std::collections::HashMap;
use std::iter::Peekable;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use cuarrow_base::{Mutex, PerProcess};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::CrossDeviceCopier;
use cuarrow_memory::{Device, ErrorKind, Event, ExecContext, Pool, Result};

use super::Reply;
use super::backpressure::MemoryWait;
use crate::copying::Copying;
use crate::protocol::{BatchSource, DEFAULT_WINDOW, Outgoing, StreamParams};

/// The window for copies in host memory. It is small, because the reader copies each batch again before it takes the
/// next.
const HOST_WINDOW: usize = 2;

/// How batches that are in shareable memory reach one reader.
pub(crate) struct Delivery {
    /// The batches' device.
    pub(crate) device: Device,
    pub(crate) copying: Copying,
    /// The reader's user id, if the batches must be copied to host memory.
    pub(crate) to_host_for: Option<u32>,
    /// The events that must complete before the reader gets any memory.
    pub(crate) preconditions: Vec<Event>,
    /// `Some` if the batches may have been spilled, so that bringing one back can run out of memory.
    pub(crate) memory_wait: Option<MemoryWait>,
}

impl Delivery {
    /// Builds the reply. `schema` is encoded, `batch_at` returns the batch at each of the `positions`, and `guard` is
    /// kept as [`Reply::guard`].
    pub(crate) fn reply(
        self,
        schema: Bytes,
        positions: impl Iterator<Item = usize> + Send + 'static,
        batch_at: impl Fn(usize) -> Result<DeviceRecordBatch> + Send + 'static,
        guard: impl Send + 'static,
    ) -> Result<Reply> {
        let Self { device, mut copying, to_host_for, mut preconditions, mut memory_wait } = self;
        let host_pool = to_host_for.map(host_pool_of).transpose()?;
        let is_to_host = to_host_for.is_some();
        let crossing = |pool: &Arc<Pool>| {
            ExecContext::for_thread(pool.device()).map(|ctx| CrossDeviceCopier::new(&ctx, pool))
        };
        let mut crossing = host_pool.as_ref().map(crossing).transpose()?;
        let is_private = matches!(copying, Copying::Everything { .. });
        let mut describe = move |position: usize| {
            let batch = if is_private { copying.copy(&batch_at(position)?)?.0 } else { batch_at(position)? };
            let batch =
                crossing.as_mut().map(|crossing| crossing.batch(&batch)).transpose()?.unwrap_or(batch);
            let mut outgoing = copying.describe(&batch)?;
            outgoing.prepare(&[])?;
            outgoing.wait_for(std::mem::take(&mut preconditions));
            Ok(outgoing)
        };
        let window = memory_wait.as_ref().map_or(DEFAULT_WINDOW, |memory_wait| memory_wait.window);
        let (device, window) = if is_to_host { (Device::host(), HOST_WINDOW) } else { (device, window) };
        let is_slow = is_private || is_to_host || memory_wait.is_some();
        let attempt = move |position| match &mut memory_wait {
            Some(memory_wait) => memory_wait.retry_if_out_of_memory(describe(position), is_private),
            None => describe(position),
        };
        let source =
            BatchSource { batches: Box::new(Attempts { positions: positions.peekable(), attempt }), is_slow };
        let params = StreamParams { device: device.uuid(), schema, window: window as u32 };
        Ok(Reply { params, source, guard: Box::new((guard, host_pool)) })
    }
}

/// Calls `attempt` for each position. If the result is [`ErrorKind::Busy`], the next call tries the same position
/// again.
struct Attempts<P: Iterator, F> {
    positions: Peekable<P>,
    attempt: F,
}

impl<P: Iterator<Item = usize>, F: FnMut(usize) -> Result<Outgoing>> Iterator for Attempts<P, F> {
    type Item = Result<Outgoing>;

    fn next(&mut self) -> Option<Self::Item> {
        let outcome = (self.attempt)(*self.positions.peek()?);
        self.positions.next_if(|_| !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Busy));
        Some(outcome)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        // Any batch may take any number of attempts.
        let (min, max) = self.positions.size_hint();
        (min, max.filter(|&max| max == 0))
    }
}

/// The pool of host memory for one user's readers that cannot see the GPU. It exists while any of them is reading or
/// holds a batch.
fn host_pool_of(user: u32) -> Result<Arc<Pool>> {
    static POOLS: PerProcess<Mutex<HashMap<u32, Weak<Pool>>>> = PerProcess::new();
    let mut pools = POOLS.get().lock();
    let host = Device::host();
    if let Some(pool) = pools.get(&user).and_then(Weak::upgrade) {
        return Ok(pool);
    }
    let pool = Arc::new(
        Pool::builder(&host).limit(host.total_memory() / 4).name("for readers with no GPU").build()?,
    );
    pools.insert(user, Arc::downgrade(&pool));
    Ok(pool)
}

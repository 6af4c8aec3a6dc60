//! Making a stream of some batches, in the way that its reader needs.

use std::collections::HashMap;
use std::iter::Peekable;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use cuarrow_base::{Mutex, PerProcess};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_column::parts::Crossing;
use cuarrow_memory::{Device, ErrorKind, Event, ExecContext, Pool, Result};

use super::Reply;
use super::pressure::Patience;
use crate::copying::Copying;
use crate::protocol::{DEFAULT_WINDOW, Feed, Outgoing, Terms};

/// Copies on the host are kept few, since a reader copies each again before it takes the next.
const HOST_WINDOW: usize = 2;

/// How batches that are in shareable memory get to one reader.
pub(crate) struct Route {
    /// The batches' device.
    pub(crate) device: Device,
    pub(crate) copying: Copying,
    /// The reader's user, if they must end up in host memory.
    pub(crate) to_host_for: Option<u32>,
    /// What must complete before the reader gets any memory.
    pub(crate) preconditions: Vec<Event>,
    /// If the batches may have been spilled.
    pub(crate) patience: Option<Patience>,
}

impl Route {
    /// `schema` is encoded. `make` gives the batch at each of the `positions`. `place` is as in [`Reply`].
    pub(crate) fn reply(
        self,
        schema: Bytes,
        positions: impl Iterator<Item = usize> + Send + 'static,
        make: impl Fn(usize) -> Result<DeviceRecordBatch> + Send + 'static,
        place: impl Send + 'static,
    ) -> Result<Reply> {
        let Self { device, mut copying, to_host_for, mut preconditions, mut patience } = self;
        let (host_pool, is_to_host) = (to_host_for.map(host_pool_of).transpose()?, to_host_for.is_some());
        let crossing =
            |pool: &Arc<Pool>| ExecContext::for_thread(pool.device()).map(|ctx| Crossing::new(&ctx, pool));
        let mut crossing = host_pool.as_ref().map(crossing).transpose()?;
        let is_private = matches!(copying, Copying::Everything { .. });
        let mut describe = move |position: usize| {
            let batch = if is_private { copying.copy(&make(position)?)?.0 } else { make(position)? };
            let batch =
                crossing.as_mut().map(|crossing| crossing.batch(&batch)).transpose()?.unwrap_or(batch);
            let mut outgoing = copying.describe(&batch)?;
            outgoing.prepare(&[])?;
            outgoing.wait_for(std::mem::take(&mut preconditions));
            Ok(outgoing)
        };
        let window = patience.as_ref().map_or(DEFAULT_WINDOW, |patience| patience.window);
        let (device, window) = if is_to_host { (Device::host(), HOST_WINDOW) } else { (device, window) };
        let is_slow = is_private || is_to_host || patience.is_some();
        let attempt = move |position| match &mut patience {
            Some(patience) => patience.judge(describe(position), is_private),
            None => describe(position),
        };
        let feed = Feed { batches: Box::new(Attempts { positions: positions.peekable(), attempt }), is_slow };
        let terms = Terms { device: device.uuid(), schema, window: window as u32 };
        Ok(Reply { terms, feed, place: Box::new((place, host_pool)) })
    }
}

/// Makes the batch at each position, and stays at one for as long as that is [`ErrorKind::Busy`].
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
        let (least, most) = self.positions.size_hint();
        (least, most.filter(|&most| most == 0))
    }
}

/// The host memory for one user's readers that cannot see the GPU. It lasts while any of them reads or holds a batch.
fn host_pool_of(user: u32) -> Result<Arc<Pool>> {
    static POOLS: PerProcess<Mutex<HashMap<u32, Weak<Pool>>>> = PerProcess::new();
    let (mut pools, host) = (POOLS.get().lock(), Device::host());
    if let Some(pool) = pools.get(&user).and_then(Weak::upgrade) {
        return Ok(pool);
    }
    let pool = Arc::new(
        Pool::builder(&host).limit(host.total_memory() / 4).name("for readers with no GPU").build()?,
    );
    pools.insert(user, Arc::downgrade(&pool));
    Ok(pool)
}

//! Moving entries between the device, the host and the file.
//!
//! The ledger is never locked during a copy, a write or a free. A thread that brings an entry back may wait for threads
//! that are spilling. While a spilling thread copies, it waits only for the device and the disk. When it frees, it may
//! run a user's resource, which could wait for anything, so other threads wait for that stage only briefly.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use cuarrow_base::{Condvar, ForkGeneration, Mutex, Size};
use cuarrow_memory::{
    Buffer, BufferMut, Error, ErrorKind, ExecContext, MakeRoom, Pool, Resource, Result, check_not_forked,
};

use super::file::SpillFile;
use super::flat::FlatColumns;
use super::host::{HostMemory, HostPages};
use super::image::ImageWriter;
use super::ledger::{Id, Ledger, Pages, Spilled};
use crate::location::Location;

/// After this many failures, a call to `spill` writes no more entries. With a full disk, it would otherwise try every
/// batch.
const MAX_FAILURES: usize = 4;

/// How long to wait for another thread that has finished copying, and only has to free what it spilled.
const FREEING_TIMEOUT: Duration = Duration::from_secs(1);

/// Counts the spills of all stores, to give each a number.
static SPILLS: AtomicU64 = AtomicU64::new(0);
thread_local!(static LAST_SPILL_REPORTED: Cell<u64> = const { Cell::new(0) });

/// The state of a store, which its clones and its batches share.
pub(super) struct Mover {
    pub(super) pool: Pool,
    pub(super) host: Arc<HostMemory>,
    pub(super) file: Option<Arc<SpillFile>>,
    pub(super) ledger: Mutex<Ledger>,
    /// Notified when a spill or a load ends.
    changed: Condvar,
    /// Contexts that no spill is using. Each spill takes one, or makes a new one.
    idle_contexts: Mutex<Vec<ExecContext>>,
    pub(super) generation: ForkGeneration,
}

/// A guard that changes the ledger and wakes the waiting threads when it is dropped, even if a user's resource has
/// panicked.
struct LedgerGuard<'a, F: FnMut(&mut Ledger)>(&'a Mover, F);

impl<F: FnMut(&mut Ledger)> Drop for LedgerGuard<'_, F> {
    fn drop(&mut self) {
        (self.1)(&mut self.0.ledger.lock());
        self.0.changed.notify_all();
    }
}

impl Mover {
    pub(super) fn new(pool: Pool, host_limit: usize, file: Option<Arc<SpillFile>>) -> Self {
        Self {
            host: HostMemory::new(pool.device(), host_limit),
            pool,
            file,
            ledger: Mutex::default(),
            changed: Condvar::default(),
            idle_contexts: Mutex::default(),
            generation: ForkGeneration::current(),
        }
    }

    /// Spills until `bytes` of the device's memory are freed, or nothing more can be spilled. Returns the bytes freed
    /// and, if they are too few, the first failure.
    pub(super) fn spill(&self, bytes: usize) -> (usize, Result<()>) {
        let (mut freed, mut failures) = (0, Vec::new());
        while freed < bytes {
            match self.spill_one(failures.len() < MAX_FAILURES) {
                Ok(Some(more)) => freed += more,
                Ok(None) => return (freed, failures.into_iter().next().map_or(Ok(()), Err)),
                Err(error) => failures.push(error),
            }
        }
        (freed, Ok(()))
    }

    /// Spills the next entry, if there is one, and returns the bytes that this freed.
    fn spill_one(&self, may_write: bool) -> Result<Option<usize>> {
        let (mut ledger, this_thread) = (self.ledger.lock(), thread::current().id());
        let Some(id) = ledger.next_to_spill(may_write) else { return Ok(None) };
        ledger.spilling_threads.push(this_thread);
        let entry = ledger.entry(id);
        let (unwritten, last_use) =
            (entry.resident().filter(|_| entry.spilled.is_none()).cloned(), entry.last_use);
        let (evicted, freed) = if unwritten.is_some() {
            ledger.update(id, |entry| entry.is_being_written = true);
            ledger.copying += 1;
            (None, 0)
        } else {
            ledger.evict(id)
        };
        drop(ledger);
        let has_succeeded = Cell::new(false);
        let _ended = LedgerGuard(self, |ledger| {
            let position = ledger.spilling_threads.iter().position(|&spiller| spiller == this_thread);
            position.map(|position| ledger.spilling_threads.swap_remove(position));
            if has_succeeded.get() {
                ledger.last_spill = SPILLS.fetch_add(1, Ordering::Relaxed) + 1;
            }
        });
        drop(evicted);
        let freed = unwritten.map_or(Ok(freed), |flat| self.write_and_evict(id, &flat, last_use))?;
        has_succeeded.set(true);
        Ok(Some(freed))
    }

    /// Copies an entry off the device, and evicts it. If the entry has been used since `last_use`, it stays resident
    /// too.
    fn write_and_evict(&self, id: Id, flat: &FlatColumns, last_use: u64) -> Result<usize> {
        let _written = LedgerGuard(self, |ledger| {
            ledger.update(id, |entry| entry.is_being_written = false);
            ledger.copying -= 1;
        });
        // An entry that fails goes to the back of the queue, so that it does not block the others.
        let spilled = self.write(flat).inspect_err(|_| self.ledger.lock().touch(id))?;
        let (spilled, mut ledger) = (Arc::new(spilled), self.ledger.lock());
        let is_unused = ledger.update(id, |entry| {
            entry.spilled = Some(spilled.clone());
            entry.last_use == last_use
        });
        // `flat` outlives the lock, so nothing is freed under it.
        Ok(if is_unused == Some(true) { ledger.evict(id).1 } else { 0 })
    }

    /// Copies columns to host memory or, if that fails, to the file.
    fn write(&self, flat: &FlatColumns) -> Result<Spilled> {
        let idle = self.idle_contexts.lock().pop();
        let ctx =
            idle.map_or_else(|| ExecContext::builder(self.pool.device()).temp(&self.pool).build(), Ok)?;
        let spilled = ImageWriter::of(flat, &ctx).and_then(|writer| {
            let pages = match (self.write_to_host(&writer, &ctx), &self.file) {
                (Err(_), Some(file)) => Pages::File(file.write(staged_pages(&writer, &ctx))?),
                (on_host, _) => Pages::Host(on_host?),
            };
            Ok(Spilled { image: Arc::new(writer.image), pages })
        });
        self.idle_contexts.lock().push(ctx);
        spilled
    }

    fn write_to_host(&self, writer: &ImageWriter, ctx: &ExecContext) -> Result<HostPages> {
        let (len, limit) = (writer.image.len, self.host.limit);
        loop {
            if let Some(pages) = self.host.write(writer, ctx)? {
                return Ok(pages);
            }
            if len > limit || !self.free_host_memory()? {
                let message = format!(
                    "cannot spill {} within the host limit of {}, of which batches take {}: raise the limit, or give the \
                     store a folder",
                    Size(len),
                    Size(limit),
                    Size(self.ledger.lock().report().host_bytes)
                );
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
        }
    }

    /// Drops the host copy of a resident entry, or else moves a host copy to the file. Returns false if neither can be
    /// done.
    fn free_host_memory(&self) -> Result<bool> {
        let mut ledger = self.ledger.lock();
        let Some(id) = ledger.next_to_leave_host() else { return Ok(false) };
        let Some(old) = ledger.entry(id).spilled.clone() else { return Ok(false) };
        if ledger.entry(id).resident().is_some() {
            ledger.update(id, |entry| entry.spilled = None);
            drop(ledger);
            return Ok(true);
        }
        let (Some(file), Pages::Host(pages)) = (&self.file, &old.pages) else { return Ok(false) };
        ledger.update(id, |entry| entry.is_being_written = true);
        drop(ledger);
        let _written =
            LedgerGuard(self, |ledger| _ = ledger.update(id, |entry| entry.is_being_written = false));
        let pages = file.write(old.image.pages().enumerate().map(|(index, _)| pages.page(index)))?;
        let new = Arc::new(Spilled { image: old.image.clone(), pages: Pages::File(pages) });
        self.ledger.lock().update(id, |entry| entry.spilled = Some(new.clone()));
        Ok(true)
    }

    /// An entry's buffers on the device, or at least the buffers of `columns`.
    ///
    /// If `stays_resident` is set, `columns` must be all the columns. A spilled entry then becomes resident, at the
    /// location that `locate` gives.
    pub(super) fn load(
        &self,
        (id, columns): (Id, &[usize]),
        stays_resident: bool,
        locate: impl FnOnce(&FlatColumns) -> Option<Location>,
        ctx: &ExecContext,
        out: &Resource,
    ) -> Result<Arc<FlatColumns>> {
        let (mut ledger, this_thread) = (self.ledger.lock(), thread::current().id());
        // If several threads ask at once, one copies and the others wait. But a user's resource may call this from a
        // thread that is spilling. That thread must not wait, since the loader may be waiting for its spill.
        while ledger.entry(id).loading_thread.is_some_and(|loading_thread| loading_thread != this_thread)
            && stays_resident
            && !ledger.spilling_threads.contains(&this_thread)
        {
            ledger = self.changed.wait(ledger, None);
        }
        ledger.touch(id);
        let spilled = match (ledger.entry(id).resident(), &ledger.entry(id).spilled) {
            (Some(flat), _) => return Ok(flat.clone()),
            (None, spilled) => spilled.clone().expect("an entry that is not resident has been spilled"),
        };
        if stays_resident {
            ledger.update(id, |entry| entry.loading_thread = Some(this_thread));
        }
        drop(ledger);
        let _loaded = stays_resident
            .then(|| LedgerGuard(self, |ledger| _ = ledger.update(id, |entry| entry.loading_thread = None)));
        let page = |index| match &spilled.pages {
            Pages::Host(pages) => pages.page(index),
            Pages::File(pages) => pages.page(index, ctx),
        };
        let flat = Arc::new(spilled.image.load_columns(columns, page, ctx, out)?);
        if stays_resident {
            let location = locate(&flat);
            self.ledger.lock().make_resident(id, &flat, location);
        }
        Ok(flat)
    }
}

/// The pages of an image, each copied to staging memory when it is asked for.
fn staged_pages(writer: &ImageWriter, ctx: &ExecContext) -> impl Iterator<Item = Result<Buffer>> {
    writer.image.pages().map(move |page| {
        // SAFETY: `fill` writes every byte, and the memory is dropped unread if it fails.
        #[allow(unsafe_code)]
        let memory = unsafe { BufferMut::uninit(page.len(), ctx, ctx.staging()) }?;
        let mut pages = [(page, memory)];
        writer.fill(&mut pages, ctx)?;
        let [(_, memory)] = pages;
        Ok(memory.freeze())
    })
}

impl MakeRoom for Mover {
    fn make_room(&self, bytes: usize) -> Result<bool> {
        check_not_forked(self.generation)?;
        let (_, outcome) = self.spill(bytes);
        // Another thread's spill makes room too, whether it is still running or has ended since the pool was found
        // full. So every spill that this thread has not yet reported to the pool is a reason to try the allocation
        // again.
        let (mut ledger, this_thread) = (self.ledger.lock(), thread::current().id());
        let mut freeing_since = None;
        while ledger.last_spill <= LAST_SPILL_REPORTED.get() {
            freeing_since = freeing_since.or_else(|| Some(Instant::now())).filter(|_| ledger.copying == 0);
            let is_stuck = freeing_since.is_some_and(|since| since.elapsed() >= FREEING_TIMEOUT);
            if is_stuck
                || ledger.spilling_threads.is_empty()
                || ledger.spilling_threads.contains(&this_thread)
            {
                return outcome.and_then(|()| match ledger.resident_count() {
                    0 => Ok(false),
                    _ => Err(Error::new(
                        ErrorKind::OutOfMemory,
                        "every batch that the spill store has on the device is still held: drop your own after `put`, and each \
                         result of `get` after use",
                    )),
                });
            }
            ledger = self.changed.wait(ledger, Some(FREEING_TIMEOUT));
        }
        LAST_SPILL_REPORTED.set(ledger.last_spill);
        Ok(true)
    }
}

//! The spill store's pinned host memory. Pinning memory takes ten times as long as filling it, so a freed page is kept
//! for reuse.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use cuarrow_base::Mutex;
use cuarrow_memory::{Buffer, BufferMut, Device, ExecContext, PinnedPool, Result};

use super::image::ImageWriter;

pub(super) struct HostMemory {
    pub(super) limit: usize,
    pinned: PinnedPool,
    state: Mutex<State>,
}

/// `used_bytes` and `spare_bytes` add up to no more than the limit.
#[derive(Default)]
struct State {
    used_bytes: usize,
    spare_bytes: usize,
    /// The pages that are kept for reuse, by size.
    spare: BTreeMap<usize, Vec<BufferMut>>,
}

impl State {
    /// Takes the smallest spare page that has from `min_len` to `max_len` bytes.
    fn take_spare(&mut self, min_len: usize, max_len: usize) -> Option<BufferMut> {
        let (&len, pages) = self.spare.range_mut(min_len..=max_len).next()?;
        let page = pages.pop();
        if pages.is_empty() {
            self.spare.remove(&len);
        }
        self.spare_bytes -= len;
        page
    }
}

impl HostMemory {
    pub(super) fn new(device: &Device, limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, pinned: PinnedPool::new(device), state: Mutex::default() })
    }

    /// The bytes that are in use, plus those that are kept for reuse.
    pub(super) fn held_bytes(&self) -> usize {
        let state = self.state.lock();
        state.used_bytes + state.spare_bytes
    }

    /// Unpins the memory that is not in use, and returns its size.
    pub(super) fn trim(&self) -> Result<usize> {
        let mut state = self.state.lock();
        let (spare, bytes) = (mem::take(&mut state.spare), mem::take(&mut state.spare_bytes));
        drop(state);
        drop(spare);
        self.pinned.trim().map(|_| bytes)
    }

    /// Copies an image to pinned memory. Gives `None` if the limit leaves no room for it.
    pub(super) fn write(
        self: &Arc<Self>,
        writer: &ImageWriter,
        ctx: &ExecContext,
    ) -> Result<Option<HostPages>> {
        let (image, mut state) = (&writer.image, self.state.lock());
        let Some(mut slack) = (self.limit - state.used_bytes).checked_sub(image.len) else { return Ok(None) };
        let (mut reused, mut unwanted) = (Vec::new(), Vec::new());
        for page in image.pages() {
            let spare = state.take_spare(page.len(), page.len() + slack.min(page.len() / 4));
            slack -= spare.as_ref().map_or(0, |spare| spare.len() - page.len());
            reused.push((page, spare));
        }
        let bytes = self.limit - state.used_bytes - slack;
        state.used_bytes += bytes;
        while state.spare_bytes > slack {
            unwanted.extend(state.take_spare(0, usize::MAX));
        }
        drop(state);
        drop(unwanted);

        let mut written = HostPages { pages: Vec::new(), bytes, memory: self.clone() };
        let mut pages = Vec::with_capacity(reused.len());
        for (page, spare) in reused {
            // SAFETY: `fill` writes the page's bytes, and no other bytes of this memory are read.
            #[allow(unsafe_code)]
            let memory =
                spare.map_or_else(|| unsafe { BufferMut::uninit(page.len(), ctx, &self.pinned) }, Ok)?;
            pages.push((page, memory));
        }
        writer.fill(&mut pages, ctx)?;
        written.pages = pages.into_iter().map(|(page, memory)| (memory.freeze(), page.len())).collect();
        // Synchronising marks the pages as written, so that no reader waits for later work on this stream.
        ctx.synchronize().map(|()| Some(written))
    }
}

/// An [image](super::image) in pinned memory. Dropping it makes its pages spare.
pub(super) struct HostPages {
    /// Each page's memory, and the number of its bytes that the page fills.
    pages: Vec<(Buffer, usize)>,
    bytes: usize,
    memory: Arc<HostMemory>,
}

impl HostPages {
    pub(super) fn page(&self, index: usize) -> Result<Buffer> {
        self.pages[index].0.slice(0, self.pages[index].1)
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        let pages: Vec<_> = self.pages.drain(..).filter_map(|(memory, _)| memory.into_mut().ok()).collect();
        let mut state = self.memory.state.lock();
        state.used_bytes -= self.bytes;
        for page in pages {
            state.spare_bytes += page.len();
            state.spare.entry(page.len()).or_default().push(page);
        }
    }
}

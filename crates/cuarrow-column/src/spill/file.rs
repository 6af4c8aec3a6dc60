//! The spill store's one file. The file has no name, so it disappears with the process, however the process ends.

use std::fs::{File, Permissions};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuarrow_base::{Count, Mutex, Size};
use cuarrow_memory::{Buffer, BufferMut, Error, ErrorKind, ExecContext, IoContext, Result};
use range_alloc::RangeAllocator;
use rustix::fs::{FallocateFlags, fallocate};

/// Each page takes whole blocks of this size, since a file system cannot free part of a block.
const BLOCK_BYTES: usize = 4096;

pub(super) struct SpillFile {
    file: File,
    /// How errors name the file.
    name: String,
    space: Mutex<RangeAllocator<usize>>,
    held_bytes: AtomicUsize,
}

impl SpillFile {
    pub(super) fn create(folder: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder)
            .and_then(|file| file.set_permissions(Permissions::from_mode(0o600)).map(|()| file))
            .io_context(format_args!(
                "cannot make a spill file in {folder:?}, which must be a folder that can be written"
            ))?;
        let name = format!("the spill file /proc/{}/fd/{} in {folder:?}", process::id(), file.as_raw_fd());
        let space = Mutex::new(RangeAllocator::new(0..isize::MAX as usize));
        Ok(Arc::new(Self { file, name, space, held_bytes: AtomicUsize::new(0) }))
    }

    /// The space that pages take on the disk.
    pub(super) fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    /// Writes pages, which are in pinned memory. After an error, their space is free again.
    pub(super) fn write(self: &Arc<Self>, pages: impl Iterator<Item = Result<Buffer>>) -> Result<FilePages> {
        let mut written = FilePages { pages: Vec::new(), file: self.clone() };
        for page in pages {
            let page = page?;
            let bytes = page.as_host_slice()?;
            let attempt = || format!("cannot write {} to {}", Size(bytes.len()), self.name);
            let blocks = self.space.lock().allocate_range(bytes.len().next_multiple_of(BLOCK_BYTES));
            let blocks = blocks.map_err(|_| Error::new(ErrorKind::Io, attempt() + ": it is full"))?;
            self.held_bytes.fetch_add(blocks.len(), Ordering::Relaxed);
            let start = blocks.start as u64;
            written.pages.push(Page { blocks, len: bytes.len(), checksum: crc32fast::hash(bytes) });
            self.file.write_all_at(bytes, start).io_context(attempt())?;
        }
        Ok(written)
    }
}

struct Page {
    blocks: Range<usize>,
    len: usize,
    checksum: u32,
}

/// An [image](super::image) in the file. Dropping it frees its space.
pub(super) struct FilePages {
    pages: Vec<Page>,
    file: Arc<SpillFile>,
}

impl FilePages {
    /// Reads a page into staging memory, and verifies its checksum.
    pub(super) fn page(&self, index: usize, ctx: &ExecContext) -> Result<Buffer> {
        let (Page { blocks, len, checksum }, SpillFile { file, name, .. }) =
            (&self.pages[index], &*self.file);
        // SAFETY: the read writes every byte, and the memory is dropped unread if it fails.
        #[allow(unsafe_code)]
        let mut page = unsafe { BufferMut::uninit(*len, ctx, ctx.staging()) }?;
        let (bytes, place) =
            (page.as_host_slice_mut()?, format!("{} at byte {}", Size(*len), Count(blocks.start)));
        file.read_exact_at(bytes, blocks.start as u64)
            .io_context(format_args!("cannot read {place} of {name}"))?;
        if crc32fast::hash(bytes) != *checksum {
            let message = format!(
                "{name} is damaged: the {place} are not what was written. Load the batch again from its source"
            );
            return Err(Error::new(ErrorKind::InvalidData, message));
        }
        Ok(page.freeze())
    }
}

impl Drop for FilePages {
    fn drop(&mut self) {
        let SpillFile { file, space, held_bytes, .. } = &*self.file;
        for Page { blocks, .. } in self.pages.drain(..) {
            // A file system that cannot make holes keeps the blocks, and later pages reuse them.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            _ = fallocate(file, hole, blocks.start as u64, blocks.len() as u64);
            held_bytes.fetch_sub(blocks.len(), Ordering::Relaxed);
            space.lock().free_range(blocks);
        }
    }
}

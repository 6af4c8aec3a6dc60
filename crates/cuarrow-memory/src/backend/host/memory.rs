//! The host device's memory: address ranges and shareable memory from Linux, and plain blocks from the system
//! allocator.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;

use cuarrow_base::MIB;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::capacity::commit;
use crate::allocation::ALIGNMENT;
use crate::error::{Error, ErrorKind, IoContext, Result};

const INACCESSIBLE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Memory that lasts while it is open or mapped in any process.
pub(crate) struct Memfd(OwnedFd);

impl Memfd {
    pub(crate) fn export(&self) -> Result<OwnedFd> {
        self.0.try_clone().io_context("cannot export a chunk")
    }
}

fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn checked<T>(result: Result<T, Errno>, attempt: &str) -> Result<T> {
    match result {
        Err(errno @ (Errno::NOMEM | Errno::NOSPC)) => {
            Err(Error::new(ErrorKind::OutOfMemory, attempt).with_source(errno))
        }
        other => other.io_context(attempt),
    }
}

pub(crate) fn reserve(len: usize) -> Result<usize> {
    // SAFETY: the kernel picks addresses that nothing else uses.
    let range = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), INACCESSIBLE) };
    checked(range, "cannot reserve addresses").map(|range| range.expose_provenance())
}

pub(crate) unsafe fn unreserve(address: usize, len: usize) -> Result<()> {
    // SAFETY: the caller owns the range, and nothing is mapped in it.
    checked(unsafe { mm::munmap(pointer(address), len) }, "cannot free addresses")
}

unsafe fn map(address: usize, len: usize, access: ProtFlags, file: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the caller owns the range and has nothing mapped in it, so `FIXED` replaces nothing in use.
    let mapped =
        unsafe { mm::mmap(pointer(address), len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0) };
    checked(mapped, "cannot map a chunk").map(drop)
}

pub(crate) unsafe fn map_new(address: usize, len: usize) -> Result<Memfd> {
    let file = fs::memfd_create("cuarrow-chunk", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    let file = checked(file, "cannot create a chunk")?;
    checked(fs::ftruncate(&file, len as u64), "cannot size a chunk")?;
    commit(len, || allocate_pages(&file, len))?;
    // A peer that read a truncated file would get SIGBUS, so peers refuse a file that can shrink.
    checked(fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW), "cannot seal a chunk")?;
    // SAFETY: the caller's promise.
    unsafe { map(address, len, ProtFlags::READ | ProtFlags::WRITE, file.as_fd()) }?;
    // This seal forbids any further writable mapping. Linux lacks it before 5.1, and peers do not require it.
    let _ = fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE);
    Ok(Memfd(file))
}

fn allocate_pages(file: &OwnedFd, len: usize) -> Result<()> {
    // A signal undoes a whole `fallocate`, so each call is kept short enough to finish between a profiler's
    // signals.
    (0..len).step_by(MIB).try_for_each(|offset| {
        let take =
            || fs::fallocate(file, FallocateFlags::empty(), offset as u64, MIB.min(len - offset) as u64);
        // Some sandboxes lack the call, and count the pages only as they are used.
        let taken =
            retry_on_intr(take).or_else(|errno| if errno == Errno::OPNOTSUPP { Ok(()) } else { Err(errno) });
        checked(taken, "cannot take a chunk's pages")
    })
}

pub(crate) unsafe fn map_imported(address: usize, len: usize, file: BorrowedFd<'_>) -> Result<()> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Error::invalid("the descriptor is not a memfd sealed against shrinking"));
    }
    let size = checked(fs::fstat(file), "cannot read a chunk's size")?.st_size;
    if (size as usize) < len {
        return Err(Error::invalid(format!("the descriptor holds {size} bytes, not {len}")));
    }
    // SAFETY: the caller's promise.
    unsafe { map(address, len, ProtFlags::READ, file) }
}

pub(crate) unsafe fn unmap(address: usize, len: usize) -> Result<()> {
    let flags = INACCESSIBLE | MapFlags::FIXED;
    // SAFETY: the caller owns the mapping, and nothing uses it. Mapping over it keeps the addresses reserved.
    let replaced = unsafe { mm::mmap_anonymous(pointer(address), len, ProtFlags::empty(), flags) };
    checked(replaced, "cannot unmap a chunk").map(drop)
}

fn layout(len: usize) -> Result<Layout> {
    Layout::from_size_align(len.max(1), ALIGNMENT).map_err(|_| allocation_refused())
}

fn allocation_refused() -> Error {
    Error::new(ErrorKind::OutOfMemory, "the system allocator refused")
}

pub(crate) fn allocate(len: usize) -> Result<usize> {
    // SAFETY: the layout is not empty.
    let memory = unsafe { alloc::alloc(layout(len)?) };
    if memory.is_null() {
        return Err(allocation_refused());
    }
    let touch_pages = || {
        for offset in (0..len).step_by(rustix::param::page_size()).chain(len.checked_sub(1)) {
            // SAFETY: the byte lies in the new block, which nothing else has seen.
            unsafe { memory.add(offset).write_volatile(0) };
        }
        Ok(())
    };
    let address = memory.expose_provenance();
    // SAFETY: the block was just allocated with this length, and is not used after the error.
    commit(len, touch_pages).map(|()| address).inspect_err(|_| _ = unsafe { free(address, len) })
}

pub(crate) unsafe fn free(address: usize, len: usize) -> Result<()> {
    // SAFETY: the caller passes what `allocate` returned, with its length.
    unsafe { alloc::dealloc(pointer(address).cast(), layout(len)?) };
    Ok(())
}

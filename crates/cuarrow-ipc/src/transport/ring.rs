//! Frames through shared memory. `format/ring.md` specifies it.
//!
//! Each end writes only its own ring, and maps the peer's read-only. The peer's may change at any moment, so it is read
//! only by atomic loads, and a frame is copied out before anything looks at it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::{hint, slice};

use cuarrow_memory::IoContext;
use cuarrow_memory::Result;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::protocol::violation;

// The header's words. Those that change at different times are on different cache lines.
pub(super) const HEAD: usize = 0;
pub(super) const SOCKET_FRAMES: usize = 1;
pub(super) const TAIL: usize = 16;
const SLEEPS: usize = 32;
pub(super) const HEADER_WORDS: usize = 512;
pub(super) const SLOT_WORDS: usize = 1 << 14;
const LEN: usize = 8 * (HEADER_WORDS + SLOT_WORDS);
/// The longest frame, with its length in front. It describes over 500 columns.
const LONGEST_FRAME: usize = 32 << 10;

/// A ring's memory.
pub(super) struct Memory(NonNull<AtomicU64>);

// SAFETY: the mapping belongs to no thread, and is used only through atomics.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// Makes a ring for this end to write, and the descriptor that passes it.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let create = || {
            let file = fs::memfd_create("cuarrow-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, LEN as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Self::map(file.as_fd(), ProtFlags::READ | ProtFlags::WRITE).map(|memory| (memory, file))
        };
        create().or_io("cannot create a ring")
    }

    fn open(file: BorrowedFd<'_>) -> Result<Self> {
        // Reading beyond the end of a file would raise SIGBUS.
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            || !fs::fstat(file).is_ok_and(|stat| stat.st_size == LEN as i64)
        {
            return Err(violation(format!(
                "its ring is not a memfd of {LEN} bytes, sealed against shrinking"
            )));
        }
        Self::map(file, ProtFlags::READ).or_io("cannot map the peer's ring")
    }

    fn map(file: BorrowedFd<'_>, access: ProtFlags) -> rustix::io::Result<Self> {
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start = unsafe { mm::mmap(ptr::null_mut(), LEN, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(start.cast()).map(Self).ok_or(rustix::io::Errno::FAULT)
    }

    /// Of the peer's ring, these allow only relaxed loads, which work on read-only memory.
    #[inline]
    pub(super) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, lasts as long as `self`, and is of a file that cannot shrink. Other
        // processes may change it, as other threads may change any atomic.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), LEN / 8) }
    }

    #[inline]
    fn slot_word(&self, position: u64) -> &AtomicU64 {
        &self.words()[HEADER_WORDS + position as usize % SLOT_WORDS]
    }

    /// `len` words of slots from `position`, in two parts if they wrap around.
    #[inline]
    fn slots(&self, position: u64, len: usize) -> [&[AtomicU64]; 2] {
        let (before, after) = self.words()[HEADER_WORDS..].split_at(position as usize % SLOT_WORDS);
        let first = len.min(after.len());
        [&after[..first], &before[..len - first]]
    }

    #[inline]
    fn acquire(&self, word: usize) -> u64 {
        let value = self.words()[word].load(Relaxed);
        fence(Acquire);
        value
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), LEN) };
    }
}

/// This end's ring and the peer's.
pub(super) struct Rings {
    own: Memory,
    peer: Option<Arc<Memory>>,
    /// Words written to our ring, and how many of them the peer had read when we last looked.
    head: u64,
    peers_tail: u64,
    /// Words read from the peer's ring.
    tail: u64,
    /// Odd while this end sleeps.
    sleeps: u64,
    /// The sleep of the peer's that it has been woken from.
    woken: u64,
    /// The last frame that was copied out.
    frame: Vec<[u8; 8]>,
}

/// Waits for the peer to send something, with no lock and no system call.
pub(super) struct Watch {
    peer: Arc<Memory>,
    seen: [u64; 2],
}

impl Rings {
    pub(super) fn new(own: Memory) -> Self {
        Self { own, peer: None, head: 0, peers_tail: 0, tail: 0, sleeps: 0, woken: 0, frame: Vec::new() }
    }

    pub(super) fn attach(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        if self.peer.is_some() {
            return Err(violation("it passed a second ring"));
        }
        self.peer = Some(Memory::open(file)?.into());
        Ok(())
    }

    /// Writes a frame that follows so many on the socket. False if there is no room for it, or no peer's ring yet.
    pub(super) fn push(&mut self, frame: &[u8], socket_frames: u64) -> Result<bool> {
        let Some(peer) = self.peer.as_ref().filter(|_| frame.len() <= LONGEST_FRAME) else {
            return Ok(false);
        };
        let end = self.head + 1 + frame.len().div_ceil(8) as u64;
        if end - self.peers_tail > SLOT_WORDS as u64 {
            let tail = peer.acquire(TAIL);
            if !(self.peers_tail..=self.head).contains(&tail) {
                return Err(violation("its place in the ring ran backwards, or ahead of what was written"));
            }
            self.peers_tail = tail;
            if end - tail > SLOT_WORDS as u64 {
                return Ok(false);
            }
        }
        let (whole, rest) = frame.as_chunks::<8>();
        self.own.slot_word(self.head).store(socket_frames, Relaxed);
        let [first, second] = self.own.slots(self.head + 1, whole.len());
        for (words, bytes) in [(first, whole), (second, &whole[first.len()..])] {
            words.iter().zip(bytes).for_each(|(word, bytes)| word.store(u64::from_ne_bytes(*bytes), Relaxed));
        }
        if !rest.is_empty() {
            let mut last = [0; 8];
            last[..rest.len()].copy_from_slice(rest);
            self.own.slot_word(end - 1).store(u64::from_ne_bytes(last), Relaxed);
        }
        self.head = end;
        self.own.words()[HEAD].store(end, Release);
        Ok(true)
    }

    /// Call after a push. True once for each sleep of the peer's.
    pub(super) fn must_wake_peer(&mut self) -> bool {
        // With the fence in `prepare_to_sleep`, either the peer sees the slot or we see that it sleeps.
        fence(SeqCst);
        let sleeps = self.peer.as_ref().map_or(0, |peer| peer.words()[SLEEPS].load(Relaxed));
        sleeps % 2 == 1 && std::mem::replace(&mut self.woken, sleeps) != sleeps
    }

    /// Says how many frames have been started on the socket, so that a peer that is awake knows when to read it.
    pub(super) fn publish(&self, socket_frames: u64) {
        self.own.words()[SOCKET_FRAMES].store(socket_frames, Release);
    }

    /// How many frames the peer has started on the socket, if it says.
    pub(super) fn peers_socket_frames(&self) -> Option<u64> {
        self.peer.as_ref().map(|peer| peer.acquire(SOCKET_FRAMES))
    }

    /// The peer's next frame, unless it follows more than `socket_frames` on the socket.
    pub(super) fn pop(&mut self, socket_frames: u64) -> Result<Option<&[u8]>> {
        let (Some(written), Some(peer)) = (self.due(socket_frames)?, &self.peer) else { return Ok(None) };
        let first = peer.slot_word(self.tail + 1).load(Relaxed).to_ne_bytes();
        let len = 4 + u32::from_le_bytes([first[0], first[1], first[2], first[3]]) as usize;
        if len > LONGEST_FRAME || 1 + len.div_ceil(8) > written {
            return Err(violation(format!("its ring has a slot of {len} bytes, which is too long")));
        }
        self.frame.clear();
        self.frame.push(first);
        for words in peer.slots(self.tail + 2, len.div_ceil(8) - 1) {
            self.frame.extend(words.iter().map(|word| word.load(Relaxed).to_ne_bytes()));
        }
        self.tail += 1 + self.frame.len() as u64;
        self.own.words()[TAIL].store(self.tail, Release);
        Ok(Some(&self.frame.as_flattened()[..len]))
    }

    /// How many words wait in the peer's ring, if the first slot's turn has come.
    fn due(&self, socket_frames: u64) -> Result<Option<usize>> {
        let Some(peer) = &self.peer else { return Ok(None) };
        let written = match peer.acquire(HEAD).wrapping_sub(self.tail) as usize {
            0 => return Ok(None),
            written @ 2..=SLOT_WORDS => written,
            _ => return Err(violation("the head of its ring is out of range")),
        };
        match peer.slot_word(self.tail).load(Relaxed) {
            follows if follows == socket_frames => Ok(Some(written)),
            follows if follows > socket_frames && follows <= peer.acquire(SOCKET_FRAMES) => Ok(None),
            _ => Err(violation("a slot of its ring is out of order")),
        }
    }

    /// Asks to be woken through the socket. False if there is something to read already.
    pub(super) fn prepare_to_sleep(&mut self, socket_frames: u64) -> bool {
        self.sleeps += 1 + self.sleeps % 2;
        self.own.words()[SLEEPS].store(self.sleeps, Relaxed);
        fence(SeqCst);
        let is_empty = self.due(socket_frames).is_ok_and(|due| due.is_none());
        if !is_empty {
            self.wake_up();
        }
        is_empty
    }

    pub(super) fn wake_up(&mut self) {
        self.sleeps += self.sleeps % 2;
        self.own.words()[SLEEPS].store(self.sleeps, Relaxed);
    }

    pub(super) fn watch(&self, socket_frames: u64) -> Option<Watch> {
        self.peer.clone().map(|peer| Watch { peer, seen: [self.tail, socket_frames] })
    }
}

impl Watch {
    /// Spins for a few microseconds at most. True if the peer has sent something.
    pub(super) fn spin(&self) -> bool {
        (0..64).any(|_| {
            hint::spin_loop();
            [HEAD, SOCKET_FRAMES].map(|word| self.peer.words()[word].load(Relaxed)) != self.seen
        })
    }
}

//! Passes frames through shared memory, as `format/ring.md` specifies.
//!
//! Each end writes only its own ring, and maps the peer's ring read-only. The peer's ring may change at any moment, so
//! it is read only with atomic loads, and each frame is copied out before it is decoded.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::{hint, slice};

use cuarrow_memory::{IoContext, Result};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::protocol::violation;

// The positions of the header's words. Words that change at different times are on different cache lines.
pub(super) const HEAD: usize = 0;
pub(super) const SOCKET_FRAMES: usize = 1;
pub(super) const TAIL: usize = 16;
const SLEEPS: usize = 32;
pub(super) const HEADER_WORDS: usize = 512;
pub(super) const SLOT_WORDS: usize = 1 << 14;
const RING_LEN: usize = 8 * (HEADER_WORDS + SLOT_WORDS);
/// The longest frame that goes through a ring, including its length prefix. It can describe over 500 columns.
const MAX_FRAME_LEN: usize = 32 << 10;

/// The mapping of one ring: a header, followed by the slots.
pub(super) struct RingMemory(NonNull<AtomicU64>);

// SAFETY: the mapping belongs to no thread, and is used only through atomics.
unsafe impl Send for RingMemory {}
// SAFETY: as above.
unsafe impl Sync for RingMemory {}

impl RingMemory {
    /// Creates the ring that this end writes. Also returns the descriptor to send to the peer.
    pub(super) fn create() -> Result<(Self, OwnedFd)> {
        let create = || {
            let file = fs::memfd_create("cuarrow-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            fs::ftruncate(&file, RING_LEN as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Self::map(file.as_fd(), ProtFlags::READ | ProtFlags::WRITE).map(|memory| (memory, file))
        };
        create().io_context("cannot create a ring")
    }

    /// Maps the peer's ring read-only.
    fn open(file: BorrowedFd<'_>) -> Result<Self> {
        // Reading beyond the end of a file would raise SIGBUS.
        if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            || !fs::fstat(file).is_ok_and(|stat| stat.st_size == RING_LEN as i64)
        {
            return Err(violation(format!(
                "its ring is not a memfd of {RING_LEN} bytes, sealed against shrinking"
            )));
        }
        Self::map(file, ProtFlags::READ).io_context("cannot map the peer's ring")
    }

    fn map(file: BorrowedFd<'_>, access: ProtFlags) -> rustix::io::Result<Self> {
        // SAFETY: the kernel picks addresses that nothing else uses.
        let start = unsafe { mm::mmap(ptr::null_mut(), RING_LEN, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(start.cast()).map(Self).ok_or(rustix::io::Errno::FAULT)
    }

    /// The whole mapping. On the peer's ring, use only relaxed loads: other atomic operations may fault on read-only
    /// memory.
    #[inline]
    pub(super) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned to a page, lasts as long as `self`, and is of a file that cannot shrink. Other
        // processes may change it, as other threads may change any atomic.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), RING_LEN / 8) }
    }

    #[inline]
    fn slot_word(&self, position: u64) -> &AtomicU64 {
        &self.words()[HEADER_WORDS + position as usize % SLOT_WORDS]
    }

    /// The `len` words of slots that start at `position`. The second part is empty unless they wrap around.
    #[inline]
    fn slots(&self, position: u64, len: usize) -> [&[AtomicU64]; 2] {
        let (before, after) = self.words()[HEADER_WORDS..].split_at(position as usize % SLOT_WORDS);
        let first = len.min(after.len());
        [&after[..first], &before[..len - first]]
    }

    /// Loads a header word with acquire ordering, in a way that works on read-only memory.
    #[inline]
    fn acquire(&self, word: usize) -> u64 {
        let value = self.words()[word].load(Relaxed);
        fence(Acquire);
        value
    }
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        _ = unsafe { mm::munmap(self.0.as_ptr().cast(), RING_LEN) };
    }
}

/// This end's ring and the peer's.
pub(super) struct Rings {
    own: RingMemory,
    peer: Option<Arc<RingMemory>>,
    /// How many words have been written to this end's ring.
    head: u64,
    /// How many of those words the peer had read at the last check.
    peers_tail: u64,
    /// How many words have been read from the peer's ring.
    tail: u64,
    /// This end's sleep counter, which is odd while it sleeps.
    sleeps: u64,
    /// The value of the peer's sleep counter when this end last woke it.
    last_woken_sleep: u64,
    /// The last frame that was copied out.
    frame: Vec<[u8; 8]>,
}

/// Spins until the peer sends something, with no lock and no system call.
pub(super) struct RingWatch {
    peer: Arc<RingMemory>,
    /// The values of the peer's `HEAD` and `SOCKET_FRAMES` when there is nothing new to read.
    seen: [u64; 2],
}

impl Rings {
    pub(super) fn new(own: RingMemory) -> Self {
        Self {
            own,
            peer: None,
            head: 0,
            peers_tail: 0,
            tail: 0,
            sleeps: 0,
            last_woken_sleep: 0,
            frame: Vec::new(),
        }
    }

    /// Maps the ring that the peer has sent.
    pub(super) fn attach(&mut self, file: BorrowedFd<'_>) -> Result<()> {
        if self.peer.is_some() {
            return Err(violation("it passed a second ring"));
        }
        self.peer = Some(RingMemory::open(file)?.into());
        Ok(())
    }

    /// Writes a frame that comes after the first `socket_frames` frames on the socket. Returns false if the frame does
    /// not fit, or if the peer's ring has not arrived yet.
    pub(super) fn push(&mut self, frame: &[u8], socket_frames: u64) -> Result<bool> {
        let Some(peer) = self.peer.as_ref().filter(|_| frame.len() <= MAX_FRAME_LEN) else {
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

    /// Call this after [`Self::push`]. It returns true once for each time that the peer goes to sleep.
    pub(super) fn must_wake_peer(&mut self) -> bool {
        // This fence pairs with the one in `prepare_to_sleep`: either the peer sees the slot, or this end sees that the
        // peer is asleep.
        fence(SeqCst);
        let sleeps = self.peer.as_ref().map_or(0, |peer| peer.words()[SLEEPS].load(Relaxed));
        sleeps % 2 == 1 && std::mem::replace(&mut self.last_woken_sleep, sleeps) != sleeps
    }

    /// Publishes how many frames have been started on the socket, so that a peer that is awake knows when to read it.
    pub(super) fn publish_socket_frames(&self, socket_frames: u64) {
        self.own.words()[SOCKET_FRAMES].store(socket_frames, Release);
    }

    /// How many frames the peer has started on the socket. `None` until its ring has arrived.
    pub(super) fn peers_socket_frames(&self) -> Option<u64> {
        self.peer.as_ref().map(|peer| peer.acquire(SOCKET_FRAMES))
    }

    /// Takes the peer's next frame. `socket_frames` is how many frames have been read from the socket. Returns `None`
    /// if the ring is empty, or if a frame on the socket comes first.
    pub(super) fn pop(&mut self, socket_frames: u64) -> Result<Option<&[u8]>> {
        let (Some(written), Some(peer)) = (self.readable_words(socket_frames)?, &self.peer) else {
            return Ok(None);
        };
        let first = peer.slot_word(self.tail + 1).load(Relaxed).to_ne_bytes();
        let len = 4 + u32::from_le_bytes([first[0], first[1], first[2], first[3]]) as usize;
        if len > MAX_FRAME_LEN || 1 + len.div_ceil(8) > written {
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

    /// How many unread words the peer's ring has. `None` if it has none, or if a frame on the socket comes first.
    fn readable_words(&self, socket_frames: u64) -> Result<Option<usize>> {
        let Some(peer) = &self.peer else { return Ok(None) };
        let written = match peer.acquire(HEAD).wrapping_sub(self.tail) as usize {
            0 => return Ok(None),
            written @ 2..=SLOT_WORDS => written,
            _ => return Err(violation("the head of its ring is out of range")),
        };
        match peer.slot_word(self.tail).load(Relaxed) {
            frames_before if frames_before == socket_frames => Ok(Some(written)),
            frames_before
                if frames_before > socket_frames && frames_before <= peer.acquire(SOCKET_FRAMES) =>
            {
                Ok(None)
            }
            _ => Err(violation("a slot of its ring is out of order")),
        }
    }

    /// Asks the peer to wake this end through the socket. Returns false if there is already something to read.
    pub(super) fn prepare_to_sleep(&mut self, socket_frames: u64) -> bool {
        self.sleeps += 1 + self.sleeps % 2;
        self.own.words()[SLEEPS].store(self.sleeps, Relaxed);
        fence(SeqCst);
        let is_empty =
            self.readable_words(socket_frames).is_ok_and(|readable_words| readable_words.is_none());
        if !is_empty {
            self.wake_up();
        }
        is_empty
    }

    pub(super) fn wake_up(&mut self) {
        self.sleeps += self.sleeps % 2;
        self.own.words()[SLEEPS].store(self.sleeps, Relaxed);
    }

    pub(super) fn watch(&self, socket_frames: u64) -> Option<RingWatch> {
        self.peer.clone().map(|peer| RingWatch { peer, seen: [self.tail, socket_frames] })
    }
}

impl RingWatch {
    /// Spins for a few microseconds at most. Returns whether the peer has sent something.
    pub(super) fn spin(&self) -> bool {
        (0..64).any(|_| {
            hint::spin_loop();
            [HEAD, SOCKET_FRAMES].map(|word| self.peer.words()[word].load(Relaxed)) != self.seen
        })
    }
}

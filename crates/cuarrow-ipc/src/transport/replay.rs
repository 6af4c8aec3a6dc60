//! Reads a ring that holds arbitrary bytes, for the fuzzer and for tests of the inputs that it has found.

use std::iter;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use cuarrow_memory::Result;

use super::ring::{HEAD, HEADER_WORDS, RingMemory, Rings, SLOT_WORDS, SOCKET_FRAMES, TAIL};
use crate::protocol::Message;
use crate::protocol::replay::replay_messages;

/// Limits how many slots are read, because the input can make the ring repeat for ever.
const MAX_SLOTS: usize = 1 << 12;

/// Reads frames from a peer's ring, writes each to this end's ring, and gives those that decode to a receiver and a
/// sender.
///
/// `bytes` holds the peer's head, its count of socket frames and its tail, as 64-bit words, followed by its slots. The
/// slots are repeated to fill the ring. After each slot is read, the head advances by the slot's length, so that reads
/// wrap around.
///
/// Returns the number of messages that were decoded. Fails only if the system cannot provide memory or descriptors, and
/// never because of `bytes`.
pub fn replay_ring(bytes: &[u8]) -> Result<usize> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let Some((&[head, socket_frames, tail], slots)) = words.split_first_chunk() else { return Ok(0) };
    let (peer, file) = RingMemory::create()?;
    let mut rings = Rings::new(RingMemory::create()?.0);
    let shared = peer.words();
    [(HEAD, head), (SOCKET_FRAMES, socket_frames), (TAIL, tail)]
        .into_iter()
        .for_each(|(at, word)| shared[at].store(word, Relaxed));
    shared[HEADER_WORDS..][..SLOT_WORDS]
        .iter()
        .zip(slots.iter().cycle())
        .for_each(|(slot, &word)| slot.store(word, Relaxed));
    rings.attach(file.as_fd())?;
    let next = || {
        let frame = rings.pop(0).ok()??.to_vec();
        shared[HEAD].fetch_add(1 + frame.len().div_ceil(8) as u64, Relaxed);
        _ = rings.push(&frame, 0);
        Some(Message::decode(&frame))
    };
    replay_messages(iter::from_fn(next).take(MAX_SLOTS).flatten())
}

#[cfg(test)]
mod tests {
    use flatbuffers::FlatBufferBuilder;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_whole_ring_is_read_as_it_wraps_and_a_damaged_one_never_panics() {
        let mut builder = FlatBufferBuilder::new();
        let mut random = SmallRng::seed_from_u64(0);
        Message::Retire(7).encode(0, &mut builder);
        // Slots of a length that does not divide the ring would not repeat cleanly, so the frame is padded to 15 words.
        let mut slot = [&[0; 8], builder.finished_data()].concat();
        slot.resize(128, 0);
        slot[8] = 116;
        let ring = [&[16, 0, 0].map(u64::to_le_bytes).concat()[..], &slot].concat();
        assert_eq!(replay_ring(&ring).unwrap(), MAX_SLOTS);
        let damage = |_| {
            let mut damaged = ring.clone();
            damaged[random.random_range(0..40)] = random.random();
            replay_ring(&damaged).unwrap()
        };
        assert!((0..60).map(damage).filter(|&read| read == 0).count() > 20);
    }
}

//! Reading a ring that holds arbitrary bytes, for the fuzzer and for the inputs that it has found.

use std::iter;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use cuarrow_memory::Result;

use super::ring::{HEAD, HEADER_WORDS, Memory, Rings, SLOT_WORDS, SOCKET_FRAMES, TAIL};
use crate::protocol::Message;
use crate::protocol::replay::replay_messages;

/// The most slots that are read, since the ring may be made to go round for ever.
const MOST_SLOTS: usize = 1 << 12;

/// Reads a peer's ring, writes to our own, and gives what can be decoded to both state machines. Returns how many messages
/// that was. An error is this machine's, not the ring's.
///
/// `bytes` are the peer's head, its count of socket frames, its tail, and then its slots. These repeat to fill the ring. After
/// each slot the head moves on by as much, so that reads wrap around.
pub fn replay_ring(bytes: &[u8]) -> Result<usize> {
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let Some((&[head, socket_frames, tail], slots)) = words.split_first_chunk() else { return Ok(0) };
    let ((peer, file), mut rings) = (Memory::create()?, Rings::new(Memory::create()?.0));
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
    replay_messages(iter::from_fn(next).take(MOST_SLOTS).flatten())
}

#[cfg(test)]
mod tests {
    use flatbuffers::FlatBufferBuilder;
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_whole_ring_is_read_as_it_wraps_and_a_damaged_one_never_panics() {
        let (mut builder, mut random) = (FlatBufferBuilder::new(), SmallRng::seed_from_u64(0));
        Message::Retire(7).encode(0, &mut builder);
        // Slots of a length that does not divide the ring would not repeat cleanly, so the frame is padded to 15 words.
        let mut slot = [&[0; 8], builder.finished_data()].concat();
        slot.resize(128, 0);
        slot[8] = 116;
        let ring = [&[16, 0, 0].map(u64::to_le_bytes).concat()[..], &slot].concat();
        assert_eq!(replay_ring(&ring).unwrap(), MOST_SLOTS);
        let damage = |_| {
            let mut damaged = ring.clone();
            damaged[random.random_range(0..40)] = random.random();
            replay_ring(&damaged).unwrap()
        };
        assert!((0..60).map(damage).filter(|&read| read == 0).count() > 20);
    }
}

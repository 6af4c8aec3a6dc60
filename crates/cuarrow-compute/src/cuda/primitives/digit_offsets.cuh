// Sorting one tile by its digits, and finding where its rows go in the output. See radix.rs.

struct DigitOffsets : DigitOffsetsFields {};

// The lanes whose digit equals this one's.
__device__ inline u32 peers_of(u32 digit) {
  u32 peers = FULL_WARP;
#pragma unroll
  for (int place = 0; place < 8; place++) {
    // The lanes that have the same bit as this lane. This is PTX, because C++ compiles to twice the instructions.
    u32 same_bit;
    asm volatile("{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0; }"
                 : "=r"(same_bit)
                 : "r"(digit & 1u << place));
    peers &= same_bit;
  }
  return peers;
}

// A block's tile in order of its digits, in shared memory. A *slot* is a position in that order. A thread has
// PER_THREAD rows: `thread_row()`, and every 32nd row after it.
template <int PER_THREAD>
struct SortedTile {
  u8 digits[THREADS * PER_THREAD];
  // What to add to a slot's number to get its row in the output.
  u32 bases[DIGITS];

  __device__ static int thread_row() { return threadIdx.x / 32 * (32 * PER_THREAD) + lane(); }

  // The row of the output for a slot. It may be called once the block has synchronised after `rank`.
  __device__ u32 target(int slot) const { return bases[digits[slot]] + u32(slot); }

  // Finds the slot of each of this thread's rows. Rows past the end must have the highest digit, so that they stay at
  // the end. `scratch` is shared memory for each warp's count of each digit. It is in use until the block
  // synchronises.
  template <class DigitOf>
  __device__ void rank(const DigitOffsets& digit_offsets, DigitOf digit_of, u32* scratch, u32 (&ranks)[PER_THREAD]) {
    const u64* series = digit_offsets.totals + threadIdx.x * (digit_offsets.groups.count + 1);
    u32 earlier = u32(series[blockIdx.x / GROUP_TILES]) + digit_offsets.in_group[i64(blockIdx.x) * DIGITS + threadIdx.x];
    u32 overall = u32(series[digit_offsets.groups.count]);

    u32* counts = scratch + threadIdx.x / 32 * DIGITS;
    for (int at = lane(); at < DIGITS; at += 32) counts[at] = 0;
    __syncwarp();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      u32 peers = peers_of(digit_of(k)), before = __popc(peers & ((1u << lane()) - 1)), seen = 0;
      if (before == 0) seen = atomicAdd(counts + digit_of(k), u32(__popc(peers)));
      ranks[k] = __shfl_sync(FULL_WARP, seen, __ffs(peers) - 1) + before;
    }
    __syncthreads();

    // One scan finds where each digit starts, both in the tile (the low 16 bits) and in the output (the other bits).
    u32 here = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) here += scratch[warp * DIGITS + threadIdx.x];
    u64 unused, firsts = block_scan(u64(overall) << 16 | here, unused);
    u32 next = u16(firsts);
    bases[threadIdx.x] = u32(firsts >> 16) + earlier - next;
    for (int warp = 0; warp < THREADS / 32; warp++) {
      u32 in_warp = scratch[warp * DIGITS + threadIdx.x];
      scratch[warp * DIGITS + threadIdx.x] = next;
      next += in_warp;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      ranks[k] += counts[digit_of(k)];
      digits[ranks[k]] = u8(digit_of(k));
    }
  }
};

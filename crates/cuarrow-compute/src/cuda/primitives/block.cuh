// Helpers with which the threads of a warp or a block work together.

constexpr u32 FULL_WARP = ~0u;

// Sixteen bytes that move in one instruction.
struct alignas(16) TwoWords {
  u64 low, high;
};

// `count` rows of an output, starting at `first`. The whole output has `total` rows.
struct Tile {
  i64 first;
  int count;
  i64 total;
};

__device__ inline int lane() { return threadIdx.x & 31; }

// Writes the bits of one word that lie in [first, end). The bitmap has `total` bits, and other threads may be writing
// the rest of the word. The thread that writes the last bit also clears the padding, so the bitmap needs no zeroing.
__device__ inline void store_bits(u32* bits, i64 word, u32 value, i64 first, i64 end, i64 total) {
  u32 live = low_bits(end - 32 * word);
  u32 own = (end == total ? ~0u : live) & ~low_bits(first - 32 * word);
  value &= own & live;
  if (own == ~0u) {
    bits[word] = value;
  } else {
    atomicAnd(bits + word, ~own);
    atomicOr(bits + word, value);
  }
}

// The sum of `value` over the lanes up to this one.
template <class T>
__device__ inline T warp_scan(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    T other = __shfl_up_sync(FULL_WARP, value, step);
    if (lane() >= step) value += other;
  }
  return value;
}

// The `value` of the lane before this one, or zero for lane 0. It turns an inclusive scan into an exclusive one, for
// which subtraction would be wrong on floats.
template <class T>
__device__ inline T lane_before(T value) {
  T other = __shfl_up_sync(FULL_WARP, value, 1);
  return lane() == 0 ? T(0) : other;
}

// The sum of `value` over the threads before this one. The whole block must call it.
template <class T>
__device__ inline T block_scan(T value, T& total) {
  __shared__ T sums[32];
  T inclusive = warp_scan(value);
  __syncthreads();
  if (lane() == 31) sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  T warps = warp_scan(u32(lane()) < blockDim.x / 32 ? sums[lane()] : T(0));
  total = __shfl_sync(FULL_WARP, warps, 31);
  return __shfl_sync(FULL_WARP, lane_before(warps), threadIdx.x / 32) + lane_before(inclusive);
}

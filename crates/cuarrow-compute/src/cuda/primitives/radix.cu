// One stable pass of a radix sort, by a digit of up to eight bits. No block waits for another: the digits are
// counted first, and those counts are scanned.

__device__ inline u32 digit_of(u32 word, const Digit& digit) { return word >> digit.shift & digit.mask; }

template <int TILE>
KERNEL count_digits(const CountDigits& p) {
  p.counter.count<TILE>(p.rows, [&](i64 first, u32* counts) {
    if (first + TILE <= p.rows) {
      constexpr int LOADS = TILE / 4 / THREADS;
      TwoWords loaded[LOADS];
#pragma unroll
      for (int k = 0; k < LOADS; k++) loaded[k] = reinterpret_cast<const TwoWords*>(p.words + first)[threadIdx.x + THREADS * k];
#pragma unroll
      for (int k = 0; k < 4 * LOADS; k++)
        atomicAdd(counts + digit_of(u32((k & 2 ? loaded[k / 4].high : loaded[k / 4].low) >> k % 2 * 32), p.digit), 1u);
    } else {
#pragma unroll 1
      for (i64 row = first + threadIdx.x; row < p.rows; row += THREADS)
        atomicAdd(counts + digit_of(p.words[row], p.digit), 1u);
    }
  });
}

// A block sorts its tile in shared memory, one plane at a time, so that it writes each digit's rows together.
template <int TILE>
KERNEL scatter_digits(const ScatterDigits& p) {
  constexpr int PER_THREAD = TILE / THREADS;
  __shared__ u32 slots[TILE];
  __shared__ SortedTile<PER_THREAD> sorted;
  i64 first = i64(blockIdx.x) * TILE;
  int count = int(min(p.rows - first, i64(TILE))), thread_row = sorted.thread_row();

  u32 words[PER_THREAD], ranks[PER_THREAD];
  auto fetch = [&](const u32* from) {
    if (from && count == TILE) {
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) words[k] = (from + first + thread_row)[32 * k];
      return;
    }
    int readable = from ? count - thread_row : 0;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      words[k] = from ? ~0u : u32(first) + thread_row + 32 * k;
      if (32 * k < readable) words[k] = (from + first + thread_row)[32 * k];
    }
  };
  fetch(p.planes[0].from);
  sorted.rank(p.digit_offsets, [&](int k) { return digit_of(words[k], p.digit); }, slots, ranks);

  int plane = p.planes[0].to ? 0 : 1;
  if (plane == 1) fetch(p.planes[1].from);
  // The next plane is fetched before this one is written, so that its loads overlap the stores.
#pragma unroll 1
  for (; plane < p.planes.count; plane++) {
    __syncthreads();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) slots[ranks[k]] = words[k];
    if (plane + 1 < p.planes.count) fetch(p.planes[plane + 1].from);
    __syncthreads();
    auto write = [&, to = p.planes[plane].to](int slot) { to[sorted.target(slot)] = slots[slot]; };
    if (count == TILE) {
#pragma unroll 8
      for (int k = 0; k < PER_THREAD; k++) write(threadIdx.x + THREADS * k);
    } else {
#pragma unroll 1
      for (int slot = threadIdx.x; slot < count; slot += THREADS) write(slot);
    }
  }
}

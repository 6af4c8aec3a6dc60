// A block's own table in shared memory, for the keys that are common in its rows. Adding to one group in global memory
// from many threads is slow.
//
// It is filled from a sample of the rows, and its keys do not change after that. The fewer groups it has, the more
// copies of each one's state there are, so that threads seldom add to the same.

constexpr int CACHE_SLOTS = 2048, MOST_CACHED = 1024, MOST_COPIES = 128;
constexpr int STATE_WORDS = HOT_WORDS + COLD_WORDS;
// What is left of 48 KiB.
constexpr int CACHE_WORDS = STATE_WORDS == 0 ? 1 : FINDS_FIRST_ROWS ? 2500 : 3000;

struct CacheMemory {
  u64 slots[CACHE_SLOTS + RESERVED_SLOTS];
  u64 states[CACHE_WORDS];
  // A row of each group, from the sample, and the first of those before it.
  u32 sampled[MOST_CACHED], first[FINDS_FIRST_ROWS ? MOST_CACHED : 1];
  // The group in each slot.
  u16 groups[CACHE_SLOTS + RESERVED_SLOTS];
  u32 claimed;
};

struct Cache {
  static constexpr int ROOM = CACHE_WORDS < MOST_CACHED * STATE_WORDS ? CACHE_WORDS / (STATE_WORDS + !STATE_WORDS) : MOST_CACHED;
  CacheMemory& memory;
  int groups = 0, copies = 1;

  __device__ static Addressing addressing() { return {CACHE_SLOTS, 0, CACHE_SLOTS, false, 0}; }

  __device__ State<true> state(int group, int copy) const { return {memory.states + group * copies + copy, nullptr, groups * copies}; }

  // The whole block calls this, for its rows from `first` to `end`. Each round samples a row for each thread.
  __device__ void fill(const Operands& in, u64 seed, i64 first, i64 end, int rounds) {
    if (rounds == 0) return;
    for (int at = threadIdx.x; at < CACHE_SLOTS + RESERVED_SLOTS; at += BLOCK) memory.slots[at] = 0;
    for (int at = threadIdx.x; at < CACHE_WORDS; at += BLOCK) memory.states[at] = 0;
    if (threadIdx.x == 0) memory.claimed = 0;
    __syncthreads();
    int kept = 0;
#pragma unroll 1
    for (int round = 0; round < rounds && groups < ROOM; round++) {
      i64 row = first + (round == 0 ? threadIdx.x : __umul64hi(mix(seed, round * BLOCK + threadIdx.x), end - first));
      Keyed own(in, fetch(in, min(row, end - 1)), row, seed, row < end);
      bool is_new = own.is_kept() && insert(own, in);
      int added = __syncthreads_count(is_new);
      groups += added;
      kept += __syncthreads_count(own.is_kept());
      if (round > 0 && added == 0) break;
    }
    // If hardly any key came twice, looking here first would be wasted.
    groups = groups >= BLOCK && 64 * (kept - groups) < kept ? 0 : min(groups, ROOM);
    while (STATE_WORDS > 0 && copies < MOST_COPIES && 2 * copies * groups * STATE_WORDS <= CACHE_WORDS) copies *= 2;
  }

  // Returns whether the keys are new.
  __device__ bool insert(const Keyed& own, const Operands& in) const {
    bool is_new = false;
    u64 word = own.code.word(own.number);
    auto claim = [&](i64 at) {
      u64 seen = atomicCAS(memory.slots + at, 0, word);
      is_new = seen == 0;
      return is_new ? word : seen;
    };
    i64 slot = search(addressing(), home_of(own.code, addressing()), 0, word, [](i64) { return 0ull; }, claim, own.comparer(in));
    if (!is_new) return false;
    u32 group = memory.groups[slot] = atomicAdd(&memory.claimed, 1);
    if (group < ROOM) memory.sampled[group] = own.number;
    if (group < ROOM && FINDS_FIRST_ROWS) memory.first[group] = own.number;
    return true;
  }

  // The group of a row, or -1 if it is not here.
  __device__ int find(const Keyed& own, const Operands& in) const {
    auto read = [&](i64 at) { return memory.slots[int(at)]; };
    int home = int(home_of(own.code, addressing()));
    int slot = int(search(addressing(), home, read(home), own.code.word(0), read, [](i64) { return 0ull; }, own.comparer(in)));
    return slot >= 0 && memory.groups[slot] < groups ? memory.groups[slot] : -1;
  }

  __device__ void add(int group, const Keyed& own, const Operands& in) const {
    if (FINDS_FIRST_ROWS && own.number < memory.sampled[group]) atomicMin(memory.first + group, own.number);
    add_row(state(group, threadIdx.x & (copies - 1)), own.row, own.number, in);
  }

  // Merges the copies of each state into the first. The whole block calls this.
  __device__ void merge_copies(const Operands& in) const {
    __syncthreads();
#pragma unroll 1
    for (int half = copies / 2; half > 0; half /= 2) {
#pragma unroll 1
      for (int at = threadIdx.x; at < groups * half; at += BLOCK)
        merge_state(state(at / half, at % half), state(at / half, at % half + half), in);
      __syncthreads();
    }
  }

  __device__ u32 row_of(int group) const { return FINDS_FIRST_ROWS ? memory.first[group] : memory.sampled[group]; }
};

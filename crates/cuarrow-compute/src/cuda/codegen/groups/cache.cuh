// A block's own small table in shared memory, for the keys that are common in its rows. It exists because many
// threads adding to one group in global memory is slow.
//
// The cache is filled from a sample of the rows, and its keys do not change after that. A key can be in only two
// slots, so finding it needs no loop, and a key that finds both slots taken is left out. The fewer groups there are,
// the more copies each state has, so that threads seldom add to the same copy.

constexpr int CACHE_BITS = 11, CACHE_SLOTS = 1 << CACHE_BITS, MAX_CACHED = CACHE_SLOTS / 2, MAX_COPIES = 128;
constexpr int STATE_WORDS = HOT_WORDS + COLD_WORDS;
// The words for states, which take what is left of 48 KiB of shared memory.
constexpr int CACHE_WORDS = STATE_WORDS == 0 ? 1 : FINDS_FIRST_ROWS ? 2500 : 3000;

struct CacheMemory {
  // The last slot is for a null key, if there is only one key column.
  u64 words[CACHE_SLOTS + 1];
  u64 states[CACHE_WORDS];
  // For each group: the sampled row that put it in the cache, and the earliest row seen with its keys.
  u32 sampled[MAX_CACHED], first[FINDS_FIRST_ROWS ? MAX_CACHED : 1];
  // The group in each slot, or -1.
  i16 groups[CACHE_SLOTS + 1];
  u32 claimed;
};

struct Cache {
  static constexpr int MAX_GROUPS = CACHE_WORDS < MAX_CACHED * STATE_WORDS ? CACHE_WORDS / (STATE_WORDS + !STATE_WORDS) : MAX_CACHED;
  CacheMemory& memory;
  // The seed is odd. It differs between blocks, so that they do not all leave out the same keys.
  u64 seed;
  int groups = 0, copies = 1;

  // The word for some keys, and their two slots.
  struct Place {
    u64 word;
    u32 first, second;
  };

  __device__ Place place_of(const KeyCode& code) const {
    if (code.reserved() == NULL_SLOT) return {1, CACHE_SLOTS, CACHE_SLOTS};
    u32 hash = u32(code.bits * seed >> 32);
    return {code.bits ^ seed, hash >> (32 - CACHE_BITS), (hash >> (32 - 2 * CACHE_BITS)) % CACHE_SLOTS};
  }

  __device__ SharedState state(int group, int copy) const { return {memory.states + group * copies + copy, groups * copies}; }

  // Fills the cache from the block's `count` rows, which start at `first`. Each round samples one row for each
  // thread. The whole block must call it.
  __device__ void fill(const Operands& in, u64 key_seed, u32 first, u32 count, int rounds) {
    if (rounds == 0) return;
#pragma unroll 1
    for (int at = threadIdx.x; at <= CACHE_SLOTS; at += BLOCK_THREADS) memory.words[at] = 0, memory.groups[at] = -1;
#pragma unroll 1
    for (int at = threadIdx.x; at < CACHE_WORDS; at += BLOCK_THREADS) memory.states[at] = 0;
    if (threadIdx.x == 0) memory.claimed = 0;
    __syncthreads();
#pragma unroll 1
    for (int round = 0; round < rounds && groups < MAX_GROUPS; round++) {
      u32 row = first + (round == 0 ? min(threadIdx.x, count - 1) : __umulhi(u32(mix(seed, round * BLOCK_THREADS + threadIdx.x)), count));
      KeyedRow keyed(in, fetch(in, row), row, key_seed, true);
      int added = __syncthreads_count(keyed.is_kept() && insert(keyed));
      groups = min(groups + added, MAX_GROUPS);
      if (round > 0 && added == 0) break;
    }
    while (STATE_WORDS > 0 && copies < MAX_COPIES && 2 * copies * groups * STATE_WORDS <= CACHE_WORDS) copies *= 2;
  }

  // Adds a row's keys. Returns whether they were new and found a free slot.
  __device__ bool insert(const KeyedRow& keyed) const {
    auto [word, slot, second] = place_of(keyed.code);
    if (word == 0) return false;
    u64 seen = atomicCAS(memory.words + slot, 0, word);
    if (seen != 0 && seen != word) seen = atomicCAS(memory.words + (slot = second), 0, word);
    if (seen != 0) return false;
    u32 group = atomicAdd(&memory.claimed, 1);
    if (group < MAX_GROUPS) memory.groups[slot] = group, memory.sampled[group] = keyed.number;
    if (group < MAX_GROUPS && FINDS_FIRST_ROWS) memory.first[group] = keyed.number;
    return true;
  }

  // The group of a row, or -1 if it is not here.
  __device__ int find(const KeyedRow& keyed, const Operands& in) const {
    auto [word, slot, second] = place_of(keyed.code);
    u64 seen = memory.words[slot];
    if (seen != word) seen = memory.words[slot = second];
    int group = seen == word ? memory.groups[slot] : -1;
    return IS_HASHED && group >= 0 && !keyed.has_keys_of(memory.sampled[group], in) ? -1 : group;
  }

  __device__ void add(int group, const KeyedRow& keyed, const Operands& in) const {
    if (FINDS_FIRST_ROWS && keyed.number < memory.sampled[group]) atomicMin(memory.first + group, keyed.number);
    add_row(state(group, threadIdx.x & (copies - 1)), keyed.row, keyed.number, in);
  }

  // Merges the copies of each state into the first. The whole block calls this.
  __device__ void merge_copies(const Operands& in) const {
    __syncthreads();
#pragma unroll 1
    for (int half = copies / 2; half > 0; half /= 2) {
#pragma unroll 1
      for (int at = threadIdx.x; at < groups * copies; at += BLOCK_THREADS) {
        ExclusiveState into = {memory.states + at, groups * copies}, from = {memory.states + at + half, groups * copies};
        if ((at & (copies - 1)) < half) merge_state(into, from, in);
      }
      __syncthreads();
    }
  }

  __device__ u32 row_of(int group) const { return FINDS_FIRST_ROWS ? memory.first[group] : memory.sampled[group]; }
};

// Puts the rows in the hash table, and adds each row to its group. A block takes a range of consecutive rows.

// A sink that reports faults. A fault in the predicate counts in every row. Any other fault counts only in the rows
// that the predicate selects.
struct ReportFaults {
  const FaultReporter& faults;
  const KeyedRow& keyed;
  bool in_bounds;

  template <class T>
  __device__ void put(int output, Nullable<T>, Fault fault) const {
    if (fault && (HAS_PREDICATE && output == 0 ? in_bounds : keyed.is_selected)) faults.fail(keyed.number, fault, output);
  }
};

__device__ inline u32 warp_total(u32 value) {
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(FULL_WARP, value, step);
  return value;
}

// One thread's use of the hash table.
struct Inserter {
  const Operands& in;
  const Build& p;
  // The number of groups that this thread has added, and has not yet included in the table's count.
  u32 new_groups = 0;
  bool has_failed = false, uses_cold = false;

  __device__ u64* counts() const { return p.memory + p.counts_at; }
  __device__ u64 read(i64 at) const { return __ldcg(p.memory + at * SLOT_WORDS); }
  __device__ TableState state(i64 slot) { return state_at(p.memory, p.table, slot, uses_cold); }

  // Finds or claims the slot for a row's keys. Returns -1 if the table is too full. `seen` is the first word of the
  // slot `home`, as read earlier.
  __device__ __forceinline__ i64 slot_for(const KeyedRow& keyed, i64 home, u64 seen) {
    u64 word = keyed.code.word(keyed.number);
    auto claim = [&](i64 at) {
      u64 there = atomicCAS(p.memory + at * SLOT_WORDS, 0, word);
      new_groups += there == 0;
      return there == 0 ? word : there;
    };
    auto has_keys = [&](u32 other) { return keyed.has_keys_of(other, in); };
    i64 slot = search(p.table, home, seen, word, [&](i64 at) { return read(at); }, claim, has_keys);
    has_failed |= slot < 0;
    if (FINDS_FIRST_ROWS && slot >= 0) {
      u64* holder = p.memory + slot * SLOT_WORDS + IS_64_BITS;
      u64 earlier = IS_64_BITS ? u64(~keyed.number) : word;
      if (earlier > __ldcg(holder)) atomicMax(holder, earlier);
    }
    return slot;
  }

  // Adds a warp's new groups to the table's count, and returns whether the table has too many. A failed search counts
  // as too many.
  __device__ bool is_too_full() {
    u64 added = __any_sync(FULL_WARP, has_failed) ? p.max_groups + 1 : warp_total(new_groups), before = 0;
    if (lane() == 0) before = added > 0 ? atomicAdd(counts() + GROUP_COUNT, added) : __ldcg(counts() + GROUP_COUNT);
    new_groups = 0;
    return __shfl_sync(FULL_WARP, before, 0) + added > p.max_groups;
  }
};

extern "C" __global__ __launch_bounds__(BLOCK_THREADS, 2) void cuarrow_build_groups(
    const __grid_constant__ Operands in, const __grid_constant__ Build p) {
  __shared__ CacheMemory memory;
  u32 first = blockIdx.x * p.rows_per_block, count = min(p.rows_per_block, p.rows - first);
  Cache cache = {memory, mix(p.table.seed, blockIdx.x) | 1};
  cache.fill(in, p.table.seed, first, count, p.sample_rounds);

  Inserter table = {in, p};
  u32 kept = 0;
#pragma unroll 1
  for (u32 base = threadIdx.x, step = 1; base - lane() < count; base += BLOCK_THREADS * PER_THREAD, step++) {
    Inputs inputs[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) inputs[k] = fetch(in, first + min(base + BLOCK_THREADS * k, count - 1));
    finish_fetching();

    KeyedRow rows[PER_THREAD];
    u32 waiting = 0;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      bool in_bounds = base + BLOCK_THREADS * k < count;
      const KeyedRow& keyed = rows[k] = KeyedRow(in, inputs[k], first + base + BLOCK_THREADS * k, p.table.seed, in_bounds);
      emit(keyed.row, ReportFaults{p.faults, keyed, in_bounds});
      kept += keyed.is_kept();
      int group = cache.groups > 0 && keyed.is_kept() ? cache.find(keyed, in) : -1;
      if (IS_HASHED) __syncwarp();
      if (group >= 0) cache.add(group, keyed, in);
      waiting |= u32(keyed.is_kept() && group < 0) << k;
    }
    if (!__any_sync(FULL_WARP, waiting)) continue;

    // Start loading the home slot of every row before waiting for any of them.
    i64 homes[PER_THREAD];
    u64 seen[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      homes[k] = home_of(rows[k].code, p.table);
      seen[k] = waiting >> k & 1 && homes[k] >= 0 ? table.read(homes[k]) : 0;
    }
#pragma unroll 1
    for (int turn = 0; turn < PER_THREAD; turn++, waiting >>= 1) {
      i64 slot = waiting & 1 ? table.slot_for(rows[0], homes[0], seen[0]) : -1;
      // Lanes that leave the search at different times would stay diverged, which is slow.
      __syncwarp();
      if (slot >= 0) add_row(table.state(slot), rows[0].row, rows[0].number, in);
      // Shifting the arrays keeps them in registers, while the loop's body is compiled only once.
#pragma unroll
      for (int k = 1; k < PER_THREAD; k++) rows[k - 1] = rows[k], homes[k - 1] = homes[k], seen[k - 1] = seen[k];
    }
    bool is_time_to_count = (step & (step - 1)) == 0 || step % 16 == 0 || __any_sync(FULL_WARP, table.has_failed);
    if (is_time_to_count && table.is_too_full()) break;
  }

  if (cache.groups > 0) cache.merge_copies(in);
  // A table that is too full is thrown away.
  int cached = cache.groups > 0 && !table.is_too_full() ? cache.groups : 0;
#pragma unroll 1
  for (int group = threadIdx.x; group < cached; group += BLOCK_THREADS) {
    u32 row = cache.row_of(group);
    KeyedRow keyed(in, fetch(in, row), row, p.table.seed, true);
    i64 slot = table.slot_for(keyed, home_of(keyed.code, p.table), 0);
    SharedState from = cache.state(group, 0);
    if (slot >= 0) merge_state(table.state(slot), ExclusiveState{from.words, from.step}, in);
  }

  table.is_too_full();
  kept = warp_total(kept);
  if (lane() == 0 && kept > 0) atomicAdd(table.counts() + KEPT_ROW_COUNT, u64(kept));
  if (__any_sync(FULL_WARP, table.uses_cold) && lane() == 0) atomicOr(table.counts() + USES_COLD, 1ull);
}

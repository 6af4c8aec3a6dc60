// Puts the rows in the hash table, and adds each to its group. A block takes a range of neighbouring rows.

// An error in the predicate counts in every row, and any other only in the rows that the predicate selects.
struct ReportFaults {
  const Reporter& faults;
  const Keyed& own;
  bool is_live;

  template <class T>
  __device__ void put(int output, Maybe<T>, Fault fault) const {
    if (fault && (HAS_PREDICATE && output == 0 ? is_live : own.is_selected)) faults.fail(own.number, fault, output);
  }
};

struct Inserter {
  const Operands& in;
  const Build& p;
  u32 new_groups = 0;
  bool is_full = false;

  __device__ u64 read(i64 at) const { return __ldcg(p.slots + at * SLOT_WORDS); }

  // The slot for a row's keys, or -1 if the table is too full. `seen` was the first word of the slot `home`.
  __device__ __forceinline__ i64 slot_for(const Keyed& own, i64 home, u64 seen) {
    u64 word = own.code.word(own.number);
    auto claim = [&](i64 at) {
      u64 there = atomicCAS(p.slots + at * SLOT_WORDS, 0, word);
      new_groups += there == 0;
      return there == 0 ? word : there;
    };
    i64 slot = home < 0 ? -1 : search(p.table, home, seen, word, [&](i64 at) { return read(at); }, claim, own.comparer(in));
    is_full |= slot < 0;
    if (FINDS_FIRST_ROWS && slot >= 0) {
      u64* holder = p.slots + slot * SLOT_WORDS + IS_WHOLE;
      u64 earlier = IS_WHOLE ? u64(~own.number) : word;
      if (earlier > __ldcg(holder)) atomicMax(holder, earlier);
    }
    return slot;
  }
};

extern "C" __global__ __launch_bounds__(BLOCK, 2) void cuarrow_build_groups(
    const __grid_constant__ Operands in, const __grid_constant__ Build p) {
  __shared__ CacheMemory memory;
  i64 first = blockIdx.x * p.span, end = min(first + p.span, p.rows);
  Cache cache = {memory};
  cache.fill(in, p.table.seed, first, end, p.sample_rounds);

  Inserter table = {in, p};
  u32 kept = 0;
  // Lanes that leave a loop apart stay apart, which is slow, so each search is followed by `__syncwarp`.
#pragma unroll 1
  for (i64 base = first + threadIdx.x; base - lane() < end && !__any_sync(WARP, table.is_full); base += BLOCK * EACH) {
    Inputs inputs[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) inputs[k] = fetch(in, min(base + BLOCK * k, end - 1));
    __syncwarp();

    Keyed rows[EACH];
    i64 homes[EACH];
    u64 seen[EACH];
    bool is_waiting[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      bool is_live = base + BLOCK * k < end;
      const Keyed& own = rows[k] = Keyed(in, inputs[k], base + BLOCK * k, p.table.seed, is_live);
      send(own.row, ReportFaults{p.faults, own, is_live});
      kept += own.is_kept();
      int group = cache.groups > 0 && own.is_kept() ? cache.find(own, in) : -1;
      __syncwarp();
      if (group >= 0) cache.add(group, own, in);
      is_waiting[k] = own.is_kept() && group < 0;
      if (is_waiting[k] && (homes[k] = home_of(own.code, p.table)) >= 0) seen[k] = table.read(homes[k]);
      __syncwarp();
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      i64 slot = is_waiting[k] ? table.slot_for(rows[k], homes[k], seen[k]) : -1;
      __syncwarp();
      if (slot >= 0) add_row(state_at(p.slots, p.cold, slot), rows[k].row, rows[k].number, in);
    }
  }

  if (cache.groups > 0) cache.merge_copies(in);
#pragma unroll 1
  for (int group = threadIdx.x; group < cache.groups; group += BLOCK) {
    // A block that stopped early has not seen every sampled row, but its table is thrown away.
    i64 row = cache.row_of(group);
    Keyed own(in, fetch(in, row), row, p.table.seed, true);
    i64 slot = table.slot_for(own, home_of(own.code, p.table), 0);
    if (slot >= 0) merge_state(state_at(p.slots, p.cold, slot), cache.state(group, 0), in);
  }

  u32 new_groups = warp_total(table.new_groups);
  kept = warp_total(kept);
  if (lane() == 0 && new_groups > 0) atomicAdd(p.counts + GROUPS, u64(new_groups));
  if (lane() == 0 && kept > 0) atomicAdd(p.counts + KEPT_ROWS, u64(kept));
  if (__any_sync(WARP, table.is_full) && lane() == 0) atomicOr(p.counts + IS_FULL, 1ull);
}

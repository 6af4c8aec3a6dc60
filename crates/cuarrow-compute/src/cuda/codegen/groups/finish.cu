// Turns the groups in the hash table into rows. A block takes a tile of slots, and reserves the next free rows of the
// output.

// Emits the last output, which is the group's key, or else the number of a row that has its keys.
template <class Sink>
__device__ __forceinline__ void emit_key(const Finish& p, i64 slot, const Sink& sink) {
  u64* words = const_cast<u64*>(p.slots) + slot * SLOT_WORDS;
  if constexpr (GIVES_KEY) {
    u64 bits = slot >= p.table.capacity ? 0 : IS_64_BITS ? *words : *words >> 32;
    sink.put(MEASURES, Nullable<KeyValue>{integer_of<KeyValue>(bits), slot != p.table.capacity + NULL_SLOT}, 0);
  } else if constexpr (KEYS > 0) {
    sink.put(MEASURES, Nullable<u32>{~*row_in(words), true}, 0);
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_finish_groups(
    const __grid_constant__ Operands in, const __grid_constant__ Finish p, const __grid_constant__ Targets targets) {
  __shared__ u16 listed[SLOT_TILE];
  __shared__ i64 taken;
  i64 first_slot = i64(blockIdx.x) * SLOT_TILE;
  u32 used = 0;
#pragma unroll
  for (int k = 0; k < SLOT_TILE / THREADS; k++) {
    i64 slot = first_slot + THREADS * k + threadIdx.x;
    // With no keys there is one group, even if there are no rows.
    bool is_used = KEYS == 0 ? slot == 0 : slot < p.table.capacity + RESERVED_SLOTS && p.slots[slot * SLOT_WORDS] != 0;
    used |= u32(is_used) << k;
  }
  Tile tile = {0, 0, p.groups};
  for (int place = block_scan(__popc(used), tile.count); used; used &= used - 1)
    listed[place++] = u16(THREADS * (__ffs(used) - 1) + threadIdx.x);
  if (tile.count == 0) return;
  if (threadIdx.x == 0) taken = atomicAdd(p.written, u64(tile.count));
  __syncthreads();
  tile.first = taken;

  auto store_bit = bit_storer(tile);
  // Each warp writes whole words of the output's bitmaps, so the first warp may start before the tile.
#pragma unroll 1
  for (int at = int(threadIdx.x) - int(tile.first & 31); at - lane() < tile.count; at += THREADS) {
    i64 slot = first_slot + listed[max(min(at, tile.count - 1), 0)];
    OutputSink<decltype(store_bit)> store = {targets, 0, tile.first + at, at >= 0 && at < tile.count, store_bit};
    bool uses_cold = p.uses_cold;
    emit_results(state_at(const_cast<u64*>(p.slots), p.table, slot, uses_cold), in, store);
    emit_key(p, slot, store);
  }
}

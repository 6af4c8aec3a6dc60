// Where the outputs of a program go. mod.rs puts these in front:
//   Operands, Row, calculate and send, from source.rs
//   EACH, the rows that a thread has in flight
//   Picked, which is the number of rows or a mask of them

// Stores one row's outputs. A whole warp does so at once, for the 32 places of one word. A null holds zero.
template <class StoreBit>
struct Store {
  const Targets& targets;
  // The row of the input, and its place in the output.
  i64 row, place;
  bool is_live;
  StoreBit store_bit;

  template <class T>
  __device__ void put(int output, Maybe<T> result, Fault fault) const {
    const Target& target = targets.columns[output];
    T value = result.valid ? result.value : T();
    if constexpr (IS_SAME<T, bool>) store_bit(reinterpret_cast<u32*>(target.values), place, value && is_live);
    else if (is_live) reinterpret_cast<T*>(target.values)[place] = value;
    if (target.validity) store_bit(target.validity, place, result.valid && is_live);
    if (fault && is_live) targets.faults.fail(row, fault, output);
  }
};

// Every row.
__device__ __forceinline__ void store_rows(const Operands& operands, const Targets& targets, i64 rows) {
  auto store_bit = [](u32* bits, i64 place, bool value) { write_bit(bits, place, value); };
  for (i64 tile = i64(blockIdx.x) * THREADS * EACH; tile < rows; tile += row_step() * EACH) {
    Row results[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) results[k] = calculate(operands, min(tile + THREADS * k + threadIdx.x, rows - 1));
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      i64 row = tile + THREADS * k + threadIdx.x;
      if (row >= whole_warps(rows)) break;
      send(results[k], Store<decltype(store_bit)>{targets, row, row, row < rows, store_bit});
    }
  }
}

// The rows that this block's tile keeps. Warps line up with the words of the output, so the first may start before
// the tile.
__device__ __forceinline__ void store_rows(const Operands& operands, const Targets& targets, const Kept& kept) {
  __shared__ u16 listed[MASK_TILE];
  Tile tile = kept.list(blockIdx.x, listed);
  if (tile.count == 0) return;
  auto store_bit = [&](u32* bits, i64 place, bool value) {
    u32 word = __ballot_sync(WARP, value);
    if (lane() == 0) store_bits(bits, place >> 5, word, tile.first, tile.first + tile.count, tile.total);
  };
#pragma unroll 1
  for (int first = int(threadIdx.x & ~31) - int(tile.first & 31); first < tile.count; first += THREADS * EACH) {
    Row results[EACH];
    i64 rows[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      rows[k] = i64(blockIdx.x) * MASK_TILE + listed[max(min(first + THREADS * k + lane(), tile.count - 1), 0)];
      results[k] = calculate(operands, rows[k]);
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      if (first + THREADS * k >= tile.count) break;
      int at = first + THREADS * k + lane();
      send(results[k], Store<decltype(store_bit)>{targets, rows[k], tile.first + at, at >= 0 && at < tile.count, store_bit});
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_evaluate(
    const __grid_constant__ Operands operands, const __grid_constant__ Targets targets, const __grid_constant__ Picked picked) {
  store_rows(operands, targets, picked);
}

// Where the outputs of a program go. mod.rs puts these in front:
//   Operands, Inputs, Row, fetch, calculate and send, from source.rs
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

// The compiler moves no load past this call. Without it, a thread may wait for one row's loads before starting the next's.
__device__ inline void finish_fetching() { __syncwarp(); }

// Every row. Whole tiles come first, since they need no check for the end of the input.
__device__ __forceinline__ void store_rows(const Operands& operands, const Targets& targets, i64 rows) {
  auto store = [&](const Inputs& inputs, RowNumber row, bool is_live) {
    auto store_bit = [=](u32* bits, i64, bool value) { write_bit(bits + row.step / 32, row.base, value); };
    send(calculate(operands, inputs), Store<decltype(store_bit)>{targets, row, row, is_live, store_bit});
  };
  constexpr int TILE = THREADS * EACH;
  // If EACH is 1, the second loop takes every row, so that a long program's code is not compiled twice.
  i64 tiles = EACH > 1 ? rows / TILE : 0;
#pragma unroll 1
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    i64 base = tile * TILE + threadIdx.x;
    Inputs inputs[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) inputs[k] = fetch(operands, {base, THREADS * k});
    finish_fetching();
#pragma unroll
    for (int k = 0; k < EACH; k++) store(inputs[k], {base, THREADS * k}, true);
  }
#pragma unroll 1
  for (i64 row = tiles * TILE + first_row(); row < whole_warps(rows); row += row_step())
    store(fetch(operands, min(row, rows - 1)), row, row < rows);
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
    Inputs inputs[EACH];
    i64 rows[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      rows[k] = i64(blockIdx.x) * MASK_TILE + listed[max(min(first + THREADS * k + lane(), tile.count - 1), 0)];
      inputs[k] = fetch(operands, rows[k]);
    }
    finish_fetching();
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      if (first + THREADS * k >= tile.count) break;
      int at = first + THREADS * k + lane();
      Store<decltype(store_bit)> store = {targets, rows[k], tile.first + at, at >= 0 && at < tile.count, store_bit};
      send(calculate(operands, inputs[k]), store);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_evaluate(
    const __grid_constant__ Operands operands, const __grid_constant__ Targets targets, const __grid_constant__ Picked picked) {
  store_rows(operands, targets, picked);
}

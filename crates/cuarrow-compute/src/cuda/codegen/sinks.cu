// Where the outputs of a program go. mod.rs puts these in front:
//   Operands, Inputs, Row, fetch, calculate and emit, from source.rs
//   PER_THREAD, the rows that a thread has in flight
//   RowSelection, which is the number of rows or a mask of them

// Evaluates and stores every row. Whole tiles come first, since they need no check for the end of the input.
__device__ __forceinline__ void store_rows(const Operands& operands, const Targets& targets, i64 rows) {
  auto store = [&](const Inputs& inputs, RowNumber row, bool in_bounds) {
    auto store_bit = [=](u32* bits, i64, bool value) { write_bit(bits + row.step / 32, row.base, value); };
    emit(calculate(operands, inputs), OutputSink<decltype(store_bit)>{targets, row, row, in_bounds, store_bit});
  };
  constexpr int TILE = THREADS * PER_THREAD;
  // If PER_THREAD is 1, the second loop takes every row, so that a long program's code is not compiled twice.
  i64 tiles = PER_THREAD > 1 ? rows / TILE : 0;
#pragma unroll 1
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    i64 base = tile * TILE + threadIdx.x;
    Inputs inputs[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) inputs[k] = fetch(operands, {base, THREADS * k});
    finish_fetching();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) store(inputs[k], {base, THREADS * k}, true);
  }
#pragma unroll 1
  for (i64 row = tiles * TILE + first_row(); row < whole_warps(rows); row += row_step())
    store(fetch(operands, min(row, rows - 1)), row, row < rows);
}

// Evaluates and stores the rows that the mask keeps in this block's tile. Each warp writes whole words of the
// output's bitmaps, so the first warp may start before the tile.
__device__ __forceinline__ void store_rows(const Operands& operands, const Targets& targets, const KeptRows& kept) {
  __shared__ u16 listed[MASK_TILE];
  Tile tile = kept.list(blockIdx.x, listed);
  if (tile.count == 0) return;
  auto store_bit = bit_storer(tile);
#pragma unroll 1
  for (int first = int(threadIdx.x & ~31) - int(tile.first & 31); first < tile.count; first += THREADS * PER_THREAD) {
    Inputs inputs[PER_THREAD];
    i64 rows[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      rows[k] = i64(blockIdx.x) * MASK_TILE + listed[max(min(first + THREADS * k + lane(), tile.count - 1), 0)];
      inputs[k] = fetch(operands, rows[k]);
    }
    finish_fetching();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      if (first + THREADS * k >= tile.count) break;
      int at = first + THREADS * k + lane();
      OutputSink<decltype(store_bit)> store = {targets, rows[k], tile.first + at, at >= 0 && at < tile.count, store_bit};
      emit(calculate(operands, inputs[k]), store);
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_evaluate(
    const __grid_constant__ Operands operands, const __grid_constant__ Targets targets, const __grid_constant__ RowSelection picked) {
  store_rows(operands, targets, picked);
}

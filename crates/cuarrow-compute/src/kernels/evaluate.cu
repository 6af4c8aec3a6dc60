// Specialised by expression/cuda.rs, which puts these in front:
//   Operands, the columns and the literals
//   Maybe<Output> expression(const Operands&, i64 row, Fault&)
//   EACH, the rows that a thread has in flight

template <class T>
__device__ inline void store(u8* values, i64 row, i64 rows, T value) {
  if (row < rows) reinterpret_cast<T*>(values)[row] = value;
}

__device__ inline void store(u8* values, i64 row, i64 rows, bool value) {
  write_bit(reinterpret_cast<u32*>(values), row, value && row < rows);
}

// `validity` is null if no row can be, and `faults` if none can fail. A null row holds zero.
extern "C" __global__ __launch_bounds__(THREADS) void evaluate(const __grid_constant__ Operands operands, i64 rows,
                                                               u8* values, u32* validity, u64* faults) {
  for (i64 tile = i64(blockIdx.x) * THREADS * EACH; tile < rows; tile += row_step() * EACH) {
    Maybe<Output> results[EACH];
    Fault found[EACH] = {};
#pragma unroll
    for (int k = 0; k < EACH; k++)
      results[k] = expression(operands, min(tile + THREADS * k + threadIdx.x, rows - 1), found[k]);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      i64 row = tile + THREADS * k + threadIdx.x;
      if (row >= whole_warps(rows)) break;
      store(values, row, rows, results[k].valid ? results[k].value : Output());
      if (validity) write_bit(validity, row, results[k].valid && row < rows);
      if (found[k] && row < rows) report(faults, row, found[k]);
    }
  }
}

// Loading the inputs of several rows before any is used. This file must come after `fetch` and PER_THREAD.

// The compiler moves no load past this call. Without it, a thread may wait for one row's loads before it starts the
// loads of the next row.
__device__ inline void finish_fetching() { __syncwarp(); }

// Loads the inputs of the row `base`, and of each THREADS-th row after it. A row past the end gets the last row's
// inputs.
__device__ __forceinline__ void fetch_rows(const Operands& in, i64 base, i64 rows, Inputs (&inputs)[PER_THREAD]) {
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) inputs[k] = fetch(in, min(base + THREADS * k, rows - 1));
  finish_fetching();
}

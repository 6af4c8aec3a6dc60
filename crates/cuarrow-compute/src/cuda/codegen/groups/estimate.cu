// Estimates the number of groups with HyperLogLog, and finds the range of the keys' bits.

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_estimate_groups(
    const __grid_constant__ Operands in, const __grid_constant__ Estimate p) {
  __shared__ u32 registers[REGISTERS];
  for (int at = threadIdx.x; at < REGISTERS; at += THREADS) registers[at] = 0;
  __syncthreads();
  u64 greatest = 0, inverted_least = 0;
#pragma unroll 1
  for (i64 base = i64(blockIdx.x) * THREADS * PER_THREAD + threadIdx.x; base - lane() < p.rows; base += row_step() * PER_THREAD) {
    Inputs inputs[PER_THREAD];
    fetch_rows(in, base, p.rows, inputs);
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      KeyedRow keyed(in, inputs[k], 0u, p.seed, base + THREADS * k < p.rows);
      if (!keyed.is_kept()) continue;
      u64 hash = keyed.code.hash();
      atomicMax(registers + hash % REGISTERS, __clzll(hash | REGISTERS) + 1);
      if (keyed.code.reserved() < 0) greatest = max(greatest, keyed.code.bits), inverted_least = max(inverted_least, ~keyed.code.bits);
    }
  }
  __syncthreads();
  auto update_max = [](u64* word, u64 value) {
    if (value > __ldcg(word)) atomicMax(word, value);
  };
  for (int at = threadIdx.x; at < REGISTERS; at += THREADS) update_max(p.found + at, registers[at]);
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2) {
    greatest = max(greatest, __shfl_down_sync(FULL_WARP, greatest, step));
    inverted_least = max(inverted_least, __shfl_down_sync(FULL_WARP, inverted_least, step));
  }
  if (lane() == 0) update_max(p.found + REGISTERS, greatest), update_max(p.found + REGISTERS + 1, inverted_least);
}

// Estimates the number of groups with HyperLogLog, and finds the range of the keys' bits.

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_estimate_groups(
    const __grid_constant__ Operands in, const __grid_constant__ Estimate p) {
  __shared__ u32 registers[REGISTERS];
  for (int at = threadIdx.x; at < REGISTERS; at += THREADS) registers[at] = 0;
  __syncthreads();
  u64 greatest = 0, not_least = 0;
#pragma unroll 1
  for (i64 base = i64(blockIdx.x) * THREADS * EACH + threadIdx.x; base - lane() < p.rows; base += row_step() * EACH) {
    Inputs inputs[EACH];
    fetch_rows(in, base, p.rows, inputs);
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      Keyed own(in, inputs[k], 0u, p.seed, base + THREADS * k < p.rows);
      if (!own.is_kept()) continue;
      u64 hash = own.code.hash();
      atomicMax(registers + hash % REGISTERS, __clzll(hash | REGISTERS) + 1);
      if (own.code.reserved() < 0) greatest = max(greatest, own.code.bits), not_least = max(not_least, ~own.code.bits);
    }
  }
  __syncthreads();
  auto raise = [](u64* word, u64 value) {
    if (value > __ldcg(word)) atomicMax(word, value);
  };
  for (int at = threadIdx.x; at < REGISTERS; at += THREADS) raise(p.found + at, registers[at]);
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2) {
    greatest = max(greatest, __shfl_down_sync(WARP, greatest, step));
    not_least = max(not_least, __shfl_down_sync(WARP, not_least, step));
  }
  if (lane() == 0) raise(p.found + REGISTERS, greatest), raise(p.found + REGISTERS + 1, not_least);
}

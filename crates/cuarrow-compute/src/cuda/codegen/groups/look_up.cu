// For each row, finds the first build row with the same keys. The functions in the namespace `built` read the build
// rows.

extern "C" __global__ __launch_bounds__(THREADS) void cuarrow_look_up(
    const __grid_constant__ Operands in, const __grid_constant__ built::Operands build_keys, const __grid_constant__ LookUp p) {
  constexpr int SLOT_WORDS = 1 + IS_64_BITS;
  auto read = [&](i64 at) { return __ldg(p.slots + at * SLOT_WORDS); };
#pragma unroll 1
  for (i64 base = i64(blockIdx.x) * THREADS * PER_THREAD + threadIdx.x; base - lane() < p.rows; base += row_step() * PER_THREAD) {
    Inputs inputs[PER_THREAD];
    fetch_rows(in, base, p.rows, inputs);

    i64 homes[PER_THREAD];
    u64 words[PER_THREAD], seen[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      KeyCode code = code_of(calculate(in, inputs[k]), p.table.seed);
      homes[k] = code.is_left_out() ? -1 : home_of(code, p.table);
      words[k] = code.word(0);
      seen[k] = homes[k] < 0 ? 0 : read(homes[k]);
    }
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      auto has_keys = [&](u32 other) {
        return have_same_keys(calculate(in, inputs[k]), built::calculate(build_keys, built::fetch(build_keys, i64(other))));
      };
      i64 slot = search(p.table, homes[k], seen[k], words[k], read, [](i64) { return 0ull; }, has_keys);
      __syncwarp();
      i64 row = base + THREADS * k;
      if (row - lane() >= p.rows) break;
      if (row < p.rows) __stcs(p.found + row, slot < 0 ? 0 : ~__ldg(row_in(const_cast<u64*>(p.slots) + slot * SLOT_WORDS)));
      write_bit(p.validity, row, row < p.rows && slot >= 0);
    }
  }
}

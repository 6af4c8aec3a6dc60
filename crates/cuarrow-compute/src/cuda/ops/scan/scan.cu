// The kernels of a running total. `Total` is f64 or u64. Integers wrap, so the total before the first row that
// overflows is still right.

constexpr int PER_THREAD = SCAN_TILE / THREADS;

// A thread has this row, and every 32nd after it.
__device__ inline i64 thread_row() { return i64(blockIdx.x) * SCAN_TILE + threadIdx.x / 32 * (32 * PER_THREAD) + lane(); }

// Reads this thread's rows. Nulls, and rows past the end, are zero.
template <class Total>
__device__ inline void read_rows(const Scan& p, Total (&values)[PER_THREAD]) {
  const Column& column = p.column;
  auto read_each = [&](auto read) {
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) values[k] = thread_row() + 32 * k < p.rows ? read(thread_row() + 32 * k) : Total(0);
  };
  if constexpr (IS_SAME<Total, f64>) {
    if (column.width == 8) read_each([&](i64 row) { return load<f64>(column.values, row); });
    else if (column.width == 4) read_each([&](i64 row) { return to_f64(load<f32>(column.values, row)); });
    else read_each([&](i64 row) { return to_f64(load<f16>(column.values, row)); });
  } else {
    if (column.width == 8) read_each([&](i64 row) { return load<u64>(column.values, row); });
    else if (column.width == 4) read_each([&](i64 row) { return u64(load<u32>(column.values, row)); });
    else if (column.width == 2) read_each([&](i64 row) { return u64(load<u16>(column.values, row)); });
    else if (column.width == 1) read_each([&](i64 row) { return u64(column.values[row]); });
    else read_each([&](i64 row) { return u64(column.flag(row)); });
    int unused_bits = p.is_signed ? 64 - 8 * int(column.width) : 0;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) values[k] = u64(i64(values[k] << unused_bits) >> unused_bits);
  }
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++)
    if (thread_row() + 32 * k < p.rows && !column.validity[thread_row() + 32 * k]) values[k] = 0;
}

template <class Total>
KERNEL sum_tiles(const Scan& p) {
  Total values[PER_THREAD], sum = 0, total;
  read_rows(p, values);
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) sum += values[k];
  block_scan(sum, total);
  if (threadIdx.x == 0) p.sums[blockIdx.x] = reinterpret<u64>(total);
}

__device__ inline void check_step(const Scan&, i64, f64, f64) {}

__device__ inline void check_step(const Scan& p, i64 row, u64 value, u64 after) {
  u64 before = after - value;
  bool is_negative = p.is_signed && i64(value) < 0, overflowed = after < before;
  if (p.offset_width > 0) overflowed = is_negative || i64(value | after) < 0;
  else if (p.is_signed) overflowed = (i64(after) < i64(before)) != is_negative;
  if (overflowed) p.faults.fail(row, is_negative ? NEGATIVE : OVERFLOWED);
}

// Writes the running totals of one tile. `sums` must have been scanned.
template <class Total>
KERNEL scan_tiles(const Scan& p) {
  Total values[PER_THREAD], totals[PER_THREAD], in_warp = 0, unused;
  read_rows(p, values);
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    totals[k] = in_warp + warp_scan(values[k]);
    in_warp = __shfl_sync(FULL_WARP, totals[k], 31);
  }
  Total before = reinterpret<Total>(p.sums[blockIdx.x]) + block_scan(lane() == 31 ? in_warp : Total(0), unused);
  if (p.offset_width > 0 && first_row() == 0) store_integer(p.totals, p.offset_width, 0, 0);
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    i64 row = thread_row() + 32 * k;
    u64 total = reinterpret<u64>(before + totals[k]);
    if (p.validity && row < whole_warps(p.rows)) write_bit(p.validity, row, row < p.rows && p.column.validity[row]);
    if (row >= p.rows) continue;
    check_step(p, row, values[k], before + totals[k]);
    store_integer(p.totals, p.offset_width == 4 ? 4 : 8, row + (p.offset_width > 0), total);
  }
}

// Gathers rows that are ranges of bytes, or of a child's rows. One kernel measures the rows, and a second writes
// their offsets. A third spreads their items evenly over threads, so that a long row costs no more than many short
// rows.

constexpr int ROWS_PER_THREAD = RANGE_TILE / THREADS;

// The range of a row of the input, which is empty for the row -1. For bytes, the start is an address.
__device__ inline Range range_of(const Job& job, i64 row) {
  const Column& from = job.from;
  if (row < 0 || !from.validity[row]) return {0, 0};
  if (from.kind == Kind::Views) {
    Bytes bytes = from.view(row);
    return {i64(bytes.data), bytes.len <= MAX_INLINE_BYTES ? 0 : bytes.len};
  }
  i64 start = from.offset(from.values, row);
  if (from.kind == Kind::ListViews) return {start, from.offset(from.data, row)};
  return {(job.are_bytes ? i64(from.data) : 0) + start, from.offset(from.values, row + 1) - start};
}

__device__ inline i64 new_offset(const Job& job, i64 row) { return load_offset(job.offsets, job.width, row); }

// Puts the lengths of this thread's rows in `lens`, and returns their sum.
__device__ inline u64 measure(const Job& job, const Indices& indices, i64 first, u64* lens) {
  u64 sum = 0;
#pragma unroll
  for (int k = 0; k < ROWS_PER_THREAD; k++)
    sum += lens[k] = first + k < indices.len ? min(u64(range_of(job, indices[first + k]).len), SUM_LIMIT) : 0;
  return sum;
}

KERNEL measure_ranges(const GatherRanges& p) {
  i64 column = blockIdx.x % u32(p.jobs.count), tile = blockIdx.x / u32(p.jobs.count);
  u64 lens[ROWS_PER_THREAD], total;
  block_scan(measure(p.jobs[column], p.indices, tile * RANGE_TILE + threadIdx.x * ROWS_PER_THREAD, lens), total);
  if (threadIdx.x == 0) p.sums[column * (p.tiles + 1) + tile] = min(total, SUM_LIMIT);
}

// Writes the offsets of the output. `sums` must have been scanned.
KERNEL write_range_offsets(const GatherRanges& p) {
  i64 column = blockIdx.x % u32(p.jobs.count), tile = blockIdx.x / u32(p.jobs.count);
  const Job& job = p.jobs[column];
  i64 first = tile * RANGE_TILE + threadIdx.x * ROWS_PER_THREAD;
  u64 lens[ROWS_PER_THREAD], total;
  u64 offset = p.sums[column * (p.tiles + 1) + tile] + block_scan(measure(job, p.indices, first, lens), total);
#pragma unroll
  for (int k = 0; k < ROWS_PER_THREAD; k++) {
    if (first + k <= p.indices.len) store_integer(job.offsets, job.width == 8 ? 8 : 4, first + k, offset);
    offset += lens[k];
  }
}

// Some consecutive rows of the output, in shared memory. The positions of their items count from the start of a tile.
struct Window {
  int ends[RANGE_TILE];
  // For each row, what to add to an item's position to get its source.
  i64 shifts[RANGE_TILE];

  __device__ int row_of(int at) const {
    int row = 0;
#pragma unroll
    for (int step = RANGE_TILE / 2; step > 0; step /= 2) row += ends[row + step - 1] <= at ? step : 0;
    return row;
  }

  // Copies the bytes in [first, end). Each thread writes a word at a time.
  __device__ void copy(int first, int end, u8* to) const {
#pragma unroll 1
    for (int word = first / 8 + threadIdx.x; 8 * word < end; word += THREADS) {
      int row = row_of(max(8 * word, first));
      u8 bytes[8];
#pragma unroll
      for (int k = 0; k < 8; k++) {
        int at = min(max(8 * word + k, first), end - 1);
        while (ends[row] <= at) row++;
        bytes[k] = *reinterpret_cast<const u8*>(shifts[row] + at);
      }
      u64 whole = 0;
#pragma unroll
      for (int k = 0; k < 8; k++) whole |= u64(bytes[k]) << 8 * k;
      if (first <= 8 * word && 8 * word + 8 <= end) {
        reinterpret_cast<u64*>(to)[word] = whole;
      } else {
#pragma unroll 1
        for (int at = max(8 * word, first); at < min(8 * word + 8, end); at++) to[at] = u8(whole >> at % 8 * 8);
      }
    }
  }
};

// A block writes one tile of items. It loads as many windows as it takes to cover the rows of those items.
KERNEL write_range_items(const GatherRanges& p) {
  __shared__ Window window;
  const Job& job = p.jobs[blockIdx.x % u32(p.jobs.count)];
  i64 start = i64(blockIdx.x / u32(p.jobs.count)) * ITEM_TILE, rows = p.indices.len, row_at = 0;
  int count = int(max(min(job.total - start, i64(ITEM_TILE)), i64(0)));
  bool needs_search = true;
  for (int first = 0; first < count; row_at += RANGE_TILE) {
    // There may be any number of empty rows before the next item.
    if (needs_search) row_at = partition_point(rows, [&](i64 row) { return new_offset(job, row + 1) <= start + first; });
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ROWS_PER_THREAD; k++) {
      int place = threadIdx.x + THREADS * k;
      i64 row = min(row_at + place, rows - 1), begin = new_offset(job, row) - start;
      window.ends[place] = int(min(new_offset(job, row + 1) - start, i64(count)));
      if (begin < count) window.shifts[place] = range_of(job, p.indices[row]).start - begin;
    }
    __syncthreads();
    int end = window.ends[RANGE_TILE - 1];
    needs_search = end == first;
    if (job.are_bytes && !needs_search) window.copy(first, end, job.items + start);
#pragma unroll 1
    for (int at = first + threadIdx.x; !job.are_bytes && at < end; at += THREADS)
      reinterpret_cast<i64*>(job.items)[start + at] = window.shifts[window.row_of(at)] + at;
    first = end;
  }
}

// Writes views that point at the gathered bytes. A null row becomes empty.
KERNEL repoint_views(const RepointViews& p) {
  for (i64 row = first_row(); row < p.indices.len; row += row_step()) {
    i64 source = p.indices[row];
    TwoWords view = {0, 0};
    if (source >= 0 && p.from.validity[source])
      view = {load<u64>(p.from.values, 2 * source), load<u64>(p.from.values, 2 * source + 1)};
    if (u32(view.low) > MAX_INLINE_BYTES) view.high = u64(p.offsets[row]) << 32;
    reinterpret_cast<TwoWords*>(p.views)[row] = view;
  }
}

KERNEL sizes_of_ranges(const SizesOfRanges& p) {
  for (i64 row = first_row(); row < p.rows; row += row_step())
    store_integer(p.sizes, p.width, row, load_offset(p.offsets, p.width, row + 1) - load_offset(p.offsets, p.width, row));
}

// Gathers bitmaps and fixed-width values. A block lists the source rows of its tile in shared memory, and then
// gathers each column by that list.

// Calls `body` with the value for a null index, as a type whose size is the move's unit.
template <class Body>
__device__ __forceinline__ void with_unit(const Move& move, Body body) {
  switch (move.unit) {
    case 1: return body(u8(move.fill));
    case 2: return body(u16(move.fill));
    case 4: return body(u32(move.fill));
    case 8: return body(u64(move.fill));
    case 16: return body(TwoWords{move.fill, 0});
  }
}

template <class T, class Source>
__device__ inline void move_values(const Job& job, Tile tile, Source source, T fill) {
  const T* from = reinterpret_cast<const T*>(job.spec.from.data);
  T* to = reinterpret_cast<T*>(job.to) + tile.first;
  // All of a round's loads are issued before its first store.
  constexpr int PER_THREAD = sizeof(T) > 8 ? 4 : 8;
  for (int first = threadIdx.x; first < tile.count; first += THREADS * PER_THREAD) {
    T values[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      i64 row = source(min(first + THREADS * k, tile.count - 1));
      values[k] = row < 0 ? fill : from[row];
    }
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      if (first + THREADS * k < tile.count) to[first + THREADS * k] = values[k];
  }
}

// Each warp writes whole words of the output, so the first warp may start before the tile.
template <class Source>
__device__ inline void move_bits(const Job& job, Tile tile, Source source) {
  constexpr int PER_THREAD = 8;
  const Move& move = job.spec;
  for (int first = int(threadIdx.x & ~31) - int(tile.first & 31); first < tile.count; first += THREADS * PER_THREAD) {
    u32 bytes[PER_THREAD], bit_indices[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      i64 row = source(max(min(first + THREADS * k + lane(), tile.count - 1), 0));
      bit_indices[k] = u32(move.from.offset + row) & 7;
      bytes[k] = row < 0 ? 0 : 0xff;
      if ((row >= 0) & (move.from.data != nullptr)) bytes[k] = move.from.data[(move.from.offset + row) >> 3];
    }
    u32 word = 0;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      u32 ballot = __ballot_sync(FULL_WARP, bytes[k] >> bit_indices[k] & 1);
      if (lane() == k) word = ballot;
    }
    int place = first + THREADS * lane();
    if (lane() < PER_THREAD && place < tile.count)
      store_bits(reinterpret_cast<u32*>(job.to), (tile.first + place) >> 5, word, tile.first,
                 tile.first + tile.count, tile.total);
  }
}

template <class Params, class Source>
__device__ inline void move_all(const Params& p, Tile tile, Source source) {
#pragma unroll 1
  for (int index = blockIdx.x % p.splits; index < p.jobs.count; index += p.splits) {
    const Job& job = p.jobs[index];
    if (job.spec.unit == BIT) move_bits(job, tile, source);
    with_unit(job.spec, [&](auto fill) { move_values(job, tile, source, fill); });
#pragma unroll 1
    for (int place = threadIdx.x; job.spec.unit == ROW_NUMBER && place < tile.count; place += THREADS)
      store_integer(job.to, job.spec.units, tile.first + place, source(place));
  }
}

KERNEL move_masked(const MoveMasked& p) {
  __shared__ u16 rows[MASK_TILE];
  i64 index = blockIdx.x / p.splits;
  Tile tile = p.kept.list(index, rows);
  if (tile.count > 0) move_all(p, tile, [&](int place) { return index * MASK_TILE + rows[place]; });
}

KERNEL move_indexed(const MoveIndexed& p) {
  __shared__ i64 rows[INDEX_TILE];
  i64 first = i64(blockIdx.x / p.splits) * INDEX_TILE;
  Tile tile = {first, int(min(p.indices.len - first, i64(INDEX_TILE))), p.indices.len};
  for (int place = threadIdx.x; place < tile.count; place += THREADS) rows[place] = p.indices[first + place];
  __syncthreads();
  move_all(p, tile, [&](int place) { return rows[place]; });
}

// Gathers rows of several pieces each. A block moves one tile of the output's pieces, whichever rows they are in.
KERNEL move_wide(const MoveWide& p) {
  constexpr int PER_THREAD = WIDE_TILE / THREADS;
  __shared__ i64 rows[WIDE_TILE / 2 + 1];
  i64 units = p.job.spec.units, first = i64(blockIdx.x) * WIDE_TILE;
  i64 first_row = first / units, skipped = first - first_row * units;
  int count = int(min(p.indices.len * units - first, i64(WIDE_TILE)));
  // The row of a piece, counted from the tile's first.
  auto row_of = [&](int at) { return units > WIDE_TILE ? u32(skipped + at >= units) : u32(skipped + at) / u32(units); };
#pragma unroll 1
  for (u32 row = threadIdx.x; row <= row_of(count - 1); row += THREADS) rows[row] = p.indices[first_row + row];
  __syncthreads();
  i64 sources[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) {
    int at = min(int(threadIdx.x) + THREADS * k, count - 1);
    i64 row = row_of(at);
    sources[k] = rows[row] < 0 ? -1 : (rows[row] - row) * units + skipped + at;
  }
  with_unit(p.job.spec, [&](auto fill) {
    using T = decltype(fill);
    T values[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) values[k] = sources[k] < 0 ? fill : load<T>(p.job.spec.from.data, sources[k]);
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      if (threadIdx.x + THREADS * k < count) reinterpret_cast<T*>(p.job.to)[first + threadIdx.x + THREADS * k] = values[k];
  });
}

// A block sorts its tile of each column in shared memory, so that it writes each partition's rows together.
KERNEL move_partitioned(const MovePartitioned& p) {
  constexpr int PER_THREAD = PARTITION_TILE / THREADS;
  __shared__ u64 slots[PARTITION_TILE];
  __shared__ SortedTile<PER_THREAD> sorted;
  i64 first = i64(blockIdx.x) * PARTITION_TILE;
  int count = int(min(p.rows - first, i64(PARTITION_TILE))), thread_row = sorted.thread_row();
  u32 partition_ids[PER_THREAD], ranks[PER_THREAD];
#pragma unroll
  for (int k = 0; k < PER_THREAD; k++) partition_ids[k] = thread_row + 32 * k < count ? (p.partition_ids + first + thread_row)[32 * k] : DIGITS - 1;
  sorted.rank(p.digit_offsets, [&](int k) { return partition_ids[k]; }, reinterpret_cast<u32*>(slots), ranks);

  // `read` takes a row of the tile, and `write` a row of the output and its value.
  auto move = [&](auto read, auto write) {
    decltype(read(0)) values[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) values[k] = read(min(thread_row + 32 * k, count - 1));
    __syncthreads();
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) slots[ranks[k]] = values[k];
    __syncthreads();
#pragma unroll 4
    for (int slot = threadIdx.x; slot < count; slot += THREADS) write(sorted.target(slot), slots[slot]);
  };
#pragma unroll 1
  for (int index = 0; index < p.jobs.count; index++) {
    const Job& job = p.jobs[index];
    i64 unit = job.spec.unit, words = unit / 8;
    if (unit == 8 || unit == 16) {
      const u64* from = reinterpret_cast<const u64*>(job.spec.from.data) + first * words;
#pragma unroll 1
      for (int word = 0; word < words; word++)
        move([&](int row) { return from[row * int(words) + word]; },
             [&](i64 row, u64 value) { reinterpret_cast<u64*>(job.to)[row * words + word] = value; });
    } else {
      // Narrower values and row numbers have four bytes at most.
      auto read = [&](int row) {
        return u32(unit == ROW_NUMBER ? first + row : load_unsigned(job.spec.from.data, min(unit, i64(4)), first + row));
      };
      move(read, [&](i64 row, u64 value) { store_integer(job.to, min(unit, i64(4)), row, value); });
    }
  }
}

// Assigns rows to partitions. cpu/partition.rs has the same hash, for the host.

__device__ inline u64 mix_value(u64 hash, const Key& key, i64 row) {
  i64 at = key.locate(row);
  if (!key.is_valid(at)) return mix(hash, ~0ull);
  const Column& values = key.values;
  if (values.kind == Kind::Bits) return mix(mix(hash, 1), values.flag(at));
  if (key.order <= Order::Float && values.width <= 8) {
    u64 word = load_unsigned(values.values, values.width, at);
    return mix(mix(hash, values.width), key.order == Order::Float ? canonical(word, values.width) : word);
  }
  Bytes bytes = values.bytes(at);
  hash = mix(hash, bytes.len);
#pragma unroll 1
  for (i64 first = 0; first < bytes.len; first += 8) hash = mix(hash, word_at(bytes, first));
  return hash;
}

KERNEL hash_rows(const HashRows& p) {
  for (i64 row = first_row(); row < p.hashes.rows; row += row_step()) {
    u64 hash = p.hashes.before ? p.hashes.before[row] : 0;
#pragma unroll 1
    for (int index = 0; index < p.hashes.keys.count; index++) hash = mix_value(hash, p.hashes.keys[index], row);
    if (p.after) p.after[row] = hash;
    else p.partition_ids[row] = u32(__umul64hi(hash, p.hashes.partitions));
  }
}

// Gives each row its partition, and counts the partitions. With a WIDTH above zero, there is one key, which is hashed
// here: see `specialized`. With a WIDTH of zero, the rows have been hashed already.
template <int WIDTH>
KERNEL count_partitions(const CountPartitions& p) {
  constexpr int PER_THREAD = 8;
  i64 rows = p.hashes.rows;
  auto hash_of = [&](i64 row) {
    if constexpr (WIDTH > 0) return mix_value(0, specialized<WIDTH>(p.hashes.keys[0]), row);
    else return p.hashes.before[row];
  };
  p.counter.count<PARTITION_TILE>(rows, [&](i64 first, u32* counts) {
#pragma unroll 1
    for (i64 start = first + threadIdx.x; start < min(first + PARTITION_TILE, rows); start += THREADS * PER_THREAD) {
      u64 hashes[PER_THREAD];
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) hashes[k] = hash_of(min(start + THREADS * k, rows - 1));
#pragma unroll
      for (int k = 0; k < PER_THREAD && start + THREADS * k < rows; k++) {
        u32 partition = u32(__umul64hi(hashes[k], u32(p.hashes.partitions)));
        p.partition_ids[start + THREADS * k] = u8(partition);
        atomicAdd(counts + partition, 1u);
      }
    }
  });
}

// Finds where each partition ends, once the rows' partitions are sorted.
KERNEL find_ends(const FindEnds& p) {
  for (i64 partition = first_row(); partition < p.partitions; partition += row_step())
    p.ends[partition] = partition_point(p.rows, [&](i64 place) { return p.partition_ids[place] <= partition; });
}

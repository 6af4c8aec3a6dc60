// Assigns rows to partitions. partition.rs has the same hash, for the host.

__device__ inline u64 mix(u64 hash, u64 word) {
  hash = (hash ^ word) + 0x9e3779b97f4a7c15ull;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9ull;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111ebull;
  return hash ^ hash >> 31;
}

__device__ inline u64 mix_value(u64 hash, const Key& key, i64 row) {
  i64 at = key.locate(row);
  if (!key.is_valid(at)) return mix(hash, ~0ull);
  const Column& values = key.values;
  if (values.kind == BITS) return mix(mix(hash, 1), values.flag(at));
  if (key.order <= FLOAT && values.width <= 8) {
    u64 word = load_unsigned(values.values, values.width, at);
    return mix(mix(hash, values.width), key.order == FLOAT ? canonical(word, values.width) : word);
  }
  Bytes bytes = values.bytes(at);
  hash = mix(hash, bytes.len);
  for (i64 first = 0; first < bytes.len; first += 8) {
    u64 word = 0;
    for (int k = 0; k < 8 && first + k < bytes.len; k++) word |= u64(bytes.data[first + k]) << 8 * k;
    hash = mix(hash, word);
  }
  return hash;
}

struct Keys {
  i64 count;
  Key keys[8];
};

// Carries on from the hashes `before`, if any. It writes `after` if there are more keys, and otherwise `parts`.
extern "C" __global__ void hash_rows(const __grid_constant__ Keys all, i64 rows, const u64* before, u64* after,
                                     u64 partitions, u32* parts) {
  for (i64 row = first_row(); row < rows; row += row_step()) {
    u64 hash = before ? before[row] : 0;
    for (int index = 0; index < all.count; index++) hash = mix_value(hash, all.keys[index], row);
    if (after) after[row] = hash;
    else parts[row] = u32(__umul64hi(hash, partitions));
  }
}

// Where each partition ends, once the rows are in `order`.
extern "C" __global__ void find_partitions(const u32* parts, const u32* order, i64 rows, i64 partitions, u64* ends) {
  for (i64 part = first_row(); part < partitions; part += row_step())
    ends[part] = partition_point(rows, [&](i64 place) { return parts[order[place]] <= part; });
}

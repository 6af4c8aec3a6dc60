// A row, with a word that is less for a row that comes earlier. Rows with the same word need a closer look.
struct Entry {
  u64 code;
  u32 row;
};

// The order of two rows by all of their keys, with nulls last. Inlined, it would take seconds to compile.
__device__ __noinline__ inline int compare_rows(const Directed* keys, i64 count, u32 a, u32 b) {
#pragma unroll 1
  for (i64 index = 0; index < count; index++) {
    const Key& key = keys[index].key;
    i64 at_a = key.locate(a), at_b = key.locate(b);
    bool has_a = key.is_valid(at_a), has_b = key.is_valid(at_b);
    if (has_a != has_b) return has_a ? -1 : 1;
    if (!has_a || at_a == at_b) continue;
    u64 of_a = key.limb(at_a, 0), of_b = key.limb(at_b, 0);
    int order = of_a != of_b ? (of_a < of_b ? -1 : 1) : key.order == Order::Bytes || key.values.width > 8 ? compare_rest(key, a, b) : 0;
    if (order != 0) return keys[index].descending ? -order : order;
  }
  return 0;
}

struct Candidates : CandidatesFields {
  __device__ u32 row_at(i64 place) const { return rows ? load<u32>(rows, place) : u32(place); }

  // See `narrowed` for WIDTH. A null has the greatest word, which a value may have too.
  template <int WIDTH>
  __device__ Entry entry(u32 row) const {
    Key key = narrowed<WIDTH>(first_key.key);
    i64 at = key.locate(row);
    u64 code = key.limb(at, 0) ^ (first_key.descending ? ~0ull : 0);
    return {key.is_valid(at) ? code : ~0ull, row};
  }

  // Of equal rows, the earlier comes first.
  __device__ bool is_before(Entry a, Entry b) const {
    if (a.code != b.code) return a.code < b.code;
    bool is_equal = a.row == b.row || (is_one_limb && a.code != ~0ull);
    int order = is_equal ? 0 : compare_rows(reinterpret_cast<const Directed*>(keys), key_count, a.row, b.row);
    return order != 0 ? order < 0 : a.row < b.row;
  }

  // Calls `visit` with this thread's share of this block's chunk.
  template <int WIDTH, class Visit>
  __device__ void for_each_in_chunk(i64 chunk, Visit visit) const {
    constexpr int EACH = WIDTH > 0 ? 8 : 1;
    i64 end = min((blockIdx.x + i64(1)) * chunk, len);
#pragma unroll 1
    for (i64 base = blockIdx.x * chunk + threadIdx.x; base < end; base += blockDim.x * EACH) {
      Entry entries[EACH];
#pragma unroll
      for (int k = 0; k < EACH; k++) entries[k].row = row_at(min(base + blockDim.x * k, end - 1));
#pragma unroll
      for (int k = 0; k < EACH; k++) entries[k] = entry<WIDTH>(entries[k].row);
#pragma unroll
      for (int k = 0; k < EACH; k++)
        if (base + blockDim.x * k < end) visit(entries[k]);
    }
  }
};

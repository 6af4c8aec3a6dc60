// The methods of `Candidates` in mod.rs, which compare rows.

// A row, with a code that is less for a row that sorts earlier. Rows with the same code are compared in full.
struct Entry {
  u64 code;
  u32 row;
};

// The order of two rows by all of their keys, with nulls last. Inlined, it would take seconds to compile.
__device__ __noinline__ inline int compare_rows(const SortKey* keys, i64 count, u32 a, u32 b) {
#pragma unroll 1
  for (i64 index = 0; index < count; index++) {
    const Key& key = keys[index].key;
    i64 at_a = key.locate(a), at_b = key.locate(b);
    bool has_a = key.is_valid(at_a), has_b = key.is_valid(at_b);
    if (has_a != has_b) return has_a ? -1 : 1;
    if (!has_a || at_a == at_b) continue;
    u64 of_a = key.limb(at_a, 0), of_b = key.limb(at_b, 0);
    int order = of_a != of_b ? (of_a < of_b ? -1 : 1) : key.has_several_limbs() ? compare_rest(key, a, b) : 0;
    if (order != 0) return keys[index].descending ? -order : order;
  }
  return 0;
}

// The type of the first key, as far as a kernel is compiled for it. See `specialized` for WIDTH and ARE_FLOATS.
template <int KEY_WIDTH, bool KEYS_ARE_FLOATS = false>
struct KeyType {
  static constexpr int WIDTH = KEY_WIDTH, PER_THREAD = WIDTH > 0 ? 8 : 1;
  static constexpr bool ARE_FLOATS = KEYS_ARE_FLOATS;
};

struct Candidates : CandidatesFields {
  __device__ u32 row_at(u32 place) const { return rows ? load<u32>(rows, place) : place; }

  // The entry for a row. A null gets the greatest code, which a value may have too.
  template <class K>
  __device__ Entry entry(u32 row) const {
    Key key = specialized<K::WIDTH, K::ARE_FLOATS>(first_key.key);
    i64 at = key.locate(row);
    u64 code = key.limb(at, 0) ^ (first_key.descending ? ~0ull : 0);
    return {key.is_valid(at) ? code : ~0ull, row};
  }

  // Whether rows that have this code are equal in all keys.
  __device__ bool is_decisive(u64 code) const { return is_one_limb && code != ~0ull; }

  // Whether `a` sorts before `b`. Of two equal rows, the one with the lower row number comes first.
  __device__ bool is_before(Entry a, Entry b) const {
    if (a.code != b.code) return a.code < b.code;
    bool is_equal = a.row == b.row || is_decisive(a.code);
    int order = is_equal ? 0 : compare_rows(reinterpret_cast<const SortKey*>(keys), key_count, a.row, b.row);
    return order != 0 ? order < 0 : a.row < b.row;
  }

  // Goes through this thread's share of this block's chunk, a few rows at a time. `may_be_wanted` is a quick test
  // that gets each of those rows, and may get one twice. If it returns true for any of them, `visit` then gets each
  // of them once.
  template <class K, class CheckQuickly, class Visit>
  __device__ void for_each_in_chunk(u32 chunk, CheckQuickly may_be_wanted, Visit visit) const {
    u32 first = blockIdx.x * chunk, count = min(chunk, u32(len) - first);
#pragma unroll 1
    for (u32 base = threadIdx.x; base < count; base += blockDim.x * K::PER_THREAD) {
      Entry entries[K::PER_THREAD];
#pragma unroll
      for (int k = 0; k < K::PER_THREAD; k++) entries[k].row = row_at(first + min(base + blockDim.x * k, count - 1));
#pragma unroll
      for (int k = 0; k < K::PER_THREAD; k++) entries[k] = entry<K>(entries[k].row);
      bool is_wanted = false;
#pragma unroll
      for (int k = 0; k < K::PER_THREAD; k++) is_wanted |= may_be_wanted(entries[k]);
#pragma unroll 1
      for (u32 at = base; is_wanted && at < min(base + blockDim.x * K::PER_THREAD, count); at += blockDim.x)
        visit(K::PER_THREAD == 1 ? entries[0] : entry<K>(row_at(first + at)));
    }
  }
};

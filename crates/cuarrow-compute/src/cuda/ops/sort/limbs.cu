// The kernels of limbs.rs.

// Merges this warp's values into a word that many warps share: by their maximum if IS_MAX, and otherwise by bitwise
// or.
template <bool IS_MAX>
__device__ inline void merge_into(u64* shared, u64 word) {
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2) {
    u64 other = __shfl_down_sync(FULL_WARP, word, step);
    word = IS_MAX ? max(word, other) : word | other;
  }
  if (lane() != 0) return;
  u64 seen = *static_cast<volatile u64*>(shared);
  if (IS_MAX && word > seen) atomicMax(shared, word);
  if (!IS_MAX && (word & ~seen)) atomicOr(shared, word);
}

// Finds the statistics of a limb over the valid rows, in five words that start as zero. They are its greatest value,
// the complement of its least value, the bits that are ever set, the bits that are ever clear, and whether any row is
// null.
template <int WIDTH>
KERNEL find_limb_stats(const LimbQuery& p) {
  Key key = specialized<WIDTH>(p.key);
  u64 greatest = 0, inverted_least = 0, set = 0, clear = 0, nulls = 0;
  for (i64 first = first_row(); first < p.rows; first += PER_THREAD * row_step()) {
#pragma unroll(WIDTH > 0 ? PER_THREAD : 1)
    for (int k = 0; k < PER_THREAD; k++) {
      i64 at = key.locate(min(first + k * row_step(), p.rows - 1));
      u64 word = key.limb(at, p.limb), valid = key.is_valid(at) ? ~0ull : 0;
      greatest = max(greatest, word & valid);
      inverted_least = max(inverted_least, ~word & valid);
      set |= word & valid;
      clear |= ~word & valid;
      nulls |= ~valid;
    }
  }
  u64* found = p.found + 5 * p.slot;
  merge_into<true>(found, greatest);
  merge_into<true>(found + 1, inverted_least);
  merge_into<false>(found + 2, set);
  merge_into<false>(found + 3, clear);
  merge_into<false>(found + 4, nulls);
}

// Measures the valid strings, in two words that start as zero. The first is MAX_PREFIX minus the length of their
// common prefix, and the second is the length of the longest string. Each string is compared with the first valid
// one. If none of the first 64 rows is valid, no prefix is found.
KERNEL find_prefix(const LimbQuery& p) {
  Bytes reference = {};
#pragma unroll 1
  for (i64 row = 0; row < min(p.rows, i64(64)); row++) {
    if (!p.key.is_valid(p.key.locate(row))) continue;
    reference = p.key.values.bytes(p.key.locate(row));
    break;
  }
  i64 common = min(reference.len, i64(MAX_PREFIX)), longest = 0;
  for (i64 row = first_row(); row < p.rows; row += row_step()) {
    i64 at = p.key.locate(row);
    if (!p.key.is_valid(at)) continue;
    Bytes own = p.key.values.bytes(at);
    common = min(common, own.len);
    if (own.data != reference.data) common = common_length(own.data, reference.data, common);
    longest = max(longest, own.len);
  }
  merge_into<true>(p.found, MAX_PREFIX - common);
  merge_into<true>(p.found + 1, longest);
}

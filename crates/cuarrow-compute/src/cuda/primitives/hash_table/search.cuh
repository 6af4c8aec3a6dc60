// Finding the slot of some keys. A slot whose first word is zero is empty, and slots are never emptied.

// The home slot of some keys, at which their search starts. It is -1 if they cannot be in the table.
__device__ inline i64 home_of(const KeyCode& code, const Addressing& table) {
  if (code.reserved() >= 0) return table.capacity + code.reserved();
  if (IS_HASHED || !table.is_direct) return __umul64hi(code.hash(), table.capacity);
  return code.bits - table.least < u64(table.capacity) ? i64(code.bits - table.least) : -1;
}

// Tries one slot after another, from `at`, whose first word was `seen`. Returns the slot that has `word`'s keys, or -1, as
// it does if `at` is -1.
//   `read` gives the first word of a slot.
//   `claim` gets a slot that looked empty. It gives the word that is there now, or zero to give up.
//   `has_keys` says whether a row has the keys. It is called only if they are hashed.
template <class Read, class Claim, class HasKeys>
__device__ __forceinline__ i64 search(const Addressing& table, i64 at, u64 seen, u64 word, Read read, Claim claim, HasKeys has_keys) {
  u32 tried = 0, lanes = __activemask();
  auto step = [&] {
    at = ++tried >= table.max_probes ? -1 : at + 1 >= table.capacity ? 0 : at + 1;
    if (at >= 0) seen = read(at);
  };
  for (bool is_found = false;;) {
    while (!is_found && at >= 0) {
      if (seen == 0 && (seen = claim(at)) == 0) at = -1;
      else if (IS_64_BITS ? seen == word : seen >> 32 == word >> 32) break;
      else step();
    }
    if (!IS_HASHED) return at;
    // Comparing keys is slow, so the lanes wait for each other and do it together.
    __syncwarp(lanes);
    is_found = is_found || at < 0 || has_keys(~u32(seen));
    if (__all_sync(lanes, is_found)) return at;
    if (!is_found) step();
  }
}

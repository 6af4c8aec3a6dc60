// The sink that stores one row's outputs in arrays. A whole warp must call it at once, for the 32 rows of one bitmap
// word. A null is stored as zero.
template <class StoreBit>
struct OutputSink {
  const Targets& targets;
  // The row of the input, and its place in the output.
  i64 row, place;
  bool in_bounds;
  StoreBit store_bit;

  template <class T>
  __device__ void put(int output, Nullable<T> result, Fault fault) const {
    const Target& target = targets.columns[output];
    T value = result.valid ? result.value : T();
    if constexpr (IS_SAME<T, bool>) store_bit(reinterpret_cast<u32*>(target.values), place, value && in_bounds);
    else if (in_bounds) reinterpret_cast<T*>(target.values)[place] = value;
    if (target.validity) store_bit(target.validity, place, result.valid && in_bounds);
    if (fault && in_bounds) targets.faults.fail(row, fault, output);
  }
};

// The `StoreBit` for the rows of a tile, which may share its first and last words with other tiles.
__device__ inline auto bit_storer(const Tile& tile) {
  return [&](u32* bits, i64 place, bool value) {
    u32 word = __ballot_sync(FULL_WARP, value);
    if (lane() == 0) store_bits(bits, place >> 5, word, tile.first, tile.first + tile.count, tile.total);
  };
}

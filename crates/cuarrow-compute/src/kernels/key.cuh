// A column whose values have an order. A value is a series of limbs: unsigned words, the most significant first.

enum Order : i64 { UNSIGNED, SIGNED, FLOAT, INTERVAL, BYTES };

// Limbs that are not part of a value: its length in bytes, and a constant.
constexpr i64 LENGTH = -1, CONSTANT = -2;

// The bits of positive infinity, for a float of this many bytes.
__device__ inline u64 infinity(i64 width) { return width == 8 ? 0x7ffull << 52 : width == 4 ? 0xffull << 23 : 0x1full << 10; }

// A float's bits, with 0.0 for -0.0 and the positive quiet NaN for every NaN.
__device__ inline u64 canonical(u64 bits, i64 width) {
  u64 magnitude = bits & ((1ull << (8 * width - 1)) - 1);
  return magnitude == 0 ? 0 : magnitude > infinity(width) ? infinity(width) | infinity(width) >> 1 : bits;
}

struct Key {
  // A dictionary's keys. For any other column, its kind is NOTHING.
  Column keys;
  Column values;
  i64 order;
  // All NaNs are one value, which is above every number unless this is set.
  i64 nan_is_least;

  // The row of `values` that holds a row's value, which may be null there. It is -1 for a null key.
  __device__ i64 locate(i64 row) const {
    if (keys.kind == NOTHING) return row;
    return keys.validity[row] ? i64(load_unsigned(keys.values, keys.width, row)) : -1;
  }

  __device__ bool is_valid(i64 at) const { return (keys.kind == NOTHING || at >= 0) && values.is_valid(at); }

  __device__ u64 limb(i64 at, i64 index) const {
    constexpr u64 TOP = 1ull << 63;
    if (values.kind == NOTHING || (keys.kind != NOTHING && at < 0)) return 0;
    if (values.kind == BITS) return values.flag(at);
    if (order == BYTES) {
      Bytes bytes = values.bytes(at);
      if (index < 0) return bytes.len;
      u64 word = 0;
      for (int k = 0; k < 8 && 8 * index + k < bytes.len; k++) word |= u64(bytes.data[8 * index + k]) << (56 - 8 * k);
      return word;
    }
    if (order == INTERVAL) {
      const u8* value = values.values + at * values.width;
      if (index == 1) return load<u64>(value, 1) ^ TOP;
      return (u64(load<u32>(value, 0)) << 32 | load<u32>(value, 1)) ^ (TOP | TOP >> 32);
    }
    if (values.width > 8) {
      u64 word = load<u64>(values.values, (at + 1) * (values.width / 8) - 1 - max(index, i64(0)));
      return index == 0 ? word ^ TOP : word;
    }
    u64 word = load_unsigned(values.values, values.width, at), sign = 1ull << (8 * values.width - 1);
    if (order != FLOAT) return order == UNSIGNED ? word : word ^ sign;
    word = canonical(word, values.width);
    if (word > infinity(values.width) && word < sign) return nan_is_least ? 0 : word ^ sign;
    return word ^ (word & sign ? 2 * sign - 1 : sign);
  }

  // Compares two values whose first limbs are equal.
  __device__ int compare_rest(i64 a, i64 b) const {
    if (order == BYTES) return compare(values.bytes(a), values.bytes(b));
    for (i64 index = 1; index < values.width / 8; index++)
      if (limb(a, index) != limb(b, index)) return limb(a, index) < limb(b, index) ? -1 : 1;
    return 0;
  }
};

// Calls `body` with the key. The commonest are passed as constants, so that their loads need no branch and overlap.
template <class Body>
__device__ __forceinline__ void specialise(const Key& key, Body body) {
  bool is_plain = key.keys.kind == NOTHING && key.values.kind == FIXED && key.order <= FLOAT;
  i64 order = key.order == UNSIGNED ? UNSIGNED : key.order == SIGNED ? SIGNED : FLOAT;
  auto with_width = [&](i64 width) {
    return Key{{}, {key.values.validity, key.values.values, nullptr, FIXED, width}, order, key.nan_is_least};
  };
  if (is_plain && key.values.width == 8) body(with_width(8));
  else if (is_plain && key.values.width == 4) body(with_width(4));
  else body(key);
}

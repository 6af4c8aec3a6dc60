// The methods of `Key` in key.rs, which read the values of a column in a form that can be ordered.

// The bits of positive infinity, for a float of this many bytes.
__device__ inline u64 infinity(i64 width) { return width == 8 ? 0x7ffull << 52 : width == 4 ? 0xffull << 23 : 0x1full << 10; }

// A float's bits, with 0.0 for -0.0 and the positive quiet NaN for every NaN.
__device__ inline u64 canonical(u64 bits, i64 width) {
  u64 magnitude = bits & ((1ull << (8 * width - 1)) - 1);
  return magnitude == 0 ? 0 : magnitude > infinity(width) ? infinity(width) | infinity(width) >> 1 : bits;
}

struct Key : KeyFields {
  // The row of `values` that holds a row's value, which may be null there. It is -1 for a null dictionary key. The
  // other methods take this position as `at`.
  __device__ i64 locate(i64 row) const {
    if (keys.kind == Kind::Nothing) return row;
    return keys.validity[row] ? i64(load_unsigned(keys.values, keys.width, row)) : -1;
  }

  __device__ bool is_valid(i64 at) const { return (keys.kind == Kind::Nothing || at >= 0) && values.is_valid(at); }

  __device__ bool has_several_limbs() const { return order == Order::Bytes || values.width > 8; }

  __device__ u64 limb(i64 at, i64 index) const {
    constexpr u64 TOP = 1ull << 63;
    if (values.kind == Kind::Nothing || (keys.kind != Kind::Nothing && at < 0)) return 0;
    if (values.kind == Kind::Bits) return values.flag(at);
    if (order == Order::Bytes) {
      Bytes bytes = values.bytes(at);
      if (index < 0) return bytes.len;
      // The first byte is the most significant.
      u64 word = word_at(bytes, skipped + 8 * index);
      return u64(__byte_perm(u32(word), 0, 0x0123)) << 32 | __byte_perm(u32(word >> 32), 0, 0x0123);
    }
    if (order == Order::Interval) {
      const u8* value = values.values + at * values.width;
      if (index == 1) return load<u64>(value, 1) ^ TOP;
      return (u64(load<u32>(value, 0)) << 32 | load<u32>(value, 1)) ^ (TOP | TOP >> 32);
    }
    if (values.width > 8) {
      u64 word = load<u64>(values.values, (at + 1) * (values.width / 8) - 1 - max(index, i64(0)));
      return index == 0 ? word ^ TOP : word;
    }
    return limb_of_number(load_unsigned(values.values, values.width, at));
  }

  // The only limb of a number of up to eight bytes, given the number's bits.
  __device__ u64 limb_of_number(u64 word) const {
    u64 sign = 1ull << (8 * values.width - 1);
    if (order != Order::Float) return order == Order::Unsigned ? word : word ^ sign;
    word = canonical(word, values.width);
    if (word > infinity(values.width) && word < sign) return nan_is_least ? 0 : word ^ sign;
    return word ^ (word & sign ? 2 * sign - 1 : sign);
  }
};

// Compares two valid rows whose first limbs are equal. Inlined, it would take seconds to compile.
__device__ __noinline__ inline int compare_rest(const Key& key, i64 a, i64 b) {
  a = key.locate(a), b = key.locate(b);
  if (key.order == Order::Bytes) return compare_long(key.values.bytes(a), key.values.bytes(b));
#pragma unroll 1
  for (i64 index = key.values.width / 8 - 2; index >= 0; index--) {
    u64 flip = key.order == Order::Interval ? 1ull << 63 : 0;
    i64 word = key.order == Order::Interval ? 1 : index, words = key.values.width / 8;
    u64 of_a = load<u64>(key.values.values, a * words + word) ^ flip;
    u64 of_b = load<u64>(key.values.values, b * words + word) ^ flip;
    if (of_a != of_b) return of_a < of_b ? -1 : 1;
  }
  return 0;
}

// The same key, with its layout made known to the compiler. A WIDTH above zero promises that the key is numbers of
// that width and not a dictionary, so that its loads need no branch and can overlap. A WIDTH of zero allows any key.
template <int WIDTH>
__device__ __forceinline__ Key specialized(Key key) {
  if constexpr (WIDTH > 0) {
    key.keys.kind = Kind::Nothing;
    key.values.kind = Kind::Fixed;
    key.values.width = WIDTH;
    key.order = key.order == Order::Unsigned || key.order == Order::Signed ? key.order : Order::Float;
  }
  return key;
}

// As above. With a WIDTH above zero, ARE_FLOATS also says whether the numbers are floats, so that a kernel for
// integers has no code for NaN.
template <int WIDTH, bool ARE_FLOATS>
__device__ __forceinline__ Key specialized(const Key& any) {
  Key key = specialized<WIDTH>(any);
  if (WIDTH > 0) key.order = ARE_FLOATS ? Order::Float : any.order == Order::Signed ? Order::Signed : Order::Unsigned;
  return key;
}

// How the keys of a row become the word in a slot of the hash table. encoding.rs puts its constants in front.

// Reads a string eight bytes at a time, with zeros after its end. It makes aligned loads, and none outside the string.
struct TextReader {
  const u8* base;
  int skew;
  i64 end;
  u64 low;

  __device__ TextReader(Bytes text)
      : base(text.data - (u64(text.data) & 7)), skew(u64(text.data) & 7), end(skew + text.len), low(aligned(0, skew)) {}

  // The bytes from `at`, which starts at zero and goes up in steps of eight.
  __device__ u64 next(i64 at) {
    u64 high = aligned(at + 8, 0), word = low >> 8 * skew | high << 1 << (63 - 8 * skew);
    low = high;
    return word;
  }

  // The aligned word at `at`, of which the bytes before `from` are not the string's.
  __device__ u64 aligned(i64 at, int from) const {
    const u8* bytes = base + at;
    if (from == 0 && at + 8 <= end) return load<u64>(bytes, 0);
    int to = int(min(end - at, i64(8)));
    u64 word = 0;
    auto take = [&](auto piece, bool is_wanted) {
      if (!is_wanted || from + int(sizeof piece) > to) return;
      word |= u64(load<decltype(piece)>(bytes + from, 0)) << 8 * from;
      from += sizeof piece;
    };
    take(u8(), from & 1);
    take(u16(), from & 2);
    take(u32(), true);
    take(u16(), true);
    take(u8(), true);
    return word;
  }
};

template <class T>
constexpr int BITS_OF = IS_SAME<T, bool> ? 1 : 8 * sizeof(T);

// The bits of a number. Those of integers are in the order of the values, so that a dense range stays dense.
template <class T>
__device__ inline u64 bits_of(T value) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof value);
  if constexpr (IS_FLOAT<T>) return canonical(bits, sizeof value);
  else return IS_SIGNED<T> ? bits ^ 1ull << (BITS_OF<T> - 1) : bits;
}

template <class T>
__device__ inline T integer_of(u64 bits) { return T(IS_SIGNED<T> ? bits ^ 1ull << (BITS_OF<T> - 1) : bits); }

template <class T>
__device__ inline u64 hash_with(u64 hash, T value) { return mix(hash, bits_of(value)); }

template <int WORDS>
__device__ inline u64 hash_with(u64 hash, Wide<WORDS> value) {
#pragma unroll
  for (int at = 0; at < WORDS; at++) hash = mix(hash, value.words[at]);
  return hash;
}

__device__ inline u64 hash_with(u64 hash, Bytes text) {
  TextReader reader(text);
  // The seed is in the product, so that no bytes can cancel a difference in length.
  hash += text.len * (hash | 1);
#pragma unroll 1
  for (i64 at = 0; at < text.len; at += 8) hash = mix(hash, reader.next(at));
  return hash;
}

template <class T>
__device__ inline bool is_same_value(T a, T b) { return bits_of(a) == bits_of(b); }

template <int WORDS>
__device__ inline bool is_same_value(Wide<WORDS> a, Wide<WORDS> b) { return relate(a, b) == EQUAL; }

__device__ inline bool is_same_value(Bytes a, Bytes b) {
  if (a.len != b.len || a.data == b.data) return a.len == b.len;
  TextReader of_a(a), of_b(b);
#pragma unroll 1
  for (i64 at = 0; at < a.len; at += 8)
    if (of_a.next(at) != of_b.next(at)) return false;
  return true;
}

template <class T>
__device__ inline bool is_same_key(Maybe<T> a, Maybe<T> b) {
  return a.valid == b.valid && (!a.valid || is_same_value(a.value, b.value));
}

// The keys of one row: their bits side by side or, if IS_HASHED, their hash.
struct KeyCode {
  u64 bits, seed;
  bool has_null = false;

  __device__ KeyCode(u64 seed) : bits(IS_HASHED ? seed : 0), seed(seed) {}

  template <bool HAS_NULL_BIT, class T>
  __device__ void add(Maybe<T> key) {
    has_null |= !key.valid;
    if constexpr (IS_HASHED) {
      bits = key.valid ? hash_with(bits, key.value) : mix(bits, seed);
    } else {
      bits = bits << (BITS_OF<T> - 1) << 1 | (key.valid ? bits_of(key.value) : 0);
      if (HAS_NULL_BIT) bits = bits << 1 | !key.valid;
    }
  }

  __device__ u64 hash() const { return IS_HASHED ? bits : mix(seed, bits); }
  __device__ bool is_left_out() const { return has_null && !NULLS_MATCH; }

  // Which of the reserved slots these keys have, or -1. A word of zero would make a slot look empty.
  __device__ int reserved() const {
    if (KEYS == 1 && NULLS_MATCH && has_null) return NULL_SLOT;
    return IS_WHOLE && bits == 0 ? ZERO_SLOT : -1;
  }

  // What a slot holds for these keys. A row is stored as its complement, which is never zero.
  __device__ u64 word(u32 row) const { return !IS_WHOLE ? bits << 32 | ~row : reserved() < 0 ? bits : 1; }
};

// The 32 bits of a slot that hold a row with its keys. If IS_WHOLE, a slot has them only if the table keeps rows.
__device__ inline u32* row_in(u64* slot) { return reinterpret_cast<u32*>(slot + IS_WHOLE); }

// Encoding the keys of a row as the first word of a slot in the hash table. encoding.rs puts its constants in front.

// Up to three bytes, the least significant first.
__device__ inline u32 load_short(const u8* bytes, int count) {
  return (count > 0 ? bytes[0] : 0) | (count > 1 ? bytes[1] << 8 : 0) | (count > 2 ? bytes[2] << 16 : 0);
}

// The 16 bytes of a string from `at`, with zeros after its end. It loads aligned words where it can, and nothing outside
// the string.
__device__ inline TwoWords load_16_bytes(Bytes text, i64 at) {
  const u8* bytes = text.data + at;
  int len = int(min(text.len - at, i64(16))), lead = len < 4 ? len : -u64(bytes) & 3;
  u32 first = load_short(bytes, lead);
  if (len < 4) return {first, 0};
  int whole = (len - lead) >> 2;
  u32 last = load_short(bytes + lead + 4 * whole, (len - lead) & 3), words[4];
#pragma unroll
  for (int k = 0; k < 4; k++) words[k] = k < whole ? load<u32>(bytes + lead, k) : k == whole ? last : 0;
  auto shifted = [&](int k) { return u64(__funnelshift_l(words[k - 1], words[k], 8 * lead)); };
  return {first | words[0] << 8 * lead | shifted(1) << 32, shifted(2) | shifted(3) << 32};
}

template <class T>
constexpr int BITS_OF = IS_SAME<T, bool> ? 1 : 8 * sizeof(T);

// The bits of a number, equal for equal keys. An integer's bits are in the order of its values, so that a dense range
// of keys stays dense.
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
__device__ inline u64 hash_with(u64 hash, WideInt<WORDS> value) {
#pragma unroll
  for (int at = 0; at < WORDS; at++) hash = mix(hash, value.words[at]);
  return hash;
}

// This function and `is_same_value` for text are slow to compile, so they are not inlined.
__device__ __noinline__ inline u64 hash_with(u64 hash, Bytes text) {
  // The hash starts as a random seed. Both factors depend on it, so that no input can be chosen to make collisions.
  u64 other = hash >> 29 | hash << 35;
  hash += text.len * (hash | 1);
#pragma unroll 1
  for (i64 at = 0; at < text.len; at += 16) {
    TwoWords piece = load_16_bytes(text, at);
    u64 a = piece.low ^ hash, b = piece.high ^ other;
    hash = a * b ^ __umul64hi(a, b);
  }
  return mix(hash, 0);
}

template <class T>
__device__ inline bool is_same_value(T a, T b) { return bits_of(a) == bits_of(b); }

template <int WORDS>
__device__ inline bool is_same_value(WideInt<WORDS> a, WideInt<WORDS> b) { return relate(a, b) == EQUAL; }

__device__ __noinline__ inline bool is_same_value(Bytes a, Bytes b) {
  if (a.len != b.len || a.data == b.data) return a.len == b.len;
#pragma unroll 1
  for (i64 at = 0; at < a.len; at += 16) {
    TwoWords of_a = load_16_bytes(a, at), of_b = load_16_bytes(b, at);
    if (of_a.low != of_b.low || of_a.high != of_b.high) return false;
  }
  return true;
}

template <class T>
__device__ inline bool is_same_key(Nullable<T> a, Nullable<T> b) {
  return a.valid == b.valid && (!a.valid || is_same_value(a.value, b.value));
}

// The keys of one row: their bits packed together or, if IS_HASHED, their hash.
struct KeyCode {
  u64 bits, seed;
  bool has_null = false;

  __device__ KeyCode(u64 seed) : bits(IS_HASHED ? seed : 0), seed(seed) {}

  template <bool HAS_NULL_BIT, class T>
  __device__ void add(Nullable<T> key) {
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

  // The reserved slot that these keys use, or -1. Keys whose word would be zero need one, since zero marks an empty
  // slot.
  __device__ int reserved() const {
    if (KEYS == 1 && NULLS_MATCH && has_null) return NULL_SLOT;
    return IS_64_BITS && bits == 0 ? ZERO_SLOT : -1;
  }

  // The first word of a slot for these keys. A row number is stored as its complement, which is never zero.
  __device__ u64 word(u32 row) const { return !IS_64_BITS ? bits << 32 | ~row : reserved() < 0 ? bits : 1; }
};

// The 32 bits of a slot that hold the complement of a row with its keys. If IS_64_BITS, they are in a second word,
// which a slot has only if the table keeps rows.
__device__ inline u32* row_in(u64* slot) { return reinterpret_cast<u32*>(slot + IS_64_BITS); }

// Reading and writing values whose width is known only at run time. This file compiles for both devices.

// A mask of the lowest `count` bits. `count` is clamped to the range 0 to 32.
__device__ inline u32 low_bits(i64 count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

template <class T>
__device__ inline T load(const u8* values, i64 index) {
  return reinterpret_cast<const T*>(values)[index];
}

__device__ inline u64 load_unsigned(const u8* values, i64 width, i64 index) {
  if (width == 8) return load<u64>(values, index);
  if (width == 4) return load<u32>(values, index);
  return width == 2 ? load<u16>(values, index) : values[index];
}

__device__ inline i64 load_signed(const u8* values, i64 width, i64 index) {
  int unused_bits = 64 - 8 * int(width);
  return i64(load_unsigned(values, width, index) << unused_bits) >> unused_bits;
}

// An offset or a size, which has four bytes or eight.
__device__ inline i64 load_offset(const u8* values, i64 width, i64 index) {
  return width == 8 ? load<i64>(values, index) : load<i32>(values, index);
}

__device__ inline void store_integer(u8* values, i64 width, i64 index, u64 value) {
  if (width == 8) reinterpret_cast<u64*>(values)[index] = value;
  else if (width == 4) reinterpret_cast<u32*>(values)[index] = u32(value);
  else if (width == 2) reinterpret_cast<u16*>(values)[index] = u16(value);
  else values[index] = u8(value);
}

// A binary search for the first index in [0, count) for which `below` is false. It gives `count` if there is none.
template <class Below>
__device__ inline i64 partition_point(i64 count, Below below) {
  i64 low = 0, high = count;
  while (low < high) {
    i64 middle = low + (high - low) / 2;
    if (below(middle)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Whether `load_unaligned` can read at the offset `at` of `len` bytes. The aligned words around it must lie within
// them.
__device__ inline bool can_load_unaligned(i64 at, i64 len) { return at >= 8 && at + 16 <= len; }

// Loads eight bytes from any address, the least significant first. It uses two aligned loads, because a GPU is slow
// to load single bytes.
__device__ inline u64 load_unaligned(const u8* bytes) {
  int misalignment = int(reinterpret_cast<u64>(bytes) & 7);
  return load<u64>(bytes - misalignment, 0) >> 8 * misalignment | load<u64>(bytes - misalignment, 1) << 1 << (63 - 8 * misalignment);
}

// The eight bytes from `at`, the least significant first, with zeros for those past the end.
__device__ inline u64 word_at(Bytes bytes, i64 at) {
  if (can_load_unaligned(at, bytes.len)) return load_unaligned(bytes.data + at);
  u64 word = 0;
#pragma unroll 1
  for (int k = 0; k < 8; k++) word |= at + k < bytes.len ? u64(bytes[at + k]) << 8 * k : 0;
  return word;
}

// The length of the common prefix of `a` and `b`, up to `len`.
__device__ inline i64 common_length(const u8* a, const u8* b, i64 len) {
  i64 at = 0;
#pragma unroll 1
  while (at < len && a[at] == b[at]) at += can_load_unaligned(at, len) && load_unaligned(a + at) == load_unaligned(b + at) ? 8 : 1;
  return at;
}

// The order of two strings whose first `same` bytes are known to be equal. It reads a byte at a time, which is
// quickest for short ones.
__device__ inline int compare(Bytes a, Bytes b, i64 same = 0) {
  for (i64 at = same; at < min(a.len, b.len); at++)
    if (a[at] != b[at]) return a[at] < b[at] ? -1 : 1;
  return a.len < b.len ? -1 : a.len > b.len;
}

// As `compare`, but it skips a long common prefix eight bytes at a time.
__device__ inline int compare_long(Bytes a, Bytes b) { return compare(a, b, common_length(a.data, b.data, min(a.len, b.len))); }

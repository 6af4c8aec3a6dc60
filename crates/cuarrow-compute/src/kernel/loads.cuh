// Reading and writing values whose width is known only as a kernel runs. It compiles for both devices.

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
  int spare = 64 - 8 * int(width);
  return i64(load_unsigned(values, width, index) << spare) >> spare;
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

// The first of [0, count) for which `below` is false, or `count`.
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

__device__ inline int compare(Bytes a, Bytes b) {
#pragma unroll 1
  for (i64 at = 0; at < min(a.len, b.len); at++)
    if (a.data[at] != b.data[at]) return a.data[at] < b.data[at] ? -1 : 1;
  return a.len < b.len ? -1 : a.len > b.len;
}

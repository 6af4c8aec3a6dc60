// What the built-in kernels share. builtin.rs puts it in front of each of them.
// Every field of an argument is one 64-bit word, in the order in which the Rust side adds them.
#include "cuarrow.cuh"
using namespace cuarrow;

constexpr u32 WARP = ~0u;
// The size of a block, for every kernel that does not state its own.
constexpr int THREADS = 256;

struct alignas(16) u128 {
  u64 low, high;
};

__device__ inline int lane() { return threadIdx.x & 31; }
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

__device__ inline void store_integer(u8* values, i64 width, i64 index, u64 value) {
  if (width == 8) reinterpret_cast<u64*>(values)[index] = value;
  else if (width == 4) reinterpret_cast<u32*>(values)[index] = u32(value);
  else if (width == 2) reinterpret_cast<u16*>(values)[index] = u16(value);
  else values[index] = u8(value);
}

// A bitmap at any address and bit. With no data, every bit is set.
struct Bits {
  const u8* data;
  i64 offset;

  __device__ bool operator[](i64 row) const { return !data || bit(data, offset + row); }

  // The bits of 32 rows from `row`. Those from `rows` on are clear, and their bytes are not read.
  __device__ u32 word(i64 row, i64 rows) const {
    u32 wanted = low_bits(rows - row);
    if (!data || !wanted) return wanted;
    const u8* bytes = data + ((offset + row) >> 3);
    int skip = (offset + row) & 7;
    if (wanted == ~0u && skip == 0 && u64(bytes) % 4 == 0) return load<u32>(bytes, 0);
    u64 window = 0;
#pragma unroll
    for (int at = 0; at < 5; at++)
      if (8 * at < skip + __popc(wanted)) window |= u64(bytes[at]) << 8 * at;
    return u32(window >> skip) & wanted;
  }
};

// Writes those bits of one word that lie in [first, end), in a bitmap of `total` bits whose other parts are
// being written by others. Whoever writes the last bit clears the padding, so the bitmap needs no zeroing.
__device__ inline void store_bits(u32* bits, i64 word, u32 value, i64 first, i64 end, i64 total) {
  u32 live = low_bits(end - 32 * word);
  u32 own = (end == total ? ~0u : live) & ~low_bits(first - 32 * word);
  value &= own & live;
  if (own == ~0u) {
    bits[word] = value;
  } else {
    atomicAnd(bits + word, ~own);
    atomicOr(bits + word, value);
  }
}

// The sum of `value` over the lanes up to this one.
template <class T>
__device__ inline T warp_scan(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    T other = __shfl_up_sync(WARP, value, step);
    if (lane() >= step) value += other;
  }
  return value;
}

// The sum of `value` over the threads before this one. The whole block must call it.
template <class T>
__device__ inline T block_scan(T value, T& total) {
  __shared__ T sums[32];
  T inclusive = warp_scan(value);
  __syncthreads();
  if (lane() == 31) sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  T warps = warp_scan(u32(lane()) < blockDim.x / 32 ? sums[lane()] : T(0));
  total = __shfl_sync(WARP, warps, 31);
  return __shfl_sync(WARP, warps, threadIdx.x / 32) - sums[threadIdx.x / 32] + inclusive - value;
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

// Keeps the lowest row at fault, with a cause below 2^20, in a word that starts as zero.
__device__ inline void report(u64* fault, i64 row, int cause) {
  u64 record = ~(u64(row) << 20 | cause);
  if (record > *static_cast<volatile u64*>(fault)) atomicMax(fault, record);
}

enum Kind : i64 { NOTHING, BITS, FIXED, OFFSETS, VIEWS, LIST_VIEWS };

constexpr u32 LONGEST_INLINE = 12;

// One level of an array. `values` starts at its first row, except for bits, which share the validity's offset.
// `data` is the bytes under offsets, the sizes of list views, or a table of the buffers under views.
struct Column {
  Bits validity;
  const u8* values;
  const u8* data;
  i64 kind;
  i64 width;

  __device__ bool is_valid(i64 row) const { return kind != NOTHING && validity[row]; }
  __device__ bool flag(i64 row) const { return bit(values, validity.offset + row); }
  __device__ i64 integer(i64 index) const { return load_signed(values, width, index); }

  __device__ Bytes bytes(i64 row) const {
    if (kind == FIXED) return {values + row * width, width};
    if (kind == OFFSETS) return {data + integer(row), integer(row + 1) - integer(row)};
    // The view of a null row may hold anything.
    if (!validity[row]) return {values, 0};
    const u32* view = reinterpret_cast<const u32*>(values) + 4 * row;
    if (view[0] <= LONGEST_INLINE) return {values + 16 * row + 4, view[0]};
    return {load<Bytes>(data, view[2]).data + view[3], view[0]};
  }
};

__device__ inline int compare(Bytes a, Bytes b) {
  for (i64 at = 0; at < min(a.len, b.len); at++)
    if (a.data[at] != b.data[at]) return a.data[at] < b.data[at] ? -1 : 1;
  return a.len < b.len ? -1 : a.len > b.len;
}

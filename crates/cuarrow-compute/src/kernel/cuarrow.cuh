// What a kernel needs to read Arrow columns. It includes nothing, so it compiles with no toolkit, for either device.
// Each struct is passed by value, and is laid out as its namesake in views.rs writes it.
#pragma once

namespace cuarrow {

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

// This thread's first row, and the step to its next: for (i64 row = first_row(); row < n; row += row_step())
__device__ inline i64 first_row() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 row_step() { return i64(gridDim.x) * blockDim.x; }

__device__ inline bool bit(const u8* bits, i64 index) { return bits[index >> 3] >> (index & 7) & 1; }

// The end of a loop over `rows` in which whole warps take every step together, as `write_bit` needs.
__device__ inline i64 whole_warps(i64 rows) { return (rows + 31) & ~i64(31); }

// Writes one bit for each of 32 neighbouring rows. All of a warp's threads must call it, those past the
// last row too. The bitmap needs 4 bytes for every 32 rows or part of 32.
__device__ inline void write_bit(u32* bits, i64 row, bool value) {
#ifdef __CUDA_ARCH__
  u32 word = __ballot_sync(~0u, value);
  if ((row & 31) == 0) bits[row >> 5] = word;
#else
  bits[row >> 5] = (bits[row >> 5] & ~(1u << (row & 31))) | u32(value) << (row & 31);
#endif
}

// The members that every view has. Rows count from 0, whatever the array's offset.
struct Rows {
  const u8* validity;
  i64 offset;
  i64 len;

  __device__ bool is_valid(i64 row) const { return !validity || bit(validity, offset + row); }
};

template <class T>
struct Values : Rows {
  const T* values;

  __device__ T operator[](i64 row) const { return values[offset + row]; }
};

template <>
struct Values<bool> : Rows {
  const u8* values;

  __device__ bool operator[](i64 row) const { return bit(values, offset + row); }
};

struct Range {
  i64 start;
  i64 len;
};

// Each row is a range of the child's rows. The offsets have been checked, so it is always within the child.
template <class Offset>
struct Lists : Rows {
  const Offset* offsets;

  __device__ Range range(i64 row) const {
    i64 start = offsets[offset + row];
    return {start, offsets[offset + row + 1] - start};
  }
};

struct Bytes {
  const u8* data;
  i64 len;

  __device__ u8 operator[](i64 index) const { return data[index]; }
};

// Text or binary. The text of a row that is not null has been checked to be UTF-8.
template <class Offset>
struct Strings : Lists<Offset> {
  const u8* bytes;

  __device__ Bytes operator[](i64 row) const {
    Range range = this->range(row);
    return {bytes + range.start, range.len};
  }
};

}  // namespace cuarrow

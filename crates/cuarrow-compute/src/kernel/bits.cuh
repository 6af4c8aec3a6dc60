// The methods of `Bits` in column.rs, which read a bitmap.

// The row `base + step`, where `step` is a multiple of 32. Rows with the same base have the same bit within a byte,
// so the compiler can share the work of finding it.
struct RowNumber {
  i64 base;
  int step;

  __device__ RowNumber(i64 base, int step = 0) : base(base), step(step) {}
  __device__ operator i64() const { return base + step; }
};

// A bitmap at any address and bit. With no data, every bit is set.
struct Bits : BitsFields {
  __device__ bool operator[](i64 row) const { return !data || bit(data, offset + row); }

  __device__ bool operator[](RowNumber row) const {
    i64 index = offset + row.base;
    u32 byte = data ? data[(index >> 3) + row.step / 8] : 0xff;
    return byte & 1 << (index & 7);
  }

  // The bits of the 32 rows that start at `row`. The bits of rows from `rows` on are clear, and their bytes are not
  // read.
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

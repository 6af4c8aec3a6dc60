// The methods of `Column` in column.rs, which read one level of an array of any type.

struct Column : ColumnFields {
  __device__ bool is_valid(i64 row) const { return kind != Kind::Nothing && validity[row]; }
  __device__ bool flag(i64 row) const { return bit(values, validity.offset + row); }
  __device__ i64 integer(i64 index) const { return load_signed(values, width, index); }
  __device__ i64 offset(const u8* offsets, i64 row) const { return load_offset(offsets, width, row); }

  __device__ Bytes bytes(i64 row) const {
    if (kind == Kind::Fixed) return {values + row * width, width};
    if (kind == Kind::Offsets) return {data + offset(values, row), offset(values, row + 1) - offset(values, row)};
    // The view of a null row may hold anything.
    return validity[row] ? view(row) : Bytes{values, 0};
  }

  __device__ Bytes view(i64 row) const {
    const u32* words = reinterpret_cast<const u32*>(values) + 4 * row;
    if (words[0] <= MAX_INLINE_BYTES) return {values + 16 * row + 4, words[0]};
    return {load<Bytes>(data, words[2]).data + words[3], words[0]};
  }
};

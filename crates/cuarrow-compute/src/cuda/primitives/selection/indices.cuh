// The methods of `Indices` in indices.rs.

struct Indices : IndicesFields {
  // The row of the input that a row of the output comes from, or -1 for a null.
  __device__ i64 operator[](i64 row) const { return list_size == 1 ? index(row) : item(row); }

  // The index that is stored at a place, or -1 for a null.
  __device__ i64 index(i64 place) const {
    i64 value = values ? i64(load_unsigned(values, width, place)) : place;
    return validity[place] && value >= 0 ? value : null_reads_row_zero ? 0 : -1;
  }

  // The same for the items of fixed-size lists. If this were inlined, its 64-bit division would slow the compiler at
  // every use.
  __device__ __noinline__ i64 item(i64 row) const {
    i64 group = index(row / list_size);
    return group < 0 ? -1 : group * list_size + row % list_size;
  }
};

// Inlined, a division of 64 bits slows the compiler at every use.
__device__ __noinline__ inline i64 quotient(i64 a, i64 b) { return a / b; }

struct Indices : IndicesFields {
  // A row of the input, or -1 for a null.
  __device__ i64 operator[](i64 row) const {
    i64 group = each == 1 ? row : quotient(row, each);
    i64 index = values ? i64(load_unsigned(values, width, group)) : group;
    if (!validity[group] || index < 0) index = null_is_first ? 0 : -1;
    return index < 0 ? -1 : index * each + (row - group * each);
  }
};

// The methods of `FirstMatches` in mod.rs.

struct FirstMatches : FirstMatchesFields {
  // The first build row with a row's keys, or -1 if there is none.
  __device__ i64 operator[](i64 row) const { return row >= len || !validity[row] ? -1 : rows ? i64(load<u32>(rows, row)) : row; }
};

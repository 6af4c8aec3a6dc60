// The methods of `RowsByKey` in mod.rs. A key is identified by `first`, its first build row.

struct RowsByKey : RowsByKeyFields {
  __device__ u32 count(i64 first) const { return starts ? u32(load<i64>(starts, first + 1) - load<i64>(starts, first)) : 1; }
  __device__ u32 row(i64 first, i64 place) const { return starts ? load<u32>(rows, load<i64>(starts, first) + place) : u32(first); }
};

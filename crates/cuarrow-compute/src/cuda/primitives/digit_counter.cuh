// Counting the digits of a group of tiles. See radix.rs.

struct DigitCounter : DigitCounterFields {
  // Counts the digits in this block's group of tiles. `count_tile` gets a tile's first row and the counts, and must
  // add one to the count of each row's digit.
  template <int TILE, class CountTile>
  __device__ void count(i64 rows, CountTile count_tile) const {
    __shared__ u32 counts[DIGITS];
    counts[threadIdx.x] = 0;
#pragma unroll 1
    for (i64 tile = i64(blockIdx.x) * GROUP_TILES; tile < (i64(blockIdx.x) + 1) * GROUP_TILES; tile++) {
      if (tile * TILE >= rows) break;
      in_group[tile * DIGITS + threadIdx.x] = counts[threadIdx.x];
      __syncthreads();
      count_tile(tile * TILE, counts);
      __syncthreads();
    }
    totals[threadIdx.x * (groups.count + 1) + blockIdx.x] = counts[threadIdx.x];
  }
};

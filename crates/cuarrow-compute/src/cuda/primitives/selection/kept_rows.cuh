// The methods of `KeptRows` in mask.rs.

struct KeptRows : KeptRowsFields {
  // Lists the rows that the mask keeps in one tile, counted from the tile's start. `rows` is shared memory with
  // MASK_TILE entries. Returns the tile's range of the output. The whole block must call it.
  __device__ Tile list(i64 index, u16* rows) const {
    i64 row = index * MASK_TILE + threadIdx.x / 2 * 32;
    u32 word = marks.values.word(row, marks.rows) & marks.validity.word(row, marks.rows);
    u32 bits = u16(word >> threadIdx.x % 2 * 16);
    Tile tile = {i64(firsts[index]), 0, total};
    for (int place = block_scan(__popc(bits), tile.count); bits; bits &= bits - 1)
      rows[place++] = u16(threadIdx.x * 16 + __ffs(bits) - 1);
    __syncthreads();
    return tile;
  }
};

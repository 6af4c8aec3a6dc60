// Each warp counts the rows that the mask keeps in one tile.
KERNEL count_kept(const CountKept& p) {
  for (i64 tile = first_row() / 32; tile < p.tiles; tile += row_step() / 32) {
    u32 count = 0;
#pragma unroll
    for (int k = 0; k < MASK_TILE / 1024; k++) {
      i64 row = tile * MASK_TILE + 1024 * k + 32 * lane();
      count += __popc(p.marks.values.word(row, p.marks.rows) & p.marks.validity.word(row, p.marks.rows));
    }
    for (int step = 16; step > 0; step /= 2) count += __shfl_down_sync(FULL_WARP, count, step);
    if (lane() == 0) p.counts[tile] = count;
  }
}

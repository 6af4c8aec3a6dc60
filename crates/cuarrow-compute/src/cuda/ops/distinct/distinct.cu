// The kernels that find the first row of each key, and number the keys.

// Marks the first row of each key. A slot holds the complement of that row, or zero if it is empty.
KERNEL mark_first_rows(const MarkFirstRows& p) {
  for (i64 slot = first_row(); slot < p.len; slot += row_step()) {
    u32 stored = u32(p.slots[(slot + 1) * p.slot_words - 1]);
    if (stored) atomicOr(p.marks + ~stored / 32, 1u << ~stored % 32);
  }
}

// Gives each row that a mask keeps its position among the kept rows.
KERNEL number_first_rows(const NumberFirstRows& p) {
  __shared__ u16 rows[MASK_TILE];
  Tile tile = p.kept.list(blockIdx.x, rows);
  for (int place = threadIdx.x; place < tile.count; place += THREADS)
    p.numbers[i64(blockIdx.x) * MASK_TILE + rows[place]] = u32(tile.first + place);
}

// Replaces the first row of each row's key by that key's number.
KERNEL renumber(const Renumber& p) {
  for (i64 row = first_row(); row < p.rows; row += row_step())
    if (bit(p.validity, row)) p.found[row] = p.numbers[p.found[row]];
}

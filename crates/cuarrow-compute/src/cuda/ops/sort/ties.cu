// The kernels of ties.rs.

// Samples rows at random. Every call gives the same rows.
KERNEL sample_rows(const SampleRows& p) {
  for (i64 sample = first_row(); sample < p.count; sample += row_step()) p.sampled[sample] = u32(__umul64hi(mix(0, sample), p.rows));
}

// Marks the sorted keys that equal a neighbour.
KERNEL mark_ties(const MarkTies& p) {
  for (i64 row = first_row(); row < whole_warps(p.rows); row += row_step()) {
    i64 own = min(row, p.rows - 1), before = max(own - 1, i64(0)), after = min(own + 1, p.rows - 1);
    u32 key = p.keys[own];
    bool ties = ((p.keys[before] == key) & (before != own)) | ((p.keys[after] == key) & (after != own));
    write_bit(p.marks, row, ties && row == own);
  }
}

KERNEL take_ties(const CopyTies& p) {
  for (i64 tie = first_row(); tie < p.count; tie += row_step()) p.to[tie] = p.from[p.places[tie]];
}

KERNEL put_ties(const CopyTies& p) {
  for (i64 tie = first_row(); tie < p.count; tie += row_step()) p.to[p.places[tie]] = p.from[tie];
}

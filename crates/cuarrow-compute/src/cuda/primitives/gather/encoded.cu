// Gathers dense unions and run-end arrays. A first kernel marks rows of the output, and a second handles the marked
// rows.

// Marks the rows that belong to the child with this type id.
KERNEL mark_child(const MarkChild& p) {
  for (i64 row = first_row(); row < whole_warps(p.indices.len); row += row_step()) {
    i64 source = row < p.indices.len ? p.indices[row] : -1;
    write_bit(p.marks, row, row < p.indices.len && (source < 0 ? p.null_id : p.ids[source]) == p.id);
  }
}

// Gives each marked row its new offset, and lists the child row that it needs.
KERNEL place_child(const PlaceChild& p) {
  for (i64 place = first_row(); place < p.marked.len; place += row_step()) {
    i64 row = p.marked[place], source = p.indices[row];
    p.offsets[row] = i32(place);
    p.child_rows[place] = source < 0 ? -1 : p.from[source];
  }
}

// The run of the input that a row of the output comes from, or -1 for a null index.
__device__ inline i64 run_of(const Runs& runs, i64 row) {
  i64 source = runs.indices[row];
  auto ends_before = [&](i64 run) { return runs.ends.integer(run) <= runs.offset + source; };
  return source < 0 ? -1 : partition_point(runs.count, ends_before);
}

// Marks the last row of each run of the output.
KERNEL mark_runs(const MarkRuns& p) {
  i64 rows = p.runs.indices.len;
  for (i64 row = first_row(); row < whole_warps(rows); row += row_step())
    write_bit(p.marks, row, row == rows - 1 || (row < rows && run_of(p.runs, row) != run_of(p.runs, row + 1)));
}

// Writes the end of each run of the output, and lists the row of the values that it needs.
KERNEL place_runs(const PlaceRuns& p) {
  for (i64 place = first_row(); place < p.marked.len; place += row_step()) {
    store_integer(p.ends, p.runs.ends.width, place, p.marked[place] + 1);
    p.child_rows[place] = run_of(p.runs, p.marked[place]);
  }
}

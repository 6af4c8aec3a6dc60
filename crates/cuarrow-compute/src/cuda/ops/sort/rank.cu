// The kernels of rank.rs: a merge sort of strings, and their ranks in the result.

__device__ inline u32 row_at(const OrderedStrings& strings, i64 place) { return strings.order ? strings.order[place] : u32(place); }

// The string at a place in the order, without the bytes that are skipped. A null row may have fewer.
__device__ inline Bytes string_at(const OrderedStrings& strings, i64 place) {
  Bytes whole = strings.column.bytes(row_at(strings, place));
  i64 skipped = min(strings.skipped, whole.len);
  return {whole.data + skipped, whole.len - skipped};
}

// Merges neighbouring sorted runs of row numbers.
KERNEL merge_runs(const MergeRuns& p) {
  i64 rows = p.strings.rows, run = p.run, per_thread = p.per_thread;
  auto in_order = [&](i64 a, i64 b) { return compare_long(string_at(p.strings, a), string_at(p.strings, b)) <= 0; };
  for (i64 first = first_row() * per_thread; first < rows; first += row_step() * per_thread) {
    i64 start = first & -(2 * run), middle = min(start + run, rows), end = min(middle + run, rows);
    // How many of the rows before this thread's come from the left run.
    i64 before = first - start, fewest = max(before - (end - middle), i64(0)), most = min(before, middle - start);
    i64 taken = fewest + partition_point(most - fewest, [&](i64 more) {
      return in_order(start + fewest + more, middle + before - (fewest + more) - 1);
    });
    i64 left = start + taken, right = middle + before - taken;
#pragma unroll 1
    for (i64 place = first; place < min(first + per_thread, end); place++)
      p.merged[place] = row_at(p.strings, right == end || (left < middle && in_order(left, right)) ? left++ : right++);
  }
}

// A string's rank is the number of strings below it.
KERNEL rank_strings(const RankStrings& p) {
  for (i64 place = first_row(); place < p.strings.rows; place += row_step()) {
    Bytes own = string_at(p.strings, place);
    auto below = [&](i64 other) { return compare_long(string_at(p.strings, other), own) < 0; };
    p.ranks[row_at(p.strings, place)] = u32(place == 0 || below(place - 1) ? place : partition_point(place, below));
  }
}

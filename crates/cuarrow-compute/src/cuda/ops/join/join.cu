// The kernels that turn the first match of each row into the pairs of a join. See mod.rs.

// Counts the build rows of each key, and gives each row its position among them. The lanes of a warp that have the
// same key are counted together, so that a common key is not slow.
KERNEL count_rows_by_key(const CountRowsByKey& p) {
  for (i64 row = first_row(); row < whole_warps(p.first_matches.len); row += row_step()) {
    i64 first = p.first_matches[row];
    u32 peers = __match_any_sync(FULL_WARP, u32(first)), before = __popc(peers & ((1u << lane()) - 1)), counted = 0;
    if (first >= 0 && before == 0) counted = atomicAdd(p.counts + first, u32(__popc(peers)));
    counted = __shfl_sync(FULL_WARP, counted, __ffs(peers) - 1);
    if (first >= 0) p.places[row] = counted + before;
  }
}

KERNEL place_rows_by_key(const PlaceRowsByKey& p) {
  for (i64 row = first_row(); row < p.first_matches.len; row += row_step()) {
    i64 first = p.first_matches[row];
    if (first >= 0) p.rows_by_key[p.starts[first] + p.places[row]] = u32(row);
  }
}

// Sets the flag of each key that a probe row matches. A key's flag is at its first build row.
KERNEL flag_matched_keys(const FlagMatchedKeys& p) {
  for (i64 row = first_row(); row < p.first_matches.len; row += row_step()) {
    i64 first = p.first_matches[row];
    if (first >= 0 && !(p.flags[first / 32] >> first % 32 & 1)) atomicOr(p.flags + first / 32, 1u << first % 32);
  }
}

KERNEL mark_matches(const MarkMatches& p) {
  for (i64 row = first_row(); row < whole_warps(p.first_matches.len); row += row_step()) {
    i64 first = p.first_matches[row];
    bool matches = first >= 0 && (!p.flags || bit(p.flags, first));
    write_bit(p.marks, row, row < p.first_matches.len && matches == p.has_match);
  }
}

KERNEL count_pairs(const CountPairs& p) {
  for (i64 row = first_row(); row < p.first_matches.len; row += row_step()) {
    i64 first = p.first_matches[row];
    p.counts[row] = first >= 0 ? p.rows_by_key.count(first) : p.keeps_unmatched;
  }
}

// A block writes one tile of the pairs, however those pairs are divided among the probe rows.
KERNEL list_pairs(const ListPairs& p) {
  __shared__ i64 bounds[2];
  i64 start = i64(blockIdx.x) * PAIR_TILE, paired = p.offsets[p.first_matches.len];
  // The probe row of a pair, which must lie from `low` to `low + count`.
  auto row_of = [&](i64 pair, i64 low, i64 count) {
    return low + partition_point(count, [&](i64 at) { return p.offsets[low + at + 1] <= pair; });
  };
  if (threadIdx.x < 2) bounds[threadIdx.x] = row_of(start + threadIdx.x * (PAIR_TILE - 1), 0, p.first_matches.len);
  __syncthreads();
  for (i64 pair = start + threadIdx.x; pair < min(start + PAIR_TILE, whole_warps(p.len)); pair += THREADS) {
    i64 probe = -1, build = -1;
    if (pair < paired) {
      probe = row_of(pair, bounds[0], bounds[1] - bounds[0]);
      i64 first = p.first_matches[probe];
      if (first >= 0) build = p.rows_by_key.row(first, pair - p.offsets[probe]);
    } else if (pair < p.len) {
      build = p.unmatched[pair - paired];
    }
    auto store = [&](const PairedRows& side, i64 row) {
      if (pair < p.len) side.rows[pair] = u32(max(row, i64(0)));
      if (side.validity) write_bit(side.validity, pair, row >= 0);
    };
    store(p.probe, probe);
    store(p.build, build);
  }
}

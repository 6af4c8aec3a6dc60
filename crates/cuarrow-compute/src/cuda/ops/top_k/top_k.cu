// A block finds the best row of its chunk.
template <int WIDTH>
KERNEL find_winners(const FindWinners& p) {
  __shared__ Entry warps[THREADS / 32];
  const Candidates& all = p.candidates;
  Entry best = all.entry<WIDTH>(all.row_at(blockIdx.x * p.chunk));
  auto consider = [&](Entry other) {
    if (other.code <= best.code && all.is_before(other, best)) best = other;
  };
  all.for_each_in_chunk<WIDTH>(p.chunk, consider);
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2)
    consider({__shfl_down_sync(WARP, best.code, step), __shfl_down_sync(WARP, best.row, step)});
  if (lane() == 0) warps[threadIdx.x / 32] = best;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (u32 warp = 1; warp < blockDim.x / 32; warp++) consider(warps[warp]);
  p.winners[blockIdx.x] = best.row;
}

// Lists, in no order, the rows that are at least as good as the `k`th best winner.
template <int WIDTH>
KERNEL collect(const Collect& p) {
  const Candidates& all = p.candidates;
  Entry worst = all.entry<WIDTH>(p.best[p.k - 1]);
  if (all.is_before(worst, all.entry<WIDTH>(p.winners[blockIdx.x]))) return;
  all.for_each_in_chunk<WIDTH>(p.chunk, [&](Entry own) {
    if (own.code <= worst.code && !all.is_before(worst, own)) p.collected[atomicAdd(p.count, 1ull)] = own.row;
  });
}

// A warp counts the rows that come before one row.
KERNEL rank_few(const RankFew& p) {
  const Candidates& all = p.candidates;
  for (i64 place = first_row() / 32; place < all.len; place += row_step() / 32) {
    Entry own = all.entry<0>(all.row_at(place));
    i64 rank = 0;
#pragma unroll 1
    for (i64 other = lane(); other < whole_warps(all.len) && rank < p.k; other += 32)
      rank += __popc(__ballot_sync(WARP, other < all.len && all.is_before(all.entry<0>(all.row_at(other)), own)));
    if (lane() == 0 && rank < p.k) p.best[rank] = own.row;
  }
}

// The kernels of `top_k`. mod.rs describes the method.

// A block finds the best row of its chunk.
template <class K>
KERNEL find_winners(const FindWinners& p) {
  __shared__ Entry warps[THREADS / 32];
  const Candidates& all = p.candidates;
  Entry best = all.entry<K>(all.row_at(blockIdx.x * p.chunk));
  auto consider = [&](Entry other) {
    if (all.is_before(other, best)) best = other;
  };
  auto may_be_wanted = [&](Entry other) {
    bool is_tie = other.code == best.code && (other.row < best.row || !all.is_decisive(other.code));
    best = other.code < best.code ? other : best;
    return is_tie;
  };
  all.for_each_in_chunk<K>(p.chunk, may_be_wanted, consider);
#pragma unroll 1
  for (int step = 16; step > 0; step /= 2)
    consider({__shfl_down_sync(FULL_WARP, best.code, step), __shfl_down_sync(FULL_WARP, best.row, step)});
  if (lane() == 0) warps[threadIdx.x / 32] = best;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll 1
  for (u32 warp = 1; warp < blockDim.x / 32; warp++) consider(warps[warp]);
  p.winners[blockIdx.x] = best.row;
}

// Lists, in no order, the rows that are at least as good as the `k`th best winner.
template <class K>
KERNEL collect(const Collect& p) {
  const Candidates& all = p.candidates;
  Entry worst = all.entry<K>(p.best[p.k - 1]);
  if (all.is_before(worst, all.entry<K>(p.winners[blockIdx.x]))) return;
  all.for_each_in_chunk<K>(p.chunk, [&](Entry entry) { return entry.code <= worst.code; }, [&](Entry entry) {
    if (!all.is_before(worst, entry)) p.collected[atomicAdd(p.count, 1ull)] = entry.row;
  });
}

// Ranks a few candidates. A warp counts the candidates that come before one row, and writes the row if it is among
// the first `k`.
KERNEL rank_few(const RankFew& p) {
  const Candidates& all = p.candidates;
  for (i64 place = first_row() / 32; place < all.len; place += row_step() / 32) {
    Entry entry = all.entry<KeyType<0>>(all.row_at(place));
    i64 rank = 0;
#pragma unroll 1
    for (i64 other = lane(); other < whole_warps(all.len) && rank < p.k; other += 32)
      rank += __popc(__ballot_sync(FULL_WARP, other < all.len && all.is_before(all.entry<KeyType<0>>(all.row_at(other)), entry)));
    if (lane() == 0 && rank < p.k) p.best[rank] = entry.row;
  }
}

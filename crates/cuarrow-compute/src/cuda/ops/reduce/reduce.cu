// Reduces a column to one value. Each kernel is launched twice: many blocks write partial results, and then one block
// merges them. A reduction has a `State` of whole words, in which all zeros means that it has seen no rows.

// The states of a block's threads, merged in order. Thread 0 has the result.
template <class Reduction, class State>
__device__ inline State merge_block(const Reduction& reduction, State state) {
  constexpr int WORDS = sizeof(State) / 8;
  __shared__ WideInt<WORDS> warps[THREADS / 32];
#pragma unroll 1
  for (int step = 1; step < 32; step *= 2) {
    auto other = reinterpret<WideInt<WORDS>>(state);
#pragma unroll
    for (int at = 0; at < WORDS; at++) other.words[at] = __shfl_down_sync(FULL_WARP, other.words[at], step);
    if (lane() % (2 * step) == 0) state = reduction.merge(state, reinterpret<State>(other));
  }
  if (lane() == 0) warps[threadIdx.x / 32] = reinterpret<WideInt<WORDS>>(state);
  __syncthreads();
#pragma unroll 1
  for (int warp = 1; threadIdx.x == 0 && warp < THREADS / 32; warp++)
    state = reduction.merge(state, reinterpret<State>(warps[warp]));
  return state;
}

template <class Reduction>
KERNEL reduce(const Reduce& job) {
  using State = typename Reduction::State;
  static_assert(sizeof(State) <= STATE_BYTES);
  Reduction reduction = {job};
  State state = {}, *partials = reinterpret_cast<State*>(job.partials);
  if (job.partial_count > 0) {
    i64 per_thread = (job.partial_count + THREADS - 1) / THREADS;
#pragma unroll 1
    for (i64 at = threadIdx.x * per_thread; at < min((threadIdx.x + 1) * per_thread, job.partial_count); at++)
      state = reduction.merge(state, partials[at]);
  } else {
    constexpr int PER_THREAD = Reduction::PER_THREAD;
    for (i64 tile = i64(blockIdx.x) * THREADS * PER_THREAD; tile < job.rows; tile += row_step() * PER_THREAD) {
      if (tile + THREADS * PER_THREAD > job.rows) {
#pragma unroll 1
        for (i64 row = tile + threadIdx.x; row < job.rows; row += THREADS)
          state = reduction.merge(state, reduction.read(row));
        break;
      }
      State read[PER_THREAD];
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) read[k] = reduction.read({tile + threadIdx.x, THREADS * k});
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) state = reduction.merge(state, read[k]);
    }
  }
  state = merge_block(reduction, state);
  if (threadIdx.x != 0) return;
  if (job.partial_count > 0) reduction.finish(state);
  else partials[blockIdx.x] = state;
}

// Floats are added as `f64`, and integers in enough words that no total wraps.
template <class T, class Total>
struct Sum {
  struct State {
    Total total;
    u64 has_value;
  };
  static constexpr int PER_THREAD = sizeof(State) > 24 ? 4 : 8;
  const Reduce& job;

  __device__ State read(RowNumber row) const {
    const Column& column = job.key.values;
    Total value;
    if constexpr (IS_SAME<T, bool>) value = extend<2>(column.flag(row));
    else if constexpr (IS_SAME<Total, f64>) value = to_f64(load<T>(column.values, row));
    else value = extend<sizeof(Total) / 8>(load<T>(column.values, row));
    bool valid = column.validity[row];
    return {valid ? value : Total(), valid};
  }

  __device__ State merge(State a, State b) const { return {a.total + b.total, a.has_value | b.has_value}; }

  __device__ void finish(State state) const {
    const Outputs& result = job.result;
    bool fits = true;
    if constexpr (!IS_SAME<Total, f64>) {
      WideInt<5> total = extend<5>(state.total);
      WideInt<5> range[2];
#pragma unroll
      for (int at = 0; at < 10; at++) range[at / 5].words[at % 5] = result.range[at];
      fits = !(total < range[0]) && !(range[1] < total);
#pragma unroll
      for (int at = 0; at < 32; at++)
        if (at < result.width) result.value[at] = u8(total.words[at / 8] >> at % 8 * 8);
    } else if (result.width == 8) {
      *reinterpret_cast<f64*>(result.value) = state.total;
    } else {
      T rounded = *reinterpret_cast<T*>(result.value) = from_f64<T>(state.total);
      fits = isinf(to_f64(rounded)) == isinf(state.total);
    }
    *result.validity = u32(state.has_value);
    if (result.overflowed) *result.overflowed = !fits;
  }
};

// Finds the row that a sort would put first, or -1 if no row is valid. See `specialized` for WIDTH and ARE_FLOATS.
template <int WIDTH, bool ARE_FLOATS = false>
struct MinOrMax {
  struct State {
    u64 first_limb;
    // It is zero if no valid row has been seen.
    i64 row_plus_one;
  };
  static constexpr int PER_THREAD = WIDTH > 0 ? 8 : 1;
  const Reduce& job;

  __device__ State read(RowNumber row) const {
    Key key = specialized<WIDTH, ARE_FLOATS>(job.key);
    i64 at = key.locate(row);
    bool valid = WIDTH > 0 ? key.values.validity[row] : key.is_valid(at);
    return {key.limb(at, 0) ^ (job.descending ? ~0ull : 0), valid ? row + 1 : 0};
  }

  __device__ State merge(State a, State b) const {
    if (a.row_plus_one == 0 || b.row_plus_one == 0) return a.row_plus_one == 0 ? b : a;
    if (a.first_limb != b.first_limb) return b.first_limb < a.first_limb ? b : a;
    bool has_more = WIDTH == 0 && job.key.has_several_limbs();
    int order = has_more ? compare_rest(job.key, a.row_plus_one - 1, b.row_plus_one - 1) : 0;
    return (order == 0 ? b.row_plus_one < a.row_plus_one : (order < 0) == job.descending) ? b : a;
  }

  __device__ void finish(State state) const { *reinterpret_cast<i64*>(job.result.value) = state.row_plus_one - 1; }
};

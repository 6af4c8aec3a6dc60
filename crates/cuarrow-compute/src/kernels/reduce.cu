// Reduces a column to one value. Each kernel is launched twice: many blocks leave partial results, and then one
// block merges those. A reduction has a `State`, of whole words, in which all zeros stands for no rows.

struct Job {
  Key key;
  i64 rows;
  // Zero in the first launch.
  i64 partial_count;
  u8* partials;
  u8* value;
  u32* validity;
  // For a sum: gets whether it overflowed, unless this is null. The total has this many bytes, and must be in this range.
  u64* overflowed;
  i64 width;
  Wide<5> least, greatest;
};

// The states of a block's threads, merged in order. Thread 0 has the result.
template <class Reduction, class State>
__device__ inline State merge_block(const Reduction& reduction, State state) {
  constexpr int WORDS = sizeof(State) / 8;
  __shared__ Wide<WORDS> warps[THREADS / 32];
  for (int step = 1; step < 32; step *= 2) {
    auto other = reinterpret<Wide<WORDS>>(state);
#pragma unroll
    for (int at = 0; at < WORDS; at++) other.words[at] = __shfl_down_sync(WARP, other.words[at], step);
    if (lane() % (2 * step) == 0) state = reduction.merge(state, reinterpret<State>(other));
  }
  if (lane() == 0) warps[threadIdx.x / 32] = reinterpret<Wide<WORDS>>(state);
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < THREADS / 32; warp++)
    state = reduction.merge(state, reinterpret<State>(warps[warp]));
  return state;
}

template <class Reduction>
__device__ inline void reduce(const Job& job, const Reduction& reduction) {
  using State = typename Reduction::State;
  State state = {}, *partials = reinterpret_cast<State*>(job.partials);
  if (job.partial_count > 0) {
    i64 each = (job.partial_count + THREADS - 1) / THREADS;
    for (i64 at = threadIdx.x * each; at < min((threadIdx.x + 1) * each, job.partial_count); at++)
      state = reduction.merge(state, partials[at]);
  } else {
    constexpr int EACH = sizeof(State) > 24 ? 4 : 8;
    for (i64 tile = i64(blockIdx.x) * THREADS * EACH; tile < job.rows; tile += row_step() * EACH) {
      if (tile + THREADS * EACH > job.rows) {
        for (i64 row = tile + threadIdx.x; row < job.rows; row += THREADS)
          state = reduction.merge(state, reduction.read(row));
        break;
      }
      State read[EACH];
#pragma unroll
      for (int k = 0; k < EACH; k++) read[k] = reduction.read(tile + threadIdx.x + THREADS * k);
#pragma unroll
      for (int k = 0; k < EACH; k++) state = reduction.merge(state, read[k]);
    }
  }
  state = merge_block(reduction, state);
  if (threadIdx.x != 0) return;
  if (job.partial_count > 0) reduction.finish(job, state);
  else partials[blockIdx.x] = state;
}

// Floats are added as `f64`, and integers in enough words that no total wraps.
template <class T, class Total>
struct Sum {
  struct State {
    Total total;
    u64 any;
  };
  const Column& column;

  __device__ State read(i64 row) const {
    Total value;
    if constexpr (IS_SAME<T, bool>) value = extend<2>(column.flag(row));
    else if constexpr (IS_SAME<Total, f64>) value = to_f64(load<T>(column.values, row));
    else value = extend<sizeof(Total) / 8>(load<T>(column.values, row));
    bool valid = column.validity[row];
    return {valid ? value : Total(), valid};
  }

  __device__ State merge(State a, State b) const { return {a.total + b.total, a.any | b.any}; }

  __device__ void finish(const Job& job, State state) const {
    bool fits = true;
    if constexpr (!IS_SAME<Total, f64>) {
      Wide<5> total = extend<5>(state.total);
      fits = !(total < job.least) && !(job.greatest < total);
#pragma unroll
      for (int at = 0; at < 32; at++)
        if (at < job.width) job.value[at] = u8(total.words[at / 8] >> at % 8 * 8);
    } else if (job.width == 8) {
      *reinterpret_cast<f64*>(job.value) = state.total;
    } else {
      T rounded = *reinterpret_cast<T*>(job.value) = from_f64<T>(state.total);
      fits = isinf(to_f64(rounded)) == isinf(state.total);
    }
    *job.validity = u32(state.any);
    if (job.overflowed) *job.overflowed = !fits;
  }
};

// Finds the first row that has the least or the greatest value, or -1.
template <bool GREATEST>
struct Extreme {
  struct State {
    u64 first_limb;
    // The row plus one.
    i64 number;
  };
  const Key& key;

  __device__ State read(i64 row) const {
    i64 at = key.locate(row);
    return {key.limb(at, 0), key.is_valid(at) ? row + 1 : 0};
  }

  __device__ State merge(State a, State b) const {
    if (a.number == 0 || b.number == 0) return a.number == 0 ? b : a;
    if (a.first_limb != b.first_limb) return (a.first_limb < b.first_limb) == GREATEST ? b : a;
    int order = key.compare_rest(key.locate(a.number - 1), key.locate(b.number - 1));
    return (order == 0 ? b.number < a.number : (order < 0) == GREATEST) ? b : a;
  }

  __device__ void finish(const Job& job, State state) const { *reinterpret_cast<i64*>(job.value) = state.number - 1; }
};

// reduce.rs specialises this with REDUCE, a statement that calls `reduce` on `job`.
extern "C" __global__ __launch_bounds__(THREADS) void reduce_column(const __grid_constant__ Job job) { REDUCE; }

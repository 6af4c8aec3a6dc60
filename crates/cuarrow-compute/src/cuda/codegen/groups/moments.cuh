// The accumulator for variances. It sums the differences from one of the group's values, and the squares of those
// differences. That value may be far from the others, and most digits of the two sums then cancel. So the sums are
// kept in twice the precision of an f64.

// A number held as the sum of two floats. `low` is the rounding error of `high`.
struct DoubleDouble {
  f64 high, low;

  __device__ static DoubleDouble sum_of(f64 a, f64 b) {
    f64 sum = a + b, from_b = sum - a;
    return {sum, (a - (sum - from_b)) + (b - from_b)};
  }

  __device__ DoubleDouble operator+(DoubleDouble other) const {
    DoubleDouble sum = sum_of(high, other.high);
    return sum_of(sum.high, sum.low + low + other.low);
  }

  __device__ DoubleDouble operator*(DoubleDouble other) const {
    f64 product = high * other.high;
    return {product, fma(high, other.high, -product) + high * other.low + low * other.high};
  }

  __device__ DoubleDouble operator/(f64 divisor) const {
    f64 quotient = high / divisor;
    return {quotient, (fma(-quotient, divisor, high) + low) / divisor};
  }
};

// Adds `count` values to the words of `Moments`, which are `step` apart in global or shared memory. `sum` and
// `squares` are the sums of the values' differences from `origin`, and of the squares of those differences.
__device__ __noinline__ inline void add_moments(u64* words, int step, f64 origin, f64 count, DoubleDouble sum, DoubleDouble squares) {
  u64 proposed = ~canonical(reinterpret<u64>(origin), 8), chosen = __isGlobal(words) ? __ldcg(words) : 0;
  if (chosen == 0) chosen = atomicCAS(words, 0, proposed);
  DoubleDouble shift = DoubleDouble::sum_of(origin, -reinterpret<f64>(~(chosen == 0 ? proposed : chosen)));
  DoubleDouble shifted = sum + shift * DoubleDouble{count};
  auto add = [&](int word, DoubleDouble value) {
    f64* high = reinterpret_cast<f64*>(words + word * step);
    f64 lost = DoubleDouble::sum_of(atomicAdd(high, value.high), value.high).low + value.low;
    if (lost != 0) atomicAdd(high + step, lost);
  };
  add(1, shifted);
  add(3, squares + shift * (sum + shifted));
}

// The state is five words: the complement of the value that differences are taken from, and two words for each sum.
template <int AT, class Counted>
struct Moments {
  template <class From>
  __device__ static f64 origin(const From& from) { return reinterpret<f64>(~from[AT]); }
  template <class From>
  __device__ static DoubleDouble sum_at(const From& from, int word) {
    return DoubleDouble::sum_of(float_in(from, AT + word), float_in(from, AT + word + 1));
  }

  template <class S>
  __device__ static void include(const S& state, f64 origin, f64 count, DoubleDouble sum, DoubleDouble squares) {
    add_moments(state.at(AT), state.at(AT + 1) - state.at(AT), origin, count, sum, squares);
  }

  // One row represents `count` values with this variance. Their mean is `input` plus `rest`.
  template <class S>
  __device__ static void add(const S& state, Nullable<f64> input, f64 count, f64 variance, f64 rest) {
    if (input.valid) include(state, input.value, count, {count * rest}, {count * (variance + rest * rest)});
  }

  template <class S, class From>
  __device__ static void merge(const S& state, const From& from, const Operands&) {
    if (from[AT]) include(state, origin(from), Counted::of(from), sum_at(from, 1), sum_at(from, 3));
  }

  template <class From>
  __device__ static DoubleDouble mean(const From& from) { return DoubleDouble{origin(from)} + sum_at(from, 1) / Counted::of(from); }

  template <class From>
  __device__ static f64 variance(const From& from, i64 ddof) {
    DoubleDouble sum = sum_at(from, 1);
    f64 deviations = (sum_at(from, 3) + sum * (sum / -Counted::of(from))).high;
    return (deviations < 0 ? 0 : deviations) / f64(Counted::of(from) - ddof);
  }
};

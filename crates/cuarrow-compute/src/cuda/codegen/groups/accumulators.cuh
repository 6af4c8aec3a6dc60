// The accumulators of aggregates. cpu/aggregate.rs has the same rules for the host device.
//
// An accumulator owns some words of a group's state, starting at AT, and has a function `add` for one row. If two
// states cannot be merged word by word, it has a function `merge` too. A query may have many accumulators, so they
// use loops and calls where inlined code would be slow to compile.

// Merges two states word by word. Each word has a code: 'i' adds integers, 'f' adds floats, and 'm' takes the
// maximum. A word with any other code is left to its accumulator's `merge`.
template <class S, class From>
__device__ inline void merge_words(const S& state, const From& from, const char* merge_codes) {
#pragma unroll 1
  for (int word = 0; word < HOT_WORDS + COLD_WORDS; word++) {
    u64 value = from[word];
    if (value == 0) continue;
    if (merge_codes[word] == 'i') state.add(word, i64(value));
    if (merge_codes[word] == 'f') state.add(word, reinterpret<f64>(value));
    if (merge_codes[word] == 'm') state.update_max(word, value);
  }
}

template <int AT>
struct Count {
  template <class S>
  __device__ static void add(const S& state, bool is_valid, i64 weight) { state.add(AT, is_valid ? weight : 0); }
  template <class From>
  __device__ static i64 of(const From& from) { return from[AT]; }
};

// A sum of integers or decimals. Each value is split into signed digits of 32 bits, and each digit is added to its
// own word, so nothing is carried and no word overflows. Most values have only the first digit, whose word is AT. The
// words of the other digits start at REST.
template <int AT, int REST, int DIGITS>
struct ExactSum {
  __device__ static constexpr int word_of(int digit) { return digit == 0 ? AT : REST + digit - 1; }

  template <class S, class T>
  __device__ static void add(const S& state, Nullable<T> input) {
    if (!input.valid) return;
    if constexpr (DIGITS == 1) {
      state.add(AT, i64(input.value));
    } else {
      // A digit is negative if its top bit is set, and the rest is then one more. The last digit takes all that is left.
      auto rest = reinterpret<WideInt<DIGITS / 2>>(input.value);
      u32 sign = !IS_SAME<T, u64> && i64(rest.words[DIGITS / 2 - 1]) < 0 ? ~0u : 0, carry = 0;
      auto add_digit = [&](int at) {
        i64 digit = i64(u32(rest.words[0])) + carry;
        carry = at == DIGITS - 1 ? sign & 1 : digit >= 1ll << 31;
        state.add(word_of(at), digit - (i64(carry) << 32));
        bool is_done = carry == (sign & 1);
#pragma unroll
        for (int word = 0; word < DIGITS / 2; word++) {
          rest.words[word] = rest.words[word] >> 32 | (word + 1 < DIGITS / 2 ? rest.words[word + 1] : sign) << 32;
          is_done &= rest.words[word] == u64(i64(i32(sign)));
        }
        return is_done;
      };
      if (add_digit(0)) return;
#pragma unroll 1
      for (int at = 1; !add_digit(at); at++) {}
    }
  }

  template <int WORDS, class From>
  __device__ static WideInt<WORDS> total(const From& from) {
    WideInt<WORDS> sum = {};
#pragma unroll 1
    for (int at = from.uses_cold ? DIGITS - 1 : 0; at >= 0; at--) {
#pragma unroll
      for (int word = WORDS - 1; word >= 0; word--)
        sum.words[word] = sum.words[word] << 32 | (word > 0 ? sum.words[word - 1] >> 32 : 0);
      sum = sum + extend<WORDS>(i64(from[word_of(at)]));
    }
    return sum;
  }

  template <class To, int WORDS, class From>
  __device__ static To checked(const From& from, WideInt<WORDS> least, WideInt<WORDS> greatest, Fault& fault) {
    WideInt<WORDS> sum = total<WORDS>(from);
    fault = sum < least || greatest < sum;
    return reinterpret<To>(sum);
  }

  template <class From>
  __device__ static f64 as_float(const From& from) { return convert<f64>(total<DIGITS / 2 + 1 + (DIGITS == 1)>(from)).value; }
};

// A sum of floats. Values beyond HUGE_FLOAT are scaled down and added to a separate word, so that a mean cannot
// overflow.
template <int AT, int HUGE_AT>
struct FloatSum {
  template <class S, class T>
  __device__ static void add(const S& state, Nullable<T> input, i64 weight) {
    f64 value = to_f64(input.value);
    bool is_huge = fabs(value) > HUGE_FLOAT;
    if (input.valid) state.add(is_huge ? HUGE_AT : AT, (is_huge ? value * (1 / HUGE_SCALE) : value) * f64(weight));
  }

  template <class From>
  __device__ static f64 divided(const From& from, f64 count) {
    return float_in(from, AT) / count + float_in(from, HUGE_AT) / count * HUGE_SCALE;
  }
};

// Maps a value to a word, so that the greatest word belongs to the maximum if IS_MAX, and otherwise to the minimum.
// NaN gets the least word, and -0.0 is less than 0.0.
template <bool IS_MAX, class T>
__device__ inline u64 rank_of(T value) {
  u64 bits;
  if constexpr (IS_FLOAT<T>) {
    if (isnan(to_f64(value))) return 0;
    bits = reinterpret<u64>(to_f64(value));
    bits ^= u64(i64(bits) >> 63) | 1ull << 63;
  } else {
    bits = bits_of(value);
  }
  return IS_MAX ? bits : ~bits;
}

// The least or the greatest of numbers of up to 64 bits.
template <int AT, bool IS_MAX>
struct BestNumber {
  template <class S, class T>
  __device__ static void add(const S& state, Nullable<T> input) {
    if (input.valid) state.update_max(AT, rank_of<IS_MAX>(input.value));
  }

  template <class T, class From>
  __device__ static T of(const From& from) {
    u64 bits = IS_MAX ? from[AT] : ~from[AT];
    if constexpr (IS_FLOAT<T>) {
      constexpr u64 QUIET_NAN = 0x7ff8ull << 48;
      return from_f64<T>(reinterpret<f64>(from[AT] == 0 ? QUIET_NAN : bits ^ (u64(i64(~bits) >> 63) | 1ull << 63)));
    } else {
      return integer_of<T>(IS_SAME<T, bool> ? bits & 1 : bits);
    }
  }
};

__device__ __noinline__ inline int compare_text(Bytes a, Bytes b) { return compare_long(a, b); }

template <class T>
__device__ inline bool is_better(T a, T b, bool is_max) {
  if constexpr (IS_SAME<T, Bytes>) return compare_text(a, b) == (is_max ? 1 : -1);
  else if constexpr (sizeof(T) > 8) return is_max ? b < a : a < b;
  else return is_max ? rank_of<true>(a) > rank_of<true>(b) : rank_of<false>(a) > rank_of<false>(b);
}

// Calculates one output of the program in one row. VALUE is the member of `Row` that holds it.
template <auto VALUE>
__device__ __noinline__ auto value_in(const Operands& in, u32 row) { return (calculate(in, fetch(in, row)).*VALUE).value; }

// Stores `row + 1` in `*best`, unless that holds a row whose value is at least as good. `best` may be in global or
// shared memory.
template <auto VALUE, class T>
__device__ __noinline__ void offer_row(u64* best, T input, u32 row, bool is_max, const Operands& in) {
  u64 word = u64(row) + 1, seen = __isGlobal(best) ? __ldcg(best) : 0;
  while (seen == 0 || is_better(input, value_in<VALUE>(in, u32(seen - 1)), is_max)) {
    u64 expected = seen;
    if ((seen = atomicCAS(best, expected, word)) == expected) break;
  }
}

// The minimum or the maximum of values of any type. The state is the number of the row that has it, plus one.
template <int AT, bool IS_MAX, auto VALUE>
struct BestRow {
  template <class S, class T>
  __device__ static void add(const S& state, Nullable<T> input, u32 row, const Operands& in) {
    if (input.valid) offer_row<VALUE>(state.at(AT), input.value, row, IS_MAX, in);
  }

  template <class S, class From>
  __device__ static void merge(const S& state, const From& from, const Operands& in) {
    if (from[AT]) offer_row<VALUE>(state.at(AT), value_in<VALUE>(in, row(from).value), row(from).value, IS_MAX, in);
  }

  template <class From>
  __device__ static Nullable<u32> row(const From& from) { return {u32(from[AT] - 1), from[AT] != 0}; }

  template <class From>
  __device__ static auto of(const From& from, const Operands& in) {
    using T = decltype(value_in<VALUE>(in, 0));
    return from[AT] ? Nullable<T>{value_in<VALUE>(in, row(from).value), true} : Nullable<T>{};
  }
};

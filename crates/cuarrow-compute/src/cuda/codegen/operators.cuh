// The operators of expressions. cpu/value.rs has the same rules for the host device.

template <class T>
struct Nullable {
  T value;
  bool valid;
};

template <class T>
constexpr bool IS_SIGNED = T(-1) < T(0);
template <class T>
constexpr T LEAST = IS_SIGNED<T> ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
template <class T>
constexpr T GREATEST = T(~LEAST<T>);

// Operands.

template <class T>
__device__ inline Nullable<T> read(const Column& column, RowNumber row) {
  return {load<T>(column.values, row), column.validity[row]};
}

template <>
__device__ inline Nullable<bool> read(const Column& column, RowNumber row) { return {column.flag(row), column.validity[row]}; }

template <Kind KIND, int WIDTH>
__device__ inline Nullable<Bytes> read_bytes(Column column, RowNumber row) {
  column.kind = KIND;
  if (KIND == Kind::Offsets) column.width = WIDTH;
  return {column.bytes(row), column.validity[row]};
}

// For a column of which only the nulls matter.
__device__ inline Nullable<bool> read_validity(const Column& column, i64 row) { return {false, column.is_valid(row)}; }

// A literal is a word that says whether it is valid, and then its value.
template <class T>
__device__ inline Nullable<T> literal(const u64* words) {
  Nullable<T> read = {T(), words[0] != 0};
  WideInt<(sizeof(T) + 7) / 8> value;
  for (u32 at = 0; at < sizeof value / 8; at++) value.words[at] = words[1 + at];
  memcpy(&read.value, &value, sizeof(T));
  return read;
}

// Arithmetic.

enum Arithmetic { ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER, FLOOR_DIVIDE, MODULO };
enum ArithmeticError { NONE, OVERFLOWED, DIVIDED_BY_ZERO };

// Twice the number of the node that failed, plus one for a division by zero. Node 0 is an operand, so zero is no fault.
using Fault = u32;

template <Arithmetic OP, class T>
__device__ inline T calculate(T a, T b, ArithmeticError& error) {
  if (OP >= DIVIDE) {
    constexpr bool IS_QUOTIENT = OP == DIVIDE || OP == FLOOR_DIVIDE;
    bool overflows = IS_SIGNED<T> && a == LEAST<T> && b == T(-1);
    error = b == 0 ? DIVIDED_BY_ZERO : overflows && IS_QUOTIENT ? OVERFLOWED : NONE;
    if (b == 0 || overflows) return T(0);
    T quotient = T(a / b), rest = T(a - quotient * b);
    bool rounds_up = OP >= FLOOR_DIVIDE && IS_SIGNED<T> && rest != 0 && (i64(a) < 0) != (i64(b) < 0);
    return IS_QUOTIENT ? T(quotient - rounds_up) : rounds_up ? T(rest + b) : rest;
  }
  u64 wide = OP == ADD ? u64(a) + u64(b) : OP == SUBTRACT ? u64(a) - u64(b) : u64(a) * u64(b);
  T result = T(wide);
  bool fits;
  if (sizeof(T) < 8) fits = u64(result) == wide;
  else if (OP == MULTIPLY && IS_SIGNED<T>) fits = __mul64hi(i64(a), i64(b)) == i64(wide) >> 63;
  else if (OP == MULTIPLY) fits = __umul64hi(u64(a), u64(b)) == 0;
  else fits = (result < a) == (OP == ADD ? i64(b) < 0 && IS_SIGNED<T> : b > 0);
  error = fits ? NONE : OVERFLOWED;
  return result;
}

// Inlined, each use would add a sixth of a second to the compilation.
template <class T>
__device__ __noinline__ T float_remainder(T a, T b) { return fmod(a, b); }

template <Arithmetic OP, class T>
__device__ inline T calculate_float(T a, T b) {
  if constexpr (OP < FLOOR_DIVIDE) {
    return OP == ADD ? a + b : OP == SUBTRACT ? a - b : OP == MULTIPLY ? a * b : OP == DIVIDE ? a / b : float_remainder(a, b);
  } else {
    f64 x = a, y = b, rest = float_remainder(x, y);
    bool has_other_sign = rest != 0 && (rest < 0) != (y < 0);
    if (OP == MODULO) return T(rest == 0 ? copysign(0.0, y) : has_other_sign ? rest + y : rest);
    // `x / y` may round up to a whole number, so this divides what is left without the remainder.
    f64 quotient = (x - rest) / y - has_other_sign, whole = floor(quotient);
    return T(y == 0 ? x / y : quotient == 0 ? copysign(0.0, x / y) : whole + (quotient - whole > 0.5));
  }
}

template <Arithmetic OP>
__device__ inline f64 calculate(f64 a, f64 b, ArithmeticError&) { return calculate_float<OP>(a, b); }
template <Arithmetic OP>
__device__ inline f32 calculate(f32 a, f32 b, ArithmeticError&) { return calculate_float<OP>(a, b); }
template <Arithmetic OP>
__device__ inline f16 calculate(f16 a, f16 b, ArithmeticError&) { return from_f64<f16>(calculate_float<OP>(to_f64(a), to_f64(b))); }

template <int WORDS, int POWER>
__device__ inline WideInt<WORDS> power_of_ten() {
  constexpr WideInt<WORDS> POWER_OF_TEN = [] {
    WideInt<WORDS> power = {{1}};
    for (int step = 0; step < POWER; step++) power = power * WideInt<WORDS>{{10}};
    return power;
  }();
  return POWER_OF_TEN;
}

// Arithmetic on the digits of decimals. A result overflows if it has more than 19 digits for each word.
template <Arithmetic OP, int WORDS>
__device__ inline WideInt<WORDS> calculate(WideInt<WORDS> a, WideInt<WORDS> b, ArithmeticError& error) {
  constexpr int EXACT_WORDS = OP == MULTIPLY ? 2 * WORDS : WORDS + 1;
  WideInt<EXACT_WORDS> x = extend<EXACT_WORDS>(a), y = extend<EXACT_WORDS>(b), bound = extend<EXACT_WORDS>(power_of_ten<WORDS, 19 * WORDS>());
  WideInt<EXACT_WORDS> exact = OP == ADD ? x + y : OP == SUBTRACT ? x + -y : x * y;
  error = -bound < exact && exact < bound ? NONE : OVERFLOWED;
  return extend<WORDS>(exact);
}

template <Arithmetic OP, bool CHECKED, class T>
__device__ inline Nullable<T> arithmetic(Nullable<T> a, Nullable<T> b, u32 node, Fault& fault) {
  ArithmeticError error = NONE;
  Nullable<T> result = {calculate<OP>(a.value, b.value, error), a.valid && b.valid};
  if (CHECKED && result.valid && !fault && error != NONE) fault = 2 * node + (error == DIVIDED_BY_ZERO);
  return result;
}

// An integer or a decimal times a power of ten, which the result has room for.
template <class To, int POWER, class T>
__device__ inline To rescale(T value) {
  To wide = extend<sizeof(To) / 8>(value);
  if constexpr (POWER == 0) return wide;
  else return wide * power_of_ten<sizeof(To) / 8, POWER>();
}

// Only floats are negated here. An integer is negated by subtracting it from zero.
__device__ inline Nullable<f16> negate(Nullable<f16> a) { return {{u16(a.value.bits ^ 0x8000)}, a.valid}; }
__device__ inline Nullable<f32> negate(Nullable<f32> a) { return {reinterpret<f32>(reinterpret<u32>(a.value) ^ 1u << 31), a.valid}; }
__device__ inline Nullable<f64> negate(Nullable<f64> a) { return {reinterpret<f64>(reinterpret<u64>(a.value) ^ 1ull << 63), a.valid}; }

// Clears the sign bit, which the GPU's `abs` does not do for a NaN. The `asm` keeps the compiler from using `abs`.
template <class T>
__device__ inline Nullable<T> magnitude(Nullable<T> a) {
  u64 bits = 0;
  memcpy(&bits, &a.value, sizeof(T));
  asm("and.b64 %0, %0, %1;" : "+l"(bits) : "l"(~0ull >> (65 - 8 * sizeof(T))));
  memcpy(&a.value, &bits, sizeof(T));
  return a;
}

// Comparison. It is exact between any two of i64, u64 and f64.

enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

__device__ inline int reversed(int relation) { return relation == LESS ? GREATER : relation == GREATER ? LESS : relation; }

template <class T>
__device__ inline int relate(T a, T b) { return a < b ? LESS : b < a ? GREATER : EQUAL; }
__device__ inline int relate(f64 a, f64 b) { return a < b ? LESS : a > b ? GREATER : a == b ? EQUAL : UNORDERED; }
__device__ inline int relate(f32 a, f32 b) { return a < b ? LESS : a > b ? GREATER : a == b ? EQUAL : UNORDERED; }
__device__ inline int relate(f16 a, f16 b) { return relate(to_f32(a), to_f32(b)); }
__device__ inline int relate(Bytes a, Bytes b) { return relate(compare(a, b), 0); }
__device__ inline int relate(i64 a, u64 b) { return a < 0 ? LESS : relate(u64(a), b); }
__device__ inline int relate(u64 a, i64 b) { return reversed(relate(b, a)); }

// Rounding the integer to a float keeps the order, so the integers are compared only to break a tie. The greatest `T`
// rounds up to a float that is larger than every `T`.
template <class T>
__device__ inline int relate_to_float(T a, f64 b) {
  int relation = relate(f64(a), b);
  return relation != EQUAL ? relation : b == f64(GREATEST<T>) ? LESS : relate(a, T(b));
}

__device__ inline int relate(i64 a, f64 b) { return relate_to_float(a, b); }
__device__ inline int relate(u64 a, f64 b) { return relate_to_float(a, b); }
__device__ inline int relate(f64 a, i64 b) { return reversed(relate(b, a)); }
__device__ inline int relate(f64 a, u64 b) { return reversed(relate(b, a)); }

// Whether two values are in one of the WANTED relations.
template <int WANTED, class A, class B>
__device__ inline bool holds(A a, B b) {
  // Strings of different lengths are unequal, which is all that `==` and `!=` need to know.
  if constexpr (IS_SAME<A, Bytes> && bool(WANTED & LESS) == bool(WANTED & GREATER))
    if (a.len != b.len) return WANTED & LESS;
  return relate(a, b) & WANTED;
}

// Logic.

__device__ inline Nullable<bool> both(Nullable<bool> a, Nullable<bool> b) {
  bool is_false = (a.valid && !a.value) || (b.valid && !b.value);
  return {!is_false, is_false || (a.valid && b.valid)};
}

__device__ inline Nullable<bool> either(Nullable<bool> a, Nullable<bool> b) {
  bool is_true = (a.valid && a.value) || (b.valid && b.value);
  return {is_true, is_true || (a.valid && b.valid)};
}

// Casts.

template <class T>
constexpr bool IS_FLOAT = IS_SAME<T, f16> || IS_SAME<T, f32> || IS_SAME<T, f64>;

// Converts a number. The result's `valid` says whether the value fits.
template <class To, class From>
__device__ inline Nullable<To> convert(From x) {
  if constexpr (IS_SAME<To, bool>) {
    return {to_f64(x) != 0, true};
  } else if constexpr (IS_SAME<From, bool>) {
    return {from_f64<To>(x), true};
  } else if constexpr (IS_FLOAT<From> && IS_FLOAT<To>) {
    To rounded = from_f64<To>(to_f64(x));
    return {rounded, isinf(to_f64(rounded)) == isinf(to_f64(x))};
  } else if constexpr (IS_FLOAT<To>) {
    To rounded = from_f64<To>(f64(x));
    Nullable<From> back = convert<From>(rounded);
    return {rounded, back.valid && back.value == x};
  } else if constexpr (IS_FLOAT<From>) {
    // Both bounds are powers of two, or zero, and so are exact.
    f64 wide = to_f64(x);
    bool fits = wide == trunc(wide) && wide >= f64(LEAST<To>) && wide < f64(GREATEST<To> / 2 + 1) * 2;
    return {fits ? To(wide) : To(0), fits};
  } else {
    bool is_negative = IS_SIGNED<From> && i64(x) < 0;
    return {To(x), is_negative ? i64(x) >= i64(LEAST<To>) : u64(x) <= u64(GREATEST<To>)};
  }
}

// The digits of a decimal as an f64, a word at a time.
template <class To, int WORDS>
__device__ inline Nullable<To> convert(WideInt<WORDS> x) {
  bool is_negative = x < WideInt<WORDS>();
  WideInt<WORDS> magnitude = is_negative ? -x : x;
  f64 sum = 0;
#pragma unroll
  for (int at = WORDS - 1; at >= 0; at--) sum = sum * 0x1p64 + f64(magnitude.words[at]);
  return {is_negative ? -sum : sum, true};
}

template <class To, class From>
__device__ inline Nullable<To> cast_or_null(Nullable<From> from) {
  Nullable<To> to = convert<To>(from.value);
  return {to.value, from.valid && to.valid};
}

template <class To, class From>
__device__ inline Nullable<To> cast_or_fail(Nullable<From> from, u32 node, Fault& fault) {
  Nullable<To> to = convert<To>(from.value);
  if (from.valid && !to.valid && !fault) fault = 2 * node;
  return {to.value, from.valid};
}

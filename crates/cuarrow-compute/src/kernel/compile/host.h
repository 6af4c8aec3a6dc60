// The names that CUDA gives every kernel, defined for the host device, where a launch's threads run one after
// another.

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using size_t = decltype(sizeof 0);
using ptrdiff_t = long;

struct dim3 {
  unsigned x, y, z;
};

static thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

// Each function has a double form and a float form, as in CUDA, so a call with an integer is ambiguous on both devices.
#define CUARROW_UNARY(Double, Float, name) \
  extern "C" Double name(double) noexcept; \
  extern "C" Float name##f(float) noexcept; \
  static inline Float name(float x) { return name##f(x); }
#define CUARROW_REAL(name) CUARROW_UNARY(double, float, name)
#define CUARROW_BINARY(name)                       \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  static inline float name(float x, float y) { return name##f(x, y); }

CUARROW_REAL(sqrt) CUARROW_REAL(cbrt) CUARROW_REAL(fabs)
CUARROW_REAL(exp) CUARROW_REAL(exp2) CUARROW_REAL(exp10) CUARROW_REAL(expm1)
CUARROW_REAL(log) CUARROW_REAL(log2) CUARROW_REAL(log10) CUARROW_REAL(log1p) CUARROW_REAL(logb)
CUARROW_REAL(sin) CUARROW_REAL(cos) CUARROW_REAL(tan) CUARROW_REAL(asin) CUARROW_REAL(acos) CUARROW_REAL(atan)
CUARROW_REAL(sinh) CUARROW_REAL(cosh) CUARROW_REAL(tanh) CUARROW_REAL(asinh) CUARROW_REAL(acosh) CUARROW_REAL(atanh)
CUARROW_REAL(erf) CUARROW_REAL(erfc) CUARROW_REAL(tgamma) CUARROW_REAL(lgamma)
CUARROW_REAL(floor) CUARROW_REAL(ceil) CUARROW_REAL(trunc) CUARROW_REAL(round) CUARROW_REAL(rint)
CUARROW_REAL(nearbyint)
CUARROW_UNARY(long, long, lround) CUARROW_UNARY(long long, long long, llround)
CUARROW_UNARY(long, long, lrint) CUARROW_UNARY(long long, long long, llrint)
CUARROW_BINARY(pow) CUARROW_BINARY(atan2) CUARROW_BINARY(hypot) CUARROW_BINARY(fmod) CUARROW_BINARY(remainder)
CUARROW_BINARY(fmin) CUARROW_BINARY(fmax) CUARROW_BINARY(fdim) CUARROW_BINARY(copysign) CUARROW_BINARY(nextafter)

extern "C" double fma(double, double, double) noexcept, ldexp(double, int) noexcept, frexp(double, int*) noexcept;
extern "C" float fmaf(float, float, float) noexcept, ldexpf(float, int) noexcept, frexpf(float, int*) noexcept;
extern "C" double modf(double, double*) noexcept, nan(const char*) noexcept;
extern "C" float modff(float, float*) noexcept, nanf(const char*) noexcept;
static inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
static inline float ldexp(float x, int power) { return ldexpf(x, power); }
static inline float pow(float x, int power) { return powf(x, power); }
static inline double pow(double x, int power) { return pow(x, double(power)); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline float rsqrt(float x) { return rsqrtf(x); }

static inline void sincos(double x, double* sine, double* cosine) { *sine = sin(x), *cosine = cos(x); }
static inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }

// The angle is first brought within a quarter turn of zero, which is exact, so whole half turns give exactly zero.
static inline double sinpi(double x) {
  double angle = remainder(x, 2.0);
  return sin(3.14159265358979323846 * (fabs(angle) > 0.5 ? copysign(1.0, angle) - angle : angle));
}
static inline double cospi(double x) { return sinpi(0.5 - fabs(remainder(x, 2.0))); }
static inline float sinpif(float x) { return sinpi(double(x)); }
static inline float cospif(float x) { return cospi(double(x)); }
static inline float sinpi(float x) { return sinpif(x); }
static inline float cospi(float x) { return cospif(x); }

#define CUARROW_TEST(name)                                         \
  static inline bool name(double x) { return __builtin_##name(x); } \
  static inline bool name(float x) { return __builtin_##name(x); }

CUARROW_TEST(isnan) CUARROW_TEST(isinf) CUARROW_TEST(isfinite) CUARROW_TEST(signbit)

static inline int abs(int x) { return __builtin_abs(x); }
static inline long abs(long x) { return __builtin_labs(x); }
static inline long long abs(long long x) { return __builtin_llabs(x); }
static inline long long llabs(long long x) { return abs(x); }
static inline float abs(float x) { return fabs(x); }
static inline double abs(double x) { return fabs(x); }

// CUDA has these for two numbers of one size, and for any two floats. Of a NaN and a number, both give the number.
#define CUARROW_EXTREMES(A, B)                                                   \
  static inline auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; } \
  static inline auto max(A a, B b) -> decltype(a + b) { return a < b || a != a ? b : a; }
#define CUARROW_EITHER(A, B) CUARROW_EXTREMES(A, A) CUARROW_EXTREMES(A, B) CUARROW_EXTREMES(B, A) CUARROW_EXTREMES(B, B)

CUARROW_EITHER(int, unsigned) CUARROW_EITHER(long, unsigned long) CUARROW_EITHER(long long, unsigned long long)
CUARROW_EITHER(float, double)

static inline int __popc(unsigned x) { return __builtin_popcount(x); }
static inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline int __ffs(int x) { return __builtin_ffs(x); }
static inline int __ffsll(long long x) { return __builtin_ffsll(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}

#define CUARROW_SAME_BITS(To, name, From) \
  static inline To name(From from) {      \
    To to;                                \
    memcpy(&to, &from, sizeof to);        \
    return to;                            \
  }

CUARROW_SAME_BITS(int, __float_as_int, float) CUARROW_SAME_BITS(float, __int_as_float, int)
CUARROW_SAME_BITS(unsigned, __float_as_uint, float) CUARROW_SAME_BITS(float, __uint_as_float, unsigned)
CUARROW_SAME_BITS(long long, __double_as_longlong, double) CUARROW_SAME_BITS(double, __longlong_as_double, long long)

template <class T>
static inline T __ldg(const T* at) { return *at; }

#define CUARROW_ATOMIC(name, result)     \
  template <class T, class V>            \
  static inline T name(T* at, V given) { \
    T old = *at, value = given;          \
    *at = result;                        \
    return old;                          \
  }

CUARROW_ATOMIC(atomicAdd, old + value) CUARROW_ATOMIC(atomicSub, old - value) CUARROW_ATOMIC(atomicExch, value)
CUARROW_ATOMIC(atomicMin, min(old, value)) CUARROW_ATOMIC(atomicMax, max(old, value))
CUARROW_ATOMIC(atomicAnd, old & value) CUARROW_ATOMIC(atomicOr, old | value) CUARROW_ATOMIC(atomicXor, old ^ value)

template <class T, class E, class V>
static inline T atomicCAS(T* at, E expected, V value) { return *at == T(expected) ? atomicExch(at, value) : *at; }

// Functions of any mix of numbers. CUDA's own take only some types, so `max(x, 0)` or `sqrt(n)` would be ambiguous.

#define NAN __int_as_float(0x7fc00000)
#define INFINITY __int_as_float(0x7f800000)
#define M_PI 3.14159265358979323846

// Numbers are converted to f32 if their sum would be one, and otherwise to f64.
template <class Sum>
struct RealFor { using Type = f64; };
template <>
struct RealFor<f32> { using Type = f32; };

// This type is invalid if no number needs converting. The compiler then skips the template, and calls CUDA's function.
template <class To, class... Numbers>
using IfConverting = char[(IS_SAME<Numbers, To> && ...) ? -1 : 1];

#define CUARROW_ANY(name)                                                                     \
  template <class... Numbers, class To = typename RealFor<decltype((Numbers() + ...))>::Type, \
            class = IfConverting<To, Numbers...>>                                             \
  __device__ auto name(Numbers... numbers) { return name(To(numbers)...); }

CUARROW_ANY(sqrt) CUARROW_ANY(rsqrt) CUARROW_ANY(cbrt) CUARROW_ANY(fabs)
CUARROW_ANY(exp) CUARROW_ANY(exp2) CUARROW_ANY(exp10) CUARROW_ANY(expm1)
CUARROW_ANY(log) CUARROW_ANY(log2) CUARROW_ANY(log10) CUARROW_ANY(log1p) CUARROW_ANY(logb)
CUARROW_ANY(sin) CUARROW_ANY(cos) CUARROW_ANY(tan) CUARROW_ANY(asin) CUARROW_ANY(acos) CUARROW_ANY(atan)
CUARROW_ANY(sinh) CUARROW_ANY(cosh) CUARROW_ANY(tanh) CUARROW_ANY(asinh) CUARROW_ANY(acosh) CUARROW_ANY(atanh)
CUARROW_ANY(sinpi) CUARROW_ANY(cospi) CUARROW_ANY(erf) CUARROW_ANY(erfc) CUARROW_ANY(tgamma) CUARROW_ANY(lgamma)
CUARROW_ANY(floor) CUARROW_ANY(ceil) CUARROW_ANY(trunc) CUARROW_ANY(round) CUARROW_ANY(rint) CUARROW_ANY(nearbyint)
CUARROW_ANY(lround) CUARROW_ANY(llround) CUARROW_ANY(lrint) CUARROW_ANY(llrint)
CUARROW_ANY(pow) CUARROW_ANY(atan2) CUARROW_ANY(hypot) CUARROW_ANY(fmod) CUARROW_ANY(remainder) CUARROW_ANY(fma)
CUARROW_ANY(fmin) CUARROW_ANY(fmax) CUARROW_ANY(fdim) CUARROW_ANY(copysign) CUARROW_ANY(nextafter)
CUARROW_ANY(isnan) CUARROW_ANY(isinf) CUARROW_ANY(isfinite) CUARROW_ANY(signbit)

template <class T>
__device__ auto abs(T x) { return x < T() ? -x : +x; }

// Of a NaN and a number, both give the number.
template <class A, class B>
__device__ auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B>
__device__ auto max(A a, B b) -> decltype(a + b) { return a < b || a != a ? b : a; }

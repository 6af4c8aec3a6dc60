// The number types that C++ lacks, and a hash step.

struct f16 {
  u16 bits;
};

template <class To, class From>
__device__ inline To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ inline f32 to_f32(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T>
__device__ inline f64 to_f64(T x) { return f64(x); }
__device__ inline f64 to_f64(f16 x) { return to_f32(x); }

template <class T>
__device__ inline T from_f64(f64 x) {
  if constexpr (IS_SAME<T, f16>) {
    f16 half;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(half.bits) : "d"(x));
    return half;
  } else {
    return T(x);
  }
}

// A signed integer of several words, the least significant first.
template <int WORDS>
struct WideInt {
  u64 words[WORDS];

  __device__ WideInt operator+(const WideInt& other) const {
    WideInt sum;
    if constexpr (WORDS == 2) {
      // Sums of integers spend their time here, and the compiler does not use the carry flag by itself.
      asm("add.cc.u64 %0, %2, %4; addc.u64 %1, %3, %5;"
          : "=l"(sum.words[0]), "=l"(sum.words[1])
          : "l"(words[0]), "l"(words[1]), "l"(other.words[0]), "l"(other.words[1]));
    } else {
      u64 carry = 0;
#pragma unroll
      for (int at = 0; at < WORDS; at++) {
        u64 part = words[at] + carry;
        sum.words[at] = part + other.words[at];
        carry = part < carry || sum.words[at] < part;
      }
    }
    return sum;
  }

  __device__ WideInt operator-() const {
    WideInt flipped, one = {{1}};
#pragma unroll
    for (int at = 0; at < WORDS; at++) flipped.words[at] = ~words[at];
    return flipped + one;
  }

  // The low words of the product.
  __device__ constexpr WideInt operator*(const WideInt& other) const {
    WideInt product = {};
#pragma unroll
    for (int own = 0; own < WORDS; own++) {
      unsigned __int128 carry = 0;
#pragma unroll
      for (int at = own; at < WORDS; at++) {
        carry += (unsigned __int128)words[own] * other.words[at - own] + product.words[at];
        product.words[at] = u64(carry);
        carry >>= 64;
      }
    }
    return product;
  }

  __device__ bool operator<(const WideInt& other) const {
    bool less = false;
#pragma unroll
    for (int at = 0; at < WORDS; at++) {
      u64 sign = at == WORDS - 1 ? 1ull << 63 : 0;
      if (words[at] != other.words[at]) less = (words[at] ^ sign) < (other.words[at] ^ sign);
    }
    return less;
  }
};

// Sign-extends an integer to WORDS words, or truncates it to that many.
template <int WORDS, int FEWER>
__device__ inline WideInt<WORDS> extend(WideInt<FEWER> value) {
  WideInt<WORDS> wide;
#pragma unroll
  for (int at = 0; at < WORDS; at++) wide.words[at] = at < FEWER ? value.words[at % FEWER] : u64(i64(value.words[FEWER - 1]) >> 63);
  return wide;
}

template <int WORDS, class T>
__device__ inline WideInt<WORDS> extend(T value) {
  return extend<WORDS>(WideInt<2>{{u64(value), IS_SAME<T, u64> ? 0 : u64(i64(value) >> 63)}});
}

// A step of SplitMix64. The partition hash depends on it, so it must never change.
__device__ inline u64 mix(u64 hash, u64 word) {
  hash = (hash ^ word) + 0x9e3779b97f4a7c15ull;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9ull;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111ebull;
  return hash ^ hash >> 31;
}

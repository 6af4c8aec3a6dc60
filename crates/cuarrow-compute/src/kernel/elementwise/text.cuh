// Text as the source may write it: `Bytes`, a string literal, or any other `char` array or pointer up to its first zero.
struct Text : Bytes {
  __device__ Text(Bytes bytes) : Bytes(bytes) {}
  __device__ Text(const u8* data, i64 len) : Bytes{data, len} {}

  template <int SIZE>
  __device__ Text(const char (&chars)[SIZE]) : Bytes(before_zero(chars, SIZE)) {}

  // The reference keeps an array from being taken as a pointer, which would lose its size.
  template <class Char>
  __device__ Text(Char* const& chars) : Bytes(before_zero(chars, INT64_MAX)) {}

  static __device__ Bytes before_zero(const char* chars, i64 max_len) {
    i64 len = 0;
    while (len < max_len && chars[len]) len++;
    return {reinterpret_cast<const u8*>(chars), len};
  }
};

__device__ inline bool operator==(Text a, Text b) { return a.len == b.len && compare(a, b) == 0; }

__device__ inline bool operator!=(Text a, Text b) { return !(a == b); }

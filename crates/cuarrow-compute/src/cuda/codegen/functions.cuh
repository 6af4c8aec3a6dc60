// The text searches and `is_in`, for expressions.

__device__ inline bool has_at(Bytes text, i64 first, Bytes part) {
  return first >= 0 && first + part.len <= text.len && compare({text.data + first, part.len}, part) == 0;
}

__device__ inline bool starts_with(Bytes text, Bytes part) { return has_at(text, 0, part); }
__device__ inline bool ends_with(Bytes text, Bytes part) { return has_at(text, text.len - part.len, part); }

__device__ inline bool contains(Bytes text, Bytes part) {
  if (part.len == 0) return true;
  u8 lead = part[0];
  for (i64 first = 0; first + part.len <= text.len; first++)
    if (text[first] == lead && has_at(text, first, part)) return true;
  return false;
}

// A value in the form of a `Member` in plan/set.rs: a word, or bytes.
template <class T>
__device__ inline u64 member(const T& value) {
  if constexpr (IS_FLOAT<T>) return isnan(to_f64(value)) ? ~0ull : to_f64(value) == 0 ? 0 : reinterpret<u64>(to_f64(value));
  else return u64(value);
}

template <int WORDS>
__device__ inline Bytes member(const WideInt<WORDS>& value) { return {reinterpret_cast<const u8*>(&value), sizeof value}; }
__device__ inline Bytes member(const Bytes& value) { return value; }

// `set` is three words: whether the set has a null, where its members start in `constant_bytes`, and how many there
// are. Each member has a word. For a number, the word is its value. For bytes, it is where they end among the bytes
// that follow the words.
template <class T>
__device__ inline Nullable<bool> is_in(Nullable<T> input, const u8* constant_bytes, const u64* set) {
  if (!input.valid) return {set[0] != 0, true};
  const u64* words = reinterpret_cast<const u64*>(constant_bytes + set[1]);
  i64 count = set[2];
  auto wanted = member(input.value);
  auto relation = [&](i64 index) {
    if constexpr (IS_SAME<decltype(wanted), u64>) {
      return relate(words[index], wanted);
    } else {
      u64 start = index == 0 ? 0 : words[index - 1];
      return relate(Bytes{reinterpret_cast<const u8*>(words + count) + start, i64(words[index] - start)}, wanted);
    }
  };
  i64 place = partition_point(count, [&](i64 index) { return relation(index) == LESS; });
  return {place < count && relation(place) == EQUAL, true};
}

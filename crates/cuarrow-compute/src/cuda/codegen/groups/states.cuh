// The words of a group's state, in the three places where they can be kept. All words start as zero.
//
//   `add` adds an integer or a float to a word.
//   `update_max` makes a word at least a value.
//   `at` gives the address of a word.
//   `[]` reads a word that no thread is changing.

// A state in a slot of the hash table. The cold words, from HOT_WORDS on, are seldom used. They lie apart from the
// slots, so that the slots are small.
struct TableState {
  u64 *hot, *cold;
  // Whether any cold word is in use. Adding to a cold word sets this.
  bool& uses_cold;

  __device__ u64* at(int word) const {
    uses_cold |= word >= HOT_WORDS;
    return word < HOT_WORDS ? hot + word : cold + word - HOT_WORDS;
  }

  __device__ u64 operator[](int word) const { return word < HOT_WORDS || uses_cold ? *at(word) : 0; }
  __device__ void add(int word, f64 value) const { atomicAdd(reinterpret_cast<f64*>(at(word)), value); }

  __device__ void add(int word, i64 value) const {
    if (value != 0) atomicAdd(at(word), u64(value));
  }

  __device__ void update_max(int word, u64 value) const {
    if (value > __ldcg(at(word))) atomicMax(at(word), value);
  }
};

// A state in a block's cache, which many threads update. Its words are `step` apart.
struct SharedState {
  u64* words;
  int step;

  __device__ u64* at(int word) const { return words + word * step; }
  __device__ void add(int word, f64 value) const { atomicAdd(reinterpret_cast<f64*>(at(word)), value); }
  __device__ void update_max(int word, u64 value) const { atomicMax(at(word), value); }

  // A 64-bit atomic add to shared memory needs a retry loop, and adding the two halves does not.
  __device__ void add(int word, i64 value) const {
    if (value == 0) return;
    u32 *halves = reinterpret_cast<u32*>(at(word)), low = u32(value);
    u32 high = u32(value >> 32) + (atomicAdd(halves, low) + low < low);
    if (high) atomicAdd(halves + 1, high);
  }
};

// A state in a block's cache, while only one thread uses it.
struct ExclusiveState {
  u64* words;
  int step;

  __device__ u64* at(int word) const { return words + word * step; }
  __device__ u64& operator[](int word) const { return *at(word); }
  __device__ void add(int word, i64 value) const { (*this)[word] += value; }
  __device__ void add(int word, f64 value) const { (*this)[word] = reinterpret<u64>(reinterpret<f64>((*this)[word]) + value); }
  __device__ void update_max(int word, u64 value) const { (*this)[word] = max((*this)[word], value); }
};

template <class State>
__device__ inline f64 float_in(const State& state, int word) { return reinterpret<f64>(u64(state[word])); }

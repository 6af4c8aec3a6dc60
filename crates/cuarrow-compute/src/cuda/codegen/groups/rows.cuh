// What the kernels that put rows in groups have in common. mod.rs puts the constants and the generated functions in front.

// The words of a slot: the keys', perhaps one for a row, and the hot words of the state.
constexpr int KEY_WORDS = IS_WHOLE && FINDS_FIRST_ROWS ? 2 : 1, SLOT_WORDS = KEY_WORDS + HOT_WORDS;

// A row with its outputs and its keys.
struct Keyed {
  Row row;
  KeyCode code;
  u32 number;
  bool is_selected;

  __device__ Keyed() : code(0) {}

  __device__ Keyed(const Operands& in, const Inputs& inputs, i64 number, u64 seed, bool is_live)
      : row(calculate(in, inputs)), code(seed), number(u32(number)), is_selected(is_live && passes(row)) {
    if (is_selected) code = code_of(row, seed);
  }

  __device__ bool is_kept() const { return is_selected && !code.is_left_out(); }

  // For `search`.
  __device__ auto comparer(const Operands& in) const {
    return [&](u32 other) { return other == number || have_same_keys(row, calculate(in, fetch(in, i64(other)))); };
  }
};

__device__ inline State<false> state_at(u64* slots, u64* cold, i64 slot) {
  return {slots + slot * SLOT_WORDS + KEY_WORDS, cold + slot * COLD_WORDS};
}

// The sum of `value` over a warp.
__device__ inline u32 warp_total(u32 value) { return __shfl_sync(WARP, warp_scan(value), 31); }

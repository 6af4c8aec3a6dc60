// The code that the kernels which group rows have in common. mod.rs puts the constants and the generated functions in
// front.

// A slot has a word for its keys, perhaps a word for a row number, and then the hot words of its state.
constexpr int KEY_WORDS = IS_64_BITS && FINDS_FIRST_ROWS ? 2 : 1, SLOT_WORDS = KEY_WORDS + HOT_WORDS;

// One row, with its calculated outputs and its encoded keys.
struct KeyedRow {
  Row row;
  KeyCode code;
  u32 number;
  bool is_selected;

  __device__ KeyedRow() : code(0) {}

  __device__ KeyedRow(const Operands& in, const Inputs& inputs, u32 number, u64 seed, bool in_bounds)
      : row(calculate(in, inputs)), code(seed), number(number), is_selected(in_bounds && passes(row)) {
    if (is_selected || !IS_HASHED) code = code_of(row, seed);
  }

  __device__ bool is_kept() const { return is_selected && !code.is_left_out(); }

  __device__ bool has_keys_of(u32 other, const Operands& in) const {
    return other == number || have_same_keys(row, calculate(in, fetch(in, other)));
  }
};

// The state of a slot. The cold words of all slots follow the last slot.
__device__ inline TableState state_at(u64* slots, const Addressing& table, i64 slot, bool& uses_cold) {
  u64* cold = slots + (table.capacity + RESERVED_SLOTS) * SLOT_WORDS;
  return {slots + slot * SLOT_WORDS + KEY_WORDS, cold + slot * COLD_WORDS, uses_cold};
}

// The kernel of pack.rs. `BitField` there describes the code of a row.

__device__ inline u64 code_of(const BitField& field, u64 limb, bool is_valid) {
  u64 code = field.limb == CONSTANT_LIMB ? 0 : ((limb ^ field.flip) - field.least) >> field.shift;
  return (is_valid ? code + field.first : field.null) >> field.dropped;
}

// The code of a row, for a key of any type. It is not inlined, since it would be slow to compile once for each of a
// thread's rows.
__device__ __noinline__ inline u64 code_of_row(const BitField& field, i64 row) {
  i64 at = field.key.locate(row);
  return code_of(field, field.key.limb(at, field.limb), field.key.is_valid(at));
}

// See `specialized` for WIDTH.
template <int WIDTH>
KERNEL pack_fields(const Pack& p) {
  for (i64 first = first_row(); first < p.rows; first += PER_THREAD * row_step()) {
    u32 sources[PER_THREAD];
    u64 packed[PER_THREAD] = {};
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      i64 row = min(first + k * row_step(), p.rows - 1);
      sources[k] = p.order ? p.order[row] : u32(row);
    }
#pragma unroll 1
    for (int index = 0; index < p.fields.count; index++) {
      const BitField& field = p.fields[index];
      Key key = specialized<WIDTH>(field.key);
      // All of the loads are issued before the first is waited for.
      u64 words[PER_THREAD];
      bool are_valid[PER_THREAD];
#pragma unroll
      for (int k = 0; k < PER_THREAD && WIDTH > 0; k++) {
        words[k] = load_unsigned(key.values.values, WIDTH, sources[k]);
        are_valid[k] = key.is_valid(sources[k]);
      }
#pragma unroll
      for (int k = 0; k < PER_THREAD; k++) {
        u64 code = WIDTH > 0 ? code_of(field, key.limb_of_number(words[k]), are_valid[k]) : code_of_row(field, sources[k]);
        // A field of 64 bits is the only field of its round, so nothing needs to be shifted.
        packed[k] = packed[k] << field.bits % 64 | code;
      }
    }
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      i64 row = first + k * row_step();
      if (row < p.rows) p.low[row] = u32(packed[k]);
      if (row < p.rows && p.high) p.high[row] = u32(packed[k] >> 32);
    }
  }
}
